#include "src/base/dtype.h"
#include "src/base/run_arrays.h"
#include "src/core/operands.h"
#include "src/ops/attention/step.h"

namespace attn {
namespace {

// The values of a head in the first of its two parts.
int32_t first_part(Buffers& buffers, const Problem& problem, const attn_run_args& args,
                   attn_dtype dtype) {
  constexpr int32_t kGpuPartBytes = 128;  // A row of a swizzled tile comes from one tensor.
  const int32_t width = problem.dim_qk - rope_dim_field(args.rope_dim, problem.dim_qk);
  const int32_t bytes = width * dtype_bytes(dtype);
  require(buffers.device().type == ATTN_DEVICE_CPU || bytes % kGpuPartBytes == 0, "rope_dim is ",
          args.rope_dim, ", which leaves a first part of ", bytes,
          " bytes, but on a GPU that must be a multiple of ", kGpuPartBytes);
  return width;
}

void read_queries(Buffers& buffers, const attn_run_args& args, RunParams& p) {
  const Problem& problem = p.problem;
  const auto rows = [&](const Tensor& tensor, int32_t width) {
    return buffers.value_rows(tensor, {p.num_tokens, problem.q_heads, width, problem.q_dtype});
  };
  p.q_dim = problem.dim_qk;
  if (args.q_rope != nullptr) {
    p.q_dim = first_part(buffers, problem, args, problem.q_dtype);
    p.q_rope = rows(ATTN_TENSOR(args, q_rope), args.rope_dim);
  }
  p.q = rows(ATTN_TENSOR(args, q), p.q_dim);
  p.q_scale = buffers.scales(ATTN_BUFFER(args, q_scale), problem.q_heads);
}

KvView view_of(Buffers& buffers, const Problem& problem, const Cache& cache, const char* name,
               int32_t page_size) {
  cache.require_shape(buffers.device(),
                      {.kv = {.page_tokens = page_size},
                       .dtype = problem.kv_dtype,
                       .kv_heads = problem.kv_heads,
                       .dim_qk = problem.dim_qk,
                       .dim_v = problem.dim_v,
                       .row_format = problem.row_format},
                      name);
  cache.add_to(buffers, Access::kRead);
  return cache.view().kv;
}

PageTable table_unless(bool slots, Buffers& buffers, const char* name,
                       const attn_page_table* table) {
  if (slots) {
    require_absent(name, table, "the plan has indices_are_slots, so lists name that cache's rows");
    return {};
  }
  require(table != nullptr, name, " is NULL, but a paged cache needs one");
  return page_table(buffers, table);
}

KvView paged_kv(Buffers& buffers, const Problem& problem, const Cache* cache,
                const attn_run_args& args) {
  require(cache != nullptr, "cache is NULL, but the plan's page_size is ", problem.page_size.value,
          ": give a cache, or make a ragged plan with page_size 0");
  const char* why = "a paged plan takes K, V and their scales from the cache";
  require_absent("k", args.k, why);
  require_absent("k_rope", args.k_rope, why);
  require_absent("v", args.v, why);
  require_absent("k_scale", args.k_scale, why);
  require_absent("v_scale", args.v_scale, why);
  return view_of(buffers, problem, *cache, "cache", problem.page_size.value);
}

KvView ragged_kv(Buffers& buffers, const Problem& problem, const Cache* cache,
                 const attn_run_args& args) {
  const char* why = "the plan's page_size is 0, so it takes ragged k and v";
  require_absent("cache", cache, why);
  require_absent("page_table", args.page_table, why);

  Shape shape{size_field("kv_tokens", args.kv_tokens, 0), problem.kv_heads, problem.dim_qk,
              problem.kv_dtype};
  if (args.k_rope != nullptr) shape.width = first_part(buffers, problem, args, problem.kv_dtype);
  KvView kv = kv_view(buffers, ATTN_TENSOR(args, k), ATTN_TENSOR(args, v), shape, problem.dim_v,
                      ATTN_BUFFER(args, k_scale), ATTN_BUFFER(args, v_scale));
  if (args.k_rope != nullptr) {
    shape.width = args.rope_dim;
    kv.k_rope = buffers.value_pages(ATTN_TENSOR(args, k_rope), shape);
  }
  return kv;
}

void read_keys(Buffers& buffers, const Cache* cache, const attn_run_args& args, RunParams& p) {
  const Problem& problem = p.problem;
  if (problem.paged) {
    p.kv = paged_kv(buffers, problem, cache, args);
    p.table = table_unless(problem.indices_are_slots && !problem.has_extra, buffers, "page_table",
                           args.page_table);
  } else {
    p.kv = ragged_kv(buffers, problem, cache, args);
  }
  // Empty tensors may be NULL, and then say nothing of their layout.
  if (p.num_tokens == 0 || p.kv.page_tokens == 0) return;
  require(args.rope_dim == 0 || p.q_rope || p.kv.k_rope, "rope_dim is ", args.rope_dim,
          ", but q_rope and k_rope are both NULL");
  require(!problem.v_in_k || v_in_k(p.kv),
          "v is a tensor of its own, but this plan has v_in_k, so it must be the first ",
          problem.dim_v, " values of k: leave v NULL");
}

void read_extra_keys(Buffers& buffers, const Cache* cache, const attn_run_args& args,
                     RunParams& p) {
  const Problem& problem = p.problem;
  if (!problem.has_extra) {
    const char* why = "the plan was made without extra_ratio";
    require_absent("extra_cache", cache, why);
    require_absent("extra_page_table", args.extra_page_table, why);
    return;
  }
  require(cache != nullptr, "extra_cache is NULL, but the plan's extra_ratio is ",
          problem.extra_ratio.value);
  p.extra_kv = view_of(buffers, problem, *cache, "extra_cache", problem.extra_page_size.value);
  p.extra_table =
      table_unless(problem.indices_are_slots, buffers, "extra_page_table", args.extra_page_table);
  require(v_in_k(p.extra_kv), "the extra_cache has a v of its own, but this plan has v_in_k");
  for (const Scales& scales :
       {p.kv.k_scale, p.kv.v_scale, p.extra_kv.k_scale, p.extra_kv.v_scale}) {
    require(scales.data == nullptr,
            "a cache has k_scale or v_scale, but with an extra_cache neither may: use packed rows");
  }
}

template <class T>
const T* read_array(Buffers& buffers, const RunArray& array, int32_t /*tokens*/, const T* data,
                    uint64_t bytes) {
  buffers.array_size({array.name, data, bytes}, array.dtype, array.heads);
  return data;
}

Rows read_array(Buffers& buffers, const RunArray& array, int32_t tokens, const void* data,
                uint64_t bytes, int64_t token_stride, int64_t head_stride) {
  return buffers.element_rows({{array.name, data, bytes}, 0, token_stride, head_stride},
                              {tokens, array.heads, array.values_in_head(), array.dtype});
}

void read_arrays(Buffers& buffers, const attn_run_args& args, RunParams& p) {
  for_each_run_array(p.problem, [&](const RunArray& array, auto member, auto fields) {
    if (!array.is_taken) return require_absent(array.name, member(args), array.why_not);
    if (array.need == RunArray::kOptional && member(args) == nullptr) return;
    member(p) = std::apply(
        [&](auto... values) { return read_array(buffers, array, p.num_tokens, values...); },
        fields(args));
  });
}

}  // namespace

RunParams run_params(Buffers& buffers, const Problem& problem, const Workspace& workspace,
                     const Caches& caches, const attn_run_args& args) {
  RunParams p{.problem = problem, .workspace = workspace};
  p.num_tokens = size_field("num_tokens", args.num_tokens, 0, kMaxQueryRows / problem.q_heads);
  read_queries(buffers, args, p);
  read_keys(buffers, caches.first, args, p);
  read_extra_keys(buffers, caches.extra, args, p);
  read_arrays(buffers, args, p);
  p.out = output(buffers, args, {p.num_tokens, problem.q_heads, problem.dim_v, problem.out_dtype});
  p.keep_padding = switch_field("keep_padding", args.keep_padding);
  p.status = buffers.status_record(args.status);
  return p;
}

}  // namespace attn
