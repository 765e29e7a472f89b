// Prepares one chunk for one value head.
//
// The product of two tokens needs the decays between them, and a quotient of running products could
// overflow. So pairs are taken in four levels, by the highest bit in which their numbers differ. At
// each level a token decays up to, or on from, the middle of its aligned group of 2, 4, 8 or 16,
// and one matrix product gives all of the level's pairs.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/portable/recur/block.h"
#include "kernels/portable/recur/chunks/chunk.h"
#include "kernels/recur/convolution.h"

namespace attn::recur {

template <class Wave>
class Preparer {
 public:
  ATTN_DEVICE Preparer(const RunParams& p, const Request& request, int32_t head, int32_t n)
      : p_(p),
        request_(request),
        head_(head),
        first_(n * kChunkTokens),
        tokens_(lesser(request.tokens - first_, kChunkTokens)),
        chunk_(*reinterpret_cast<Chunk*>(chunk_at(p, request, head, n))),
        shared_(*reinterpret_cast<Shared*>(Wave::shared())) {}

  ATTN_DEVICE void run() const {
    if (warp() < kGateWarp) {
      read_inputs(static_cast<Input>(warp()));
    } else {
      read_gates();
    }
    __syncthreads();
    multiply_own_pairs();
    decay_rows();
    __syncthreads();
    ATTN_ROLLED
    for (int level = thread() / Wave::kLanes; level < kLevels;
         level += kPrepareThreads / Wave::kLanes)
      multiply_pairs(level);
    __syncthreads();
    if (thread() < kChunkTokens) solve();
    if (warp() == 1 && lane() < kChunkTokens) store_column(1, shared_.q_by_k, lane());
    if (thread() == 2 * kLanes) summarise();
  }

 private:
  static constexpr int kLevels = 4;
  static constexpr int kGateWarp = 3;
  static constexpr int kChannels = kChunkDim / kLanes;  // Of a lane, as it reads.
  using Square = float[kChunkTokens][kChunkTokens];

  struct Shared {
    union {
      float rows[3][kChunkTokens][kChunkDim];   // q, k, and the decays in the place of v.
      char levels[2][kLevels][kHeadTileBytes];  // q and k.
    };
    Square k_by_k;  // Below the diagonal.
    Square q_by_k;  // On it too.
    float beta[kChunkTokens];
    float checks[4];  // A warp's is NaN if it has met a value that is not finite.
    float largest_v;
  };
  static_assert(sizeof(Shared) <= kPrepareSharedBytes);

  ATTN_DEVICE static int thread() { return static_cast<int>(threadIdx.x); }
  ATTN_DEVICE static int warp() { return thread() / kLanes; }
  ATTN_DEVICE static int lane() { return thread() % kLanes; }

  ATTN_DEVICE static char* element(char* tile, int token, int channel) {
    return tile + HeadTile{}.at(token, channel / 8) + channel % 8 * 2;
  }

  // Tokens past the request's end repeat its last.
  ATTN_DEVICE void fetch(const Channels& channels,
                         Packed<uint16_t, kChannels> (&stored)[kChunkTokens]) const {
    ATTN_UNROLLED
    for (int t = 0; t < kChunkTokens; ++t)
      stored[t] =
          load_as<Packed<uint16_t, kChannels>>(channels.at(first_ + lesser(t, tokens_ - 1)));
  }

  ATTN_DEVICE void widen(const Packed<uint16_t, kChannels>& stored,
                         float (&values)[kChannels]) const {
    const bool is_bf16 = p_.problem.dtype == ATTN_DTYPE_BF16;
    for (int n = 0; n < kChannels; ++n)
      values[n] = is_bf16 ? bf16_to_float(stored.part[n]) : f16_to_float(stored.part[n]);
  }

  ATTN_DEVICE void read_inputs(Input input) const {
    const int32_t head = input == Input::kV ? head_ : p_.problem.group.quotient(head_);
    const Channels channels = channels_of(p_, request_, input, head, lane() * kChannels);
    Packed<uint16_t, kChannels> stored[kChunkTokens];
    fetch(channels, stored);
    Convolution<kChannels> convolution;
    if (p_.problem.convolves && first_ > 0) {
      convolution.start_at(p_, channels, first_);
    } else if (p_.problem.convolves) {
      convolution.start(p_, request_, channels);
    }
    float check = 0;
    float largest = 0;
    ATTN_UNROLLED
    for (int t = 0; t < kChunkTokens; ++t) {
      float values[kChannels];
      widen(stored[t], values);
      if (p_.problem.convolves) convolution.advance(values);
      if (input == Input::kV) {
        for (const float value : values) {
          check = fmaf(value, 0, check);
          largest = fmaxf(largest, fmaf(value, 0, fabsf(value)));
        }
        store_floats(element(chunk_.v, t, lane() * kChannels),
                     p_.problem.dtype == ATTN_DTYPE_BF16 ? ATTN_DTYPE_BF16 : ATTN_DTYPE_F16,
                     values);
        continue;
      }
      float squares = 0;
      for (const float value : values) squares = fmaf(value, value, squares);
      const float unit = inverse_norm(p_.problem, sum_over_lanes<kLanes>(squares));
      for (float& value : values) value *= unit;
      check = fmaf(squares, 0, check);
      store_values(shared_.rows[warp()][t], ATTN_DTYPE_F32, lane() * kChannels, values);
    }
    note(check);
    if (input != Input::kV) return;
    for (int other = kLanes / 2; other > 0; other /= 2)
      largest = fmaxf(largest, from_lane_xor(largest, other));
    if (lane() == 0) shared_.largest_v = largest;
  }

