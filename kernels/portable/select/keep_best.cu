// Keeps the top k of each list, with a block for each.
//
// A long list is first cut down to a shortlist in shared memory, by a bound that a sample suggests.
// That pass over all the ranks takes about two instructions for each. If the bound turns out too
// high or too low, as with many ties, the whole list stands in for the shortlist.
#include "kernels/common/dependent_launch.h"
#include "kernels/portable/select/cut.h"
#include "kernels/portable/select/launch.h"
#include "kernels/select/list.h"
#include "src/base/gpu.h"

#include <cmath>

namespace attn::select {
namespace {

constexpr int kSample = 2048;
constexpr int kShortlist = 5120;
constexpr int kRun = 4;  // Ranks in one load.

struct Shared {
  CutScratch scratch;
  Rank ranks[kShortlist];  // Those of the sample, and then of the shortlist.
  int32_t candidates[kShortlist];
};

// A bound that at least top_k ranks are very likely to reach, and not many more.
ATTN_DEVICE Rank likely_bound(const List& list, int32_t top_k, Shared& shared) {
  constexpr float kDeviations = 4;
  const float step = rough_ratio(static_cast<float>(list.candidates()), kSample);
#pragma unroll 4
  for (int i = thread(); i < kSample; i += threads())
    shared.ranks[i] = list.ranks()[static_cast<int32_t>(static_cast<float>(i) * step)];
  __syncthreads();
  const float expected = rough_ratio(static_cast<float>(top_k), step);
  const auto wanted = static_cast<int32_t>(expected + kDeviations * (sqrtf(expected) + 1));
  if (wanted >= kSample) return 0;
  return find_cut(shared.ranks, kSample, wanted, /*slack=*/wanted / 8, shared.scratch).low;
}

// Which of the warp's 1,024 ranks from `first` on reach the bound. Lane l gets the lth 32 bits.
ATTN_DEVICE uint32_t reaching(const List& list, int32_t first, Rank bound) {
  constexpr int kLoads = kLanes / kRun;
  const int32_t count = list.candidates();
  Packed<Rank, kRun> runs[kLoads] = {};
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int32_t at = first + (i * kLanes + lane()) * kRun;
    if (at < count) runs[i] = load_as<Packed<Rank, kRun>>(list.ranks() + at);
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
  const int32_t real = count - first - lane() * kLanes;
  return real >= kLanes ? bits : bits & ((1U << greater(real, 0)) - 1);
}

// Returns how many candidates reach the bound. If they fit, they are the shortlist, in order.
ATTN_DEVICE int32_t shortlist(const List& list, Rank bound, Shared& shared) {
  int32_t size = 0;
  ATTN_ROLLED
  for (int32_t chunk = 0; chunk < list.candidates(); chunk += threads() * kLanes) {
    uint32_t bits = reaching(list, chunk + (thread() - lane()) * kLanes, bound);
    const RunningSum sum = running_sum(count_bits(bits), shared.scratch);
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

// `candidates` names those that have these ranks. NULL: they count from 0.
ATTN_DEVICE void keep(const List& list, int32_t top_k, const Rank* ranks, const int32_t* candidates,
                      int32_t count, CutScratch& scratch) {
  const Cut cut = find_cut(ranks, count, top_k, /*slack=*/0, scratch);
  const int32_t length = ceil_div(count, threads());
  const Range own{thread() * length, lesser((thread() + 1) * length, count)};
  int32_t above = 0;
  int32_t tied = 0;
  ATTN_ROLLED
  for (int32_t i = own.begin; i < own.end; ++i) {
    above += ranks[i] > cut.high ? 1 : 0;
    tied += cut.is_tied(ranks[i]) ? 1 : 0;
  }
  // Where all the tied are kept, they need no sum of their own.
  const bool keeps_all_tied = cut.ties == cut.tied;
  int32_t place = running_sum(above + (keeps_all_tied ? tied : 0), scratch).before;
  tied = keeps_all_tied ? 0 : running_sum(tied, scratch).before;
  place += lesser(tied, cut.ties);
  ATTN_ROLLED
  for (int32_t i = own.begin; i < own.end; ++i) {
    if (ranks[i] > cut.high || (cut.is_tied(ranks[i]) && tied++ < cut.ties))
      list.keep(place++, candidates != nullptr ? candidates[i] : i);
  }
}

__global__ void __launch_bounds__(kMaxCutThreads)
    keep_best_kernel(const ATTN_GRID_CONSTANT RunParams p) {
  __shared__ Shared shared;
  const auto row = static_cast<int32_t>(blockIdx.x);
  const bool has_list = row < p.tokens().size() * p.problem.lists();
  const List list(p, has_list ? row : 0);
  wait_for_prior_kernel();
  allow_next_kernel();
  if (row == 0 && thread() == 0) check_schedule(p);
  if (!has_list) return;
  list.write_the_rest(thread(), threads());
  if (list.keeps_all()) return;

  const int32_t top_k = p.problem.top_k;
  int32_t size = 0;
  if (list.candidates() > kShortlist)
    size = shortlist(list, likely_bound(list, top_k, shared), shared);
  const bool fits = size >= top_k && size <= kShortlist;
  keep(list, top_k, fits ? shared.ranks : list.ranks(), fits ? shared.candidates : nullptr,
       fits ? size : list.candidates(), shared.scratch);
}

}  // namespace

void load_keep_best() { gpu::load(keep_best_kernel); }

void launch_keep_best(const RunParams& p, void* stream) {
  const int threads = p.workspace.list_stride > kShortlist ? kMaxCutThreads : kMinCutThreads;
  gpu::launch_dependent(keep_best_kernel, greater(p.tokens().size() * p.problem.lists(), 1),
                        threads, 0, stream, p);
}

}  // namespace attn::select
