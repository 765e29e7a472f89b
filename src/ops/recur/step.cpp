#include "src/ops/recur/step.h"

#include "src/core/require.h"

namespace attn::recur {
namespace {

constexpr uint64_t kGpuAlignment = 16;

int32_t num_requests_field(int32_t requests, const Problem& problem) {
  size_field("num_requests", requests, 0);
  require(requests <= problem.max_requests, "num_requests is ", requests,
          ", but the plan's max_requests is ", problem.max_requests);
  return requests;
}

void read_tokens(Buffers& buffers, const attn_recur_args& args, RunParams& p) {
  const Problem& problem = p.problem;
  p.num_tokens = size_field("num_tokens", args.num_tokens, 0, kMaxQueryRows / problem.v_heads);
  p.keep_padding = switch_field("keep_padding", args.keep_padding);
  const auto shape = [&](int32_t heads, int32_t width) {
    return Shape{p.num_tokens, heads, width, problem.dtype};
  };
  p.q = buffers.value_rows(ATTN_TENSOR(args, q), shape(problem.k_heads, problem.dim_k));
  p.k = buffers.value_rows(ATTN_TENSOR(args, k), shape(problem.k_heads, problem.dim_k));
  p.v = buffers.value_rows(ATTN_TENSOR(args, v), shape(problem.v_heads, problem.dim_v));
  p.a = problem.channel_gates
            ? buffers.value_rows(ATTN_TENSOR(args, a), shape(problem.v_heads, problem.dim_k))
            : buffers.element_rows(ATTN_TENSOR(args, a), shape(problem.v_heads, 1));
  p.b = buffers.element_rows(ATTN_TENSOR(args, b), shape(problem.v_heads, 1));
  p.out = buffers.value_rows(ATTN_TENSOR(args, out), shape(problem.v_heads, problem.dim_v),
                             Access::kWrite);
}

void read_weights(Buffers& buffers, const attn_recur_args& args, RunParams& p) {
  const Problem& problem = p.problem;
  // A GPU reads those that have values for each channel in vectors.
  const auto weights = [&](const Buffer& buffer, const char* dtype_field_name, attn_dtype dtype,
                           attn_dtype fallback, int32_t count, bool for_channels) {
    dtype = dtype_field(dtype_field_name, dtype, fallback, kFloatTypes);
    buffers.array_size(buffer, dtype, count);
    if (for_channels && buffers.device().type != ATTN_DEVICE_CPU) {
      require_aligned(buffer.name, buffer.data, kGpuAlignment);
    }
    return Weights{static_cast<const char*>(buffer.data), dtype};
  };
  const int32_t gates = problem.v_heads * (problem.channel_gates ? problem.dim_k : 1);
  p.a_log = weights(ATTN_INDICES(args, a_log), ATTN_DTYPE_F32, problem.v_heads, false);
  p.dt_bias = weights(ATTN_INDICES(args, dt_bias), ATTN_DTYPE_F32, gates, problem.channel_gates);
  if (problem.convolves) {
    p.conv_weight = weights(ATTN_INDICES(args, conv_weight), problem.dtype,
                            problem.channels() * kConvWidth, true);
  } else {
    require_absent("conv_weight", args.conv_weight, "the plan was made without conv_width");
  }
}

void read_drafts(Buffers& buffers, const State* draft_state, const attn_recur_args& args,
                 RunParams& p) {
  const Problem& problem = p.problem;
  if (draft_state == nullptr) require_absent("parents", args.parents, "draft_state is NULL");
  if (args.accepted == nullptr && draft_state == nullptr) {
    require_absent("is_draft", args.is_draft, "accepted and draft_state are NULL");
    return;
  }
  require(problem.max_draft_len > 0, draft_state != nullptr ? "draft_state" : "accepted",
          " is given, but the plan was made without max_draft_len");
  p.has_drafts = true;
  if (args.is_draft != nullptr) {
    require(args.is_draft_bytes >= static_cast<uint64_t>(p.num_requests), "is_draft_bytes is ",
            args.is_draft_bytes, ", but ", p.num_requests, " requests need a byte each");
    buffers.add({"is_draft", args.is_draft, p.num_requests}, Access::kRead);
    p.is_draft = args.is_draft;
  }
  if (draft_state == nullptr) {
    buffers.array_size(ATTN_BUFFER(args, accepted), ATTN_DTYPE_I32, p.num_requests);
    p.accepted = args.accepted;
    return;
  }

  require_absent("accepted", args.accepted, "so is draft_state: drafts store in one way");
  const int32_t tokens = p.num_requests * problem.max_draft_len;
  p.drafts_apart = true;
  p.draft_state = draft_state->checked("draft_state", buffers, problem, kConvHistory);
  require(p.draft_state.num_slots >= tokens && p.draft_state.first_slot == 0,
          "draft_state has slots ", p.draft_state.first_slot, " up to ", p.draft_state.num_slots,
          ", but num_requests * max_draft_len needs 0 up to ", tokens);
  if (args.parents != nullptr)
    buffers.array_size(ATTN_BUFFER(args, parents), ATTN_DTYPE_I32, tokens);
  p.parents = args.parents;
}

void read_slots(Buffers& buffers, const State& state, const attn_recur_args& args, RunParams& p) {
  const int32_t columns = p.has_drafts && !p.drafts_apart ? p.problem.max_draft_len : 1;
  const int64_t stride =
      args.slots_stride == 0 || p.num_requests <= 1 ? columns : args.slots_stride;
  require(stride >= columns && stride <= INT32_MAX, "slots_stride is ", stride,
          ", but must be from ", columns, " to 2^31 - 1, or 0 for packed rows");
  p.slots_stride = static_cast<int32_t>(stride);
  const int64_t count = p.num_requests > 0 ? (p.num_requests - 1) * stride + columns : 0;
  p.slots = buffers.index_array(ATTN_INDICES(args, slots), count);
  p.state = state.checked("state", buffers, p.problem, kConvHistory - 1 + columns);
}

}  // namespace

ScheduleParams schedule_params(Buffers& buffers, const Problem& problem, const Workspace& workspace,
                               const attn_batch& batch) {
  require_plain_batch(batch);
  ScheduleParams p{.problem = problem, .workspace = workspace};
  p.num_requests = num_requests_field(batch.num_requests, problem);
  p.q_offsets = buffers.index_array(ATTN_INDICES(batch, q_offsets), p.num_requests + 1);
  if (batch.kv_lens != nullptr) {
    p.kv_lens = buffers.index_array(ATTN_INDICES(batch, kv_lens), p.num_requests);
  }
  p.status = buffers.status_record(batch.status);
  return p;
}

RunParams run_params(Buffers& buffers, const Problem& problem, const Workspace& workspace,
                     const State& state, const State* draft_state, const attn_recur_args& args) {
  RunParams p{.problem = problem, .workspace = workspace};
  p.num_requests = num_requests_field(args.num_requests, problem);
  read_tokens(buffers, args, p);
  read_weights(buffers, args, p);
  read_drafts(buffers, draft_state, args, p);
  read_slots(buffers, state, args, p);
  p.status = buffers.status_record(args.status);
  return p;
}

}  // namespace attn::recur
