// A block takes its items in rounds, as many at a time as shared memory holds.
#pragma once

#include "kernels/sm90/decode/config.h"

namespace attn::sm90::decode {

// Whether two gangs would be faster for the items that the lanes hold. That changes the order of
// the sums, so batch invariance forbids it.
template <class C>
ATTN_DEVICE bool suits_two_gangs(const RunParams& p, const Item& item, int count) {
  constexpr int kShortKeys = 8 * C::kStreams * C::kTileKeys;
  const bool mine = lane_id() < count;
  const bool fits = !mine || (item.row_count <= kTileRows && item.keys.size() <= kShortKeys);
  return C::kRows > kTileRows && !p.problem.batch_invariant && __all_sync(kAllLanes, fits) &&
         (count >= 4 ||
          (count == 2 && from_lane(item.keys.size(), 0) == from_lane(item.keys.size(), 1)));
}

// One warp calls it with an item in each of its first `count` lanes, while the barriers are idle.
template <class C>
ATTN_DEVICE void set_up_round(const RunParams& p, Shared<C>& shared, const Item& item, int count) {
  const int lane = lane_id();
  const Gang<C> gang(suits_two_gangs<C>(p, item, count) ? 2 : 1, 0);
  if (lane < C::kStreams) shared.streams[lane].ring.init(kLanes + 1, kStageReaders);
  if (lane < gang.count) shared.query_rings[lane].init(gang.size * kLanes, gang.size);
  shared.gangs = gang.count;
  if (lane >= count) return;
  shared.items[lane] = item;
  shared.table_rows[lane] = table_row(p, item);
}

// Calls `serve` with the number of items in each round. The first is already set up.
template <class C, bool kSetsUp, class Serve>
ATTN_DEVICE void for_each_round(const RunParams& p, Shared<C>& shared, Range items, Serve serve) {
  for (;;) {
    sync_named(0, C::kThreads);  // Publishes the round.
    serve(lesser(items.size(), kRoundItems));
    items.begin += kRoundItems;
    if (items.empty()) return;
    sync_named(0, C::kThreads);  // Everyone is done with it.
    if (!kSetsUp || warp_id() != C::kStreams) continue;
    if (lane_id() < C::kStreams) shared.streams[lane_id()].ring.invalidate();
    if (lane_id() < shared.gangs) shared.query_rings[lane_id()].invalidate();
    __syncwarp();
    set_up_round(p, shared,
                 p.workspace.decode_items[lesser(items.begin + lane_id(), items.end - 1)],
                 lesser(items.size(), kRoundItems));
  }
}

}  // namespace attn::sm90::decode
