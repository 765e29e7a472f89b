// Finds a request's keys in memory. Nothing here trusts what it reads from the device.
#pragma once

#include "kernels/common/convert.h"
#include "kernels/common/fault.h"
#include "kernels/common/params.h"

namespace attn {

// One request's entries in the page table, or its rows in ragged K and V. All of them are in
// bounds.
struct TableRow {
  int64_t begin = 0;
  int32_t size = 0;
};

// Empty if the table has no sound row for the request.
ATTN_HD TableRow table_row(const PageTable& table, int32_t request) {
  if (!table.offsets && !table.rows) {
    return {request * table.row_stride,
            static_cast<int32_t>(
                request < table.num_rows ? lesser<int64_t>(table.columns, INT32_MAX) : 0)};
  }
  if (table.offsets) {
    if (request + 1 >= table.offsets.size) return {};
    const int64_t begin = table.offsets[request];
    const int64_t end = table.offsets[request + 1];
    if (begin < 0 || end < begin || end > table.pages.size) return {};
    return {begin, static_cast<int32_t>(lesser<int64_t>(end - begin, INT32_MAX))};
  }
  const int64_t row = request < table.rows.size ? table.rows[request] : -1;
  if (row < 0 || row >= table.num_rows) return {};
  return {row * table.row_stride, static_cast<int32_t>(lesser<int64_t>(table.columns, INT32_MAX))};
}

ATTN_HD TableRow table_row(const RunParams& p, const Item& item) {
  if (p.problem.paged) return table_row(p.table, item.request);
  return {item.kv_begin, greater(p.kv.page_tokens - item.kv_begin, 0)};
}

// The page id that the table gives for `key`, unchecked; -1 if it gives none.
ATTN_HD int64_t page_entry(const RunParams& p, TableRow row, int32_t key) {
  const int32_t column = p.problem.page_size.quotient(key);
  if (column >= row.size) return -1;
  return p.problem.paged ? p.table.pages[row.begin + column] : 0;
}

// A page_entry that may still be on its way from memory. Nothing waits for it before page().
class PendingEntry {
 public:
  PendingEntry() = default;
  ATTN_HD explicit PendingEntry(int32_t page) : low_(page), high_(0) {}

  ATTN_HD PendingEntry(const PageTable& table, TableRow row, int32_t column) {
    if (column < row.size) read(table.pages, row.begin + column);
  }

  ATTN_HD PendingEntry(const RunParams& p, TableRow row, int32_t key) {
    const int32_t column = p.problem.page_size.quotient(key);
    if (column >= row.size) return;
    low_ = high_ = 0;
    if (p.problem.paged) read(p.table.pages, row.begin + column);
  }

  // An int32 is not sign-extended: a negative one becomes too large, and fails the same check.
  ATTN_HD int64_t page() const { return static_cast<int64_t>(uint64_t{high_} << 32 | low_); }

 private:
  ATTN_HD void read(const IndexArray& pages, int64_t index) {
    const uint32_t* words = static_cast<const uint32_t*>(pages.data) + index * (pages.wide ? 2 : 1);
    low_ = load_as<uint32_t>(words);
    high_ = 0;
    if (pages.wide) high_ = load_as<uint32_t>(words + 1);
  }

  uint32_t low_ = ~0U;
  uint32_t high_ = ~0U;
};

// Checks a page_entry. A bad one gives an invalid slot.
ATTN_HD Slot checked_slot(const RunParams& p, TableRow row, int32_t key, int64_t page) {
  const bool sound = static_cast<uint64_t>(page) < static_cast<uint32_t>(p.kv.num_pages);
  return {sound ? static_cast<int32_t>(page) : -1, p.problem.paged
                                                       ? p.problem.page_size.remainder(key)
                                                       : static_cast<int32_t>(row.begin) + key};
}

ATTN_HD void report_bad_slot(const RunParams& p, int32_t request) {
  report_fault(p.status, p.problem.paged ? ATTN_FAULT_PAGE : ATTN_FAULT_KV_LEN, request);
}

// The same, and reports a bad one.
ATTN_HD Slot slot_in(const RunParams& p, int32_t request, TableRow row, int32_t key, int64_t page) {
  const Slot slot = checked_slot(p, row, key, page);
  if (!slot.valid()) report_bad_slot(p, request);
  return slot;
}

ATTN_HD Slot find_slot(const RunParams& p, int32_t request, TableRow row, int32_t key) {
  return slot_in(p, request, row, key, page_entry(p, row, key));
}

// The blocks that a sparse item's token has selected for a KV head.
ATTN_HD const int32_t* selected_blocks(const RunParams& p, const Item& item, int32_t head) {
  return p.block_indices.at<int32_t>(item.q_begin + p.problem.group.quotient(item.row_begin), head);
}

// The key at `index` of a sparse item, where `block` is selected_blocks[index / block_size]. It is
// -1 for padding, for another rank's key, and outside `visible`.
ATTN_HD int32_t selected_key(const RunParams& p, const Item& item, Range visible, int32_t block,
                             int32_t index) {
  const Problem& problem = p.problem;
  if (block < -1) report_fault(p.status, ATTN_FAULT_BLOCK, item.request);
  if (block < 0 || block > problem.block_size.quotient(item.kv_len)) return -1;
  const int32_t position = block * problem.block_size.value + problem.block_size.remainder(index);
  if (!problem.shard.holds(position)) return -1;
  const int32_t key = problem.shard.keys_before(position);
  return visible.contains(key) ? key : -1;
}

}  // namespace attn
