// The ranks that a block chooses from. Its threads hold a segment of them in their registers: each
// warp a stretch, and its lanes runs of four in turn.
#pragma once

#include "kernels/common/prefetch.h"
#include "kernels/portable/select/block.h"
#include "kernels/select/params.h"

namespace attn::select {

// Some of a thread's neighbouring ranks, a bit for each. Later threads have later ones.
struct Subset {
  int32_t first;  // The index of bit 0.
  uint32_t bits;

  ATTN_DEVICE int32_t size() const { return count_bits(bits); }

  // Moves their indices to `list`, from `place` on, for as long as it has room.
  template <int kRoom>
  ATTN_DEVICE void move_to(int32_t (&list)[kRoom], int32_t& place) {
    ATTN_ROLLED
    for (; bits != 0 && place < kRoom; bits &= bits - 1) list[place++] = first + lowest_bit(bits);
  }
};

constexpr int kRun = 4;
constexpr int kRuns = 8;  // That a thread can hold.

template <class C>
class Ranks {
 public:
  static constexpr int32_t kMostHeld = C::kThreads * kRuns * kRun;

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
    uint32_t bits = 0;
    for_each_run([&](int i, int32_t /*index*/) {
      for (int n = 0; n < kRun; ++n) bits |= runs_[i].part[n] >= bound ? 1U << (i * kRun + n) : 0;
    });
    // Each eight lanes transpose their runs' bits, which leaves each with neighbouring ones.
    constexpr uint32_t kLower[] = {0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF};
#pragma unroll
    for (int step = 0; step < 3; ++step) {
      const uint32_t other = from_lane_xor(bits, 1 << step);
      const uint32_t lower = kLower[step];
      bits = (lane() >> step & 1) == 0 ? (bits & lower) | (other & lower) << (kRun << step)
                                       : (bits & ~lower) | (other & ~lower) >> (kRun << step);
    }
    // All lanes get some of a short stretch too.
    const int width = stretch_ > 4 * kRow ? 32 : stretch_ > 2 * kRow ? 16 : 8;
    const unsigned offset = lane() * width;
    const unsigned word = offset / kLanes;
    bits = from_lane(bits, word % kRun * (kLanes / kRun) + word / kRun) >> offset % kLanes;
    const int32_t first = warp_first() + offset;
    return {first, bits & low_bits(lesser(count_ - first, width))};
  }

 private:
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
