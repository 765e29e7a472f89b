// The schedule as it lies in the workspace: what attn_schedule writes and attn_run's kernels read.
//
// packed row   One query token of one of a KV head's query heads. In a request, row r is token
//              r / group, and query head r % group of that KV head.
// tile         As many neighbouring packed rows of a request as a kernel takes at once.
// granule      Tiling::keys neighbouring keys. Keys are cut only between granules.
// item         A tile against a range of keys. It is all that a kernel needs to start.
// split        One of several items that divide the keys of the same tile.
// partial row  A split's result for one row. The finish kernel merges them into the output.
// worker       A GPU block, or a CPU task, that takes one item after another.
// team         Decode workers that take the same items, each for one KV head.
// unit         A decode tile with all of its keys, for one team's KV heads, before it is split.
// work         A prefill item for one KV head. In a sparse plan the item is a whole request.
// pair         Two prefill workers that take the same works, each for half of their rows.
#pragma once

#include "kernels/common/problem.h"
#include "kernels/common/views.h"

namespace attn {

// How a kernel wants its work cut.
struct Tiling {
  int32_t rows = 0;     // Packed rows in an item, at most. 0: the plan has no such kernel.
  int32_t keys = 0;     // Splits fall on multiples of this many keys.
  int32_t workers = 0;  // Blocks, or CPU tasks, that run at once.
  // Decode only: longer queries go to the prefill kernel. For batch invariance it must not depend
  // on the plan's capacities.
  int32_t max_query_len = 0;
  // Roughly how long a worker that is not short of memory bandwidth spends on each key of an item.
  // Where both kernels give it, they run side by side and the schedule divides the SMs by it.
  float key_nanoseconds = 0;
  int32_t saturating_workers = 0;  // Beside prefill, decode takes at most these. 0: any number.
  // Prefill only: the hundredths of their time that workers save as pairs. 0: they cannot pair up.
  int32_t pair_percent = 0;

  // Sparse prefill only: the lists of blocks that it sorts together, and the memory for that.
  int32_t round_lists = 0;
  int32_t scratch_bytes = 0;

  // Fixed costs, each as the number of keys that would take as long. The defaults suit Hopper. To
  // measure one, time a batch with and without that event in `attn bench`, over the same keys.
  int32_t decode_item_cost = 128;    // To start and end an item. Never 0.
  int32_t second_item_cost = 256;    // What a short run loses if a worker has two items, not one.
  int32_t prefill_work_cost = 192;   // To start and end a work, and round it up to whole granules.
  int32_t prefill_split_cost = 384;  // To write a split's partial rows, and merge them.
};

// Some rows of one request against a range of its keys, for each of several KV heads.
struct alignas(16) Item {
  int32_t request;
  int32_t q_begin;  // The request's first query token.
  int32_t q_len;
  int32_t kv_len;  // In global positions.

  int32_t row_begin;
  int32_t row_count;
  // May be empty: the rows must be written all the same. Every key here holds real data, and no key
  // outside may reach a result. In sparse decode the rows are one token's, and these are places in
  // its list: see key_list.h.
  Range keys;

  int32_t head_begin;
  // -1: write the output. Otherwise row i of head head_begin + h goes to partial row
  // partial + h * partial_head_stride + i, without sinks or the output scale.
  int32_t partial;
  int32_t partial_head_stride;
  int32_t tree_len;

