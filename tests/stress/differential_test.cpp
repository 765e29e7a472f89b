// Many seeded random cases over all features, layouts and kernels, against float64. Building and
// checking a case takes far longer than running it, so each host core has a stream of its own.
#include <csignal>

#include <atomic>
#include <cstdio>
#include <future>
#include <mutex>

#include "src/verify/kernels.h"

#include "tests/stress/stress.h"

namespace attn::test {
namespace {

constexpr int kMostFailures = 20;

class Differential {
 public:
  Differential(Target& target, int first, int count)
      : options_(concurrent_options(target)),
        kernels_(kernels_of(target)),
        next_(first),
        end_(first + count),
        tallies_(kernels_.size()),
        running_(host_threads()) {}

  void run() {
    std::vector<std::future<void>> threads;
    for (std::atomic<int>& seed : running_) {
      threads.push_back(std::async(std::launch::async, [&] { work(seed); }));
    }
    for (std::future<void>& thread : threads) wait_for(thread);
  }

  void report() const {
    for (const std::string& failure : failures_) expect(false, failure);
    for (size_t k = 0; k < kernels_.size(); ++k) {
      std::printf("      %-18s %6d cases right, %d wrong; the worst error is %.2f of its bound\n",
                  kernels_[k].name, tallies_[k].right, tallies_[k].wrong, tallies_[k].worst);
    }
  }

 private:
  struct Tally {
    int right = 0;
    int wrong = 0;
    double worst = 0;
  };

  void work(std::atomic<int>& seed) {
    const SingleThreaded alone;
    Target target(options_);
    while ((seed = next_++) < end_ && failed_ < kMostFailures && !target.lost())
      check(target, seed);
  }

  void check(Target& target, int seed) {
    const size_t k = seed % kernels_.size();
    const Case c = random_case_for(target, kernels_[k], seed);
    Verdict verdict{.tolerance = 1};
    try {
      Layer layer(target, c);
      layer.step();
      verdict = verify(layer, {.effort = 0.2});
    } catch (const std::exception& error) {
      verdict.problems = error.what();
    }
    const std::scoped_lock lock(mutex_);
    Tally& tally = tallies_[k];
    tally.worst = std::max(tally.worst, verdict.error / verdict.tolerance);
    ++(verdict.problems.empty() ? tally.right : tally.wrong);
    if (verdict.problems.empty()) return;
    ++failed_;
    failures_.push_back(
        std::format("{}, with ATTN_STRESS_SEED={} ATTN_STRESS_CASES=1: error {:.1e}\n",
                    kernels_[k].name, seed, verdict.error) +
        describe(c) + verdict.problems);
  }

  // A thread that hangs cannot be stopped, so that ends the process as the watchdog would.
  void wait_for(std::future<void>& thread) {
    const std::chrono::seconds patience(options_.sanitized ? 300 : 20);
    for (int seen = next_; thread.wait_for(patience) == std::future_status::timeout; seen = next_) {
      if (seen != next_) continue;
      for (const int seed : running_) {
        if (seed < end_) std::printf("  ATTN_STRESS_SEED=%d has not finished\n", seed);
      }
      std::fflush(nullptr);
      raise(SIGALRM);
    }
    thread.get();
  }

  TargetOptions options_;
  std::vector<attn_kernel_info> kernels_;
  std::atomic<int> next_;
  int end_;
  std::atomic<int> failed_ = 0;
  std::mutex mutex_;  // Guards the next two.
  std::vector<Tally> tallies_;
  std::vector<std::string> failures_;
  std::vector<std::atomic<int>> running_;  // Each thread's seed.
};

ATTN_TEST(random_cases_on_every_kernel) {
  const int usual = target.sanitized() ? 60 : repetitions(target, 20000, 300);
  Differential run(target, setting("ATTN_STRESS_SEED", 0), setting("ATTN_STRESS_CASES", usual));
  run.run();
  run.report();
}

}  // namespace
}  // namespace attn::test
