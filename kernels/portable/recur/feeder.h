// Turns a token's inputs into a Token. Warps 0, 1 and 2 convolve q, k and v, and warp 3 works out
// the gates. A lane has four channels.
//
// All blocks of a key head read the conv rows of its q and k, which the call also overwrites. So a
// warp that has read them draws a ticket, and the one that draws the last stores the new rows. No
// block waits for another, and all would store the same bits.
#pragma once

#include "kernels/portable/recur/block.h"
#include "kernels/recur/convolution.h"

namespace attn::recur {

class Feeder {
 public:
  // Starts the loads of the first token, and of all that it needs.
  ATTN_DEVICE Feeder(const RunParams& p, const Request& request, const Place& place)
      : p_(p), problem_(p.problem), request_(request), place_(place) {
    if (does_gates()) {
      start_gates();
      return;
    }
    const int32_t head = does_v() ? place.head : place.k_head;
    const int32_t d = (does_v() ? place.first_row : 0) + loaded_channel();
    channels_ = channels_of(p, request, static_cast<Input>(warp()), head, d);
    fetch_channels(0);
    if (problem_.convolves) fetched_.load(p, request, channels_);
  }

  // Before the first `prepare`.
  ATTN_DEVICE void await_start() {
    if (problem_.convolves && !does_gates()) convolution_.start(p_, fetched_);
  }

  ATTN_DEVICE void fetch(int32_t token) {
    if (does_gates()) {
      fetch_gates(token);
    } else {
      fetch_channels(token);
    }
  }

  // Prepares the token that was fetched last.
  ATTN_DEVICE void prepare(Token& token) {
    float values[kChannels];
    next_.widen(problem_.dtype, values);
    if (does_gates()) {
      prepare_gates(values, token);
      return;
    }
    if (problem_.convolves) convolution_.advance(values);
    float squares = 0;
    for (float& value : values) {
      if (!has_channels()) value = 0;
      squares = fmaf(value, value, squares);
    }
    const float unit = inverse_norm(problem_, sum_over_lanes<kLanes>(squares));
    const float factor = does_v() ? 1 : does_q() ? unit * problem_.scale : unit;
    for (float& value : values) value *= factor;
    store_values(does_v()   ? token.v
                 : does_q() ? token.q
                            : token.k,
                 ATTN_DTYPE_F32, first_channel(), values);
  }

  ATTN_DEVICE void return_to(int32_t token) {
    if (convolves()) convolution_.return_to(p_, request_, channels_, token);
  }

  // For drafts apart, after `prepare`. No block reads these rows, so the head's first stores
  // them.
  ATTN_DEVICE void store_draft(int32_t token) const {
    const bool is_first = place_.first_row == 0 && problem_.group.remainder(place_.head) == 0;
    if (convolves() && (does_v() || is_first)) {
      convolution_.store(p_, p_.draft_state, draft_slot(p_, request_, token), channels_);
    }
  }

  // After the barrier that follows the first `prepare`, which has used all of the old rows.
  ATTN_DEVICE void draw_ticket() {
    if (shares_rows() && lane() == 0) ticket_ = atomicAdd(ticket_counter(), 1);
  }

  ATTN_DEVICE void finish() const {
    if (shares_rows()) {
      const int32_t readers = problem_.group.value * static_cast<int32_t>(gridDim.x);
      if (from_lane(ticket_, 0) != readers - 1) return;
      if (lane() == 0) *ticket_counter() = 0;
    }
    if (convolves()) convolution_.finish(p_, request_, channels_);
  }

 private:
  static constexpr int kChannels = kBlockKeys / kLanes;

  ATTN_DEVICE static int warp() { return static_cast<int>(threadIdx.x / kLanes); }
  ATTN_DEVICE static int lane() { return static_cast<int>(threadIdx.x % kLanes); }
  ATTN_DEVICE static int first_channel() { return lane() * kChannels; }
  ATTN_DEVICE static bool does_q() { return warp() == static_cast<int>(Input::kQ); }
  ATTN_DEVICE static bool does_v() { return warp() == static_cast<int>(Input::kV); }
  ATTN_DEVICE static bool does_gates() { return warp() > static_cast<int>(Input::kV); }

  ATTN_DEVICE bool has_channels() const {
    const int32_t rows = rows_of(problem_, place_);
    return first_channel() < (does_v() ? rows : problem_.dim_k);
  }
  // A lane with no channels loads those of lane 0, which saves branches, and stores nothing.
  ATTN_DEVICE int loaded_channel() const { return has_channels() ? first_channel() : 0; }

  ATTN_DEVICE bool convolves() const {
    return problem_.convolves && has_channels() && !does_gates();
  }
  ATTN_DEVICE bool shares_rows() const { return problem_.convolves && warp() < kTicketsPerHead; }
  ATTN_DEVICE int32_t* ticket_counter() const {
    return p_.tickets_of(request_.index, place_.k_head) + warp();
  }

  ATTN_DEVICE void fetch_channels(int32_t token) {
    next_.load(channels_.at(token), problem_.dtype);
  }

  // With one gate for the head, every lane works it out.
  ATTN_DEVICE void start_gates() {
    const int32_t d = problem_.channel_gates ? loaded_channel() : 0;
    channels_ = {p_.a.at(request_.begin, place_.head) + d * float_bytes(problem_.dtype),
                 p_.a.token_stride};
    fetch_gates(0);
    a_log_.load(p_.a_log.at(place_.head), p_.a_log.dtype);
    if (problem_.channel_gates) {
      biases_.load(p_.dt_bias.at(place_.head * problem_.dim_k + d), p_.dt_bias.dtype);
    } else {
      biases_.load_first(p_.dt_bias.at(place_.head), p_.dt_bias.dtype);
    }
  }

  ATTN_DEVICE void fetch_gates(int32_t token) {
    next_b_.load(p_.b.at(request_.begin + token, place_.head), problem_.dtype);
    if (problem_.channel_gates) {
      fetch_channels(token);
    } else {
      next_.load_first(channels_.at(token), problem_.dtype);
    }
  }

  ATTN_DEVICE void prepare_gates(const float (&a)[kChannels], Token& token) const {
    float biases[kChannels];
    biases_.widen(p_.dt_bias.dtype, biases);
    const float rate = rough_exp(a_log_.first(p_.a_log.dtype));
    float decays[kChannels];
    decays[0] = decay_of(problem_, rate, a[0] + biases[0]);
    for (int n = 1; n < kChannels; ++n) decays[n] = decays[0];
    if (problem_.channel_gates) {
      for (int n = 1; n < kChannels; ++n) decays[n] = decay_of(problem_, rate, a[n] + biases[n]);
    }
    store_values(token.decay, ATTN_DTYPE_F32, first_channel(), decays);
    if (lane() == 0) token.beta = sigmoid(next_b_.first(problem_.dtype));
  }

  const RunParams& p_;
  const Problem& problem_;
  const Request& request_;
  const Place& place_;
  Channels channels_;  // Of q, k, v or a.
  Stored<kChannels> next_;

  Convolution<kChannels>::Fetched fetched_;
  Convolution<kChannels> convolution_;
  int32_t ticket_ = 0;

  Stored<1> next_b_;
  Stored<1> a_log_;
  Stored<kChannels> biases_;
};

}  // namespace attn::recur
