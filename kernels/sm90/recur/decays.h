// A warp applies a chunk's decays to its normed q and k, and multiplies each token by the keys up
// to its own. Gates are logarithms to base 2.
#pragma once

#include "kernels/recur/gates.h"
#include "kernels/sm90/recur/chunk.h"

namespace attn::recur::sm90 {

// Rows are the later tokens. Only those with a column's token before them count, and for q its own.
struct Pairs {
  Sums q_by_k;
  Sums k_by_k;
};

// A head's gates, to within a thousandth of each.
class Gates {
 public:
  ATTN_DEVICE Gates(const RunParams& p, int head) : bounded_(p.problem.gate_bound > 0) {
    const float rate = rough_exp(load_float(p.a_log.at(head), p.a_log.dtype));
    inner_ = bounded_ ? -rate * kLog2OfE : kLog2OfE;
    outer_ = bounded_ ? -p.problem.gate_bound * kLog2OfE : -rate;
  }

  // Turns each a + dt_bias into its gate.
  template <int kCount>
  ATTN_DEVICE void apply(float (&values)[kCount]) const {
    if (bounded_) {
#pragma unroll
      for (float& x : values) x = rough_ratio(outer_, 1 + exp2f(x * inner_));
      return;
    }
#pragma unroll
    for (float& x : values) {
      const float small = exp2f(-fabsf(x * inner_));
      x = outer_ *
          (fmaxf(x * inner_, 0) + (small < 0x1p-10F ? small * inner_ : __log2f(1 + small)));
    }
  }

 private:
  bool bounded_;
  float inner_;
  float outer_;
};

ATTN_DEVICE float decay_by(float gates) { return decay_by_gate(gates / kLog2OfE); }

ATTN_DEVICE uint32_t decays_by(float first, float second) {
  return pack<ATTN_DTYPE_F16>(exp2f(first), exp2f(second));
}

// With one gate for the head, the decays between two tokens are a factor of their product. Lanes t
// and t + 16 give that of token t.
ATTN_DEVICE Pairs decay_heads(Chunk& chunk, float gate) {
  constexpr float kLeastGate = -64;  // Less would leave too few bits of the later ones in a sum.
  float through = gate < kLeastGate ? kLeastGate : gate;
#pragma unroll
  for (int step = 1; step < kChunkTokens; step *= 2) {
    const float before = __shfl_up_sync(kAllLanes, through, step, kChunkTokens);
    if (lane_id() % kChunkTokens >= step) through += before;
  }
  const float total = from_lane(through, kChunkTokens - 1);
  if (lane_id() == 0) chunk.decay[0][0].x = decay_by(total);
  const float own[] = {from_lane(through, row_token(0)), from_lane(through, row_token(2))};
  uint32_t before[2];
  uint32_t after[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    before[h] = decays_by(own[h], own[h]);
    after[h] = decays_by(total - own[h], total - own[h]);
  }

  Pairs pairs{};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    Fragment k;
    Fragment q;
    Fragment lasting;
    load_tiles(k.words, chunk.fragment_at(kDecayedK, step));
    load_tiles(q.words, chunk.fragment_at(kDecayedQ, step));
    multiply(pairs.q_by_k, q, k);
    multiply(pairs.k_by_k, k, k);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      lasting.words[n] = multiply_halves(k.words[n], after[n % 2]);
      k.words[n] = multiply_halves(k.words[n], before[n % 2]);
      q.words[n] = multiply_halves(q.words[n], before[n % 2]);
    }
    store_tiles(chunk.fragment_at(kDecayedK, step), k.words);
    store_tiles(chunk.fragment_at(kDecayedQ, step), q.words);
    store_tiles(chunk.fragment_at(kLastingK, step), lasting.words);
  }
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const float between = exp2f(own[e / 2 % 2] - from_lane(through, column_token(e)));
    pairs.q_by_k[e] *= between;
    pairs.k_by_k[e] *= between;
  }
  return pairs;
}

