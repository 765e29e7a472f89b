// The variants of the decode kernel, and their shared memory.
#pragma once

#include <type_traits>

#include "kernels/common/paging.h"
#include "kernels/common/warmer.h"
#include "kernels/sm90/common/softmax.h"
#include "kernels/sm90/common/twins.h"
#include "kernels/sm90/decode/shape.h"
#include "kernels/sm90/ptx/copy.h"

namespace attn::sm90::decode {

// The general variant serves every call. The others leave out score options, and Q or K in two
// parts. The one for blocks is sparse too: see block_finder.h.
enum class Variant { kDense, kSparse, kBlocks, kGeneral };

// A place in a tile whose rows have kRowBytes. Chunks are swizzled, so that any 8 rows fall in
// different banks. Padding the rows instead would cost cp.async a twentieth of its bandwidth.
template <int kRowBytes>
class Spot {
 public:
  // Ending with ^ keeps ptxas from splitting off a warp-uniform term: see stream_chunk.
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

template <attn_dtype kKvType, int kPaddedDim>
struct Sizes {
  static constexpr bool kTwins = kPaddedDim == kTwinDim;
  using Worker = sm90::Worker<kTwins>;
  static constexpr int kDimQk = lesser(kPaddedDim, kMaxDim);
  static constexpr int kDimV = kDimQk == 192 ? 128 : kDimQk;
  static constexpr int kMostRows = max_rows(kPaddedDim);
  static constexpr bool kFp8 = is_fp8(kKvType);
  static constexpr attn_dtype kMathType = kFp8 ? ATTN_DTYPE_F16 : kKvType;

  static constexpr int kValueBytes = dtype_bytes(kKvType);
  static constexpr int kKBytes = kDimQk * kValueBytes;
  static constexpr int kVBytes = kDimV * kValueBytes;
  static constexpr int kTileKeys = kFp8 || kDimQk == 64 ? 32 : 16;
  static constexpr int kQueryPitch = 2 * kDimQk + kChunk;  // Padded against bank conflicts.

  static constexpr int kWarps = kDimQk == 256 ? 4 : 8;
  static constexpr int kThreads = kWarps * kLanes;
  static constexpr int kStages = kKBytes == 64 ? 3 : 2;

  // The KV head that this block takes.
  ATTN_DEVICE static int head_of(const Item& item) { return item.head_begin + Worker::index(); }
};

template <attn_dtype kKvType, int kPaddedDim, int kTilesOfRows, Variant kVariant>
struct Config : Sizes<kKvType, kPaddedDim> {
  using Layout = Sizes<kKvType, kPaddedDim>;
  using OneTile = Config<kKvType, kPaddedDim, 1, kVariant>;
  static constexpr int kRowTiles = kTilesOfRows;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr bool kWholeTiles = kVariant == Variant::kBlocks;
  // Fewer leave room for a block of the finish kernel, which matters only to a short call.
  static constexpr int kRegisters =
      kRowTiles == 1 && kPaddedDim < 256 && !kGeneral && !kWholeTiles ? 192 : 255;

  ATTN_DEVICE static bool is_sparse(const Problem& problem) {
    return kGeneral ? problem.sparse() : kVariant != Variant::kDense;
  }
};

constexpr int kRoundItems = 64;  // A block lists this many items at a time.

template <class C>
struct SharedMemory {
  // Once an item's last tile is used up, its place holds the warp's share of the item's output.
  union alignas(128) Stage {
    char rows[C::kTileKeys * (C::kKBytes + C::kVBytes)];  // All of K, and then all of V.
    float output[kTileRows * C::kDimV];
  };

  struct alignas(16) Queries {
    char rows[C::kMostRows][C::kQueryPitch];
    float units[C::kMostRows];  // What scores lack after a conversion to fp16.
  };

  Stage stages[C::kWarps][C::kStages];
  int32_t keys[C::kWarps][C::kStages][kLanes];   // Of each row of a stage, or -1 for zeros.
  int64_t pages[C::kWarps][C::kStages][kLanes];  // For the tile that will use a stage next.
  Queries queries[C::kWarps];                    // One for each gang.
  RowTotal totals[C::kWarps][kTileRows];
  std::conditional_t<C::kTwins, ScoreMailbox<C::kTileKeys / 2>, char> mailboxes[C::kWarps];

  Item items[kRoundItems];
  TableRow table_rows[kRoundItems];
  MaskArrays masks;
  ParameterWarmer<C::kWarps> warmer;
};

template <class C>
using Shared = SharedMemory<typename C::Layout>;

}  // namespace attn::sm90::decode
