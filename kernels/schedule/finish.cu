// The finish kernel. It is bound by latency, so it finds its first task while the attention kernel
// still runs, and it is small enough to wait beside a decode block on one SM.
#include "kernels/common/dependent_launch.h"
#include "kernels/common/shared_memory.h"
#include "kernels/schedule/finish.h"
#include "kernels/schedule/padding.h"
#include "kernels/schedule/schedule.h"
#include "src/base/gpu.h"

namespace attn {
namespace {

constexpr int kBlocks = 128;  // Each further 128 would add 0.15 us to every run.
constexpr int kMaxThreads = 512;
constexpr int kMinWays = 4;  // Where there are several.
constexpr int kMaxWays = 32;
constexpr int64_t kLargeMergeFloats = 1 << 20;
constexpr int kThreadBytes = sizeof(Float4) + sizeof(float2);  // Of shared memory.

// A way is one of the threads that share a task's splits. There are more while that shortens their
// chains of loads and there are threads to spare. Their number decides the order of the sum, so
// batch invariance fixes it.
ATTN_DEVICE int ways_for(const RunParams& p, const Header& header, int64_t tasks) {
  if (p.problem.batch_invariant) return kMinWays;
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  if (header.merge_splits <= SplitReader::kBatch || kMinWays * tasks > threads) return 1;
  int ways = kMinWays;
  while (ways < kMaxWays && header.merge_splits > SplitReader::kBatch * ways &&
         2 * ways * tasks <= threads)
    ways *= 2;
  return ways;
}

// The block's first `tasks` threads end with the blend of all that have their task.
ATTN_DEVICE void blend_ways(Blend& blend, int tasks, int ways) {
  auto* const values = reinterpret_cast<Float4*>(dynamic_shared);
  auto* const totals = reinterpret_cast<float2*>(dynamic_shared + blockDim.x);
  const auto thread = static_cast<int>(threadIdx.x);
  values[thread] = blend.values;
  totals[thread] = {blend.max2, blend.sum};
  __syncthreads();  // Publishes them.
  if (thread >= tasks) return;
  blend = {};
#pragma unroll 1
  for (int way = 0; way < ways; way += kMinWays) {
    const int first = thread + way * tasks;
    float top = blend.max2;
    for (int i = 0; i < kMinWays; ++i) top = fmaxf(top, totals[first + i * tasks].x);
    blend.rebase(top);
    for (int i = 0; i < kMinWays; ++i) {
      const float2 total = totals[first + i * tasks];
      const float weight = top == -INFINITY ? 0 : weight_of(total.x - top);
      blend.sum += weight * total.y;
      blend.add(weight, values[first + i * tasks]);
    }
  }
}

template <bool kPrefixes>
ATTN_DEVICE void merge_splits(const RunParams& p, const Header& header) {
  const int row_tasks = p.problem.dim_v / 4;
  const int64_t tasks = int64_t{header.merges} * header.merge_rows * row_tasks;
  if (tasks == 0) return;
  const int ways = ways_for(p, header, tasks);
  const int block_tasks = static_cast<int>(blockDim.x) / ways;
  const int way = static_cast<int>(threadIdx.x) / block_tasks;
  for (int64_t first = int64_t{blockIdx.x} * block_tasks; first < tasks;
       first += int64_t{gridDim.x} * block_tasks) {
    const int64_t wanted = first + threadIdx.x % block_tasks;
    const int64_t task = lesser(wanted, tasks - 1);
    const int64_t row_index = divided<int64_t>(task, row_tasks);
    const SplitRow row(p, header, static_cast<int32_t>(row_index));
    int column = static_cast<int>(task - row_index * row_tasks) * 4;
    int stores = way == 0 && wanted < tasks && row.exists() ? 1 : 0;
    settle(column);
    settle(stores);
    MergeTarget target(p, row);
    Blend blend =
        blend_splits<kPrefixes>(p, row, target, column, way, ways, [] { wait_for_prior_kernel(); });
    if (ways > 1) blend_ways(blend, block_tasks, ways);
    if (stores != 0) target.store(p, column, blend);
    if (ways > 1) __syncthreads();  // Shared memory has been read.
  }
}

template <bool kPrefixes>
__global__ void __launch_bounds__(kMaxThreads, 2)
    finish_kernel(const ATTN_GRID_CONSTANT RunParams p) {
  allow_next_kernel();
  const Header header = *p.workspace.header;
  const auto thread = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  const auto threads = static_cast<int>(gridDim.x * blockDim.x);
  const bool usable = p.can_follow(header);
  if (usable) merge_splits<kPrefixes>(p, header);

  const PaddingShare padding(p, usable ? padding_tokens(p, header) : Range{}, thread, threads);
  if (thread > 0 && padding.empty()) return;
  wait_for_prior_kernel();
  padding.fill(p);
  if (thread == 0 && !usable) report_unusable_schedule(p, *p.workspace.header);
}

}  // namespace

void load_finish_kernel() {
  gpu::load(finish_kernel<false>);
  gpu::load(finish_kernel<true>);
}

void launch_finish(const RunParams& params, void* stream) {
  const int64_t floats = int64_t{params.workspace.partial_rows} * params.problem.dim_v;
  // Larger blocks merge faster, but keep the next run's blocks off their SMs for longer.
  const bool large = floats > kLargeMergeFloats;
  const int threads = params.workspace.prefill.rows > 0 ? kMaxThreads / 2
                      : large                           ? kMaxThreads
                                                        : kMaxThreads / 4;
  gpu::launch_dependent(params.problem.shared_prefixes ? finish_kernel<true> : finish_kernel<false>,
                        kBlocks, threads, size_t{kThreadBytes} * threads, stream, params);
}

}  // namespace attn
