// A block takes its items in rounds, as many at a time as shared memory holds.
#pragma once

#include "kernels/sm90/decode/config.h"

namespace attn::sm90::decode {

// The fastest number of gangs for the items that the lanes hold. It changes the order of the sums,
// so batch invariance fixes it.
template <class C>
ATTN_DEVICE int gangs_for(const RunParams& p, const Item& item, int count) {
  if (count == 1 || C::kStreams < 8 || p.problem.batch_invariant) return 1;
  const int rows = __reduce_max_sync(kAllLanes, lane_id() < count ? item.row_count : 0);
  const int keys = __reduce_max_sync(kAllLanes, lane_id() < count ? item.keys.size() : 0);
  const int tiles = ceil_div(keys, C::kTileKeys);
  if (count > 2 && tiles <= 12 && rows <= kTileRows / 2) return kMaxGangs;
  const bool even = count >= 4 || (count == 2 && from_lane(item.keys.size(), 0) ==
                                                     from_lane(item.keys.size(), 1));
  return even && tiles <= 64 && rows <= kTileRows ? 2 : 1;
}

// mbarrier.init takes one lane at a time, so each warp prepares the barriers of one ring.
template <class C, class Prepare>
ATTN_DEVICE void for_own_ring(Shared<C>& shared, int warp, Prepare prepare) {
  if (!elect_one()) return;
  const int index = warp - C::kStreams - 1;
  if (warp < C::kStreams) {
    prepare(shared.streams[warp].ring, kLanes + 1, kStageReaders);
  } else if (index >= 0) {
    const int streams = C::kStreams / (index == 0 ? 1 : index < 3 ? 2 : kMaxGangs);
    prepare(shared.query_rings[index], streams * kLanes, streams);
  }
}

template <class C>
ATTN_DEVICE void init_barriers(Shared<C>& shared, int warp) {
  for_own_ring(shared, warp,
               [](auto& ring, int producers, int consumers) { ring.init(producers, consumers); });
}

// Sets up a round with the first of `items`. Warp kStreams calls it, with one in each lane.
template <class C>
ATTN_DEVICE void list_items(const RunParams& p, Shared<C>& shared, Range items, const Item& item) {
  const int count = lesser(items.size(), C::kRoundItems);
  const int gangs = gangs_for<C>(p, item, count);
  const bool few_rows = item.row_count * gangs * kQueryStages <= C::kQueryRows;
  const int query_depth = __all_sync(kAllLanes, few_rows) ? kQueryStages : 2;
  if (lane_id() == 0) {
    shared.items_left = items;
    shared.gangs = gangs;
    shared.query_depth = query_depth;
  }
  if (lane_id() >= count) return;
  shared.items[lane_id()] = item;
  shared.table_rows[lane_id()] = table_row(p, item);
}

// Calls `serve` with the number of items in each round. The first is already set up.
template <class C, bool kLists, class Serve>
ATTN_DEVICE void for_each_round(const RunParams& p, Shared<C>& shared, Serve serve) {
  for (;;) {
    sync_named(0, C::kThreads);  // Publishes the round's items and barriers.
    serve(lesser(shared.items_left.size(), C::kRoundItems));
    const Range items{shared.items_left.begin + C::kRoundItems, shared.items_left.end};
    if (items.empty()) return;
    sync_named(0, C::kThreads);  // Everyone is done with them.
    const int warp = warp_id();
    for_own_ring(shared, warp, [](auto& ring, int, int) { ring.invalidate(); });
    init_barriers(shared, warp);
    if (!kLists || warp != C::kStreams) continue;
    list_items(p, shared, items,
               p.workspace.decode_items[lesser(items.begin + lane_id(), items.end - 1)]);
  }
}

}  // namespace attn::sm90::decode
