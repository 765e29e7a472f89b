#include "src/formats/recur_capture.h"

#include "kernels/common/convert.h"
#include "kernels/recur/params.h"
#include "src/formats/call.h"

namespace attn::formats {
namespace {

static_assert(sizeof(attn_recur_desc) == 88, "A capture must hold the new field of the plan.");

// Either side may be the struct or the table.
template <class From, class To>
void copy_plan(const From& from, To& to) {
  copy_field(from.v_heads, to.v_heads);
  copy_field(from.k_heads, to.k_heads);
  copy_field(from.dim_k, to.dim_k);
  copy_field(from.dim_v, to.dim_v);
  copy_field(from.dtype, to.dtype);
  copy_field(from.state_dtype, to.state_dtype);
  copy_field(from.max_requests, to.max_requests);
  copy_field(from.max_tokens, to.max_tokens);
  copy_field(from.max_query_len, to.max_query_len);
  copy_field(from.max_draft_len, to.max_draft_len);
  copy_field(from.conv_width, to.conv_width);
  copy_field(from.channel_gates, to.channel_gates);
  copy_field(from.gate_bound, to.gate_bound);
  copy_field(from.scale, to.scale);
  copy_field(from.norm_eps, to.norm_eps);
  copy_field(from.batch_invariant, to.batch_invariant);
}

int32_t channels_of(const RecurPlanT& plan) {
  return 2 * plan.k_heads * plan.dim_k + plan.v_heads * plan.dim_v;
}

class RecurChecker : public CallChecker {
 public:
  using CallChecker::CallChecker;

  void check_contents(const RecurCaptureT& c) const {
    const RecurPlanT& plan = *c.plan;
    constexpr int32_t kMaxSize = 1 << 12;
    for (const int32_t size : {plan.v_heads, plan.k_heads, plan.dim_k, plan.dim_v}) {
      require(size > 0 && size <= kMaxSize, "a head count or size is ", size);
    }
    check_float(plan.dtype);
    check_float(plan.state_dtype);
    require(c.num_tokens >= 0 && c.num_requests >= 0, "a count is negative");
    require(
        plan.max_draft_len >= (c.accepted.empty() ? 0 : 1) &&
            (c.num_requests + int64_t{1}) * plan.max_draft_len < INT32_MAX - recur::kConvHistory,
        "max_draft_len is ", plan.max_draft_len);
    check_batch(*c.batch);
    check_slots(c);
    check_parts(c);
    check_tensors(tensors_of(c), c.has_tensors);
  }

 private:
  void check_float(Dtype dtype) const {
    require(is_between(dtype, Dtype::bf16, Dtype::f32), "a tensor's type is unknown");
  }

  void check_slots(const RecurCaptureT& c) const {
    const uint64_t requests = c.num_requests;
    const int32_t draft_tokens = c.num_requests * c.plan->max_draft_len;
    check_indices("slots", c.slots.get(), requests * slot_columns(c));
    for (const int64_t slot : c.slots->values) {
      require(slot == kSlotPastTheEnd || (slot >= -1 && slot < std::ssize(c.original_slots)),
              "it has no slot ", slot);
    }
    check_optional("accepted", c.accepted, requests);
    check_optional("is_draft", c.is_draft, requests);
    check_optional("parents", c.parents, draft_tokens);
    require(std::ranges::is_sorted(c.draft_slots), "its draft slots do not rise");
    for (const int32_t slot : c.draft_slots) {
      require(c.draft_recurrent && slot >= 0 && slot < draft_tokens, "it has no draft slot ", slot);
    }
  }

  void check_weights(const char* name, const WeightsT& weights, uint64_t count) const {
    check_float(weights.dtype);
    check_size(name, weights.data, count * dtype_bytes(static_cast<attn_dtype>(weights.dtype)));
  }

