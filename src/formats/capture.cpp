#include "src/formats/capture.h"

#include <algorithm>

#include "kernels/common/problem.h"
#include "src/base/run_arrays.h"
#include "src/formats/call.h"

namespace attn::formats {
namespace {

int32_t width_of(const std::unique_ptr<TensorT>& tensor) { return tensor ? tensor->width : 0; }

class CaptureChecker : public CallChecker {
 public:
  using CallChecker::CallChecker;

  void check_contents(const CaptureT& capture) const {
    check_plan(*capture.plan);
    require(capture.num_tokens >= 0 && capture.kv_tokens >= 0, "a count of tokens is negative");
    check_batch(*capture.batch, capture.plan->max_tree_len);
    check_pages(*capture.batch, capture.pages.get(), capture.plan->page_size);
    check_pages(*capture.batch, capture.extra_pages.get(), capture.plan->extra_page_size);
    check_widths(capture);
    check_tensors(tensors_of(capture), capture.has_tensors);
    check_score_arrays(capture);
  }

 private:
  // What sizes depend on.
  void check_plan(const PlanT& plan) const {
    for (const int32_t size : {plan.q_heads, plan.kv_heads, plan.dim_qk, plan.dim_v}) {
      require(size > 0 && size <= kMaxHeadSize, "a head count or size is ", size);
    }
    for (const int32_t size :
         {plan.page_size, plan.extra_page_size, plan.max_tree_len, plan.top_k}) {
      require(size >= 0 && size <= kMaxKvLen, "a page size, max_tree_len or top_k is ", size);
    }
    for (const Dtype dtype : {plan.q_dtype, plan.kv_dtype, plan.out_dtype}) {
      require(is_between(dtype, Dtype::bf16, Dtype::e4m3fnuz), "a tensor's type is unknown");
    }
  }

  void check_widths(const CaptureT& c) const {
    const PlanT& plan = *c.plan;
    const auto make_a_head = [&](const auto& first, const auto& second) {
      return first->width > 0 && (!second || second->width > 0) &&
             int64_t{first->width} + width_of(second) == plan.dim_qk;
    };
    const bool k_fits = plan.row_format == ATTN_ROW_PLAIN
                            ? make_a_head(c.k, c.k_rope)
                            : c.pages && c.k->width == plan.row_format && c.v->width == 0;
    require(make_a_head(c.q, c.q_rope) && k_fits && !(c.k_rope && c.pages) &&
                (c.v->width == plan.dim_v || (c.v->width == 0 && plan.dim_v <= c.k->width)) &&
                (!c.q_rope || !c.k_rope || c.q_rope->width == c.k_rope->width) &&
                c.out->width == plan.dim_v && (!c.lse || c.lse->width == 1),
            "the widths of its tensors do not fit its plan");
    require((plan.extra_ratio > 0) == (c.extra_pages != nullptr) &&
                (c.extra_pages ? c.pages && width_of(c.extra_k) == c.k->width && c.v->width == 0
                               : !c.extra_k),
            "its extra cache does not fit its plan");
  }

  void check_score_arrays(const CaptureT& capture) const {
    const PlanT& plan = *capture.plan;
    check_optional("sinks", capture.sinks, plan.q_heads);
    require(capture.sinks.empty() || is_between(capture.sinks_dtype, Dtype::bf16, Dtype::f32),
            "the type of its sinks is unknown");
    for_each_run_array(plan, [&](const RunArray& array, auto member, auto /*fields*/) {
      if (array.need == RunArray::kOptional && member(capture).empty()) return;
      const uint64_t rows = uint64_t{1} * (array.per_token ? capture.num_tokens : 1) * array.heads;
      const uint64_t size = std::min<uint64_t>(rows, UINT32_MAX) * array.values_in_head();
      check_size(array.name, member(capture), array.is_taken ? size : 0);
    });
  }
};

}  // namespace

uint64_t ShapedTensor::bytes() const {
  constexpr int64_t kTooLarge = int64_t{1} << 56;
  int64_t bytes = int64_t{heads} * tensor->width * dtype_bytes(dtype);
  return __builtin_mul_overflow(bytes, tokens, &bytes) ? kTooLarge : std::min(bytes, kTooLarge);
}

std::vector<ShapedTensor> tensors_of(const CaptureT& c) {
  const PlanT& plan = *c.plan;
  const auto q_dtype = static_cast<attn_dtype>(plan.q_dtype);
  const auto kv_dtype = static_cast<attn_dtype>(plan.kv_dtype);
  const auto out_dtype = static_cast<attn_dtype>(plan.out_dtype);
  const auto keys = [&](const char* name, TensorT* tensor, const PagesT* pages, int32_t page_size) {
    const int64_t tokens =
        pages != nullptr ? std::ssize(pages->original_ids) * page_size : c.kv_tokens;
    return ShapedTensor{name, tensor, true, kv_dtype, tokens, plan.kv_heads, pages, page_size};
  };
  std::vector<ShapedTensor> all = {
      {"q", c.q.get(), true, q_dtype, c.num_tokens, plan.q_heads},
      {"q_rope", c.q_rope.get(), true, q_dtype, c.num_tokens, plan.q_heads},
      keys("k", c.k.get(), c.pages.get(), plan.page_size),
      keys("k_rope", c.k_rope.get(), c.pages.get(), plan.page_size),
      keys("v", c.v.get(), c.pages.get(), plan.page_size),
      keys("extra_k", c.extra_k.get(), c.extra_pages.get(), plan.extra_page_size),
      {"out", c.out.get(), false, out_dtype, c.num_tokens, plan.q_heads},
      {"lse", c.lse.get(), false, ATTN_DTYPE_F32, c.num_tokens, plan.q_heads}};
  std::erase_if(all, [](const ShapedTensor& shaped) { return shaped.tensor == nullptr; });
  return all;
}

CaptureT parse_capture(Bytes flatbuffer, const std::string& path) {
  const CaptureChecker checker(path);
  const auto& root = checker.root<Capture>(kCaptureFile, flatbuffer);
  checker.check(*root.origin());
  checker.check(*root.choice());
  checker.check_alignment(*root.batch(), {root.pages(), root.extra_pages()});
  CaptureT capture;
  root.UnPackTo(&capture);
  checker.check_contents(capture);
  return capture;
}

CaptureT read_capture(const std::string& path) {
  return parse_capture(read_file(kCaptureFile, path), path);
}

void write_capture(const CaptureT& capture, const std::string& path) {
  write_call(kCaptureFile, capture, path);
}

}  // namespace attn::formats
