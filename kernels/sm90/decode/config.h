// The shape of the decode kernel, and its shared memory.
#pragma once

#include "kernels/common/paging.h"
#include "kernels/sm90/common/ring.h"
#include "kernels/sm90/common/softmax.h"
#include "kernels/sm90/decode/shape.h"
#include "kernels/sm90/ptx/copy.h"

namespace attn::sm90::decode {

constexpr int kRoundItems = 24;
constexpr int kStageReaders = 2;  // A warp that reads a stage alone releases it twice.

// kDim is the padded head size.
template <attn_dtype kKvType, int kPaddedDim>
struct Config {
  static constexpr int kDim = kPaddedDim;
  static constexpr int kRows = item_rows(kDim);
  static constexpr bool kFp8 = is_fp8(kKvType);
  static constexpr attn_dtype kMathType = kFp8 ? ATTN_DTYPE_F16 : kKvType;
  static constexpr int kValueBytes = dtype_bytes(kKvType);
  static constexpr int kRowBytes = kDim * kValueBytes;

  // Pairs of a loading warp and a computing warp: as many as there are registers for.
  static constexpr int kStreams = kDim <= 128 ? 8 : 4;
  static constexpr int kTileKeys = kFp8 || kDim == 64 ? 32 : 16;
  static constexpr int kTileBytes = kTileKeys * kRowBytes;

  static constexpr int kStages = kRowBytes == 64 ? 4 : 3;
  static constexpr int kQueryStages = kDim == 64 ? 3 : 2;
  static constexpr int kQueryPitch = 2 * kDim + kChunk;  // Padded against bank conflicts.

  static constexpr int kStreamThreads = kStreams * kLanes;
  static constexpr int kThreads = 2 * kStreamThreads;
  // With eight streams, this leaves room for a block of the finish kernel.
  static constexpr int kLaunchRegisters = kStreams == 8 ? 112 : 255;
  static constexpr int kLoaderRegisters = 64;
  static constexpr int kComputeRegisters = 160;
  static constexpr bool kMovesRegisters = kStreams == 8;

  // A place in a K or V tile. Chunks are swizzled, so that any 8 rows fall in different banks.
  class Spot {
   public:
    // The last operation is no sum, so that ptxas finds no uniform term: see stream_chunk.
    ATTN_DEVICE Spot(uint32_t tile, uint32_t row, uint32_t chunk)
        : address_((tile + row * kRowBytes) ^ (chunk ^ swizzle(row)) * kChunk) {}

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

// The streams that share an item. Starting and ending an item takes over a microsecond, so where a
// round has many short ones, two gangs of half the streams take them alternately.
template <class C>
struct Gang {
  int count;  // Of gangs.
  int size;
  int index;
  int rank;  // Of this stream in its gang.

  ATTN_DEVICE Gang(int gangs, int stream)
      : count(gangs),
        size(gangs == 1 ? C::kStreams : C::kStreams / 2),
        index(stream < size ? 0 : 1),
        rank(stream - index * size) {}

  ATTN_DEVICE int step_keys() const { return size * C::kTileKeys; }
  ATTN_DEVICE int query_ring() const { return count - 1 + index; }
  // Where its queries start in a stage of them.
  ATTN_DEVICE int query_row() const { return index * kTileRows; }
};

template <class C>
struct Shared {
  // A warp's share of an item's output, on its way to be added to the others'. It takes the place
  // of the item's last stage.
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

  Stage stages[C::kStreams][C::kStages];
  alignas(16) char queries[C::kQueryStages][C::kRows][C::kQueryPitch];
  float query_units[C::kRows];
  RowTotal totals[C::kStreams][C::kRows];
  Stream streams[C::kStreams];
  Ring<C::kQueryStages> query_rings[3];  // For one gang, and for each of two.

  int unread;
  int gangs;
  Item items[kRoundItems];
  TableRow table_rows[kRoundItems];
  MaskArrays masks;
};

}  // namespace attn::sm90::decode
