#include "src/capture/metadata.h"

#include <algorithm>

#include "kernels/common/paging.h"
#include "kernels/schedule/request.h"

namespace attn {
namespace {

using formats::BatchT;
using formats::IndicesT;

std::unique_ptr<IndicesT> record_indices(DeviceReader& reader, const IndexArray& array,
                                         int64_t count) {
  return array ? make_indices(array.wide, reader.indices(array, 0, count)) : nullptr;
}

IndexArray view_of(const std::vector<int64_t>& values) {
  return {values.data(), std::ssize(values), true};
}

template <class T>
const T* data_or_null(const std::vector<T>& values) {
  return values.empty() ? nullptr : values.data();
}

// Reads the recorded requests as the schedule does. One that is at fault has no keys.
class Requests {
 public:
  Requests(const RunParams& run, const BatchT& batch)
      : params_{.problem = run.problem, .workspace = run.workspace} {
    params_.num_requests = batch.num_requests;
    params_.q_offsets = view_of(batch.q_offsets->values);
    if (batch.kv_lens) params_.kv_lens = view_of(batch.kv_lens->values);
    params_.tree_lens = data_or_null(batch.tree_lens);
    params_.span_offsets = data_or_null(batch.span_offsets);
    params_.masks = {data_or_null(batch.tree_mask), data_or_null(batch.tree_positions),
                     batch.spans.data()};
    params_.tree_mask_rows =
        std::ssize(batch.tree_mask) / greater(ceil_div(run.problem.max_tree_len, 32), 1);
    params_.num_spans = std::ssize(batch.spans) / 2;
  }

  Item operator[](int32_t r) const { return read_request(params_, r).item; }

 private:
  ScheduleParams params_;
};

// One of a run's two caches.
struct PagedKeys {
  PageTable table;
  int32_t num_pages;
  Divisor page_size;
  bool is_extra;
};

// The entries of a request's lists that are read.
std::vector<int32_t*> listed_by(const Problem& problem, const Item& item, formats::CaptureT& c) {
  std::vector<int32_t*> entries;
  const int64_t heads = problem.kv_heads;
  for (int64_t list = item.q_begin * heads; list < (item.q_begin + item.q_len) * heads; ++list) {
    const int32_t length =
        c.index_lens.empty() ? problem.top_k : lesser(c.index_lens[list], problem.top_k);
    for (int32_t i = 0; i < length; ++i) {
      int32_t& entry = c.block_indices[list * problem.top_k + i];
      if (entry >= 0) entries.push_back(&entry);
    }
  }
  return entries;
}

// The runs of `stored` that those entries name.
std::vector<Range> keys_of(const Problem& problem, const std::vector<int32_t*>& blocks,
                           int32_t kv_len, Range stored) {
  std::vector<Range> keys;
  const int32_t size = problem.block_size.value;
  for (const int32_t* block : blocks) {
    if (*block > problem.block_size.quotient(kv_len)) continue;
    keys.push_back(intersection(stored, {problem.shard.keys_before(*block * size),
                                         problem.shard.keys_before((*block + 1) * size)}));
  }
  return keys;
}

// A slot past the end of the cache stays past it.
void renumber_slot(int32_t& slot, Divisor page_size, Renumbering& renumber) {
  const int64_t page = renumber(page_size.quotient(slot));
  const int64_t moved = page * page_size.value + page_size.remainder(slot);
  slot = page < 0 ? INT32_MAX : static_cast<int32_t>(lesser<int64_t>(moved, INT32_MAX));
}

// A table with its row lookups on the host. Its entries stay on the device.
struct HostTable {
  HostTable(DeviceReader& reader, const PageTable& given, int32_t requests)
      : table(given),
        rows(reader.indices(given.rows, 0, lesser<int64_t>(given.rows.size, requests))),
        starts(
            reader.indices(given.offsets, 0, lesser<int64_t>(given.offsets.size, requests + 1))) {
    if (!rows.empty()) table.rows = view_of(rows);
    if (!starts.empty()) table.offsets = view_of(starts);
  }
  HostTable(const HostTable&) = delete;
  HostTable& operator=(const HostTable&) = delete;

