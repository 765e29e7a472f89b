#include "src/verify/replay_buffers.h"

#include <algorithm>

#include "src/verify/numbers.h"
#include "src/verify/packed_rows.h"

namespace attn::test {

using formats::ShapedTensor;

void bind_batch(const Binder& bind, const formats::BatchT& from, attn_batch& batch) {
  batch.num_requests = from.num_requests;
  batch.q_offsets_dtype = bind.indices(ATTN_FIELD(batch, q_offsets), from.q_offsets.get());
  batch.kv_lens_dtype = bind.indices(ATTN_FIELD(batch, kv_lens), from.kv_lens.get());
  batch.kv_offsets_dtype = bind.indices(ATTN_FIELD(batch, kv_offsets), from.kv_offsets.get());
  batch.num_prefixes = static_cast<int32_t>(from.prefix_lens.size());
  bind.array(ATTN_FIELD(batch, prefix_offsets), from.prefix_offsets);
  bind.array(ATTN_FIELD(batch, prefix_lens), from.prefix_lens);
  bind.array(ATTN_FIELD(batch, span_offsets), from.span_offsets);
  bind.array(ATTN_FIELD(batch, spans), from.spans);
  if (from.tree_mask.empty()) return;
  bind.array(ATTN_FIELD(batch, tree_mask), from.tree_mask);
  bind.array(ATTN_FIELD(batch, tree_lens), from.tree_lens);
  bind.array(ATTN_FIELD(batch, tree_positions), from.tree_positions);
}

void bind_packed(const Binder& bind, const formats::TensorT& k, attn_cache_desc& cache) {
  const int64_t bytes = int64_t{cache.page_size} * k.width;
  cache.k_page_stride = (bytes + 15) / 16 * 16;
  std::vector<uint8_t> pages(std::max(cache.num_pages, 1) * cache.k_page_stride);
  for (int64_t page = 0; page < cache.num_pages; ++page)
    std::copy_n(k.data.begin() + page * bytes, bytes, pages.begin() + page * cache.k_page_stride);
  cache.num_pages = std::max(cache.num_pages, 1);
  bind.array(ATTN_FIELD(cache, k), pages);
}

const attn_page_table* bind_table(const Binder& bind, const formats::PagesT& pages,
                                  attn_page_table& table) {
  table.pages_dtype = bind.indices(ATTN_FIELD(table, pages), pages.entries.get());
  table.offsets_dtype = bind.indices(ATTN_FIELD(table, offsets), pages.offsets.get());
  return &table;
}

// Each row is a stretch of a pool, which is much quicker than drawing every value.
void fill_normal(const ShapedTensor& shaped, const std::vector<float>& scales, Random& random) {
  constexpr int32_t kStarts = 1 << 14;
  const int64_t element = ref_dtype_bytes(shaped.dtype);
  const int64_t row_bytes = shaped.tensor->width * element;
  std::vector<uint8_t>& data = shaped.tensor->data;
  data.resize(shaped.bytes());
  std::vector<uint8_t> pool(kStarts * element + row_bytes);
  for (int32_t head = 0; head < shaped.heads && !data.empty(); head++) {
    if (head == 0 || scales.size() > 1) {
      const double scale = scales.empty() ? 1 : scales[head];
      for (int64_t i = 0; i < std::ssize(pool) / element; i++) {
        ref_store(pool.data(), shaped.dtype, i, random.normal() / scale);
      }
    }
    for (int64_t token = 0; token < shaped.tokens; token++) {
      std::copy_n(&pool[random.between(0, kStarts) * element], row_bytes,
                  &data[(token * shaped.heads + head) * row_bytes]);
    }
  }
}

void fill_packed(const ShapedTensor& shaped, attn_row_format format, int32_t dim, Random& random) {
  std::vector<uint8_t>& data = shaped.tensor->data;
  data.resize(shaped.bytes());
  const auto page_bytes = static_cast<size_t>(shaped.page_size) * format;
  std::vector<double> row(dim);
  // Packing is slow, so the first pages repeat.
  const size_t drawn = std::min(data.size(), 16 * page_bytes);
  for (size_t page = 0; page < drawn; page += page_bytes) {
    for (int32_t token = 0; token < shaped.page_size; token++) {
      std::ranges::generate(row, [&] { return random.normal(); });
      PackedSlot{format, &data[page], shaped.page_size, token}.store(row);
    }
  }
  for (size_t i = drawn; i < data.size(); i++) data[i] = data[i - drawn];
}

std::vector<uint8_t> ReplayDevice::bytes_at(const void* from, uint64_t bytes) const {
  std::vector<uint8_t> host(bytes);
  if (bytes > 0) fetch(host.data(), from, bytes);
  return host;
}

}  // namespace attn::test
