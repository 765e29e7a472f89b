// The NVIDIA instructions that Wave32 is built on, for sm_80 and later.
#pragma once

#include "kernels/common/convert.h"

namespace attn::portable {

struct Ptx {
  using Words = Packed<uint32_t, 4>;

  ATTN_DEVICE static uint32_t thread() { return threadIdx.x; }
  ATTN_DEVICE static int32_t block() { return static_cast<int32_t>(blockIdx.x); }
  ATTN_DEVICE static void barrier() { __syncthreads(); }
  ATTN_DEVICE static int32_t increment(int32_t* counter) { return atomicAdd(counter, 1); }
  ATTN_DEVICE static float divide(float a, float b) { return __fdividef(a, b); }

  // Instructions read kernel arguments in place.
  template <class Params>
  ATTN_DEVICE static const Params* reread(const Params* params) {
    return params;
  }

  ATTN_DEVICE static char* shared() {
    extern __shared__ __align__(128) char portable_shared[];
    return portable_shared;
  }

  ATTN_DEVICE static uint32_t shuffle(uint32_t word, uint32_t lane) {
    return __shfl_sync(~0U, word, static_cast<int>(lane));
  }

  // Tells the compiler that all lanes have the same word.
  ATTN_DEVICE static uint32_t uniform(uint32_t word) { return shuffle(word, 0); }

  ATTN_DEVICE static bool any(bool holds) { return __any_sync(~0U, holds) != 0; }

  // A barrier for this wave's lanes alone.
  ATTN_DEVICE static void wave_barrier() { __syncwarp(); }

  // Brings a line into L2. It is only a hint, so the line may still be being written.
  ATTN_DEVICE static void prefetch(uint64_t line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
  }

  // Copies 16 bytes, or writes as many zeros without reading `source`.
  ATTN_DEVICE static void cp_async(uint32_t offset, uint64_t source, bool read) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address(offset)),
                 "l"(source), "r"(read ? 16 : 0)
                 : "memory");
  }

  ATTN_DEVICE static void commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

  template <int kPending>
  ATTN_DEVICE static void wait_group() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  }

  // Four 8 x 8 matrices. Lane l gives row l % 8 of matrix l / 8.
  template <bool kTransposed>
  ATTN_DEVICE static Words ldmatrix(uint32_t offset) {
    Words w;
    if constexpr (kTransposed) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w.part[0]), "=r"(w.part[1]), "=r"(w.part[2]), "=r"(w.part[3])
                   : "r"(address(offset)));
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w.part[0]), "=r"(w.part[1]), "=r"(w.part[2]), "=r"(w.part[3])
                   : "r"(address(offset)));
    }
    return w;
  }

  // m16n8k16, accumulating in place.
  template <attn_dtype kType>
  ATTN_DEVICE static void mma(float& c0, float& c1, float& c2, float& c3, const Words& a,
                              uint32_t b0, uint32_t b1) {
    if constexpr (kType == ATTN_DTYPE_BF16) {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
          : "r"(a.part[0]), "r"(a.part[1]), "r"(a.part[2]), "r"(a.part[3]), "r"(b0), "r"(b1));
    } else {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
          : "r"(a.part[0]), "r"(a.part[1]), "r"(a.part[2]), "r"(a.part[3]), "r"(b0), "r"(b1));
    }
  }

  template <attn_dtype kType>
  ATTN_DEVICE static uint32_t pack(float low, float high) {
    uint32_t pair;
    if constexpr (kType == ATTN_DTYPE_BF16) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }

  // Keeps subnormals.
  template <attn_dtype kType>
  ATTN_DEVICE static uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    uint32_t pair;
    if constexpr (kType == ATTN_DTYPE_BF16) {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000U));
    } else {
      asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    }
    return pair;
  }

  // Byte i of the result is byte `selector`'s nibble i of `word`, or zero for nibble 4.
  ATTN_DEVICE static uint32_t permute(uint32_t word, uint32_t selector) {
    return __byte_perm(word, 0, selector);
  }

 private:
  ATTN_DEVICE static uint32_t address(uint32_t offset) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(shared())) + offset;
  }
};

}  // namespace attn::portable