  PageTable table;
  std::vector<int64_t> rows;
  std::vector<int64_t> starts;
};

std::unique_ptr<formats::PagesT> pages_of(DeviceReader& reader, const RunParams& run,
                                          const PagedKeys& cache, formats::CaptureT& capture) {
  const Problem& problem = run.problem;
  const int32_t count = capture.batch->num_requests;
  const HostTable host(reader, cache.table, count);
  const PageTable& table = host.table;
  auto pages = std::make_unique<formats::PagesT>();
  Renumbering renumber(cache.num_pages, pages->original_ids);
  const Requests requests(run, *capture.batch);
  const bool is_listed = problem.top_k > 0 && cache.is_extra == problem.has_extra;
  std::vector<int64_t> offsets = {0};
  std::vector<int64_t> entries;
  for (int32_t r = 0; r < count; ++r) {
    const Item item = requests[r];
    const Range stored =
        cache.is_extra ? Range{0, problem.entries_at(item.kv_len - 1)} : item.stored;
    const TableRow row = table_row(table, r);
    const int32_t columns = lesser(cache.page_size.ceiling(greater(stored.end, 0)), row.size);
    const std::vector<int64_t> given = reader.indices(table.pages, row.begin, columns);
    const auto first = std::ssize(entries);
    entries.resize(first + columns, -1);
    offsets.push_back(std::ssize(entries));
    if (item.stored.empty() || item.q_begin + item.q_len > run.num_tokens) continue;

    std::vector<Range> used = {stored};
    if (is_listed && problem.indices_are_slots) {
      for (int32_t* slot : listed_by(problem, item, capture))
        renumber_slot(*slot, cache.page_size, renumber);
      continue;
    }
    if (is_listed) used = keys_of(problem, listed_by(problem, item, capture), item.kv_len, stored);
    for (const Range keys : used) {
      const int32_t end = keys.empty() ? 0 : lesser(cache.page_size.ceiling(keys.end), columns);
      for (int32_t column = cache.page_size.quotient(keys.begin); column < end; ++column) {
        entries[first + column] = renumber(given[column]);
      }
    }
  }
  reader.reserve(offsets.size() * sizeof(int64_t) + pages->original_ids.size() * sizeof(int32_t));
  pages->offsets = make_indices(table.pages.wide, std::move(offsets));
  pages->entries = make_indices(table.pages.wide, std::move(entries));
  return pages;
}

}  // namespace

std::unique_ptr<IndicesT> make_indices(bool wide, std::vector<int64_t> values) {
  auto indices = std::make_unique<IndicesT>();
  indices->dtype = wide ? formats::Dtype::i64 : formats::Dtype::i32;
  indices->values = std::move(values);
  return indices;
}

int32_t Renumbering::operator()(int64_t page) {
  if (page < 0 || page >= num_pages_) return -1;
  const auto [place, is_new] = ids_.try_emplace(page, static_cast<int32_t>(ids_.size()));
  if (is_new) original_ids_.push_back(static_cast<int32_t>(page));
  return place->second;
}

std::unique_ptr<BatchT> record_lengths(DeviceReader& reader, int32_t requests,
                                       const IndexArray& q_offsets, const IndexArray& kv_lens) {
  auto batch = std::make_unique<BatchT>();
  batch->num_requests = requests;
  batch->q_offsets = record_indices(reader, q_offsets, requests + int64_t{1});
  batch->kv_lens = record_indices(reader, kv_lens, requests);
  return batch;
}

std::unique_ptr<formats::PagesT> record_first_pages(DeviceReader& reader, const PageTable& table,
                                                    int32_t num_pages,
                                                    std::span<const int32_t> counts) {
  const auto requests = static_cast<int32_t>(counts.size());
  const HostTable host(reader, table, requests);
  auto pages = std::make_unique<formats::PagesT>();
  Renumbering renumber(num_pages, pages->original_ids);
  std::vector<int64_t> offsets = {0};
  std::vector<int64_t> entries;
  for (int32_t r = 0; r < requests; ++r) {
    const TableRow row = table_row(host.table, r);
    for (const int64_t page : reader.indices(table.pages, row.begin, lesser(counts[r], row.size))) {
      entries.push_back(renumber(page));
    }
    offsets.push_back(std::ssize(entries));
  }
  pages->offsets = make_indices(table.pages.wide, std::move(offsets));
  pages->entries = make_indices(table.pages.wide, std::move(entries));
  return pages;
}

std::unique_ptr<BatchT> record_batch(DeviceReader& reader, const ScheduleParams& p,
                                     int32_t num_tokens) {
  const int64_t requests = p.num_requests;
  auto batch = record_lengths(reader, p.num_requests, p.q_offsets, p.kv_lens);
  batch->kv_offsets = record_indices(reader, p.kv_offsets, requests + 1);
  batch->prefix_offsets = reader.array(p.prefix_offsets, p.num_prefixes + 1);
  batch->prefix_lens = reader.array(p.prefix_lens, p.num_prefixes);

  const int32_t tree_len = p.problem.max_tree_len;
  const int64_t tree_rows = lesser<int64_t>(p.tree_mask_rows, num_tokens);
  batch->tree_mask = reader.array(p.masks.tree_mask, tree_rows * ceil_div(tree_len, 32));
  batch->tree_lens = reader.array(p.tree_lens, requests);
  batch->tree_positions = reader.array(p.masks.tree_positions, requests * tree_len);

  batch->span_offsets = reader.array(p.span_offsets, requests + 1);
  if (batch->span_offsets.empty()) return batch;
  const auto spans = clamped<int64_t>(std::ranges::max(batch->span_offsets), 0, p.num_spans);
  batch->spans = reader.array(p.masks.spans, 2 * spans);
  return batch;
}

void record_pages(DeviceReader& reader, const RunParams& run, formats::CaptureT& capture) {
  const Problem& p = run.problem;
  capture.pages = pages_of(reader, run, {run.table, run.kv.num_pages, p.page_size, false}, capture);
  if (!p.has_extra) return;
  const PagedKeys extra{run.extra_table, run.extra_kv.num_pages, p.extra_page_size, true};
  capture.extra_pages = pages_of(reader, run, extra, capture);
}

}  // namespace attn
