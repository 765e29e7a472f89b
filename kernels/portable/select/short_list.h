// A warp keeps the top k of a short list. It finds the least rank that is kept bit by bit, in its
// registers, and so needs no shared memory and no barrier.
#pragma once

#include "kernels/portable/select/block.h"
#include "kernels/select/list.h"

namespace attn::select {

class ShortList {
 public:
  ATTN_DEVICE explicit ShortList(const List& list) : list_(list), count_(list.candidates()) {
    if (count_ <= kSegment) load(0);
  }

  ATTN_DEVICE void keep_best(int32_t top_k) {
    Rank least = 0;
    int32_t reaching = count_;
    int32_t above = 0;  // Once all bits are known.
    ATTN_ROLLED
    for (Rank bit = Rank{1} << 31; bit != 0 && reaching > top_k; bit >>= 1) {
      int32_t own = 0;
      for_each_segment([&](int32_t) { own += count_bits(bits_above((least | bit) - 1)); });
      const int32_t found = sum_over_lanes(own);
      if (found >= top_k) least |= bit;
      (found >= top_k ? reaching : above) = found;
    }
    int32_t ties = reaching > top_k ? top_k - above : top_k;
    int32_t kept = 0;
    for_each_segment([&](int32_t first) {
      uint32_t bits = bits_above(least);
      uint32_t tied = bits_above(least - 1) & ~bits;
      const int32_t tied_through = sum_through_lane(count_bits(tied));
      for (int32_t left = ties - tied_through + count_bits(tied); left > 0 && tied != 0; --left) {
        bits |= tied & -tied;
        tied &= tied - 1;
      }
      ties -= from_lane(tied_through, kLanes - 1);
      const int32_t through = sum_through_lane(count_bits(bits));
      ATTN_ROLLED
      for (int32_t place = kept + through - count_bits(bits); bits != 0; bits &= bits - 1)
        list_.keep(place++, first + lane() * kOwn + count_bits(~bits & (bits - 1)));
      kept += from_lane(through, kLanes - 1);
    });
  }

 private:
  static constexpr int kOwn = 16;  // Neighbouring ranks in a lane.
  static constexpr int kSegment = kOwn * kLanes;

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
