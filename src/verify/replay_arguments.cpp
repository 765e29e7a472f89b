#include "src/verify/replay_arguments.h"

#include <algorithm>
#include <cstring>

#include "src/base/run_arrays.h"
#include "src/verify/numbers.h"
#include "src/verify/packed_rows.h"
#include "src/verify/util.h"

namespace attn::test {
namespace {

using formats::CaptureT;
using formats::ShapedTensor;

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

void fill_packed(const ShapedTensor& shaped, const formats::PlanT& plan, Random& random) {
  std::vector<uint8_t>& data = shaped.tensor->data;
  data.resize(shaped.bytes());
  const auto page_bytes = static_cast<size_t>(shaped.page_size) * plan.row_format;
  std::vector<double> row(plan.dim_qk);
  // Packing is slow, so the first pages repeat.
  const size_t drawn = std::min(data.size(), 16 * page_bytes);
  for (size_t page = 0; page < drawn; page += page_bytes) {
    for (int32_t token = 0; token < shaped.page_size; token++) {
      std::ranges::generate(row, [&] { return random.normal(); });
      PackedSlot{plan.row_format, &data[page], shaped.page_size, token}.store(row);
    }
  }
  for (size_t i = drawn; i < data.size(); i++) data[i] = data[i - drawn];
}

// Sets a buffer of the API and its extent. An empty array leaves them NULL and 0.
class Binder {
 public:
  explicit Binder(const Arguments::Place& place) : place_(place) {}

  template <typename Field>
  void bytes(Field*& field, uint64_t& extent, const void* data, uint64_t size) const {
    field = static_cast<Field*>(place_(data, size));
    extent = size;
  }

  template <typename Field, typename T>
  void array(Field*& field, uint64_t& extent, const std::vector<T>& values) const {
    if (!values.empty()) bytes(field, extent, values.data(), values.size() * sizeof(T));
  }

  template <typename Field>
  void input(Field*& field, uint64_t& extent, const formats::TensorT* tensor) const {
    if (tensor == nullptr || tensor->width == 0) return;
    bytes(field, extent, tensor->data.data(), tensor->data.size());
  }

  attn_dtype indices(const void*& field, uint64_t& extent, const formats::IndicesT* from) const {
    if (from == nullptr) return ATTN_DTYPE_DEFAULT;
    if (from->dtype == formats::Dtype::i64) {
      array(field, extent, from->values);
    } else {
      array(field, extent, std::vector<int32_t>(from->values.begin(), from->values.end()));
    }
    return static_cast<attn_dtype>(from->dtype);
  }