  // Tokens past the request's end neither decay nor write.
  ATTN_DEVICE void read_gates() const {
    const Problem& problem = p_.problem;
    const int own = lane() % kChunkTokens;
    const int32_t row = request_.begin + first_ + lesser(own, tokens_ - 1);
    const float beta = own < tokens_ ? sigmoid(load_float(p_.b.at(row, head_), problem.dtype)) : 0;
    const float rate = rough_exp(load_float(p_.a_log.at(head_), p_.a_log.dtype));
    if (lane() < kChunkTokens) shared_.beta[own] = chunk_.beta[own] = beta;
    float check = beta * 0;
    const auto store = [&](int t, float (&decays)[kChannels]) {
      for (float& decay : decays) {
        decay = t < tokens_ ? decay : 1;
        check = fmaf(decay, 0, check);
      }
      store_values(shared_.rows[2][t], ATTN_DTYPE_F32, lane() * kChannels, decays);
    };
    if (problem.channel_gates) {
      Packed<uint16_t, kChannels> stored[kChunkTokens];
      fetch({p_.a.at(request_.begin, head_) + lane() * kChannels * 2, p_.a.token_stride}, stored);
      Stored<kChannels> stored_biases;
      stored_biases.load(p_.dt_bias.at(head_ * kChunkDim + lane() * kChannels), p_.dt_bias.dtype);
      float biases[kChannels];
      stored_biases.widen(p_.dt_bias.dtype, biases);
      ATTN_UNROLLED
      for (int t = 0; t < kChunkTokens; ++t) {
        float decays[kChannels];
        widen(stored[t], decays);
        for (int n = 0; n < kChannels; ++n)
          decays[n] = decay_of(problem, rate, decays[n] + biases[n]);
        store(t, decays);
      }
    } else {
      const float bias = load_float(p_.dt_bias.at(head_), p_.dt_bias.dtype);
      const float decay =
          decay_of(problem, rate, load_float(p_.a.at(row, head_), problem.dtype) + bias);
      ATTN_ROLLED
      for (int t = 0; t < kChunkTokens; ++t) {
        const float all = from_lane(decay, t);
        float decays[kChannels] = {all, all, all, all};
        store(t, decays);
      }
    }
    note(check);
  }

  ATTN_DEVICE void note(float check) const {
    check = sum_over_lanes<kLanes>(check);
    if (lane() == 0) shared_.checks[warp()] = check;
  }

  // Each token's q by its own k. Eight threads share one.
  ATTN_DEVICE void multiply_own_pairs() const {
    const int t = thread() / 8;
    float sum = 0;
    ATTN_UNROLLED
    for (int first = 0; first < kChunkDim; first += 32) {
      const int channel = first + thread() % 8 * 4;
      const Float4 q = load4(shared_.rows[0][t], ATTN_DTYPE_F32, channel);
      const Float4 k = load4(shared_.rows[1][t], ATTN_DTYPE_F32, channel);
      sum += q.x * k.x + q.y * k.y + q.z * k.z + q.w * k.w;
    }
    sum = sum_over_lanes<8>(sum);
    if (thread() % 8 == 0) shared_.q_by_k[t][t] = sum;
  }

  // A thread takes two channels of q or of k.
  ATTN_DEVICE void decay_rows() const {
    const int is_k = thread() / (kChunkDim / 2);
    const int channel = thread() % (kChunkDim / 2) * 2;
    float rows[kChunkTokens][2];
    float decays[kChunkTokens][2];
    ATTN_UNROLLED
    for (int t = 0; t < kChunkTokens; ++t) {
      load_values(shared_.rows[is_k][t], ATTN_DTYPE_F32, channel, rows[t]);
      load_values(shared_.rows[2][t], ATTN_DTYPE_F32, channel, decays[t]);
    }
    __syncthreads();  // The levels take the place of the rows.

    float factors[2] = {};
    const auto store = [&](char* tile, int t) {
      const float values[2] = {rows[t][0] * factors[0], rows[t][1] * factors[1]};
      store_values(element(tile, t, channel), ATTN_DTYPE_F16, 0, values);
    };
    // Tokens take the decays within their aligned run. These store those whose bit `run` is `side`,
    // or is 0.
    const auto decay_from_start = [&](char* tile, int run, int side) {
      ATTN_UNROLLED
      for (int t = 0; t < kChunkTokens; ++t) {
        if ((t & run) != side) continue;
        for (int n = 0; n < 2; ++n) factors[n] = decays[t][n] * (t % run == 0 ? 1 : factors[n]);
        store(tile, t);
      }
    };
    const auto decay_to_end = [&](char* tile, int run) {
      ATTN_UNROLLED
      for (int t = kChunkTokens - 1; t >= 0; --t) {
        if ((t & run) != 0) continue;
        if (t % run == run - 1) factors[0] = factors[1] = 1;
        store(tile, t);
        for (int n = 0; n < 2; ++n) factors[n] *= decays[t][n];
      }
    };
    // No pair takes its q from the first half of a group, so those rows may hold anything.
    ATTN_UNROLLED
    for (int level = 0; level < kLevels; ++level) {
      decay_from_start(shared_.levels[is_k][level], 1 << level, 1 << level);
      if (is_k != 0) decay_to_end(shared_.levels[is_k][level], 1 << level);
    }
    decay_from_start(is_k != 0 ? chunk_.decayed_k : chunk_.decayed_q, kChunkTokens, 0);
    if (is_k != 0) {
      decay_to_end(chunk_.lasting_k, kChunkTokens);
    } else {
      store_values(chunk_.decay, ATTN_DTYPE_F32, channel, factors);
    }
  }

