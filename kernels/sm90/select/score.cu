// The lightning indexer's scores on Hopper, in FP8.
//
// Keys are the rows of each product. Each warp copies its own, and reads them into registers, so
// warpgroups take tiles of their own and never wait for each other. The columns are a set of the
// group's heads, in shared memory. A thread then holds 16 of a token's heads for two keys, and adds
// them up while the product of the next set runs. It is bound by the instructions that this takes.
#include "kernels/common/code_prefetch.h"
#include "kernels/common/dependent_launch.h"
#include "kernels/common/packed_row.h"
#include "kernels/common/warmer.h"
#include "kernels/sm90/ptx/copy.h"
#include "kernels/sm90/ptx/wgmma.h"
#include "kernels/sm90/select/launch.h"
#include "src/base/cuda/runtime.h"

namespace attn::select::sm90 {
namespace {

using namespace attn::sm90;

constexpr int kGroups = 4;
constexpr int kThreads = kGroups * kWarpgroup;
constexpr int kWarps = kThreads / kLanes;
constexpr int kStages = 2;  // With more reads in its queues, memory is slower.

using QueryTile = Tile<kSetRows, kMaxDim>;
using KeyTile = Tile<kWarpKeys, kMaxDim>;

struct Shared {
  QueryTile sets[kMaxSets];
  KeyTile keys[kStages][kWarps];
  float scales[kStages][kWarps][kWarpKeys];
  // For each lane of four, the weights of its columns. The padding spreads them over banks.
  float4 weights[kMaxSets][4][kSetRows / 16 + 1];
  ParameterWarmer<kWarps> warmer;
};

// Four lanes share a set's columns. With four tokens or more, each lane gets all heads of one,
// which spares it the shuffles that would queue behind the products. The sums have the same bits.
ATTN_HD constexpr bool has_lane_tokens(int heads, int sets) { return sets * kSetRows >= 4 * heads; }

// Of a row of the sets. Tokens past the group's last repeat it.
template <int kHeads>
ATTN_DEVICE QueryRow query_at(const Group& group, int sets, unsigned row) {
  const bool by_lanes = has_lane_tokens(kHeads, sets);
  const int token = by_lanes ? row / (4 * kHeads) * 4 + row % 8 / 2 : row / kHeads;
  const int head = by_lanes ? row % (4 * kHeads) / 8 * 2 + row % 2 : row % kHeads;
  return {group.first_token + lesser(token, group.tokens - 1), head};
}

// Starts to copy them and their weights, as one commit.
template <int kHeads>
ATTN_DEVICE void load_queries(const RunParams& p, const Group& group, int sets, Shared& shared) {
#pragma unroll 1
  for (int i = thread_id(); i < 8 * sets * kSetRows; i += kThreads) {
    const int row = i / 8;
    const auto [token, head] = query_at<kHeads>(group, sets, row);
    copy_chunk(shared_address(shared.sets) + QueryTile::offset(row, i % 8),
               p.q.at(token, head) + i % 8 * kChunk, true);
  }
#pragma unroll 1
  for (int row = thread_id(); row < sets * kSetRows; row += kThreads) {
    const auto [token, head] = query_at<kHeads>(group, sets, row);
    const int column = row % kSetRows;
    auto* weights = reinterpret_cast<float*>(shared.weights[row / kSetRows][column % 8 / 2]);
    copy_word<4>(weights + column / 8 * 2 + column % 2, p.weights.at(token, head), true);
  }
  commit_copies();
}

// A lane's part of its warp's 16 keys.
struct Keys {
  uint32_t operands[kMaxDim / 32][4];
  float scales[2];  // Of keys l / 4 and l / 4 + 8.
};

// Streams a warp's keys of every kGroups-th tile. Each lane looks up the page of one tile.
class KeyStream {
 public:
  ATTN_DEVICE KeyStream(const RunParams& p, const Group& group, Range tiles, Shared& shared)
      : p_(p),
        shared_(shared),
        request_(group.request),
        key_((tiles.begin + warp_id() / 4) * kTileKeys + warp_id() % 4 * kWarpKeys),
        end_(lesser(tiles.end * kTileKeys, p.problem.candidates_at(group.last_position()))) {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) copy(/*read_once=*/false);
  }

