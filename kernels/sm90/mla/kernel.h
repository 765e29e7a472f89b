// Absorbed MLA on Hopper: 64 packed query rows against 16-bit latent rows, which are K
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

#include "kernels/common/code_prefetch.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/instance.h"
#include "kernels/sm90/mla/compute.h"
#include "kernels/sm90/mla/list_loader.h"
#include "src/base/cuda/runtime.h"

namespace attn::sm90::mla {

constexpr int kThreads = 3 * kWarpgroup;
constexpr int kHeadStartNanoseconds = 800;

template <class C>
ATTN_DEVICE void load_part(const RunParams& p, const TensorMaps& maps, Shared<C>& shared, int stage,
                           int part) {
  const int blocks = p.workspace.decode.rows / kBlockRows;
  uint32_t parity = 1;
  bool starts = true;
  shared.mine.for_each(p, [&](const Item& item, int head) {
    const KeyRun run(p, maps, item, head, kKeys);
    const int tiles = uniform(run.tiles);
    const bool alone = reads_alone(p, item);
    with_loader<typename C::LatentTile, 2, false, C::kAnyPages, C::kHalfPanels + C::kRopePanels>(
        p, maps, item, run, {stage, 2, 0, C::panels_of(stage, part)}, [&](auto loader) {
          int turn = shared.mine.first_row() / kBlockRows;  // The blocks take turns to prefetch.
          for (int tile = stage; tile < tiles; tile += 2, parity ^= 1) {
            loader.prepare();
            // With many rows, the time until a free part is needed is too short for a trip to
            // memory. With few, prefetching only costs bandwidth.
            if (blocks > 1 && turn == 0 && tile > stage) loader.prefetch();
            turn = turn == 0 ? blocks - 1 : turn - 1;
            shared.empty[stage][part].wait(parity);
            // All blocks start at once. If their first tiles come first, so do their third.
            if (tile == 1 && starts) __nanosleep(kHeadStartNanoseconds);
            loader.load(shared.stages[stage], shared.full[stage][part], alone);
          }
        });
    starts = false;
  });
}

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ RunParams p, const __grid_constant__ TensorMaps maps,
           const bool knows_code) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  if (knows_code) prefetch_code(own_code(&p));
  const int warp = warp_id();
  const bool has_work = shared.mine.start(p, kBlockRows, [&] {
    if (threadIdx.x == 0 && maps.box.value > 1) prefetch_map(maps.k);
    if (warp >= 4 || lane_id() != 0) return;
    shared.full[warp / 2][warp % 2].init(C::kSparse ? 4 : 1);
    shared.empty[warp / 2][warp % 2].init(4);
    fence_async_proxy();  // Before TMA counts bytes on them.
  });
  if (!has_work) return;

  if (warp < 4) {
    shrink_registers<56>();
    if constexpr (C::kSparse) {
      ListLoader<C> loader(p, shared);
      shared.mine.for_each(p, [&](const Item& item, int head) { loader.load(item, head); });
    } else {
      load_part<C>(p, maps, shared, warp / 2, warp % 2);
    }
    // Not sooner, or the finish kernel's blocks would crowd onto the first SMs that come free.
    allow_next_kernel();
  } else {
    grow_registers<224>();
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
            const dim3 grid = Assignment::grid(p, kBlockRows);
            // Pairs keep pace where memory sets it.
            const auto launch = grid.x == 1 ? cuda::launch_in_pairs<RunParams, TensorMaps, bool>
                                            : cuda::launch_dependent<RunParams, TensorMaps, bool>;
            launch(kernel<C>, grid, kThreads, sizeof(Shared<C>), stream, p,
                   C::kSparse ? TensorMaps{} : make_tensor_maps(p, kKeys, /*with_queries=*/false),
                   knows_code_address());
          }};
}

}  // namespace attn::sm90::mla
