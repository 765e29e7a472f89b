// Loads runs of K or V into wgmma tiles, one warp for each tile.
//
// A tile is cut into boxes that never cross a page, and TMA copies each. A box that holds no needed
// key is aimed outside the tensor, which gives zeros. One that would bring in unused memory, and so
// perhaps NaN, is cut short if it is ragged, and otherwise goes row by row through cp.async.
#pragma once

#include "kernels/sm90/common/page_entry.h"
#include "kernels/sm90/common/tensor_maps.h"
#include "kernels/sm90/ptx/copy.h"
#include "kernels/sm90/ptx/wgmma.h"

namespace attn::sm90 {

// The keys of one item and KV head, as a run of tiles. Even an item with no keys has one.
struct KeyRun {
  TableRow table;
  int32_t head;
  int32_t origin;  // The first key of the first tile.
  int32_t tiles;

  KeyRun() = default;
  ATTN_DEVICE KeyRun(const RunParams& p, const TensorMaps& maps, const Item& item, int kv_head,
                     int tile_keys)
      : table(table_row(p, item)),
        head(kv_head),
        origin(item.keys.begin - (p.problem.paged ? maps.box.remainder(item.keys.begin) : 0)),
        tiles(greater(ceil_div(item.keys.end - origin, tile_keys), 1)) {}
};

// The part of a run that one loader takes: these panels of every `step`th tile.
struct Share {
  int first_tile = 0;
  int step = 1;
  int first_column = 0;  // Of K or V, at which a tile starts.
  Range panels{0, INT32_MAX};
};

// Every instruction here delays a computing warp, and with it its warpgroup. So each lane finds one
// box, and together they find several tiles at a time.
template <class TileType, int kValueBytes, bool kIsV>
class TileLoader {
 public:
  ATTN_DEVICE TileLoader(const RunParams& p, const TensorMaps& maps, const Item& item,
                         const KeyRun& run, Share share)
      : p_(p),
        maps_(maps),
        item_(item),
        run_(run),
        step_(share.step * TileType::kRows),
        first_column_(share.first_column),
        panels_(intersection(share.panels, {0, TileType::kPanels})),
        key_(run.origin + share.first_tile * TileType::kRows),
        page_(look_up(key_)) {}

  // Finds the boxes of the next tile.
  ATTN_DEVICE void prepare() {
    if (lane_ + boxes() <= kLanes) return;
    lane_ = 0;
    const Range keys = box_keys(key_);
    const bool needed = keys.begin < item_.keys.end && keys.end > item_.keys.begin;
    const int cut = greater(keys.end - item_.stored.end, 0);
    const Slot last = checked_slot(p_, run_.table, keys.end - cut - 1, page_.page());
    const int first = last.token + 1 - maps_.box.value;
    const bool by_rows = keys.begin < item_.stored.begin || !last.valid() ||
                         (p_.problem.paged ? cut > 0 : first < 0);
    row_boxes_ = __ballot_sync(kAllLanes, needed && by_rows);
    // A dimension with a stride of 0 has length 1 in the map.
    const int page = source().page_stride == 0 ? 0 : last.page;
    box_ = !needed || by_rows ? Slot{-1, 0}
           : p_.problem.paged ? Slot{page, first}
                              : Slot{first, cut};
    page_ = look_up(key_ + kLanes * maps_.box.value / TileType::kRows * step_);
  }

  // Starts the prepared tile on its way to L2.
  ATTN_DEVICE void prefetch() const {
    if (maps_.box.value == 1) return;
    for_each_box(
        panels_, [] {},
        [](int /*offset*/, const CUtensorMap& map, const int (&at)[4]) { prefetch_box(map, at); });
  }

  // Fills `tile` with the prepared keys, and arrives once on `full`.
  ATTN_DEVICE void load(TileType& tile, Barrier& full, bool read_once = false) {
    const uint32_t target = shared_address(&tile);
    fill(target, full, panels_, read_once,
         [&](int offset, const CUtensorMap& map, const int (&at)[4]) {
           copy_box(target + offset, map, full, at, read_once);
         });
  }

