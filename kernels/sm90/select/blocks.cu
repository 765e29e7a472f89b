// The scores of blocks on Hopper, in bf16.
//
// A warp takes whole blocks. The group's queries stay in its registers as the rows of each product,
// and keys go there straight from memory. Both are read in chunks of 16 bytes, so a product sums
// over its values in an unusual order, which is the same for both.
#include "kernels/common/dependent_launch.h"
#include "kernels/select/score.h"
#include "kernels/sm90/ptx/copy.h"
#include "kernels/sm90/select/launch.h"
#include "src/base/cuda/runtime.h"

namespace attn::select::sm90 {
namespace {

using namespace attn::sm90;

constexpr int kWarps = 8;
constexpr int kChunks = kMaxDim * 2 / kChunk / 4;  // Of a row, in one lane.

// Unlike fmaxf, it keeps a NaN.
ATTN_DEVICE float larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// A lane has rows l / 4 + 8n of the group. Those past the last repeat it.
template <int kTiles>
class BlockScorer {
 public:
  ATTN_DEVICE BlockScorer(const RunParams& p, const Group& group) : p_(p), group_(group) {
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      const int row = lesser(row_of(n), rows() - 1);
      tokens_[n] = row / p.problem.heads;
      const auto* chunks = p.q.at<const uint4>(group.first_token + tokens_[n], head_of(row, n));
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const uint4 words = chunks[4 * i + lane_id() % 4];
        auto& [first, second] = q_[n / 2][i];
        first[n % 2] = words.x, first[2 + n % 2] = words.y;
        second[n % 2] = words.z, second[2 + n % 2] = words.w;
      }
    }
  }

  ATTN_DEVICE void score(int block) const {
    const int begin = block * p_.problem.span.value;
    const int end = lesser(begin + p_.problem.span.value, group_.last_position() + 1);
    const Slot slot = find_key(p_, group_.request, begin);
    const char* keys =
        p_.kv.k.at(slot, 0) + lane_id() / 4 * p_.kv.k.token_stride + lane_id() % 4 * kChunk;
    float best[kRows];
#pragma unroll
    for (float& value : best) value = -INFINITY;
#pragma unroll 1
    for (int first = begin; first < end && slot.valid(); first += kKeys) {
      add_keys(keys, first, best);
      keys += kKeys * p_.kv.k.token_stride;
    }
#pragma unroll
    for (int n = 0; n < kRows; ++n) {
      best[n] = larger(best[n], from_lane_xor(best[n], 1));
      best[n] = larger(best[n], from_lane_xor(best[n], 2));
      if (lane_id() % 4 != 0 || row_of(n) >= rows()) continue;
      const bool forced = p_.problem.is_forced(block, group_.position + tokens_[n]);
      p_.ranks_of(group_.first_token + tokens_[n], head_of(row_of(n), n))[block] =
          forced ? kForced : rank_of(best[n]);
    }
  }

 private:
  static constexpr int kRows = 2 * kTiles;
  static constexpr int kKeys = kTiles == 1 ? kBlockStep : kBlockStep / 2;  // In flight at once.

  ATTN_DEVICE static int row_of(int n) { return lane_id() / 4 + 8 * n; }
  ATTN_DEVICE int rows() const { return group_.tokens * p_.problem.heads; }
  ATTN_DEVICE int head_of(int row, int n) const { return row - tokens_[n] * p_.problem.heads; }

  // The keys from position `first` on.
  ATTN_DEVICE void add_keys(const char* keys, int first, float (&best)[kRows]) const {
    uint4 k[kKeys / 8][kChunks];
#pragma unroll
    for (int i = 0; i < kKeys / 8 * kChunks; ++i) {
      k[i / kChunks][i % kChunks] =
          load_once(keys + i / kChunks * 8 * p_.kv.k.token_stride + i % kChunks * 4 * kChunk);
    }
#pragma unroll
    for (int eight = 0; eight < kKeys / 8; ++eight) {
      const int ahead = first + 8 * eight + lane_id() % 4 * 2 - group_.position;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        float s[4] = {};
#pragma unroll
        for (int i = 0; i < kChunks; ++i) {
          mma<ATTN_DTYPE_BF16>(s, q_[tile][i][0], k[eight][i].x, k[eight][i].y);
          mma<ATTN_DTYPE_BF16>(s, q_[tile][i][1], k[eight][i].z, k[eight][i].w);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int n = 2 * tile + i / 2;
          if (ahead + i % 2 <= tokens_[n]) best[n] = larger(best[n], s[i]);
        }
      }
    }
  }

  const RunParams& p_;
  const Group& group_;
  int tokens_[kRows];  // Counting from the group's first.
  uint32_t q_[kTiles][kChunks][2][4];
};

template <int kTiles>
ATTN_DEVICE void score_blocks(const RunParams& p, const Group& group, Range blocks) {
  const int first = blocks.begin + warp_id();
  if (first >= blocks.end) return;
  const BlockScorer<kTiles> scorer(p, group);
#pragma unroll 1
  for (int block = first; block < blocks.end; block += kWarps) scorer.score(block);
}

__global__ void __launch_bounds__(kWarps* kLanes, 1)
    block_score_kernel(const __grid_constant__ RunParams p) {
  for_each_group(p, static_cast<int32_t>(blockIdx.x), [&](const Group& group, Range blocks) {
    wait_for_prior_kernel();
    if (group.tokens * p.problem.heads <= 16) {
      score_blocks<1>(p, group, blocks);
    } else {
      score_blocks<kMaxPlainRows / 16>(p, group, blocks);
    }
  });
  wait_for_prior_kernel();  // Even without work.
  allow_next_kernel();
}

}  // namespace

void load_block_score() { cuda::load(block_score_kernel); }

void launch_block_score(const RunParams& p, void* stream) {
  cuda::launch_dependent(block_score_kernel, p.workspace.tiling.workers, kWarps * kLanes, 0, stream,
                         p);
}

}  // namespace attn::select::sm90
