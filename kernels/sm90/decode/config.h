// The shape of the decode kernel, and its shared memory.
#pragma once

#include "kernels/common/paging.h"
#include "kernels/sm90/common/ring.h"
#include "kernels/sm90/common/softmax.h"
#include "kernels/sm90/common/warmer.h"
#include "kernels/sm90/decode/shape.h"
#include "kernels/sm90/ptx/copy.h"

namespace attn::sm90::decode {

constexpr int kMaxGangs = 4;
constexpr int kQueryStages = 4;   // At most.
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
  static constexpr int kRoundItems = kFp8 && kDim > 64 ? 16 : kLanes;
  static constexpr int kQueryRows = 2 * kRows;
  static constexpr int kQueryPitch = 2 * kDim + kChunk;  // Padded against bank conflicts.

  static constexpr int kStreamThreads = kStreams * kLanes;
  static constexpr int kThreads = 2 * kStreamThreads;
  // With eight streams, this leaves room for a block of the finish kernel.
  static constexpr int kLaunchRegisters = kStreams == 8 ? 112 : 255;
  static constexpr int kLoaderRegisters = 56;
  static constexpr int kComputeRegisters = 168;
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
// round has many short ones, two or four gangs take them in turn.
template <class C>
struct Gang {
  int count;  // Of gangs.
  int size;
  int index;
  int rank;  // Of this stream in its gang.

  ATTN_DEVICE Gang(int gangs, int stream)
      : count(gangs),
        size(C::kStreams >> gangs / 2),
        index(stream * gangs / C::kStreams),
        rank(stream - index * size) {}

  ATTN_DEVICE int step_keys() const { return size * C::kTileKeys; }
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
  alignas(16) char queries[C::kQueryRows][C::kQueryPitch];
  float query_units[C::kQueryRows];
  RowTotal totals[C::kStreams][kTileRows];
  Stream streams[C::kStreams];
  Ring<kQueryStages>
      query_rings[2 * kMaxGangs - 1];  // For one gang, each of two, and each of four.

  ParameterWarmer warmer;
  Range items_left;  // From those of this round on.
  int gangs;
  int query_depth;
  Item items[C::kRoundItems];
  TableRow table_rows[C::kRoundItems];
  MaskArrays masks;
};

// One side's place in a gang's ring of queries. The ring is deeper where items have few rows.
template <class C>
class QueryRing {
 public:
  ATTN_DEVICE QueryRing(Shared<C>& shared, const Gang<C>& gang)
      : ring_(shared.query_rings[gang.count - 1 + gang.index]),
        depth_(uniform(shared.query_depth)),
        stage_rows_(C::kQueryRows >> (gang.count / 2 + depth_ / 2)),
        first_row_(gang.index * depth_ * stage_rows_) {}

  // Where the present stage starts in shared.queries.
  ATTN_DEVICE int first_row() const { return first_row_ + place_.stage * stage_rows_; }

  ATTN_DEVICE void wait_empty() { ring_.wait_empty(place_); }
  ATTN_DEVICE void wait_full() { ring_.wait_full(place_); }

  ATTN_DEVICE void publish_after_copies() {
    ring_.full[place_.stage].arrive_after_copies();
    advance();
  }

  ATTN_DEVICE void release() {
    ring_.empty[place_.stage].arrive_as_warp();
    advance();
  }

 private:
  ATTN_DEVICE void advance() {
    if (++place_.stage == depth_) place_ = {0, place_.lap ^ 1};
  }

  Ring<kQueryStages>& ring_;
  int depth_;
  int stage_rows_;
  int first_row_;
  Place<kQueryStages> place_;
};

}  // namespace attn::sm90::decode
