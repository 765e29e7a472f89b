// The causal convolution of some neighbouring channels over one request, and its state.
#pragma once

#include "kernels/common/stored.h"
#include "kernels/recur/gates.h"
#include "kernels/recur/request.h"

namespace attn::recur {

// Where neighbouring channels of q, k or v lie.
struct Channels {
  const char* inputs = nullptr;  // At the request's first token.
  int64_t token_stride = 0;
  int32_t first = 0;  // Among all of the convolution's.

  ATTN_HD const char* at(int32_t token) const {
    return inputs + static_cast<uint32_t>(token) * token_stride;
  }
};

enum class Input : uint8_t { kQ, kK, kV };

// From value `d` of a head on.
ATTN_HD Channels channels_of(const RunParams& p, const Request& request, Input input, int32_t head,
                             int32_t d) {
  const Problem& problem = p.problem;
  Rows rows = p.q;
  int32_t first = head * problem.dim_k;
  if (input == Input::kK) {
    rows = p.k;
    first += problem.first_k_channel();
  } else if (input == Input::kV) {
    rows = p.v;
    first = problem.first_v_channel() + head * problem.dim_v;
  }
  return {rows.at(request.begin, head) + d * float_bytes(problem.dtype), rows.token_stride,
          first + d};
}

template <int kCount>
class Convolution {
 public:
  using Row = float[kCount];

  // What it needs to start, on its way from memory.
  struct Fetched {
    Stored<kCount * kConvWidth> weights;
    Stored<1> history[kConvHistory][kCount];

    ATTN_HD void load(const RunParams& p, const Request& request, const Channels& channels) {
      weights.load(p.conv_weight.at(channels.first * kConvWidth), p.conv_weight.dtype);
      if (request.is_new) return;
      for (int i = 0; i < kConvHistory; ++i) {
        for (int n = 0; n < kCount; ++n)
          history[i][n].load(old_input(p, request, channels, i, n), p.problem.dtype);
      }
    }
  };

  ATTN_HD void start(const RunParams& p, const Fetched& fetched) {
    fetched.weights.widen(p.conv_weight.dtype, weights_);
    for (int i = 0; i < kConvHistory; ++i) {
      for (int n = 0; n < kCount; ++n)
        history_[i][n] = fetched.history[i][n].first(p.problem.dtype);
    }
  }

  ATTN_HD void start(const RunParams& p, const Request& request, const Channels& channels) {
    Fetched fetched;
    fetched.load(p, request, channels);
    start(p, fetched);
  }

  // Starts inside the request, at least kConvHistory tokens after its first.
  ATTN_HD void start_at(const RunParams& p, const Channels& channels, int32_t token) {
    Stored<kCount * kConvWidth> weights;
    weights.load(p.conv_weight.at(channels.first * kConvWidth), p.conv_weight.dtype);
    for (int i = 0; i < kConvHistory; ++i) {
      Stored<kCount> stored;
      stored.load(channels.at(token - kConvHistory + i), p.problem.dtype);
      stored.widen(p.problem.dtype, history_[i]);
    }
    weights.widen(p.conv_weight.dtype, weights_);
  }

  // Replaces the next token's inputs by its outputs.
  ATTN_HD void advance(Row& values) {
    for (int n = 0; n < kCount; ++n) {
      const float* weights = &weights_[n * kConvWidth];
      float sum = weights[kConvHistory] * values[n];
      for (int i = 0; i < kConvHistory; ++i) {
        sum = fmaf(weights[i], history_[i][n], sum);
        history_[i][n] = i + 1 < kConvHistory ? history_[i + 1][n] : values[n];
      }
      values[n] = silu(sum);
    }
  }

  // Makes `token` the last that it has seen, for another branch of a tree.
  ATTN_HD void return_to(const RunParams& p, const Request& request, const Channels& channels,
                         int32_t token) {
    for (int i = kConvHistory - 1; i >= 0; --i) {
      load_input(p, request, channels, token, history_[i]);
      token = parent_of(p, request, token);
    }
  }

  // Stores the last inputs that it has seen.
  ATTN_HD void store(const RunParams& p, const StateView& state, int32_t slot,
                     const Channels& channels) const {
    for (int i = 0; i < kConvHistory; ++i) store_row(p, state, slot, i, channels, history_[i]);
  }

  // Updates the request's own slot, after its last token. Nothing else may still read those rows.
  ATTN_HD void finish(const RunParams& p, const Request& request, const Channels& channels) const {
    if (!request.is_draft) store(p, p.state, request.conv_slot, channels);
    if (!request.is_draft || p.drafts_apart) return;
    // Rows t to t + 2 become the history after token t. Old rows only move down.
    ATTN_ROLLED
    for (int32_t token = 1 - kConvHistory; token < request.tokens; ++token) {
      Row values;
      load_input(p, request, channels, token, values);
      store_row(p, p.state, request.conv_slot, token + kConvHistory - 1, channels, values);
    }
  }

 private:
  ATTN_HD static const char* old_input(const RunParams& p, const Request& request,
                                       const Channels& channels, int row, int n) {
    return p.state.conv_at(request.conv_slot, request.conv_row + row, channels.first) +
           n * int64_t{p.state.conv_channel_stride};
  }

  // `token` is from -kConvHistory on.
  ATTN_HD static void load_input(const RunParams& p, const Request& request,
                                 const Channels& channels, int32_t token, Row& values) {
    Stored<kCount> stored;
    if (token >= 0) stored.load(channels.at(token), p.problem.dtype);
    stored.widen(p.problem.dtype, values);
    if (token >= 0 || request.is_new) return;
    for (int n = 0; n < kCount; ++n)
      values[n] =
          load_float(old_input(p, request, channels, kConvHistory + token, n), p.problem.dtype);
  }

  ATTN_HD static void store_row(const RunParams& p, const StateView& state, int32_t slot,
                                int32_t row, const Channels& channels, const Row& values) {
    char* to = state.conv_at(slot, row, channels.first);
    for (int n = 0; n < kCount; ++n) {
      store_float(to + n * int64_t{state.conv_channel_stride}, p.problem.dtype, values[n]);
    }
  }

  float weights_[kCount * kConvWidth] = {};
  float history_[kConvHistory][kCount] = {};  // Oldest first.
};

}  // namespace attn::recur
