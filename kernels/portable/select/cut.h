// A cluster finds where the best k of its blocks' ranks end, by histograms of an ever narrower
// range.
#pragma once

#include "kernels/portable/select/block.h"
#include "kernels/select/params.h"

namespace attn::select {

// Of the cluster's ranks, and of those in its blocks before this one.
struct alignas(8) Count {
  int32_t all;
  int32_t before;
};

// The best k are the ranks above `high`, and the first of those from low() to `high`.
struct Cut {
  Rank high;
  int bits;  // That the tied do not share.
  Count above;
  Count tied;

  ATTN_DEVICE Rank span() const { return bits == 0 ? 0 : kForced >> (32 - bits); }
  ATTN_DEVICE Rank low() const { return high - span(); }
  ATTN_DEVICE bool is_final(int32_t k) const { return bits == 0 || above.all + tied.all == k; }
};

// It lies in shared memory, and all threads of the cluster call its functions.
class CutFinder {
 public:
  ATTN_DEVICE void start() {
    clear(0);
    __syncthreads();
  }

  // Narrows `cut`, in rounds 0, 1 and 2. `for_each_rank(visit)` gives at least the block's tied
  // ranks.
  template <class ForEachRank>
  ATTN_DEVICE Cut narrow(int round, const Cut& cut, int32_t k, const ForEachRank& for_each_rank) {
    // Other blocks may still read the histogram of the round before.
    Histogram& histogram = histograms_[round % 2];
    const int shift = greater(cut.bits - kBinBits, 0);
    const auto count = [&](Rank rank) {
      atomicAdd(&histogram.bins[(cut.high - rank) >> shift], 1);
    };
    if (round == 0) {
      for_each_rank(count);
    } else {
      for_each_rank([&](Rank rank) {
        if (cut.high - rank <= cut.span()) count(rank);
      });
    }
    __syncthreads();
    for (int part = thread() / kLanes; part < kLanes; part += threads() / kLanes) {
      const auto [own] = load_as<Bins<kRun>>(histogram.bins + (part * kLanes + lane()) * kRun);
      const int32_t sum = sum_over_lanes(own[0] + own[1] + own[2] + own[3]);
      if (lane() == 0) histogram.parts[part] = sum;
    }
    Cluster::sync();
    Cut next = cut;
    int first = 0;
    if (thread() < kPartBins) {
      first = descend({over_cluster(histogram.parts[lane()])}, k, next) * kPartBins;
      counts_[thread()] = over_cluster(histogram.bins[first + thread()]);
    }
    clear(1 - round % 2);
    __syncthreads();
    if (thread() < kLanes) {
      const Count* const own = counts_ + kRun * lane();
      next.high -= static_cast<Rank>(first + descend({own[0], own[1], own[2], own[3]}, k, next))
                   << shift;
      next.bits = shift;
      if (lane() == 0) cut_ = next;
    }
    __syncthreads();
    return cut_;
  }

 private:
  static constexpr int kBinBits = 12;
  static constexpr int kPartBins = (1 << kBinBits) / kLanes;
  static constexpr int kRun = kPartBins / kLanes;

  template <int kCount>
  using Bins = Packed<int32_t, kCount>;

  // From the highest ranks on.
  struct alignas(16) Histogram {
    int32_t bins[1 << kBinBits];
    int32_t parts[kLanes];  // Sums of them.
  };

  ATTN_DEVICE void clear(int n) {
#pragma unroll 4
    for (int bin = thread() * kRun; bin < 1 << kBinBits; bin += threads() * kRun)
      store_as(histograms_[n].bins + bin, Bins<kRun>{});
  }

  // `own` is this block's count, and the others have theirs in the same place.
  ATTN_DEVICE static Count over_cluster(const int32_t& own) {
    if (Cluster::size() == 1) return {own, 0};
    Count count{};
#pragma unroll
    for (int b = 0; b < Cluster::kMostBlocks; ++b) {
      const int32_t theirs = *Cluster::in_block(&own, lesser(b, Cluster::size() - 1));
      count.all += b < Cluster::size() ? theirs : 0;
      count.before += b < Cluster::rank() ? theirs : 0;
    }
    return count;
  }

  // A warp finds which of its lanes' bins holds the kth rank, and counts those before it.
  template <int kCount>
  ATTN_DEVICE static int descend(const Count (&counts)[kCount], int32_t k, Cut& cut) {
    int32_t own = 0;
    for (const Count& count : counts) own += count.all;
    int32_t left = k - cut.above.all - (sum_through_lane(own) - own);
    int passed = 0;
    Count above{};
    Count tied{};
#pragma unroll
    for (const Count& count : counts) {
      if (left > count.all) {
        ++passed;
        above = {above.all + count.all, above.before + count.before};
      } else if (left > 0) {
        tied = count;
      }
      left -= count.all;
    }
    cut.above.all += sum_over_lanes(above.all);
    cut.above.before += sum_over_lanes(above.before);
    cut.tied = {sum_over_lanes(tied.all), sum_over_lanes(tied.before)};
    return sum_over_lanes(passed);
  }

  Histogram histograms_[2];
  Count counts_[kPartBins];  // Of the part that holds the kth rank.
  Cut cut_;
};

}  // namespace attn::select
