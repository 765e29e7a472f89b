// attn_schedule for the gated delta rule: one block, with a thread for each request in turn.
#include "kernels/common/dependent_launch.h"
#include "kernels/portable/recur/launch.h"
#include "kernels/recur/schedule.h"
#include "src/base/gpu.h"

namespace attn::recur {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads)
    recur_schedule_kernel(const ATTN_GRID_CONSTANT ScheduleParams p) {
  __shared__ int32_t requests;
  __shared__ int32_t long_requests;
  const auto thread = static_cast<int32_t>(threadIdx.x);
  if (thread == 0) requests = long_requests = 0;
  __syncthreads();  // Orders that before the maxima.
  wait_for_prior_kernel();

  ATTN_ROLLED
  for (int32_t r = thread; r < p.num_requests; r += kThreads) {
    if (schedule_request(p, r)) atomicMax(&requests, r + 1);
    if (place_chunks(p, r)) p.workspace.long_requests[atomicAdd(&long_requests, 1)] = r;
  }
  const int64_t tickets = int64_t{p.num_requests} * p.problem.k_heads * kTicketsPerHead;
  ATTN_ROLLED
  for (int64_t i = thread; i < tickets; i += kThreads) p.workspace.tickets[i] = 0;
  __syncthreads();  // Orders the maxima before their use.
  if (thread == 0) write_header(p, requests, long_requests);
}

}  // namespace

void load_schedule() { gpu::load(recur_schedule_kernel); }

void launch_schedule(const ScheduleParams& params, void* stream) {
  gpu::launch_dependent(recur_schedule_kernel, 1, kThreads, 0, stream, params);
}

}  // namespace attn::recur
