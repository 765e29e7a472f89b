// The loading warpgroup over an FP8 cache. Shared memory has no room to stage FP8 tiles, so it
// takes each part of a tile through its registers, and widens it on the way. One part in flight
// covers the latency of L2, and a prefetch some tiles ahead covers that of memory.
#pragma once

#include "kernels/sm90/mla/unpack.h"

namespace attn::sm90::mla {

// Every instruction here counts, so only kTwoParts serves a K that comes in two parts.
template <class C, bool kTwoParts>
class WideningLoader {
 public:
  ATTN_DEVICE WideningLoader(const RunParams& p, Shared<C>& shared) : p_(p), shared_(shared) {}

  // Of the blocks that read the same keys, only the first prefetches.
  ATTN_DEVICE void load(const Item& item, const KeyRun& run) {
    Finder finder(p_, item, run, /*prefetches=*/!kTwoParts && blockIdx.x == 0);
    const auto next_rows = [&] { aim(finder, run.head); };
    next_rows();
    if constexpr (C::kPacked) unpacker_.template fetch</*kUpper=*/false>();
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
    finder.report_faults();
  }

 private:
  using LatentTile = typename C::LatentTile;
  static constexpr int kHalfPanels = C::kHalfPanels;
  static constexpr int kPanelCodes = 64;  // The bytes that fill a row of a panel.
  // Four lanes share rows r and r + 32, so that neighbouring rows' stores fall in different banks.
  using Finder = RowFinder<C, 2>;

  // Turns to the rows of the next tile.
  ATTN_DEVICE void aim(Finder& finder, int head) {
    const Slot slot = finder.next();
    const char* const row = finder.row_at(slot);
    listed_ = slot.valid();
    if constexpr (C::kPacked) unpacker_.aim(p_, slot, row);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      rows_[h] = Finder::of_row(row, h) + thread_id() % 4 * kChunk;
      if constexpr (kTwoParts) {
        to_second_part_[h] =
            Finder::of_row(slot.valid() ? p_.kv.k_rope.at(slot, head) - p_.kv.k_dim - row : 0, h);
      }
    }
  }

  static constexpr int kCodePanels = (C::kPacked ? C::format().codes : C::kDimQk) / kPanelCodes;
  template <bool kUpper>
  static constexpr int kPanels = kUpper ? kCodePanels - kHalfPanels : kHalfPanels;

  static constexpr int kMostChunks = 2 * (kHalfPanels + C::kRopePanels);

  // Starts to read the lane's chunks of a half.
  template <bool kUpper>
  ATTN_DEVICE void fetch() {
#pragma unroll
    for (int n = 0; n < 2 * kPanels<kUpper>; ++n) {
      const int byte = ((kUpper ? kHalfPanels : 0) + n / 2) * kPanelCodes;
      const bool second = kTwoParts && byte >= p_.kv.k_dim;
      codes_[n] = load_once(rows_[n % 2] + (second ? to_second_part_[n % 2] : 0) + byte);
    }
  }

  // Stores the half that the registers hold, and starts to read the next.
  template <bool kUpper, bool kNextIsUpper>
  ATTN_DEVICE void pass(int stage, Part part) {
    constexpr int kChunks = 2 * kPanels<kUpper>;
    char* const half = shared_.stages[stage].bytes + kUpper * kHalfPanels * LatentTile::kPanelBytes;
    shared_.empty[stage][part].wait(parities_ >> stage & 1);
    if (C::kSparse && part == kOwn) shared_.listed[stage].set(Finder::own_row(), listed_);
    if constexpr (C::kPacked) {
      if (kUpper) unpacker_.copy_wide(shared_.stages[stage], shared_.full[stage][part]);
      unpacker_.template fetch<kNextIsUpper>();
    }
#pragma unroll
    for (int n = 0; n < kChunks; ++n) {
      const uint4 codes = codes_[n];
      const float scale = C::kPacked ? unpacker_.scale(n / 2, n % 2) : 1;
      const auto values = [scale](uint2 eight) {
        return C::kPacked ? Unpacker<C>::values(eight, scale) : widen(eight);
      };
      char* const rows = half + n / 2 * LatentTile::kPanelBytes + n % 2 * kLanes * kPanelRow;
      store_as(rows + place_, values({codes.x, codes.y}));
      store_as(rows + (place_ ^ kChunk), values({codes.z, codes.w}));
    }
    shared_.full[stage][part].arrive_as_warp();  // The computing warps have more time for a fence.
    fetch<kNextIsUpper>();
  }

  const RunParams& p_;
  Shared<C>& shared_;
  int place_ = LatentTile::offset(Finder::first_row(), thread_id() % 4 * 2);
  uint32_t parities_ = 3;  // A bit for each stage.

  bool listed_;  // Whether the row that this lane has found holds a key.
  const char* rows_[2];
  int64_t to_second_part_[2];
  uint4 codes_[kMostChunks];
  Unpacker<C> unpacker_;
};

}  // namespace attn::sm90::mla
