#include "src/verify/kv_store.h"

#include "src/verify/reference.h"

#include <numeric>

namespace attn::test {
namespace {

// Lays out pages whose rows are `width` values apart, and returns the size of one.
int64_t set_strides(Tensor& tensor, int64_t width, bool head_major) {
  tensor.token_stride = head_major ? width : width * tensor.shape.heads;
  tensor.head_stride = head_major ? width * tensor.page_size : width;
  tensor.page_stride = width * tensor.shape.heads * tensor.page_size;
  return tensor.page_stride;
}

int64_t end_of(const Tensor& tensor) {
  return tensor.index(tensor.shape.tokens - 1, tensor.shape.heads - 1) + tensor.shape.dim;
}

// Returns whether K and V lie in one array.
bool lay_out(KvLayout layout, Tensor& k, Tensor& v) {
  if (layout == KvLayout::kPackedRows) {
    set_strides(k, k.shape.dim + v.shape.dim, true);
    set_strides(v, k.shape.dim + v.shape.dim, true);
    v.offset = k.shape.dim;
    return true;
  }
  const bool v_in_k = layout == KvLayout::kVInK;
  const int64_t k_page = set_strides(k, k.shape.dim, layout == KvLayout::kHnd);
  const int64_t v_page =
      set_strides(v, v_in_k ? k.shape.dim : v.shape.dim, layout == KvLayout::kHnd);
  if (layout == KvLayout::kInterleaved) {
    k.offset = v_page;
    v.offset = v_page + k_page;
    k.page_stride = v.page_stride = k_page + 2 * v_page;
    return true;
  }
  k.packed = v.packed = layout == KvLayout::kNhd;
  return v_in_k;
}

// As vLLM pads it.
int64_t packed_page_stride(attn_row_format format, int64_t page_size) {
  return divide_up(page_size * format, int64_t{576}) * 576;
}

}  // namespace

KvStore::KvStore(Target& target, const Case& c, int32_t pages, int32_t page_size)
    : row_format(c.plan.row_format),
      v_in_k(c.layout.kv == KvLayout::kVInK),
      num_pages(pages),
      target_(target),
      backend_(target.backend(c.multiprocessors)),
      layers_(c.layers) {
  attn_plan_desc plan = ref_with_defaults(&c.plan);
  if (row_format != ATTN_ROW_PLAIN) {
    packed = make_array(target, "packed k", plan.kv_dtype,
                        pages * packed_page_stride(row_format, page_size), c.layers);
    plan.kv_dtype = ATTN_DTYPE_BF16;
    k.coarse = true;
  }
  const int32_t slots = pages * page_size;
  const int32_t rope_dim = plan.page_size > 0 ? 0 : c.layout.rope_dim;
  k.shape = {slots, plan.kv_heads, plan.dim_qk - rope_dim};
  v.shape = {slots, plan.kv_heads, plan.dim_v};
  k.page_size = v.page_size = page_size;
  if (lay_out(c.layout.kv, k, v)) {
    k.array = v.array =
        make_array(target, "kv", plan.kv_dtype, std::max(end_of(k), end_of(v)), c.layers);
  } else {
    k.array = make_array(target, "k", plan.kv_dtype, end_of(k), c.layers);
    v.array = make_array(target, "v", plan.kv_dtype, end_of(v), c.layers);
  }
  if (rope_dim > 0) {  // All heads share it.
    k.tail = std::make_shared<Tensor>(target, "k_rope", plan.kv_dtype, Shape{slots, 1, rope_dim},
                                      Order::kPacked, c.layers);
    k.tail->head_stride = 0;
    k.tail->packed = false;
  }

  const Scaling scaling = ref_dtype_bytes(plan.kv_dtype) == 1 ? c.layout.scaling : Scaling::kNone;
  k.add_scales(target, scaling, kFp8Spread, Random::seed_of({c.seed, 'k'}));
  v.add_scales(target, scaling, kFp8Spread, Random::seed_of({c.seed, v_in_k ? 'k' + 0U : 'v'}));
  if (plan.page_size > 0) cache = make_cache(0);
}

std::shared_ptr<attn_cache> KvStore::make_cache(int32_t layer) const {
  const attn_cache_desc cache_desc = desc(layer);
  attn_cache* created = nullptr;
  require(attn_cache_create(backend_, &cache_desc, &created));
  return {created, attn_cache_destroy};
}

attn_cache_desc KvStore::desc(int32_t layer) const {
  auto desc = sized<attn_cache_desc>();
  desc.dtype = k.array->dtype();
  desc.num_pages = num_pages;
  desc.page_size = k.page_size;
  desc.kv_heads = k.shape.heads;
  desc.dim_qk = k.shape.dim;
  desc.dim_v = v.shape.dim;
  if (packed) {
    desc.dtype = packed->dtype();
    desc.row_format = row_format;
    packed->bind(desc.k, desc.k_bytes);
    packed->advance(desc.k, layer);
    desc.k_page_stride = packed_page_stride(row_format, k.page_size);
    return desc;
  }
  ATTN_BIND(desc, k, k);
  k.array->advance(desc.k, layer);
  desc.k_page_stride = k.packed ? 0 : k.page_stride;
  k.bind_scales(desc.k_scale, desc.k_scale_bytes);
  if (v_in_k) return desc;
  ATTN_BIND(desc, v, v);
  v.array->advance(desc.v, layer);
  desc.v_page_stride = v.packed ? 0 : v.page_stride;
  v.bind_scales(desc.v_scale, desc.v_scale_bytes);
  return desc;
}

void KvStore::bind_ragged(attn_run_args& args) const {
  args.kv_tokens = k.shape.tokens;
  ATTN_BIND(args, k, k);
  if (k.tail) ATTN_BIND(args, k_rope, *k.tail);
  k.bind_scales(args.k_scale, args.k_scale_bytes);
  if (v_in_k) return;
  ATTN_BIND(args, v, v);
  v.bind_scales(args.v_scale, args.v_scale_bytes);
}

void KvStore::poison() const {
  k.poison();
  if (v.array != k.array) v.poison();
}

void KvStore::upload() const {
  k.upload();
  if (v.array != k.array) v.upload();
  if (packed) pack(0);
}

void KvStore::draw(uint64_t seed) const {
  k.draw(Random::seed_of({seed, 'K'}));
  if (v.array != k.array) v.draw(Random::seed_of({seed, 'V'}));
  for (int32_t layer = 0; packed && layer < layers_; ++layer) pack(layer);
}

void KvStore::pack(int32_t layer) const {
  std::vector<double> all(k.shape.tokens);
  std::iota(all.begin(), all.end(), 0);
  const Array slots(target_, "slots", ATTN_DTYPE_I32, all);
  auto args = sized<attn_write_args>();
  args.num_tokens = k.shape.tokens;
  slots.bind(args.slots, args.slots_bytes);
  ATTN_BIND(args, k, k);
  k.array->advance(args.k, layer);
  require(attn_cache_write(make_cache(layer).get(), &args, target_.stream()));
  target_.finish();
}

void KvStore::download() const {
  k.download();
  if (v.array != k.array) v.download();
}

}  // namespace attn::test
