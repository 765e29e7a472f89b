#include <cuda_runtime.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "src/cli/bench/cuda_tools.h"
#include "src/cli/bench/random.h"

namespace attn::cli {
namespace {

constexpr int kThreads = 256;
constexpr int kDrawBlocks = 2048;
constexpr uint64_t kSpinNanoseconds = 2'000'000;

template <typename Element>
struct alignas(kDrawsPerHash * sizeof(Element)) Draws {
  Element values[kDrawsPerHash];
};

template <typename Element>
__global__ void bench_draw(Draws<Element>* to, const Element* __restrict__ table, uint64_t first,
                           uint64_t groups) {
  constexpr uint64_t kStride = uint64_t{kDrawBlocks} * kThreads;
  for (uint64_t group = blockIdx.x * kThreads + threadIdx.x; group < groups; group += kStride) {
    Draws<Element> draws;
#pragma unroll
    for (int i = 0; i < kDrawsPerHash; i++) {
      draws.values[i] = table[table_entry((first / kDrawsPerHash + group) * kDrawsPerHash + i)];
    }
    to[group] = draws;
  }
}

__device__ float separator_values[kThreads];

__global__ void bench_separator() { separator_values[threadIdx.x] += 1; }

__device__ uint64_t nanoseconds() {
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void bench_spin() {
  const uint64_t start = nanoseconds();
  while (nanoseconds() - start < kSpinNanoseconds) {
  }
}

void require_success(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
  }
}

template <typename Element>
void draw(void* to, const void* table, uint64_t first, uint64_t count, void* stream) {
  bench_draw<<<kDrawBlocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(
      static_cast<Draws<Element>*>(to), static_cast<const Element*>(table), first,
      count / kDrawsPerHash);
}

auto create_event() {
  cudaEvent_t event = nullptr;
  require_success(cudaEventCreate(&event));
  return std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>(event, cudaEventDestroy);
}

}  // namespace

void cuda_draw(void* to, const void* table, int element_bytes, uint64_t first, uint64_t count,
               void* stream) {
  if (element_bytes == 1) draw<uint8_t>(to, table, first, count, stream);
  if (element_bytes == 2) draw<uint16_t>(to, table, first, count, stream);
  if (element_bytes == 4) draw<uint32_t>(to, table, first, count, stream);
  require_success(cudaGetLastError());
}

void cuda_separator(void* stream) {
  bench_separator<<<1, kThreads, 0, static_cast<cudaStream_t>(stream)>>>();
}

double cuda_time_us(const std::function<void()>& enqueue, void* stream) {
  auto* const queue = static_cast<cudaStream_t>(stream);
  const auto start = create_event();
  const auto stop = create_event();
  bench_spin<<<1, 1, 0, queue>>>();
  require_success(cudaGetLastError());
  require_success(cudaEventRecord(start.get(), queue));
  enqueue();
  require_success(cudaEventRecord(stop.get(), queue));
  require_success(cudaEventSynchronize(stop.get()));
  float milliseconds = 0;
  require_success(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()));
  return milliseconds * 1000.0;
}

}  // namespace attn::cli
