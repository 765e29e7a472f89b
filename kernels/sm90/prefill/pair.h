// The two blocks of a cluster may work as a pair. Each takes half of every item's rows, and copies
// half of every tile of K and V to both. That halves the loaders' instructions and the traffic from
// L2, whose power then goes to the clock.
#pragma once

#include "kernels/sm90/common/ring.h"
#include "kernels/sm90/ptx/cluster.h"

namespace attn::sm90::prefill {

ATTN_DEVICE int rank_in_pair() { return static_cast<int>(blockIdx.x % 2); }

// Keeps the loaders of one ring in step, so that neither fills a stage that the other block reads.
template <int kStages>
class Handshake {
 public:
  // One thread calls it, before publish_barriers_to_cluster.
  ATTN_DEVICE void open() {
    for (Barrier& barrier : other_is_empty_) barrier.init(1);
  }

  // A warp whose own stage is empty waits here until the other block's is too.
  ATTN_DEVICE void meet(Place<kStages> at) {
    if (elect_one()) arrive_in_other_block(other_is_empty_[at.stage]);
    other_is_empty_[at.stage].wait(at.lap);
  }

 private:
  Barrier other_is_empty_[kStages];
};

}  // namespace attn::sm90::prefill
