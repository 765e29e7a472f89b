// A warp keeps the top k of a short list. It searches for the least rank that is kept in its
// registers, and so needs no barrier.
#pragma once

#include "kernels/portable/select/block.h"
#include "kernels/select/list.h"

namespace attn::select {

class ShortList {
 public:
  // In shared memory.
  struct Finalists {
    alignas(16) Rank ranks[kLanes];
    int32_t candidates[kLanes];
  };

  ATTN_DEVICE explicit ShortList(const List& list) : list_(list), count_(list.candidates()) {
    if (count_ <= kSegment) load(0);
  }

  ATTN_DEVICE void keep_best(int32_t top_k, Finalists& finalists) {
    // From the best score it strides down, ever further, and then halves what it has bracketed.
    const Rank top = best_score();
    Rank least = 0;       // `reaching` ranks reach it, which is enough,
    Rank high = kForced;  // and `above` ranks pass this, which is too few.
    int32_t reaching = count_;
    int32_t above = 0;
    const int32_t few = greater(top_k, kLanes);
    ATTN_ROLLED
    for (Rank stride = kFirstStride; least < high && reaching > few; stride |= stride << 1) {
      const Rank ceiling = least < top ? lesser(high, top) : high;
      const Rank probe = ceiling - lesser((ceiling - least - 1) / 2, stride);
      int32_t own = 0;
      for_each_segment([&](int32_t) { own += count_bits(bits_above(probe - 1)); });
      const int32_t found = sum_over_lanes(own);
      if (found >= top_k) {
        least = probe;
        reaching = found;
      } else {
        high = probe - 1;
        above = found;
      }
    }
    if (reaching <= kLanes) return keep_finalists(least, top_k, finalists);
    keep_reaching(least, reaching > top_k ? top_k - above : top_k);
  }

 private:
  static constexpr int kOwn = 16;  // Neighbouring ranks in a lane.
  static constexpr int kSegment = kOwn * kLanes;
  static constexpr Rank kFirstStride = 1 << 22;  // Half an octave.

  // Each lane takes one of those that reach `least`, and counts those that beat it.
  ATTN_DEVICE void keep_finalists(Rank least, int32_t top_k, Finalists& finalists) {
    finalists.ranks[lane()] = 0;
    sync_lanes();
    int32_t listed = 0;
    for_each_segment([&](int32_t first) {
      const uint32_t bits = bits_above(greater<Rank>(least, 1) - 1);
      const int32_t through = sum_through_lane(count_bits(bits));
      int32_t place = listed + through - count_bits(bits);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if ((bits >> i & 1) == 0) continue;
        finalists.ranks[place] = ranks_[i];
        finalists.candidates[place++] = first + lane() * kOwn + i;
      }
      listed += from_lane(through, kLanes - 1);
    });
    sync_lanes();
    const Rank own = finalists.ranks[lane()];
    int32_t better = 0;
#pragma unroll
    for (int other = 0; other < kLanes; ++other)
      better += finalists.ranks[other] > own - (other < lane() ? 1 : 0) ? 1 : 0;
    const bool is_kept = lane() < listed && better < top_k;
    const int32_t place = sum_through_lane(is_kept ? 1 : 0) - 1;
    if (is_kept) list_.keep(place, finalists.candidates[lane()]);
  }

  // All above `least`, and the first `ties` of those that equal it.
  ATTN_DEVICE void keep_reaching(Rank least, int32_t ties) {
    int32_t kept = 0;
    for_each_segment([&](int32_t first) {
      uint32_t bits = bits_above(least);
      const uint32_t tied = bits_above(least - 1) & ~bits;
      const int32_t tied_through = sum_through_lane(count_bits(tied));
      bits |= first_bits(tied, ties - tied_through + count_bits(tied));
      ties -= from_lane(tied_through, kLanes - 1);
      const int32_t through = sum_through_lane(count_bits(bits));
      ATTN_ROLLED
      for (int32_t place = kept + through - count_bits(bits); bits != 0; bits &= bits - 1)
        list_.keep(place++, first + lane() * kOwn + lowest_bit(bits));
      kept += from_lane(through, kLanes - 1);
    });
  }

  // Of the ranks that are not forced.
  ATTN_DEVICE Rank best_score() {
    Rank next = 0;  // One more than it, which for a forced rank is 0.
    for_each_segment([&](int32_t) {
      for (const Rank rank : ranks_) next = greater(next, rank + 1);
    });
    return largest_over_lanes(next) - 1;
  }

  // Absent ranks are 0, which no score has.
  ATTN_DEVICE void load(int32_t first) {
    const int32_t own = first + lane() * kOwn;
    if (own < count_) load_ranks(list_.ranks() + own);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) ranks_[i] = own + i < count_ ? ranks_[i] : 0;
  }

  ATTN_DEVICE void load_ranks(const Rank* from) {
#pragma unroll
    for (int i = 0; i < kOwn; i += 4) store_as(ranks_ + i, load_as<Packed<Rank, 4>>(from + i));
  }

  template <class Visitor>
  ATTN_DEVICE void for_each_segment(const Visitor& visit) {
    ATTN_ROLLED
    for (int32_t first = 0; first < count_; first += kSegment) {
      if (count_ > kSegment) load(first);
      visit(first);
    }
  }

  ATTN_DEVICE uint32_t bits_above(Rank bound) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) bits |= ranks_[i] > bound ? 1U << i : 0;
    return bits;
  }

  const List& list_;
  int32_t count_;
  alignas(16) Rank ranks_[kOwn] = {};
};

}  // namespace attn::select
