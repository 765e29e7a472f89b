// A case, built: its plan, seeded data, poisoned outputs, and NaN in all memory that is unused.
#pragma once

#include "src/verify/kv_store.h"
#include "src/verify/masks.h"
#include "src/verify/placement.h"

namespace attn::test {

// The extra cache of a plan that has one.
struct ExtraCache {
  KvStore kv;
  std::unique_ptr<PageTable> table;
  std::vector<Placement> placements;
};

// Members are public so that tests may change what the library is given.
struct Layer {
  Target& target;
  Case spec;
  attn_plan_desc desc;  // With every default filled in.
  std::shared_ptr<attn_plan> plan;
  int32_t num_tokens;

  Tensor q;
  Tensor out;
  Tensor lse;
  KvStore kv;
  std::unique_ptr<ExtraCache> extra;
  Masks masks;
  std::unique_ptr<PageTable> table;  // Null when ragged.
  ArrayPtr q_offsets;
  ArrayPtr kv_lens;
  ArrayPtr kv_offsets;
  ArrayPtr prefix_offsets;
  ArrayPtr prefix_lens;
  std::shared_ptr<char> workspace;
  StatusRecord status;

  std::vector<int32_t> q_begins;  // [requests + 1]
  std::vector<Placement> placements;

  attn_batch batch = sized<attn_batch>();
  attn_run_args args = sized<attn_run_args>();

  // The case's requests fix the size of every buffer. Throws if no kernel serves it.
  Layer(Target& target, const Case& c);

  // Puts another batch, of as many requests, in the same buffers.
  void load(const std::vector<Request>& requests, const std::vector<Prefix>& prefixes,
            uint64_t seed);
  void poison_outputs() const;

  attn_status schedule(void* stream) const;
  attn_status run(void* stream) const;

  // Schedules, runs and downloads the outputs. Throws if a call fails.
  void step();
  void download_outputs() const;

 private:
  void allocate_batch();
  void bind();
  void place_keys();
  void place_pages();
  void place_entries();
  void name_slots() const;
  void fill_values() const;
  void fill_request(int32_t r) const;
};

}  // namespace attn::test
