// A warp brings a chunk's inputs into its tile, convolves them, and norms q and k.
#pragma once

#include "kernels/recur/convolution.h"
#include "kernels/sm90/ptx/copy.h"
#include "kernels/sm90/recur/chunk.h"

namespace attn::recur::sm90 {

// Replaces each lane's first value by the total of all lanes' values number l / 4.
ATTN_DEVICE void transpose_and_add(float (&values)[8]) {
#pragma unroll
  for (int count = 4; count > 0; count /= 2) {
    const bool upper = (lane_id() & 4 * count) != 0;
#pragma unroll
    for (int n = 0; n < count; ++n) {
      values[n] = (upper ? values[n + count] : values[n]) +
                  from_lane_xor(upper ? values[n] : values[n + count], 4 * count);
    }
  }
  values[0] = row_sum(values[0]);
}

template <bool kConvolves>
class Inputs {
 public:
  ATTN_DEVICE Inputs(const RunParams& p, const Request& request, int head, int first, Chunk& chunk)
      : p_(p), request_(request), head_(head), first_(first), chunk_(chunk) {}

  // Tokens past the request's end are zeros. It also prefetches the warp's next chunk.
  ATTN_DEVICE void start_copy(const Rows& rows, int head, Part part) const {
    const int lane = lane_id();
    const int left = request_.tokens - first_;
    const char* const start = rows.at(request_.begin + first_, head);
    const char* from = start + lane / 16 * rows.token_stride + lane % 16 * kChunk;
    const uint32_t target =
        shared_address(&chunk_.rows) + Chunk::Rows::offset(part + lane / 16 * 8, lane % 16);
#pragma unroll
    for (int n = 0; n < kChunkTokens / 2; ++n, from += 2 * rows.token_stride)
      copy_or_clear((target ^ n * kChunk) + n * kPanelRow, from, 2 * n + lane / 16 < left);
    const int ahead = preparers() * kChunkTokens + lane / 2;
    prefetch_line(start + ahead * rows.token_stride + lane % 2 * kPanelRow, ahead < left);
  }

  ATTN_DEVICE void norm(Input input) const {
    const Part part = input == Input::kQ ? kDecayedQ : kDecayedK;
    for_each_batch(input, part, [&](Batch& values, const auto& store) {
      float squares[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch * kChannels; ++i) {
        const float value = values[i / kChannels][i % kChannels];
        squares[i / kChannels] = fmaf(value, value, squares[i / kChannels]);
      }
      transpose_and_add(squares);
      const float own_unit = inverse_norm(p_.problem, squares[0]);
#pragma unroll
      for (int t = 0; t < kBatch; ++t) {
        const float unit = from_lane(own_unit, 4 * t);
        store(t, {pack<ATTN_DTYPE_F16>(values[t][0] * unit, values[t][1] * unit),
                  pack<ATTN_DTYPE_F16>(values[t][2] * unit, values[t][3] * unit)});
      }
    });
  }

  // Returns the largest finite magnitude.
  ATTN_DEVICE float prepare_values() const {
    uint32_t tops = 0;
    const auto note = [&](uint32_t pair) { tops = larger_bf16(tops, finite_or_nan_bf16(pair)); };
    if constexpr (kConvolves) {
      for_each_batch(Input::kV, kValues, [&](Batch& values, const auto& store) {
#pragma unroll
        for (int t = 0; t < kBatch; ++t) {
          const uint2 pairs{pack<ATTN_DTYPE_BF16>(values[t][0], values[t][1]),
                            pack<ATTN_DTYPE_BF16>(values[t][2], values[t][3])};
          note(pairs.x), note(pairs.y);
          store(t, pairs);
        }
      });
    } else {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        Fragment v;
        load_tiles(v.words, chunk_.fragment_at(kValues, step));
        for (const uint32_t pair : v.words) note(pair);
      }
    }
    tops = greater(tops << 16 & 0x7FFF0000, tops & 0x7FFF0000);
    return float_from_bits(__reduce_max_sync(kAllLanes, tops));
  }

  // After the first chunk, which alone reads the old rows. The value heads of a key head all read
  // those of its q and k, so each draws a ticket, and the last stores the new ones.
  ATTN_DEVICE void store_conv_rows() const {
    int32_t* const tickets = p_.tickets_of(request_.index, head_of(Input::kK));
    __syncwarp();
    const int ticket = uniform(lane_id() == 0 ? atomicAdd(tickets, 1) : 0);
    const bool is_last = ticket == p_.problem.group.value - 1;
    if (is_last && lane_id() == 0) *tickets = 0;
#pragma unroll 1
    for (int input = static_cast<int>(is_last ? Input::kQ : Input::kV); input < 3; ++input) {
      const Channels channels = own_channels(static_cast<Input>(input));
      Convolution<kChannels> convolution;
      convolution.start_at(p_, channels, request_.tokens);
      convolution.store(p_, p_.state, request_.conv_slot, channels);
    }
  }

 private:
  static constexpr int kChannels = kChunkDim / kLanes;  // Of a lane.
  static constexpr int kBatch = 8;                      // Tokens in its registers.
  using Batch = float[kBatch][kChannels];

  ATTN_DEVICE int head_of(Input input) const {
    return input == Input::kV ? head_ : p_.problem.group.quotient(head_);
  }

  ATTN_DEVICE Channels own_channels(Input input) const {
    return channels_of(p_, request_, input, head_of(input), lane_id() * kChannels);
  }

  // Calls use(values, store), where store(t, pairs) replaces the lane's part of token t.
  template <class Use>
  ATTN_DEVICE void for_each_batch(Input input, Part part, const Use& use) const {
    Convolution<kChannels> convolution;
    if constexpr (kConvolves) {
      const Channels channels = own_channels(input);
      if (first_ > 0) {
        convolution.start_at(p_, channels, first_);
      } else {
        convolution.start(p_, request_, channels);
      }
    }
#pragma unroll 1
    for (int first = 0; first < kChunkTokens; first += kBatch) {
      const int own = Chunk::Rows::offset(part + first / 2, lane_id() / 2) + lane_id() % 2 * 8;
      const auto place = [&](int t) {
        return chunk_.rows.bytes + (own ^ t / 2 * kChunk) + row_of(t) * kPanelRow;
      };
      Batch values;
#pragma unroll
      for (int t = 0; t < kBatch; ++t) {
        const auto pairs = load_as<Packed<uint32_t, 2>>(place(t));
#pragma unroll
        for (int n = 0; n < kChannels; ++n) values[t][n] = bf16_at(pairs.part, n);
        if constexpr (kConvolves) convolution.advance(values[t]);
      }
      use(values, [&](int t, uint2 pairs) { store_as(place(t), pairs); });
    }
  }

  const RunParams& p_;
  const Request& request_;
  int head_;
  int first_;  // Among the request's tokens.
  Chunk& chunk_;
};

}  // namespace attn::recur::sm90
