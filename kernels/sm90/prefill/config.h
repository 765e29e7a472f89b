// The variants of the prefill kernel, and their shared memory.
#pragma once

#include <type_traits>

#include "kernels/common/warmer.h"
#include "kernels/sm90/common/ring.h"
#include "kernels/sm90/common/row_loader.h"
#include "kernels/sm90/common/store.h"
#include "kernels/sm90/common/twins.h"
#include "kernels/sm90/prefill/pair.h"
#include "kernels/sm90/prefill/shape.h"

namespace attn::sm90::prefill {

// kQkType is the type in which Q K^T is computed. An FP8 cache is widened to fp16 in shared memory:
// V always, and K unless that product is FP8 too. A kDim of 192 has values of size 128.
template <attn_dtype kQk, attn_dtype kKv, int kPaddedDim, Variant kVariant>
struct Config {
  static constexpr bool kTwins = kPaddedDim == kTwinDim;
  using Worker = sm90::Worker<kTwins>;
  static constexpr bool kCanPair = can_pair(kKv, kPaddedDim, kVariant);
  static constexpr int kDim = lesser(kPaddedDim, kMaxDim);
  static constexpr attn_dtype kQkType = kQk;
  static constexpr attn_dtype kPvType = is_fp8(kKv) ? ATTN_DTYPE_F16 : kKv;
  static constexpr int kStoredBytes = dtype_bytes(kKv);
  static constexpr bool kWidensV = is_fp8(kKv);
  static constexpr bool kFp8Scores = is_fp8(kQk);
  static constexpr bool kWidensK = kWidensV && !kFp8Scores;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr bool kDrafts = kVariant >= Variant::kDrafts;
  static constexpr bool kCapped = kVariant == Variant::kCapped;
  static constexpr bool kAnyPages = kGeneral || kVariant == Variant::kSmallPages;
  // A warp cannot issue cp.async fast enough at size 128, so a warpgroup of copiers loads K and V.
  static constexpr bool kHasCopiers = kVariant == Variant::kSmallPages && kDim == 128;

  static constexpr int kDimV = kDim == 192 ? 128 : kDim;
  static constexpr int kQkBytes = kDim * dtype_bytes(kQk);
  static constexpr int kGroups = tile_shape(kPaddedDim, kVariant, kWidensK, kFp8Scores).groups;
  static constexpr int kKeys = tile_shape(kPaddedDim, kVariant, kWidensK, kFp8Scores).keys;

  // Q in registers spares shared memory a third of the first product's reads, and frees its buffer.
  static constexpr bool kQueryInRegisters =
      !kFp8Scores && kQkBytes <= (kGeneral || kHasCopiers || kDim == 80 ? 128 : 256);
  static constexpr int kQueryStages = kQkBytes <= 128 ? 2 : 1;
  static constexpr int kStages =
      kGroups == 1   ? (kDim == 256 ? 3 : 4)
      : kGroups == 3 ? (kDim == 64 ? 6 : 4)
      : kDim == 64 || (kDim <= 128 && !kWidensV) || kVariant == Variant::kShort ? 3
                                                                                : 2;
  static constexpr int kStoredStages = kDim == 256 && kWidensK ? 1 : kGroups == 3 ? 3 : 2;

  // A second warpgroup of loaders holds the wideners or the copiers.
  static constexpr int kLoaderGroups = kWidensV || kHasCopiers ? 2 : 1;
  static constexpr int kThreads = (kLoaderGroups + kGroups) * kWarpgroup;
  // The computing warpgroups share the registers that the block has at launch and the others leave.
  static constexpr int kLoaderRegisters = !kWidensV && kGroups == 3 ? 56 : 40;
  static constexpr int kSecondRegisters = kWidensV ? 24 : kHasCopiers ? 56 : 0;
  static constexpr int kComputeRegisters =
      (65536 / kThreads / 8 * 8 * (kLoaderGroups + kGroups) - kLoaderRegisters - kSecondRegisters) /
      kGroups / 8 * 8;

  // One wgmma must fit in the registers that a thread has at launch.
  static constexpr int kPvWidth = kWidensV ? lesser(kDimV, 128) : kDimV;

  // At size 64 there is room to end a work faster: in shared memory for its output on the way to be
  // stored, and in a register for its sink.
  static constexpr bool kHasStoreScratch = kDim == 64;
  static constexpr bool kReadsSinkEarly = kDim == 64 && !kGeneral;

  // See Softmax::guess. The registers have room to start on some steps while the values run.
  static constexpr bool kGuesses = kFp8Scores && kDim <= 128;
  static constexpr int kEarlySteps = kDim == 128 ? 3 : 0;
  // Short requests often end well before their only tile does.
  static constexpr bool kSkipsColumns = kVariant == Variant::kShort && kDim == 64;

  using QueryTile = Tile<kGroupRows, kQkBytes>;
  using KTile = Tile<kKeys, kQkBytes>;
  using VTile = Tile<kKeys, 2 * kDimV>;
  using StoredTile = Tile<kKeys, kDim>;  // FP8, before it is widened.
};

// An item for one KV head. No tiles: there is no more work.
struct Work {
  Item item;
  KeyRun run;
};

constexpr int kWorkStages = 4;

template <class C>
struct Shared {
  typename C::KTile k[C::kStages];
  typename C::VTile v[C::kStages];
  typename C::QueryTile q[C::kGroups][C::kQueryStages];
  // Stored tiles of V, and then of K.
  alignas(1024) char stored[(C::kWidensV + C::kWidensK) * C::kStoredStages *
                                sizeof(typename C::StoredTile) +
                            16];
  float query_units[C::kGroups][C::kQueryStages][C::kWidensK ? kGroupRows : 1];
  std::conditional_t<C::kHasStoreScratch, ScratchTransposer::Memory, char>
      store_scratch[4 * C::kGroups];
  std::conditional_t<C::kTwins, ScoreMailbox<C::kKeys / 2>, char> mailboxes[4 * C::kGroups];
  // A block's ring of works keeps it from running far ahead of the other in its cluster.
  TwinQueue<2 * kWorkStages> tickets;
  Handshake<C::kStages> handshakes[2];  // A pair's, for K and for V.

  Work works[kWorkStages];
  MaskArrays masks;
  ParameterWarmer<C::kThreads / kLanes> warmer;

  Ring<kWorkStages> work_ring;
  Barrier nearly_loaded[kWorkStages];  // The K loader is near the end of that work.
  Ring<C::kQueryStages> q_ring[C::kGroups];
  Ring<C::kStages> k_ring;
  Ring<C::kStages> v_ring;
  Ring<C::kStoredStages> stored_rings[2];

  ATTN_DEVICE typename C::StoredTile* stored_tiles(bool is_v) {
    return reinterpret_cast<typename C::StoredTile*>(stored) + (is_v ? 0 : C::kStoredStages);
  }
};

// Calls `serve` with each of the block's works and its stage. A work stays in place until its rows
// are stored, which is after every loader is done with it, so loaders need not release it.
template <class C, class Serve>
ATTN_DEVICE void for_each_work(Shared<C>& shared, Serve serve) {
  for (Place<kWorkStages> at;; at.advance()) {
    shared.work_ring.wait_full(at);
    const Work& work = shared.works[at.stage];
    if (work.run.tiles == 0) return;
    serve(work, at.stage);
  }
}

}  // namespace attn::sm90::prefill
