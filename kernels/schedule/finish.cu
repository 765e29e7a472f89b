// The finish kernel. It is bound by latency, so it finds its first task while the attention kernel
// still runs, and it is small enough to wait beside a decode block on one SM. An MLA block leaves
// it no room, and then the time that it takes to start counts too.
#include "kernels/common/dependent_launch.h"
#include "kernels/common/lanes.h"
#include "kernels/common/shared_memory.h"
#include "kernels/common/warmer.h"
#include "kernels/schedule/finish.h"
#include "kernels/schedule/padding.h"
#include "kernels/schedule/schedule.h"
#include "src/base/gpu.h"

namespace attn {
namespace {

constexpr int kBlocks = 128;  // Each further 128 would add 0.15 us to every run.
// Hopper deals blocks to its GPCs in turn, and the model's next products go on where this launch
// leaves off. The wrong place costs a product of few rows up to a tenth of its speed. This many
// blocks, in pairs, leave the turn as they found it beside a decode kernel that fills 128 SMs.
constexpr int kNeutralBlocks = 68;
constexpr int kFewTokens = 16;
constexpr int kMinThreads = 128;
constexpr int kMaxThreads = 512;
constexpr int kMinWays = 4;  // Where there are several.
constexpr int kMaxWays = 32;
constexpr int kLineTasks = kLineFloats / 4;
constexpr int64_t kLargeMergeFloats = 1 << 20;
constexpr int kThreadBytes = sizeof(Float4) + sizeof(float2);  // Of shared memory.

// A way is one of the threads that share a task's splits. There are more while that shortens their
// chains of loads and there are threads to spare. Their number decides the order of the sum, so
// batch invariance fixes it.
ATTN_DEVICE int ways_for(const RunParams& p, const Header& header, int64_t tasks) {
  if (p.problem.batch_invariant) return kMinWays;
  const int64_t threads = int64_t{kBlocks} * blockDim.x;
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

// The threads that share a row. Where there are more tasks than threads, each takes several of the
// same row, which it then finds only once.
ATTN_DEVICE int row_threads_for(const RunParams& p, int64_t rows, int ways) {
  int row_threads = p.problem.dim_v / 4;
  while (rows * row_threads * ways > gridDim.x * blockDim.x && row_threads % (2 * kLineTasks) == 0)
    row_threads /= 2;
  return row_threads;
}

template <bool kPrefixes>
ATTN_DEVICE void merge_splits(const RunParams& p, const Header& header) {
  const int64_t rows = int64_t{header.merges} * header.merge_rows;
  if (rows == 0) return;
  const int ways = ways_for(p, header, rows * (p.problem.dim_v / 4));
  const int row_threads = row_threads_for(p, rows, ways);
  const int64_t tasks = rows * row_threads;
  // These are powers of two, and a division would be slow.
  const int block_tasks = static_cast<int>(blockDim.x) >> count_bits(ways - 1);
  const int way = static_cast<int>(threadIdx.x) >> count_bits(block_tasks - 1);
  // Neighbouring lanes must be the only readers of each line.
  const bool discards =
      (row_threads | block_tasks) % kLineTasks == 0 &&
      reinterpret_cast<uintptr_t>(p.workspace.partial_out) % (4 * kLineFloats) == 0;
  for (int64_t first = int64_t{blockIdx.x} * block_tasks; first < tasks;
       first += int64_t{gridDim.x} * block_tasks) {
    const int64_t wanted = first + (threadIdx.x & (block_tasks - 1));
    const int64_t task = lesser(wanted, tasks - 1);
    const int64_t row_index = divided<int64_t>(task, row_threads);
    const SplitRow row(p, header, static_cast<int32_t>(row_index));
    int column = static_cast<int>(task - row_index * row_threads) * 4;
    int is_real = wanted < tasks && row.exists() ? 1 : 0;
    settle(column);
    settle(is_real);
    MergeTarget target(p, row);
    const SplitReader own(row, row.merge.own, way, ways);
    const SplitReader prefix(row, kPrefixes ? row.merge.prefix : Splits{}, way, ways);
    wait_for_prior_kernel();
    target.read_constants(p);
    ATTN_ROLLED
    for (; column < p.problem.dim_v; column += 4 * row_threads) {
      Blend blend;
      own.add_to(blend, p, column);
      if (kPrefixes) prefix.add_to(blend, p, column);
      sync_lanes();  // They have read their lines.
      if (discards && is_real != 0) own.discard(p, column);
      if (ways > 1) blend_ways(blend, block_tasks, ways);
      if (is_real != 0 && way == 0) target.store(p, column, blend);
      if (ways > 1) __syncthreads();  // Shared memory has been read.
    }
  }
}

template <bool kPrefixes>
__global__ void __launch_bounds__(kMaxThreads, 2)
    finish_kernel(const ATTN_GRID_CONSTANT RunParams p) {
  allow_next_kernel();
  const Header header = *p.workspace.header;
  __shared__ ParameterWarmer<kMinThreads / kLanes> warmer;
  if (threadIdx.x < kMinThreads) warmer.warm(p);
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

// Small blocks crowd onto the SMs that decode leaves idle, which would then have most padding to
// clear. With more blocks than fit at once, the others take their share.
int blocks_for(const RunParams& p) {
  constexpr int64_t kBlockBytes = 32 << 10;
  if (p.keep_padding || p.workspace.prefill.rows > 0) return kBlocks;
  const int64_t bytes =
      int64_t{p.num_tokens} * p.problem.q_heads * p.problem.dim_v * dtype_bytes(p.out.dtype);
  return static_cast<int>(clamped<int64_t>(bytes / kBlockBytes, kBlocks, 8 * kBlocks));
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
                                                        : kMinThreads;
  const auto kernel = params.problem.shared_prefixes ? finish_kernel<true> : finish_kernel<false>;
  const size_t bytes = size_t{kThreadBytes} * threads;
  if (threads == kMinThreads && params.num_tokens <= kFewTokens && gpu::has_clusters()) {
    gpu::launch_in_pairs(kernel, kNeutralBlocks, threads, bytes, stream, params);
  } else {
    gpu::launch_dependent(kernel, blocks_for(params), threads, bytes, stream, params);
  }
}

}  // namespace attn
