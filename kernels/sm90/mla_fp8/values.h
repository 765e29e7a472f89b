// A warp's eighth of the output's values, for all columns: V^T P.
#pragma once

#include "kernels/sm90/mla_fp8/shared.h"

namespace attn::sm90::mla_fp8 {

// Of each 32 values, a lane has four neighbours: its two rows of one product, and of the next.
template <class C>
class Outputs {
 public:
  static constexpr int kOwnValues = C::kDimV / kComputeWarps;
  static constexpr int kParts = kOwnValues / 16;

  ATTN_DEVICE explicit Outputs(int warp) : warp_(warp) {}

  // Calls visit(value, its number, which of the thread's columns has it).
  template <class Visitor>
  ATTN_DEVICE void for_each(const Visitor& visit) {
#pragma unroll
    for (int i = 0; i < kParts * C::kColumns / 2; ++i)
      visit(o_[i / (C::kColumns / 2)][i % (C::kColumns / 2)], i, column_at(i % (C::kColumns / 2)));
  }

  ATTN_DEVICE void rescale(const Columns<C>& rescales) {
    typename C::OwnColumns factors;
    rescales.read(factors);
    for_each([&](float& value, int, int n) { value *= factors[n]; });
  }

  // A step takes 32 values of 16 keys. It widens them while the products of the steps before run.
  ATTN_DEVICE void add(const Stage<C>& stage, Operand weights) {
    constexpr int kSteps = kKeys / 16 * kRuns;
    const int own = lane_id() / 4 * 4;
    const char* const rows = stage.rows[lane_id() % 4 * 2] + warp_ * kOwnValues + own;
    const uint16_t* const factors = stage.factors[warp_ * kOwnValues / C::format().group].own();
    Values values[kRunning];
    Codes codes[2];
    const auto keys_of = [&](int step) { return rows + step / kRuns * 16 * C::kRowStride; };
    const auto read = [&](int step) {
      Codes& next = codes[step % 2];
#pragma unroll
      for (int key = 0; key < 4; ++key)
        next.words[key] = load_as<uint32_t>(keys_of(step) + key_offset(key) + step % kRuns * 32);
      if constexpr (C::kPacked) {
        next.factors = step % kRuns == 0 ? load_as<uint2>(factors + step / kRuns * 4)
                                         : codes[1 - step % 2].factors;
      }
    };
    read(0);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Values& two = values[step % kRunning];
      if (step + 1 < kSteps) read(step + 1);
      if (step >= kRunning) {
        wgmma_wait<kRunning - 1>();
        pin(two);
      }
      if (C::kCodes < C::kDimV && warp_ == C::kCodePanels) {
        read_wide(keys_of(step) + own + step % kRuns * 64, two);
      } else {
        widen_codes(codes[step % 2], two);
      }
      pin(two);
      wgmma_begin();
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        wgmma<ATTN_DTYPE_F16, true>(o_[step % kRuns * 2 + n], two[n],
                                    weights + step / kRuns * 16 * kPanelRow, true);
      }
      wgmma_commit();
    }
    wgmma_wait<0>();
#pragma unroll
    for (Values& done : values) pin(done);
#pragma unroll
    for (typename C::Fragment& part : o_) pin(part);
  }

  ATTN_DEVICE void store(const EndedRow* ends, attn_dtype dtype) const {
    if (dtype == ATTN_DTYPE_F32) {
      store_as_type<ATTN_DTYPE_F32>(ends);
    } else if (dtype == ATTN_DTYPE_BF16) {
      store_as_type<ATTN_DTYPE_BF16>(ends);
    } else if (dtype == ATTN_DTYPE_F16) {
      store_as_type<ATTN_DTYPE_F16>(ends);
    } else {
      store_as_type<ATTN_DTYPE_E4M3>(ends);
    }
  }

 private:
  static constexpr int kRuns = kParts / 2;  // Of 32 values.
  static constexpr int kRunning = 2;
  using Values = uint32_t[2][4];

  // Of the lane's four keys of a step.
  struct Codes {
    uint32_t words[4];
    uint2 factors;
  };

  ATTN_DEVICE static constexpr int key_offset(int key) {
    return (key / 2 * 8 + key % 2) * C::kRowStride;
  }

  // A product wants each value of two neighbouring keys in one word.
  ATTN_DEVICE static void widen_codes(const Codes& codes, Values& values) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = i % 2 * 2;
      const uint2 pairs =
          widen(__byte_perm(codes.words[key], codes.words[key + 1], i < 2 ? 0x5140 : 0x7362));
      const uint32_t factor = key == 0 ? codes.factors.x : codes.factors.y;
      values[i / 2][key] = C::kPacked ? multiply_halves(pairs.x, factor) : pairs.x;
      values[i / 2][key + 1] = C::kPacked ? multiply_halves(pairs.y, factor) : pairs.y;
    }
  }

  // Keys has left these in fp16.
  ATTN_DEVICE static void read_wide(const char* first, Values& values) {
#pragma unroll
    for (int key = 0; key < 4; key += 2) {
      const auto even = load_as<Packed<uint32_t, 2>>(first + key_offset(key));
      const auto odd = load_as<Packed<uint32_t, 2>>(first + key_offset(key + 1));
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        values[n][key] = __byte_perm(even.part[n], odd.part[n], 0x5410);
        values[n][key + 1] = __byte_perm(even.part[n], odd.part[n], 0x7632);
      }
    }
  }

  template <attn_dtype kType>
  ATTN_DEVICE void store_as_type(const EndedRow* ends) const {
    constexpr int kBytes = dtype_bytes(kType);
    const int own = (warp_ * kOwnValues + lane_id() / 4 * 4) * kBytes;
    EndedRow own_ends[C::kOwnColumns];
#pragma unroll
    for (int n = 0; n < C::kOwnColumns; ++n)
      own_ends[n] = ends[first_column() + column_of(in_half(n, 0))];
#pragma unroll
    for (int n = 0; n < C::kOwnColumns; ++n) {
      const EndedRow& end = own_ends[n];
#pragma unroll
      for (int part = 0; part < kParts; part += 2) {
        const auto value = [&](int i) { return o_[part + i / 2][in_half(n, i % 2)] * end.factor; };
        Packed<uint32_t, kBytes> words;
        if constexpr (kType == ATTN_DTYPE_F32) {
          words = {bits_of(value(0)), bits_of(value(1)), bits_of(value(2)), bits_of(value(3))};
        } else if constexpr (is_fp8(kType)) {
          words = {pack<kType>(value(0), value(1)) | pack<kType>(value(2), value(3)) << 16};
        } else {
          words = {pack_output<kType>(value(0), value(1)), pack_output<kType>(value(2), value(3))};
        }
        if (end.values == nullptr) continue;
        char* const target = end.values + own + 16 * part * kBytes;
        __builtin_assume(__isGlobal(target));
        store_as(target, words);
      }
    }
  }

  int warp_;
  typename C::Fragment o_[kParts] = {};
};

// What common/long_sum.h does for rows.
template <class C>
class LongSum {
 public:
  static constexpr int kTiles = 1024;

  ATTN_DEVICE void rescale(const Columns<C>& rescales) {
#pragma unroll 1
    for (int i = 0; i < kValues; ++i) saved_[i] *= rescales.own()[column_at(i % (C::kColumns / 2))];
  }

  // Adds the output to the sum. The last time, the sum then becomes the output.
  ATTN_DEVICE void take(Outputs<C>& o, bool is_first, bool is_last) {
    volatile float taken[kValues];
    o.for_each([&](float& value, int i, int) { taken[i] = value; });
#pragma unroll 1
    for (int i = 0; i < kValues; ++i) {
      saved_[i] = is_first ? taken[i] : saved_[i] + taken[i];
      taken[i] = is_last ? saved_[i] : 0;
    }
    o.for_each([&](float& value, int i, int) { value = taken[i]; });
  }

 private:
  static constexpr int kValues = Outputs<C>::kParts * C::kColumns / 2;

  float saved_[kValues];  // Only rolled loops use it, which keeps it out of the registers.
};

}  // namespace attn::sm90::mla_fp8
