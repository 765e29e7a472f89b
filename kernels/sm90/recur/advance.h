// An advancing warp takes 16 rows of a state through the prepared chunks. It keeps them in its
// registers, as the sums of its warpgroup's products.
#pragma once

#include "kernels/common/stored.h"
#include "kernels/sm90/ptx/cluster.h"
#include "kernels/sm90/recur/chunk.h"

namespace attn::recur::sm90 {

template <bool kChannelGates>
class Advancer {
 public:
  ATTN_DEVICE Advancer(const RunParams& p, Shared& shared, int head, int warp)
      : p_(p), shared_(shared), head_(head), warp_(warp) {
    const int lane = lane_id();
    columns_ = lane % 4;
    if (lane < (has_helpers() ? kHelpers : 1))
      release_ = in_block(has_helpers() ? 1 + lane : 0, shared.ring.empty[0].address());
    own_values_ = Chunk::Rows::offset(kValues + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
  }

  ATTN_DEVICE void serve(const Request& request) {
    load_state(request);
    const int token = token_in(lane_id() / 2);
    char* out = p_.out.at(request.begin + token, head_) + (2 * warp_ + lane_id() % 2) * kChunk;
    int needed = await_chunk();
#pragma unroll 1
    for (int left = uniform(request.tokens); left > 0; left -= kChunkTokens) {
      if (needed > exponent_) change_unit(needed);
      Chunk& chunk = shared_.chunks[place_.stage];
      const bool made_it = has_helpers() && place_.lap == lane_id();
      const uint32_t used = release_ + (made_it ? kToFull : 0) + 8 * place_.stage;
      place_.advance();
      const uint4 values = take(chunk, [&] {
        if (left > kChunkTokens) needed = await_chunk();
        settle(needed);
      });
      if (token < left) store_as(out, values);
      out += kChunkTokens * p_.out.token_stride;
      wgmma_wait<0>();
      pin(state_);
      __syncwarp();
      arrive_at(used, release_ != 0);
    }
    const float unit = power_of_two(exponent_);
    for_each_pair(request, [&](char* stored, attn_dtype dtype, const float* values) {
      const float real[] = {values[0] * unit, values[1] * unit};
      store_floats(stored, dtype, real);
    });
  }

 private:
  static constexpr int kLongestBits = 12;  // A row's length in units, with room for a chunk's sums.
  static constexpr int kLastExponent = 120;

  static constexpr int kToFull = -kStages * int{sizeof(Barrier)};  // From a stage's `empty`.

  // Returns the exponent that it needs.
  ATTN_DEVICE int await_chunk() {
    shared_.ring.wait_full(place_);
    const Growth growth = shared_.chunks[place_.stage].growth;
    bound_ = {bound_.length + growth.length, bound_.square + growth.square};
    return needed_exponent();
  }

  ATTN_DEVICE static float power_of_two(int exponent) {
    return float_from_bits(static_cast<uint32_t>(greater(exponent + 127, 0)) << 23);
  }

  ATTN_DEVICE static int exponent_of(double x) { return (__double2hiint(x) >> 20) - 1023; }

  // Calls visit(place in the slot, its type, values) for each two neighbouring values of the lane.
  template <class Visitor>
  ATTN_DEVICE void for_each_pair(const Request& request, const Visitor& visit) {
    const int first = (16 * warp_ + lane_id() / 4) * kChunkDim + lane_id() % 4 * 2;
    const auto as = [&](attn_dtype dtype) {
      char* const own = p_.state.recurrent.at(request.slot, head_) + first * float_bytes(dtype);
#pragma unroll
      for (int n = 0; n < kChunkDim / 4; ++n)
        visit(own + (n % 2 * 8 * kChunkDim + n / 2 * 8) * float_bytes(dtype), dtype,
              state_ + 2 * n);
    };
    if (p_.problem.state_dtype == ATTN_DTYPE_F32) {
      as(ATTN_DTYPE_F32);
    } else {
      as(ATTN_DTYPE_BF16);
    }
  }

  ATTN_DEVICE void load_state(const Request& request) {
#pragma unroll
    for (float& value : state_) value = 0;
    if (!request.is_new) {
      for_each_pair(request, [&](const char* stored, attn_dtype dtype, float* values) {
        Stored<2> pair;
        pair.load(stored, dtype);
        pair.widen(dtype, reinterpret_cast<float (&)[2]>(*values));
      });
    }
    float largest = 0;  // Of those that are finite.
#pragma unroll
    for (const float value : state_) largest = fmaxf(largest, fmaf(value, 0, fabsf(value)));
    constexpr double kRootOfDim = 11.32;
    const double length =
        kRootOfDim * float_from_bits(__reduce_max_sync(kAllLanes, bits_of(largest)));
    bound_ = {length, length * length};
    exponent_ = 0;
    change_unit(needed_exponent());
  }

  ATTN_DEVICE int needed_exponent() const {
    const int bits = lesser(exponent_of(bound_.length), exponent_of(bound_.square) >> 1);
    return clamped(bits - kLongestBits, -kLastExponent, kLastExponent);
  }

  ATTN_DEVICE void change_unit(int exponent) {
    const float ratio = power_of_two(exponent_ - exponent);
#pragma unroll
    for (float& value : state_) value *= ratio;
    exponent_ = exponent;
  }

  // Leaves the product that updates the state running. Returns eight outputs of one token.
  // It calls `meanwhile` while its first products run.
  template <class Meanwhile>
  ATTN_DEVICE uint4 take(Chunk& chunk, const Meanwhile& meanwhile) {
    float recalled[16];  // By k, and then by q.
    float* const out = recalled + 8;
    uint32_t rows[kSteps][4];
#pragma unroll
    for (int n = 0; n < 4 * kSteps; ++n)
      rows[n / 4][n % 4] = pack<ATTN_DTYPE_F16>(state_[2 * n], state_[2 * n + 1]);
    const Operand tile(chunk.rows);
    pin(rows);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      wgmma<ATTN_DTYPE_F16, false>(recalled, rows[i],
                                   tile + (i / 4 * Chunk::Rows::kPanelBytes + i % 4 * 32), i > 0);
    }
    wgmma_commit();

    const uint32_t own_values = shared_address(&chunk.rows) + own_values_;
    Fragment v;
    load_tiles_transposed(v.words, own_values);
    const float per_unit = power_of_two(-exponent_);
    const auto beta = [&](int e) { return chunk.beta[e / 4 * 8 + columns_ * 2 + e % 2]; };
    const float betas[] = {beta(0), beta(1), beta(4), beta(5)};
    Sums lacking;
#pragma unroll
    for (int e = 0; e < 8; ++e)
      lacking[e] = betas[e / 4 * 2 + e % 2] * per_unit * bf16_at(v.words, e);
    meanwhile();
    wgmma_wait<0>();
    pin(recalled);
    pin(rows);
    const Fragment solve = chunk.solve[lane_id()];
#pragma unroll
    for (int e = 0; e < 8; ++e) lacking[e] -= betas[e / 4 * 2 + e % 2] * recalled[e];

    const Fragment q_by_k = chunk.q_by_k[lane_id()];
    Sums writes = {};
    multiply(writes, narrowed(lacking), solve);
    decay_state(chunk);  // Not sooner: ptxas lets no code touch it while any wgmma runs.
    Fragment u = narrowed(writes);
    const float check = ((lacking[0] + lacking[1]) + (lacking[2] + lacking[3])) +
                        ((lacking[4] + lacking[5]) + (lacking[6] + lacking[7]));
    Sums added = {};
    if (__all_sync(kAllLanes, isfinite(check))) {
      multiply(added, u, q_by_k);
    } else {
      u = spoil(chunk, lacking, added);
    }
    pin(state_);
    wgmma_begin();
    wgmma<ATTN_DTYPE_F16, true>(state_, u.words, tile + kLastingK * kPanelRow, true);
    wgmma_commit();

    const float factor = p_.problem.scale * power_of_two(exponent_);
#pragma unroll
    for (int e = 0; e < 8; ++e) added[e] = (added[e] + out[e]) * factor;
    store_tiles_transposed(own_values, narrowed<ATTN_DTYPE_BF16>(added).words);
    __syncwarp();
    const int lane = lane_id();
    return load_as<uint4>(chunk.rows.bytes +
                          Chunk::Rows::offset(kValues + lane / 2, 2 * warp_ + lane % 2));
  }

