// Keeps the top k of each list. Where there are few lists, a cluster of blocks shares each.
//
// A block reads its slice of the ranks twice: for a histogram that bounds the best, and to
// shortlist those that reach the bound. All else works on the shortlist, in shared memory. While
// that would overflow, as with crowded scores or many ties, the whole slice stands in for it.
#include "kernels/common/code_prefetch.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/common/shared_memory.h"
#include "kernels/common/warmer.h"
#include "kernels/portable/select/cut.h"
#include "kernels/portable/select/launch.h"
#include "kernels/portable/select/short_list.h"
#include "src/base/gpu.h"

namespace attn::select {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kShortThreads = 128;
constexpr int kCodeBytes = 64 << 10;
constexpr int kShortlist = 3840;
constexpr int kRun = 4;  // Ranks in one load.
using Run = Packed<Rank, kRun>;

struct Shared {
  CutFinder finder;
  ParameterWarmer<kMaxThreads / kLanes> warmer;
  int32_t warp_sums[kLanes];
  Rank ranks[kShortlist];
  int32_t candidates[kShortlist];
};

// At most a line for each thread.
ATTN_DEVICE void prefetch(const List& list, Range ranks) {
  const int32_t own = ranks.begin + thread() * kLanes;
  if (own < ranks.end) prefetch_line(list.ranks() + own);
}

template <class Visitor>
ATTN_DEVICE void for_each_rank(const List& list, Range slice, const Visitor& visit) {
  constexpr int kLoads = 4;
  const int32_t whole = slice.end / kRun * kRun;
  if (whole + thread() < slice.end && !slice.empty()) visit(list.ranks()[whole + thread()]);
  // From the end, so that L2 still holds the start for the next pass.
  const int32_t step = threads() * kLoads * kRun;
  ATTN_ROLLED
  for (int32_t chunk = slice.begin + round_up(greater(slice.size(), 0), step) - step;
       chunk >= slice.begin; chunk -= step) {
    prefetch(list, intersection(slice, {chunk - step, chunk}));
    const int32_t first = chunk + thread() * kRun;
    Run runs[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int32_t at = first + i * threads() * kRun;
      if (at < whole) runs[i] = load_as<Run>(list.ranks() + at);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * threads() * kRun >= whole) break;
      for (const Rank rank : runs[i].part) visit(rank);
    }
  }
}

// Which of the warp's 1,024 ranks from `first` on reach the bound. Lane l gets the lth 32 bits.
ATTN_DEVICE uint32_t reaching(const List& list, int32_t first, int32_t end, Rank bound) {
  constexpr int kLoads = kLanes / kRun;
  if (first >= end) return 0;
  Run runs[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int32_t at = first + (i * kLanes + lane()) * kRun;
    if (at < end) runs[i] = load_as<Run>(list.ranks() + at);
  }
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kLanes; ++i) {
    if (runs[i / kRun].part[i % kRun] >= bound) bits |= 1U << i;
  }
  // Each eight lanes transpose their runs' bits, which leaves each with neighbouring ones.
  constexpr uint32_t kLower[] = {0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF};
#pragma unroll
  for (int step = 0; step < 3; ++step) {
    const uint32_t other = from_lane_xor(bits, 1 << step);
    const uint32_t lower = kLower[step];
    bits = (lane() >> step & 1) == 0 ? (bits & lower) | (other & lower) << (kRun << step)
                                     : (bits & ~lower) | (other & ~lower) >> (kRun << step);
  }
  bits = from_lane(bits, lane() % kRun * kLoads + lane() / kRun);
  const int32_t real = end - first - lane() * kLanes;
  return real >= kLanes ? bits : bits & ((1U << greater(real, 0)) - 1);
}

// Returns how many candidates reach the bound. If they fit, they are the shortlist, in order.
ATTN_DEVICE int32_t shortlist(const List& list, Range slice, Rank bound, Shared& shared) {
  int32_t size = 0;
  ATTN_ROLLED
  for (int32_t chunk = slice.begin; chunk < slice.end; chunk += threads() * kLanes) {
    prefetch(list, {chunk + threads() * kLanes, slice.end});
    uint32_t bits = reaching(list, chunk + (thread() - lane()) * kLanes, slice.end, bound);
    const RunningSum sum = running_sum(count_bits(bits), shared.warp_sums);
    int32_t place = size + sum.before;
    size += sum.total;
    if (size > kShortlist) return size;
    ATTN_ROLLED
    for (; bits != 0; bits &= bits - 1)
      shared.candidates[place++] = chunk + thread() * kLanes + count_bits(~bits & (bits - 1));
  }
  __syncthreads();
#pragma unroll 4
  for (int i = thread(); i < size; i += threads())
    shared.ranks[i] = list.ranks()[shared.candidates[i]];
  __syncthreads();
  return size;
}

