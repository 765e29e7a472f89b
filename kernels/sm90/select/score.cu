// The lightning indexer's scores on Hopper, in FP8.
//
// Keys are the rows of each product and go straight from memory into registers, so warpgroups take
// tiles of their own and never wait for each other. The columns are a set of the group's heads, in
// shared memory. A thread then holds a quarter of a token's heads for two keys, and adds them up
// while other warpgroups use the tensor cores.
#include "kernels/common/dependent_launch.h"
#include "kernels/common/packed_row.h"
#include "kernels/common/paging.h"
#include "kernels/sm90/ptx/copy.h"
#include "kernels/sm90/ptx/wgmma.h"
#include "kernels/sm90/select/launch.h"
#include "src/base/cuda/runtime.h"

namespace attn::select::sm90 {
namespace {

using namespace attn::sm90;

constexpr int kGroups = 3;
constexpr int kThreads = kGroups * kWarpgroup;
constexpr int kAhead = 4;  // A warpgroup's tiles from the one that it reads to the one prefetched.

using QueryTile = Tile<kSetRows, kMaxDim>;

struct Shared {
  QueryTile sets[kMaxSets];
  // For each lane of four, the halved weights of its columns. The padding spreads them over banks.
  float4 weights[kMaxSets][4][kSetRows / 16 + 1];
};

// A lane reads chunks l % 4 and l % 4 + 4 of its keys whole. To meet them in the product, each 64
// bytes of a query are stored as the transpose of their 4 x 4 words.
template <int kHeads>
ATTN_DEVICE void load_queries(const RunParams& p, const Group& group, Shared& shared) {
  const int rows = round_up(group.tokens * kHeads, kSetRows);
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

// A lane's part of its warp's 16 keys.
struct Keys {
  uint4 chunks[2][2];  // [half of the row][row l / 4 or l / 4 + 8]
  float scale;         // Of row l / 4 + l % 2 * 8.
};

// Streams a warp's keys of every kGroups-th tile. Each lane looks up the page of one tile.
class KeyStream {
 public:
  ATTN_DEVICE KeyStream(const RunParams& p, const Group& group, Range tiles)
      : p_(p),
        table_(table_row(p.table, group.request)),
        request_(group.request),
        key_((tiles.begin + warp_id() / 4) * kTileKeys + warp_id() % 4 * kWarpKeys),
        end_(lesser(tiles.end * kTileKeys, p.problem.candidates_at(group.last_position()))) {
    look_up();
#pragma unroll
    for (int i = 1; i < kAhead; ++i) prefetch(i);
  }

  // Starts to read the next. Absent ones keep what the registers hold, as no list ranks them.
  ATTN_DEVICE void read(Keys& keys) {
    const Slot slot = slot_of(0);
    if (slot.valid()) {
      const char* row = p_.kv.k.at(slot, 0) + lane_id() / 4 * kMaxDim + lane_id() % 4 * kChunk;
#pragma unroll
      for (int n = 0; n < 4; ++n)
        keys.chunks[n / 2][n % 2] = load_once(row + n % 2 * 8 * kMaxDim + n / 2 * 4 * kChunk);
      keys.scale = scales_of(slot)[lane_id() / 4 + lane_id() % 2 * 8];
    }
    prefetch(kAhead);
    key_ += kStep;
    if (++taken_ == kLanes - kAhead) look_up();
  }

 private:
  static constexpr int kStep = kGroups * kTileKeys;

  ATTN_DEVICE void look_up() {
    const int key = key_ + lane_id() * kStep;
    const int column = p_.problem.page_size.quotient(key);
    const int64_t page =
        key < end_ && column < table_.size ? p_.table.pages[table_.begin + column] : -1;
    page_ = page >= 0 && page < p_.kv.num_pages ? static_cast<int32_t>(page) : -1;
    if (key < end_ && page_ < 0) report_fault(p_.status, ATTN_FAULT_PAGE, request_);
    taken_ = 0;
  }

  ATTN_DEVICE Slot slot_of(int ahead) const {
    return {from_lane(page_, taken_ + ahead), p_.problem.page_size.remainder(key_ + ahead * kStep)};
  }

  ATTN_DEVICE const float* scales_of(Slot slot) const {
    const int offset =
        packed_format(ATTN_ROW_PACKED_132).scales_offset(p_.kv.page_tokens, slot.token);
    return reinterpret_cast<const float*>(p_.kv.k.at(slot, 0) + offset);
  }

  ATTN_DEVICE void prefetch(int ahead) const {
    const Slot slot = slot_of(ahead);
    const void* row = p_.kv.k.at(slot, 0) + lane_id() * kMaxDim;
    prefetch_line(lane_id() < kWarpKeys ? row : scales_of(slot),
                  slot.valid() && lane_id() <= kWarpKeys);
  }

  const RunParams& p_;
  TableRow table_;
  int32_t request_;
  int key_;  // The first of the warp's next.
  int end_;
  int32_t page_;  // Lane l has that of the lth tile from the last look_up on. -1: none.
  int taken_;     // Tiles since then.
};

// Four lanes each have four sums. Lane l gets the total of their sums number l.
ATTN_DEVICE float transposed_total(const float* sums) {
  const bool odd = lane_id() % 2 != 0;
  const bool upper = lane_id() % 4 >= 2;
  const float low = (odd ? sums[1] : sums[0]) + from_lane_xor(odd ? sums[0] : sums[1], 1);
  const float high = (odd ? sums[3] : sums[2]) + from_lane_xor(odd ? sums[2] : sums[3], 1);
  return (upper ? high : low) + from_lane_xor(upper ? low : high, 2);
}

// Adds up the heads of each of a set's tokens. x + |x| is twice relu(x), and keeps a NaN.
template <int kHeads, int kValues>
ATTN_DEVICE void add_heads(const float (&products)[kValues], const float4* weights, float* sums) {
#pragma unroll
  for (int n = 0; n < kValues / 8; ++n) {
    const float4 four = weights[n];
    const float w[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float x = products[8 * n + i];
      float& sum = sums[16 * n / kHeads * 2 + i / 2 % 2];
      sum = fmaf(x + fabsf(x), w[i / 4 * 2 + i % 2], sum);
    }
  }
}

// `ranks` is the lane's place for the tile and the group's first token.
template <int kHeads>
ATTN_DEVICE void score_tile(const RunParams& p, int tokens, const Shared& shared, const Keys& keys,
                            Rank* ranks) {
  constexpr int kSetTokens = kSetRows / kHeads;
  uint32_t a[4][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto& [row, lower] = keys.chunks[half];
    const uint32_t words[] = {row.x, lower.x, row.y, lower.y, row.z, lower.z, row.w, lower.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) a[2 * half + i / 4][i % 4] = words[i];
  }
#pragma unroll 1
  for (int set = 0; set * kSetTokens < tokens; ++set) {
    float products[kSetRows / 2];
    const Operand queries(shared.sets[set]);
    pin(a);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      wgmma<ATTN_DTYPE_E4M3, false>(products, a[i], queries + 32 * i, i > 0);
    wgmma_commit();
    float sums[2 * kSetTokens] = {};
    wgmma_wait<0>();
    pin(products);
    add_heads<kHeads>(products, shared.weights[set][lane_id() % 4], sums);
    pin(a);
#pragma unroll
    for (int pair = 0; pair < kSetTokens; pair += 2) {
      const float score = keys.scale * transposed_total(sums + 2 * pair);
      const int token = set * kSetTokens + pair + lane_id() % 4 / 2;
      if (token < tokens) ranks[int64_t{token} * p.workspace.list_stride] = rank_of(score);
    }
  }
}

template <int kHeads>
__global__ void __launch_bounds__(kThreads, 1) score_kernel(const __grid_constant__ RunParams p) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  for_each_group(p, static_cast<int32_t>(blockIdx.x), [&](const Group& group, Range tiles) {
    wait_for_prior_kernel();
    KeyStream stream(p, group, tiles);
    Keys next{};
    stream.read(next);
    __syncthreads();  // All are done with the last group's queries.
    load_queries<kHeads>(p, group, shared);
    __syncthreads();
    Rank* const ranks = p.ranks_of(group.first_token, 0) + warp_id() % 4 * kWarpKeys +
                        lane_id() / 4 + lane_id() % 2 * 8;
    const int tokens = uniform(group.tokens);
    const int end = uniform(tiles.end);
#pragma unroll 1
    for (int tile = uniform(tiles.begin) + warp_id() / 4; tile < end; tile += kGroups) {
      const Keys keys = next;
      stream.read(next);
      score_tile<kHeads>(p, tokens, shared, keys, ranks + tile * kTileKeys);
    }
  });
  wait_for_prior_kernel();  // Even without work.
  allow_next_kernel();
}

}  // namespace

void load_score() {
  cuda::load(score_kernel<32>, sizeof(Shared));
  cuda::load(score_kernel<64>, sizeof(Shared));
}

void launch_score(const RunParams& p, void* stream) {
  cuda::launch_dependent(p.problem.heads == 32 ? score_kernel<32> : score_kernel<64>,
                         p.workspace.tiling.workers, kThreads, sizeof(Shared), stream, p);
}

}  // namespace attn::select::sm90
