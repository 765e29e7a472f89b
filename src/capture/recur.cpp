// attn_recur_and_capture.
#include <exception>

#include "kernels/common/convert.h"
#include "src/capture/capture.h"
#include "src/capture/metadata.h"
#include "src/capture/tensors.h"
#include "src/formats/recur_capture.h"

namespace attn {
namespace {

static_assert(sizeof(attn_recur_args) == 376 && sizeof(attn_state_desc) == 112,
              "A capture must hold the new argument.");

class RecurRecorder {
 public:
  RecurRecorder(const recur::RecurPlan& plan, const recur::RunParams& run, bool with_tensors,
                void* stream)
      : run_(run), reader_(plan.backend().executor(), stream), tensors_(reader_) {
    c_.format_version = formats::kFormatVersion;
    c_.origin = formats::origin_of(plan.backend().info());
    c_.plan = formats::plan_of(plan.desc());
    c_.choice = formats::choice_of(
        {.decode_kernel = plan.desc().decode_kernel, .prefill_kernel = plan.desc().prefill_kernel});
    c_.num_requests = run.num_requests;
    c_.num_tokens = run.num_tokens;
    c_.keep_padding = run.keep_padding;
    c_.has_tensors = with_tensors;
  }

  void record_inputs(const recur::ScheduleParams& schedule) {
    c_.batch = record_lengths(reader_, schedule.num_requests, schedule.q_offsets, schedule.kv_lens);
    c_.accepted = reader_.array(run_.accepted, run_.num_requests);
    c_.is_draft = reader_.array(run_.is_draft, run_.num_requests);
    c_.parents =
        reader_.array(run_.parents, int64_t{run_.num_requests} * run_.problem.max_draft_len);
    record_slots();
    describe_tensors();
    if (c_.has_tensors) tensors_.reserve(tensors_of(c_));
    record_data(/*inputs=*/true);
  }

  const formats::RecurCaptureT& record_results() {
    if (run_.status != nullptr) c_.status = reader_.array(run_.status, 1)[0];
    record_data(/*inputs=*/false);
    return c_;
  }

 private:
  // 0 if its offsets are at fault.
  int64_t tokens_of(int32_t r) const {
    if (r >= c_.batch->num_requests) return 0;
    const std::vector<int64_t>& offsets = c_.batch->q_offsets->values;
    return offsets[r] >= 0 && offsets[r + 1] > offsets[r] ? offsets[r + 1] - offsets[r] : 0;
  }

  void record_slots() {
    const int64_t columns = slot_columns(c_);
    const int32_t draft_len = run_.problem.max_draft_len;
    std::vector<int64_t> slots(run_.num_requests * columns, -1);
    Renumbering renumber(run_.state.num_slots, c_.original_slots);
    for (int32_t r = 0; r < run_.num_requests; ++r) {
      const int64_t tokens = tokens_of(r);
      if (tokens == 0) continue;
      const auto given = reader_.indices(run_.slots, int64_t{r} * run_.slots_stride, columns);
      if (given[0] < run_.state.first_slot) continue;
      const bool is_draft = run_.has_drafts && (c_.is_draft.empty() || c_.is_draft[r] != 0);
      for (int32_t column = 0; column < (is_draft ? columns : 1); ++column) {
        const bool is_used = column < tokens || column + 1 == c_.accepted[r];
        if (!is_used || given[column] < run_.state.first_slot) continue;
        const int32_t slot = renumber(given[column]);
        slots[r * columns + column] = slot >= 0 ? slot : formats::kSlotPastTheEnd;
      }
      if (!is_draft || !run_.drafts_apart) continue;
      for (int32_t t = 0; t < lesser<int64_t>(tokens, draft_len); ++t)
        c_.draft_slots.push_back(r * draft_len + t);
    }
    c_.slots = make_indices(run_.slots.wide, std::move(slots));
  }

