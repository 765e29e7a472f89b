// The ranks that a block chooses from. Its threads hold a segment of them in their registers: each
// warp a stretch, and its lanes runs of four in turn.
#pragma once

#include "kernels/common/prefetch.h"
#include "kernels/portable/select/block.h"
#include "kernels/select/params.h"

namespace attn::select {

// Some ranks of a segment, a bit for each.
struct Subset {
  uint32_t held;     // At least those among the thread's own.
  uint32_t ordered;  // Lane l has the lth 32 of its warp's stretch.
};

constexpr int kRun = 4;

template <class C>
class Ranks {
 public:
  static constexpr int32_t kMostHeld = C::kThreads * C::kRuns * kRun;

  // Runs start `step` apart. They are read again for each pass, unless they are all one segment.
  ATTN_DEVICE Ranks(const Rank* source, int32_t count, int32_t step)
      : source_(source),
        count_(count),
        step_(step),
        stretch_(lesser(ceil_div(count, C::kThreads * kRun), kRuns) * kRow) {}

  // Brings the first segment of these into L2.
  ATTN_DEVICE static void prefetch(const Rank* source, Range ranks) {
    const int32_t own = ranks.begin + thread() * kLanes;
    if (own < lesser(ranks.end, ranks.begin + kMostHeld)) prefetch_line(source + own);
  }

  template <class Visitor>
  ATTN_DEVICE void for_each_segment(const Visitor& visit) {
    ATTN_ROLLED
    for (int32_t first = 0; first < count_; first += kMostHeld) {
      if (first != first_) load(first);
      visit();
    }
  }

  // The rest is about the present segment. Zeros fill the last run.
  template <class Visitor>
  ATTN_DEVICE void for_each(const Visitor& visit) const {
    for_each_run([&](int i, int32_t /*index*/) {
      for (const Rank rank : runs_[i].part) visit(rank);
    });
  }

  ATTN_DEVICE Subset reaching(Rank bound) const {
    uint32_t held = 0;
    for_each_run([&](int i, int32_t /*index*/) {
      for (int n = 0; n < kRun; ++n) held |= runs_[i].part[n] >= bound ? 1U << (i * kRun + n) : 0;
    });
    // Each eight lanes transpose their runs' bits, which leaves each with neighbouring ones.
    constexpr uint32_t kLower[] = {0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF};
    uint32_t bits = held;
#pragma unroll
    for (int step = 0; step < 3; ++step) {
      const uint32_t other = from_lane_xor(bits, 1 << step);
      const uint32_t lower = kLower[step];
      bits = (lane() >> step & 1) == 0 ? (bits & lower) | (other & lower) << (kRun << step)
                                       : (bits & ~lower) | (other & ~lower) >> (kRun << step);
    }
    bits = from_lane(bits, lane() % kRun * (kLanes / kRun) + lane() / kRun);
    return {held, bits & low_bits(count_ - warp_first() - lane() * kLanes)};
  }

  // Calls visit(place, index) for each. This lane's ordered ones have the places from `place` on.
  template <class Visitor>
  ATTN_DEVICE void number(Subset subset, int32_t place, const Visitor& visit) const {
    uint32_t left = subset.held;
    ATTN_ROLLED
    for (uint32_t turns = largest_over_lanes(count_bits(left)); turns > 0;
         --turns, left &= left - 1) {
      const unsigned held = count_bits(~left & (left - 1)) % (kRuns * kRun);
      const int32_t index = held / kRun * kRow + lane() * kRun + held % kRun;
      const uint32_t word = from_lane(subset.ordered, index / kLanes);
      const int32_t first = from_lane(place, index / kLanes);
      const uint32_t bit = 1U << index % kLanes;
      if (left != 0 && (word & bit) != 0)
        visit(first + count_bits(word & (bit - 1)), warp_first() + index);
    }
  }

 private:
  static constexpr int kRuns = C::kRuns;
  static constexpr int kRow = kLanes * kRun;  // A run of each lane.
  using Run = Packed<Rank, kRun>;

  ATTN_DEVICE static uint32_t low_bits(int32_t count) {
    return count >= kLanes ? ~0U : (1U << greater(count, 0)) - 1;
  }

  ATTN_DEVICE int32_t warp_first() const { return first_ + warp() * stretch_; }

  // Calls visit(i, the index of its first rank) for each of the thread's runs.
  template <class Visitor>
  ATTN_DEVICE void for_each_run(const Visitor& visit) const {
    const int32_t own = warp_first() + lane() * kRun;
    const int32_t room = lesser(count_ - own, stretch_);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (i * kRow >= room) break;
      visit(i, own + i * kRow);
    }
  }

  ATTN_DEVICE void load(int32_t first) {
    first_ = first;
    for_each_run([&](int i, int32_t index) {
      runs_[i] = load_as<Run>(source_ + static_cast<uint32_t>(index) / kRun * step_);
    });
    prefetch(source_, {first + kMostHeld, count_});
    if (count_ % kRun == 0) return;
    for_each_run([&](int i, int32_t index) {
      for (int n = 1; n < kRun; ++n) runs_[i].part[n] = index + n < count_ ? runs_[i].part[n] : 0;
    });
  }

  const Rank* source_;
  int32_t count_;
  int32_t step_;
  int32_t stretch_;
  int32_t first_ = -1;  // Of the segment.
  Run runs_[kRuns];
};

}  // namespace attn::select
