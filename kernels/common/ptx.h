// The NVIDIA instructions that both the Hopper and the portable kernels use, for sm_80 and later.
#pragma once

#include "attn/attn.h"
#include "kernels/common/hd.h"

namespace attn {

constexpr int kChunk = 16;  // Bytes in one cp.async, and in one row of an ldmatrix tile.

ATTN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Copies a chunk, or writes zeros without touching `source`. kWholeLine brings the 128 bytes around
// it into L2.
template <bool kWholeLine = false>
ATTN_DEVICE void copy_chunk(uint32_t target, const void* source, bool real) {
  if constexpr (kWholeLine) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "r"(real ? kChunk : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                 "r"(real ? kChunk : 0)
                 : "memory");
  }
}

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

// Two values in one register, the first in its low bits. FP8 needs sm_89.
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

}  // namespace attn
