// What the launches of block-sparse prefill share.
//
// list     The blocks that one token has chosen for one KV head. A call numbers them head by head.
// round    Neighbouring lists whose partial rows fit in the workspace together.
// segment  A round's lists of one request and KV head.
// pair     An entry of a list: a token and a block. Its index is list << list_bits | entry, where
//          lists count from the round's first.
#pragma once

#include <bit>

#include "kernels/common/params.h"
#include "kernels/schedule/rules.h"

namespace attn::sm90::block_prefill {

constexpr int32_t kDim = 128;
constexpr int32_t kBlockKeys = 128;
constexpr int32_t kMaxTopK = 64;
constexpr int32_t kMaxGroup = 64;
constexpr int32_t kMinPairRows = 8;  // So that each half of a warp's accumulator is one pair's.

constexpr int32_t kRoundLists = 2048;
constexpr int32_t kRoundPairs = 1 << 15;
constexpr int32_t kRoundRows = 1 << 19;
constexpr int32_t kMaxBlocks =
    kRoundPairs / kMinTokensPerBlock;  // Of a request: see needs_prefill.

// A segment is known by its first list over kMinSparsePrefillTokens, rounded up.
constexpr int32_t kSegments = kRoundLists / kMinSparsePrefillTokens + 1;

struct alignas(16) Segment {
  int32_t item;
  int32_t head;
  int32_t first_token;
  int32_t pairs;  // That name one of `blocks`. The others are left out.
  Range lists;    // Empty if there is no such segment.
  Range blocks;   // That hold keys which some token of the request may see.

  ATTN_HD int32_t token_of(int32_t list) const { return first_token + list - lists.begin; }

  // The block that a list names at that place. -1 past its end, or past the segment's.
  ATTN_HD int32_t entry(const RunParams& p, int32_t list, int32_t place) const {
    if (list >= lists.end || place >= p.problem.top_k) return -1;
    return p.block_indices.at<int32_t>(token_of(list), head)[place];
  }
};

struct alignas(4) SortedPair {
  uint16_t index;
  uint16_t block;
};

// A pair has a partial row for each query head. Its values are fp16, times a unit of its own.
struct alignas(8) RowWeight {
  float lse2;
  float unit;
};

// A quad of lanes stores a quarter of a row at a time. So that a warp stores whole lines, a pair
// has the first quarters of all its rows, and then the second.
constexpr int32_t kQuarterBytes = kDim / 4 * 2;

struct Round {
  int32_t tokens;  // Of the call, without any rows of padding past the plan's max_tokens.
  Range lists;
  int32_t list_bits;
  int32_t group_bits;  // A pair takes 1 << group_bits rows of a product.
  Segment* segments;   // [kSegments]
  SortedPair* sorted;  // By block within each segment, from the index of its first pair on.
  RowWeight* weights;  // [pairs, group]
  char* values;        // [pairs, 4, group, kQuarterBytes]
};

inline int32_t bits_for(int32_t count) { return std::bit_width(static_cast<uint32_t>(count - 1)); }

inline int32_t round_lists(const Problem& problem) {
  const int32_t pairs = lesser(kRoundPairs, kRoundRows / problem.group.value);
  return lesser(kRoundLists, pairs >> bits_for(problem.top_k));
}

// Points `round` into the memory at `base`, and returns its size.
inline int32_t carve(const Problem& problem, uintptr_t base, Round& round) {
  constexpr uintptr_t kLine = 128;
  const int32_t lists = lesser(round_lists(problem), problem.max_tokens * problem.kv_heads);
  round.list_bits = bits_for(problem.top_k);
  round.group_bits = bits_for(greater(problem.group.value, kMinPairRows));
  const int32_t pairs = lists << round.list_bits;
  uintptr_t end = base;
  const auto take = [&]<class T>(T*& part, int32_t count) {
    part = std::bit_cast<T*>(round_up(end, kLine));
    end = std::bit_cast<uintptr_t>(part) + count * sizeof(T);
  };
  take(round.segments, kSegments);
  take(round.sorted, pairs);
  take(round.weights, pairs * problem.group.value);
  take(round.values, pairs * problem.group.value * 4 * kQuarterBytes);
  return static_cast<int32_t>(end - base + kLine);  // `base` may lie anywhere in a line.
}

void load_sort();
void load_attend(const Problem& problem);
void load_merge();
void launch_sort(const RunParams& p, const Round& round, void* stream);
void launch_attend(const RunParams& p, const Round& round, void* stream);
void launch_merge(const RunParams& p, const Round& round, void* stream);

}  // namespace attn::sm90::block_prefill