  int32_t kv_begin;  // Ragged K and V: the request's first row.
  int32_t unused[3];
  Range spans;
  // Keys that hold real data, `keys` among them. In sparse decode, those that its token may see.
  Range stored;
};

// What worker 0 or 1 of a pair does of an item. It may get no rows, but it reads the same keys.
ATTN_HD Item half_of(Item item, int32_t worker, int32_t worker_rows) {
  const int32_t skipped = lesser(worker * worker_rows, item.row_count);
  item.row_begin += skipped;
  item.row_count = lesser(item.row_count - skipped, worker_rows);
  if (item.partial >= 0) item.partial += skipped;
  return item;
}

// Where a packed row lies in Q and the output.
struct QueryRow {
  int32_t token;
  int32_t head;
};

ATTN_HD QueryRow query_row(const Problem& problem, int32_t q_begin, int32_t kv_head, int32_t row) {
  const int32_t token = problem.group.quotient(row);
  return {q_begin + token, row + (kv_head - token) * problem.group.value};
}

// Partial rows first + s * split_stride + h * head_stride + i, for each split s below `count`.
struct Splits {
  int32_t first;
  int32_t count;
  int32_t split_stride;
  int32_t head_stride;
};

// Rows whose result is the merge of their partial rows.
struct alignas(16) Merge {
  int32_t q_begin;
  int32_t row_begin;
  int32_t row_count;
  int32_t head_begin;
  int32_t head_count;
  int32_t unused[3];
  Splits own;
  Splits prefix;  // Over a shared prefix.
};

// The batch's mask arrays, which stay in the caller's memory.
struct MaskArrays {
  const uint32_t* tree_mask;
  const int32_t* tree_positions;
  const int32_t* spans;
};

struct alignas(16) Header {
  uint64_t signature;    // Of the plan that wrote this.
  int32_t token_end;     // The last query offset, or -1 if the offsets are unsound.
  int32_t decode_teams;  // Teams that have work.

  int32_t prefill_items;
  int32_t section_heads;  // Prefill finishes this many KV heads before it starts on the next.
  int32_t merges;
  int32_t merge_rows;  // The largest head_count * row_count.

  int32_t merge_splits;  // The most partial rows in one merge.
  // The next prefill work to take. The schedule zeroes it, and so does each run's last taker.
  int32_t prefill_ticket;
  int32_t num_requests;
  int32_t prefill_pairs;  // Whether its items are for pairs.
  IndexArray q_offsets;
  MaskArrays masks;
  // Where the prefill kernel's code lies, if it has said so since the schedule. The decode kernel
  // prefetches it.
  const char* prefill_code;
};

// A tiling's sizes, for the schedule to divide by.
struct Cuts {
  Divisor rows;
  Divisor keys;
};

// The parts of a workspace, and the constants of the plan that shape them.
struct Workspace {
  uint64_t signature = 0;  // The plan sets it: see src/core/signature.h.
  Tiling decode;
  Tiling prefill;
  // Worker w takes KV head head_begin + w % team_size of its team's items, so that a team reads
  // neighbouring memory at the same time.
  int32_t team_size = 1;
  int32_t teams = 0;
  int32_t prefill_partial_begin = 0;
  int32_t partial_rows = 0;

  Header* header = nullptr;
  Range* team_items = nullptr;  // [teams], into decode_items.
  Item* decode_items = nullptr;
  Item* prefill_items = nullptr;  // Each is for all KV heads.
  Merge* merges = nullptr;
  float* partial_lse = nullptr;  // [partial_rows], base 2, -inf when empty.
  float* partial_out = nullptr;  // [partial_rows, dim_v], normalised.
  char* scratch = nullptr;       // The prefill kernel's.

  // The schedule's own constants and scratch.
  Cuts decode_cuts;
  Cuts prefill_cuts;
  Divisor head_blocks;     // kv_heads / team_size
  char* ledger = nullptr;  // Used on the CPU, and by batches too large for shared memory.
};

// An item for one KV head.
struct PrefillWork {
  int32_t item;
  int32_t head;
};

// Work `index` of prefill_items * kv_heads, in the order in which it should start.
ATTN_HD PrefillWork prefill_work(int32_t items, int32_t section_heads, int32_t index) {
  const int32_t tile = divided(index, section_heads);
  const int32_t section = divided(tile, items);
  return {tile - section * items, index + (section - tile) * section_heads};
}

}  // namespace attn
