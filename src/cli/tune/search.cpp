#include "src/cli/tune/search.h"

#include <algorithm>
#include <cmath>

#include "src/cli/error.h"

namespace attn::cli {
namespace {

std::vector<KernelFlags> fewer_workers(const KernelFlags& from) {
  std::vector<KernelFlags> candidates;
  int32_t last = from.decode_workers;
  for (const int32_t eighths : {7, 6, 4, 2}) {
    const int32_t workers = from.decode_workers * eighths / 8;
    if (workers == 0 || workers == last) continue;
    candidates.push_back(from);
    candidates.back().decode_workers = last = workers;
  }
  return candidates;
}

std::vector<KernelFlags> coarser_splits(const KernelFlags& from) {
  std::vector<KernelFlags> candidates;
  for (const int32_t multiple : {2, 4, 8}) {
    candidates.push_back(from);
    candidates.back().split_keys *= multiple;
  }
  return candidates;
}

}  // namespace

Search::Search(const attn_backend_desc& backend)
    : setup_{.backend = backend, .only_runs = true}, bench_(setup_) {}

attn_plan_desc Search::describe(const Workload& row, const KernelFlags& flags) {
  attn_plan_desc desc = std::get<test::Case>(row.spec).plan;
  flags.apply(&desc);
  return describe_plan(create_plan(bench_.backend(), desc).get());
}

std::vector<KernelFlags> Search::other_kernels(const Workload& row, attn_phase phase,
                                               const KernelFlags& from) {
  std::vector<KernelFlags> candidates;
  const attn_plan_desc desc = describe(row, from);
  for (const attn_kernel_info& kernel : explain_kernels(bench_.backend(), &desc)) {
    if (kernel.phase != phase || kernel.verdict != ATTN_VERDICT_USABLE) continue;
    KernelFlags named;
    named.decode = phase == ATTN_PHASE_DECODE ? kernel.name : from.decode;
    named.prefill = phase == ATTN_PHASE_PREFILL ? kernel.name : from.prefill;
    try {
      const KernelFlags candidate(describe(row, named));
      if (candidate != from) candidates.push_back(candidate);
    } catch (const LibraryError& error) {  // It needs a prefill kernel, and none fits.
      if (error.status != ATTN_ERROR_UNSUPPORTED) throw;
    }
  }
  return candidates;
}

double Search::microseconds(const std::vector<Workload>& rows, const KernelFlags& candidate,
                            const Progress& progress, std::string& reason) {
  setup_.kernels = candidate;
  double logs = 0;
  for (const Workload& row : rows) {
    progress(row, candidate);
    const Result result = bench_.measure(row.spec);
    if (result.outcome != Outcome::kOk) {
      reason = row.name + " with " + candidate.text() + ": " + result.message.c_str();
      if (result.outcome == Outcome::kFailed) throw std::runtime_error(reason);
      return INFINITY;
    }
    logs += std::log(result.us);
  }
  return std::exp(logs / static_cast<double>(rows.size()));
}

Winner Search::best(const std::vector<Workload>& rows, double noise_percent,
                    const Progress& progress) {
  const KernelFlags usual(describe(rows.front()));
  const double margin = 1 + noise_percent / 100;
  Winner winner{usual};
  std::string reason;
  const double default_us = microseconds(rows, usual, progress, reason);
  if (std::isinf(default_us)) throw CannotTune(reason);

  const auto try_each = [&](const std::vector<KernelFlags>& candidates) {
    for (const KernelFlags& candidate : candidates) {
      const double speedup = default_us / microseconds(rows, candidate, progress, reason);
      if (speedup > winner.speedup * margin) winner = {candidate, speedup};
    }
  };
  try_each(other_kernels(rows.front(), ATTN_PHASE_DECODE, winner.choice));
  try_each(other_kernels(rows.front(), ATTN_PHASE_PREFILL, winner.choice));
  try_each(fewer_workers(winner.choice));
  try_each(coarser_splits(winner.choice));
  if (winner.choice == usual) return winner;

  // The best of many noisy times is flattered, and the first of all may have met a cold device.
  const double default_again = microseconds(rows, usual, progress, reason);
  winner.speedup =
      std::min(default_us, default_again) / microseconds(rows, winner.choice, progress, reason);
  return winner.speedup > margin ? winner : Winner{usual};
}

}  // namespace attn::cli
