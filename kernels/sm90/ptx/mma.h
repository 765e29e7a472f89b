// Warp-level matrix instructions, and the conversions that feed them.
//
// A fragment of a [16, 8n] accumulator is a flat array: value 4j + 2h + i of lane l is row
// l / 4 + 8h, column 8j + 2(l % 4) + i. wgmma uses the same layout for each of its four warps.
#pragma once

#include "attn/attn.h"
#include "kernels/sm90/ptx/sync.h"

namespace attn::sm90 {

// Four 8x8 tiles of 16-bit values. Lane l gives the address of row l % 8 of tile l / 8.
ATTN_DEVICE void load_tiles(uint32_t (&tiles)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(address)
               : "memory");
}

ATTN_DEVICE void load_tiles_transposed(uint32_t (&tiles)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(tiles[0]), "=r"(tiles[1]), "=r"(tiles[2]), "=r"(tiles[3])
               : "r"(address)
               : "memory");
}

// The reverse of load_tiles.
ATTN_DEVICE void store_tiles(uint32_t address, const uint32_t (&tiles)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(tiles[0]), "r"(tiles[1]), "r"(tiles[2]), "r"(tiles[3])
               : "memory");
}

// d[16, 8] += a[16, 16] * b[16, 8]
template <attn_dtype kType>
ATTN_DEVICE void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define ATTN_MMA(TYPES)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == ATTN_DTYPE_BF16) {
    ATTN_MMA("bf16.bf16");
  } else {
    ATTN_MMA("f16.f16");
  }
#undef ATTN_MMA
}

// Two values in one register, the first in its low bits.
template <attn_dtype kType>
ATTN_DEVICE uint32_t pack(float first, float second) {
  uint32_t pair;
  if constexpr (kType == ATTN_DTYPE_BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else if constexpr (kType == ATTN_DTYPE_F16) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    uint16_t bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bytes) : "f"(first), "f"(second));
    pair = bytes;
  }
  return pair;
}

// For pairs of fp16.
ATTN_DEVICE uint32_t add_halves(uint32_t a, uint32_t b) {
  uint32_t sums;
  asm("add.f16x2 %0, %1, %2;" : "=r"(sums) : "r"(a), "r"(b));
  return sums;
}

ATTN_DEVICE float sum_of_halves(uint32_t pair) {
  float low;
  float high;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(low), "=f"(high)
      : "r"(pair));
  return low + high;
}

// Four e4m3 values as two pairs of fp16, exactly.
ATTN_DEVICE uint2 widen(uint32_t bytes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(bytes));
  return pairs;
}

// Over the four lanes that share an accumulator row.
ATTN_DEVICE float row_max(float x) {
  x = fmaxf(x, from_lane_xor(x, 1));
  return fmaxf(x, from_lane_xor(x, 2));
}

ATTN_DEVICE float row_sum(float x) {
  x += from_lane_xor(x, 1);
  return x + from_lane_xor(x, 2);
}

}  // namespace attn::sm90
