// Loads runs of K or V into wgmma tiles, one warp for each tile.
//
// A tile is cut into boxes that never cross a page, and TMA copies each. A box that holds no needed
// key is aimed outside the tensor, which gives zeros. One that might hold unused memory, and so
// NaN, goes row by row through cp.async, as does everything when pages are too small or odd for
// TMA.
#pragma once

#include "kernels/common/paging.h"
#include "kernels/sm90/ptx/copy.h"
#include "kernels/sm90/ptx/wgmma.h"

namespace attn::sm90 {

// The coordinates of a map are (value, token, head, page).
struct KvMaps {
  CUtensorMap k;
  CUtensorMap k_rope;
  CUtensorMap v;
  Divisor box;  // Keys in a box: a power of two from 8, or 1 where TMA cannot be used.
};

KvMaps make_kv_maps(const RunParams& p, int tile_keys);

// The keys of one item and KV head, as a run of tiles. Even an item with no keys has one.
struct KeyRun {
  TableRow table;
  int32_t head;
  int32_t origin;  // The first key of the first tile.
  int32_t tiles;

  KeyRun() = default;
  ATTN_DEVICE KeyRun(const RunParams& p, const KvMaps& maps, const Item& item, int kv_head,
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
  unsigned panels = ~0U;
};

template <class TileType, int kValueBytes, bool kIsV>
class TileLoader {
 public:
  ATTN_DEVICE TileLoader(const RunParams& p, const KvMaps& maps, const Item& item,
                         const KeyRun& run, Share share = {})
      : p_(p),
        maps_(maps),
        item_(item),
        run_(run),
        step_(share.step * TileType::kRows),
        panels_(share.panels & ((1U << TileType::kPanels) - 1)),
        key_(run.origin + share.first_tile * TileType::kRows),
        page_(look_up(key_)) {}

  // Starts the next tile on its way to L2.
  ATTN_DEVICE void prefetch_next() const {
    if (maps_.box.value == 1 || page_ < 0 || page_ >= p_.kv.num_pages) return;
    const Slot slot = slot_in(p_, item_.request, run_.table, box_keys(key_).begin, page_);
    for_each_panel(slot, [](int /*panel*/, const CUtensorMap& map, int x, int y, int z, int w) {
      prefetch_box(map, x, y, z, w);
    });
  }

  // Fills `tile` with the next keys, and arrives once on `full`.
  ATTN_DEVICE void load_next(TileType& tile, Barrier& full) {
    const int box = maps_.box.value;
    const uint32_t target = shared_address(&tile);
    const int64_t page = page_;
    page_ = look_up(key_ + step_);
    if (box == 1) {
      copy_rows(target, {0, TileType::kRows});
    } else {
      const Range keys = box_keys(key_);
      const bool mine = lane_id() * box < TileType::kRows;
      const bool needed = mine && !intersection(keys, item_.keys).empty();
      const bool by_rows = needed && intersection(keys, item_.stored).size() < box;
      const int boxes = __popc(__ballot_sync(kAllLanes, mine && !by_rows));
      if (lane_id() == 0) full.expect_bytes(boxes * box * __popc(panels_) * kPanelRow);
      if (mine && !by_rows) {
        const Slot last =
            needed ? slot_in(p_, item_.request, run_.table, keys.end - 1, page) : Slot{};
        const Slot slot =
            last.valid() ? Slot{last.page, last.token + 1 - box} : Slot{0, p_.kv.page_tokens};
        for_each_panel(slot, [&](int panel, const CUtensorMap& map, int x, int y, int z, int w) {
          copy_box(target + panel * TileType::kPanelBytes + lane_id() * box * kPanelRow, map, full,
                   x, y, z, w);
        });
      }
      for (unsigned rest = __ballot_sync(kAllLanes, by_rows); rest != 0; rest &= rest - 1) {
        const int first = (__ffs(static_cast<int>(rest)) - 1) * box;
        copy_rows(target, {first, first + box});
      }
    }
    full.arrive_as_warp();
    key_ += step_;
  }

 private:
  ATTN_DEVICE const Pages& source() const { return kIsV ? p_.kv.v : p_.kv.k; }
  ATTN_DEVICE int row_bytes() const {
    return (kIsV ? p_.problem.dim_v : p_.problem.dim_qk) * kValueBytes;
  }

  // Whether a panel comes from the second part of K.
  ATTN_DEVICE bool in_rope(int panel) const {
    return !kIsV && p_.kv.k_rope && panel * kPanelRow >= p_.kv.k_dim * kValueBytes;
  }

  // Lane b takes box b.
  ATTN_DEVICE Range box_keys(int first_key) const {
    const int begin = first_key + lane_id() * maps_.box.value;
    return {begin, begin + maps_.box.value};
  }

  ATTN_DEVICE int64_t look_up(int first_key) const {
    const Range keys = box_keys(first_key);
    const bool needed = keys.begin < lesser(first_key + TileType::kRows, item_.keys.end);
    return needed ? page_entry(p_, run_.table, keys.end - 1) : -1;
  }

  // A dimension with a stride of 0 has length 1 in the map.
  template <class Use>
  ATTN_DEVICE void for_each_panel(Slot slot, Use use) const {
#pragma unroll
    for (int panel = 0; panel < TileType::kPanels; ++panel) {
      if ((panels_ >> panel & 1) == 0) continue;
      const bool rope = in_rope(panel);
      const Pages& from = rope ? p_.kv.k_rope : source();
      use(panel,
          rope   ? maps_.k_rope
          : kIsV ? maps_.v
                 : maps_.k,
          panel * kPanelRow / kValueBytes - (rope ? p_.kv.k_dim : 0), slot.token,
          from.head_stride == 0 ? 0 : run_.head, from.page_stride == 0 ? 0 : slot.page);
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
          if ((panels_ >> panel & 1) == 0) continue;
          const int chunk = panel * 8 + lane_id() % 8;
          const char* from =
              in_rope(panel) ? p_.kv.k_rope.at(slot, run_.head) - p_.kv.k_dim * kValueBytes : row;
          copy_chunk(target + TileType::offset(first + i, chunk), from + chunk * kChunk,
                     slot.valid() && chunk * kChunk < row_bytes());
        }
      }
    }
    wait_for_copies();
    fence_async_proxy();  // Before wgmma reads these rows.
  }

  const RunParams& p_;
  const KvMaps& maps_;
  const Item& item_;
  const KeyRun& run_;
  int step_;
  unsigned panels_;
  int key_;
  int64_t page_;  // Of this lane's box in the next tile, fetched a tile ahead.
};

}  // namespace attn::sm90
