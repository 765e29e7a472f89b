// The warpgroup that loads each run's block of K and V. A thread looks up one key, so pages may
// have any size.
#pragma once

#include "kernels/sm90/block_prefill/share.h"
#include "kernels/sm90/ptx/copy.h"
#include "kernels/sm90/ptx/mma.h"

namespace attn::sm90::block_prefill {

template <class C>
class Loader {
 public:
  ATTN_DEVICE Loader(const RunParams& p, Shared& shared)
      : p_(p), shared_(shared), share_(shared.share) {}

  // While it copies a run's block, L2 fetches the next, and it looks up the page of the one after.
  ATTN_DEVICE void run() {
    const PendingEntry first = look_up(0);
    PendingEntry entry = look_up(1);
    find_lines(0, first);
    Place<kStages> place;
#pragma unroll 1
    for (int r = 0; r < share_.runs(); ++r) {
      KvTile& k = shared_.k[place.stage];
      KvTile& v = shared_.v[place.stage];
      shared_.ring.wait_empty(place);
#pragma unroll
      for (int n = 0; n < kLines; ++n) copy(k, n, k_[n]), copy(v, n, v_[n]);
      if (r + 1 < share_.runs()) {
        find_lines(r + 1, entry);
        for (int n = 0; n < kLines; ++n)
          prefetch_line(k_[n], k_[n] != nullptr), prefetch_line(v_[n], v_[n] != nullptr);
        entry = look_up(r + 2);
      }
      wait_for_copies();
      if constexpr (C::kFp8) widen_in_place<C::kScoreType>(k), widen_in_place<C::kValueType>(v);
      fence_async_proxy();  // Before wgmma reads the tiles.
      shared_.ring.publish(place);
    }
  }

 private:
  static constexpr int kLines = C::kFp8 ? 1 : 2;  // Of 128 bytes, in a stored row.
  static constexpr int kRowsAtOnce = 4;           // For a warp. Eight lanes share a line.

  ATTN_DEVICE PendingEntry look_up(int r) const {
    const Run& run = share_.run(lesser(r, share_.runs() - 1));
    return {p_, run.table_row, run.first_key + thread_id()};
  }

  // Whether any of the run's tokens sees the thread's key.
  ATTN_DEVICE bool is_seen(int r) const {
#pragma unroll 1
    for (int n = share_.run(r).first_pair; n < share_.run(r + 1).first_pair; ++n) {
      if (share_.pair(n).visible.contains(thread_id())) return true;
    }
    return false;
  }

  // Those of the thread's key. Null if it has none, or a bad page.
  ATTN_DEVICE void find_lines(int r, PendingEntry entry) {
    const Run& run = share_.run(r);
    const KvView& kv = p_.kv;
    const int key = run.first_key + thread_id();
    Slot slot;
    if (run.stored.contains(key)) {
      slot = checked_slot(p_, run.table_row, key, entry.page());
      if (!slot.valid() && is_seen(r)) report_bad_slot(p_, run.request);
    }
#pragma unroll
    for (int n = 0; n < kLines; ++n) {
      const char* const k =
          n > 0 && kv.k_rope ? kv.k_rope.at(slot, run.head) : kv.k.at(slot, run.head) + n * kLine;
      k_[n] = slot.valid() ? k : nullptr;
      v_[n] = slot.valid() ? kv.v.at(slot, run.head) + n * kLine : nullptr;
    }
  }

  // Where the lane's chunk of its first line goes. In FP8, that is where the first half of its
  // values belongs.
  ATTN_DEVICE static int own_offset() {
    return KvTile::offset(thread_id() / kLanes * kLanes + lane_id() / 8,
                          lane_id() % 8 * 2 / kLines);
  }

  ATTN_DEVICE static int later(int offset, int rows) {
    return (offset ^ rows % 8 * kChunk) + rows * kPanelRow;
  }

  // A warp copies line n of its own keys, or zeros.
  ATTN_DEVICE static void copy(KvTile& tile, int n, const char* own_line) {
    const int offset = own_offset() + n * KvTile::kPanelBytes;
#pragma unroll
    for (int row = 0; row < kLanes; row += kRowsAtOnce) {
      const char* const line = from_lane(own_line, row + lane_id() / 8);
      copy_or_clear(shared_address(&tile) + later(offset, row), line + lane_id() % 8 * kChunk,
                    line != nullptr);
    }
  }

  // Each thread takes the chunks that it has copied. Both types hold every FP8 value.
  template <attn_dtype kType>
  ATTN_DEVICE static void widen_in_place(KvTile& tile) {
    constexpr int kBatch = 4;
#pragma unroll 1
    for (int first = 0; first < kLanes; first += kBatch * kRowsAtOnce) {
      const int offset = own_offset() + first * kPanelRow;
      uint4 codes[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        codes[i] = load_as<uint4>(tile.bytes + later(offset, i * kRowsAtOnce));
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int place = later(offset, i * kRowsAtOnce);
        store_as(tile.bytes + place, widened<kType>({codes[i].x, codes[i].y}));
        store_as(tile.bytes + (place ^ kChunk), widened<kType>({codes[i].z, codes[i].w}));
      }
    }
  }

  template <attn_dtype kType>
  ATTN_DEVICE static uint4 widened(uint2 codes) {
    const uint4 halves = widen(codes);
    if constexpr (kType == ATTN_DTYPE_F16) return halves;
    const auto convert = [](uint32_t pair) {
      return pack<kType>(f16_to_float(pair & 0xFFFF), f16_to_float(pair >> 16));
    };
    return {convert(halves.x), convert(halves.y), convert(halves.z), convert(halves.w)};
  }

  const RunParams& p_;
  Shared& shared_;
  const Share& share_;
  const char* k_[kLines];
  const char* v_[kLines];
};

}  // namespace attn::sm90::block_prefill
