#include "bindings/python/native/handles.h"

namespace attn::python {
namespace {

// A run that meets bad metadata is captured too, and still fails.
attn_status run_and_capture(const attn_plan* plan, const attn_cache* cache, const attn_batch* batch,
                            const attn_run_args* args, const attn_capture_desc* file,
                            void* stream) {
  const attn_status ran = attn_run(plan, cache, args, stream);
  if (ran != ATTN_OK && ran != ATTN_ERROR_METADATA) return ran;
  const attn_status captured = attn_capture(plan, cache, batch, args, file, stream);
  return captured != ATTN_OK ? captured : ran;
}

}  // namespace

Plan::Plan(const Backend& backend, const attn_plan_desc& desc) : device_(backend.device_) {
  attn_plan* plan = nullptr;
  without_gil(attn_plan_create, backend.handle_.get(), &desc, &plan);
  handle_.reset(plan, attn_plan_destroy);
  check(attn_plan_describe(plan, &desc_));
}

uint64_t Plan::workspace_size() const {
  uint64_t bytes = 0;
  check(attn_plan_workspace_size(handle_.get(), &bytes));
  return bytes;
}

Step::Step(const Plan& plan, PyObject* workspace, PyObject* q_offsets, PyObject* kv_lens,
           PyObject* kv_offsets, PyObject* prefix_offsets, PyObject* prefix_lens,
           PyObject* tree_mask, PyObject* tree_lens, PyObject* tree_positions,
           PyObject* span_offsets, PyObject* spans, PyObject* status, PyObject* stream)
    : plan_(plan) {
  Arguments in(plan.device_, stream, q_offsets);
  auto batch = sized<attn_batch>();
  Tensor rows = in.read("q_offsets", q_offsets).required().indices().shaped({kAny});
  batch.q_offsets_dtype = rows.store(batch.q_offsets, batch.q_offsets_bytes).dtype();
  const int64_t requests = batch.num_requests = rows.ranges();
  batch.kv_lens_dtype = in.read("kv_lens", kv_lens)
                            .indices()
                            .shaped({requests})
                            .store(batch.kv_lens, batch.kv_lens_bytes)
                            .dtype();
  batch.kv_offsets_dtype = in.read("kv_offsets", kv_offsets)
                               .indices()
                               .shaped({requests + 1})
                               .store(batch.kv_offsets, batch.kv_offsets_bytes)
                               .dtype();

  const auto int32s = [&](const char* name, PyObject* object,
                          std::initializer_list<int64_t> shape) {
    return in.read(name, object).typed({ATTN_DTYPE_I32}).shaped(shape);
  };
  batch.num_prefixes = int32s("prefix_lens", prefix_lens, {kAny})
                           .store(batch.prefix_lens, batch.prefix_lens_bytes)
                           .size(0);
  int32s("prefix_offsets", prefix_offsets, {batch.num_prefixes + 1LL})
      .store(batch.prefix_offsets, batch.prefix_offsets_bytes);

  // With no max_tree_len, the library has the better message.
  const int64_t tree_len = plan.desc_.max_tree_len > 0 ? plan.desc_.max_tree_len : kAny;
  in.read("tree_mask", tree_mask)
      .words(32)
      .shaped({kAny, tree_len == kAny ? kAny : (tree_len + 31) / 32})
      .store(batch.tree_mask, batch.tree_mask_bytes);
  int32s("tree_lens", tree_lens, {requests}).store(batch.tree_lens, batch.tree_lens_bytes);
  int32s("tree_positions", tree_positions, {requests, tree_len})
      .store(batch.tree_positions, batch.tree_positions_bytes);
  int32s("span_offsets", span_offsets, {requests + 1})
      .store(batch.span_offsets, batch.span_offsets_bytes);
  int32s("spans", spans, {kAny, 2}).store(batch.spans, batch.spans_bytes);

  batch.status = in.status(status);
  in.read("workspace", workspace).required().writable().store(workspace_, workspace_bytes_);
  without_gil(attn_schedule, plan.handle_.get(), &batch, workspace_, workspace_bytes_, in.stream());
  owners_ = in.take_owners();
  batch_ = batch;
}

void Step::run(PyObject* q, const Cache* cache, PyObject* page_table, PyObject* page_rows,
               PyObject* page_offsets, PyObject* k, PyObject* v, PyObject* out, PyObject* lse,
               PyObject* q_rope, PyObject* k_rope, PyObject* q_scale, PyObject* k_scale,
               PyObject* v_scale, PyObject* out_scale, PyObject* sinks, PyObject* alibi_slopes,
               PyObject* block_indices, int32_t keep_padding, PyObject* status, PyObject* capture,
               int32_t capture_tensors, PyObject* stream) const {
  const attn_plan_desc& plan = plan_.desc_;
  Arguments in(plan_.device_, stream, q);
  auto args = sized<attn_run_args>();
  args.workspace = workspace_;
  args.workspace_bytes = workspace_bytes_;

  Tensor queries = in.read("q", q).required().typed({plan.q_dtype});
  Tensor query_tails = in.read("q_rope", q_rope).typed({plan.q_dtype});
  Tensor keys = in.read("k", k).typed({plan.kv_dtype});
  Tensor key_tails = in.read("k_rope", k_rope).typed({plan.kv_dtype});
  const int32_t tokens = args.num_tokens = queries.size(0);
  args.kv_tokens = keys.size(0);
  args.rope_dim = query_tails ? query_tails.size(2) : key_tails.size(2);
  query_tails.shaped({tokens, plan.q_heads, args.rope_dim})
      .store(args.q_rope, args.q_rope_bytes, args.q_rope_token_stride, args.q_rope_head_stride);
  queries.shaped({kAny, plan.q_heads, plan.dim_qk - query_tails.size(2)})
      .store(args.q, args.q_bytes, args.q_token_stride, args.q_head_stride);
  key_tails.shaped({args.kv_tokens, plan.kv_heads, args.rope_dim})
      .store(args.k_rope, args.k_rope_bytes, args.k_rope_token_stride, args.k_rope_head_stride);
  keys.shaped({kAny, plan.kv_heads, plan.dim_qk - key_tails.size(2)})
      .store(args.k, args.k_bytes, args.k_token_stride, args.k_head_stride);
  Tensor values = in.read("v", v).typed({plan.kv_dtype});
  if (!values.shaped({args.kv_tokens, plan.kv_heads, plan.dim_v}).is_prefix_of(keys)) {
    values.store(args.v, args.v_bytes, args.v_token_stride, args.v_head_stride);
  }

  in.read("out", out)
      .writable()
      .typed({plan.out_dtype})
      .shaped({tokens, plan.q_heads, plan.dim_v})
      .store(args.out, args.out_bytes, args.out_token_stride, args.out_head_stride);
  in.read("lse", lse)
      .writable()
      .typed({ATTN_DTYPE_F32})
      .shaped({tokens, plan.q_heads})
      .store(args.lse, args.lse_bytes, args.lse_token_stride, args.lse_head_stride);
  args.keep_padding = keep_padding;

  in.read("q_scale", q_scale).scales(plan.q_heads).store(args.q_scale, args.q_scale_bytes);
  in.read("k_scale", k_scale).scales(plan.kv_heads).store(args.k_scale, args.k_scale_bytes);
  in.read("v_scale", v_scale).scales(plan.kv_heads).store(args.v_scale, args.v_scale_bytes);
  in.read("out_scale", out_scale).scales(plan.q_heads).store(args.out_scale, args.out_scale_bytes);
  args.sinks_dtype = in.read("sinks", sinks)
                         .typed({ATTN_DTYPE_F32, ATTN_DTYPE_BF16})
                         .shaped({plan.q_heads})
                         .store(args.sinks, args.sinks_bytes)
                         .dtype();
  in.read("alibi_slopes", alibi_slopes)
      .typed({ATTN_DTYPE_F32})
      .shaped({plan.q_heads})
      .store(args.alibi_slopes, args.alibi_slopes_bytes);
  in.read("block_indices", block_indices)
      .typed({ATTN_DTYPE_I32})
      .shaped({tokens, plan.kv_heads, plan.top_k > 0 ? plan.top_k : kAny})
      .store(args.block_indices, args.block_indices_bytes, args.block_indices_token_stride,
             args.block_indices_head_stride);

  attn_page_table table{};
  if (page_table != Py_None || page_rows != Py_None || page_offsets != Py_None) {
    table = in.page_table(page_table, page_rows, page_offsets, batch_.num_requests);
    args.page_table = &table;
  }
  args.status = in.status(status);
  const attn_cache* pages = cache != nullptr ? cache->handle_.get() : nullptr;
  if (capture == Py_None) {
    without_gil(attn_run, plan_.handle_.get(), pages, &args, in.stream());
    return;
  }
  auto file = sized<attn_capture_desc>();
  file.tensors = capture_tensors;
  char* path = nullptr;
  if (PyBytes_AsStringAndSize(capture, &path, nullptr) != 0) throw PythonError{};
  file.path = path;
  without_gil(run_and_capture, plan_.handle_.get(), pages, &batch_, &args, &file, in.stream());
}

}  // namespace attn::python
