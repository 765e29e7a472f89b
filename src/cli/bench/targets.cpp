#include "src/cli/bench/targets.h"

#include <algorithm>

#include "src/cli/bench/csv.h"
#include "src/cli/bench/tables.h"

namespace attn::cli {
namespace {

// The cards whose rates were measured. Their PCIe and NVL namesakes have other rates.
const CsvRow* find_card(const std::string& column, const std::string& value) {
  static const auto cards = parse_csv(kCardsCsv, "bench/cards.csv", {"gpu", "device"});
  const auto card =
      std::ranges::find(cards, value, [&](const CsvRow& row) { return row.cells.at(column); });
  return card == cards.end() ? nullptr : &*card;
}

double floor_us(const CsvRow& card, const Spec& spec) {
  const auto rate = [&](const char* column) { return card.number(column).value_or(0); };
  const Cost cost = cost_of(spec);
  const double flops_per_us = rate("gemm_tflops") * 1e6 * (cost.fp8 ? 2 : 1);
  return rate("launch_us") +
         std::max(cost.bytes / (rate("read_gbs") * 1e3), cost.flops / flops_per_us);
}

bool is_standard(const Workload& workload) {
  const test::Case* c = workload.attention();
  return c != nullptr && std::ranges::any_of(standard_workloads(), [&](const Workload& standard) {
           const auto& known = std::get<test::Case>(standard.spec);
           return standard.name == workload.name && known.requests == c->requests &&
                  test::describe(known) == test::describe(*c);
         });
}

}  // namespace

const std::vector<Workload>& standard_workloads() {
  static const auto workloads = parse_workloads(kWorkloadsJson, "bench/workloads.json");
  return workloads;
}

std::string card_name(const std::string& device_name) {
  const CsvRow* card = find_card("device", device_name);
  return card == nullptr ? device_name : card->cells.at("gpu");
}

Yardsticks yardsticks(const std::string& card, const Workload& workload) {
  static const auto targets =
      parse_csv(kTargetsCsv, "bench/targets.csv", {"workload", "target_us", "best_us"});
  Yardsticks result;
  if (const CsvRow* rates = find_card("gpu", card))
    result.floor_us = floor_us(*rates, workload.spec);
  if (card != "h100" || !is_standard(workload)) return result;
  for (const CsvRow& row : targets) {
    if (row.cells.at("workload") != workload.name) continue;
    result.target_us = row.number("target_us");
    result.best_peer_us = row.number("best_us");
  }
  return result;
}

}  // namespace attn::cli
