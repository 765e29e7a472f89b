// Warpgroup matrix instructions over tiles in shared memory.
//
// A tile is made of panels. A panel holds 128 bytes of each row, and chunk c of row r lies at chunk
// c ^ (r % 8): the 128-byte swizzle of TMA and wgmma.
#pragma once

#include "attn/attn.h"
#include "kernels/sm90/ptx/sync.h"

namespace attn::sm90 {

constexpr int kPanelRow = 128;  // Bytes.

template <int kRowCount, int kRowBytes>
struct alignas(1024) Tile {
  static constexpr int kRows = kRowCount;
  static constexpr int kPanels = ceil_div(kRowBytes, kPanelRow);
  static constexpr int kPanelBytes = kRows * kPanelRow;

  // Where a row's 16-byte chunk lies.
  ATTN_DEVICE static int offset(int row, int chunk) {
    return chunk / 8 * kPanelBytes + row * kPanelRow + ((chunk ^ row) & 7) * 16;
  }

  char bytes[kPanels * kPanelBytes];
};

// A wgmma descriptor for a tile, or for a part of it that starts on a multiple of 8 rows.
class Operand {
 public:
  template <class TileType>
  ATTN_DEVICE explicit Operand(const TileType& tile)
      : low_((shared_address(&tile) & kAddressMask) >> 4 | TileType::kPanelBytes >> 4 << 16) {}

  ATTN_DEVICE Operand operator+(int bytes) const {
    Operand moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  // The high word says: 1024 bytes from one group of 8 rows to the next, and the 128-byte swizzle.
  ATTN_DEVICE uint64_t descriptor() const { return uint64_t{1024 >> 4 | 1 << 30} << 32 | low_; }

 private:
  // In a cluster, the bits above these name the block.
  static constexpr uint32_t kAddressMask = 0x3FFFF;

  uint32_t low_;  // The address, and the distance between panels, both over 16.
};

// Orders this thread's register accesses before the wgmmas that follow.
ATTN_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

ATTN_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending committed groups still run.
template <int kPending>
ATTN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// For each width N there are two functions, with A in registers or in shared memory:
//   wgmma<kType, kRowsAreK>(d, a, b, accumulate):  d[64, N] (+)= a[64, 32 bytes] * b
// B's rows in its tile are N, or with kRowsAreK (16-bit types only) the summed dimension. Inline
// assembly must spell out every operand, hence the macros.

// clang-format off
#define ATTN_EIGHT(i) \
  "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
  "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define ATTN_D8 ATTN_EIGHT(0)
#define ATTN_D16 ATTN_D8, ATTN_EIGHT(8)
#define ATTN_D24 ATTN_D16, ATTN_EIGHT(16)
#define ATTN_D32 ATTN_D24, ATTN_EIGHT(24)
#define ATTN_D40 ATTN_D32, ATTN_EIGHT(32)
#define ATTN_D48 ATTN_D40, ATTN_EIGHT(40)
#define ATTN_D64 ATTN_D48, ATTN_EIGHT(48), ATTN_EIGHT(56)
#define ATTN_D80 ATTN_D64, ATTN_EIGHT(64), ATTN_EIGHT(72)
#define ATTN_D128 ATTN_D80, ATTN_EIGHT(80), ATTN_EIGHT(88), ATTN_EIGHT(96), ATTN_EIGHT(104), ATTN_EIGHT(112), \
  ATTN_EIGHT(120)
#define ATTN_NAMES8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define ATTN_NAMES16 ATTN_NAMES8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define ATTN_NAMES24 ATTN_NAMES16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define ATTN_NAMES32 ATTN_NAMES24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define ATTN_NAMES40 ATTN_NAMES32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define ATTN_NAMES48 ATTN_NAMES40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define ATTN_NAMES64 ATTN_NAMES48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define ATTN_NAMES80 ATTN_NAMES64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define ATTN_NAMES128 ATTN_NAMES80 ",%80,%81,%82,%83,%84,%85,%86,%87" \
  ",%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103" \
  ",%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119" \
  ",%120,%121,%122,%123,%124,%125,%126,%127"

#define ATTN_WGMMA_ASM(N, V, KIND, FLAG, OPERANDS, ...) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #FLAG ", 0;" \
               " wgmma.mma_async.sync.aligned.m64n" #N KIND " {" ATTN_NAMES##V "}, " OPERANDS "; }" \
               : ATTN_D##V : "r"(accumulate ? 1 : 0), "n"(kRowsAreK ? 1 : 0), "l"(b.descriptor()), \
                 __VA_ARGS__)

#define ATTN_WGMMA_BODY(N, V, FLAG, OPERANDS, LAYOUT, ...) \
  if constexpr (kType == ATTN_DTYPE_BF16) { \
    ATTN_WGMMA_ASM(N, V, "k16.f32.bf16.bf16", FLAG, OPERANDS LAYOUT, __VA_ARGS__); \
  } else if constexpr (kType == ATTN_DTYPE_F16) { \
    ATTN_WGMMA_ASM(N, V, "k16.f32.f16.f16", FLAG, OPERANDS LAYOUT, __VA_ARGS__); \
  } else { \
    ATTN_WGMMA_ASM(N, V, "k32.f32.e4m3.e4m3", FLAG, OPERANDS, __VA_ARGS__); \
  }

// V is N / 2, and the rest are the operand numbers that follow it.
#define ATTN_WGMMA(N, V, LAYOUT, B, A0, A1, A2, A3) \
  template <attn_dtype kType, bool kRowsAreK> \
  ATTN_DEVICE void wgmma(float (&d)[V], const uint32_t (&a)[4], Operand b, bool accumulate) { \
    ATTN_WGMMA_BODY(N, V, V, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p, 1, 1", \
                    ", %" #LAYOUT, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])) \
  } \
  template <attn_dtype kType, bool kRowsAreK> \
  ATTN_DEVICE void wgmma(float (&d)[V], Operand a, Operand b, bool accumulate) { \
    ATTN_WGMMA_BODY(N, V, V, "%" #A0 ", %" #B ", p, 1, 1", ", 0, %" #LAYOUT, "l"(a.descriptor())) \
  }

ATTN_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
ATTN_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
ATTN_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
ATTN_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
ATTN_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
ATTN_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
ATTN_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
ATTN_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
ATTN_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace attn::sm90
