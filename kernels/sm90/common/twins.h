// The output of a head over 256 values does not fit in one block's registers, so twins serve it:
// the two blocks of a cluster. Each runs the kernel for size 256 on its own half of every row of Q,
// K, V and the output. Only the scores need both halves, so each warp trades its part of them with
// the same warp of its twin. Both then hold the same bits, and take the same steps.
#pragma once

#include "kernels/sm90/instance.h"
#include "kernels/sm90/ptx/cluster.h"

namespace attn::sm90 {

// Where a block stands among those along its grid's x.
template <bool kTwins>
struct Worker {
  static constexpr int kBlocks = kTwins ? 2 : 1;

  ATTN_DEVICE static int index() { return static_cast<int>(blockIdx.x / kBlocks); }
  ATTN_DEVICE static int count() { return static_cast<int>(gridDim.x / kBlocks); }
  ATTN_DEVICE static int first_column() { return static_cast<int>(blockIdx.x % kBlocks) * kMaxDim; }
};

// One warp's, in shared memory.
template <int kValues>
class ScoreMailbox {
 public:
  // One thread calls it, before publish_barriers_to_cluster.
  ATTN_DEVICE void open() {
    full_.init(1);
    taken_.init(1);
    parity_ = 0;
  }

  // Multiplies the two rows of partial scores by their units, and adds the twin's.
  ATTN_DEVICE void complete(float (&s)[kValues], const float (&units)[2]) {
    const int lane = lane_id();
    const uint32_t parity = parity_;
    const uint32_t target = in_other_block(shared_address(&scores_[0][lane]));
    const uint32_t barrier = in_other_block(full_.address());
#pragma unroll
    for (int i = 0; i < kValues; ++i) s[i] *= units[i / 2 % 2];
    taken_.wait(parity ^ 1);
#pragma unroll
    for (int i = 0; i < kValues; i += 4)
      send(target + i / 4 * sizeof scores_[0], {s[i], s[i + 1], s[i + 2], s[i + 3]}, barrier);
    if (lane == 0) full_.arrive_expecting(sizeof scores_);
    full_.wait(parity);
#pragma unroll
    for (int i = 0; i < kValues; i += 4) {
      const float4 theirs = scores_[i / 4][lane];
      // Fused with the product above, a sum could differ from the twin's.
      s[i] = __fadd_rn(s[i], theirs.x), s[i + 1] = __fadd_rn(s[i + 1], theirs.y);
      s[i + 2] = __fadd_rn(s[i + 2], theirs.z), s[i + 3] = __fadd_rn(s[i + 3], theirs.w);
    }
    __syncwarp();  // All lanes have read them, and the parity.
    if (lane == 0) {
      arrive_in_other_block(taken_);
      parity_ = parity ^ 1;
    }
    __syncwarp();
  }

  // A block must not end while its twin may still arrive on one of its barriers.
  ATTN_DEVICE void close() { taken_.wait(parity_ ^ 1); }

 private:
  float4 scores_[kValues / 4][kLanes];  // The twin's.
  Barrier full_;
  Barrier taken_;  // The twin has read what this warp sent last.
  uint32_t parity_;
};

// Passes numbers from one thread of a cluster's first block to one of its second, which must never
// fall kSlots behind.
template <int kSlots>
class TwinQueue {
 public:
  ATTN_DEVICE void open() {
    for (Barrier& barrier : full_) barrier.init(1);
    passed_ = 0;
  }

  // Both get what the first one's `find` returns.
  template <class Find>
  ATTN_DEVICE int32_t agree_on(Find find) {
    const uint32_t slot = passed_ % kSlots;
    const uint32_t parity = passed_++ / kSlots % 2;
    if (blockIdx.x % 2 == 0) {
      const int32_t number = find();
      send(in_other_block(shared_address(&numbers_[slot])), number,
           in_other_block(full_[slot].address()));
      return number;
    }
    full_[slot].arrive_expecting(sizeof(int32_t));
    full_[slot].wait(parity);
    return numbers_[slot];
  }

 private:
  Barrier full_[kSlots];
  int32_t numbers_[kSlots];
  uint32_t passed_;
};

}  // namespace attn::sm90
