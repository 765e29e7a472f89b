// The shape of the decode kernel, and its shared memory.
#pragma once

#include "kernels/common/paging.h"
#include "kernels/sm90/common/ring.h"
#include "kernels/sm90/common/softmax.h"
#include "kernels/sm90/decode/shape.h"
#include "kernels/sm90/ptx/copy.h"

namespace attn::sm90::decode {

constexpr int kStreams = 4;  // Pairs of a loading warp and a computing warp.
constexpr int kRoundItems = 28;

// kDim is the padded head size. With two row tiles, two warps compute on each stream.
template <attn_dtype kKvType, int kPaddedDim, int kRowTileCount>
struct Config {
  static constexpr int kDim = kPaddedDim;
  static constexpr int kRowTiles = kRowTileCount;
  static constexpr bool kFp8 = is_fp8(kKvType);
  static constexpr attn_dtype kMathType = kFp8 ? ATTN_DTYPE_F16 : kKvType;
  static constexpr int kValueBytes = dtype_bytes(kKvType);
  static constexpr int kRowBytes = kDim * kValueBytes;

  static constexpr int kTileKeys = kFp8 || kDim == 64 ? 32 : 16;
  static constexpr int kStepKeys = kStreams * kTileKeys;
  static constexpr int kTileBytes = kTileKeys * kRowBytes;

  // Where two blocks fit on an SM, the next run's block gets ready while this run's works.
  static constexpr bool kSharesSm = kRowTiles == 1 && kDim <= 128;
  static constexpr int kStages = (kRowTiles == 1 ? 3 : 4) * (kRowBytes == 64 ? 3 : 2) / 2;
  static constexpr int kQueryStages = kDim == 64 ? 3 : 2;
  static constexpr int kQueryPitch = 2 * kDim + kChunk;  // Padded against bank conflicts.

  static constexpr int kThreads = (1 + kRowTiles) * kWarpgroup;
  // Two blocks leave room for a block of the finish kernel.
  static constexpr int kLaunchRegisters = kSharesSm ? 112 : kRowTiles == 1 ? 255 : 168;
  static constexpr int kLoaderRegisters = kRowTiles == 1 ? 64 : 56;
  static constexpr int kComputeRegisters = kSharesSm ? 160 : 224;
  static constexpr bool kMovesRegisters = kDim <= 128;

  // A place in a K or V tile. Chunks are swizzled, so that any 8 rows fall in different banks.
  class Spot {
   public:
    ATTN_DEVICE Spot(uint32_t tile, uint32_t row, uint32_t chunk)
        : address_(tile + row * kRowBytes + (chunk ^ swizzle(row)) * kChunk) {}

    // The address further on by constants that share no bits with the spot's own row and chunk.
    ATTN_DEVICE uint32_t plus(int rows, int chunks) const {
      return (address_ ^ (chunks % 8 ^ swizzle(rows)) * kChunk) + rows * kRowBytes +
             chunks / 8 * 8 * kChunk;
    }

   private:
    ATTN_DEVICE static uint32_t swizzle(uint32_t row) {
      return kRowBytes == 64 ? row / 2 % 4 : row % 8;
    }

    uint32_t address_;
  };
};

template <class C>
struct Shared {
  // A warp's share of an item's output, on its way to be added to the other streams'.
  using Scratch = float[kTileRows * C::kDim];

  struct alignas(128) Stage {
    char k[C::kTileBytes];
    char v[C::kTileBytes];
  };
  static_assert(sizeof(Stage) >= sizeof(Scratch));

  struct Stream {
    Ring<C::kStages> ring;
    int32_t keys[C::kStages][C::kTileKeys];  // Of each row of a stage, or -1 where it holds zeros.
    int64_t next_pages[C::kStages][C::kTileKeys];  // For the tile that will use a stage next.
  };

  Stage stages[kStreams][C::kStages];
  alignas(16) char queries[C::kQueryStages][C::kRowTiles * kTileRows][C::kQueryPitch];
  // One row tile uses its last stage instead.
  alignas(16) float scratch[C::kRowTiles == 1 ? 1 : C::kRowTiles * kStreams * kTileRows * C::kDim];
  RowTotal totals[C::kRowTiles][kStreams][kTileRows];
  Stream streams[kStreams];
  Ring<C::kQueryStages> query_ring;

  Item items[kRoundItems];
  TableRow table_rows[kRoundItems];
  MaskArrays masks;
};

}  // namespace attn::sm90::decode
