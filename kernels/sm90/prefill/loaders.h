// The warps that find the prefill kernel's work, and load its K and V.
#pragma once

#include "kernels/sm90/prefill/config.h"

namespace attn::sm90::prefill {

// A block asks for its next work when this many tiles of K are left to load.
constexpr int kLookahead = 2;

// Work is taken by ticket, late enough that a block with long work leaves the rest to others.
// Blocks that start together skip the first ticket. Beside a decode kernel they do not start
// together.
template <class C, bool kPaired>
ATTN_DEVICE void find_work(const RunParams& p, const TensorMaps& maps, const Header& header,
                           Shared<C>& shared) {
  using Crew = Worker<C::kTwins || kPaired>;
  const bool beside_decode = header.decode_teams > 0;
  int32_t* ticket = &p.workspace.header->prefill_ticket;
  const int32_t works = header.prefill_items * p.problem.kv_heads;
  const int32_t blocks = Crew::count();
  const int32_t skipped = beside_decode ? 0 : blocks;
  const auto draw_alone = [&] {
    const int32_t drawn = atomicAdd(ticket, 1);
    // Each block's last draw finds no work.
    if (skipped + drawn == works + blocks - 1) *ticket = 0;
    return skipped + drawn;
  };
  const auto draw = [&] {
    if constexpr (Crew::kBlocks > 1) {
      return shared.tickets.agree_on(draw_alone);
    } else {
      return draw_alone();
    }
  };
  int32_t index = beside_decode ? draw() : Crew::index();
  for (Place<kWorkStages> at;; at.advance()) {
    shared.work_ring.wait_empty(at);
    Work& work = shared.works[at.stage];
    work.run.tiles = 0;
    if (index < works) {
      const PrefillWork next = prefill_work(header.prefill_items, header.section_heads, index);
      const Item& item = p.workspace.prefill_items[next.item];
      work.item = kPaired ? half_of(item, rank_in_pair(), C::kGroups * kGroupRows) : item;
      work.run = KeyRun(p, maps, work.item, next.head, C::kKeys);
    }
    shared.work_ring.full[at.stage].arrive();
    if (index >= works) return;
    // Short works take less time than finding them does, so while there are plenty, it runs ahead.
    const bool runs_ahead = work.run.tiles <= kLookahead && index < works - kWorkStages * blocks;
    if (!runs_ahead) shared.nearly_loaded[at.stage].wait(at.lap);
    index = works <= skipped ? works : draw();
  }
}

// kWarps warps take the tiles in turn. All arrive for each, so that none can fall behind the rings.
template <class C, bool kIsV, int kWarps = 1, class TileType, int kStages>
ATTN_DEVICE void load_keys(const RunParams& p, const TensorMaps& maps, Shared<C>& shared,
                           TileType* tiles, Ring<kStages>& ring, int warp = 0) {
  Place<kStages> at;
  for_each_work(shared, [&](const Work& work, int stage) {
    const int count = uniform(work.run.tiles);
    with_loader<TileType, C::kStoredBytes, kIsV, C::kAnyPages, TileType::kPanels,
                /*kAwaitsCopies=*/C::kHasCopiers>(
        p, maps, work.item, work.run, {warp, kWarps, C::Worker::first_column()}, [&](auto loader) {
          for (int tile = 0; tile < count; ++tile, at.advance()) {
            if (!kIsV && warp == 0 && tile == greater(count - kLookahead, 0))
              shared.nearly_loaded[stage].arrive_as_warp();
            if (tile % kWarps == warp) loader.prepare();
            ring.wait_empty(at);
            if (tile % kWarps == warp) {
              loader.load(tiles[at.stage], ring.full[at.stage], /*read_once=*/C::kDrafts);
            } else {
              ring.full[at.stage].arrive_as_warp();
            }
          }
        });
  });
}

template <class C, bool kIsV, class TileType>
ATTN_DEVICE void load_keys_as_pair(const RunParams& p, const TensorMaps& maps, Shared<C>& shared,
                                   TileType* tiles, Ring<C::kStages>& ring) {
  Place<C::kStages> at;
  for_each_work(shared, [&](const Work& work, int stage) {
    const int count = uniform(work.run.tiles);
    TileLoader<TileType, C::kStoredBytes, kIsV> loader(p, maps, work.item, work.run, {});
    for (int tile = 0; tile < count; ++tile, at.advance()) {
      if (!kIsV && tile == greater(count - kLookahead, 0))
        shared.nearly_loaded[stage].arrive_as_warp();
      loader.prepare();
      ring.wait_empty(at);
      shared.handshakes[kIsV ? 1 : 0].meet(at);
      loader.load_half(tiles[at.stage], ring.full[at.stage], rank_in_pair());
    }
  });
}

}  // namespace attn::sm90::prefill
