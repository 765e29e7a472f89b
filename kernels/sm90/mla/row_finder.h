// Finds the rows of each tile for a loading warpgroup whose four warps work together. A key leads
// to its row through a chain of loads: its entry in a sparse list, then that in the page table.
// Each link is read a tile before the next needs it.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/mla/shared.h"

namespace attn::sm90::mla {

// Stands in for absent rows, of up to the largest size.
static __device__ const uint4 kZeroRow[2 * 576 / kChunk] = {};

// Each 2 * kRows neighbouring lanes share kRows rows of a tile, kRowStep apart. A lane finds one of
// them, and prefetches half of it.
template <class C, int kRows>
class RowFinder {
 public:
  static constexpr int kRowStep = kKeys / kRows;

  ATTN_DEVICE static int first_row() { return thread_id() / (2 * kRows); }
  ATTN_DEVICE static int own_row() { return first_row() + thread_id() % kRows * kRowStep; }

  // What the lane that finds the nth of this lane's rows has for `value`.
  template <class T>
  ATTN_DEVICE static T of_row(T value, int n) {
    return from_lane(value, (lane_id() & -kRows) + n);
  }

  ATTN_DEVICE RowFinder(const RunParams& p, const Item& item, const KeyRun& run, bool prefetches)
      : p_(p), item_(item), run_(run), prefetches_(prefetches), index_(run.origin + own_row()) {
    int32_t blocks[kAhead + 1];
#pragma unroll
    for (int i = 0; i <= kAhead; ++i) blocks[i] = block_at(index_ + i * kKeys);
    block_ = block_at(index_ + (kAhead + 1) * kKeys);
    Lookup first[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) first[i] = look_up(index_ + i * kKeys, blocks[i]);
    lookup_ = look_up(index_ + kAhead * kKeys, blocks[kAhead]);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) slots_[i] = resolve(first[i]);
    index_ += (kAhead + 1) * kKeys;
  }

  // Of this lane's row in the next tile. Invalid if there is no such key.
  ATTN_DEVICE Slot next() {
    const Slot slot = slots_[0];
#pragma unroll
    for (int i = 1; i < kAhead; ++i) slots_[i - 1] = slots_[i];
    slots_[kAhead - 1] = resolve(lookup_);
    lookup_ = look_up(index_, block_);
    index_ += kKeys;
    block_ = block_at(index_);
    return slot;
  }

  ATTN_DEVICE const char* row_at(Slot slot) const {
    return slot.valid() ? p_.kv.k.at(slot, run_.head) : reinterpret_cast<const char*>(kZeroRow);
  }

  ATTN_DEVICE void report_faults() const {
    if (bad_slot_) report_bad_slot(p_, item_.request);
  }

 private:
  static constexpr int kAhead = 3;  // Tiles from the one that is read to the one prefetched.

  struct Lookup {
    int32_t key;  // -1: none.
    PageEntry entry;
  };

  ATTN_DEVICE int32_t block_at(int index) const {
    if (!C::kSparse || index >= item_.keys.end) return -1;
    return selected_blocks(p_, item_, run_.head)[p_.problem.block_size.quotient(index)];
  }

  ATTN_DEVICE Lookup look_up(int index, int32_t block) const {
    const int32_t key = C::kSparse ? selected_key(p_, item_, item_.stored, block, index)
                        : index < item_.keys.end ? index
                                                 : -1;
    return {key, {p_, run_.table, key, key >= 0}};
  }

  ATTN_DEVICE Slot resolve(const Lookup& lookup) {
    const Slot slot = checked_slot(p_, run_.table, lookup.key, lookup.entry.page());
    bad_slot_ |= lookup.key >= 0 && !slot.valid();
    if (!prefetches_ || !slot.valid()) return slot;
    constexpr int kHalf = C::kRowBytes / 2;
    const char* half = p_.kv.k.at(slot, run_.head) + lane_id() / kRows % 2 * kHalf;
#pragma unroll
    for (int byte = 0; byte < kHalf; byte += 128) prefetch_line(half + byte);
    return slot;
  }

  const RunParams& p_;
  const Item& item_;
  const KeyRun& run_;
  bool prefetches_;
  bool bad_slot_ = false;
  Slot slots_[kAhead];  // For the next tiles.
  Lookup lookup_;       // For the tile after those.
  int index_;           // Among the item's keys, in the tile after that.
  int32_t block_;       // The list's entry for index_.
};

}  // namespace attn::sm90::mla