  // Absent keys are zeros, and no list ranks them.
  ATTN_DEVICE Keys read(bool read_once) {
    wait_for_commits<kStages - 1>();
    __syncwarp();  // For the other lanes' copies.
    Keys keys;
    const uint32_t own = tile() + KeyTile::offset(lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int i = 0; i < kMaxDim / 32; ++i) load_tiles(keys.operands[i], own ^ 2 * i * kChunk);
    for (int h = 0; h < 2; ++h) keys.scales[h] = scales()[lane_id() / 4 + 8 * h];
    __syncwarp();  // All have read the stage.
    copy(read_once);
    return keys;
  }

 private:
  static constexpr int kStep = kGroups * kTileKeys;

  ATTN_DEVICE uint32_t tile() const {
    return shared_address(&shared_.keys[copied_ % kStages][thread_id() / kLanes]);
  }
  ATTN_DEVICE float* scales() const {
    return shared_.scales[copied_ % kStages][thread_id() / kLanes];
  }

  ATTN_DEVICE void look_up() {
    const int key = key_ + (static_cast<int>(copied_) + lane_id()) * kStep;
    const Slot slot = key < end_ ? find_key(p_, request_, key) : Slot{};
    rows_ = slot.valid() ? p_.kv.k.at(slot, 0) : nullptr;
    to_scales_ = packed_format(ATTN_ROW_PACKED_132).scales_offset(p_.kv.page_tokens, slot.token);
  }

  ATTN_DEVICE void copy(bool read_once) {
    if (copied_ % kLanes == 0) look_up();
    const int lane = lane_id();
    const char* const rows = from_lane(rows_, copied_ % kLanes);
    const uint32_t to_scales = from_lane(to_scales_, copied_ % kLanes);
    const uint32_t own = (tile() + lane / 8 * kMaxDim) ^ (lane % 8 ^ lane / 8) * kChunk;
#pragma unroll
    for (int row = 0; row < kWarpKeys; row += 4) {
      stream_or_copy((own ^ row % 8 * kChunk) + row * kMaxDim, rows + lane * kChunk + row * kMaxDim,
                     rows != nullptr, read_once);
    }
    copy_word<4>(scales() + lane, rows + (to_scales + 4 * lane),
                 rows != nullptr && lane < kWarpKeys);
    commit_copies();
    ++copied_;
  }

  const RunParams& p_;
  Shared& shared_;
  int32_t request_;
  int key_;  // The warp's first.
  int end_;
  uint32_t copied_ = 0;  // Tiles.
  const char* rows_;     // Of a tile that this lane has looked up. Null: it has none.
  uint32_t to_scales_;
};

// Four lanes each have four sums. Lane l gets the total of their sums number l.
ATTN_DEVICE float transposed_total(const float (&sums)[4]) {
  const bool odd = threadIdx.x % 2 != 0;
  const bool upper = threadIdx.x % 4 >= 2;
  const float low = (odd ? sums[1] : sums[0]) + from_lane_xor(odd ? sums[0] : sums[1], 1);
  const float high = (odd ? sums[3] : sums[2]) + from_lane_xor(odd ? sums[2] : sums[3], 1);
  return (upper ? high : low) + from_lane_xor(upper ? low : high, 2);
}

using Products = float[kSetRows / 2];
using Weights = float4[kSetRows / 16];

// Adds each product to sum_of(its columns' number among the eights, its key). x + |x| is twice
// relu(x), and keeps a NaN.
template <class SumOf>
ATTN_DEVICE void add_heads(const Products& products, const Weights& weights, const SumOf& sum_of) {
#pragma unroll
  for (int n = 0; n < kSetRows / 16; ++n) {
    const float w[] = {weights[n].x, weights[n].y, weights[n].z, weights[n].w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float x = products[8 * n + i];
      float& sum = sum_of(2 * n + i / 4, i / 2 % 2);
      sum = fmaf(x + fabsf(x), w[i / 4 * 2 + i % 2], sum);
    }
  }
}

// `ranks` are those of the lane's first token and key. It has `tokens` in all.
template <int kHeads, int kSets>
ATTN_DEVICE void score_tile(const RunParams& p, const Shared& shared, Operand queries, Keys keys,
                            Rank* ranks, int tokens) {
  auto& a = keys.operands;
  Products products[2];
  const auto issue = [&](int set) {
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      wgmma<ATTN_DTYPE_E4M3, false>(products[set % 2], a[i],
                                    queries + (set * int{sizeof(QueryTile)} + 32 * i), i > 0);
    }
    wgmma_commit();
  };
  pin(a);
  issue(0);
  float sums[4][2] = {};  // For each quarter of the heads, or for each token.
#pragma unroll
  for (int set = 0; set < kSets; ++set) {
    Weights weights;  // Before the next product, which a read would queue behind.
#pragma unroll
    for (int n = 0; n < kSetRows / 16; ++n) weights[n] = shared.weights[set][threadIdx.x % 4][n];
    if (set + 1 < kSets) {
      issue(set + 1);
      wgmma_wait<1>();
    } else {
      wgmma_wait<0>();
    }
    pin(products[set % 2]);
    add_heads(products[set % 2], weights, [&](int eight, int h) -> float& {
      return sums[has_lane_tokens(kHeads, kSets) ? eight % 4
                                                 : (set * kSetRows + 8 * eight) / kHeads][h];
    });
    if (!has_lane_tokens(kHeads, kSets) || (set + 1) * 16 % kHeads != 0) continue;
    const int token = set * 16 / kHeads;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float total = (sums[0][h] + sums[1][h]) + (sums[2][h] + sums[3][h]);
      const Rank rank = rank_of(keys.scales[h] * (0.5F * total));
      if (token < tokens) ranks[1U * 4 * token * p.workspace.list_stride + 8 * h] = rank;
      for (auto& quarter : sums) quarter[h] = 0;
    }
  }
  pin(a);
  if constexpr (!has_lane_tokens(kHeads, kSets)) {
    const bool second = threadIdx.x % 2 != 0;
    const float total = transposed_total({sums[0][0], sums[0][1], sums[1][0], sums[1][1]});
    const Rank rank = rank_of((second ? keys.scales[1] : keys.scales[0]) * (0.5F * total));
    if (tokens > 0) ranks[second ? 8 : 0] = rank;
  }
}

