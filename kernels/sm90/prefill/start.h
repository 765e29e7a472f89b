// What the prefill and drafts kernels do alike at their start.
#pragma once

#include "kernels/sm90/prefill/loaders.h"
#include "kernels/sm90/prefill/query_loader.h"
#include "kernels/sm90/prefill/widen.h"

namespace attn::sm90::prefill {

// Each barrier takes a while, so the warps share them out.
template <class C>
ATTN_DEVICE void init_barriers(const TensorMaps& maps, Shared<C>& shared, int warp) {
  constexpr int kComputeWarps = 4 * C::kGroups;
  constexpr int kLoadingWarps = C::kHasCopiers ? 2 : 1;
  if (!elect_one()) return;
  if (warp == 1) shared.work_ring.init(1, kComputeWarps);
  if (warp == 2) shared.k_ring.init(C::kWidensK ? kWideningWarps<C> : kLoadingWarps, kComputeWarps);
  if (warp == 3) shared.v_ring.init(C::kWidensV ? kWideningWarps<C> : kLoadingWarps, kComputeWarps);
  if (warp == 4) {
    for (Barrier& barrier : shared.nearly_loaded) barrier.init(1);
  }
  if (C::kWidensV && warp / 2 == 3) shared.stored_rings[warp % 2].init(1, kWideningWarps<C>);
  if (const int group = C::kThreads / kLanes - 1 - warp; group < C::kGroups)
    shared.q_ring[group].init(maps.query_box > 0 ? 1 : kLanes, 4);
  if constexpr (C::kTwins) {
    if (warp == 0) shared.tickets.open();
    if (warp < kComputeWarps) shared.mailboxes[warp].open();
  }
  fence_async_proxy();  // Before TMA counts bytes on them.
}

// All threads call it first. It touches nothing that an earlier kernel writes.
template <class C>
ATTN_DEVICE void set_up(const RunParams& p, const TensorMaps& maps, Shared<C>& shared, int warp) {
  init_barriers(maps, shared, warp);
  if (warp == 0 && maps.query_box > 0) prefetch_map(maps.q);
  if (warp == 0 && maps.box.value > 1) {
    prefetch_map(maps.k);
    prefetch_map(maps.v);
  }
  shared.warmer.warm(p);
}

// All threads of both blocks call it.
template <class C>
ATTN_DEVICE void pair_up(Shared<C>& shared, int warp) {
  if (warp < 2 && elect_one()) shared.handshakes[warp].open();
  if (warp == 2 && elect_one()) shared.tickets.open();
  publish_barriers_to_cluster();
}

// Warps 1, 2 and 3 load Q, K and V.
template <class C>
ATTN_DEVICE void load(const RunParams& p, const TensorMaps& maps, Shared<C>& shared, int warp,
                      bool is_paired = false) {
  if (warp == 1) {
    if (!C::kWidensK && maps.query_box > 0) {
      load_query_boxes(p, maps, shared);
    } else {
      load_query_rows(p, shared);
    }
  } else if (C::kHasCopiers) {
    return;
  } else if (is_paired && warp == 2) {
    load_keys_as_pair<C, false>(p, maps, shared, shared.k, shared.k_ring);
  } else if (is_paired) {
    load_keys_as_pair<C, true>(p, maps, shared, shared.v, shared.v_ring);
  } else if (warp == 2) {
    if constexpr (C::kWidensK) {
      load_keys<C, false>(p, maps, shared, shared.stored_tiles(false), shared.stored_rings[1]);
    } else {
      load_keys<C, false>(p, maps, shared, shared.k, shared.k_ring);
    }
  } else if constexpr (C::kWidensV) {
    load_keys<C, true>(p, maps, shared, shared.stored_tiles(true), shared.stored_rings[0]);
  } else {
    load_keys<C, true>(p, maps, shared, shared.v, shared.v_ring);
  }
}

}  // namespace attn::sm90::prefill
