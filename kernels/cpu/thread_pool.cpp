#include "kernels/cpu/thread_pool.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <new>
#include <thread>
#include <vector>

namespace attn {
namespace {

constexpr std::align_val_t kScratchAlignment{64};

struct FreeScratch {
  void operator()(void* memory) const { operator delete(memory, kScratchAlignment); }
};

// Returns the new value. Jobs come in bursts, and waking from sleep takes longer than a small one,
// so this polls first. It yields meanwhile, since the caller's other threads may want the core.
uint32_t await_change(const std::atomic<uint32_t>& value, uint32_t old) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (value == old && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  value.wait(old);
  return value;
}

}  // namespace

// The caller of a job works on it, and waits only for the helpers that have joined it. So a job
// ends even if no helper gets a core. Helpers join without a lock, on which all but one would
// sleep.
class ThreadPool::State {
 public:
  explicit State(int32_t threads) {
    scratch_.reserve(threads);
    for (int32_t i = 0; i < threads; ++i) {
      scratch_.emplace_back(operator new(kScratchBytes, kScratchAlignment));
    }
    try {
      for (int32_t i = 1; i < threads; ++i) helpers_.emplace_back(&State::help, this, i);
    } catch (...) {
      stop();
      throw;
    }
  }

  ~State() { stop(); }
  State(const State&) = delete;
  State& operator=(const State&) = delete;

  int32_t threads() const { return static_cast<int32_t>(scratch_.size()); }

  // The child of a fork has none of the helpers.
  bool forked() const { return getpid() != process_; }

  void run(int64_t count, const void* context, Function function) {
    Job job{count, context, function};
    const std::scoped_lock turn(turn_);
    if (count == 1 || helpers_.empty() || forked()) return job.work(scratch_[0].get());
    job_ = &job;
    post();
    job.work(scratch_[0].get());
    job_ = nullptr;
    for (uint32_t working = working_; working > 0;) working = await_change(working_, working);
  }

 private:
  struct Job {
    int64_t count;
    const void* context;
    Function function;
    std::atomic<int64_t> next = 0;

    void work(void* scratch) {
      for (int64_t index = next++; index < count; index = next++) function(context, index, scratch);
    }
  };

  void post() {
    ++posts_;
    posts_.notify_all();
  }

  void help(int32_t thread) {
    for (uint32_t seen = await_change(posts_, 0); !stopping_; seen = await_change(posts_, seen)) {
      ++working_;  // Before it looks for the job, so that the caller sees it or it sees no job.
      if (Job* job = job_) job->work(scratch_[thread].get());
      if (--working_ == 0) working_.notify_one();
    }
  }

  void stop() {
    stopping_ = true;
    post();
    for (std::thread& helper : helpers_) helper.join();
  }

  const pid_t process_ = getpid();
  std::vector<std::unique_ptr<void, FreeScratch>> scratch_;
  std::vector<std::thread> helpers_;
  std::mutex turn_;  // Held for a whole job.

  std::atomic<Job*> job_ = nullptr;
  std::atomic<bool> stopping_ = false;
  std::atomic<uint32_t> posts_ = 0;
  std::atomic<uint32_t> working_ = 0;
};

int32_t ThreadPool::available_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, static_cast<int32_t>(std::thread::hardware_concurrency()));
}

ThreadPool::ThreadPool(int32_t threads) : state_(std::make_unique<State>(std::max(threads, 1))) {}

ThreadPool::~ThreadPool() {
  // Joining threads that the fork left behind would never return.
  if (state_->forked()) [[maybe_unused]]
    const State* abandoned = state_.release();
}

int32_t ThreadPool::threads() const { return state_->threads(); }

void ThreadPool::run(int64_t count, const void* context, Function function) {
  if (count > 0) state_->run(count, context, function);
}

}  // namespace attn
