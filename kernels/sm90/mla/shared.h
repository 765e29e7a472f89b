// The variants of the MLA kernel, and their shared memory.
#pragma once

#include "kernels/sm90/common/row_loader.h"
#include "kernels/sm90/mla/assignment.h"
#include "kernels/sm90/mla/listed.h"

namespace attn::sm90::mla {

constexpr int kShortRunTiles = 8;  // A longer run is bound by throughput, not by latency.

// Stage g holds the tiles that warpgroup g scores. Its two parts are loaded and released
// separately: the half of V that g itself accumulates, and the half it lends to the other. A RoPE
// panel goes with the upper half.
enum Part { kOwn, kLent };

template <attn_dtype kKvType, int kLatentDim, Variant kVariant>
struct Config {
  static constexpr attn_dtype kType = kKvType;
  static constexpr bool kAnyPages = kVariant == Variant::kSmallPages;
  static constexpr bool kSparse = kVariant == Variant::kSparse;

  static constexpr int kDimQk = kLatentDim;
  static constexpr int kDimV = dim_v_for(kDimQk);
  using LatentTile = Tile<kKeys, 2 * kDimQk>;  // Holds 64 queries too.
  static constexpr int kHalfPanels = kDimV / kPanelRow;
  static constexpr int kRopePanels = LatentTile::kPanels - 2 * kHalfPanels;

  ATTN_DEVICE static Range panels_of(int stage, int part) {
    return stage == part ? Range{0, kHalfPanels} : Range{kHalfPanels, LatentTile::kPanels};
  }
};

template <class C>
struct Shared {
  typename C::LatentTile q;
  typename C::LatentTile stages[2];
  // Passes a thread's weights and peaks to the same thread of the other warpgroup.
  uint4 weights[kKeys / 16][kWarpgroup];
  float2 peaks[kWarpgroup];
  float2 sums[2][kWarpgroup / 4];
  ListedRows listed[2];  // Goes with a stage's own part.
  Barrier full[2][2];    // [stage][part]
  Barrier empty[2][2];
  Assignment mine;
};

}  // namespace attn::sm90::mla
