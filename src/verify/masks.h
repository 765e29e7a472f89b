// Draws a case's trees, spans, selected blocks, sinks and slopes, for the library and the
// reference.
#pragma once

#include "src/verify/case.h"
#include "src/verify/reference.h"

namespace attn::test {

struct Masks {
  static constexpr int32_t kSpansPerRequest = 4;

  // Each is null if the plan has no use for it.
  ArrayPtr tree_mask;
  ArrayPtr tree_lens;
  ArrayPtr tree_positions;
  ArrayPtr span_offsets;
  ArrayPtr spans;
  ArrayPtr sinks;
  ArrayPtr slopes;
  Tensor block_indices;
  Tensor index_lens;

  Masks(Target& target, const Case& c, int32_t num_tokens);

  // Draws those of request `r`, in the host's copies. Requests must be drawn in order.
  void draw(const Case& c, int32_t r, int32_t q_begin);
  void select(int32_t token, int32_t kv_head, int32_t i, int32_t block);
  void cut(int32_t token, int32_t kv_head, int32_t length);
  // Gives the library slots in place of those tokens' keys. The reference keeps the keys.
  void name_slots(int32_t begin, int32_t end, const std::function<int32_t(int32_t)>& slot_of) const;
  void upload() const;
  void bind(attn_batch& batch, attn_run_args& args) const;

  // Request `r` for the reference, but for its K and V.
  ref_request reference(const Request& request, int32_t r, int32_t q_begin) const;

 private:
  void draw_tree(const Request& request, int32_t r, int32_t q_begin, Random random) const;
  void draw_blocks(const Case& c, const Request& request, int32_t q_begin, Random random);

  attn_plan_desc plan_;
  int64_t tree_words_;
  std::vector<int32_t> packed_blocks_;
  std::vector<int32_t> packed_lens_;
  std::vector<double> sink_values_;
  std::vector<double> slope_values_;
};

}  // namespace attn::test
