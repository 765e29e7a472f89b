#include "src/cli/bench/timing.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <thread>

#include "src/cli/bench/cuda_tools.h"
#include "src/cli/library.h"

namespace attn::cli {
namespace {

constexpr double kMaxCalls = 1 << 16;
constexpr auto kRest = std::chrono::milliseconds(20);

double replay_us(test::Target& target, test::Graph& graph) {
  if constexpr (kWithCuda) {
    if (target.is_cuda()) {
      const double us = cuda_time_us([&] { graph.launch(); }, target.stream());
      target.finish();
      return us;
    }
  }
  return wall_us([&] { graph.replay(); });
}

}  // namespace

test::Target timed_target(const attn_backend_desc& backend) {
  test::TargetOptions options{.backend = backend, .watchdog = false};
  if constexpr (kWithCuda) options.cuda_draw = cuda_draw;
  return open_target(options);
}

Timing time_calls(test::Target& target, const Call& call, int cycle, Pace pace) {
  for (int count = cycle;;) {
    test::Graph graph(target, [&](void* /*stream*/) {
      attn_status status = ATTN_OK;
      for (int i = 0; i < count && status == ATTN_OK; i++) status = call(i % cycle);
      return status;
    });
    graph.replay();  // The first replay also uploads the graph.
    const double graph_us = replay_us(target, graph);
    if (graph_us >= pace.least_us || count >= kMaxCalls) {
      const auto replay = [&] {
        if (pace.rest && target.is_gpu()) std::this_thread::sleep_for(kRest);
        return replay_us(target, graph);
      };
      return {.us = median_of_runs(replay) / count, .calls = count};
    }
    const double wanted = std::min(1.1 * pace.least_us / graph_us * count, kMaxCalls);
    count = static_cast<int>(std::ceil(wanted / cycle)) * cycle;
  }
}

double wall_us(const std::function<void()>& work) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  work();
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

double median_of_runs(const std::function<double()>& measure) {
  std::array<double, 7> results{};
  std::ranges::generate(results, measure);
  std::ranges::sort(results);
  return results[results.size() / 2];
}

}  // namespace attn::cli
