// A GPU block's equal share of a round's sorted pairs, and its shared memory.
#pragma once

#include "kernels/common/lane_sums.h"
#include "kernels/common/mask.h"
#include "kernels/common/paging.h"
#include "kernels/common/warmer.h"
#include "kernels/sm90/block_prefill/round.h"
#include "kernels/sm90/common/ring.h"
#include "kernels/sm90/ptx/wgmma.h"

namespace attn::sm90::block_prefill {

// K takes the type of Q. Over FP8, so that it widens in one step, V takes fp16.
template <attn_dtype kQueryType, bool kFp8Cache>
struct Config {
  static constexpr bool kFp8 = kFp8Cache;
  static constexpr attn_dtype kScoreType = kQueryType;
  static constexpr attn_dtype kValueType = kFp8 ? ATTN_DTYPE_F16 : kQueryType;
};

constexpr int kGroups = 3;  // That compute.
constexpr int kThreads = (1 + kGroups) * kWarpgroup;
constexpr int kStages = 2;
constexpr int kWarpRows = 16;
constexpr int kTileRows = 4 * kWarpRows;

struct alignas(16) Pair {
  int32_t index;
  int32_t token;
  Range visible;  // Of the block's keys.
};

// Neighbouring pairs of a share that have the same block.
struct alignas(16) Run {
  int32_t first_pair;
  int32_t head;
  int32_t request;
  int32_t first_key;
  Range stored;
  TableRow table_row;
};

// As many of a run's pairs as fill the rows of a product.
struct alignas(16) RowTile {
  int32_t run;
  int32_t head;
  Range pairs;
};

// It has at most a pair for each thread.
class Share {
 public:
  // All threads call it, on an object in shared memory.
  ATTN_DEVICE void find(const RunParams& p, const Round& round) {
    const int thread = thread_id();
    const Segment segment = lane_id() < kSegments ? round.segments[lane_id()] : Segment{};
    const int through = sum_through_lane(segment.pairs);
    const unsigned total = from_lane(through, kLanes - 1);
    const int first = static_cast<int>(total * blockIdx.x / gridDim.x);
    const int count = static_cast<int>(total * (blockIdx.x + 1) / gridDim.x) - first;
    int number = 0;
    for (int n = 0; n < kSegments; ++n) number += from_lane(through, n) <= first + thread ? 1 : 0;
    const int place = first + thread - from_lane(through - segment.pairs, number);

    Run run;
    const bool starts_run = thread < count && read_pair(p, round, number, place, run);
    const RunningSum runs = running_sum<kThreads / kLanes>(starts_run ? 1 : 0, warp_sums_);
    if (starts_run) runs_[runs.before] = run;
    if (thread == 0) runs_[runs.total].first_pair = count, run_count_ = runs.total;
    __syncthreads();  // Publishes the runs.
    if (count > 0) list_tiles(kTileRows >> round.group_bits, runs.before - (starts_run ? 0 : 1));
  }

  ATTN_DEVICE int runs() const { return run_count_; }
  ATTN_DEVICE const Run& run(int r) const { return runs_[r]; }
  ATTN_DEVICE const Pair& pair(int n) const { return pairs_[n]; }

  // Those past the last have no pairs, and the run after the last.
  ATTN_DEVICE RowTile tile(int t) const { return tiles_[t]; }

 private:
  // Notes that place of segment `number` as the thread's pair. Returns whether it starts `run`.
  ATTN_DEVICE bool read_pair(const RunParams& p, const Round& round, int number, int place,
                             Run& run) {
    const Segment segment = round.segments[number];
    const SortedPair* const sorted =
        round.sorted + (segment.lists.begin << round.list_bits) + place;
    const auto [index, block] = *sorted;
    const bool starts_run = thread_id() == 0 || place == 0 || sorted[-1].block != block;
    const Item& item = p.workspace.prefill_items[segment.item];
    const int token = segment.token_of(index >> round.list_bits);
    const int first_key = block * kBlockKeys;
    const Range seen = intersection(plain_keys(p.problem, item, token - item.q_begin),
                                    {first_key, first_key + kBlockKeys});
    pairs_[thread_id()] = {index, token, {seen.begin - first_key, seen.end - first_key}};
    run = {thread_id(), segment.head, item.request, first_key, item.stored, table_row(p, item)};
    return starts_run;
  }

  // The thread's pair, if it has one, is in run `r`.
  ATTN_DEVICE void list_tiles(int tile_pairs, int r) {
    const int thread = thread_id();
    const Range run{runs_[r].first_pair, runs_[r + 1].first_pair};
    const bool starts_tile = thread < run.end && ((thread - run.begin) & (tile_pairs - 1)) == 0;
    const RunningSum tiles = running_sum<kThreads / kLanes>(starts_tile ? 1 : 0, warp_sums_);
    if (starts_tile)
      tiles_[tiles.before] = {r, runs_[r].head, {thread, lesser(thread + tile_pairs, run.end)}};
    if (thread < kGroups) tiles_[tiles.total + thread] = {run_count_};
    __syncthreads();  // Publishes them.
  }

  Pair pairs_[kThreads];
  Run runs_[kThreads + 1];
  RowTile tiles_[kThreads + kGroups];
  int32_t warp_sums_[kLanes];
  int32_t run_count_;
};

using KvTile = Tile<kBlockKeys, 2 * kDim>;
using QueryTile = Tile<kWarpRows, 2 * kDim>;

struct Shared {
  KvTile k[kStages];  // A stage holds the block of a run.
  KvTile v[kStages];
  QueryTile q[4 * kGroups];  // One for each warp.
  Ring<kStages> ring;
  Share share;
  ParameterWarmer<kThreads / kLanes> warmer;
};

}  // namespace attn::sm90::block_prefill
