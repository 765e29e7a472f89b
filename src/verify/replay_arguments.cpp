#include "src/verify/replay_arguments.h"

#include <algorithm>
#include <cstring>

#include "src/base/run_arrays.h"
#include "src/verify/numbers.h"
#include "src/verify/util.h"

namespace attn::test {
namespace {

using formats::CaptureT;
using formats::ShapedTensor;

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
  if (plan.row_format != ATTN_ROW_PLAIN) return bind_packed(bind, *k.tensor, cache);
  bind_keys(bind, capture, *k.tensor, cache);
  if (cache.num_pages > 0) return;
  // A cache has at least one page, even for a run that reads none.
  cache.num_pages = 1;
  const uint64_t column = uint64_t{1} * k.page_size * plan.kv_heads * ref_dtype_bytes(cache.dtype);
  bind.bytes(ATTN_FIELD(cache, k), nullptr, column * capture.k->width);
  if (cache.v != nullptr) bind.bytes(ATTN_FIELD(cache, v), nullptr, column * plan.dim_v);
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
      fill_packed(shaped, capture.plan->row_format, capture.plan->dim_qk, random);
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
