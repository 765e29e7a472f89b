// A preparing warp works out all of a chunk that does not depend on the state.
#pragma once

#include "kernels/sm90/ptx/cluster.h"
#include "kernels/sm90/recur/decays.h"
#include "kernels/sm90/recur/inputs.h"

namespace attn::recur::sm90 {

// The inverse of 1 - `lower`, which is 0 on and above its diagonal. It doubles the size of the
// inverted blocks, as a power series would cancel badly where keys are alike.
ATTN_DEVICE Fragment inverted(const Sums& lower) {
  Sums inverse;
  Sums transposed;
#pragma unroll
  for (int e = 0; e < 8; ++e) inverse[e] = transposed[e] = row_token(e) == column_token(e) ? 1 : 0;
#pragma unroll
  for (int level = 0; level < 4; ++level) {
    Sums between;  // The blocks that join two inverted ones.
#pragma unroll
    for (int e = 0; e < 8; ++e)
      between[e] = (row_token(e) ^ column_token(e)) >> level == 1 ? lower[e] : 0;
    const Fragment known = narrowed(inverse);
    Sums product = {};
    multiply(product, narrowed(transposed), narrowed(between));
    multiply(inverse, known, narrowed(product));
    multiply(transposed, narrowed(product), known);
  }
  return narrowed(inverse);
}

template <bool kChannelGates, bool kConvolves>
class Preparer {
 public:
  // `turn` counts through the head's preparers.
  ATTN_DEVICE Preparer(const RunParams& p, Shared& shared, int head, int turn)
      : p_(p), shared_(shared), gates_(p, head), head_(head), next_(turn), place_{turn % kStages} {}

  // The warps take chunks in turn, and go on from one request to the next.
  ATTN_DEVICE void serve(const Request& request) {
    const int count = ceil_div(request.tokens, kChunkTokens);
#pragma unroll 1
    for (; next_ < count; next_ += preparers()) {
      prepare(request, next_ * kChunkTokens, shared_.chunks[place_.stage]);
      hand_over();
    }
    next_ -= count;
  }

 private:
  ATTN_DEVICE void prepare(const Request& request, int first, Chunk& chunk) {
    const int token = lane_id() % kChunkTokens;
    const int tokens = request.tokens - first;
    const int row = request.begin + first + lesser(token, tokens - 1);
    const uint16_t b = *p_.b.at<uint16_t>(row, head_);
    const uint16_t a = kChannelGates ? 0 : *p_.a.at<uint16_t>(row, head_);

    const Inputs<kConvolves> inputs(p_, request, head_, first, chunk);
    const int k_head = p_.problem.group.quotient(head_);
    if (!has_helpers()) shared_.ring.wait_empty(place_);
    inputs.start_copy(p_.k, k_head, kDecayedK);
    inputs.start_copy(p_.q, k_head, kDecayedQ);
    inputs.start_copy(p_.v, head_, kValues);
    if (kChannelGates) inputs.start_copy(p_.a, head_, kLastingK);
    // Tokens past the request's end neither decay nor write.
    const float beta = token < tokens ? sigmoid(bf16_to_float(b)) : 0;
    chunk.beta[row_of(token)] = beta;
    wait_for_copies();
    __syncwarp();  // For the other lanes' copies.

#pragma unroll 1
    for (int input = 0; input < 2; ++input) inputs.norm(static_cast<Input>(input));
    note_growth(chunk, beta, inputs.prepare_values());
    if (kConvolves && first == 0) inputs.store_conv_rows();
    __syncwarp();  // For the other lanes' channels.

    if constexpr (kChannelGates) {
      store_pairs(chunk, ChannelDecays().run(chunk, gates_, shared_.biases, tokens));
    } else {
      float gate[] = {bf16_to_float(a) + shared_.biases[0]};
      gates_.apply(gate);
      store_pairs(chunk, decay_heads(chunk, token < tokens ? gate[0] : 0));
    }
  }

  ATTN_DEVICE void hand_over() {
    Barrier& full = shared_.ring.full[place_.stage];
    fence_async_proxy();  // Before wgmma or a copy reads the chunk.
    if (!has_helpers()) {
      full.arrive_as_warp();
      place_.advance(kPreparingWarps);
      return;
    }
    shared_.ring.empty[place_.stage].wait(place_.lap ^ (blockIdx.y == 1 ? 1 : 0));
    __syncwarp();
    constexpr int kBytes = offsetof(Chunk, growth) + sizeof(Growth);
    if (elect_one()) copy_to_block(0, &shared_.chunks[place_.stage], kBytes, full);
    full.wait(place_.lap);
    place_.advance(kStages);
  }

  ATTN_DEVICE static void note_growth(Chunk& chunk, float beta, double largest) {
    float sum = fmaxf(beta, 0);
#pragma unroll
    for (int other = 1; other < kChunkTokens; other *= 2) sum += from_lane_xor(sum, other);
    chunk.growth = {sum * largest, sum * largest * largest};
  }

  // A NaN in `solve` would reach earlier tokens. It reaches the later ones through kDecayedK
  // anyway.
  ATTN_DEVICE static void store_pairs(Chunk& chunk, Pairs pairs) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float weight = -chunk.beta[lane_id() / 4 + e / 2 % 2 * 8] * pairs.k_by_k[e];
      pairs.k_by_k[e] = column_token(e) < row_token(e) && !isnan(weight) ? weight : 0;
      if (column_token(e) > row_token(e)) pairs.q_by_k[e] = 0;
    }
    chunk.q_by_k[lane_id()] = narrowed(pairs.q_by_k);
    chunk.solve[lane_id()] = inverted(pairs.k_by_k);
  }

  const RunParams& p_;
  Shared& shared_;
  Gates gates_;
  int head_;
  int next_;  // Among the request's chunks.
  Place<kStages> place_;
};

}  // namespace attn::recur::sm90
