// A warp's 16 keys of a tile, and their scores: K Q^T.
#pragma once

#include "kernels/sm90/common/narrow.h"
#include "kernels/sm90/mla_fp8/shared.h"

namespace attn::sm90::mla_fp8 {

// A lane has keys l / 4 and l / 4 + 8 of them.
template <class C>
class Keys {
 public:
  ATTN_DEVICE static int key(int warp, int h) { return 16 * warp + lane_id() / 4 + 8 * h; }

  ATTN_DEVICE Keys(Stage<C>& stage, int warp)
      : stage_(stage),
        first_key_(key(warp, 0)),
        own_(lane_id() % 4),
        codes_(shared_address(stage.rows[16 * warp + lane_id() % 16]) + lane_id() / 16 * kChunk) {}

  // Returns one over the unit of each of the lane's keys. It widens 32 values at a step, while the
  // products of the steps before run. A read of shared memory queues behind those, so it reads
  // ahead.
  ATTN_DEVICE float2 score(Operand queries, typename C::Fragment& s) {
    constexpr int kWideSteps = C::kHasWide ? 2 : 0;
    constexpr int kSteps = C::kCodes / 32;
    Values values[kRunning];
    Codes codes[kAhead + 1];
    const auto issue = [&](int turn) {
      const int step = turn < kWideSteps ? kSteps + turn : turn - kWideSteps;
      const Operand q = queries + (step / 2 * Shared<C>::QueryTile::kPanelBytes + step % 2 * 64);
      pin(values[turn % kRunning]);
      wgmma_begin();
      wgmma<ATTN_DTYPE_F16, false>(s, values[turn % kRunning][0], q, turn > 0);
      wgmma<ATTN_DTYPE_F16, false>(s, values[turn % kRunning][1], q + 32, true);
      wgmma_commit();
    };
    const auto read = [&](int step) { load_tiles(codes[step % (kAhead + 1)], codes_ + 32 * step); };
#pragma unroll
    for (int step = 0; step < kAhead; ++step) read(step);
    float2 gains{1, 1};
    if constexpr (C::kPacked) gains = choose_units(values);
#pragma unroll
    for (int turn = 0; turn < kWideSteps; ++turn) issue(turn);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int turn = kWideSteps + step;
      if (step + kAhead < kSteps) read(step + kAhead);
      if (turn >= kRunning) {
        wgmma_wait<kRunning - 1>();
        pin(values[turn % kRunning]);
      }
      widen_step(step, codes[step % (kAhead + 1)], values[turn % kRunning]);
      issue(turn);
    }
    wgmma_wait<0>();
#pragma unroll
    for (Values& done : values) pin(done);
    pin(s);
    return gains;
  }

 private:
  static constexpr int kRunning = 3;
  static constexpr int kAhead = 2;
  using Values = uint32_t[2][4];
  using Codes = uint32_t[4];
  static constexpr int kGroupPanels = C::format().group / kPanelValues;

  ATTN_DEVICE char* row(int h) const { return stage_.rows[first_key_ + 8 * h]; }
  ATTN_DEVICE char* wide_at(int h, int i) const {
    return row(h) + C::kWideOffset + 32 * i + 8 * own_;
  }

  // Also gives any panel of bf16 values, in those units.
  ATTN_DEVICE float2 choose_units(Values* wide) {
    constexpr float kCodeGain = 256;  // A code is under twice this.
    const float2 scales[] = {read_scales(0), read_scales(1)};
    uint2 values[2][4];
    uint32_t tops[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      tops[h] = pack<ATTN_DTYPE_BF16>(scales[h].x * kCodeGain, scales[h].y * kCodeGain);
#pragma unroll
      for (int i = 0; i < 4 && C::kHasWide; ++i) {
        values[h][i] = load_as<uint2>(wide_at(h, i));
        tops[h] = larger_bf16(tops[h], larger_bf16(values[h][i].x, values[h][i].y));
      }
    }
    const float gains[] = {fp16_gain<4>(tops[0]), fp16_gain<4>(tops[1])};
    const uint32_t own[] = {pack<ATTN_DTYPE_F16>(scales[0].x * gains[0], scales[1].x * gains[1]),
                            pack<ATTN_DTYPE_F16>(scales[0].y * gains[0], scales[1].y * gains[1])};
#pragma unroll
    for (int panel = 0; panel < C::kCodePanels; panel += kGroupPanels)
      factors_[panel / kGroupPanels] = __shfl_sync(kAllLanes, own[panel % 2], panel / 2, 4);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int n = 0; n < 2; n += kGroupPanels) {
        stage_.factors[(2 * own_ + n) / kGroupPanels][first_key_ + 8 * h] =
            static_cast<uint16_t>(own[n] >> 16 * h);
      }
#pragma unroll
      for (int i = 0; i < 4 && C::kHasWide; ++i) {
        const uint4 pairs = as_fp16({values[h][i].x, values[h][i].y}, ATTN_DTYPE_BF16, gains[h]);
        wide[i / 2][i % 2][h] = pairs.x, wide[i / 2][i % 2][2 + h] = pairs.y;
        if constexpr (C::kCodes < C::kDimV) store_as(wide_at(h, i), uint2{pairs.x, pairs.y});
      }
    }
    return {gains[0], gains[1]};
  }

  // Lane l of four has those of panels 2l and 2l + 1.
  ATTN_DEVICE float2 read_scales(int h) const {
    if constexpr (!C::kExponents) {
      const auto scale = load_as<float>(row(h) + C::kScalesOffset + 4 * own_);
      return {scale, scale};
    }
    const uint32_t bytes = load_as<uint16_t>(row(h) + C::kScalesOffset + 2 * own_);
    return {float_from_bits((bytes & 0xFF) << 23),
            2 * own_ + 1 < C::kCodePanels ? float_from_bits(bytes >> 8 << 23) : 0};
  }

  ATTN_DEVICE void widen_step(int step, const Codes& codes, Values& values) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const uint32_t factor = C::kPacked ? twice(factors_[step / 2 / kGroupPanels], h) : 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 pairs = widen(codes[2 * i + h]);
        values[i][h] = C::kPacked ? multiply_halves(pairs.x, factor) : pairs.x;
        values[i][2 + h] = C::kPacked ? multiply_halves(pairs.y, factor) : pairs.y;
      }
    }
  }

  // Half h of a pair in both halves, which costs a multiplication nothing.
  ATTN_DEVICE static uint32_t twice(uint32_t pair, int h) {
    if (h == 0) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {a, a}; }" : "+r"(pair));
    if (h == 1) asm("{ .reg .b16 a, b; mov.b32 {a, b}, %0; mov.b32 %0, {b, b}; }" : "+r"(pair));
    return pair;
  }

  Stage<C>& stage_;
  int first_key_;
  int own_;                                 // Of the four lanes that share those keys.
  uint32_t codes_;                          // What this lane gives ldmatrix.
  uint32_t factors_[C::format().groups()];  // The scales of both keys, in their units.
};

}  // namespace attn::sm90::mla_fp8