// With a gate for each channel, the decays belong inside the product, where a quotient of running
// products could overflow. So runs of 1, 2, 4 and 8 tokens merge in turn. Before each merge, q and
// k hold the decays from their run's start, and `lasting` those to its end, so that one product
// gives all pairs between the two runs.
class ChannelDecays {
 public:
  // `tokens` are left in the request.
  ATTN_DEVICE Pairs run(Chunk& chunk, const Gates& gates, const float* biases, int tokens) {
    float4 kept{};
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
      Fragment a;
      load_tiles(a.words, chunk.fragment_at(kLastingK, step));
      load_tiles(k_.words, chunk.fragment_at(kDecayedK, step));
      load_tiles(q_.words, chunk.fragment_at(kDecayedQ, step));
      Sums g;
#pragma unroll
      for (int e = 0; e < 8; ++e)
        g[e] = bf16_at(a.words, e) + biases[16 * step + e / 4 * 8 + lane_id() % 4 * 2 + e % 2];
      gates.apply(g);
      if (tokens < kChunkTokens) {
#pragma unroll
        for (int e = 0; e < 8; ++e) g[e] = row_token(e) < tokens ? g[e] : 0;
      }
      merge_own_tokens(g);
#pragma unroll
      for (int level = 0; level < kLevels; ++level) merge_lanes(level);
      store_tiles(chunk.fragment_at(kDecayedK, step), k_.words);
      store_tiles(chunk.fragment_at(kDecayedQ, step), q_.words);
      store_tiles(chunk.fragment_at(kLastingK, step), lasting_.words);
      if (step == lane_id() / 4) kept = {totals_[0], totals_[1], totals_[2], totals_[3]};
    }
    chunk.decay[lane_id() / 4][lane_id() % 4] = {decay_by(kept.x), decay_by(kept.y),
                                                 decay_by(kept.z), decay_by(kept.w)};
    return gathered();
  }

 private:
  static constexpr int kLevels = 3;  // Of merges between lanes.

  ATTN_DEVICE void merge_own_tokens(const Sums& g) {
    multiply(own_, q_, k_);
    uint32_t odd[4];  // The odd token's q and k.
    lasting_ = k_;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* gates = g + 4 * half;
      uint32_t* const q = q_.words + 2 * half;
      uint32_t* const k = k_.words + 2 * half;
      const uint32_t first = decays_by(gates[0], gates[1]);
      const uint32_t second = decays_by(gates[2], gates[3]);
      odd[2 * half] = q[1] = multiply_halves(q[1], second);
      odd[2 * half + 1] = k[1] = multiply_halves(k[1], second);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        q[h] = multiply_halves(q[h], first);
        k[h] = multiply_halves(k[h], first);
        totals_[2 * half + h] = gates[h] + gates[2 + h];
      }
      seconds_[half] = second;
    }
    mma<ATTN_DTYPE_F16>(neighbours_, odd, lasting_.words[0], lasting_.words[2]);
#pragma unroll
    for (int half = 0; half < 2; ++half)
      lasting_.words[2 * half] = multiply_halves(lasting_.words[2 * half], seconds_[half]);
  }

  ATTN_DEVICE void merge_lanes(int level) {
    constexpr uint32_t kOnes = 0x3C003C00;
    multiply(levels_[level].q_by_k, q_, lasting_);
    multiply(levels_[level].k_by_k, k_, lasting_);
    const bool is_later = (lane_id() & 4 << level) != 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* const totals = totals_ + 2 * half;
      const float others[] = {from_lane_xor(totals[0], 4 << level),
                              from_lane_xor(totals[1], 4 << level)};
      totals[0] += others[0], totals[1] += others[1];
      const uint32_t decays = decays_by(others[0], others[1]);
#pragma unroll
      for (int n = 2 * half; n < 2 * half + 2; ++n) {
        q_.words[n] = multiply_halves(q_.words[n], is_later ? decays : kOnes);
        k_.words[n] = multiply_halves(k_.words[n], is_later ? decays : kOnes);
        lasting_.words[n] = multiply_halves(lasting_.words[n], is_later ? kOnes : decays);
      }
    }
  }

  // Each pair is in the product of the merge that brought its tokens together.
  ATTN_DEVICE Pairs gathered() const {
    Pairs pairs;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const bool is_own = e / 2 % 2 == e / 4;
      pairs.q_by_k[e] = is_own ? own_[e] : neighbours_[e % 2];
      pairs.k_by_k[e] = neighbours_[2 + e % 2];
#pragma unroll
      for (int level = 0; level < kLevels; ++level) {
        if ((row_token(e) ^ column_token(e)) < 2 << level) continue;
        pairs.q_by_k[e] = levels_[level].q_by_k[e];
        pairs.k_by_k[e] = levels_[level].k_by_k[e];
      }
    }
    return pairs;
  }

  Fragment q_;
  Fragment k_;
  Fragment lasting_;
  uint32_t seconds_[2];
  float totals_[4];  // The gates of the lane's run, for its channels.

  Sums own_ = {};             // Each token's q by its own k.
  float neighbours_[4] = {};  // An odd token's q, and its k, by the key before.
  Pairs levels_[kLevels] = {};
};

}  // namespace attn::recur::sm90
