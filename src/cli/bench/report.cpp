#include "src/cli/bench/report.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>

#include "src/cli/bench/csv.h"
#include "src/cli/error.h"
#include "src/cli/text.h"
#include "src/verify/supervise.h"

namespace attn::cli {
namespace {

constexpr double kTargetSlack = 1.02;
constexpr const char* kColumns = "{:{}} {:>9} {:>5} {:>7} {:>6} {:>7} {:>6} {:>7} {:>6}{}\n";

const char* outcome_name(Outcome outcome) {
  constexpr std::array kNames = {"ok", "wrong", "unsupported", "failed"};
  return kNames.at(static_cast<size_t>(outcome));
}

bool ran(const Result& result) {
  return result.outcome == Outcome::kOk || result.outcome == Outcome::kWrong;
}

std::optional<double> only_if(bool condition, std::optional<double> value) {
  return condition ? value : std::nullopt;
}

std::string fixed(std::optional<double> value, int decimals, const char* absent) {
  return value ? std::format("{:.{}f}", *value, decimals) : absent;
}

}  // namespace

std::optional<double> Report::GeometricMean::add(std::optional<double> a, std::optional<double> b) {
  if (!a || !b) return std::nullopt;
  log_sum_ += std::log(*a / *b);
  count_++;
  return *a / *b;
}

void Report::GeometricMean::print_as(const char* what) const {
  if (count_ == 0) return;
  print("geometric mean of time / {:9} {:.3f} over {} rows\n", what, std::exp(log_sum_ / count_),
        count_);
}

Report::Report(const attn_device_info& device, const std::vector<Workload>& workloads,
               const std::string& csv_path)
    : workloads_(workloads),
      device_name_(device.name),
      card_(card_name(device.name)),
      method_(method_on(device)),
      csv_path_(csv_path),
      csv_(csv_path.empty() ? nullptr : std::fopen(csv_path.c_str(), "w"), std::fclose),
      us_(test::shared_array<double>(workloads.size())),
      totals_(test::shared_array<Totals>()) {
  if (!csv_path.empty() && !csv_) throw InputError(csv_path + ": " + std::strerror(errno));
  write_line({"gpu", "workload", "us", "error", "schedule_us", "method", "bytes", "flops",
              "floor_us", "target_us", "best_us", "status", "kernels", "device", "message"});
  name_width_ = static_cast<int>(std::strlen("workload"));
  for (const Workload& workload : workloads) {
    name_width_ = std::max(name_width_, static_cast<int>(workload.name.size()));
  }
  print("{} ({}), timed by {}. Times are in us; a ratio below 1 is faster.\n", device.name,
        device.architecture,
        device.device_type == ATTN_DEVICE_CUDA ? "what a call adds between matrix products"
                                               : "the wall clock");
  print(kColumns, "workload", name_width_, "time", "GB/s", "TFLOP/s", "/floor", "/target", "/peer",
        "error", "sched", "");
}

void Report::add(size_t row, const Result& result) {
  const Workload& workload = workloads_[row];
  const Yardsticks against = yardsticks(card_, workload);
  if (ran(result)) {
    print_row(workload, result, against);
  } else {
    print("{:{}} {}: {}\n", workload.name, name_width_, outcome_name(result.outcome),
          result.message.c_str());
  }
  write_row(workload, result, against);
  if (result.outcome == Outcome::kOk) us_[row] = result.us;
}

std::map<std::string, double> Report::times() const {
  std::map<std::string, double> times;
  for (size_t row = 0; row < workloads_.size(); row++) {
    if (us_[row] > 0) times[workloads_[row].name] = us_[row];
  }
  return times;
}

void Report::print_row(const Workload& workload, const Result& result, const Yardsticks& against) {
  Totals& totals = totals_[0];
  const std::map<std::string, double> earlier = times();
  const bool right = result.outcome == Outcome::kOk;
  const std::optional<double> us = only_if(right, result.us);
  const std::optional<double> to_target = totals.to_target.add(us, against.target_us);
  std::string note = right ? "" : std::string(" WRONG: ") + result.message.c_str();
  if (to_target) (*to_target <= kTargetSlack ? totals.targets_met : totals.targets_missed)++;
  if (to_target > kTargetSlack)
    note = std::format(" MISS, target {:.1f}", against.target_us.value_or(0));
  if (const auto baseline = earlier.find(workload.baseline); right && baseline != earlier.end()) {
    note += std::format(" {:.3f}x, {:+.1f} us on {}",
                        totals.to_baseline.add(us, baseline->second).value_or(0),
                        result.us - baseline->second, workload.baseline);
  }
  const Cost cost = cost_of(workload.spec);
  const double tflops = cost.flops / result.us / 1e6;
  print(kColumns, workload.name, name_width_, fixed(result.us, 2, ""),
        fixed(cost.bytes / result.us / 1e3, 0, ""), fixed(tflops, tflops < 1 ? 3 : 1, ""),
        fixed(totals.to_floor.add(us, against.floor_us), 2, "-"), fixed(to_target, 3, "-"),
        fixed(totals.to_peer.add(us, against.best_peer_us), 3, "-"),
        result.error ? std::format("{:.1e}", *result.error) : "-", fixed(result.schedule_us, 2, ""),
        note);
}

void Report::write_row(const Workload& workload, const Result& result, const Yardsticks& against) {
  const auto time = [&](std::optional<double> us) {
    return fixed(only_if(result.outcome == Outcome::kOk, us), 2, "");
  };
  const Cost cost = cost_of(workload.spec);
  write_line({card_, workload.name, time(result.us),
              ran(result) && result.error ? std::format("{:.3g}", *result.error) : "",
              time(result.schedule_us), method_, fixed(cost.bytes, 0, ""), fixed(cost.flops, 0, ""),
              fixed(against.floor_us, 1, ""), fixed(against.target_us, 1, ""),
              fixed(against.best_peer_us, 2, ""), outcome_name(result.outcome),
              result.kernels.c_str(), device_name_, result.message.c_str()});
}

void Report::write_line(const std::vector<std::string>& cells) {
  if (!csv_) return;
  if (std::fputs(csv_line(cells).c_str(), csv_.get()) < 0 || std::fflush(csv_.get()) != 0) {
    throw std::runtime_error(csv_path_ + ": " + std::strerror(errno));
  }
}

void Report::print_summary() const {
  print("\nsched: attn_schedule, which the time leaves out.\n");
  const Totals& totals = totals_[0];
  if (const size_t untimed = workloads_.size() - times().size(); untimed > 0) {
    print("{} of {} rows have no valid time, and are in no mean.\n", untimed, workloads_.size());
  }
  if (const int targets = totals.targets_met + totals.targets_missed; targets > 0) {
    print("{} of {} timed rows meet their target, within 2%.\n", totals.targets_met, targets);
  }
  totals.to_floor.print_as("floor");
  totals.to_target.print_as("target");
  totals.to_peer.print_as("best peer");
  totals.to_baseline.print_as("baseline");
}

}  // namespace attn::cli
