// The shared memory of the MLA decode kernel, and the items that a block takes.
#pragma once

#include "kernels/sm90/common/row_loader.h"
#include "kernels/sm90/common/warmer.h"
#include "kernels/sm90/mla/shape.h"

namespace attn::sm90::mla {

using LatentTile = Tile<kKeys, 2 * kDimQk>;  // Holds 64 queries too.
constexpr int kHalfPanels = 4;               // Of V.
constexpr int kShortRunTiles = 8;            // A longer run is bound by throughput, not by latency.
constexpr int kRopePanel = 2 * kHalfPanels;

// Stage g holds the tiles that warpgroup g scores. Its two parts are loaded and released
// separately: the half of V that g itself accumulates, and the half it lends to the other. The RoPE
// panel goes with the upper half.
enum Part { kOwn, kLent };

ATTN_DEVICE Range panels_of(int stage, int part) {
  return stage == part ? Range{0, kHalfPanels} : Range{kHalfPanels, kRopePanel + 1};
}

// This block's share of its worker's items.
struct Assignment {
  Range items;
  int head_in_team;
  int first_row;

  // The first item from `index` on that has rows for this block, or items.end.
  ATTN_DEVICE int next(const RunParams& p, int index) const {
    while (index < items.end && p.workspace.decode_items[index].row_count <= first_row) ++index;
    return index;
  }
};

struct Shared {
  LatentTile q;
  LatentTile stages[2];
  // Passes a thread's weights and peaks to the same thread of the other warpgroup.
  uint4 weights[kKeys / 16][kWarpgroup];
  float2 peaks[kWarpgroup];
  float2 sums[2][kWarpgroup / 4];
  Barrier full[2][2];  // [stage][part]
  Barrier empty[2][2];
  Assignment mine;
  ParameterWarmer warmer;
};

}  // namespace attn::sm90::mla
