// The arguments of attn_select's kernels, on every backend.
//
// candidate  What a list may name: an entry of the cache, or a block of keys.
// list       A token's chosen candidates. It has one, or with block scores one for each head.
// round      Neighbouring tokens whose scores fit in the workspace together. Each round takes two
//            launches: one scores, and one keeps the best.
// group      Neighbouring tokens of a request, which share each read of a key.
// tile       As many neighbouring candidates as a kernel scores at once.
#pragma once

#include "kernels/common/convert.h"
#include "kernels/common/paging.h"

namespace attn::select {

constexpr int32_t kMaxDim = 128;

struct Problem {
  bool by_blocks = false;
  int32_t heads = 0;
  int32_t dim = 0;
  attn_dtype q_dtype = 0;
  attn_dtype kv_dtype = 0;
  attn_row_format row_format = ATTN_ROW_PLAIN;
  Divisor page_size;

  int32_t max_requests = 0;
  int32_t max_tokens = 0;
  int32_t max_query_len = 0;
  int32_t max_kv_len = 0;

  int32_t top_k = 0;
  Divisor span;  // The positions that a candidate stands for.
  bool expands = false;
  int32_t first_blocks = 0;
  int32_t last_blocks = 0;
  bool indices_are_slots = false;

  ATTN_HD int32_t lists() const { return by_blocks ? heads : 1; }
  ATTN_HD int32_t list_width() const { return expands ? (top_k + 1) * span.value - 1 : top_k; }

  // Of a token. A block counts from its first position on, and an entry from its last.
  ATTN_HD int32_t candidates_at(int32_t position) const {
    return by_blocks ? span.ceiling(position + 1) : span.quotient(position + 1);
  }

  ATTN_HD bool is_forced(int32_t block, int32_t position) const {
    return block < first_blocks || block >= candidates_at(greater(position, 0)) - last_blocks;
  }
};

// How a kernel wants its work cut.
struct Tiling {
  int32_t tokens = 0;  // In a group, at most.
  int32_t candidates = 0;
  int32_t workers = 0;
  int32_t group_cost = 0;  // The tiles that take as long as starting on another group.
};

struct alignas(16) Header {
  uint64_t signature;
  int64_t token_end;  // The last query offset.
};

struct Token {
  int32_t request;
  int32_t position;    // Negative for a row of padding, or one of a request that is at fault.
  int32_t group_size;  // 0 unless it is a group's first.
  int32_t group_first;
};

struct Group {
  int32_t request;
  int32_t first_token;
  int32_t tokens;
  int32_t position;  // Of the first.
  int32_t tiles;

  ATTN_HD int32_t last_position() const { return position + tokens - 1; }
};

// A worker's part of a round, which may go on through later groups.
struct alignas(16) Share {
  int32_t group;
  int32_t first_tile;
  int32_t tiles;  // With the group_cost of each later group.
  Group first;    // A copy, which saves a trip to memory.
};

// A score, as an integer of the same order. NaN is above every number, so that it reaches
// attention.
using Rank = uint32_t;
constexpr Rank kForced = ~Rank{0};
constexpr int32_t kLineRanks = 32;  // In a line of memory. A list has whole lines.

ATTN_HD Rank rank_of(float score) {
  constexpr uint32_t kSign = 1U << 31;
  if (detail::is_nan(score)) return kForced - 1;
  const uint32_t bits = bits_of(score);
  return bits > kSign ? ~bits : bits | kSign;  // Both zeros get the same.
}

struct Workspace {
  uint64_t signature = 0;
  Tiling tiling;
  int32_t round_tokens = 0;
  int32_t list_stride = 0;  // Holds whole tiles.

  Header* header = nullptr;
  Token* tokens = nullptr;  // [max_tokens]
  Group* groups = nullptr;  // [max_tokens]. A round's start where its tokens do.
  Share* shares = nullptr;  // [rounds, workers]
  Rank* ranks = nullptr;    // [round_tokens, lists, list_stride]
};

struct ScheduleParams {
  Problem problem;
  Workspace workspace;
  int32_t num_requests = 0;
  IndexArray q_offsets;
  IndexArray kv_lens;
  uint64_t* status = nullptr;
};

// For one round.
struct RunParams {
  Problem problem;
  Workspace workspace;
  int32_t round = 0;
  int32_t num_tokens = 0;
  Rows q;
  Rows weights;
  KvView kv;
  PageTable table;
  Rows indices;
  Rows index_lens;  // Optional.
  uint64_t* status = nullptr;

  ATTN_HD Range tokens() const {
    const int32_t first = round * workspace.round_tokens;
    return {first, lesser(first + workspace.round_tokens, num_tokens)};
  }

  ATTN_HD bool is_scheduled() const { return workspace.header->signature == workspace.signature; }

  ATTN_HD Rank* ranks_of(int32_t token, int32_t list) const {
    const int64_t row = int64_t{token - tokens().begin} * problem.lists() + list;
    return workspace.ranks + row * workspace.list_stride;
  }
};

// Where the request's entry or key lies. Invalid, and reported, if its page is bad.
ATTN_HD Slot find_key(const RunParams& p, int32_t request, int32_t key) {
  const TableRow row = table_row(p.table, request);
  const int32_t column = p.problem.page_size.quotient(key);
  const int64_t page = column < row.size ? p.table.pages[row.begin + column] : -1;
  if (page >= 0 && page < p.kv.num_pages)
    return {static_cast<int32_t>(page), p.problem.page_size.remainder(key)};
  report_fault(p.status, ATTN_FAULT_PAGE, request);
  return {};
}

// Calls visit(group, tiles) for each group that the worker has some tiles of.
template <class Visitor>
ATTN_HD void for_each_group(const RunParams& p, int32_t worker, const Visitor& visit) {
  Share share = p.workspace.shares[p.round * p.workspace.tiling.workers + worker];
  if (!p.is_scheduled()) return;
  while (share.tiles > 0) {
    Group& group = share.first;
    const int32_t end = lesser(group.tiles, share.first_tile + share.tiles);
    group.tokens = lesser(group.tokens, p.num_tokens - group.first_token);
    if (group.tokens > 0) visit(group, Range{share.first_tile, end});
    const int32_t used = end - share.first_tile + p.workspace.tiling.group_cost;
    share = {share.group + 1, 0, share.tiles - used};
    if (share.tiles > 0) group = p.workspace.groups[share.group];
  }
}

}  // namespace attn::select