  ATTN_DEVICE void multiply_pairs(int level) const {
    const HeadTile q{static_cast<uint32_t>(level * kHeadTileBytes)};
    const HeadTile k = q.from(kLevels * kChunkTokens);
    float by_q[Wave::kLaneRows][4] = {};
    float by_k[Wave::kLaneRows][4] = {};
    ATTN_UNROLLED
    for (int i = 0; i < kChunkDim / portable::kFragment; ++i) {
      const auto earlier = Wave::load_keys(k, i);
      Wave::multiply(by_q, Wave::load_queries(q, i), earlier);
      Wave::multiply(by_k, Wave::load_queries(k, i), earlier);
    }
    ATTN_UNROLLED
    for (int i = 0; i < 4 * Wave::kLaneRows; ++i) {
      const int t = Wave::row(i / 4);
      const int s = Wave::column(i % 4);
      if (s >= t || (t ^ s) >> level != 1) continue;
      shared_.q_by_k[t][s] = by_q[i / 4][i % 4];
      shared_.k_by_k[t][s] = by_k[i / 4][i % 4];
    }
  }

  ATTN_DEVICE void store_pair(int fragment, int t, int s, float value) const {
    const uint32_t offset = PairTile{}.at(t, 2 * fragment + s / 8) + s % 8 * 2;
    store_as(chunk_.pairs + offset, float_to_f16(s <= t ? value : 0));
  }

  ATTN_DEVICE void store_column(int fragment, const Square& square, int s) const {
    ATTN_UNROLLED
    for (int t = 0; t < kChunkTokens; ++t) store_pair(fragment, t, s, square[t][s]);
  }

  // Inverts 1 + diag(beta) k_by_k, with a thread for each column.
  ATTN_DEVICE void solve() const {
    float column[kChunkTokens];
    ATTN_UNROLLED
    for (int t = 0; t < kChunkTokens; ++t) {
      float sum = 0;
      ATTN_UNROLLED
      for (int s = 0; s < t; ++s) sum = fmaf(shared_.k_by_k[t][s], column[s], sum);
      column[t] = (t == thread() ? 1.0F : 0.0F) - shared_.beta[t] * sum;
      store_pair(0, t, thread(), column[t]);
    }
  }

  ATTN_DEVICE void summarise() const {
    float sum = 0;
    for (const float beta : shared_.beta) sum += fmaxf(beta, 0);
    chunk_.beta_sum = sum;
    chunk_.largest_v = shared_.largest_v;
    const float check = shared_.checks[1] + shared_.checks[2] + shared_.checks[kGateWarp];
    chunk_.has_nan = check == 0 ? 0 : 1;  // A NaN in q stays in its own token's output anyway.
  }

  const RunParams& p_;
  const Request& request_;
  int32_t head_;
  int32_t first_;  // Among the request's tokens.
  int32_t tokens_;
  Chunk& chunk_;
  Shared& shared_;
};

// Blocks take places of chunks along x, and value heads along y.
template <class Wave>
__global__ void __launch_bounds__(kPrepareThreads, Wave::kLanes == 32 ? 4 : 1)
    prepare_chunks_kernel(const ATTN_GRID_CONSTANT RunParams p) {
  const auto place = static_cast<int32_t>(blockIdx.x);
  const int32_t r = p.workspace.chunk_owners[place];
  const bool is_served = r >= 0 && r < served_requests(p, *p.workspace.header);
  const Entry entry = is_served ? p.workspace.entries[r] : Entry{};
  wait_for_prior_kernel();
  allow_next_kernel();
  const Request request = read_request(p, r, entry);
  const int32_t n = place - chunks_before(request.begin);
  if (is_chunked(p, request) && n >= 0 && n * kChunkTokens < request.tokens)
    Preparer<Wave>(p, request, static_cast<int32_t>(blockIdx.y), n).run();
}

}  // namespace attn::recur
