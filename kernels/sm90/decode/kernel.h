// Decode on Hopper: up to 32 packed query rows against a stream of keys.
//
// It is bound by memory bandwidth, so its one aim is to keep loads in flight: nearly 200 KB on each
// SM, without a pause between items. A block takes one KV head of its team's items. Its keys are
// dealt in tiles of 16 or 32 to eight streams, each with a ring that one warp fills by cp.async (any
// page size, zeros for absent keys) and another drains with mma.sync.
#pragma once

#include "kernels/sm90/decode/compute.h"
#include "kernels/sm90/decode/loader.h"
#include "kernels/sm90/instance.h"
#include "src/backends/cuda/runtime.h"

namespace attn::sm90::decode {

// Copies the next items to shared memory, and returns how many.
template <class C>
ATTN_DEVICE int begin_round(const RunParams& p, Shared<C>& shared, Range left, bool first_round) {
  const int count = lesser(left.size(), kRoundItems);
  if (!first_round) sync_named(0, C::kThreads);  // Everyone is done with the last round's items.
  if (static_cast<int>(threadIdx.x) < count) {
    const Item item = p.workspace.decode_items[left.begin + threadIdx.x];
    shared.items[threadIdx.x] = item;
    shared.table_rows[threadIdx.x] = table_row(p, item);
  }
  sync_named(0, C::kThreads);  // Publishes the items, and at first the barriers.
  return count;
}

template <class C>
__global__ void __maxnreg__(C::kLaunchRegisters) kernel(const __grid_constant__ RunParams p) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const int team = static_cast<int>(blockIdx.x) / p.workspace.team_size;
  const int head_in_team = static_cast<int>(blockIdx.x) % p.workspace.team_size;
  const Header header = *p.workspace.header;
  const Range items = p.workspace.team_items[team];
  if (!p.can_follow(header) || team >= header.decode_teams || items.empty()) {
    // With no decode work at all, the prefill kernel does its own waiting.
    allow_next_kernel();
    if (blockIdx.x == 0 && threadIdx.x == 0) wait_for_prior_kernel();
    return;
  }

  const int warp = warp_id();
  const int stream = warp % C::kStreams;
  if (warp / C::kStreams == 1 && lane_id() == 0) {
    shared.streams[stream].ring.init(kLanes + 1, kStageReaders);
    if (stream == 0) shared.query_ring.init(C::kStreamThreads, C::kStreams);
    if (stream == 1) shared.masks = header.masks;
  }

  if (warp < C::kStreams) {
    if constexpr (C::kMovesRegisters) shrink_registers<C::kLoaderRegisters>();
    const auto load = [&](auto loader) {
      for (Range left = items; !left.empty(); left.begin += kRoundItems) {
        const int count = begin_round(p, shared, left, left.begin == items.begin);
        loader.run(count, header.prefill_items > 0, left.size() == count);
      }
    };
    if (p.problem.sparse()) {
      load(Loader<C, true>(p, shared, stream, head_in_team));
    } else {
      load(Loader<C, false>(p, shared, stream, head_in_team));
    }
  } else {
    if constexpr (C::kMovesRegisters) grow_registers<C::kComputeRegisters>();
    const auto compute = [&](auto computer) {
      for (Range left = items; !left.empty(); left.begin += kRoundItems) {
        const int count = begin_round(p, shared, left, left.begin == items.begin);
        wait_for_prior_kernel();
        for (int i = 0; i < count; ++i) computer.run(shared.items[i]);
      }
    };
    if (p.problem.general_scores()) {
      compute(Computer<C, true>(p, shared, stream, head_in_team));
    } else {
      compute(Computer<C, false>(p, shared, stream, head_in_team));
    }
  }
}

template <attn_dtype kKvType, int kDim>
Instance instance() {
  using C = Config<kKvType, kDim>;
  static_assert(sizeof(Shared<C>) <= 227 * 1024);
  return {[] { cuda::load(kernel<C>, sizeof(Shared<C>)); },
          [](const RunParams& p, void* stream) {
            cuda::launch_dependent(kernel<C>, p.workspace.teams * p.workspace.team_size,
                                   C::kThreads, sizeof(Shared<C>), stream, p);
          }};
}

}  // namespace attn::sm90::decode
