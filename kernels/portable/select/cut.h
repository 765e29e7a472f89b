// A cluster finds where the best k of its blocks' ranks end, by histograms of an ever narrower
// range.
#pragma once

#include "kernels/portable/select/ranks.h"

namespace attn::select {

// Of the cluster's ranks, and of those in its blocks before this one.
struct alignas(8) Count {
  int32_t all;
  int32_t before;

  ATTN_DEVICE Count operator+(Count other) const {
    return {all + other.all, before + other.before};
  }
};

// The best k are the ranks above `high`, and the first of those from low() to `high`.
struct Cut {
  Rank high;
  int bits;  // That the tied do not share.
  Count above;
  Count tied;

  ATTN_DEVICE Rank span() const { return bits == 0 ? 0 : kForced >> (32 - bits); }
  ATTN_DEVICE Rank low() const { return high - span(); }
  // There were fewer than k. Even the least score has a rank above the last bin.
  ATTN_DEVICE bool lacks_ranks() const { return low() == 0; }
};

// All threads of the cluster call its functions.
template <class C>
class CutFinder {
  static constexpr int kBinBits = 12;
  static constexpr int kBins = 1 << kBinBits;
  static constexpr int kPartBins = kBins / kLanes;
  static constexpr int kRows = kPartBins / kLanes;

  // From the highest ranks on.
  struct alignas(16) Histogram {
    int32_t bins[kBins + 1];  // The last takes the ranks that are not tied, which saves a branch.
    int32_t parts[kLanes];    // Sums of them.
  };

 public:
  // In shared memory.
  struct Memory {
    Histogram histograms[2];
    Count rows[kRows];  // Of each 32 bins in the part that holds the kth rank.
    Cut cut;
  };

  ATTN_DEVICE explicit CutFinder(Memory& memory) : memory_(memory) {
    if (thread() >= kPartBins) clear();
    __syncthreads();
  }

  ATTN_DEVICE Cut find(Ranks<C>& ranks, int32_t k) {
    Cut cut{kForced, 32, {}, {}};
    // These stand in for any ranks that are lacking.
    if (thread() == 0 && C::rank() == C::kBlocks - 1)
      atomicAdd(&memory_.histograms[turn_].bins[kBins - 1], k);
    ATTN_ROLLED
    do {
      cut = narrow(cut, ranks, k);
    } while (cut.bits > 0 && cut.above.all + cut.tied.all > k && !cut.lacks_ranks());
    return cut;
  }

 private:
  template <int kCount>
  using Bins = Packed<int32_t, kCount>;

  ATTN_DEVICE Cut narrow(const Cut& cut, Ranks<C>& ranks, int32_t k) {
    // Other blocks may still read the histogram of the turn before.
    Histogram& histogram = memory_.histograms[turn_];
    const int shift = greater(cut.bits - kBinBits, 0);
    ranks.for_each_segment([&] {
      ranks.for_each([&](Rank rank) {
        atomicAdd(&histogram.bins[lesser<Rank>((cut.high - rank) >> shift, kBins)], 1);
      });
    });
    __syncthreads();
    add_up_parts(histogram);
    C::sync();
    turn_ ^= 1;
    Count above = cut.above;
    Count own{};
    int bin = thread();
    if (thread() < kPartBins) {
      const Count part = over_cluster(histogram.parts[lane()]);
      const bool is_above = above.all + sum_through_lane(part.all) < k;
      bin += sum_over_lanes(is_above ? kPartBins : 0);
      own = over_cluster(histogram.bins[bin]);
      above = above + Count{sum_over_lanes(is_above ? part.all : 0),
                            sum_over_lanes(is_above ? part.before : 0)};
      const Count through{sum_through_lane(own.all), sum_through_lane(own.before)};
      if (lane() == kLanes - 1) memory_.rows[warp()] = through;
      above = above + Count{through.all - own.all, through.before - own.before};
    } else {
      clear();
    }
    __syncthreads();
    if (thread() < kPartBins) {
      const Count earlier = lane() < warp() ? memory_.rows[lane()] : Count{};
      above = above + Count{sum_over_lanes(earlier.all), sum_over_lanes(earlier.before)};
      if (above.all < k && above.all + own.all >= k)
        memory_.cut = {cut.high - (static_cast<Rank>(bin) << shift), shift, above, own};
    }
    __syncthreads();
    return memory_.cut;
  }

  ATTN_DEVICE static void add_up_parts(Histogram& histogram) {
    int32_t sums[kLanes / C::kWarps];
#pragma unroll
    for (int i = 0; i < kLanes / C::kWarps; ++i) {
      const auto [own] =
          load_as<Bins<kRows>>(histogram.bins + (i * C::kThreads + thread()) * kRows);
      sums[i] = own[0] + own[1] + own[2] + own[3];
    }
#pragma unroll
    for (int i = 0; i < kLanes / C::kWarps; ++i)
      histogram.parts[i * C::kWarps + warp()] = sum_over_lanes(sums[i]);
  }

  // By the threads that do not search the bins.
  ATTN_DEVICE void clear() {
    const int step = (C::kThreads - kPartBins) * kRows;
#pragma unroll
    for (int first = 0; first < kBins; first += step) {
      const int bin = first + (thread() - kPartBins) * kRows;
      if (bin < kBins) store_as(memory_.histograms[turn_].bins + bin, Bins<kRows>{});
    }
  }

  // `own` is this block's count, and the others have theirs in the same place.
  ATTN_DEVICE static Count over_cluster(const int32_t& own) {
    int32_t counts[C::kBlocks];
#pragma unroll
    for (int b = 0; b < C::kBlocks; ++b) counts[b] = C::read(own, b);
    sync_lanes();  // Or ptxas would wait for each read before it starts the next.
    Count count{};
#pragma unroll
    for (int b = 0; b < C::kBlocks; ++b)
      count = count + Count{counts[b], b < C::rank() ? counts[b] : 0};
    return count;
  }

  Memory& memory_;
  int turn_ = 0;
};

}  // namespace attn::select
