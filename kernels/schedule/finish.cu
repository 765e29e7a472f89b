// The finish kernel. It is bound by latency, so it finds its first task while the attention kernel
// still runs, and it is small enough to wait beside a decode block on one SM.
#include "kernels/common/dependent_launch.h"
#include "kernels/common/lanes.h"
#include "kernels/schedule/finish.h"
#include "kernels/schedule/schedule.h"
#include "src/backends/gpu.h"

namespace attn {
namespace {

constexpr int kBlocks = 128;  // Each further 128 would add 0.15 us to every run.
constexpr int kMaxThreads = 512;
constexpr int kMaxWays = 16;

// How many lanes share a task's splits: more while that shortens their chains of loads and there
// are threads to spare. It decides the order of the sum, so batch invariance fixes it.
ATTN_DEVICE int ways_for(const RunParams& p, const Header& header, int64_t tasks, int threads) {
  if (p.problem.batch_invariant) return 2;
  int ways = 1;
  while (ways < kMaxWays && header.merge_splits > 4 * ways && 2 * ways * tasks <= threads)
    ways *= 2;
  return ways;
}

// Every lane ends with the blend of the lanes that differ from it in the bits from `low` up.
ATTN_DEVICE void blend_lanes(Blend& blend, int low) {
  float top = blend.max2;
  for (int bit = low; bit < kLanes; bit *= 2) top = fmaxf(top, from_lane_xor(top, bit));
  blend.rebase(top);
  for (int bit = low; bit < kLanes; bit *= 2) {
    const Float4 v = blend.values;
    blend.sum += from_lane_xor(blend.sum, bit);
    blend.add(1, {from_lane_xor(v.x, bit), from_lane_xor(v.y, bit), from_lane_xor(v.z, bit),
                  from_lane_xor(v.w, bit)});
  }
}

ATTN_DEVICE void merge_splits(const RunParams& p, const Header& header, int thread, int threads) {
  const int row_tasks = p.problem.dim_v / 4;
  const int64_t tasks = int64_t{header.merges} * header.merge_rows * row_tasks;
  const int ways = ways_for(p, header, tasks, threads);
  const int warp_tasks = kLanes / ways;
  const int lane = thread % kLanes;
  for (int64_t first = thread / kLanes * warp_tasks; first < tasks; first += threads / ways) {
    const int64_t task = first + lane % warp_tasks;
    const MergeRow row(p, header, static_cast<int32_t>(lesser(task, tasks - 1) / row_tasks));
    const int column = static_cast<int>(task % row_tasks) * 4;
    const bool exists = task < tasks && row.exists();
    wait_for_prior_kernel();
    Blend blend = exists ? blend_splits(p, row, column, lane / warp_tasks, ways) : Blend{};
    blend_lanes(blend, warp_tasks);
    if (exists && lane < warp_tasks) store_blend(p, row, column, blend);
  }
}

__global__ void __launch_bounds__(kMaxThreads, 2) finish_kernel(const ATTN_GRID_CONSTANT RunParams p) {
  allow_next_kernel();
  const Header header = *p.workspace.header;
  const auto thread = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  const auto threads = static_cast<int>(gridDim.x * blockDim.x);
  const bool usable = p.can_follow(header);
  if (usable) merge_splits(p, header, thread, threads);

  const int row_tasks = p.problem.dim_v / 4;
  const int64_t padding = usable ? padding_rows(p, header) * row_tasks : 0;
  if (thread > 0 && thread >= padding) return;
  wait_for_prior_kernel();
  for (int64_t task = thread; task < padding; task += threads) {
    fill_padding(p, header, task / row_tasks, static_cast<int>(task % row_tasks) * 4);
  }
  if (thread > 0) return;
  if (usable) {
    p.workspace.header->prefill_ticket = 0;
  } else {
    report_unusable_schedule(p, *p.workspace.header);
  }
}

}  // namespace

void load_finish_kernel() { gpu::load(finish_kernel); }

void launch_finish(const RunParams& params, void* stream) {
  const int64_t floats = int64_t{params.workspace.partial_rows} * params.problem.dim_v;
  const bool large = params.workspace.prefill.rows > 0 || floats > (1 << 20);
  gpu::launch_dependent(finish_kernel, kBlocks, large ? kMaxThreads : kMaxThreads / 4, 0, stream, params);
}

}  // namespace attn
