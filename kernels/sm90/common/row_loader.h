// Loads runs of K or V into wgmma tiles by cp.async, for pages that are too small or odd for TMA.
// It has TileLoader's interface, but unless it has time to await its copies, whoever waits for a
// tile must then call fence_async_proxy.
#pragma once

#include "kernels/sm90/common/tile_loader.h"

namespace attn::sm90 {

// Its share has kMostPanels, or one fewer.
template <class TileType, int kValueBytes, bool kIsV, int kMostPanels, bool kAwaitsCopies>
class RowLoader {
 public:
  ATTN_DEVICE RowLoader(const RunParams& p, const RowSteps& steps, const Item& item,
                        const KeyRun& run, Share share)
      : p_(p),
        steps_(steps),
        item_(item),
        run_(run),
        step_(share.step * TileType::kRows),
        first_column_(share.first_column),
        panels_(intersection(share.panels, {0, TileType::kPanels})),
        key_(run.origin + share.first_tile * TileType::kRows) {
    fetch_pages();
  }

  // Lane l finds rows l, l + 32, ... of the next tile.
  ATTN_DEVICE void prepare() {
    bool bad_slot = false;
    all_real_ = true;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const Slot slot = checked_slot(p_, run_.table, key_of(i), entries_[i].page());
      bad_slot |= needs(i) && !slot.valid();
      all_real_ &= slot.valid() || i * kLanes + lane_id() >= TileType::kRows;
      rows_[i] = slot.page * steps_.page_step + slot.token * steps_.token_step;
      const unsigned real = __ballot_sync(kAllLanes, slot.valid()) >> lane_id() / 8 * 8 & 0xFF;
      real_rows_ = (i == 0 ? 0 : real_rows_) | real << 8 * i;
    }
    if (bad_slot) report_bad_slot(p_, item_.request);
    key_ += step_;
    fetch_pages();  // Ahead of the copies, as loads return in order.
  }

  ATTN_DEVICE void prefetch() const {}

  ATTN_DEVICE void load(TileType& tile, Barrier& full, bool /*read_once*/ = false) const {
    const int first_byte =
        first_column_ * kValueBytes + panels_.begin * kPanelRow + lane_id() % 8 * kChunk;
    const int bytes = (kIsV ? p_.problem.dim_v : p_.problem.dim_qk) * kValueBytes - first_byte;
    const bool whole = all_real_ && (panels_.size() - 1) * kPanelRow < bytes;
    if (__all_sync(kAllLanes, whole)) {
      copy_rows(tile, first_byte, [](int /*n*/, int /*panel*/) { return true; });
    } else {
      unsigned real[kMostPanels];
#pragma unroll
      for (int panel = 0; panel < kMostPanels; ++panel)
        settle(real[panel] = panel * kPanelRow < bytes ? real_rows_ : 0);
      copy_rows(tile, first_byte, [&](int n, int panel) { return (real[panel] >> n & 1) != 0; });
    }
    if constexpr (kAwaitsCopies) {
      wait_for_copies();
      fence_async_proxy();  // Before wgmma reads them.
    } else {
      full.expect_copies();
    }
    full.arrive_as_warp();
  }

 private:
  static constexpr int kParts = ceil_div(TileType::kRows, kLanes);

  ATTN_DEVICE int key_of(int part) const { return key_ + part * kLanes + lane_id(); }

  ATTN_DEVICE bool needs(int part) const {
    return key_of(part) < lesser(item_.keys.end, key_ + TileType::kRows);
  }

  // Eight lanes copy eight rows of every 32, a panel of one at a time. A lane's nth row gets zeros
  // unless is_real(n, panel).
  template <class IsReal>
  ATTN_DEVICE void copy_rows(TileType& tile, int first_byte, IsReal is_real) const {
    const int lane = lane_id();
    const char* first = (kIsV ? p_.kv.v : p_.kv.k).at({0, 0}, run_.head) + first_byte;
    settle(first);
    const uint32_t target = shared_address(&tile) + panels_.begin * TileType::kPanelBytes +
                            lane / 8 * 8 * kPanelRow + lane % 8 * kChunk;
#pragma unroll
    for (int n = 0; n < 8 * kParts; ++n) {
      const int row = n / 8 * kLanes + n % 8;
      const uint32_t index = __shfl_sync(kAllLanes, rows_[n / 8], n % 8, 8);
      const char* from = first + uint64_t{index} * steps_.unit;
      if (TileType::kRows % kLanes != 0 && row + lane / 8 * 8 >= TileType::kRows) continue;
#pragma unroll
      for (int panel = 0; panel < kMostPanels; ++panel) {
        if (panel == kMostPanels - 1 && panels_.size() < kMostPanels) continue;
        copy_or_clear((target ^ n % 8 * kChunk) + row * kPanelRow + panel * TileType::kPanelBytes,
                      from + panel * kPanelRow, is_real(n, panel));
      }
    }
  }

  ATTN_DEVICE void fetch_pages() {
#pragma unroll
    for (int i = 0; i < kParts; ++i) entries_[i] = {p_, run_.table, key_of(i), needs(i)};
  }

  const RunParams& p_;
  const RowSteps& steps_;
  const Item& item_;
  const KeyRun& run_;
  int step_;
  int first_column_;
  Range panels_;
  int key_;
  PageEntry entries_[kParts];  // For the tile at key_.
  uint32_t rows_[kParts];
  bool all_real_;       // Of the rows that this lane has found.
  unsigned real_rows_;  // A bit for each row that this lane copies. The others are zeros.
};

// Calls `use` with the loader that suits the pages. TileLoader serves them all, if slowly, so only
// some instances have kAnyPages: the second loader costs the first registers.
template <class TileType, int kValueBytes, bool kIsV, bool kAnyPages,
          int kMostPanels = TileType::kPanels, bool kAwaitsCopies = false, class Use>
ATTN_DEVICE void with_loader(const RunParams& p, const TensorMaps& maps, const Item& item,
                             const KeyRun& run, Share share, Use use) {
  const RowSteps& steps = kIsV ? maps.v_rows : maps.k_rows;
  if (kAnyPages && steps.unit > 0) {
    use(RowLoader<TileType, kValueBytes, kIsV, kMostPanels, kAwaitsCopies>(p, steps, item, run,
                                                                           share));
  } else {
    use(TileLoader<TileType, kValueBytes, kIsV>(p, maps, item, run, share));
  }
}

}  // namespace attn::sm90
