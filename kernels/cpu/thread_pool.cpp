#include "kernels/cpu/thread_pool.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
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

// Jobs come in bursts, and waking from sleep takes longer than a small one: poll briefly first.
template <class Predicate>
void poll_for(const Predicate& ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(50);
  while (!ready() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

}  // namespace

// The caller of a job works on it, and waits only for the helpers that have joined it. So a job
// ends even if no helper gets a core.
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
    {
      const std::scoped_lock lock(mutex_);
      job_ = &job;
      ++posts_;
    }
    posted_.notify_all();
    job.work(scratch_[0].get());

    const auto alone = [this] { return working_ == 0; };
    poll_for(alone);
    std::unique_lock lock(mutex_);
    job_ = nullptr;
    left_.wait(lock, alone);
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

  void help(int32_t thread) {
    uint64_t seen = 0;
    const auto news = [&] { return posts_ != seen; };
    while (true) {
      poll_for(news);
      std::unique_lock lock(mutex_);
      posted_.wait(lock, news);
      if (stopping_) return;
      seen = posts_;
      Job* job = job_;
      if (job == nullptr) continue;
      ++working_;
      lock.unlock();
      job->work(scratch_[thread].get());
      lock.lock();
      if (--working_ == 0) left_.notify_one();
    }
  }

  void stop() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
      ++posts_;
    }
    posted_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
  }

  const pid_t process_ = getpid();
  std::vector<std::unique_ptr<void, FreeScratch>> scratch_;
  std::vector<std::thread> helpers_;
  std::mutex turn_;  // Held for a whole job.

  std::mutex mutex_;  // Guards changes to what follows. The atomics are also polled without it.
  std::condition_variable posted_;
  std::condition_variable left_;
  Job* job_ = nullptr;
  bool stopping_ = false;
  std::atomic<uint64_t> posts_ = 0;
  std::atomic<int32_t> working_ = 0;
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