  ATTN_DEVICE void decay_state(const Chunk& chunk) {
    const float all = kChannelGates ? 1 : chunk.decay[0][0].x;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const float4 own = kChannelGates ? chunk.decay[step][columns_] : float4{all, all, all, all};
      const float decays[] = {own.x, own.y, own.z, own.w};
#pragma unroll
      for (int e = 0; e < 8; ++e) state_[8 * step + e] *= decays[e / 4 * 2 + e % 2];
    }
  }

  // Where a token of a row is not finite, a product would pass that on to earlier ones too. This
  // leaves it and the later ones out, and then makes their writes and outputs NaN.
  ATTN_DEVICE static Fragment spoil(const Chunk& chunk, Sums& lacking, Sums& added) {
    float first[] = {-kChunkTokens, -kChunkTokens};  // Negated, for row_max.
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      float& own = first[e / 2 % 2];
      if (!isfinite(lacking[e])) own = fmaxf(own, static_cast<float>(-column_token(e)));
    }
    const int spoilt[] = {-static_cast<int>(row_max(first[0])),
                          -static_cast<int>(row_max(first[1]))};
    const auto replace = [&](Sums& values, float value) {
#pragma unroll
      for (int e = 0; e < 8; ++e)
        values[e] = column_token(e) >= spoilt[e / 2 % 2] ? value : values[e];
    };
    replace(lacking, 0);
    Sums writes = {};
    multiply(writes, narrowed(lacking), chunk.solve[lane_id()]);
    multiply(added, narrowed(writes), chunk.q_by_k[lane_id()]);
    replace(added, NAN);
    replace(writes, NAN);
    return narrowed(writes);
  }

  const RunParams& p_;
  Shared& shared_;
  int head_;
  int warp_;
  int columns_;     // Which of a fragment's the lane has.
  int own_values_;  // Where it has ldmatrix read the warp's part of v, which the output replaces.
  Place<kStages> place_;
  uint32_t release_ = 0;  // The first `empty` barrier of the block that this lane tells, if any.

  // In units of 2^exponent_, which keep every row within fp16's range.
  float state_[kChunkDim / 2];
  int exponent_;
  Growth bound_;  // On each row so far.
};

}  // namespace attn::recur::sm90