  // `load` for block 0 or 1 of a cluster, when both want the same tile in the same place. Each
  // copies half of its panels to both, unless some of it goes row by row.
  ATTN_DEVICE void load_half(TileType& tile, Barrier& full, int block) {
    const uint32_t target = shared_address(&tile);
    const int first = block * (TileType::kPanels / 2);
    const int count = TileType::kPanels / 2 + block * (TileType::kPanels % 2);
    fill(target, full, {first, first + count}, /*read_once=*/false,
         [&](int offset, const CUtensorMap& map, const int (&at)[4]) {
           copy_box_to_both(target + offset, map, full, at);
         });
  }

 private:
  // A tile has many pages of this size, so their loop is unrolled.
  static constexpr int kUsualPage = 16;

  ATTN_DEVICE const Pages& source() const { return kIsV ? p_.kv.v : p_.kv.k; }
  ATTN_DEVICE int row_bytes() const {
    return ((kIsV ? p_.problem.dim_v : p_.problem.dim_qk) - first_column_) * kValueBytes;
  }
  ATTN_DEVICE int column_at(int panel) const {
    return first_column_ + panel * kPanelRow / kValueBytes;
  }

  // The panels from first_rope_panel() on may come from a second part of K.
  ATTN_DEVICE bool has_rope() const { return !kIsV && p_.kv.k_rope; }
  ATTN_DEVICE int first_rope_panel() const {
    return (p_.kv.k_dim - first_column_) * kValueBytes / kPanelRow;
  }

  ATTN_DEVICE int boxes() const { return maps_.tile_boxes; }

  // The boxes of the prepared tile that go row by row.
  ATTN_DEVICE unsigned row_boxes() const { return row_boxes_ >> lane_ & ~(~0U << boxes()); }

  // The lanes take the boxes of this loader's tiles from `first_key` on.
  ATTN_DEVICE Range box_keys(int first_key) const {
    const int row = lane_id() * maps_.box.value;
    const int begin = first_key + row + row / TileType::kRows * (step_ - TileType::kRows);
    return {begin, begin + maps_.box.value};
  }

  ATTN_DEVICE PageEntry look_up(int first_key) const {
    const Range keys = box_keys(first_key);
    const int last = lesser(keys.end, item_.stored.end) - 1;
    return {p_, run_.table, last, keys.begin < item_.keys.end && last >= 0};
  }

  ATTN_DEVICE Slot box_slot(int b) const {
    return {from_lane(box_.page, lane_ + b), from_lane(box_.token, lane_ + b)};
  }

  ATTN_DEVICE int head_in(const Pages& pages) const {
    return pages.head_stride == 0 ? 0 : run_.head;
  }

  // If the tile has only whole boxes, `copy` takes those of `own_panels`.
  template <class Copy>
  ATTN_DEVICE void fill(uint32_t target, Barrier& full, Range own_panels, bool read_once,
                        Copy copy) {
    const int box = maps_.box.value;
    if (box > 1 && row_boxes() == 0) {
      for_each_box(
          own_panels, [&] { full.arrive_expecting(TileType::kRows * panels_.size() * kPanelRow); },
          copy);
    } else {
      if (box > 1) {
        const int rows = TileType::kRows - __popc(row_boxes()) * box;
        if (elect_one()) full.expect_bytes(rows * panels_.size() * kPanelRow);
        for_any_boxes(panels_, [&](int offset, const CUtensorMap& map, const int (&at)[4]) {
          copy_box(target + offset, map, full, at, read_once);
        });
      }
      const int height = box > 1 ? box : TileType::kRows;
      for (unsigned rest = box > 1 ? row_boxes() : 1; rest != 0; rest &= rest - 1) {
        const int first = (__ffs(static_cast<int>(rest)) - 1) * height;
        copy_rows(target, {first, first + height});
      }
      full.arrive_as_warp();
    }
    key_ += step_;
    lane_ += boxes();
  }

  // One lane calls `first`, and then `use` with each TMA box's place in the tile, its map and its
  // coordinates.
  template <class First, class Use>
  ATTN_DEVICE void for_each_box(Range panels, First first, Use use) const {
    if (maps_.box.value == kUsualPage && !has_rope()) {
      if (p_.kv.page_tokens == kUsualPage && p_.problem.paged) {
        for_boxes_of<kUsualPage, /*kWholePages=*/true>(panels, first, use);
      } else {
        for_boxes_of<kUsualPage, false>(panels, first, use);
      }
    } else if (maps_.box.value == TileType::kRows && !has_rope()) {
      for_boxes_of<TileType::kRows, false>(panels, first, use);
    } else {
      if (elect_one()) first();
      for_any_boxes(panels, use);
    }
  }

