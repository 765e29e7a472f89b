// The warps that widen FP8 tiles to fp16, which is exact.
#pragma once

#include "kernels/common/convert.h"
#include "kernels/sm90/prefill/config.h"
#include "kernels/sm90/ptx/mma.h"

namespace attn::sm90::prefill {

// The widening warpgroup serves V alone, or K and V with two warps each.
template <class C>
constexpr int kWideningWarps = C::kWidensK ? 2 : 4;

// `warp` counts among those that serve these tiles. Neighbouring lanes take neighbouring rows,
// whose chunks the swizzle puts in different banks on both sides.
template <class C>
ATTN_DEVICE void widen_tiles(Shared<C>& shared, bool is_v, int warp) {
  using Stored = typename C::StoredTile;
  using Wide = typename C::VTile;
  constexpr int kThreads = kWideningWarps<C> * kLanes;
  Ring<C::kStoredStages>& stored_ring = shared.stored_rings[is_v ? 0 : 1];
  Ring<C::kStages>& wide_ring = is_v ? shared.v_ring : shared.k_ring;
  Wide* wide_tiles = is_v ? shared.v : reinterpret_cast<Wide*>(shared.k);
  Place<C::kStoredStages> from;
  Place<C::kStages> to;
  for_each_work(shared, [&](const Work& work) {
    for (int left = work.run.tiles; left > 0; --left) {
      stored_ring.wait_full(from);
      wide_ring.wait_empty(to);
      const char* stored = shared.stored_tiles(is_v)[from.stage].bytes;
      char* wide = wide_tiles[to.stage].bytes;
#pragma unroll 1
      for (int row = warp * kLanes + lane_id(); row < C::kKeys; row += kThreads) {
#pragma unroll
        for (int first = 0; first < C::kDimV / kChunk; first += 4) {
          uint4 codes[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            codes[i] = load_as<uint4>(stored + Stored::offset(row, first + i));
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const uint2 low = widen(i % 2 == 0 ? codes[i / 2].x : codes[i / 2].z);
            const uint2 high = widen(i % 2 == 0 ? codes[i / 2].y : codes[i / 2].w);
            store_as(wide + Wide::offset(row, 2 * first + i), uint4{low.x, low.y, high.x, high.y});
          }
        }
      }
      fence_async_proxy();  // Before wgmma reads the wide tile.
      wide_ring.publish(to);
      stored_ring.release(from);
    }
  });
}

}  // namespace attn::sm90::prefill
