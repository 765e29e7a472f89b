// K and V in any layout: a paged cache, or ragged tensors, which are one page that holds all rows.
#pragma once

#include "src/verify/case.h"

namespace attn::test {

struct KvStore {
  Tensor k;  // Indexed by slot, as is `v`.
  Tensor v;
  // With a row_format, `k` has the real values in bf16, and the cache is this packed copy of them.
  ArrayPtr packed;
  attn_row_format row_format;
  bool v_in_k;
  int32_t num_pages;
  std::shared_ptr<attn_cache> cache;  // Null when ragged.

  // Takes the geometry, the layout and the backend from the case.
  KvStore(Target& target, const Case& c, int32_t pages, int32_t page_size);

  attn_cache_desc desc(int32_t layer = 0) const;
  std::shared_ptr<attn_cache> make_cache(int32_t layer) const;
  void bind_ragged(attn_run_args& args) const;

  void poison() const;
  void upload() const;
  void download() const;
  void draw(uint64_t seed) const;  // For one with layers.

 private:
  void pack(int32_t layer) const;

  Target& target_;
  const attn_backend* backend_;
  int32_t layers_;
};

// The spread of stored FP8 values that have a scale: it reaches well into the type's range.
constexpr double kFp8Spread = 32;

}  // namespace attn::test
