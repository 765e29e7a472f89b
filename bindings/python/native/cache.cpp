#include "bindings/python/native/handles.h"
#include "bindings/python/native/write.h"

namespace attn::python {

Cache::Cache(const Backend& backend, PyObject* keywords)
    : backend_(backend), keywords_(Py_NewRef(keywords)), view_(read_view()) {}

std::shared_ptr<const Cache::View> Cache::read_view() const {
  Arguments in(backend_.device_, keywords_.get(), "k");
  auto desc = sized<attn_cache_desc>();
  desc.row_format = in.integer("row_format");
  const bool packed = desc.row_format != ATTN_ROW_PLAIN;
  attn_dtype dtype = in.integer("dtype");
  int32_t dim_qk = in.integer("dim_qk");
  int32_t dim_v = in.integer("dim_v");
  if (packed) {
    const int32_t usual_dim_v = desc.row_format == ATTN_ROW_PACKED_132 ? 128 : 512;
    if (dtype == ATTN_DTYPE_DEFAULT) dtype = ATTN_DTYPE_E4M3;
    if (dim_qk == 0) dim_qk = desc.row_format == ATTN_ROW_PACKED_656 ? 576 : usual_dim_v;
    if (dim_v == 0) dim_v = usual_dim_v;
  }
  Tensor keys = in.read("k").required().reinterpreted(dtype).floats();
  keys.shaped({kAny, kAny, kAny,
               packed        ? desc.row_format
               : dim_qk != 0 ? dim_qk
                             : kAny})
      .store(desc.k, desc.k_bytes, desc.k_page_stride, desc.k_token_stride, desc.k_head_stride);
  desc.dtype = keys.dtype();
  desc.num_pages = keys.size(0);
  desc.page_size = keys.size(1);
  desc.kv_heads = keys.size(2);
  desc.dim_qk = packed ? dim_qk : keys.size(3);

  Tensor values = in.read("v").reinterpreted(dtype).typed({desc.dtype});
  values.shaped({desc.num_pages, desc.page_size, desc.kv_heads, dim_v != 0 ? dim_v : kAny});
  if (!values && dim_v == 0) refuse("give v, or dim_v if V is the first dim_v values of K");
  desc.dim_v = values ? values.size(3) : dim_v;
  if (!values.is_prefix_of(keys)) {
    values.store(desc.v, desc.v_bytes, desc.v_page_stride, desc.v_token_stride, desc.v_head_stride);
  }
  in.read("k_scale").scales(desc.kv_heads).store(desc.k_scale, desc.k_scale_bytes);
  in.read("v_scale").scales(desc.kv_heads).store(desc.v_scale, desc.v_scale_bytes);
  in.require_all_taken();

  attn_cache* cache = nullptr;
  check(attn_cache_create(backend_.handle_.get(), &desc, &cache));
  return std::make_shared<View>(std::shared_ptr<attn_cache>(cache, attn_cache_destroy), desc,
                                keys.read_only() || values.read_only(), in.take_sources());
}

std::shared_ptr<const Cache::View> Cache::view(Place place) {
  const auto last = view_;
  if (any_moved(last->sources, place)) view_ = read_view();
  return view_;
}

std::shared_ptr<const Cache::View> Cache::view_to_read(Arguments& in) {
  auto current = view(in.place());
  for (const Source& source : current->sources) in.track(source);
  if (written_from_) in.track_all(written_from_.get());
  return current;
}

std::shared_ptr<const Cache::View> Cache::view_to_write(const Arguments& in) {
  auto current = view(in.place());
  if (current->read_only) refuse("the cache's tensors are read-only, but this call writes to them");
  return current;
}

void Cache::write(PyObject* keywords) {
  const bool stores = PyDict_GetItemString(keywords, "k") != Py_None;
  Arguments in(backend_.device_, keywords, stores ? "k" : "q");
  const auto pages = stores ? view_to_write(in) : view(in.place());
  const attn_write_args args = read_write(in, pages->desc);
  in.call(attn_cache_write, pages->handle.get(), &args);
  if (stores && in.tracked() != nullptr) written_from_.reset(Py_NewRef(in.tracked()));
}

void Cache::gather(PyObject* keywords) {
  Arguments in(backend_.device_, keywords, "offsets");
  const auto pages = view_to_read(in);
  const attn_cache_desc& desc = pages->desc;
  auto args = sized<attn_gather_args>();
  Tensor rows = in.read("offsets").required().indices().shaped({kAny});
  args.offsets_dtype = rows.store(args.offsets, args.offsets_bytes).dtype();
  args.num_requests = rows.ranges();
  args.starts_dtype = in.read("starts")
                          .indices()
                          .shaped({args.num_requests})
                          .store(args.starts, args.starts_bytes)
                          .dtype();
  const attn_page_table table = in.page_table(args.num_requests);
  args.page_table = &table;

  Tensor keys = in.result("k").floats().shaped({kAny, desc.kv_heads, desc.dim_qk});
  Tensor values = in.result("v").floats();
  args.dtype = keys ? keys.dtype() : values.dtype();
  args.num_tokens = keys ? keys.size(0) : values.size(0);
  keys.store(args.k, args.k_bytes, args.k_token_stride, args.k_head_stride);
  values.typed({args.dtype})
      .shaped({args.num_tokens, desc.kv_heads, desc.dim_v})
      .store(args.v, args.v_bytes, args.v_token_stride, args.v_head_stride);
  args.status = in.status();
  in.call(attn_cache_gather, pages->handle.get(), &args);
}

void Cache::copy(PyObject* keywords) {
  Arguments in(backend_.device_, keywords, "sources");
  const auto pages = view_to_write(in);
  auto args = sized<attn_copy_args>();
  Tensor from = in.read("sources").required().indices().shaped({kAny});
  args.index_dtype = from.store(args.sources, args.sources_bytes).dtype();
  args.num_pairs = from.size(0);
  in.read("destinations")
      .required()
      .typed({args.index_dtype})
      .shaped({args.num_pairs})
      .store(args.destinations, args.destinations_bytes);
  args.whole_pages = in.flag("whole_pages");
  args.status = in.status();
  in.call(attn_cache_copy, pages->handle.get(), &args);
}

}  // namespace attn::python
