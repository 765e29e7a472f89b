#include "src/formats/select_capture.h"

#include "kernels/common/problem.h"
#include "src/formats/call.h"

namespace attn::formats {
namespace {

static_assert(sizeof(attn_select_desc) == 88, "A capture must hold the new field of the plan.");

// Either side may be the struct or the table.
template <class From, class To>
void copy_plan(const From& from, To& to) {
  copy_field(from.score_kind, to.score_kind);
  copy_field(from.q_heads, to.q_heads);
  copy_field(from.dim, to.dim);
  copy_field(from.q_dtype, to.q_dtype);
  copy_field(from.kv_dtype, to.kv_dtype);
  copy_field(from.row_format, to.row_format);
  copy_field(from.page_size, to.page_size);
  copy_field(from.max_requests, to.max_requests);
  copy_field(from.max_tokens, to.max_tokens);
  copy_field(from.max_query_len, to.max_query_len);
  copy_field(from.max_kv_len, to.max_kv_len);
  copy_field(from.top_k, to.top_k);
  copy_field(from.ratio, to.ratio);
  copy_field(from.expand_entries, to.expand_entries);
  copy_field(from.block_size, to.block_size);
  copy_field(from.first_blocks, to.first_blocks);
  copy_field(from.last_blocks, to.last_blocks);
  copy_field(from.indices_are_slots, to.indices_are_slots);
}

void check_contents(const CallChecker& checker, const SelectCaptureT& c) {
  const SelectPlanT& plan = *c.plan;
  for (const int32_t size : {plan.q_heads, plan.dim}) {
    checker.require(size > 0 && size <= kMaxHeadSize, "a head count or size is ", size);
  }
  for (const int32_t size : {plan.page_size, plan.top_k, plan.expand_entries ? plan.ratio : 1}) {
    checker.require(size > 0 && size <= kMaxKvLen, "page_size, top_k or ratio is ", size);
  }
  for (const Dtype dtype : {plan.q_dtype, plan.kv_dtype}) {
    checker.require(is_between(dtype, Dtype::bf16, Dtype::e4m3fnuz), "a tensor's type is unknown");
  }
  checker.require(c.num_tokens >= 0, "num_tokens is negative");
  checker.require(c.batch->kv_lens != nullptr, "its batch has no kv_lens");
  checker.check_batch(*c.batch);
  checker.check_pages(*c.batch, c.pages.get(), plan.page_size);
  const int64_t places =
      plan.expand_entries ? (plan.top_k + int64_t{1}) * plan.ratio - 1 : plan.top_k;
  checker.require(
      c.q->width == plan.dim &&
          c.k->width == (plan.row_format == ATTN_ROW_PLAIN ? plan.dim : plan.row_format) &&
          c.k->width > 0 && c.indices->width == places && (!c.weights || c.weights->width == 1) &&
          (!c.index_lens || c.index_lens->width == 1),
      "the widths of its tensors do not fit its plan");
  checker.check_tensors(tensors_of(c), c.has_tensors);
}

}  // namespace

std::unique_ptr<SelectPlanT> plan_of(const attn_select_desc& desc) {
  auto plan = std::make_unique<SelectPlanT>();
  copy_plan(desc, *plan);
  return plan;
}

attn_select_desc desc_of(const SelectPlanT& plan) {
  attn_select_desc desc{.struct_size = sizeof desc};
  copy_plan(plan, desc);
  return desc;
}

std::vector<ShapedTensor> tensors_of(const SelectCaptureT& c) {
  const attn_select_desc plan = desc_of(*c.plan);
  const int32_t lists = plan.score_kind == ATTN_SCORE_BLOCK_MAX ? plan.q_heads : 1;
  const int64_t keys = std::ssize(c.pages->original_ids) * plan.page_size;
  std::vector<ShapedTensor> all = {
      {"q", c.q.get(), true, plan.q_dtype, c.num_tokens, plan.q_heads},
      {"weights", c.weights.get(), true, ATTN_DTYPE_F32, c.num_tokens, plan.q_heads},
      {"k", c.k.get(), true, plan.kv_dtype, keys, 1, c.pages.get(), plan.page_size},
      {"indices", c.indices.get(), false, ATTN_DTYPE_I32, c.num_tokens, lists},
      {"index_lens", c.index_lens.get(), false, ATTN_DTYPE_I32, c.num_tokens, lists}};
  std::erase_if(all, [](const ShapedTensor& shaped) { return shaped.tensor == nullptr; });
  return all;
}

SelectCaptureT read_select_capture(const std::string& path) {
  const std::vector<uint8_t> flatbuffer = read_file(kSelectFile, path);
  const CallChecker checker(path);
  const auto& root = checker.root<SelectCapture>(kSelectFile, flatbuffer);
  checker.check(*root.origin());
  checker.check(*root.choice());
  checker.check_alignment(*root.batch(), {root.pages()});
  SelectCaptureT capture;
  root.UnPackTo(&capture);
  check_contents(checker, capture);
  return capture;
}

void write_capture(const SelectCaptureT& capture, const std::string& path) {
  write_call(kSelectFile, capture, path);
}

}  // namespace attn::formats