template <int kHeads, int kSets>
ATTN_DEVICE void score_tiles(const RunParams& p, const Group& group, Range tiles,
                             const Shared& shared, KeyStream& stream) {
  const int own_token = has_lane_tokens(kHeads, kSets) ? lane_id() % 4 : lane_id() % 4 / 2;
  Rank* const ranks =
      p.ranks_of(group.first_token + own_token, 0) + warp_id() % 4 * kWarpKeys + lane_id() / 4;
  const int tokens = (group.tokens + 3 - own_token) / 4;
  const int end = uniform(tiles.end);
#pragma unroll 1
  for (int tile = uniform(tiles.begin) + warp_id() / 4; tile < end; tile += kGroups) {
    const Keys keys = stream.read(/*read_once=*/kSets < kMaxSets);  // A prompt's groups are full.
    // An offset that the compiler cannot see through, or it would keep every descriptor at hand.
    const Operand queries = Operand(shared.sets[0]) + (tile >> 31);
    score_tile<kHeads, kSets>(p, shared, queries, keys, ranks + tile * kTileKeys, tokens);
  }
}

template <int kHeads>
__global__ void __launch_bounds__(kThreads, 1)
    score_kernel(const __grid_constant__ RunParams p, const bool knows_code) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (knows_code) prefetch_code(own_code(&p), kCodeBytes);
  shared.warmer.warm(p);
  for_each_group(p, static_cast<int32_t>(blockIdx.x), [&](const Group& group, Range tiles) {
    const int needed = uniform(ceil_div(group.tokens * kHeads, kSetRows));
    const int sets = needed <= 2 ? needed : needed <= 4 ? 4 : kMaxSets;
    wait_for_prior_kernel();
    allow_next_kernel();
    wait_for_copies();
    __syncthreads();  // All are done with the last group's queries.
    load_queries<kHeads>(p, group, sets, shared);
    KeyStream stream(p, group, tiles, shared);
    wait_for_commits<kStages>();
    fence_async_proxy();  // Before wgmma reads the queries.
    __syncthreads();
    if (sets == 1) score_tiles<kHeads, 1>(p, group, tiles, shared, stream);
    if (sets == 2) score_tiles<kHeads, 2>(p, group, tiles, shared, stream);
    if (sets == 4) score_tiles<kHeads, 4>(p, group, tiles, shared, stream);
    if (sets == kMaxSets) score_tiles<kHeads, kMaxSets>(p, group, tiles, shared, stream);
  });
  wait_for_prior_kernel();  // Even without work.
  wait_for_copies();
}

}  // namespace

void load_score() {
  cuda::load(score_kernel<32>, sizeof(Shared));
  cuda::load(score_kernel<64>, sizeof(Shared));
}

void launch_score(const RunParams& p, void* stream) {
  cuda::launch_dependent(p.problem.heads == 32 ? score_kernel<32> : score_kernel<64>,
                         p.workspace.tiling.workers, kThreads, sizeof(Shared), stream, p,
                         knows_code_address());
}

}  // namespace attn::select::sm90
