// The lightning indexer's scores on Hopper, in FP8.
//
// Keys are the rows of each product and go straight from memory into registers, so warpgroups take
// tiles of their own and never wait for each other. The columns are a set of the group's heads, in
// shared memory. A thread then holds a quarter of a token's heads for two keys, and adds them up
// while the product of the next set runs. It is bound by the instructions that this takes.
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

constexpr int kGroups = 3;
constexpr int kThreads = kGroups * kWarpgroup;
constexpr int kRegisters = 128;  // Leaves room for a block of the next kernel.
constexpr int kAhead = 4;  // A warpgroup's tiles from the one that it reads to the one prefetched.

using QueryTile = Tile<kSetRows, kMaxDim>;

struct Shared {
  QueryTile sets[kMaxSets];
  // For each lane of four, the halved weights of its columns. The padding spreads them over banks.
  float4 weights[kMaxSets][4][kSetRows / 16 + 1];
  ParameterWarmer<kThreads / kLanes> warmer;
};

// They are read after the first keys' pages.
template <int kHeads>
ATTN_DEVICE void prefetch_queries(const RunParams& p, const Group& group) {
  const int thread = thread_id();
  const int token = group.first_token + thread / kHeads;
  const bool exists = thread < group.tokens * kHeads;
  prefetch_line(p.q.at(token, thread % kHeads), exists);
  prefetch_line(p.weights.at(token, thread % kHeads), exists && thread % kLanes == 0);
}

// A lane reads chunks l % 4 and l % 4 + 4 of its keys whole. To meet them in the product, each 64
// bytes of a query are stored as the transpose of their 4 x 4 words.
template <int kHeads>
ATTN_DEVICE void load_queries(const RunParams& p, const Group& group, int sets, Shared& shared) {
  const int rows = sets * kSetRows;
#pragma unroll 1
  for (int i = thread_id(); i < 2 * rows; i += kThreads) {
    const int row = i / 2;
    const int token = group.first_token + lesser(row / kHeads, group.tokens - 1);
    const auto* chunks = p.q.at<const uint4>(token, row % kHeads) + i % 2 * 4;
    const uint4 a = chunks[0], b = chunks[1], c = chunks[2], d = chunks[3];
    const float weight = *p.weights.at<float>(token, row % kHeads);
    const uint4 words[] = {
        {a.x, b.x, c.x, d.x}, {a.y, b.y, c.y, d.y}, {a.z, b.z, c.z, d.z}, {a.w, b.w, c.w, d.w}};
    const int column = row % kSetRows;
#pragma unroll
    for (int n = 0; n < 4; ++n)
      store_as(shared.sets[row / kSetRows].bytes + QueryTile::offset(column, i % 2 * 4 + n),
               words[n]);
    auto* weights = reinterpret_cast<float*>(shared.weights[row / kSetRows][column % 8 / 2]);
    weights[column / 8 * 2 + column % 2] = weight / 2;
  }
  fence_async_proxy();  // Before wgmma reads them.
}

// Of its warp's 16 keys, the one whose score a lane stores.
ATTN_DEVICE uint32_t own_key() { return threadIdx.x % kLanes / 4 + threadIdx.x % 2 * 8; }

// A lane's part of those keys.
struct Keys {
  uint4 chunks[2][2];  // [half of the row][row l / 4 or l / 4 + 8]
  float scale;         // Of its own_key.
};

// Streams a warp's keys of every kGroups-th tile. Each lane looks up the page of one tile.
class KeyStream {
 public:
  ATTN_DEVICE KeyStream(const RunParams& p, const Group& group, Range tiles)
      : p_(p),
        request_(group.request),
        key_((tiles.begin + warp_id() / 4) * kTileKeys + warp_id() % 4 * kWarpKeys),
        end_(lesser(tiles.end * kTileKeys, p.problem.candidates_at(group.last_position()))) {
    look_up();
#pragma unroll
    for (int i = 0; i < kAhead; ++i) prefetch(i);
  }

  // Starts to read the next. Absent ones keep what the registers hold, as no list ranks them.
  ATTN_DEVICE void read(Keys& keys) {
    const Source source = source_of(0);
    prefetch(kAhead);
    if (source.rows != nullptr) {
      const char* const row = source.rows + own_chunk_;
#pragma unroll
      for (int n = 0; n < 4; ++n)
        keys.chunks[n / 2][n % 2] = load_once(row + n % 2 * 8 * kMaxDim + n / 2 * 4 * kChunk);
      keys.scale = load_as<float>(source.rows + (source.to_scales + 4 * own_key()));
    }
    if (++taken_ == kLanes - kAhead) look_up();
  }

 private:
  static constexpr int kStep = kGroups * kTileKeys;

  // Of a warp's 16 keys.
  struct Source {
    const char* rows;  // Null: there are none.
    uint32_t to_scales;
  };

  ATTN_DEVICE void look_up() {
    key_ += taken_ * kStep;
    taken_ = 0;
    const int key = key_ + lane_id() * kStep;
    const Slot slot = key < end_ ? find_key(p_, request_, key) : Slot{};
    found_ = {slot.valid() ? p_.kv.k.at(slot, 0) : nullptr,
              1U * packed_format(ATTN_ROW_PACKED_132).scales_offset(p_.kv.page_tokens, slot.token)};
  }