  std::unique_ptr<formats::WeightsT> record_weights(const recur::Weights& from, int64_t count) {
    auto weights = std::make_unique<formats::WeightsT>();
    weights->dtype = static_cast<formats::Dtype>(from.dtype);
    weights->data =
        reader_.array(reinterpret_cast<const uint8_t*>(from.data), count * dtype_bytes(from.dtype));
    return weights;
  }

  void describe_state(const recur::StateView& state, std::unique_ptr<formats::TensorT>& recurrent,
                      std::unique_ptr<formats::TensorT>& conv) {
    const Rows& matrices = state.recurrent;
    recurrent =
        tensors_.describe(Pages{matrices.data, matrices.token_stride, 0, matrices.head_stride},
                          run_.problem.dim_v * run_.problem.dim_k);
    if (!run_.problem.convolves) return;
    conv = tensors_.describe(
        Pages{state.conv, state.conv_slot_stride, state.conv_row_stride, state.conv_channel_stride},
        1);
  }

  void describe_tensors() {
    const recur::Problem& p = run_.problem;
    const int32_t gates = p.channel_gates ? p.dim_k : 1;
    c_.a_log = record_weights(run_.a_log, p.v_heads);
    c_.dt_bias = record_weights(run_.dt_bias, int64_t{p.v_heads} * gates);
    if (p.convolves)
      c_.conv_weight = record_weights(run_.conv_weight, int64_t{p.channels()} * recur::kConvWidth);
    c_.q = tensors_.describe(run_.q, p.dim_k);
    c_.k = tensors_.describe(run_.k, p.dim_k);
    c_.v = tensors_.describe(run_.v, p.dim_v);
    c_.a = tensors_.describe(run_.a, gates);
    c_.b = tensors_.describe(run_.b, 1);
    c_.out = tensors_.describe(run_.out, p.dim_v);
    describe_state(run_.state, c_.recurrent_before, c_.conv_before);
    describe_state(run_.state, c_.recurrent_after, c_.conv_after);
    if (run_.drafts_apart) describe_state(run_.draft_state, c_.draft_recurrent, c_.draft_conv);
  }

  void record_data(bool inputs) {
    for (const formats::ShapedTensor& shaped : tensors_of(c_)) {
      if (!c_.has_tensors || shaped.is_input != inputs) continue;
      if (shaped.tensor == c_.draft_recurrent.get() || shaped.tensor == c_.draft_conv.get()) {
        tensors_.record(shaped, c_.draft_slots);
      } else if (shaped.page_size > 0) {
        tensors_.record(shaped, c_.original_slots);
      } else {
        tensors_.record(shaped);
      }
    }
  }

  const recur::RunParams& run_;
  DeviceReader reader_;
  TensorRecorder tensors_;
  formats::RecurCaptureT c_;
};

}  // namespace

void capture(const recur::RecurPlan& plan, const recur::State& state,
             const recur::State* draft_state, const attn_batch& batch, const attn_recur_args& args,
             const attn_capture_desc& desc, void* stream) {
  const bool with_tensors = wants_tensors(desc);
  const recur::RunParams run = plan.checked(state, draft_state, args);
  const recur::ScheduleParams schedule = plan.checked(batch, args.workspace, args.workspace_bytes);
  RecurRecorder recorder(plan, run, with_tensors, stream);
  try {
    formats::require_writable(desc.path);
    recorder.record_inputs(schedule);
  } catch (const Error& error) {
    // A file may also fail after the layer has run, so the caller can only rely on that it has.
    if (error.status() == ATTN_ERROR_FILE || error.status() == ATTN_ERROR_UNSUPPORTED) {
      plan.run(state, draft_state, args, stream);
    }
    throw;
  }
  std::exception_ptr fault;
  try {
    plan.run(state, draft_state, args, stream);
  } catch (const Error& error) {
    if (error.status() != ATTN_ERROR_METADATA) throw;
    fault = std::current_exception();
  }
  formats::write_capture(recorder.record_results(), desc.path);
  if (fault) std::rethrow_exception(fault);
}

}  // namespace attn
