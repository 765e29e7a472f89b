// Prefill on Hopper: 128 or 192 packed query rows against a run of keys.
//
// It is bound by the tensor cores, and at small head sizes by the exponentials. One block stays on
// each SM. Its first warpgroup finds work and loads tiles by TMA, and its last two or three compute
// with wgmma. One more between them may widen FP8 tiles, or copy small pages.
#pragma once

#include "kernels/common/code_prefetch.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/common/prefill_prefetch.h"
#include "kernels/sm90/instance.h"
#include "kernels/sm90/prefill/compute.h"
#include "kernels/sm90/prefill/start.h"
#include "src/base/cuda/runtime.h"

namespace attn::sm90::prefill {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    kernel(const __grid_constant__ RunParams p, const __grid_constant__ TensorMaps maps,
           const bool knows_code) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const Header header = *p.workspace.header;
  const int warp = warp_id();
  set_up(p, maps, shared, warp);
  const Workspace& ws = p.workspace;
  const bool has_work = p.can_follow(header) && header.prefill_items > 0;
  if (p.prefill_leads && has_work) {
    prefetch_for_prefill(ws, header, knows_code ? own_code(&p) : nullptr);
    wait_for_prior_kernel();
  }
  // Behind a busy decode kernel, it is faster to allow it when the work runs out.
  if (header.decode_teams == 0 || !has_work) allow_next_kernel();
  if (!has_work) {
    if (blockIdx.x == 0 && threadIdx.x == 0) wait_for_prior_kernel();
    return;
  }
  if (threadIdx.x == 0) shared.masks = header.masks;
  if (knows_code && header.prefill_code == nullptr) {
    prefetch_code(own_code(&p), kPrefillCodeBytes);
    if (blockIdx.x + threadIdx.x == 0) ws.header->prefill_code = own_code(&p);
  }
  const bool is_paired = C::kCanPair && header.prefill_pairs != 0;
  if (is_paired) pair_up(shared, warp);
  __syncthreads();  // Publishes the barriers and the masks.
  if constexpr (C::kTwins) publish_barriers_to_cluster();

  if (warp < 4) {
    shrink_registers<C::kLoaderRegisters>();
    if (warp > 0) {
      load(p, maps, shared, warp, is_paired);
    } else if (lane_id() == 0) {
      if (is_paired) {
        find_work<C, true>(p, maps, header, shared);
      } else {
        find_work<C, false>(p, maps, header, shared);
      }
      allow_next_kernel();
      if (blockIdx.x == 0) wait_for_prior_kernel();
    }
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
  return {[] { cuda::load(kernel<C>, sizeof(Shared<C>)); },
          [](const RunParams& p, void* stream) {
            const auto launch = C::kTwins || p.workspace.prefill.pair_percent > 0
                                    ? cuda::launch_in_pairs<RunParams, TensorMaps, bool>
                                    : cuda::launch_dependent<RunParams, TensorMaps, bool>;
            launch(kernel<C>, p.workspace.prefill.workers * C::Worker::kBlocks, C::kThreads,
                   sizeof(Shared<C>), stream, p,
                   make_tensor_maps(p, C::kKeys, /*with_queries=*/!C::kWidensK),
                   knows_code_address());
          }};
}

}  // namespace attn::sm90::prefill
