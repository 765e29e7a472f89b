// Keeps the top k of each list. Where there are few lists, a cluster of blocks shares each.
//
// A block reads its slice of the ranks once. Where its registers cannot hold them all, a sample
// gives a bound that the best are likely to reach, and it works on a shortlist of those that do. If
// that turns out too short or too long, as with many ties, it reads the slice for each pass.
#include "kernels/common/code_prefetch.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/common/shared_memory.h"
#include "kernels/common/warmer.h"
#include "kernels/portable/select/cut.h"
#include "kernels/portable/select/launch.h"
#include "kernels/portable/select/ranks.h"
#include "kernels/portable/select/short_list.h"
#include "src/base/gpu.h"

namespace attn::select {
namespace {

constexpr int kShortThreads = 128;
constexpr int kLargeThreads = 512;  // They have an SM's registers.
constexpr int kCodeBytes = 64 << 10;
constexpr int kWarmingWarps = 8;
constexpr int kShortlist = 3840;
constexpr int kSampledRuns = 1024;  // In a block with a long slice.
// A closer sample would fetch half of the slice, which L2 may drop before it is read again.
constexpr int kLeastStep = 2 * kLineRanks;

template <class C>
struct Shared {
  static_assert(kShortlist <= Ranks<C>::kMostHeld);

