// The orderings that the Hopper kernels rely on and racecheck does not follow. Each kernel here is
// free of races, and racecheck reports all but the first. docs/testing.md has the command.
#include "kernels/sm90/ptx/sync.h"

namespace attn::sm90 {

struct Shared {
  volatile int values[kLanes];
  Barrier ready;

  ATTN_DEVICE void init(int arrivals) {
    if (threadIdx.x == 0) ready.init(arrivals);
    __syncthreads();
  }
  ATTN_DEVICE void write() { values[lane_id()] = 1; }
  ATTN_DEVICE void read(int* out) const { out[lane_id()] = values[lane_id()]; }
};

__global__ void every_lane_arrives(int* out) {
  __shared__ Shared shared;
  shared.init(kLanes);
  if (warp_id() == 0) {
    shared.write();
    shared.ready.arrive();
  } else if (warp_id() == 1) {
    shared.ready.wait(0);
    shared.read(out);
  }
}

__global__ void one_lane_arrives_for_its_warp(int* out) {
  __shared__ Shared shared;
  shared.init(1);
  if (warp_id() == 0) {
    shared.write();
    shared.ready.arrive_as_warp();
  } else if (warp_id() == 1) {
    shared.ready.wait(0);
    shared.read(out);
  }
}

__global__ void named_barrier_and_then_mbarrier(int* out) {
  __shared__ Shared shared;
  shared.init(kLanes);
  if (warp_id() == 0) shared.write();
  if (warp_id() < 2) sync_named(1, 2 * kLanes);
  if (warp_id() == 1) shared.ready.arrive();
  if (warp_id() == 2) {
    shared.ready.wait(0);
    shared.read(out);
  }
}

__global__ void two_warps_take_turns(int* out) {
  __shared__ Shared shared;
  const int warp = warp_id();
  for (int turn = 0; warp < 2 && turn < 4; ++turn) {
    if (turn % 2 == warp) {
      shared.write();
      arrive_named(2 - warp, 2 * kLanes);
    } else {
      sync_named(1 + warp, 2 * kLanes);
      shared.read(out);
    }
  }
}

}  // namespace attn::sm90

int main() {
  namespace sm90 = attn::sm90;
  int* out = nullptr;
  cudaMalloc(&out, attn::kLanes * sizeof(int));
  for (auto* kernel : {sm90::every_lane_arrives, sm90::one_lane_arrives_for_its_warp,
                       sm90::named_barrier_and_then_mbarrier, sm90::two_warps_take_turns}) {
    kernel<<<1, 3 * attn::kLanes>>>(out);
  }
  return cudaDeviceSynchronize() == cudaSuccess ? 0 : 1;
}
