// A warp's two products, Q K^T and P V, for 16 rows and one tile.
//
// An FP8 tile is read as if it held 16-bit pairs, and widened to fp16 in registers. That permutes
// the head dimension: in each group of 16, a lane holds four neighbouring values of Q and of the
// output.
#pragma once

#include "kernels/sm90/common/rows.h"
#include "kernels/sm90/decode/config.h"

namespace attn::sm90::decode {

template <class C>
constexpr int kConvertedRows = 8 * kLanes / C::kDim;

// Rewrites the first kConvertedRows of `count` queries as fp16 in the permuted order, in place.
// `units` gets what their scores must be multiplied by.
template <class C>
ATTN_DEVICE void convert_queries(char (*rows)[C::kQueryPitch], float* units, int count,
                                 attn_dtype dtype) {
  constexpr int kRowLanes = C::kDim / 8;
  const int index = lane_id() / kRowLanes;
  const int part = lane_id() % kRowLanes;
  char* const row = rows[lesser(index, count - 1)];
  float q[8];
  if (dtype == ATTN_DTYPE_BF16) {
    load_values(row, ATTN_DTYPE_BF16, 8 * part, q);
  } else if (dtype == ATTN_DTYPE_F16) {
    load_values(row, ATTN_DTYPE_F16, 8 * part, q);
  } else {
    load_values(row, ATTN_DTYPE_E4M3, 8 * part, q);
  }
  float top = 0;
#pragma unroll
  for (int i = 0; i < 8; i += 2) top = fmaxf(top, fmaxf(fabsf(q[i]), fabsf(q[i + 1])));
#pragma unroll
  for (int bit = 1; bit < kRowLanes; bit *= 2) top = fmaxf(top, from_lane_xor(top, bit));
  const float gain = fp16_gain(top);
  __syncwarp();  // The whole row has been read.
  if (index >= count) return;
  const auto pair = [&](int i) { return pack<ATTN_DTYPE_F16>(q[i] * gain, q[i + 1] * gain); };
  char* const pairs = row + part / 2 * 32 + part % 2 * 8;
  store_as(pairs, uint2{pair(0), pair(4)});
  store_as(pairs + kChunk, uint2{pair(2), pair(6)});
  if (part == 0) units[index] = __fdividef(1, gain);
}

// `queries` is this lane's address for ldmatrix. Reading them for every tile spares 32 registers.
template <class C>
ATTN_DEVICE void find_scores(float (&s)[C::kTileKeys / 2], uint32_t queries, uint32_t k_tile) {
  // With few keys, odd steps go to a second accumulator, so that fewer wait on each other.
  constexpr bool kTwoChains = C::kTileKeys == 16;
  constexpr int kSteps = C::kFp8 ? 4 : 2;  // In four chunks of K.
  const typename C::Spot spot(k_tile, lane_id() % 8, lane_id() / 8);
  float odd[C::kTileKeys / 2] = {};
#pragma unroll
  for (int i = 0; i < C::kTileKeys / 2; ++i) s[i] = 0;
#pragma unroll
  for (int chunk = 0; chunk < C::kRowBytes / kChunk; chunk += 4) {
    uint32_t q[kSteps][4];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) load_tiles(q[i], queries + (chunk / 4 * kSteps + i) * 32);
#pragma unroll
    for (int j = 0; j < C::kTileKeys / 8; ++j) {
      uint32_t k[4];
      load_tiles(k, spot.plus(8 * j, chunk));
      if constexpr (C::kFp8) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint2 wide = widen(k[i]);
          mma<C::kMathType>(s + 4 * j, q[i], wide.x, wide.y);
        }
      } else {
        mma<C::kMathType>(s + 4 * j, q[0], k[0], k[1]);
        mma<C::kMathType>((kTwoChains ? odd : s) + 4 * j, q[1], k[2], k[3]);
      }
    }
  }
  if constexpr (kTwoChains) {
#pragma unroll
    for (int i = 0; i < C::kTileKeys / 2; ++i) s[i] += odd[i];
  }
}

// A tile of V. It reads the start at once, so that the softmax can hide that.
template <class C>
class Values {
 public:
  ATTN_DEVICE explicit Values(uint32_t tile) : spot_(tile, lane_id() % 16, lane_id() / 16) {
#pragma unroll
    for (int n = 0; n < kEarly; ++n) read(early_[n], n);
  }

  ATTN_DEVICE void add_to(float (&o)[C::kDim / 2], const uint32_t (&p)[C::kTileKeys / 16][4]) {
#pragma unroll
    for (int n = 0; n < kReads; ++n) {
      uint32_t (&v)[4] = early_[n % kEarly];
      if (n >= kEarly) read(v, n);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int chunk = n % kRowReads * 2 + i;
        if constexpr (C::kFp8) {
          // A register holds two values of each of two keys. Regroup it by value.
          const uint2 low = widen(__byte_perm(v[2 * i], 0, 0x3120));
          const uint2 high = widen(__byte_perm(v[2 * i + 1], 0, 0x3120));
          mma<C::kMathType>(o + 8 * chunk, p[n / kRowReads], low.x, high.x);
          mma<C::kMathType>(o + 8 * chunk + 4, p[n / kRowReads], low.y, high.y);
        } else {
          mma<C::kMathType>(o + 4 * chunk, p[n / kRowReads], v[2 * i], v[2 * i + 1]);
        }
      }
    }
  }

 private:
  static constexpr int kRowReads = C::kRowBytes / kChunk / 2;  // Each is of 16 keys.
  static constexpr int kReads = C::kTileKeys / 16 * kRowReads;
  static constexpr int kEarly = lesser(kReads, C::kFp8 ? 4 : 2);

  ATTN_DEVICE void read(uint32_t (&v)[4], int n) const {
    load_tiles_transposed(v, spot_.plus(n / kRowReads * 16, n % kRowReads * 2));
  }

  typename C::Spot spot_;
  uint32_t early_[kEarly][4];
};

// Where a value lies in a warp's scratch. Rows are rotated against bank conflicts.
template <class C>
ATTN_DEVICE int scratch_index(int row, int column) {
  return row * C::kDim + (column ^ ((row & 1) * 16 + (row & 2) * 4));
}

// Writes half h of the accumulator to the scratch, in the order of the head dimension.
template <class C>
ATTN_DEVICE void spill_row(float* scratch, const float (&o)[C::kDim / 2], int h) {
  const int row = lane_id() / 4 + 8 * h;
  const int t = lane_id() % 4;
#pragma unroll
  for (int j = 0; j < C::kDim / 8; j += C::kFp8 ? 2 : 1) {
    const float* v = o + 4 * j + 2 * h;
    // The rotation stays within 32 columns, and so needs only four addresses.
    float* part = scratch + j / 4 * 32;
    if constexpr (C::kFp8) {
      store_as(part + scratch_index<C>(row, j % 4 * 8 + 4 * t), Float4{v[0], v[4], v[1], v[5]});
    } else {
      store_as(part + scratch_index<C>(row, j % 4 * 8 + 2 * t), float2{v[0], v[1]});
    }
  }
}

}  // namespace attn::sm90::decode
