// Measures one row, by the method of docs/benchmark.md.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "src/cli/bench/timing.h"
#include "src/cli/bench/workload.h"
#include "src/cli/library.h"
#include "src/cli/text.h"

namespace attn::cli {

enum class Outcome : uint8_t {
  kOk,
  kWrong,        // It ran, but its error is over the contract's bound.
  kUnsupported,  // It was refused.
  kFailed        // The device or the process failed, and cannot be used again.
};

struct Result {
  Outcome outcome = Outcome::kFailed;
  double us = 0;
  std::optional<double> error;  // Lists have none.
  double schedule_us = 0;
  ShortText kernels;
  ShortText message;
};

struct Setup {
  attn_backend_desc backend = sized<attn_backend_desc>();
  KernelFlags kernels;
  bool only_runs = false;  // Leaves out the time of the schedule.
};

// The CSV's names for how a time was taken. Only CUDA has the products to put between the calls.
constexpr const char* kInModel = "in-model";
constexpr const char* kBackToBack = "back-to-back";
inline const char* method_on(const attn_device_info& device) {
  return device.device_type == ATTN_DEVICE_CUDA ? kInModel : kBackToBack;
}

class Bench {
 public:
  explicit Bench(const Setup& setup);

  [[nodiscard]] const attn_backend* backend() { return target_.backend(); }
  [[nodiscard]] const attn_device_info& info() const { return target_.info(); }

  // Reports every failure in its result.
  Result measure(const Spec& row);

  // Schedules and then runs a few layers, with no graph and no check. Returns the kernels' names.
  std::string launch(const Spec& row);

 private:
  void measure_into(const Spec& c, Result& result);
  double time_in_model(const Call& run, int layers);

  const Setup& setup_;
  test::Target target_;
  std::optional<test::Array> weights_;
  std::map<int, double> layer_us_;  // Of a layer with no attention, by the layers in its graph.
};

}  // namespace attn::cli