  typename CutFinder<C>::Memory finder;
  ParameterWarmer<kWarmingWarps> warmer;
  int32_t warp_sums[kLanes];
  union {
    alignas(16) Rank ranks[kShortlist];
    int32_t kept[kShortlist];  // Indices of ranks, once those are in registers.
  };
  int32_t candidates[kShortlist];
};

// Saves writing them back to memory. No other thread may still read their lines.
ATTN_DEVICE void discard_ranks(const Rank* ranks, int32_t count, int thread, int threads) {
  if (reinterpret_cast<uintptr_t>(ranks) % (kLineRanks * sizeof(Rank)) != 0) return;
  ATTN_ROLLED
  for (int32_t i = thread * kLineRanks; i < count; i += threads * kLineRanks)
    discard_line(ranks + i);
}

// A bound that `top_k` or a few more of the cluster's ranks are likely to reach. No slice is longer
// than `length`.
template <class C>
ATTN_DEVICE Rank likely_bound(const Rank* slice, int32_t count, int32_t length, int32_t top_k,
                              CutFinder<C>& finder) {
  constexpr float kDeviations = 3.5F;
  const int32_t step = greater(length / kSampledRuns & -kRun, kLeastStep);
  const float mean = rough_ratio(static_cast<float>(top_k * kRun), static_cast<float>(step));
  Ranks<C> sample(slice, divided(count, step) * kRun, step);
  return finder.find(sample, static_cast<int32_t>(mean + kDeviations * sqrtf(mean)) + 2).low();
}

// Returns how many of the ranks reach the bound. If they fit, they are the shortlist, in order.
template <class C>
ATTN_DEVICE int32_t shortlist(const Rank* slice, int32_t count, Rank bound, Shared<C>& shared) {
  Ranks<C> ranks(slice, count, kRun);
  int32_t size = 0;
  ranks.for_each_segment([&] {
    Subset reaching = ranks.reaching(bound);
    const RunningSum sum = running_sum<C::kWarps>(reaching.size(), shared.warp_sums);
    const Range added{size, size + sum.total};
    size = added.end;
    if (size > kShortlist) return;
    int32_t place = added.begin + sum.before;
    reaching.move_to(shared.candidates, place);
    __syncthreads();  // Publishes them. L2 still has their ranks.
#pragma unroll 2
    for (int32_t i = added.begin + thread(); i < size; i += C::kThreads)
      shared.ranks[i] = slice[shared.candidates[i]];
  });
  __syncthreads();
  return size;
}

// `name(i)` is the candidate that has rank i.
template <class C, class Name>
ATTN_DEVICE void keep(const List& list, int32_t top_k, const Cut& cut, Ranks<C>& ranks,
                      Shared<C>& shared, const Name& name) {
  const int32_t ties = top_k - cut.above.all;
  int32_t ties_left = ties - cut.tied.before;
  int32_t place = cut.above.before + lesser(cut.tied.before, ties);
  ranks.for_each_segment([&] {
    Subset kept = ranks.reaching(cut.low());
    if (ties < cut.tied.all) [[unlikely]] {
      const uint32_t above = cut.high < kForced ? ranks.reaching(cut.high + 1).bits : 0;
      const uint32_t tied = kept.bits & ~above;
      const RunningSum sum = running_sum<C::kWarps>(count_bits(tied), shared.warp_sums);
      kept.bits = above | first_bits(tied, ties_left - sum.before);
      ties_left -= sum.total;
    }
    // Through shared memory, so that all threads store as many, and neighbours side by side.
    auto [own_place, left] = running_sum<C::kWarps>(kept.size(), shared.warp_sums);
    ATTN_ROLLED
    for (; left > 0; left -= kShortlist, own_place -= kShortlist) {
      kept.move_to(shared.kept, own_place);
      __syncthreads();  // Publishes them.
      const int32_t count = lesser(left, kShortlist);
      ATTN_ROLLED
      for (int32_t i = thread(); i < count; i += C::kThreads)
        list.keep(place + i, name(shared.kept[i]));
      place += count;
      if (left > kShortlist) __syncthreads();  // They have been read.
    }
  });
}

// The block takes `count` ranks from `first` on. No block has more than `length`.
template <class C>
ATTN_DEVICE void keep_best(const List& list, int32_t top_k, int32_t first, int32_t count,
                           int32_t length, CutFinder<C>& finder, Shared<C>& shared) {
  const Rank* const slice = list.ranks() + first;
  int32_t shortlisted = INT32_MAX;
  if (length > Ranks<C>::kMostHeld && 3 * top_k <= 2 * kShortlist) [[unlikely]] {
    Ranks<C>::prefetch(slice, {0, count});
    shortlisted =
        shortlist(slice, count, likely_bound(slice, count, length, top_k, finder), shared);
  }
  ATTN_ROLLED
  for (bool is_first_try = true;; is_first_try = false) {
    const bool is_short = is_first_try && shortlisted <= kShortlist;
    Ranks<C> ranks(is_short ? shared.ranks : slice, is_short ? shortlisted : count, kRun);
    const Cut cut = finder.find(ranks, top_k);
    if (is_first_try && cut.lacks_ranks()) continue;
    C::arrive();
    keep(list, top_k, cut, ranks, shared,
         [&](int32_t i) { return first + (is_short ? shared.candidates[i] : i); });
    discard_ranks(slice, count, thread(), C::kThreads);
    C::wait();  // No block leaves while another may read its histogram.
    return;
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, kLargeThreads / C::kThreads)
    keep_best_kernel(const ATTN_GRID_CONSTANT RunParams p, const bool knows_code) {
  auto& shared = *reinterpret_cast<Shared<C>*>(dynamic_shared);
  if (knows_code) prefetch_code(own_code(&p), kCodeBytes);
  if (warp() < kWarmingWarps) shared.warmer.warm(p);
  const auto row = static_cast<int32_t>(blockIdx.x);
  const bool has_list = row < p.tokens().size() * p.problem.lists();
  const List list(p, has_list ? row : 0);
  int32_t length = round_up(ceil_div(list.candidates(), C::kBlocks), kLineRanks);
  const int32_t first = C::rank() * length;
  int32_t count = clamped(list.candidates() - first, 0, length);
  settle(length);
  settle(count);
  const bool reports = row + C::rank() + thread() == 0 && !schedule_fits(p);
  CutFinder<C> finder(shared.finder);
  wait_for_prior_kernel();
  allow_next_kernel();
  if (reports) check_schedule(p);
  if (!has_list) return;
  if (!list.keeps_all()) keep_best(list, p.problem.top_k, first, count, length, finder, shared);
  list.write_the_rest(C::rank() * C::kThreads + thread(), C::kBlocks * C::kThreads);
}

// A warp for each list.
__global__ void __launch_bounds__(kShortThreads)
    keep_short_kernel(const ATTN_GRID_CONSTANT RunParams p, const bool knows_code) {
  if (knows_code) prefetch_code(own_code(&p), kCodeBytes / 2);
  const int32_t row = (static_cast<int32_t>(blockIdx.x) * kShortThreads + thread()) / kLanes;
  const bool has_list = row < p.tokens().size() * p.problem.lists();
  const List list(p, has_list ? row : 0);
  const bool reports = row + thread() == 0 && !schedule_fits(p);
  __shared__ ShortList::Finalists finalists[kShortThreads / kLanes];
  wait_for_prior_kernel();
  allow_next_kernel();
  if (reports) check_schedule(p);
  if (!has_list) return;
  if (!list.keeps_all()) {
    ShortList(list).keep_best(p.problem.top_k, finalists[warp()]);
    sync_lanes();  // They have read the ranks.
    discard_ranks(list.ranks(), list.candidates(), lane(), kLanes);
  }
  list.write_the_rest(lane(), kLanes);
}

// Two small blocks on an SM overlap their loads and their searches. A large one holds most.
using Small = Cluster<1, kLargeThreads / 2>;
template <int kBlocks>
using Large = Cluster<kBlocks, kLargeThreads>;

template <class... Cs>
void load() {
  static_assert(((sizeof(Shared<Cs>) <= 64 << 10) && ...));
  (gpu::load(keep_best_kernel<Cs>, sizeof(Shared<Cs>)), ...);
}

template <class C>
void launch(const RunParams& p, int32_t lists, void* stream) {
  gpu::launch_in_clusters(keep_best_kernel<C>, dim3(lists, C::kBlocks), C::kThreads,
                          sizeof(Shared<C>), stream, p, knows_code_address());
}

}  // namespace

void load_keep_best() {
  gpu::load(keep_short_kernel);
  load<Small, Large<1>>();
  if (gpu::has_clusters()) load<Large<2>, Large<4>, Large<8>>();
}

void launch_keep_best(const RunParams& p, void* stream) {
  constexpr int32_t kMostShortRanks = 8192;
  constexpr int32_t kEnoughBlocks = 128;
  constexpr int32_t kFewRanks = 4096;  // Too few to be worth a cluster's barriers.
  const int32_t lists = greater(p.tokens().size() * p.problem.lists(), 1);
  const int32_t most_ranks = p.workspace.list_stride;
  if (p.problem.by_blocks && most_ranks <= kMostShortRanks) {
    gpu::launch_dependent(keep_short_kernel, ceil_div(lists * kLanes, kShortThreads), kShortThreads,
                          0, stream, p, knows_code_address());
    return;
  }
  if (most_ranks <= kFewRanks || lists > kEnoughBlocks) return launch<Small>(p, lists, stream);
  const int32_t blocks = gpu::has_clusters() ? kEnoughBlocks / lists : 1;  // For each, at most.
  if (blocks < 2) return launch<Large<1>>(p, lists, stream);
  if (blocks < 4) return launch<Large<2>>(p, lists, stream);
  // Not all of 16 clusters of eight would find room at once.
  (blocks < 16 ? launch<Large<4>> : launch<Large<8>>)(p, lists, stream);
}

}  // namespace attn::select
