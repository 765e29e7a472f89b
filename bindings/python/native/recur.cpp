#include "bindings/python/native/recur.h"

#include "bindings/python/native/handles.h"

namespace attn::python {
namespace {

void read_recur_tokens(Arguments& in, const attn_recur_desc& plan, attn_recur_args& args) {
  const auto input = [&](const char* name) { return in.read(name).required().typed({plan.dtype}); };
  const int32_t tokens = args.num_tokens =
      input("q")
          .shaped({kAny, plan.k_heads, plan.dim_k})
          .store(args.q, args.q_bytes, args.q_token_stride, args.q_head_stride)
          .size(0);
  input("k")
      .shaped({tokens, plan.k_heads, plan.dim_k})
      .store(args.k, args.k_bytes, args.k_token_stride, args.k_head_stride);
  input("v")
      .shaped({tokens, plan.v_heads, plan.dim_v})
      .store(args.v, args.v_bytes, args.v_token_stride, args.v_head_stride);
  Tensor gates = input("a");
  (plan.channel_gates != 0 ? gates.shaped({tokens, plan.v_heads, plan.dim_k})
                           : gates.shaped({tokens, plan.v_heads}))
      .store(args.a, args.a_bytes, args.a_token_stride, args.a_head_stride);
  input("b")
      .shaped({tokens, plan.v_heads})
      .store(args.b, args.b_bytes, args.b_token_stride, args.b_head_stride);
  in.result("out")
      .typed({plan.dtype})
      .shaped({tokens, plan.v_heads, plan.dim_v})
      .store(args.out, args.out_bytes, args.out_token_stride, args.out_head_stride);
  args.keep_padding = in.flag("keep_padding");
}

void read_recur_weights(Arguments& in, const attn_recur_desc& plan, attn_recur_args& args) {
  Tensor rates = in.read("a_log").required().floats().shaped({plan.v_heads});
  args.a_log_dtype = rates.store(args.a_log, args.a_log_bytes).dtype();
  Tensor biases = in.read("dt_bias").required().floats();
  args.dt_bias_dtype = (plan.channel_gates != 0 ? biases.shaped({plan.v_heads, plan.dim_k})
                                                : biases.shaped({plan.v_heads}))
                           .store(args.dt_bias, args.dt_bias_bytes)
                           .dtype();
  // With no conv_width, the library has the better message.
  const int64_t channels = 2 * plan.k_heads * plan.dim_k + plan.v_heads * plan.dim_v;
  args.conv_weight_dtype = in.read("conv_weight")
                               .floats()
                               .shaped({channels, plan.conv_width > 0 ? plan.conv_width : kAny})
                               .store(args.conv_weight, args.conv_weight_bytes)
                               .dtype();
}

void read_recur_slots(Arguments& in, const attn_recur_desc& plan, attn_recur_args& args) {
  const int32_t requests = args.num_requests;
  in.read("accepted")
      .typed({ATTN_DTYPE_I32})
      .shaped({requests})
      .store(args.accepted, args.accepted_bytes);
  in.read("parents")
      .typed({ATTN_DTYPE_I32})
      .shaped({requests, plan.max_draft_len > 0 ? plan.max_draft_len : kAny})
      .store(args.parents, args.parents_bytes);
  in.read("is_draft").switches().shaped({requests}).store(args.is_draft, args.is_draft_bytes);

  Tensor slots = in.read("slots").required().indices();
  if (args.accepted != nullptr || slots.size(1) > 0) {
    const int32_t columns = args.accepted != nullptr ? plan.max_draft_len : 1;
    slots.shaped({requests, std::max(slots.size(1), columns)});
  } else {
    slots.shaped({requests});
  }
  args.slots_dtype = slots.store(args.slots, args.slots_bytes, args.slots_stride).dtype();
}

}  // namespace

attn_recur_args read_recur(Arguments& in, const attn_recur_desc& plan, int32_t num_requests,
                           const Workspace& workspace, const attn_state* draft_state) {
  auto args = sized<attn_recur_args>();
  args.num_requests = num_requests;
  args.workspace = workspace.data();
  args.workspace_bytes = workspace.bytes();
  args.draft_state = draft_state;
  read_recur_tokens(in, plan, args);
  read_recur_weights(in, plan, args);
  read_recur_slots(in, plan, args);
  args.status = in.status();
  return args;
}

State::State(const Backend& backend, PyObject* keywords)
    : backend_(backend), keywords_(Py_NewRef(keywords)), view_(read_view()) {}

std::shared_ptr<const State::View> State::read_view() const {
  Arguments in(backend_.device_, keywords_.get(), "recurrent");
  auto desc = sized<attn_state_desc>();
  Tensor matrices = in.read("recurrent").required().writable().floats();
  matrices.shaped({kAny, kAny, kAny, kAny})
      .store(desc.recurrent, desc.recurrent_bytes, desc.recurrent_slot_stride,
             desc.recurrent_head_stride);
  desc.recurrent_dtype = matrices.dtype();
  desc.num_slots = matrices.size(0);
  desc.v_heads = matrices.size(1);
  desc.dim_v = matrices.size(2);
  desc.dim_k = matrices.size(3);
  desc.first_slot = in.integer("first_slot");

  Tensor inputs = in.read("conv").writable().floats().shaped({desc.num_slots, kAny, kAny});
  inputs.store(desc.conv, desc.conv_bytes, desc.conv_slot_stride, desc.conv_row_stride,
               desc.conv_channel_stride);
  desc.conv_dtype = inputs.dtype();
  desc.conv_rows = inputs.size(1);
  desc.conv_channels = inputs.size(2);
  in.require_all_taken();

  attn_state* state = nullptr;
  check(attn_state_create(backend_.handle_.get(), &desc, &state));
  return std::make_shared<View>(std::shared_ptr<attn_state>(state, attn_state_destroy),
                                in.take_sources());
}

std::shared_ptr<const State::View> State::view(Place place) {
  const auto last = view_;
  if (any_moved(last->sources, place)) view_ = read_view();
  return view_;
}

RecurPlan::RecurPlan(const Backend& backend, const attn_recur_desc& desc) : Plan(backend.device_) {
  attn_plan* plan = nullptr;
  without_gil(attn_recur_plan_create, backend.handle_.get(), &desc, &plan);
  handle_.reset(plan, attn_plan_destroy);
  check(attn_recur_plan_describe(plan, &recur_desc_));
  desc_.decode_kernel = recur_desc_.decode_kernel;
  desc_.prefill_kernel = recur_desc_.prefill_kernel;
}

}  // namespace attn::python
