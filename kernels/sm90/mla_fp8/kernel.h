// Absorbed MLA on Hopper over an FP8 cache, plain or packed: up to 64 packed query rows against
// tiles of 64 keys. It is bound by memory, or with 128 heads by the tensor cores.
//
// Tiles stay in FP8 in shared memory, which so has room for three. Only a product's left operand
// can come from registers, where they are widened. So both products are transposed: the scores are
// K Q^T, and the output is V^T P. One warpgroup loads. Two hold half of the output each, and score
// alternate tiles, so that one's softmax overlaps the other's products.
#pragma once

#include "kernels/common/code_prefetch.h"
#include "kernels/sm90/mla_fp8/compute.h"
#include "kernels/sm90/mla_fp8/loader.h"
#include "src/base/cuda/runtime.h"

namespace attn::sm90::mla_fp8 {

constexpr int kThreads = kWarpgroup + kComputeThreads;

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ RunParams p, const bool knows_code) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  if (knows_code) prefetch_code(own_code(&p));
  const bool has_work = shared.mine.start(p, C::kColumns, [&] {
    if (threadIdx.x == 0) shared.ring.init(4, kComputeWarps);
    if (threadIdx.x < C::kStages) shared.weighed[threadIdx.x].init(4);
    if (threadIdx.x == 0) fence_async_proxy();  // Before TMA counts bytes on the ring.
  });
  if (!has_work) return;

  if (warp_id() < 4) {
    shrink_registers<40>();
    Loader<C> loader(p, shared);
    shared.mine.for_each(p, [&](const Item& item, int head) { loader.load(item, head); });
    allow_next_kernel();
    wait_for_copies();
  } else {
    grow_registers<232>();
    Computer<C>(p, shared, warp_id() - 4).run();
  }
}

template <int kDimQk, Variant kVariant, int kColumns>
Instance instance() {
  using C = Config<kDimQk, kVariant, kColumns>;
  static_assert(sizeof(Shared<C>) <= 227 * 1024);
  return {[] { cuda::load(kernel<C>, sizeof(Shared<C>)); },
          [](const RunParams& p, void* stream) {
            cuda::launch_in_pairs(kernel<C>, Assignment::grid(p, kColumns), kThreads,
                                  sizeof(Shared<C>), stream, p, knows_code_address());
          }};
}

}  // namespace attn::sm90::mla_fp8
