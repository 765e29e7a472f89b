#include "src/cli/bench/targets.h"

#include <algorithm>
#include <array>

#include "src/cli/bench/csv.h"
#include "src/cli/bench/tables.h"
#include "src/cli/library.h"

namespace attn::cli {
namespace {

struct Card {
  const char* name;
  const char* device_name;
  double bytes_per_us;  // Of a kernel that only reads.
  double flops_per_us;  // Of cuBLAS in bf16.
};

// The SXM cards. Their PCIe and NVL namesakes have other rates.
constexpr std::array<Card, 2> kCards = {{
    {"h100", "NVIDIA H100 80GB HBM3", 3200e3, 813e6},
    {"h200", "NVIDIA H200", 4545e3, 799e6},
}};

constexpr double kLaunchUs = 1.4;

double floor_us(const Card& card, const Shape& shape) {
  const Cost cost = cost_of(shape);
  const double flops_per_us = card.flops_per_us * (is_fp8(shape.q_dtype) ? 2 : 1);
  return kLaunchUs + std::max(cost.bytes / card.bytes_per_us, cost.flops / flops_per_us);
}

bool is_standard(const Workload& workload) {
  return std::ranges::any_of(standard_workloads(), [&](const Workload& standard) {
    return standard.name == workload.name && standard.shape == workload.shape;
  });
}

}  // namespace

const std::vector<Workload>& standard_workloads() {
  static const auto workloads = parse_workloads(kWorkloadsJson, "bench/workloads.json");
  return workloads;
}

std::string card_name(const std::string& device_name) {
  const auto* card = std::ranges::find(kCards, device_name, &Card::device_name);
  return card == kCards.end() ? device_name : card->name;
}

Yardsticks yardsticks(const std::string& card, const Workload& workload) {
  static const auto targets =
      parse_csv(kTargetsCsv, "bench/targets.csv", {"gpu", "workload", "target_us", "best_us"});
  Yardsticks result;
  const auto* rates = std::ranges::find(kCards, card, &Card::name);
  if (rates == kCards.end()) return result;
  result.floor_us = floor_us(*rates, workload.shape);
  if (!is_standard(workload)) return result;
  for (const CsvRow& row : targets) {
    if (row.cells.at("gpu") != card || row.cells.at("workload") != workload.name) continue;
    result.target_us = row.number("target_us");
    // The peers were not told of shared prefixes, so their time is no fair comparison.
    if (workload.shape.shared_prefix == 0) result.best_peer_us = row.number("best_us");
  }
  return result;
}

}  // namespace attn::cli
