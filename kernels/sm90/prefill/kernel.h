// Prefill on Hopper: 128 or 192 packed query rows against a run of keys.
//
// It is bound by the tensor cores, and at small head sizes by the exponentials. One block stays on
// each SM. Its first warpgroup finds work and loads tiles by TMA, and its last two or three compute
// with wgmma. One more between them may widen FP8 tiles, or copy small pages.
#pragma once

#include "kernels/common/code_prefetch.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/instance.h"
#include "kernels/sm90/prefill/compute.h"
#include "kernels/sm90/prefill/loaders.h"
#include "kernels/sm90/prefill/query_loader.h"
#include "kernels/sm90/prefill/widen.h"
#include "src/base/cuda/runtime.h"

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
  if (warp >= 8 && warp < 8 + C::kGroups)
    shared.q_ring[warp - 8].init(maps.query_box > 0 ? 1 : kLanes, 4);
  if constexpr (C::kTwins) {
    if (warp == 0) shared.tickets.open();
    if (warp < kComputeWarps) shared.mailboxes[warp].open();
  }
  fence_async_proxy();  // Before TMA counts bytes on them.
}

template <class C>
ATTN_DEVICE void feed(const RunParams& p, const TensorMaps& maps, const Header& header,
                      Shared<C>& shared, int warp) {
  if (warp == 0) {
    if (lane_id() > 0) return;
    find_work(p, maps, header, shared);
    allow_next_kernel();
    if (blockIdx.x == 0) wait_for_prior_kernel();
  } else if (warp == 1) {
    if (!C::kWidensK && maps.query_box > 0) {
      load_query_boxes(p, maps, shared);
    } else {
      load_query_rows(p, shared);
    }
  } else if (C::kHasCopiers) {
    return;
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

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    kernel(const __grid_constant__ RunParams p, const __grid_constant__ TensorMaps maps,
           const bool knows_code) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const Header header = *p.workspace.header;
  const int warp = warp_id();
  init_barriers(maps, shared, warp);
  if (warp == 0 && maps.query_box > 0) prefetch_map(maps.q);
  if (warp == 0 && maps.box.value > 1) {
    prefetch_map(maps.k);
    prefetch_map(maps.v);
  }
  shared.warmer.warm(p);
  // Beside a decode kernel, it is faster to allow it when the work runs out.
  if (header.decode_teams == 0 || header.prefill_items == 0) allow_next_kernel();
  if (!p.can_follow(header) || header.prefill_items == 0) {
    if (blockIdx.x == 0 && threadIdx.x == 0) wait_for_prior_kernel();
    return;
  }
  if (threadIdx.x == 0) shared.masks = header.masks;
  if (knows_code && header.prefill_code == nullptr) {
    prefetch_code(own_code(&p));
    if (blockIdx.x + threadIdx.x == 0) p.workspace.header->prefill_code = own_code(&p);
  }
  __syncthreads();  // Publishes the barriers and the masks.
  if constexpr (C::kTwins) publish_barriers_to_cluster();

  if (warp < 4) {
    shrink_registers<C::kLoaderRegisters>();
    feed(p, maps, header, shared, warp);
  } else if (warp < 4 * C::kLoaderGroups) {
    if constexpr (C::kLoaderGroups > 1) shrink_registers<C::kSecondRegisters>();
    if constexpr (C::kWidensV) {
      const bool is_v = warp - 4 < kWideningWarps<C>;
      if (is_v || C::kWidensK) widen_tiles(shared, is_v, warp % kWideningWarps<C>);
    } else if constexpr (C::kHasCopiers) {
      if (warp < 6) {
        load_keys<C, false, 2>(p, maps, shared, shared.k, shared.k_ring, warp % 2);
      } else {
        load_keys<C, true, 2>(p, maps, shared, shared.v, shared.v_ring, warp % 2);
      }
    }
  } else {
    grow_registers<C::kComputeRegisters>();
    Computer<C>(p, shared, warp_id() - 4 * C::kLoaderGroups).run();
  }
}

template <attn_dtype kQkType, attn_dtype kKvType, int kDim, Variant kVariant>
Instance instance() {
  using C = Config<kQkType, kKvType, kDim, kVariant>;
  static_assert(sizeof(Shared<C>) <= 227 * 1024);
  return {
      [] { cuda::load(kernel<C>, sizeof(Shared<C>)); },
      [](const RunParams& p, void* stream) {
        constexpr auto kLaunch = C::kTwins ? cuda::launch_in_pairs<RunParams, TensorMaps, bool>
                                           : cuda::launch_dependent<RunParams, TensorMaps, bool>;
        kLaunch(kernel<C>, p.workspace.prefill.workers * C::Worker::kBlocks, C::kThreads,
                sizeof(Shared<C>), stream, p,
                make_tensor_maps(p, C::kKeys, /*with_queries=*/!C::kWidensK), knows_code_address());
      }};
}

}  // namespace attn::sm90::prefill