// `name(i)` is the candidate that has rank i.
template <class Name>
ATTN_DEVICE void keep(const List& list, int32_t top_k, const Cut& cut, const Rank* ranks,
                      int32_t count, Shared& shared, const Name& name) {
  const int32_t length = ceil_div(count, threads()) | 1;  // Odd, against bank conflicts.
  const Range own{thread() * length, lesser((thread() + 1) * length, count)};
  int32_t above = 0;
  int32_t tied = 0;
  ATTN_ROLLED
  for (int32_t i = own.begin; i < own.end; ++i) {
    above += ranks[i] > cut.high ? 1 : 0;
    tied += cut.high - ranks[i] <= cut.span() ? 1 : 0;
  }
  // Where all the tied are kept, they need no sum of their own.
  const int32_t ties = top_k - cut.above.all;
  const bool keeps_all_tied = ties == cut.tied.all;
  int32_t place = running_sum(above + (keeps_all_tied ? tied : 0), shared.warp_sums).before;
  tied = cut.tied.before + (keeps_all_tied ? 0 : running_sum(tied, shared.warp_sums).before);
  place += cut.above.before + lesser(tied, ties);
  ATTN_ROLLED
  for (int32_t i = own.begin; i < own.end; ++i) {
    if (ranks[i] > cut.high || (ranks[i] >= cut.low() && tied++ < ties))
      list.keep(place++, name(i));
  }
}

__global__ void __launch_bounds__(kMaxThreads, 2)
    keep_best_kernel(const ATTN_GRID_CONSTANT RunParams p, const bool knows_code) {
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  if (knows_code) prefetch_code(own_code(&p), kCodeBytes);
  shared.warmer.warm(p);
  const auto row = static_cast<int32_t>(blockIdx.x);
  const bool has_list = row < p.tokens().size() * p.problem.lists();
  const List list(p, has_list ? row : 0);
  const int32_t length = round_up(ceil_div(list.candidates(), Cluster::size()), kLanes * kRun);
  const Range slice = intersection({0, list.candidates()},
                                   {Cluster::rank() * length, (Cluster::rank() + 1) * length});
  shared.finder.start();
  wait_for_prior_kernel();
  allow_next_kernel();
  if (row + Cluster::rank() + thread() == 0) check_schedule(p);
  if (!has_list) return;
  list.write_the_rest(Cluster::rank() * threads() + thread(), Cluster::size() * threads());
  if (list.keeps_all()) return;

  const int32_t top_k = p.problem.top_k;
  Cut cut{kForced, 32, {}, {}};
  const Rank* ranks = list.ranks() + slice.begin;
  int32_t count = slice.size();
  ATTN_ROLLED
  for (int round = 0; !cut.is_final(top_k); ++round) {
    cut = shared.finder.narrow(round, cut, top_k, [&](const auto& visit) {
      if (ranks != shared.ranks) return for_each_rank(list, slice, visit);
#pragma unroll 2
      for (int32_t i = thread(); i < count; i += threads()) visit(shared.ranks[i]);
    });
    if (ranks == shared.ranks || cut.above.all + cut.tied.all > Cluster::size() * kShortlist)
      continue;
    if (const int32_t size = shortlist(list, slice, cut.low(), shared); size <= kShortlist) {
      ranks = shared.ranks;
      count = size;
    }
  }
  keep(list, top_k, cut, ranks, count, shared,
       [&](int32_t i) { return ranks == shared.ranks ? shared.candidates[i] : slice.begin + i; });
  Cluster::sync();  // No block leaves while another may read its histogram.
}

// A warp for each list.
__global__ void __launch_bounds__(kShortThreads)
    keep_short_kernel(const ATTN_GRID_CONSTANT RunParams p, const bool knows_code) {
  if (knows_code) prefetch_code(own_code(&p), kCodeBytes / 2);
  const int32_t row = (static_cast<int32_t>(blockIdx.x) * kShortThreads + thread()) / kLanes;
  const bool has_list = row < p.tokens().size() * p.problem.lists();
  const List list(p, has_list ? row : 0);
  wait_for_prior_kernel();
  allow_next_kernel();
  if (row + thread() == 0) check_schedule(p);
  if (!has_list) return;
  if (!list.keeps_all()) ShortList(list).keep_best(p.problem.top_k);
  list.write_the_rest(lane(), kLanes);
}

}  // namespace

void load_keep_best() {
  gpu::load(keep_short_kernel);
  static_assert(sizeof(Shared) <= 64 << 10);
  gpu::load(keep_best_kernel, sizeof(Shared));
}

void launch_keep_best(const RunParams& p, void* stream) {
  constexpr int32_t kLongList = 4096;
  constexpr int32_t kEnoughBlocks = 128;
  const int32_t lists = greater(p.tokens().size() * p.problem.lists(), 1);
  if (p.problem.by_blocks && p.workspace.list_stride <= 2 * kLongList) {
    gpu::launch_dependent(keep_short_kernel, ceil_div(lists * kLanes, kShortThreads), kShortThreads,
                          0, stream, p, knows_code_address());
    return;
  }
  const bool is_long = p.workspace.list_stride > kLongList;
  int32_t blocks = 1;
  while (is_long && gpu::has_clusters() && blocks < Cluster::kMostBlocks &&
         2 * blocks * lists <= kEnoughBlocks)
    blocks *= 2;
  const int threads = is_long && (blocks == 1 || blocks * lists <= kEnoughBlocks / 2)
                          ? kMaxThreads
                          : kMaxThreads / 2;
  gpu::launch_in_clusters(keep_best_kernel, dim3(lists, blocks), threads, sizeof(Shared), stream, p,
                          knows_code_address());
}

}  // namespace attn::select
