// Decode on Hopper: up to 32 packed query rows against a stream of keys.
//
// A long call is bound by memory bandwidth, so each SM keeps over 100 KB of loads in flight. A
// short one is bound by a chain of three trips to memory (item, page, keys) and by code that runs
// once, so all warps run the same short program, and meet only at the ends of items.
//
// A block takes one KV head of its team's items. Each warp loads its own tiles of 16 or 32 keys,
// and works on them with mma.sync.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/schedule/rules.h"
#include "kernels/sm90/common/prefill_prefetch.h"
#include "kernels/sm90/decode/compute.h"
#include "kernels/sm90/instance.h"
#include "src/base/cuda/runtime.h"

namespace attn::sm90::decode {

// Whether any of the first `count` listed items has more than one tile of rows.
template <class C>
ATTN_DEVICE bool has_tall_item(const Shared<C>& shared, int count) {
  return largest_of<C>(shared, count, [](const Item& item) { return item.row_count; }) > kTileRows;
}

template <class C>
ATTN_DEVICE void serve(const RunParams& p, Shared<C>& shared, int count) {
  const Gang<C> gang(p, shared, count);
  Computer<C>(p, shared, gang, count).run();
}

template <class C>
__global__ void __maxnreg__(C::kRegisters) kernel(const __grid_constant__ RunParams p) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<C>*>(memory);
  const Workspace& ws = p.workspace;
  const int team = static_cast<int>(blockIdx.y);
  const Header header = *ws.header;
  Range items = ws.team_items[team];
  // Where each team has one item, it is this one. Guessing saves a trip to memory.
  const int guessed = 2 * team + 1;
  const Item guess = ws.decode_items[guessed];
  shared.warmer.warm(p);
  if constexpr (C::kTwins) {
    if (threadIdx.x < C::kWarps) shared.mailboxes[threadIdx.x].open();
    __syncwarp();
    publish_barriers_to_cluster();
  }
  // Behind a busy prefill kernel it has no work, and only one block need hold an SM until that
  // ends.
  if (p.prefill_leads && p.can_follow(header) && header.prefill_items > 0) {
    allow_next_kernel();
    if (blockIdx.x + blockIdx.y == 0) wait_for_prior_kernel();
    return;
  }
  wait_for_prior_kernel();
  allow_next_kernel();
  if (!p.can_follow(header)) return;
  if (header.prefill_items > 0) prefetch_for_prefill(ws, header, header.prefill_code);
  if (team >= header.decode_teams) return;
  if (C::kGeneral && threadIdx.x == 0) shared.masks = header.masks;

  if (threadIdx.x == 0) shared.items[0] = guess;
  bool guessed_right = items.begin == guessed;

#pragma unroll 1
  for (; !items.empty(); items.begin += kRoundItems) {
    const int count = lesser(items.size(), kRoundItems);
    if (const int thread = thread_id(); thread < count) {
      Item& item = shared.items[thread];
      if (!guessed_right || thread > 0) item = ws.decode_items[items.begin + thread];
      shared.table_rows[thread] = table_row(p, item);
    }
    __syncthreads();  // Publishes the items.
    if (C::kRowTiles > 1 && has_tall_item<C>(shared, count)) {
      serve<C>(p, shared, count);
    } else {
      serve<typename C::OneTile>(p, shared, count);
    }
    __syncthreads();  // All are done with them.
    guessed_right = false;
  }
  if constexpr (C::kTwins) shared.mailboxes[thread_id() / kLanes].close();
}

template <attn_dtype kKvType, int kDim>
struct Variants {
  static constexpr int kMostTiles = max_row_tiles(kDim);
  using Dense = Config<kKvType, kDim, 1, Variant::kDense>;
  using Tall = Config<kKvType, kDim, kMostTiles, Variant::kDense>;
  using Sparse = Config<kKvType, kDim, 1, Variant::kSparse>;
  using Blocks = Config<kKvType, kDim, 1, kDim == 128 ? Variant::kBlocks : Variant::kSparse>;
  using General = Config<kKvType, kDim, kMostTiles, Variant::kGeneral>;

  template <class C>
  static void load_one() {
    // Except at size 192, that leaves room for a block of the finish kernel.
    static_assert(sizeof(Shared<C>) <= (kDim == 192 ? 227 : 222) * 1024);
    cuda::load(kernel<C>, sizeof(Shared<C>));
  }

  template <class C>
  static void launch_one(const RunParams& p, void* stream) {
    // Even pairs that share nothing start sooner and keep pace. Larger clusters leave SMs idle.
    const dim3 grid(p.workspace.team_size * C::Worker::kBlocks, p.workspace.teams);
    cuda::launch_in_pairs(kernel<C>, grid, C::kThreads, sizeof(Shared<C>), stream, p);
  }

  static void load() {
    load_one<Dense>();
    load_one<Tall>();
    load_one<Sparse>();
    load_one<Blocks>();
    load_one<General>();
  }

  // All variants give a row the same bits.
  static void launch(const RunParams& p, void* stream) {
    const Problem& problem = p.problem;
    const int tokens =
        problem.sparse() ? 1 : lesser(decode_query_limit(problem, p.workspace), p.num_tokens);
    const bool tall = kMostTiles > 1 && tokens * problem.group.value > kTileRows;
    if (problem.general_scores() || p.q_rope || p.kv.k_rope || (problem.sparse() && tall)) {
      launch_one<General>(p, stream);
    } else if (problem.sparse() && BlockFinder<Blocks>::suits(p)) {
      launch_one<Blocks>(p, stream);
    } else if (problem.sparse()) {
      launch_one<Sparse>(p, stream);
    } else if (tall) {
      launch_one<Tall>(p, stream);
    } else {
      launch_one<Dense>(p, stream);
    }
  }
};

template <attn_dtype kKvType, int kDim>
Instance instance() {
  return {Variants<kKvType, kDim>::load, Variants<kKvType, kDim>::launch};
}

}  // namespace attn::sm90::decode
