// What Hopper adds to the warp-level matrix instructions of kernels/common/ptx.h.
//
// A fragment of a [16, 8n] accumulator is a flat array: value 4j + 2h + i of lane l is row
// l / 4 + 8h, column 8j + 2(l % 4) + i. wgmma uses the same layout for each of its four warps.
#pragma once

#include "kernels/sm90/ptx/sync.h"

namespace attn::sm90 {

// The reverse of load_tiles.
ATTN_DEVICE void store_tiles(uint32_t address, const uint32_t (&tiles)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(tiles[0]), "r"(tiles[1]), "r"(tiles[2]), "r"(tiles[3])
               : "memory");
}

ATTN_DEVICE void store_tiles_transposed(uint32_t address, const uint32_t (&tiles)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(tiles[0]), "r"(tiles[1]), "r"(tiles[2]), "r"(tiles[3])
      : "memory");
}

// For pairs of fp16.
ATTN_DEVICE uint32_t multiply_halves(uint32_t a, uint32_t b) {
  uint32_t products;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(products) : "r"(a), "r"(b));
  return products;
}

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

// For pairs of bf16: the larger magnitudes, with any signs.
ATTN_DEVICE uint32_t larger_bf16(uint32_t a, uint32_t b) {
  uint32_t larger;
  asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  return larger;
}

// Turns an infinity into a NaN, which larger_bf16 passes over.
ATTN_DEVICE uint32_t finite_or_nan_bf16(uint32_t pair) {
  asm("fma.rn.bf16x2 %0, %0, %1, %0;" : "+r"(pair) : "r"(0));
  return pair;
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

ATTN_DEVICE uint4 widen(uint2 bytes) {
  const uint2 low = widen(bytes.x);
  const uint2 high = widen(bytes.y);
  return {low.x, low.y, high.x, high.y};
}

// PTX promises 11 bits, and Hopper gives over 16, which a soft cap needs.
ATTN_DEVICE float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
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
