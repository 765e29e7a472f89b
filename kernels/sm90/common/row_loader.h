// Loads runs of K or V into wgmma tiles by cp.async, for pages that are too small or odd for TMA.
// It has TileLoader's interface.
#pragma once

#include "kernels/sm90/common/tile_loader.h"

namespace attn::sm90 {

template <class TileType, int kValueBytes, bool kIsV>
class RowLoader {
 public:
  ATTN_DEVICE RowLoader(const RunParams& p, const Item& item, const KeyRun& run, Share share)
      : p_(p),
        item_(item),
        run_(run),
        step_(share.step * TileType::kRows),
        panels_(intersection(share.panels, {0, TileType::kPanels})),
        key_(run.origin + share.first_tile * TileType::kRows) {
    find_rows();
  }

  ATTN_DEVICE void prepare() const {}
  ATTN_DEVICE void prefetch() const {}

  // Eight lanes copy each panel of a row.
  ATTN_DEVICE void load(TileType& tile, Barrier& full, bool /*read_once*/ = false) {
    if (bad_slot_) report_bad_slot(p_, item_.request);
    const int lane = lane_id();
    const int bytes =
        (kIsV ? p_.problem.dim_v : p_.problem.dim_qk) * kValueBytes - lane % 8 * kChunk;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
#pragma unroll 4
      for (int pass = 0; pass < lesser(TileType::kRows - i * kLanes, kLanes); pass += 4) {
        const int row = pass + lane / 8;
        const char* from = from_lane(rows_[i], row);
        const uint32_t target =
            shared_address(&tile) + TileType::offset(i * kLanes + row, lane % 8);
#pragma unroll
        for (int panel = 0; panel < TileType::kPanels; ++panel) {
          if (!panels_.contains(panel)) continue;
          copy_chunk(target + panel * TileType::kPanelBytes,
                     from + (lane % 8 * kChunk + panel * kPanelRow),
                     from != nullptr && panel * kPanelRow < bytes);
        }
      }
    }
    key_ += step_;
    find_rows();
    wait_for_copies();
    fence_async_proxy();  // Before wgmma reads these rows.
    full.arrive_as_warp();
  }

 private:
  static constexpr int kParts = ceil_div(TileType::kRows, kLanes);

  ATTN_DEVICE int key_of(int part) const { return key_ + part * kLanes + lane_id(); }

  // Lane l finds rows l, l + 32, ... of the next tile.
  ATTN_DEVICE void find_rows() {
    const TableRow table = run_.table;
    const int end = lesser(item_.keys.end, key_ + TileType::kRows);
    const bool listed = p_.problem.paged && table.size > 0;
    int64_t pages[kParts] = {};
    if (listed) {
      // Rows that need no entry read the last one, so that no branch lies between these loads.
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        const int column =
            p_.problem.page_size.quotient(clamped(key_of(i), 0, greater(end - 1, 0)));
        pages[i] = p_.table.pages[table.begin + lesser(column, table.size - 1)];
      }
    }
    bad_slot_ = false;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const bool in_table = p_.problem.page_size.quotient(key_of(i)) < table.size;
      const Slot slot = checked_slot(p_, table, key_of(i), in_table ? pages[i] : -1);
      const bool needed = key_of(i) < end;
      bad_slot_ |= needed && !slot.valid();
      rows_[i] = needed && slot.valid() ? (kIsV ? p_.kv.v : p_.kv.k).at(slot, run_.head) : nullptr;
    }
  }

  const RunParams& p_;
  const Item& item_;
  const KeyRun& run_;
  int step_;
  Range panels_;
  int key_;
  const char* rows_[kParts];  // Null for a row of zeros.
  bool bad_slot_ = false;
};

// Calls `use` with the loader that suits the pages. TileLoader serves them all, if slowly, so only
// some instances have kAnyPages: the second loader costs the first registers.
template <class TileType, int kValueBytes, bool kIsV, bool kAnyPages, class Use>
ATTN_DEVICE void with_loader(const RunParams& p, const KvMaps& maps, const Item& item,
                             const KeyRun& run, Share share, Use use) {
  if (kAnyPages && maps.box.value == 1 && !p.kv.k_rope) {
    use(RowLoader<TileType, kValueBytes, kIsV>(p, item, run, share));
  } else {
    use(TileLoader<TileType, kValueBytes, kIsV>(p, maps, item, run, share));
  }
}

}  // namespace attn::sm90
