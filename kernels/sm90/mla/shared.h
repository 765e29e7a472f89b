// The shared memory of the MLA decode kernel, and the items that a block takes.
#pragma once

#include "kernels/common/packed_row.h"
#include "kernels/sm90/common/row_loader.h"
#include "kernels/sm90/common/warmer.h"
#include "kernels/sm90/mla/listed.h"

namespace attn::sm90::mla {

constexpr int kShortRunTiles = 8;  // A longer run is bound by throughput, not by latency.

// Stage g holds the tiles that warpgroup g scores. Its two parts are loaded and released
// separately: the half of V that g itself accumulates, and the half it lends to the other. A RoPE
// panel goes with the upper half.
enum Part { kOwn, kLent };

// An FP8 cache is widened, by a loader that serves any pages: to fp16, or if it is packed to bf16.
template <attn_dtype kKvType, int kLatentDim, Variant kVariant>
struct Config {
  static constexpr bool kWidens = is_fp8(kKvType);
  static constexpr bool kAnyPages = kVariant == Variant::kSmallPages;
  static constexpr bool kSparse = kVariant >= Variant::kSparse;
  static constexpr bool kPacked = kVariant >= Variant::kPacked656;
  static constexpr bool kConvertsQ = kWidens && !kPacked;
  static constexpr bool kWarpsLoadTogether = kWidens || kSparse;  // Or else each loads one part.
  static constexpr attn_dtype kMathType = kPacked   ? ATTN_DTYPE_BF16
                                          : kWidens ? ATTN_DTYPE_F16
                                                    : kKvType;
  static constexpr int kLoaderRegisters = kWidens ? 88 : 56;
  static constexpr int kComputeRegisters = kWidens ? 208 : 224;

  static constexpr int kDimQk = kLatentDim;
  static constexpr int kDimV = dim_v_for(kDimQk);
  ATTN_HD static constexpr PackedFormat format() {
    return packed_format(kVariant == Variant::kPacked656 ? ATTN_ROW_PACKED_656
                                                         : ATTN_ROW_PACKED_584);
  }
  static constexpr int kRowBytes =
      kPacked ? format().token_stride() : kDimQk * dtype_bytes(kKvType);
  using LatentTile = Tile<kKeys, 2 * kDimQk>;  // Holds 64 queries too.
  static constexpr int kHalfPanels = kDimV / kPanelRow;
  static constexpr int kRopePanels = LatentTile::kPanels - 2 * kHalfPanels;

  ATTN_DEVICE static Range panels_of(int stage, int part) {
    return stage == part ? Range{0, kHalfPanels} : Range{kHalfPanels, LatentTile::kPanels};
  }
};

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

  // Calls serve(item, run) for each that has.
  template <class Serve>
  ATTN_DEVICE void for_each(const RunParams& p, const TensorMaps& maps, Serve serve) const {
    for (int index = next(p, items.begin); index < items.end; index = next(p, index + 1)) {
      const Item item = p.workspace.decode_items[index];
      serve(item, KeyRun(p, maps, item, item.head_begin + head_in_team, kKeys));
    }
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
  float query_units[kBlockRows];  // What scores lack after a conversion to fp16.
  ListedRows listed[2];           // Goes with a stage's own part.
  Barrier full[2][2];             // [stage][part]
  Barrier empty[2][2];
  Assignment mine;
  volatile int32_t unread;
  ParameterWarmer<12> warmer;
};

}  // namespace attn::sm90::mla
