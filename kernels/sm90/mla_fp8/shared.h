// The variants of the FP8 MLA kernel, and their shared memory.
//
// key     A row of the cache, and so a row of the scores. A warp scores 16.
// column  One of the block's 16, 32 or 64 packed query rows, and so a column of the scores and the
// output. panel   64 neighbouring values of a key. unit    A power of two for each packed key. In
// it, the key's values are within fp16's range.
#pragma once

#include "kernels/common/packed_row.h"
#include "kernels/sm90/common/ring.h"
#include "kernels/sm90/common/scores.h"
#include "kernels/sm90/common/store.h"
#include "kernels/sm90/instance.h"
#include "kernels/sm90/mla/assignment.h"
#include "kernels/sm90/ptx/wgmma.h"

namespace attn::sm90::mla_fp8 {

using mla::Assignment;
using mla::kKeys;

constexpr int kPanelValues = 64;
constexpr int kComputeWarps = 8;
constexpr int kComputeThreads = kComputeWarps * kLanes;
constexpr int kBothGroups = 1;  // A named barrier. Each warpgroup's own follows.

template <int kLatentDim, Variant kVariant, int kColumnCount>
struct Config {
  static constexpr int kColumns = kColumnCount;
  static constexpr int kOwnColumns = kColumns / 4;  // Of a thread.
  static constexpr int kStages = kColumns == 16 ? 4 : 3;
  using Fragment = float[kColumns / 2];  // A warpgroup's 64 rows by the columns.
  using OwnColumns = float[kOwnColumns];

  static constexpr bool kSparse = kVariant >= Variant::kSparse;
  static constexpr bool kPacked = kVariant >= Variant::kPacked656;
  static constexpr bool kExponents = kVariant == Variant::kPacked584;
  ATTN_HD static constexpr PackedFormat format() {
    return packed_format(kExponents ? ATTN_ROW_PACKED_584 : ATTN_ROW_PACKED_656);
  }

  static constexpr int kDimQk = kLatentDim;
  static constexpr int kDimV = mla::dim_v_for(kDimQk);
  static constexpr int kPanels = kDimQk / kPanelValues;
  static constexpr int kCodes = kPacked ? format().codes : kDimQk;
  static constexpr int kCodePanels = kCodes / kPanelValues;
  static constexpr bool kHasWide = kCodes < kDimQk;  // A last panel in bf16.

  // A row in shared memory is as in the cache, with any scales that lie apart at its end. An odd
  // number of chunks keeps ldmatrix free of bank conflicts.
  static constexpr int kWideOffset = kPacked ? format().wide_offset() : kCodes;
  static constexpr int kRowBytes = kWideOffset + 2 * (kDimQk - kCodes);
  static constexpr int kScalesOffset = kExponents ? kRowBytes : kCodes;
  static constexpr int kRowStride = (kRowBytes / kChunk | 1) * kChunk;
};

// A value for each column, or key. Those in a thread's columns of a fragment lie together.
template <class T, int kCount>
class alignas(16) ByColumn {
 public:
  ATTN_DEVICE T& operator[](int column) {
    return values_[column % 8 / 2][column / 8 * 2 + column % 2];
  }

  ATTN_DEVICE const T* own() const { return values_[lane_id() % 4]; }

  ATTN_DEVICE void read(T (&all)[kCount / 4]) const {
    const T* const values = own();
#pragma unroll
    for (int first = 0; first < kCount / 4; first += kRun) {
      const auto run = load_as<Packed<T, kRun>>(values + first);
#pragma unroll
      for (int n = 0; n < kRun; ++n) all[first + n] = run.part[n];
    }
  }

 private:
  static constexpr int kRun = kChunk / sizeof(T);

  T values_[4][kCount / 4 + (kCount / kRun > 8 ? kRun : 0)];  // Padded against bank conflicts.
};

template <class C>
using Columns = ByColumn<float, C::kColumns>;

// Which of its thread's columns has value i of a fragment.
ATTN_DEVICE constexpr int column_at(int i) { return i / 4 * 2 + i % 2; }

// A tile of keys. The loader fills the first two members, and the warpgroup that scores it the
// rest.
template <class C>
struct Stage {
  alignas(16) char rows[kKeys][C::kRowStride];
  bool listed[kKeys];

  // For each group of values, the keys' scales in their units, as fp16.
  ByColumn<uint16_t, kKeys> factors[C::kDimV / C::format().group];
  Columns<C> rescales;  // For the output so far, if `raised`.
  bool raised;
};

template <class C>
struct Shared {
  using QueryTile = Tile<C::kColumns, 2 * C::kDimQk>;
  using WeightTile = Tile<kKeys, 2 * C::kColumns>;

  QueryTile q;
  WeightTile weights[C::kStages];
  Stage<C> stages[C::kStages];

  Columns<C> rates;  // Turn scores into logits to base 2.
  Columns<C> bases;  // The logit whose weight is 1.
  Columns<C> of_warps[kComputeWarps];
  Range visible[C::kSparse ? 1 : C::kColumns];
  uint32_t sinks[C::kColumns];
  EndedRow ends[C::kColumns];  // With no `values` for a column that has no row.

  Ring<C::kStages> ring;
  Barrier weighed[C::kStages];
  Assignment mine;
  Item loading[4];  // For each warp of the loader.
};

}  // namespace attn::sm90::mla_fp8
