// The benchmark's own CUDA kernels. They are defined only where kWithCuda holds.
#pragma once

#include <cstdint>
#include <functional>

namespace attn::cli {

#ifdef ATTN_CLI_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

// Sets element i of `to` to table[table_entry(first + i)]. `first` and `count` are multiples of
// kDrawsPerHash.
void cuda_draw(void* to, const void* table, int element_bytes, uint64_t first, uint64_t count,
               void* stream);

// An ordinary small kernel, as runs between two attention calls in a model.
void cuda_separator(void* stream);

// The microseconds that the work from `enqueue` takes on the device. It waits behind a 2 ms spin
// kernel, which hides the host's launch latency.
double cuda_time_us(const std::function<void()>& enqueue, void* stream);

}  // namespace attn::cli
