#include "src/cli/bench/measure.h"

#include <future>

#include "src/cli/bench/cuda_tools.h"
#include "src/cli/bench/model.h"
#include "src/cli/bench/row_plan.h"
#include "src/cli/error.h"
#include "src/verify/normal_pool.h"

namespace attn::cli {
namespace {

constexpr int kScheduleCycle = 128;

}  // namespace

Bench::Bench(const Setup& setup) : setup_(setup), target_(timed_target(setup.backend)) {}

Result Bench::measure(const Spec& row) {
  Result result;
  const auto note = [&](Outcome outcome, const std::exception& error) {
    result.outcome = outcome;
    result.message = error.what();
  };
  try {
    measure_into(with_kernels(row, setup_.kernels), result);
  } catch (const LibraryError& error) {
    const bool refused =
        error.status == ATTN_ERROR_UNSUPPORTED || error.status == ATTN_ERROR_INVALID;
    note(refused ? Outcome::kUnsupported : Outcome::kFailed, error);
  } catch (const test::TooLarge& error) {
    note(Outcome::kUnsupported, error);
  } catch (const InputError& error) {
    note(Outcome::kUnsupported, error);
  } catch (const std::exception& error) {
    note(Outcome::kFailed, error);
  }
  return result;
}

void Bench::measure_into(const Spec& c, Result& result) {
  create_plan(backend(), c);  // A refusal comes first, and with its status.
  result.kernels = chosen_kernels(backend(), c);
  const int32_t layers = layers_for(c, target_);
  const std::unique_ptr<Model> model = make_model(target_, c, layers);
  require_ok(model->schedule());
  require_ok(model->run(0));
  model->finish();

  // The host is idle while a GPU is timed, so the reference runs then.
  auto prepared = std::async(target_.is_gpu() ? std::launch::async : std::launch::deferred,
                             [&] { model->prepare_check(); });
  const Call run = [&](int layer) { return model->run(layer); };
  result.us = target_.is_cuda() ? time_in_model(run, layers) : time_calls(target_, run, layers).us;
  model->finish();
  prepared.get();
  const Check check = model->check();
  result.outcome = check.problem.empty() ? Outcome::kOk : Outcome::kWrong;
  result.error = check.error;
  result.message = check.problem;
  if (setup_.only_runs) return;

  const Call schedule = [&](int) { return model->schedule(); };
  const int cycle = target_.is_gpu() ? kScheduleCycle : 1;
  result.schedule_us = time_calls(target_, schedule, cycle, {.rest = false}).us;
  model->finish();
}

// What `run` adds to a graph of the rest of a model's layers.
double Bench::time_in_model(const Call& run, int layers) {
  if (!weights_) {
    weights_.emplace(target_, "weights", ATTN_DTYPE_BF16, kLayerElements, 1)
        .draw(test::normal_pool(ATTN_DTYPE_BF16, 1), 0);
    if constexpr (kWithCuda) cuda_prepare_layer();
  }
  void* weights = nullptr;
  uint64_t bytes = 0;
  weights_->bind(weights, bytes);
  const auto without = [&](int) {
    if constexpr (kWithCuda) cuda_rest_of_layer(weights, target_.stream());
    return ATTN_OK;
  };
  const auto with = [&](int layer) {
    const attn_status status = run(layer);
    without(layer);
    return status;
  };
  const Timing whole = time_calls(target_, with, layers);
  if (!layer_us_.contains(whole.calls)) {
    layer_us_[whole.calls] = time_calls(target_, without, whole.calls, {.least_us = 0}).us;
  }
  const double us = whole.us - layer_us_[whole.calls];
  if (us <= 0) throw std::runtime_error("its time is lost in noise: is the GPU in other use?");
  return us;
}

std::string Bench::launch(const Spec& row) {
  constexpr int kLayers = 3;
  const Spec c = with_kernels(row, setup_.kernels);
  create_plan(backend(), c);  // The builders take only valid plans.
  const std::unique_ptr<Model> model = make_model(target_, c, kLayers);
  require_ok(model->schedule());
  for (int layer = 0; layer < kLayers; layer++) require_ok(model->run(layer));
  model->finish();
  return chosen_kernels(backend(), c);
}

}  // namespace attn::cli
