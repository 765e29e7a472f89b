// The NVIDIA instructions that Wave32 is built on, for sm_80 and later.
#pragma once

#include "kernels/common/convert.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/common/ptx.h"

#include <bit>

namespace attn::portable {

struct Ptx {
  using Words = Packed<uint32_t, 4>;

  ATTN_DEVICE static uint32_t thread() { return threadIdx.x; }
  ATTN_DEVICE static int32_t block() { return static_cast<int32_t>(blockIdx.x); }
  ATTN_DEVICE static void barrier() { __syncthreads(); }
  ATTN_DEVICE static int32_t increment(int32_t* counter) { return atomicAdd(counter, 1); }
  ATTN_DEVICE static float divide(float a, float b) { return __fdividef(a, b); }

  // Only AMD needs this: NVIDIA's instructions read kernel arguments from constant memory.
  template <class T>
  ATTN_DEVICE static T reread(T value) {
    return value;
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

  ATTN_DEVICE static void prefetch(uint64_t line) {
    prefetch_line(std::bit_cast<const void*>(line));
  }

  ATTN_DEVICE static void cp_async(uint32_t offset, uint64_t source, bool read) {
    copy_chunk<true>(address(offset), std::bit_cast<const void*>(source), read);
  }

  ATTN_DEVICE static void commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

  template <int kPending>
  ATTN_DEVICE static void wait_group() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  }

  template <bool kTransposed>
  ATTN_DEVICE static Words ldmatrix(uint32_t offset) {
    Words tiles;
    if constexpr (kTransposed) {
      load_tiles_transposed(tiles.part, address(offset));
    } else {
      load_tiles(tiles.part, address(offset));
    }
    return tiles;
  }

  template <attn_dtype kType>
  ATTN_DEVICE static void mma(float& c0, float& c1, float& c2, float& c3, const Words& a,
                              uint32_t b0, uint32_t b1) {
    float d[4] = {c0, c1, c2, c3};
    attn::mma<kType>(d, a.part, b0, b1);
    c0 = d[0];
    c1 = d[1];
    c2 = d[2];
    c3 = d[3];
  }

  template <attn_dtype kType>
  ATTN_DEVICE static uint32_t pack(float low, float high) {
    return attn::pack<kType>(low, high);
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
  ATTN_DEVICE static uint32_t address(uint32_t offset) { return shared_address(shared()) + offset; }
};

}  // namespace attn::portable