  void check_parts(const RecurCaptureT& c) const {
    const RecurPlanT& plan = *c.plan;
    const int32_t gates = plan.channel_gates ? plan.dim_k : 1;
    const int32_t matrix = plan.dim_v * plan.dim_k;
    const int32_t conv = plan.conv_width != 0 ? 1 : 0;
    const auto has = [](const auto& tensor, int32_t width) {
      return tensor ? width > 0 && tensor->width == width : width == 0;
    };
    require(has(c.q, plan.dim_k) && has(c.k, plan.dim_k) && has(c.v, plan.dim_v) &&
                has(c.a, gates) && has(c.b, 1) && has(c.out, plan.dim_v) &&
                has(c.recurrent_before, matrix) && has(c.recurrent_after, matrix) &&
                has(c.conv_before, conv) && has(c.conv_after, conv) &&
                has(c.draft_recurrent, c.draft_recurrent ? matrix : 0) &&
                has(c.draft_conv, c.draft_recurrent ? conv : 0),
            "the widths of its tensors do not fit its plan");
    check_weights("a_log", *c.a_log, plan.v_heads);
    check_weights("dt_bias", *c.dt_bias, uint64_t{1} * plan.v_heads * gates);
    require((c.conv_weight != nullptr) == (conv != 0), "conv_width and conv_weight disagree");
    if (conv == 0) return;
    check_weights("conv_weight", *c.conv_weight,
                  uint64_t{1} * channels_of(plan) * recur::kConvWidth);
  }
};

}  // namespace

std::unique_ptr<RecurPlanT> plan_of(const attn_recur_desc& desc) {
  auto plan = std::make_unique<RecurPlanT>();
  copy_plan(desc, *plan);
  return plan;
}

attn_recur_desc desc_of(const RecurPlanT& plan) {
  attn_recur_desc desc{.struct_size = sizeof desc};
  copy_plan(plan, desc);
  return desc;
}

std::vector<ShapedTensor> tensors_of(const RecurCaptureT& c) {
  const attn_recur_desc plan = desc_of(*c.plan);
  const auto rows = [&](const char* name, TensorT* tensor, int32_t heads) {
    return ShapedTensor{name, tensor, tensor != c.out.get(), plan.dtype, c.num_tokens, heads};
  };
  const auto recurrent = [&](const char* name, TensorT* tensor, int64_t slots) {
    return ShapedTensor{
        name,    tensor, tensor == c.recurrent_before.get(), plan.state_dtype, slots, plan.v_heads,
        nullptr, 1};
  };
  const auto conv = [&](const char* name, TensorT* tensor, int64_t slots, int32_t columns) {
    const int32_t inputs = recur::kConvHistory - 1 + columns;
    return ShapedTensor{name,       tensor,         tensor == c.conv_before.get(),
                        plan.dtype, slots * inputs, channels_of(*c.plan),
                        nullptr,    inputs};
  };
  const int64_t slots = std::ssize(c.original_slots);
  std::vector<ShapedTensor> all = {
      rows("q", c.q.get(), plan.k_heads),
      rows("k", c.k.get(), plan.k_heads),
      rows("v", c.v.get(), plan.v_heads),
      rows("a", c.a.get(), plan.v_heads),
      rows("b", c.b.get(), plan.v_heads),
      rows("out", c.out.get(), plan.v_heads),
      recurrent("recurrent_before", c.recurrent_before.get(), slots),
      recurrent("recurrent_after", c.recurrent_after.get(), slots),
      recurrent("draft_recurrent", c.draft_recurrent.get(), std::ssize(c.draft_slots)),
      conv("conv_before", c.conv_before.get(), slots, slot_columns(c)),
      conv("conv_after", c.conv_after.get(), slots, slot_columns(c)),
      conv("draft_conv", c.draft_conv.get(), std::ssize(c.draft_slots), 1)};
  std::erase_if(all, [](const ShapedTensor& shaped) { return shaped.tensor == nullptr; });
  return all;
}

RecurCaptureT read_recur_capture(const std::string& path) {
  const std::vector<uint8_t> flatbuffer = read_file(kRecurFile, path);
  const RecurChecker checker(path);
  const auto& root = checker.root<RecurCapture>(kRecurFile, flatbuffer);
  checker.check(*root.origin());
  checker.check(*root.choice());
  checker.check_alignment(*root.batch(), {});
  checker.check_alignment(root.slots());
  RecurCaptureT capture;
  root.UnPackTo(&capture);
  checker.check_contents(capture);
  return capture;
}

void write_capture(const RecurCaptureT& capture, const std::string& path) {
  write_call(kRecurFile, capture, path);
}

}  // namespace attn::formats
