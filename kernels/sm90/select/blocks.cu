// The scores of blocks on Hopper, in bf16.
//
// One warpgroup copies keys into a ring, 64 at a time. Each of the others keeps 64 of the group's
// rows in its registers, and the largest product of each with the block so far. Decode is bound by
// memory, and prefill by the tensor cores.
#include "kernels/common/code_prefetch.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/common/ring.h"
#include "kernels/sm90/ptx/copy.h"
#include "kernels/sm90/ptx/wgmma.h"
#include "kernels/sm90/select/launch.h"
#include "src/base/cuda/runtime.h"

namespace attn::select::sm90 {
namespace {

using namespace attn::sm90;

constexpr int kMostThreads = (1 + kBlockRows / kGroupRows) * kWarpgroup;
constexpr int kStages = 3;
constexpr int kRowChunks = 2 * kMaxDim / kChunk;

using KeyTile = Tile<kBlockStep, 2 * kMaxDim>;

struct Shared {
  KeyTile keys[kStages];
  Ring<kStages> ring;
};

// Unlike fmaxf, it keeps a NaN.
ATTN_DEVICE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// The positions of a block that any token of the group sees.
ATTN_DEVICE Range positions_of(const RunParams& p, const Group& group, int block) {
  const int begin = block * p.problem.span.value;
  return {begin, lesser(begin + p.problem.span.value, group.last_position() + 1)};
}

// Each lane looks up one of the next 32 blocks. The keys of a bad page are zeros.
ATTN_DEVICE void copy_keys(const RunParams& p, const Group& group, Range blocks, Shared& shared,
                           Place<kStages>& place) {
  constexpr int kRowStep = kWarpgroup / kRowChunks;
  const int row = thread_id() / kRowChunks;
  const int chunk = thread_id() % kRowChunks;
  const uint32_t own_row = KeyTile::offset(row, chunk) / kPanelRow * kPanelRow;
  const uint32_t own_chunk = KeyTile::offset(row, chunk) % kPanelRow;
  const int64_t stride = p.kv.k.token_stride;
  const bool read_once = p.problem.max_query_len <= p.workspace.tiling.tokens;
#pragma unroll 1
  for (int first = blocks.begin; first < blocks.end; first += kLanes) {
    const int own = lesser(first + lane_id(), blocks.end - 1);
    const Slot slot = find_key(p, group.request, own * p.problem.span.value);
    const char* const start = slot.valid() ? p.kv.k.at(slot, 0) : nullptr;
#pragma unroll 1
    for (int block = first; block < lesser(first + kLanes, blocks.end); ++block) {
      const char* const keys = from_lane(start, block - first);
      const char* from = keys + row * stride + chunk * kChunk;
#pragma unroll 1
      for (int left = positions_of(p, group, block).size(); left > 0; left -= kBlockStep) {
        // Ending with ^ suits stream_chunk.
        const uint32_t to = (shared_address(&shared.keys[place.stage]) + own_row) ^ own_chunk;
        shared.ring.wait_empty(place);
#pragma unroll
        for (int n = 0; n < kBlockStep; n += kRowStep, from += kRowStep * stride)
          stream_or_copy(to + n * kPanelRow, from, keys != nullptr, read_once);
        shared.ring.full[place.stage].arrive_after_copies();
        place.advance();
      }
    }
  }
}

// A lane has two rows of the group. Those past the last repeat it.
class BlockScorer {
 public:
  ATTN_DEVICE BlockScorer(const RunParams& p, const Group& group, int warp)
      : p_(p), group_(group), first_row_(16 * warp) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = lesser(own_row(h), rows() - 1);
      tokens_[h] = row / p.problem.heads;
      const auto* pairs = p.q.at<const uint32_t>(group.first_token + tokens_[h], head_of(row, h));
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) q_[i / 2][i % 2 * 2 + h] = pairs[4 * i + lane_id() % 4];
    }
  }

  ATTN_DEVICE void score(int block, Shared& shared, Place<kStages>& place) {
    const Range positions = positions_of(p_, group_, block);
    const bool has_rows = uniform(first_row_ / kGroupRows * kGroupRows < rows() ? 1 : 0) != 0;
    float best[] = {-INFINITY, -INFINITY};
#pragma unroll 1
    for (int first = uniform(positions.begin); first < uniform(positions.end);
         first += kBlockStep) {
      shared.ring.wait_full(place);
      if (has_rows) add_keys(shared.keys[place.stage], first, best);
      shared.ring.release(place);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      best[h] = larger(best[h], from_lane_xor(best[h], 1));
      best[h] = larger(best[h], from_lane_xor(best[h], 2));
      if (lane_id() % 4 != 0 || own_row(h) >= rows()) continue;
      const bool forced = p_.problem.is_forced(block, group_.position + tokens_[h]);
      p_.ranks_of(group_.first_token + tokens_[h], head_of(own_row(h), h))[block] =
          forced ? kForced : rank_of(best[h]);
    }
  }

 private:
  static constexpr int kSteps = kMaxDim / 16;

  ATTN_DEVICE int own_row(int h) const { return first_row_ + lane_id() / 4 + 8 * h; }
  ATTN_DEVICE int rows() const { return group_.tokens * p_.problem.heads; }
  ATTN_DEVICE int head_of(int row, int h) const { return row - tokens_[h] * p_.problem.heads; }

  // The keys from position `first` on.
  ATTN_DEVICE void add_keys(const KeyTile& keys, int first, float (&best)[2]) {
    float s[kBlockStep / 2];
    fence_async_proxy();  // They came by cp.async.
    pin(q_);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      wgmma<ATTN_DTYPE_BF16, false>(
          s, q_[i], Operand(keys) + (i / 4 * KeyTile::kPanelBytes + i % 4 * 32), i > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(s);
    if (first + kBlockStep - 1 > group_.position) {
      const int ahead = first + lane_id() % 4 * 2 - group_.position;
#pragma unroll
      for (int i = 0; i < kBlockStep / 2; ++i)
        s[i] = ahead + i / 4 * 8 + i % 2 > tokens_[i / 2 % 2] ? -INFINITY : s[i];
    }
#pragma unroll
    for (int i = 0; i < kBlockStep / 2; i += 2)
      best[i / 2 % 2] = larger(best[i / 2 % 2], larger(s[i], s[i + 1]));
  }

  const RunParams& p_;
  const Group& group_;
  int first_row_;
  int tokens_[2];  // Counting from the group's first.
  uint32_t q_[kSteps][4];
};

