#include "src/verify/placement.h"

#include <algorithm>

namespace attn::test {
namespace {

constexpr int32_t kSpareRows = 3;

// Every position before this one is left of the window, or the chunk, of every query.
int32_t first_used_position(const attn_plan_desc& plan, const ref_request& request) {
  if (request.q_len == 0) return request.kv_len;
  const int32_t first_query = request.kv_len - request.q_len;
  const int32_t lowest = request.tree_len > 0 ? request.kv_len - request.tree_len : first_query;
  int32_t first = plan.chunk_size > 0 ? lowest / plan.chunk_size * plan.chunk_size : 0;
  for (int64_t s = 0; s < request.num_spans; ++s) {
    if (request.spans[2 * s + 1] > first_query) first = std::min(first, request.spans[2 * s]);
  }
  if (plan.window > 0) first = std::max(first, lowest - plan.window + 1);
  return std::max(first, 0);
}

}  // namespace

Placement::Placement(const attn_plan_desc& plan, const ref_request& request)
    : plan_(plan), kv_len_(request.kv_len), first_used_(first_used_position(plan, request)) {
  if (plan.top_k == 0) return;
  const int64_t heads = plan.kv_heads;
  selected_.resize(divide_up(kv_len_, plan.block_size) * heads);
  for (int64_t i = 0; i < request.q_len * heads * plan.top_k; ++i) {
    const int32_t block = request.block_indices[i];
    const bool read =
        request.index_lens == nullptr || i % plan.top_k < request.index_lens[i / plan.top_k];
    if (read && block >= 0) selected_[block * heads + i / plan.top_k % heads] = 1;
  }
}

int32_t Placement::keys_before(const attn_plan_desc& plan, int32_t position) {
  const int32_t run = plan.cp_interleave;
  const int32_t round = run * plan.cp_size;
  return position / round * run + std::clamp(position % round - plan.cp_rank * run, 0, run);
}

bool Placement::used(int32_t position, int32_t kv_head) const {
  if (position < first_used_) return false;
  return plan_.top_k == 0 || selected_[position / plan_.block_size * plan_.kv_heads + kv_head] != 0;
}

int32_t Placement::position_of(int32_t key) const {
  const int32_t run = plan_.cp_interleave;
  return (key / run * plan_.cp_size + plan_.cp_rank) * run + key % run;
}

void Placement::for_each_owned(const std::function<void(int32_t, int32_t, int32_t)>& visit) const {
  const int32_t end = std::max(keys_before(plan_, kv_len_), shared_keys_);
  for (int32_t key = owns_shared_ ? 0 : shared_keys_; key < end; ++key) {
    const int32_t position = position_of(key);
    for (int32_t head = 0; head < plan_.kv_heads; ++head) {
      if (key < shared_keys_ || used(position, head)) visit(position, head, slot(position));
    }
  }
}

int32_t Placement::slot(int32_t position) const {
  const int32_t key = keys_before(plan_, position);
  if (plan_.page_size == 0) return first_row_ + key;
  return pages_[key / plan_.page_size] * plan_.page_size + key % plan_.page_size;
}

void Placement::place_paged(const std::vector<int32_t>& shared_pages,
                            std::vector<int32_t>& free_pages, bool owns_shared) {
  shared_keys_ = static_cast<int32_t>(shared_pages.size()) * plan_.page_size;
  owns_shared_ = owns_shared;
  pages_ = shared_pages;
  pages_.resize(divide_up(keys_before(plan_, kv_len_), plan_.page_size), -1);
  for_each_owned([&](int32_t position, int32_t, int32_t) {
    int32_t& page = pages_[keys_before(plan_, position) / plan_.page_size];
    if (page >= 0) return;
    // One page stays free, for stale entries to name.
    if (free_pages.size() < 2) throw std::runtime_error("the batch outgrew the case's pages");
    page = free_pages.back();
    free_pages.pop_back();
  });
}

PageTable::PageTable(Target& target, const Layout& layout, int32_t requests, int32_t columns) {
  const auto indices = [&](const char* name, int64_t size) {
    return make_array(target, name, layout.index_dtype, size);
  };
  table.pages_dtype = table.rows_dtype = table.offsets_dtype = layout.index_dtype;
  if (layout.table == Table::kCsr) {
    pages = indices("pages", int64_t{requests} * (columns + 1) + 1);
    offsets = indices("page offsets", requests + 1);
    offsets->bind(table.offsets, table.offsets_bytes);
  } else if (layout.table == Table::kRows) {
    table.columns = columns;
    table.row_stride = columns + 3;
    pages = indices("pages", (requests + kSpareRows) * table.row_stride);
    rows = indices("page rows", requests);
    rows->bind(table.rows, table.rows_bytes);
  } else {
    table.columns = columns;
    pages = indices("pages", int64_t{std::max(requests, 1)} * columns);
  }
  pages->bind(table.pages, table.pages_bytes);
}

void PageTable::fill(const std::vector<std::vector<int32_t>>& lists, int32_t unused_page,
                     Random random) const {
  for (int64_t i = 0; i < pages->size(); ++i) {
    pages->set(i, random.pick({unused_page, unused_page, -1, INT32_MAX, INT32_MIN}));
  }
  const auto requests = static_cast<int32_t>(lists.size());
  const std::vector<int32_t> order = random.permutation(requests + kSpareRows);
  if (offsets) offsets->set(0, 1);
  for (int32_t r = 0; r < requests; ++r) {
    if (rows) rows->set(r, order[r]);
    int64_t entry = first_entry(r);
    for (const int32_t page : lists[r]) {
      if (page >= 0) pages->set(entry, page);
      ++entry;
    }
    if (offsets) offsets->set(r + 1, static_cast<double>(entry + random.between(0, 1)));
  }
  for (const ArrayPtr& array : {pages, rows, offsets}) {
    if (array) array->upload();
  }
}

int64_t PageTable::first_entry(int32_t request) const {
  if (offsets) return static_cast<int64_t>(offsets->get(request));
  if (rows) return static_cast<int64_t>(rows->get(request)) * table.row_stride;
  return request * table.columns;
}

}  // namespace attn::test
