// The loading warpgroup over an FP8 cache. Shared memory has no room to stage FP8 tiles, so it
// takes each part of a tile through its registers, and widens it to fp16 on the way, which is
// exact. One part in flight covers the latency of L2, and a prefetch some tiles ahead covers that
// of memory.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/mla/shared.h"
#include "kernels/sm90/ptx/mma.h"

namespace attn::sm90::mla {

// Stands in for absent rows, of up to the largest size.
static __device__ const uint4 kZeroRow[576 / kChunk] = {};

// Every instruction here counts, so only kTwoParts serves a K that comes in two parts.
template <class C, bool kTwoParts>
class WideningLoader {
 public:
  ATTN_DEVICE WideningLoader(const RunParams& p, Shared<C>& shared) : p_(p), shared_(shared) {}

  ATTN_DEVICE void load(const Item& item, const KeyRun& run) {
    table_ = run.table;
    head_ = run.head;
    end_ = item.keys.end;
    key_ = run.origin + thread_id() / 4 + thread_id() % 2 * kLanes;
    bad_slot_ = false;
    PageEntry first[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) first[i] = entry_of(key_ + i * kKeys);
    entry_ = entry_of(key_ + kAhead * kKeys);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) pages_[i] = prefetch(key_ + i * kKeys, first[i]);
    next_rows();
    fetch</*kUpper=*/false>();
    // Stage 0 takes its lower half first, and stage 1 its upper half.
#pragma unroll 1
    for (int left = uniform(run.tiles);; left -= 2) {
      pass<false, true>(0, kOwn);
      next_rows();
      pass<true, true>(0, kLent);
      parities_ ^= 1;
      if (left == 1) break;
      pass<true, false>(1, kOwn);
      next_rows();
      pass<false, false>(1, kLent);
      parities_ ^= 2;
      if (left == 2) break;
    }
    if (bad_slot_) report_bad_slot(p_, item.request);
  }

 private:
  using LatentTile = typename C::LatentTile;
  static constexpr int kHalfPanels = C::kHalfPanels;
  static constexpr int kAhead = 3;        // Tiles from the one that is read to the one prefetched.
  static constexpr int kPanelCodes = 64;  // The bytes that fill a row of a panel.

  ATTN_DEVICE PageEntry entry_of(int key) const { return {p_, table_, key, key < end_}; }

  // Finds the rows of the next tile.
  ATTN_DEVICE void next_rows() {
    const Slot slot = checked_slot(p_, table_, key_, pages_[0]);
    bad_slot_ |= key_ < end_ && !slot.valid();
    const auto* zeros = reinterpret_cast<const char*>(kZeroRow);
    const char* row = slot.valid() ? p_.kv.k.at(slot, head_) : zeros;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int lane = (lane_id() & ~1) + h;
      rows_[h] = from_lane(row, lane) + thread_id() % 4 * kChunk;
      if constexpr (kTwoParts) {
        to_second_part_[h] =
            from_lane(slot.valid() ? p_.kv.k_rope.at(slot, head_) - p_.kv.k_dim - row : 0, lane);
      }
    }
#pragma unroll
    for (int i = 1; i < kAhead; ++i) pages_[i - 1] = pages_[i];
    pages_[kAhead - 1] = prefetch(key_ + kAhead * kKeys, entry_);
    key_ += kKeys;
    entry_ = entry_of(key_ + kAhead * kKeys);
  }

  // Returns the key's page. Of the blocks that read the same keys, only the first prefetches.
  ATTN_DEVICE int prefetch(int key, PageEntry entry) const {
    const Slot slot = checked_slot(p_, table_, key, entry.page());
    if (kTwoParts || blockIdx.x > 0 || !slot.valid()) return slot.page;
    const char* half = p_.kv.k.at(slot, head_) + lane_id() / 2 % 2 * (C::kDimQk / 2);
#pragma unroll
    for (int byte = 0; byte < C::kDimQk / 2; byte += 128) prefetch_line(half + byte);
    return slot.page;
  }

  template <bool kUpper>
  static constexpr int kPanels = kHalfPanels + (kUpper ? C::kRopePanels : 0);

  // Starts to read half of the rows.
  template <bool kUpper>
  ATTN_DEVICE void fetch() {
#pragma unroll
    for (int n = 0; n < 2 * kPanels<kUpper>; ++n) {
      const int byte = ((kUpper ? kHalfPanels : 0) + n / 2) * kPanelCodes;
      const bool second = kTwoParts && byte >= p_.kv.k_dim;
      codes_[n / 2][n % 2] = load_once(rows_[n % 2] + (second ? to_second_part_[n % 2] : 0) + byte);
    }
  }

  // Stores the half that the registers hold, and starts to read the next.
  template <bool kUpper, bool kNextIsUpper>
  ATTN_DEVICE void pass(int stage, Part part) {
    char* const half = shared_.stages[stage].bytes + kUpper * kHalfPanels * LatentTile::kPanelBytes;
    shared_.empty[stage][part].wait(parities_ >> stage & 1);
#pragma unroll
    for (int n = 0; n < 2 * kPanels<kUpper>; ++n) {
      const uint4& codes = codes_[n / 2][n % 2];
      char* const rows = half + n / 2 * LatentTile::kPanelBytes + n % 2 * kLanes * kPanelRow;
      store_as(rows + place_, widen(uint2{codes.x, codes.y}));
      store_as(rows + (place_ ^ kChunk), widen(uint2{codes.z, codes.w}));
    }
    shared_.full[stage][part].arrive_as_warp();  // The computing warps have more time for a fence.
    fetch<kNextIsUpper>();
  }

  const RunParams& p_;
  Shared<C>& shared_;
  // Four lanes share rows r and r + 32, so that neighbouring rows' stores fall in different banks.
  int place_ = LatentTile::offset(thread_id() / 4, thread_id() % 4 * 2);
  uint32_t parities_ = 3;  // A bit for each stage.

  TableRow table_;
  int head_;
  int end_;
  bool bad_slot_;
  int key_;            // In the next tile: that of one of those rows, which this lane looks up.
  int pages_[kAhead];  // For key_ and the tiles after it.
  PageEntry entry_;    // For the tile after those.
  const char* rows_[2];
  int64_t to_second_part_[2];
  uint4 codes_[kHalfPanels + C::kRopePanels][2];
};

}  // namespace attn::sm90::mla