  ATTN_DEVICE Source source_of(int ahead) const {
    return {from_lane(found_.rows, taken_ + ahead), from_lane(found_.to_scales, taken_ + ahead)};
  }

  ATTN_DEVICE void prefetch(int ahead) const {
    const Source source = source_of(ahead);
    const uint32_t lane = threadIdx.x % kLanes;
    prefetch_line(source.rows + (lane < kWarpKeys ? lane * kMaxDim : source.to_scales),
                  source.rows != nullptr && lane <= kWarpKeys);
  }

  const RunParams& p_;
  int32_t request_;
  int key_;  // The first of the warp's, at the last look_up.
  int end_;
  int taken_ = 0;  // Tiles since then.
  Source found_;   // Lane l has that of the lth of them.
  uint32_t own_chunk_ = lane_id() / 4 * kMaxDim + lane_id() % 4 * kChunk;
};

// Four lanes each have four sums. Lane l gets the total of their sums number l.
ATTN_DEVICE float transposed_total(const float* sums) {
  const bool odd = threadIdx.x % 2 != 0;
  const bool upper = threadIdx.x % 4 >= 2;
  const float low = (odd ? sums[1] : sums[0]) + from_lane_xor(odd ? sums[0] : sums[1], 1);
  const float high = (odd ? sums[3] : sums[2]) + from_lane_xor(odd ? sums[2] : sums[3], 1);
  return (upper ? high : low) + from_lane_xor(upper ? low : high, 2);
}

using Products = float[kSetRows / 2];
using Weights = float4[kSetRows / 16];

// Adds up the heads of each of a set's tokens. x + |x| is twice relu(x), and keeps a NaN.
template <int kHeads>
ATTN_DEVICE void add_heads(const Products& products, const Weights& weights, float* sums) {
#pragma unroll
  for (int n = 0; n < kSetRows / 16; ++n) {
    const float w[] = {weights[n].x, weights[n].y, weights[n].z, weights[n].w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float x = products[8 * n + i];
      float& sum = sums[16 * n / kHeads * 2 + i / 2 % 2];
      sum = fmaf(x + fabsf(x), w[i / 4 * 2 + i % 2], sum);
    }
  }
}

// The lane stores every other token's score, `tokens` in all, from `ranks` on.
template <int kHeads, int kSets>
ATTN_DEVICE void score_tile(const RunParams& p, const Shared& shared, Operand queries,
                            const Keys& keys, Rank* ranks, int tokens) {
  constexpr int kSetTokens = kSetRows / kHeads;
  uint32_t a[4][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto& [row, lower] = keys.chunks[half];
    const uint32_t words[] = {row.x, lower.x, row.y, lower.y, row.z, lower.z, row.w, lower.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) a[2 * half + i / 4][i % 4] = words[i];
  }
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
  float sums[4] = {};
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
    add_heads<kHeads>(products[set % 2], weights, sums + set * kSetTokens % 2 * 2);
    if ((set + 1) * kSetTokens % 2 != 0 && set + 1 < kSets) continue;
    const int pair = set * kSetTokens / 2;
    const Rank rank = rank_of(keys.scale * transposed_total(sums));
    if (pair < tokens) ranks[1U * 2 * pair * p.workspace.list_stride] = rank;
    for (float& sum : sums) sum = 0;
  }
  pin(a);
}

template <int kHeads, int kSets>
ATTN_DEVICE void score_tiles(const RunParams& p, const Group& group, Range tiles,
                             const Shared& shared, KeyStream& stream, Keys& next) {
  const int own_token = lane_id() % 4 / 2;
  Rank* const ranks =
      p.ranks_of(group.first_token + own_token, 0) + warp_id() % 4 * kWarpKeys + own_key();
  const int tokens = (group.tokens + 1 - own_token) / 2;
  const int end = uniform(tiles.end);
#pragma unroll 1
  for (int tile = uniform(tiles.begin) + warp_id() / 4; tile < end; tile += kGroups) {
    const Keys keys = next;
    stream.read(next);
    // An offset that the compiler cannot see through, or it would keep every descriptor at hand.
    const Operand queries = Operand(shared.sets[0]) + (tile >> 31);
    score_tile<kHeads, kSets>(p, shared, queries, keys, ranks + tile * kTileKeys, tokens);
  }
}

template <int kHeads>
__global__ void __maxnreg__(kRegisters)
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
    prefetch_queries<kHeads>(p, group);
    KeyStream stream(p, group, tiles);
    __syncthreads();  // All are done with the last group's queries.
    load_queries<kHeads>(p, group, sets, shared);
    Keys next{};
    stream.read(next);
    __syncthreads();
    if (sets == 1) score_tiles<kHeads, 1>(p, group, tiles, shared, stream, next);
    if (sets == 2) score_tiles<kHeads, 2>(p, group, tiles, shared, stream, next);
    if (sets == 4) score_tiles<kHeads, 4>(p, group, tiles, shared, stream, next);
    if (sets == kMaxSets) score_tiles<kHeads, kMaxSets>(p, group, tiles, shared, stream, next);
  });
  wait_for_prior_kernel();  // Even without work.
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
