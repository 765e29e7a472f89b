#include "bindings/python/native/handles.h"

namespace attn::python {

Cache::Cache(const Backend& backend, PyObject* k, PyObject* v, int32_t dim_v, attn_dtype dtype,
             PyObject* k_scale, PyObject* v_scale)
    : device_(backend.device_) {
  Arguments in(device_, Py_None, k);
  auto desc = sized<attn_cache_desc>();
  Tensor keys = in.read("k", k).required().reinterpreted(dtype).floats();
  keys.shaped({kAny, kAny, kAny, kAny})
      .store(desc.k, desc.k_bytes, desc.k_page_stride, desc.k_token_stride, desc.k_head_stride);
  desc.dtype = keys.dtype();
  desc.num_pages = keys.size(0);
  desc.page_size = keys.size(1);
  desc.kv_heads = keys.size(2);
  desc.dim_qk = keys.size(3);

  Tensor values = in.read("v", v).reinterpreted(dtype).typed({desc.dtype});
  values.shaped({desc.num_pages, desc.page_size, desc.kv_heads, dim_v != 0 ? dim_v : kAny});
  if (!values && dim_v == 0) refuse("give v, or dim_v if V is the first dim_v values of K");
  desc.dim_v = values ? values.size(3) : dim_v;
  if (!values.is_prefix_of(keys)) {
    values.store(desc.v, desc.v_bytes, desc.v_page_stride, desc.v_token_stride, desc.v_head_stride);
  }
  in.read("k_scale", k_scale).scales(desc.kv_heads).store(desc.k_scale, desc.k_scale_bytes);
  in.read("v_scale", v_scale).scales(desc.kv_heads).store(desc.v_scale, desc.v_scale_bytes);

  attn_cache* cache = nullptr;
  check(attn_cache_create(backend.handle_.get(), &desc, &cache));
  handle_.reset(cache);
  desc_ = desc;
  read_only_ = keys.read_only() || values.read_only();
  owners_ = in.take_owners();
}

void Cache::require_writable() const {
  if (read_only_) refuse("the cache's tensors are read-only, but this call writes to them");
}

void Cache::write(PyObject* slots, PyObject* k, PyObject* v, PyObject* k_rope, PyObject* q,
                  PyObject* cos_sin, PyObject* positions, attn_rotary rotary, int32_t rotary_offset,
                  PyObject* status, PyObject* stream) const {
  require_writable();
  Arguments in(device_, stream, k);
  auto args = sized<attn_write_args>();
  Tensor targets = in.read("slots", slots).required().indices().shaped({kAny});
  args.slots_dtype = targets.store(args.slots, args.slots_bytes).dtype();
  const int32_t tokens = args.num_tokens = targets.size(0);

  Tensor keys = in.read("k", k).required().floats();
  args.dtype = keys.dtype();
  args.rope_dim =
      in.read("k_rope", k_rope)
          .typed({args.dtype})
          .shaped({tokens, desc_.kv_heads, kAny})
          .store(args.k_rope, args.k_rope_bytes, args.k_rope_token_stride, args.k_rope_head_stride)
          .size(2);
  keys.shaped({tokens, desc_.kv_heads, desc_.dim_qk - args.rope_dim})
      .store(args.k, args.k_bytes, args.k_token_stride, args.k_head_stride);
  in.read("v", v)
      .typed({args.dtype})
      .shaped({tokens, desc_.kv_heads, desc_.dim_v})
      .store(args.v, args.v_bytes, args.v_token_stride, args.v_head_stride);

  args.rotary = rotary;
  args.rotary_offset = rotary_offset;
  Tensor angles = in.read("cos_sin", cos_sin).floats().shaped({kAny, kAny});
  args.cos_sin_dtype = angles.store(args.cos_sin, args.cos_sin_bytes).dtype();
  args.rotary_dim = angles.size(1);
  args.positions_dtype = in.read("positions", positions)
                             .indices()
                             .shaped({tokens})
                             .store(args.positions, args.positions_bytes)
                             .dtype();
  args.q_heads = in.read("q", q)
                     .writable()
                     .typed({args.dtype})
                     .shaped({tokens, kAny, desc_.dim_qk})
                     .store(args.q, args.q_bytes, args.q_token_stride, args.q_head_stride)
                     .size(1);
  args.status = in.status(status);
  without_gil(attn_cache_write, handle_.get(), &args, in.stream());
}

void Cache::gather(PyObject* page_table, PyObject* page_rows, PyObject* page_offsets,
                   PyObject* offsets, PyObject* starts, PyObject* k, PyObject* v, PyObject* status,
                   PyObject* stream) const {
  Arguments in(device_, stream, offsets);
  auto args = sized<attn_gather_args>();
  Tensor rows = in.read("offsets", offsets).required().indices().shaped({kAny});
  args.offsets_dtype = rows.store(args.offsets, args.offsets_bytes).dtype();
  args.num_requests = rows.ranges();
  args.starts_dtype = in.read("starts", starts)
                          .indices()
                          .shaped({args.num_requests})
                          .store(args.starts, args.starts_bytes)
                          .dtype();
  const attn_page_table table =
      in.page_table(page_table, page_rows, page_offsets, args.num_requests);
  args.page_table = &table;

  Tensor keys = in.read("k", k).writable().floats().shaped({kAny, desc_.kv_heads, desc_.dim_qk});
  Tensor values = in.read("v", v).writable().floats();
  args.dtype = keys ? keys.dtype() : values.dtype();
  args.num_tokens = keys ? keys.size(0) : values.size(0);
  keys.store(args.k, args.k_bytes, args.k_token_stride, args.k_head_stride);
  values.typed({args.dtype})
      .shaped({args.num_tokens, desc_.kv_heads, desc_.dim_v})
      .store(args.v, args.v_bytes, args.v_token_stride, args.v_head_stride);
  args.status = in.status(status);
  without_gil(attn_cache_gather, handle_.get(), &args, in.stream());
}

void Cache::copy(PyObject* sources, PyObject* destinations, int32_t whole_pages, PyObject* status,
                 PyObject* stream) const {
  require_writable();
  Arguments in(device_, stream, sources);
  auto args = sized<attn_copy_args>();
  Tensor from = in.read("sources", sources).required().indices().shaped({kAny});
  args.index_dtype = from.store(args.sources, args.sources_bytes).dtype();
  args.num_pairs = from.size(0);
  in.read("destinations", destinations)
      .required()
      .typed({args.index_dtype})
      .shaped({args.num_pairs})
      .store(args.destinations, args.destinations_bytes);
  args.whole_pages = whole_pages;
  args.status = in.status(status);
  without_gil(attn_cache_copy, handle_.get(), &args, in.stream());
}

}  // namespace attn::python
