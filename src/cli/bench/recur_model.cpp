// The layers of an attn_recur row, each with its own inputs, weights, state and output.
#include <algorithm>

#include "src/cli/bench/model.h"
#include "src/cli/bench/twins.h"
#include "src/cli/error.h"
#include "src/verify/recur/sample.h"

namespace attn::cli {
namespace {

test::RecurCase fitted(test::RecurCase c, int32_t layers, const test::Target& target) {
  const attn_recur_desc& plan = c.plan;
  const double slots = 1.0 * plan.max_requests * std::max(plan.max_draft_len, 1);
  const double states =
      slots * plan.v_heads * plan.dim_v * plan.dim_k * ref_dtype_bytes(plan.state_dtype);
  // The host has two copies of the last layer's state.
  test::require_host_memory(std::max(cost_of(c).bytes, states) *
                            (target.is_gpu() ? 2 : 2 + layers));
  if (slots > kMaxIndices) throw test::TooLarge("it has more than 2^27 slots");
  return c;
}

class RecurModel final : public Model {
 public:
  RecurModel(test::Target& target, const test::RecurCase& c, int32_t layers)
      : last_(target, fitted(c, layers, target)),
        twins_(target, layers - 1),
        layers_(layers, last_.args) {
    for (int32_t layer = 0; layer < layers - 1; layer++) {
      attn_recur_args& args = layers_[layer];
      twins_.redirect(args.q, "q", last_.q.array, layer);
      twins_.redirect(args.k, "k", last_.k.array, layer);
      twins_.redirect(args.v, "v", last_.v.array, layer);
      twins_.redirect(args.a, "a", last_.a.array, layer);
      twins_.redirect(args.b, "b", last_.b.array, layer);
      twins_.redirect(args.out, "out", last_.out.array, layer);
      twins_.redirect(args.a_log, "a_log", last_.a_log, layer);
      twins_.redirect(args.dt_bias, "dt_bias", last_.dt_bias, layer);
      twins_.redirect(args.conv_weight, "conv_weight", last_.conv_weight, layer);
      states_.push_back(make_state(layer));
    }
  }

  [[nodiscard]] attn_status schedule() const override {
    return last_.schedule(last_.target.stream());
  }

  [[nodiscard]] attn_status run(int layer) const override {
    const attn_state* state =
        layer < std::ssize(states_) ? states_[layer].get() : last_.state.handle();
    return attn_recur(last_.plan.get(), state, &layers_[layer], last_.target.stream());
  }

  void finish() override {
    if (last_.status.take().kind != ATTN_FAULT_NONE) throw LibraryError(ATTN_ERROR_METADATA);
  }

  // Each timed call has moved its state on, so this puts the first one back for one more pass.
  [[nodiscard]] Check check() override {
    last_.upload();
    test::Graph pass(last_.target, [&](void* /*stream*/) {
      attn_status status = ATTN_OK;
      for (int i = 0; i < std::ssize(layers_) && status == ATTN_OK; i++) status = run(i);
      return status;
    });
    pass.replay();
    finish();
    last_.download();
    std::vector<int32_t> requests;
    for (const Sample& sample : sample_tokens(*last_.q_offsets)) {
      if (requests.empty() || requests.back() != sample.request) requests.push_back(sample.request);
    }
    const test::RecurVerdict verdict = test::verify_sample(last_, requests);
    return {verdict.error, first_problem(last_.target, verdict.problems)};
  }

 private:
  std::shared_ptr<attn_state> make_state(int32_t layer) {
    attn_state_desc desc = last_.state.desc();
    const int64_t recurrent = desc.num_slots * desc.recurrent_slot_stride;
    const int64_t conv = desc.num_slots * desc.conv_slot_stride;
    twins_.redirect(desc.recurrent, "state", desc.recurrent_dtype, recurrent, layer);
    twins_.redirect(desc.conv, "conv state", desc.conv_dtype, conv, layer);
    desc.recurrent_bytes = recurrent * ref_dtype_bytes(desc.recurrent_dtype);
    desc.conv_bytes = conv * ref_dtype_bytes(desc.conv_dtype);
    attn_state* state = nullptr;
    require_ok(attn_state_create(last_.target.backend(), &desc, &state));
    return {state, attn_state_destroy};
  }

  test::RecurLayer last_;
  Twins twins_;
  std::vector<attn_recur_args> layers_;
  std::vector<std::shared_ptr<attn_state>> states_;  // Of all layers but the last.
};

}  // namespace

std::unique_ptr<Model> make_model(test::Target& target, const test::RecurCase& c, int32_t layers) {
  return std::make_unique<RecurModel>(target, c, layers);
}

}  // namespace attn::cli
