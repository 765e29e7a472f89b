// Drafts and short chunks on Hopper: up to 64 or 128 packed query rows, which is more than the
// decode kernel has registers for, against a stream of keys. It is bound by memory.
//
// It takes decode's items, which give every SM the same bytes, and spare the run a launch. It
// serves them with prefill's loaders, and one or two of its computing warpgroups. One leaves room
// on the SM for a block of the finish kernel.
#pragma once

#include "kernels/common/code_prefetch.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/instance.h"
#include "kernels/sm90/prefill/compute.h"
#include "kernels/sm90/prefill/start.h"
#include "src/base/cuda/runtime.h"

namespace attn::sm90::drafts {

using prefill::Shared;

constexpr int kRegisters = 168;  // At launch.

// Lists the team's items for this block's KV head. `guess` is item number `guessed`.
template <class C>
ATTN_DEVICE void list_works(const RunParams& p, const TensorMaps& maps, Shared<C>& shared,
                            Range items, int guessed) {
  for (Place<prefill::kWorkStages> at;; at.advance(), ++items.begin, guessed = -1) {
    shared.work_ring.wait_empty(at);
    prefill::Work& work = shared.works[at.stage];
    work.run.tiles = 0;
    if (!items.empty()) {
      if (items.begin != guessed) work.item = p.workspace.decode_items[items.begin];
      const int head = work.item.head_begin + static_cast<int>(blockIdx.x);
      work.run = KeyRun(p, maps, work.item, head, C::kKeys);
    }
    shared.work_ring.full[at.stage].arrive();
    if (items.empty()) return;
  }
}

template <class C>
__global__ void __maxnreg__(kRegisters)
    kernel(const __grid_constant__ RunParams p, const __grid_constant__ TensorMaps maps,
           const bool knows_code) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  if (knows_code) prefetch_code(own_code(&p));
  const Workspace& ws = p.workspace;
  const int team = static_cast<int>(blockIdx.y);
  const Header header = *ws.header;
  const Range items = ws.team_items[team];
  // Where each team has one item, it is this one. Guessing saves a trip to memory.
  const int guessed = 2 * team + 1;
  const Item guess = ws.decode_items[guessed];
  const int warp = warp_id();
  prefill::set_up(p, maps, shared, warp);
  wait_for_prior_kernel();
  // Where they cannot share an SM, the finish kernel's blocks would crowd onto the idle ones.
  if (C::kGroups == 1) allow_next_kernel();
  if (!p.can_follow(header) || team >= header.decode_teams) return;
  if (threadIdx.x == 0) shared.works[0].item = guess;
  __syncthreads();  // Publishes the barriers.

  if (warp < 4) {
    shrink_registers<C::kGroups == 1 ? 72 : C::kLoaderRegisters>();
    if (warp > 0) {
      prefill::load(p, maps, shared, warp);
      allow_next_kernel();
    } else if (lane_id() == 0) {
      list_works(p, maps, shared, items, guessed);
    }
  } else {
    grow_registers<C::kGroups == 1 ? 248 : C::kComputeRegisters>();
    prefill::Computer<C>(p, shared, warp_id() - 4).run();
  }
}

template <attn_dtype kType, int kDim, Variant kVariant>
Instance instance() {
  using C = prefill::Config<kType, kType, kDim, kVariant>;
  static_assert(sizeof(Shared<C>) <= (C::kGroups == 1 ? 212 : 227) * 1024);
  return {[] { cuda::load(kernel<C>, sizeof(Shared<C>)); },
          [](const RunParams& p, void* stream) {
            const dim3 grid(p.workspace.team_size, p.workspace.teams);
            cuda::launch_in_pairs(kernel<C>, grid, C::kThreads, sizeof(Shared<C>), stream, p,
                                  make_tensor_maps(p, C::kKeys, /*with_queries=*/true),
                                  knows_code_address());
          }};
}

}  // namespace attn::sm90::drafts
