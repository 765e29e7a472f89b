// The CPU backend's threads, and the scratch memory of each.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace attn {

// Threads may share a pool: their jobs take turns.
class ThreadPool {
 public:
  static constexpr size_t kScratchBytes = size_t{2} << 20;

  // The cores that this process may use.
  static int32_t available_cores();

  // `threads` counts the caller of for_each, so 1 starts none.
  explicit ThreadPool(int32_t threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int32_t threads() const;

  // Calls task(index, scratch) for each index below `count`, starting them in order, and returns
  // when all are done. `scratch` is kScratchBytes, aligned to 64, that no other running task has. A
  // task must not throw or use the pool.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    run(count, &task, [](const void* context, int64_t index, void* scratch) {
      (*static_cast<const Task*>(context))(index, scratch);
    });
  }

 private:
  using Function = void (*)(const void* context, int64_t index, void* scratch);
  class State;

  void run(int64_t count, const void* context, Function function);

  std::unique_ptr<State> state_;
};

}  // namespace attn