 private:
  const Arguments::Place& place_;
};

#define ATTN_FIELD(args, x) (args).x, (args).x##_bytes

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

// A cache and the arguments of a ragged run give these the same names.
template <typename Struct>
void bind_keys(const Binder& bind, const CaptureT& capture, const formats::TensorT& k, Struct& to) {
  bind.input(ATTN_FIELD(to, k), &k);
  bind.input(ATTN_FIELD(to, v), capture.v.get());
  bind.array(ATTN_FIELD(to, k_scale), k.scales);
  bind.array(ATTN_FIELD(to, v_scale), capture.v->scales);
}

void bind_cache(const Binder& bind, const CaptureT& capture, const ShapedTensor& k,
                attn_cache_desc& cache) {
  const formats::PlanT& plan = *capture.plan;
  cache.dtype = static_cast<attn_dtype>(plan.kv_dtype);
  cache.num_pages = static_cast<int32_t>(k.pages->original_ids.size());
  cache.page_size = k.page_size;
  cache.kv_heads = plan.kv_heads;
  cache.dim_qk = plan.dim_qk;
  cache.dim_v = plan.dim_v;
  cache.row_format = plan.row_format;
  bind_keys(bind, capture, *k.tensor, cache);
  if (cache.num_pages > 0) return;
  // A cache has at least one page, even for a run that reads none.
  cache.num_pages = 1;
  const uint64_t column = uint64_t{1} * k.page_size * plan.kv_heads * ref_dtype_bytes(cache.dtype);
  bind.bytes(ATTN_FIELD(cache, k), nullptr, column * capture.k->width);
  if (cache.v != nullptr) bind.bytes(ATTN_FIELD(cache, v), nullptr, column * plan.dim_v);
}

const attn_page_table* bind_table(const Binder& bind, const formats::PagesT& pages,
                                  attn_page_table& table) {
  table.pages_dtype = bind.indices(ATTN_FIELD(table, pages), pages.entries.get());
  table.offsets_dtype = bind.indices(ATTN_FIELD(table, offsets), pages.offsets.get());
  return &table;
}

void bind_scores(const Binder& bind, const CaptureT& capture, attn_run_args& run) {
  for_each_run_array(*capture.plan, [&](const RunArray& /*array*/, auto member, auto fields) {
    bind.array(member(run), std::get<1>(fields(run)), member(capture));
  });
  if (capture.sinks.empty()) return;
  run.sinks_dtype = static_cast<attn_dtype>(capture.sinks_dtype);
  std::vector<uint8_t> sinks(capture.sinks.size() * ref_dtype_bytes(run.sinks_dtype));
  for (int64_t head = 0; head < std::ssize(capture.sinks); head++) {
    ref_store(sinks.data(), run.sinks_dtype, head, capture.sinks[head]);
  }
  bind.array(ATTN_FIELD(run, sinks), sinks);
}

}  // namespace

void invent_inputs(CaptureT& capture) {
  Random random(1);
  for (const ShapedTensor& shaped : tensors_of(capture)) {
    if (!shaped.is_input) continue;
    if (shaped.pages != nullptr && shaped.tensor->width > 0 &&
        capture.plan->row_format != ATTN_ROW_PLAIN) {
      fill_packed(shaped, *capture.plan, random);
      continue;
    }
    const formats::TensorT* scaled = shaped.tensor;
    if (scaled == capture.q_rope.get()) scaled = capture.q.get();
    if (scaled == capture.k_rope.get()) scaled = capture.k.get();
    fill_normal(shaped, scaled->scales, random);
  }
  // The recorded scale suited other values.
  if (ref_dtype_bytes(static_cast<attn_dtype>(capture.plan->out_dtype)) == 1) {
    capture.out->scales = {1.0F / 32};
  }
}

Arguments::Arguments(const CaptureT& capture, const Place& place) {
  const Binder bind(place);
  bind_batch(bind, *capture.batch, batch);
  bind_scores(bind, capture, run);
  run.num_tokens = capture.num_tokens;
  run.keep_padding = capture.keep_padding ? 1 : 0;
  for (const formats::TensorT* tail : {capture.q_rope.get(), capture.k_rope.get()}) {
    if (tail != nullptr) run.rope_dim = tail->width;
  }
  bind.input(ATTN_FIELD(run, q), capture.q.get());
  bind.input(ATTN_FIELD(run, q_rope), capture.q_rope.get());
  bind.array(ATTN_FIELD(run, q_scale), capture.q->scales);
  bind.array(ATTN_FIELD(run, out_scale), capture.out->scales);
  for (const ShapedTensor& shaped : tensors_of(capture)) {
    if (shaped.tensor == capture.out.get()) place_out(shaped, place);
    if (shaped.tensor == capture.lse.get())
      bind.bytes(ATTN_FIELD(run, lse), nullptr, shaped.bytes());
    if (shaped.tensor == capture.k.get() && capture.pages) bind_cache(bind, capture, shaped, cache);
    if (shaped.tensor == capture.extra_k.get()) bind_cache(bind, capture, shaped, extra_cache);
  }

  if (capture.pages) {
    const bool slots = capture.plan->indices_are_slots;
    if (!slots || capture.extra_pages) run.page_table = bind_table(bind, *capture.pages, table);
    if (!slots && capture.extra_pages)
      run.extra_page_table = bind_table(bind, *capture.extra_pages, extra_table);
  } else {
    run.kv_tokens = capture.kv_tokens;
    bind_keys(bind, capture, *capture.k, run);
    bind.input(ATTN_FIELD(run, k_rope), capture.k_rope.get());
  }
  const uint64_t no_fault = 0;
  batch.status = run.status = static_cast<uint64_t*>(place(&no_fault, sizeof no_fault));
}

// A GPU takes an FP8 output of 72 values, say, but only in rows that are 16 bytes apart.
void Arguments::place_out(const ShapedTensor& out, const Place& place) {
  const uint64_t element = ref_dtype_bytes(out.dtype);
  out_row_bytes_ = out.tensor->width * element;
  out_stride_bytes_ = (out_row_bytes_ + 15) / 16 * 16;
  run.out_head_stride = static_cast<int64_t>(out_stride_bytes_ / element);
  run.out_token_stride = run.out_head_stride * out.heads;
  run.out_bytes = out_stride_bytes_ * out.heads * out.tokens;
  run.out = place(nullptr, run.out_bytes);
}

Outputs Arguments::outputs(const Fetch& fetch) const {
  Outputs host{std::vector<uint8_t>(run.out_bytes), std::vector<uint8_t>(run.lse_bytes)};
  if (!host.lse.empty()) fetch(host.lse.data(), run.lse, run.lse_bytes);
  if (host.out.empty()) return host;
  fetch(host.out.data(), run.out, run.out_bytes);
  const uint64_t rows = run.out_bytes / out_stride_bytes_;
  for (uint64_t row = 1; row < rows; row++) {
    std::memmove(&host.out[row * out_row_bytes_], &host.out[row * out_stride_bytes_],
                 out_row_bytes_);
  }
  host.out.resize(rows * out_row_bytes_);
  return host;
}

}  // namespace attn::test
