// Finds a round's segments, and sorts the pairs of each by block. A cluster takes a segment, and
// each of its GPU blocks counts some of the pairs in shared memory. The order within a block of
// keys varies from run to run, and no result depends on it.
#include "kernels/common/convert.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/common/lane_sums.h"
#include "kernels/common/shared_memory.h"
#include "kernels/common/warmer.h"
#include "kernels/sm90/block_prefill/round.h"
#include "kernels/sm90/ptx/cluster.h"
#include "src/base/cuda/runtime.h"

namespace attn::sm90::block_prefill {
namespace {

constexpr int kThreads = 1024;
constexpr int kRanks = 8;  // GPU blocks in a cluster.
constexpr int kOwnPairs = kRoundPairs / (kRanks * kThreads);
constexpr int kOwnBlocks = kMaxBlocks / kThreads;

using Counts = Packed<int32_t, kOwnBlocks>;

struct Shared {
  Counts counts[kThreads];  // Of this rank's pairs, for each block of keys.
  Counts starts[kThreads];  // Where those go.
  Segment segment;
  int32_t warp_sums[kLanes];
  ParameterWarmer<kThreads / kLanes> warmer;
};

ATTN_DEVICE int rank() { return static_cast<int>(blockIdx.y); }
ATTN_DEVICE int thread() { return static_cast<int>(threadIdx.x); }

// Leaves `segment` as it is unless the round has one of that number.
ATTN_DEVICE void find_segment(const RunParams& p, const Round& round, int number,
                              Segment& segment) {
  const Header header = *p.workspace.header;
  if (!p.can_follow(header)) return;
  for (int32_t i = thread(); i < header.prefill_items; i += kThreads) {
    const Item& item = p.workspace.prefill_items[i];
    for (int32_t head = divided(round.lists.begin, round.tokens);
         head * round.tokens < round.lists.end; ++head) {
      const int32_t begin = head * round.tokens + item.q_begin - round.lists.begin;
      const Range lists = intersection({begin, begin + item.q_len}, {0, round.lists.size()});
      if (lists.empty() || ceil_div(lists.begin, kMinSparsePrefillTokens) != number) continue;
      segment = {.item = i,
                 .head = head,
                 .first_token = item.q_begin + lists.begin - begin,
                 .lists = lists,
                 .blocks = granules_of(item.stored, p.problem.block_size)};
    }
  }
}

// A block's place in the order is its number with the bits reversed. Neighbours tend to be chosen
// equally often, and a GPU block that got all the rare ones would spend its time loading them.
ATTN_DEVICE int bin_bits(const Segment& segment) {
  return 32 - __clz(greater(segment.blocks.end - 1, 1));
}

ATTN_DEVICE int bin_of(const Segment& segment, int32_t block) {
  return static_cast<int>(__brev(block) >> (32 - bin_bits(segment)));
}

// Finds `starts` from the counts of all ranks, and returns their sum.
ATTN_DEVICE int32_t find_starts(const Segment& segment, Shared& shared) {
  Counts all{};
  Counts starts{};
  if (thread() * kOwnBlocks < 1 << bin_bits(segment)) {
#pragma unroll
    for (int other = 0; other < kRanks; ++other) {
      const auto theirs =
          load_as<Counts>(__cluster_map_shared_rank(shared.counts + thread(), other));
      for (int i = 0; i < kOwnBlocks; ++i) {
        all.part[i] += theirs.part[i];
        starts.part[i] += other < rank() ? theirs.part[i] : 0;
      }
    }
  }
  int32_t own = 0;
  for (int i = 0; i < kOwnBlocks; ++i) starts.part[i] += own, own += all.part[i];
  const RunningSum sum = running_sum<kThreads / kLanes>(own, shared.warp_sums);
  for (int32_t& start : starts.part) start += sum.before;
  shared.starts[thread()] = starts;
  __syncthreads();  // Publishes them.
  return sum.total;
}

// Returns how many pairs it has sorted.
ATTN_DEVICE int32_t sort(const RunParams& p, const Round& round, Shared& shared) {
  const Segment segment = shared.segment;
  const int32_t first_pair = segment.lists.begin << round.list_bits;
  const auto index_of = [&](int n) {
    return first_pair + (n * kRanks + rank()) * kThreads + thread();
  };
  int32_t blocks[kOwnPairs];
#pragma unroll
  for (int n = 0; n < kOwnPairs; ++n) {
    const int32_t list = index_of(n) >> round.list_bits;
    blocks[n] = segment.entry(p, list, index_of(n) - (list << round.list_bits));
  }
  int32_t places[kOwnPairs];
#pragma unroll
  for (int n = 0; n < kOwnPairs; ++n) {
    if (segment.blocks.contains(blocks[n]))
      places[n] =
          atomicAdd(reinterpret_cast<int32_t*>(shared.counts) + bin_of(segment, blocks[n]), 1);
  }
  __cluster_barrier_arrive();
  __cluster_barrier_wait();  // All have counted.
  const int32_t pairs = find_starts(segment, shared);

  wait_for_prior_kernel();
#pragma unroll
  for (int n = 0; n < kOwnPairs; ++n) {
    if (!segment.blocks.contains(blocks[n])) continue;
    const int32_t start =
        reinterpret_cast<const int32_t*>(shared.starts)[bin_of(segment, blocks[n])];
    round.sorted[first_pair + start + places[n]] = {static_cast<uint16_t>(index_of(n)),
                                                    static_cast<uint16_t>(blocks[n])};
  }
  leave_cluster();
  return pairs;
}

// As a prefill kernel with work, it may read the lists before it has waited.
__global__ void __launch_bounds__(kThreads)
    sort_kernel(const __grid_constant__ RunParams p, const __grid_constant__ Round round) {
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  allow_next_kernel();
  shared.warmer.warm(p);
  shared.counts[thread()] = {};
  if (thread() == 0) shared.segment = {};
  __syncthreads();  // Before another thread finds the segment,
  find_segment(p, round, static_cast<int>(blockIdx.x), shared.segment);
  __syncthreads();  // and before all read it.
  const int32_t pairs = shared.segment.lists.empty() ? 0 : sort(p, round, shared);
  if (rank() + thread() > 0) return;
  wait_for_prior_kernel();
  Segment segment = shared.segment;
  segment.pairs = pairs;
  round.segments[blockIdx.x] = segment;
}

}  // namespace

void load_sort() { cuda::load(sort_kernel, sizeof(Shared)); }

void launch_sort(const RunParams& p, const Round& round, void* stream) {
  cuda::launch_in_clusters(sort_kernel, dim3(kSegments, kRanks), kThreads, sizeof(Shared), stream,
                           p, round);
}

}  // namespace attn::sm90::block_prefill