  template <int kBox, bool kWholePages, class First, class Use>
  ATTN_DEVICE void for_boxes_of(Range panels, First first, Use use) const {
    const int head = uniform(head_in(source()));
    Slot slots[TileType::kRows / kBox];
#pragma unroll
    for (int b = 0; b < TileType::kRows / kBox; ++b)
      slots[b] = kWholePages ? Slot{from_lane(box_.page, lane_ + b), 0} : box_slot(b);
    if (!elect_one()) return;
    first();
#pragma unroll 1
    for (int panel = panels.begin; panel < panels.end; ++panel) {
#pragma unroll
      for (int b = 0; b < TileType::kRows / kBox; ++b) {
        use(panel * TileType::kPanelBytes + b * kBox * kPanelRow, kIsV ? maps_.v : maps_.k,
            {column_at(panel), slots[b].token, head, slots[b].page});
      }
    }
  }

  // It leaves out those that go row by row.
  template <class Use>
  ATTN_DEVICE void for_any_boxes(Range panels, Use use) const {
    const int split =
        has_rope() ? clamped(first_rope_panel(), panels.begin, panels.end) : panels.end;
    const int head = uniform(head_in(source()));
    const int rope_head = uniform(head_in(p_.kv.k_rope));
#pragma unroll 1
    for (int b = 0, row = 0; row < TileType::kRows; ++b, row += maps_.box.value) {
      const Slot slot = box_slot(b);
      if (!elect_one() || (row_boxes() >> b & 1) != 0) continue;
      const auto offset = [row](int panel) {
        return panel * TileType::kPanelBytes + row * kPanelRow;
      };
#pragma unroll 1
      for (int panel = panels.begin; panel < split; ++panel) {
        use(offset(panel), kIsV ? maps_.v : maps_.k,
            {column_at(panel), slot.token, head, slot.page});
      }
#pragma unroll 1
      for (int panel = split; panel < panels.end; ++panel) {
        use(offset(panel), maps_.k_rope,
            {column_at(panel) - p_.kv.k_dim, slot.token, rope_head, slot.page});
      }
    }
  }

  // Each lane finds one of 32 keys, and then eight lanes copy each panel of a row.
  ATTN_DEVICE void copy_rows(uint32_t target, Range rows) const {
    const auto slot_of = [&](int row) {
      const bool needed = row < rows.end && item_.keys.contains(key_ + row);
      return needed ? find_slot(p_, item_.request, run_.table, key_ + row) : Slot{};
    };
    for (int first = rows.begin; first < rows.end; first += kLanes) {
      const Slot found = slot_of(first + lane_id());
#pragma unroll 2
      for (int pass = 0; pass < lesser(rows.end - first, kLanes); pass += 4) {
        const int i = pass + lane_id() / 8;
        const Slot slot{from_lane(found.page, i), from_lane(found.token, i)};
        const char* row = source().at(slot, run_.head);
#pragma unroll
        for (int panel = 0; panel < TileType::kPanels; ++panel) {
          if (!panels_.contains(panel)) continue;
          const int chunk = panel * 8 + lane_id() % 8;
          const bool in_rope = has_rope() && panel >= first_rope_panel();
          const char* from =
              in_rope ? p_.kv.k_rope.at(slot, run_.head) - p_.kv.k_dim * kValueBytes : row;
          copy_chunk(target + TileType::offset(first + i, chunk),
                     from + first_column_ * kValueBytes + chunk * kChunk,
                     slot.valid() && chunk * kChunk < row_bytes());
        }
      }
    }
    wait_for_copies();
    fence_async_proxy();  // Before wgmma reads these rows.
  }

  const RunParams& p_;
  const TensorMaps& maps_;
  const Item& item_;
  const KeyRun& run_;
  int step_;
  int first_column_;
  Range panels_;
  int key_;
  PageEntry page_;          // Of this lane's next box, fetched ahead.
  Slot box_;                // Where this lane's box starts.
  unsigned row_boxes_ = 0;  // The lanes whose boxes go row by row, which also reports bad pages.
  int lane_ = kLanes;       // That has the first box of the prepared tile.
};

}  // namespace attn::sm90
