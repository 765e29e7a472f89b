#include "src/ops/cache/cache.h"

#include "src/base/dtype.h"
#include "src/core/operands.h"
#include "src/core/row_format.h"
#include "src/ops/cache/write_steps.h"

namespace attn {
namespace {

constexpr auto kLoad = ATTN_GPU_FUNCTION(load_cache_kernels);
constexpr Routine<WriteParams> kWrite{write_on_host, kLoad, ATTN_GPU_FUNCTION(launch_write)};
constexpr Routine<GatherParams> kGather{gather_on_host, kLoad, ATTN_GPU_FUNCTION(launch_gather)};
constexpr Routine<CopyParams> kCopy{copy_on_host, kLoad, ATTN_GPU_FUNCTION(launch_copy)};

// The type of the tensors that a write reads or a gather fills.
attn_dtype transfer_dtype(attn_dtype given, const CacheView& cache) {
  const bool packed = cache.row_format != ATTN_ROW_PLAIN;
  const attn_dtype dtype =
      dtype_field("dtype", given, packed ? ATTN_DTYPE_BF16 : cache.dtype, kValueTypes);
  require(!is_fp8(dtype) || !packed, "dtype is ", dtype_name(dtype),
          ", but with packed rows it must be bf16, fp16 or fp32");
  require(!is_fp8(dtype) || dtype == cache.dtype, "dtype is ", dtype_name(dtype),
          ", but FP8 is copied as it is and the cache holds ", dtype_name(cache.dtype));
  return dtype;
}

void read_new_tokens(Buffers& buffers, const attn_write_args& args, WriteParams& p) {
  const CacheView& cache = p.cache;
  const auto rows = [&](const Tensor& tensor, int32_t width) {
    return buffers.value_rows(tensor, {p.num_tokens, cache.kv_heads, width, p.dtype});
  };
  p.slots = buffers.index_array(ATTN_INDICES(args, slots), p.num_tokens);
  if (args.k_rope != nullptr || args.rope_dim != 0) {
    p.rope_dim = rope_dim_field(args.rope_dim, cache.dim_qk);
    p.k_rope = rows(ATTN_TENSOR(args, k_rope), p.rope_dim);
  }
  p.k = rows(ATTN_TENSOR(args, k), cache.dim_qk - p.rope_dim);
  if (cache.v_in_k) {
    require_absent("v", args.v, "this cache's V is part of its K");
  } else {
    p.v = rows(ATTN_TENSOR(args, v), cache.dim_v);
  }
}

}  // namespace

void Cache::load_kernels(const Backend& backend) {
  backend.executor().load([&] { kWrite.load(backend.device()); });  // With it come the other two.
}

Cache::Cache(std::shared_ptr<const Backend> backend, const attn_cache_desc& desc)
    : backend_(std::move(backend)) {
  backend_->require_device();
  require_reserved(desc.reserved);
  require_reserved(desc.reserved_2);
  view_.row_format = desc.row_format;
  const bool packed = desc.row_format != ATTN_ROW_PLAIN;
  view_.dtype =
      dtype_field("dtype", desc.dtype, packed ? ATTN_DTYPE_E4M3 : ATTN_DTYPE_BF16, kValueTypes);
  view_.kv_heads = size_field("kv_heads", desc.kv_heads, 1, kMaxHeads);
  view_.dim_qk = size_field("dim_qk", desc.dim_qk, 1, kMaxHeadSize);
  view_.dim_v = size_or("dim_v", desc.dim_v, view_.dim_qk, kMaxHeadSize);
  if (packed) {
    view_packed(desc);
  } else {
    view_plain(desc);
  }
}

void Cache::view_plain(const attn_cache_desc& desc) {
  const Shape k_shape{.tokens = size_field("page_size", desc.page_size, 1, kMaxKvLen),
                      .heads = view_.kv_heads,
                      .width = view_.dim_qk,
                      .dtype = view_.dtype,
                      .pages = size_field("num_pages", desc.num_pages, 1)};
  Shape v_shape = k_shape;
  v_shape.width = view_.dim_v;

  Tensor k = ATTN_TENSOR(desc, k);
  Tensor v = ATTN_TENSOR(desc, v);
  k.page_stride = desc.k_page_stride;
  v.page_stride = desc.v_page_stride;
  Buffers buffers(device());
  view_.kv = kv_view(buffers, k, v, k_shape, view_.dim_v, ATTN_BUFFER(desc, k_scale),
                     ATTN_BUFFER(desc, v_scale));
  view_.v_in_k = v_in_k(view_.kv);
  regions_[0] = region_of("the cache's k", view_.kv.k, k_shape);
  if (!view_.v_in_k) regions_[1] = region_of("the cache's v", view_.kv.v, v_shape);
  writable_ = is_disjoint(view_.kv.k, k_shape) && is_disjoint(view_.kv.v, v_shape) &&
              !overlap(regions_[0], regions_[1]);
}

// A page is one run of bytes, whose inner order is the format's.
void Cache::view_packed(attn_cache_desc desc) {
  desc.dim_v = view_.dim_v;
  check_row_format(desc, "dtype", view_.dtype);
  const char* why = "packed rows hold V and their own scales";
  require_absent("v", desc.v, why);
  require_absent("k_scale", desc.k_scale, why);
  require_absent("v_scale", desc.v_scale, why);
  require(desc.k_token_stride == 0 || desc.k_token_stride == desc.row_format, "k_token_stride is ",
          desc.k_token_stride, ", but a packed page has no gaps, so it must be 0 or ",
          desc.row_format);
  const Shape shape{.tokens = 1,
                    .heads = 1,
                    .width = desc.page_size * desc.row_format,
                    .dtype = view_.dtype,
                    .pages = size_field("num_pages", desc.num_pages, 1)};
  Buffers buffers(device());
  Pages pages = buffers.value_pages({ATTN_BUFFER(desc, k), desc.k_page_stride, 0, 0}, shape);
  regions_[0] = region_of("the cache's k", pages, shape);
  writable_ = is_disjoint(pages, shape);
  pages.token_stride = packed_format(desc.row_format).token_stride();
  view_.v_in_k = true;
  view_.kv = {.k = pages,
              .v = pages,
              .k_dim = view_.dim_qk,
              .num_pages = shape.pages,
              .page_tokens = desc.page_size};
}

void Cache::require_shape(const Device& plan_device, const CacheView& plan,
                          const char* name) const {
  const Device& home = device();
  require(home.type == plan_device.type && home.index == plan_device.index, "the ", name, " is on ",
          device_type_name(home.type), " device ", home.index, ", but the plan is on ",
          device_type_name(plan_device.type), " device ", plan_device.index);
  require(view_.dtype == plan.dtype, "the ", name, "'s dtype is ", dtype_name(view_.dtype),
          ", but the plan's kv_dtype is ", dtype_name(plan.dtype));
  const auto require_same = [name](const char* field, int32_t in_cache, int32_t in_plan) {
    require(in_cache == in_plan, "the ", name, "'s ", field, " is ", in_cache,
            ", but the plan's is ", in_plan);
  };
  require_same("row_format", view_.row_format, plan.row_format);
  require_same("page_size", view_.kv.page_tokens, plan.kv.page_tokens);
  require_same("kv_heads", view_.kv_heads, plan.kv_heads);
  require_same("dim_qk", view_.dim_qk, plan.dim_qk);
  require_same("dim_v", view_.dim_v, plan.dim_v);
}

void Cache::add_to(Buffers& buffers, Access access) const {
  require(access == Access::kRead || writable_,
          "the cache's strides broadcast or overlap, so it can only be read: give each page, token "
          "and head a stride that steps over the others, and keep V clear of K");
  buffers.add_parts(regions_, access);
  for (const Scales& scales : {view_.kv.k_scale, view_.kv.v_scale}) {
    const int64_t count = scales.step == 0 ? 1 : view_.kv_heads;
    buffers.add({"the cache's scales", scales.data, count * int64_t{sizeof(float)}}, Access::kRead);
  }
}

void Cache::write(const attn_write_args& args, void* stream) const {
  const bool q_alone = args.q != nullptr && args.slots == nullptr && args.k == nullptr &&
                       args.k_rope == nullptr && args.v == nullptr;
  Buffers buffers(device());
  add_to(buffers, q_alone ? Access::kRead : Access::kWrite);
  require_reserved(args.reserved);
  WriteParams p;
  p.cache = view_;
  p.dtype = transfer_dtype(args.dtype, view_);
  p.num_tokens = size_field("num_tokens", args.num_tokens, 0);
  p.status = buffers.status_record(args.status);
  if (!q_alone) read_new_tokens(buffers, args, p);
  p.rotary = read_rotary(buffers, args, p);
  require(p.rotary.axes == 1 || view_.row_format == ATTN_ROW_PLAIN,
          "mrope_sections are given, but a cache of packed rows takes only plain RoPE");
  read_norms(buffers, args, p);
  if (args.q != nullptr) {
    require(p.q_norm || p.rotary.pairing != ATTN_ROTARY_NONE,
            "q is given, but with no rotary and no q_norm nothing would change it");
    p.q_heads = size_field("q_heads", args.q_heads, 1, kMaxHeads);
    p.q = buffers.value_rows(ATTN_TENSOR(args, q), {p.num_tokens, p.q_heads, view_.dim_qk, p.dtype},
                             Access::kWrite);
  }
  backend_->launch(kWrite, p, stream);
}

void Cache::gather(const attn_gather_args& args, void* stream) const {
  Buffers buffers(device());
  add_to(buffers, Access::kRead);
  GatherParams p;
  p.cache = view_;
  p.dtype = transfer_dtype(args.dtype, view_);
  p.num_requests = size_field("num_requests", args.num_requests, 0, kMaxRequests);
  p.num_tokens = size_field("num_tokens", args.num_tokens, 0);
  p.table = page_table(buffers, args.page_table);
  p.offsets = buffers.index_array(ATTN_INDICES(args, offsets), p.num_requests + 1);
  if (args.starts != nullptr)
    p.starts = buffers.index_array(ATTN_INDICES(args, starts), p.num_requests);
  p.status = buffers.status_record(args.status);

  require(args.k != nullptr || args.v != nullptr || p.num_tokens == 0,
          "k and v are both NULL, but a gather needs at least one");
  const auto rows = [&](const Tensor& tensor, int32_t width) {
    const Shape shape{p.num_tokens, view_.kv_heads, width, p.dtype};
    return tensor.given() ? buffers.value_rows(tensor, shape, Access::kWrite) : Rows{};
  };
  p.k = rows(ATTN_TENSOR(args, k), view_.dim_qk);
  p.v = rows(ATTN_TENSOR(args, v), view_.dim_v);
  backend_->launch(kGather, p, stream);
}

void Cache::copy(const attn_copy_args& args, void* stream) const {
  Buffers buffers(device());
  add_to(buffers, Access::kWrite);
  CopyParams p;
  p.cache = view_;
  p.num_pairs = size_field("num_pairs", args.num_pairs, 0);
  p.whole_pages = switch_field("whole_pages", args.whole_pages);
  const auto indices = [&](const Buffer& buffer) {
    return buffers.index_array(buffer, "index_dtype", args.index_dtype, p.num_pairs);
  };
  p.sources = indices(ATTN_BUFFER(args, sources));
  p.destinations = indices(ATTN_BUFFER(args, destinations));
  p.status = buffers.status_record(args.status);
  backend_->launch(kCopy, p, stream);
}

}  // namespace attn
