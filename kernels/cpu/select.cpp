// attn_select on the CPU.
#include "kernels/cpu/thread_pool.h"
#include "kernels/select/kernel.h"
#include "kernels/select/list.h"
#include "kernels/select/schedule.h"
#include "kernels/select/score.h"

#include <array>
#include <span>

namespace attn::select {
namespace {

constexpr int32_t kPriority = 1;
constexpr int32_t kWorkersPerThread = 4;

struct LoneThread {
  static constexpr int kLanes = 1;
  static constexpr int32_t thread = 0;
  static constexpr int32_t threads = 1;

  static void sync() {}
  static Rank max(Rank x) { return x; }
};

void score(const RunParams& p, ThreadPool& pool) {
  constexpr int64_t kLargeTask = 1 << 20;
  pool.for_each_step(p.workspace.tiling.workers, kLargeTask, [&](int64_t worker) {
    Queries queries;
    Scorer(p, LoneThread{}, queries).run(static_cast<int32_t>(worker));
  });
}

// Finds the lowest rank that is kept a byte at a time, which needs no copy of the ranks.
void keep_best(const List& list, int32_t top_k) {
  const std::span ranks(list.ranks(), list.candidates());
  Rank lowest = 0;
  int32_t ties = top_k;  // To keep, of the ranks that start as `lowest` does.
  for (int shift = 24; shift >= 0; shift -= 8) {
    std::array<int32_t, 256> counts{};
    for (const Rank rank : ranks) {
      if ((rank ^ lowest) >> shift < counts.size()) ++counts[rank >> shift & 0xFF];
    }
    Rank digit = counts.size() - 1;
    while (counts[digit] < ties) ties -= counts[digit--];
    lowest |= digit << shift;
  }
  for (int32_t c = 0, place = 0; place < top_k; ++c) {
    if (ranks[c] > lowest || (ranks[c] == lowest && ties-- > 0)) list.keep(place++, c);
  }
}

Tiling tiling(const Device& device, const Problem& problem) {
  return {kMaxPlainRows / problem.heads, problem.by_blocks ? 1 : 64,
          kWorkersPerThread * device.multiprocessors};
}

}  // namespace

void schedule_on_host(const ScheduleParams& p, ThreadPool& /*pool*/) {
  Sums sums{};
  for (int32_t round = 0; round < rounds_for(p.workspace, p.problem.max_tokens); ++round)
    RoundScheduler(p, round, LoneThread{}, &sums).run();
}

void keep_best_on_host(const RunParams& p, ThreadPool& pool) {
  check_schedule(p);
  const int64_t lists = int64_t{p.tokens().size()} * p.problem.lists();
  pool.for_each_step(lists, p.workspace.list_stride, [&](int64_t row) {
    const List list(p, static_cast<int32_t>(row));
    list.write_the_rest(0, 1);
    if (!list.keeps_all()) keep_best(list, p.problem.top_k);
  });
}

constinit const SelectKernel kCpuKernel{
    {"cpu_select", ATTN_PHASE_DECODE, ATTN_DEVICE_CPU, kPriority, [](const Device&, Reasons&) {}},
    [](const Problem&, Reasons&) {},
    [](const Device&) { return true; },
    tiling,
    {.on_host = score}};

}  // namespace attn::select
