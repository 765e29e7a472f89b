// A ring of buffers that producers fill and consumers drain, in order.
#pragma once

#include "kernels/sm90/ptx/sync.h"

namespace attn::sm90 {

// One side's place in a ring.
template <int kStages>
struct Place {
  int stage = 0;
  uint32_t lap = 0;  // Its parity.

  ATTN_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      lap ^= 1;
    }
  }

  // By at most a lap.
  ATTN_DEVICE void advance(int stages) {
    stage += stages;
    if (stage >= kStages) {
      stage -= kStages;
      lap ^= 1;
    }
  }
};

// The barriers of a ring. `full` orders the producers' writes before the consumers' reads, and
// `empty` orders those reads before the next writes.
template <int kStages>
struct Ring {
  Barrier full[kStages];
  Barrier empty[kStages];

  ATTN_DEVICE void init(int producers, int consumers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producers);
      empty[stage].init(consumers);
    }
  }

  // Before it is initialised again.
  ATTN_DEVICE void invalidate() {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].invalidate();
      empty[stage].invalidate();
    }
  }

  ATTN_DEVICE void wait_full(Place<kStages> at) { full[at.stage].wait(at.lap); }

  // Passes at once on the first lap.
  ATTN_DEVICE void wait_empty(Place<kStages> at) { empty[at.stage].wait(at.lap ^ 1); }

  // The calling warp is done with its stage, and moves on.
  ATTN_DEVICE void publish(Place<kStages>& at) {
    full[at.stage].arrive_as_warp();
    at.advance();
  }

  ATTN_DEVICE void release(Place<kStages>& at) {
    empty[at.stage].arrive_as_warp();
    at.advance();
  }
};

}  // namespace attn::sm90
