// Hands out parts of a task's scratch memory, each on its own cache lines.
#pragma once

#include "kernels/common/hd.h"
#include "kernels/cpu/thread_pool.h"

#include <cassert>

namespace attn::cpu {

class Scratch {
 public:
  explicit Scratch(void* memory) : memory_(static_cast<char*>(memory)) {}

  // Uninitialised.
  template <class T>
  T* take(int64_t count) {
    T* part = reinterpret_cast<T*>(memory_ + used_);
    used_ += round_up<size_t>(count * sizeof(T), 64);
    assert(used_ <= ThreadPool::kScratchBytes);
    return part;
  }

 private:
  char* memory_;
  size_t used_ = 0;
};

}  // namespace attn::cpu
