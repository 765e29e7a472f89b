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
class Queries {
 public:
  // Reads the first `count` rows at `rows`. The others repeat the last.
  ATTN_DEVICE void load(const char (*rows)[C::kQueryPitch], int count, attn_dtype dtype) {
    if constexpr (!C::kFp8) {
      const uint32_t address =
          shared_address(rows[lesser(lane_id() % 16, count - 1)]) + lane_id() / 16 * kChunk;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) load_tiles(operands_[step], address + step * 32);
    } else if (dtype == ATTN_DTYPE_BF16) {
      load_as_fp16<ATTN_DTYPE_BF16>(rows, count);
    } else if (dtype == ATTN_DTYPE_F16) {
      load_as_fp16<ATTN_DTYPE_F16>(rows, count);
    } else {
      load_as_fp16<ATTN_DTYPE_E4M3>(rows, count);
    }
  }

  // What the scores of half h must be multiplied by.
  ATTN_DEVICE float unit(int h) const { return C::kFp8 ? unit_[h] : 1.0F; }

  ATTN_DEVICE void multiply(float (&s)[C::kTileKeys / 2], uint32_t k_tile) const {
    // With few keys, odd steps go to a second accumulator, so that fewer wait on each other.
    constexpr bool kTwoChains = C::kTileKeys == 16;
    const typename C::Spot spot(k_tile, lane_id() % 8, lane_id() / 8);
    float odd[C::kTileKeys / 2] = {};
#pragma unroll
    for (int i = 0; i < C::kTileKeys / 2; ++i) s[i] = 0;
#pragma unroll
    for (int chunk = 0; chunk < C::kRowBytes / kChunk; chunk += 4) {
#pragma unroll
      for (int j = 0; j < C::kTileKeys / 8; ++j) {
        uint32_t k[4];
        load_tiles(k, spot.plus(8 * j, chunk));
        if constexpr (C::kFp8) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const uint2 wide = widen(k[i]);
            mma<C::kMathType>(s + 4 * j, operands_[chunk + i], wide.x, wide.y);
          }
        } else {
          mma<C::kMathType>(s + 4 * j, operands_[chunk / 2], k[0], k[1]);
          mma<C::kMathType>((kTwoChains ? odd : s) + 4 * j, operands_[chunk / 2 + 1], k[2], k[3]);
        }
      }
    }
    if constexpr (kTwoChains) {
#pragma unroll
      for (int i = 0; i < C::kTileKeys / 2; ++i) s[i] += odd[i];
    }
  }

 private:
  static constexpr int kSteps = C::kDim / 16;

  template <attn_dtype kType>
  ATTN_DEVICE void load_as_fp16(const char (*rows)[C::kQueryPitch], int count) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const char* row = rows[lesser(lane_id() / 4 + 8 * h, count - 1)];
      const auto values = [&](int step) {
        return load4(row, kType, 16 * step + lane_id() % 4 * 4);
      };
      float gain = 1;
      if constexpr (kType == ATTN_DTYPE_BF16) {
        float top = 0;
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          const Float4 q = values(step);
          top = fmaxf(top, fmaxf(fmaxf(fabsf(q.x), fabsf(q.y)), fmaxf(fabsf(q.z), fabsf(q.w))));
        }
        gain = fp16_gain(row_max(top));
      }
      unit_[h] = __fdividef(1, gain);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const Float4 q = values(step);
        operands_[step][h] = pack<ATTN_DTYPE_F16>(q.x * gain, q.y * gain);
        operands_[step][2 + h] = pack<ATTN_DTYPE_F16>(q.z * gain, q.w * gain);
      }
    }
  }

  uint32_t operands_[kSteps][4];
  float unit_[2];
};

template <class C>
ATTN_DEVICE void add_values(float (&o)[C::kDim / 2], const float (&weights)[C::kTileKeys / 2],
                            uint32_t v_tile) {
  const typename C::Spot spot(v_tile, lane_id() % 16, lane_id() / 16);
  uint32_t p[C::kTileKeys / 16][4];
  pack_operands<C::kMathType>(p, weights);
#pragma unroll
  for (int step = 0; step < C::kTileKeys / 16; ++step) {
#pragma unroll
    for (int chunk = 0; chunk < C::kRowBytes / kChunk; chunk += 2) {
      uint32_t v[4];
      load_tiles_transposed(v, spot.plus(16 * step, chunk));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if constexpr (C::kFp8) {
          // A register holds two values of each of two keys. Regroup it by value.
          const uint2 low = widen(__byte_perm(v[2 * i], 0, 0x3120));
          const uint2 high = widen(__byte_perm(v[2 * i + 1], 0, 0x3120));
          mma<C::kMathType>(o + 8 * (chunk + i), p[step], low.x, high.x);
          mma<C::kMathType>(o + 8 * (chunk + i) + 4, p[step], low.y, high.y);
        } else {
          mma<C::kMathType>(o + 4 * (chunk + i), p[step], v[2 * i], v[2 * i + 1]);
        }
      }
    }
  }
}

// Where a value lies in a warp's scratch. Rows are rotated against bank conflicts.
template <class C>
ATTN_DEVICE int scratch_index(int row, int column) {
  return row * C::kDim + (column ^ row % 4 * 8);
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
