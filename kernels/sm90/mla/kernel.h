// Absorbed MLA decode on Hopper: 64 packed query rows against latent rows, which are K
// and, in their first 512 or 256 values, V.
//
// With 16 heads it is bound by memory, and with 128 by the tensor cores and L2. The output fills
// the registers of two warpgroups, which take half of its columns each. They score alternate tiles
// of 64 keys and pass the weights to each other, so one's softmax overlaps the other's products. Q
// and two tiles fill shared memory, so each half tile is reloaded, by a warp of its own, as soon as
// it is free.
//
// In a sparse plan the rows are one token's heads, and a tile is the next 64 keys of its list. So
// prefill is the same work as decode, for more tokens.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/common/code_prefetch.h"
#include "kernels/sm90/instance.h"
#include "kernels/sm90/mla/compute.h"
#include "kernels/sm90/mla/list_loader.h"
#include "kernels/sm90/mla/widen.h"
#include "src/base/cuda/runtime.h"

namespace attn::sm90::mla {

constexpr int kThreads = 3 * kWarpgroup;

template <class C>
ATTN_DEVICE void load_part(const RunParams& p, const TensorMaps& maps, Shared<C>& shared, int stage,
                           int part) {
  const int blocks = p.workspace.decode.rows / kBlockRows;
  const bool alone = blocks == 1;  // No other block reads these keys.
  uint32_t parity = 1;
  shared.mine.for_each(p, maps, [&](const Item& item, const KeyRun& run) {
    const int tiles = uniform(run.tiles);
    with_loader<typename C::LatentTile, 2, false, C::kAnyPages, C::kHalfPanels + C::kRopePanels>(
        p, maps, item, run, {stage, 2, 0, C::panels_of(stage, part)}, [&](auto loader) {
          int turn = shared.mine.first_row / kBlockRows;  // The blocks take turns to prefetch.
          for (int tile = stage; tile < tiles; tile += 2, parity ^= 1) {
            loader.prepare();
            // With many rows, the time until a free part is needed is too short for a trip to
            // memory. With few, prefetching only costs bandwidth.
            if (!alone && turn == 0 && tile > stage) loader.prefetch();
            turn = turn == 0 ? blocks - 1 : turn - 1;
            shared.empty[stage][part].wait(parity);
            loader.load(shared.stages[stage], shared.full[stage][part], alone);
          }
        });
  });
}

template <class Loader, class C>
ATTN_DEVICE void load_together(const RunParams& p, const TensorMaps& maps, Shared<C>& shared) {
  Loader loader(p, shared);
  shared.mine.for_each(p, maps,
                       [&](const Item& item, const KeyRun& run) { loader.load(item, run); });
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ RunParams p, const __grid_constant__ TensorMaps maps,
           const bool knows_code) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  if (knows_code) prefetch_code(own_code(&p));
  const Workspace& ws = p.workspace;
  const int team = static_cast<int>(blockIdx.z);
  const int warp = warp_id();
  const Header header = *ws.header;
  const Range items = ws.team_items[team];
  // Where each team has one item, it is this one. Reading it now brings it into L1.
  const int32_t word = reinterpret_cast<const int32_t*>(
      &ws.decode_items[2 * team + 1])[lane_id() % (sizeof(Item) / 4)];
  shared.warmer.warm(p);
  if (threadIdx.x == 0 && maps.box.value > 1) prefetch_map(maps.k);
  if (warp < 4 && lane_id() == 0) {
    shared.full[warp / 2][warp % 2].init(C::kWarpsLoadTogether ? 4 : 1);
    shared.empty[warp / 2][warp % 2].init(4);
    fence_async_proxy();  // Before TMA counts bytes on them.
  }
  wait_for_prior_kernel();
  if (!p.can_follow(header) || team >= header.decode_teams) return;
  if (threadIdx.x == kThreads - 1)
    shared.mine =
        Assignment{items, static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.x) * kBlockRows};
  if (warp == 0) shared.unread = word;
  __syncthreads();  // Publishes that and the barriers.

  if (warp < 4) {
    shrink_registers<C::kLoaderRegisters>();
    if constexpr (C::kWidens) {
      if (!C::kSparse && p.kv.k_rope) {
        load_together<WideningLoader<C, true>>(p, maps, shared);
      } else {
        load_together<WideningLoader<C, false>>(p, maps, shared);
      }
    } else if constexpr (C::kSparse) {
      load_together<ListLoader<C>>(p, maps, shared);
    } else {
      load_part<C>(p, maps, shared, warp / 2, warp % 2);
    }
    // Not sooner, or the finish kernel's blocks would crowd onto the first SMs that come free.
    allow_next_kernel();
  } else {
    grow_registers<C::kComputeRegisters>();
    // Sharing `warp` with the loaders would keep it out of the uniform registers.
    Computer<C>(p, maps, shared, warp_id() - 4).run();
  }
}

template <attn_dtype kKvType, int kDimQk, Variant kVariant>
Instance instance() {
  using C = Config<kKvType, kDimQk, kVariant>;
  static_assert(sizeof(Shared<C>) <= 227 * 1024);
  return {[] { cuda::load(kernel<C>, sizeof(Shared<C>)); },
          [](const RunParams& p, void* stream) {
            const Workspace& ws = p.workspace;
            cuda::launch_dependent(
                kernel<C>, dim3(ws.decode.rows / kBlockRows, ws.team_size, ws.teams), kThreads,
                sizeof(Shared<C>), stream, p,
                C::kWarpsLoadTogether ? TensorMaps{}
                                      : make_tensor_maps(p, kKeys, /*with_queries=*/false),
                knows_code_address());
          }};
}

}  // namespace attn::sm90::mla
