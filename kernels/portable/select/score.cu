// Runs the schedule and the plain scorer in GPU blocks.
#include "kernels/common/dependent_launch.h"
#include "kernels/common/lanes.h"
#include "kernels/portable/select/launch.h"
#include "kernels/select/schedule.h"
#include "kernels/select/score.h"
#include "src/base/gpu.h"

namespace attn::select {
namespace {

constexpr int kScheduleThreads = 128;

template <int kThreads>
struct GpuBlock {
  static constexpr int kLanes = attn::kLanes;
  static constexpr int32_t threads = kThreads;
  int32_t thread;

  ATTN_DEVICE static void sync() { __syncthreads(); }

  ATTN_DEVICE static Rank max(Rank x) {
    for (int other = kLanes / 2; other > 0; other /= 2) x = greater(x, from_lane_xor(x, other));
    return x;
  }
};

// A block for each round.
__global__ void __launch_bounds__(kScheduleThreads)
    select_schedule_kernel(const ATTN_GRID_CONSTANT ScheduleParams p) {
  __shared__ Sums sums[kScheduleThreads];
  wait_for_prior_kernel();
  const GpuBlock<kScheduleThreads> block{static_cast<int32_t>(threadIdx.x)};
  RoundScheduler(p, static_cast<int32_t>(blockIdx.x), block, sums).run();
}

__global__ void __launch_bounds__(kScoreThreads)
    score_kernel(const ATTN_GRID_CONSTANT RunParams p) {
  __shared__ Queries queries;
  wait_for_prior_kernel();
  allow_next_kernel();
  const GpuBlock<kScoreThreads> block{static_cast<int32_t>(threadIdx.x)};
  Scorer(p, block, queries).run(static_cast<int32_t>(blockIdx.x));
}

}  // namespace

void load_schedule() { gpu::load(select_schedule_kernel); }

void launch_schedule(const ScheduleParams& p, void* stream) {
  gpu::launch_dependent(select_schedule_kernel, rounds_for(p.workspace, p.problem.max_tokens),
                        kScheduleThreads, 0, stream, p);
}

void load_score() { gpu::load(score_kernel); }

void launch_score(const RunParams& p, void* stream) {
  gpu::launch_dependent(score_kernel, p.workspace.tiling.workers, kScoreThreads, 0, stream, p);
}

}  // namespace attn::select
