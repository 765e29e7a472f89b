// The schedule kernel: one block, bound by latency.
#include "kernels/common/dependent_launch.h"
#include "kernels/common/lanes.h"
#include "kernels/schedule/partition.h"
#include "kernels/schedule/schedule.h"
#include "src/backends/gpu.h"

namespace attn {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kLanes;
constexpr int kMaxSums = 4;
// A ledger up to this long stays in shared memory, where searching it is several times faster.
constexpr int kSharedEntries = 288;

struct GpuBlock {
  int64_t (*warp_sums)[kMaxSums];

  ATTN_DEVICE static int32_t thread() { return static_cast<int32_t>(threadIdx.x); }
  ATTN_DEVICE static int32_t threads() { return kThreads; }
  ATTN_DEVICE static void sync() { __syncthreads(); }
  ATTN_DEVICE static int32_t add(int32_t* x, int32_t n) { return atomicAdd(x, n); }
  ATTN_DEVICE static void min(int32_t* x, int32_t n) { atomicMin(x, n); }
  ATTN_DEVICE static void max(int32_t* x, int32_t n) { atomicMax(x, n); }

  template <int N>
  ATTN_DEVICE Sums<N> scan(const Sums<N>& sums, Sums<N>& total) const {
    const int lane = thread() % kLanes;
    const int warp = thread() / kLanes;
    Sums<N> running = sums;
    for (int distance = 1; distance < kLanes; distance *= 2) {
      for (int64_t& sum : running.of) {
        const int64_t lower = from_lane(static_cast<long long>(sum), lane - distance);
        if (lane >= distance) sum += lower;
      }
    }
    sync();  // The last scan's readers are done with warp_sums.
    if (lane == kLanes - 1) {
      for (int i = 0; i < N; ++i) warp_sums[warp][i] = running.of[i];
    }
    sync();
    Sums<N> before;
    for (int w = 0; w < kWarps; ++w) {
      for (int i = 0; i < N; ++i) {
        if (w == warp) before.of[i] = total.of[i] + running.of[i] - sums.of[i];
        total.of[i] += warp_sums[w][i];
      }
    }
    return before;
  }
};

__global__ void __launch_bounds__(kThreads)
    schedule_kernel(const ATTN_GRID_CONSTANT ScheduleParams p) {
  // Bytes, since clang refuses shared memory of a type that has initialisers.
  alignas(Entry) __shared__ char ledger_bytes[kSharedEntries * sizeof(Entry)];
  __shared__ Tally tally;
  __shared__ int64_t warp_sums[kWarps][kMaxSums];
  wait_for_prior_kernel();
  auto* const ledger = reinterpret_cast<Entry*>(ledger_bytes);
  const bool fits = p.num_requests + p.num_prefixes <= kSharedEntries;
  partition(GpuBlock{warp_sums}, p, fits ? ledger : p.workspace.ledger, tally);
  __threadfence();  // The next kernel reads the schedule before it waits for this one.
}

}  // namespace

void load_schedule_kernels() {
  gpu::load(schedule_kernel);
  load_finish_kernel();
}

void launch_schedule(const ScheduleParams& params, void* stream) {
  gpu::launch_dependent(schedule_kernel, 1, kThreads, 0, stream, params);
}

}  // namespace attn