__global__ void __launch_bounds__(kMostThreads, 1)
    block_score_kernel(const __grid_constant__ RunParams p, const bool knows_code) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (knows_code) prefetch_code(own_code(&p), kCodeBytes);
  if (threadIdx.x == 0)
    shared.ring.init(kWarpgroup, static_cast<int>(blockDim.x - kWarpgroup) / kLanes);
  __syncthreads();
  Place<kStages> place;
  const int warp = warp_id() - kWarpgroup / kLanes;
  for_each_group(p, static_cast<int32_t>(blockIdx.x), [&](const Group& group, Range blocks) {
    wait_for_prior_kernel();
    allow_next_kernel();
    if (warp < 0) return copy_keys(p, group, blocks, shared, place);
    BlockScorer scorer(p, group, warp);
#pragma unroll 1
    for (int block = blocks.begin; block < blocks.end; ++block) scorer.score(block, shared, place);
  });
  wait_for_prior_kernel();  // Even without work.
  wait_for_copies();
}

}  // namespace

void load_block_score() { cuda::load(block_score_kernel, sizeof(Shared)); }

void launch_block_score(const RunParams& p, void* stream) {
  // Warpgroups with no rows would only keep the next kernel off the SM.
  const int tokens =
      lesser(p.workspace.tiling.tokens, lesser(p.problem.max_query_len, p.num_tokens));
  const int threads = (1 + ceil_div(greater(tokens, 1) * p.problem.heads, kGroupRows)) * kWarpgroup;
  cuda::launch_dependent(block_score_kernel, p.workspace.tiling.workers, threads, sizeof(Shared),
                         stream, p, knows_code_address());
}

}  // namespace attn::select::sm90
