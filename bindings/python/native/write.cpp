#include "bindings/python/native/write.h"

#include <algorithm>

namespace attn::python {
namespace {

void read_new_tokens(Arguments& in, const attn_cache_desc& cache, attn_write_args& args) {
  Tensor slots = in.read("slots").indices().shaped({kAny});
  Tensor keys = in.read("k").floats();
  Tensor queries = in.result("q").floats();
  const bool stores = slots || keys || !queries;
  args.dtype = (stores ? keys.required() : queries).dtype();
  const int32_t tokens = args.num_tokens = (stores ? slots.required() : queries).size(0);

  args.slots_dtype = slots.store(args.slots, args.slots_bytes).dtype();
  args.rope_dim =
      in.read("k_rope")
          .typed({args.dtype})
          .shaped({tokens, cache.kv_heads, kAny})
          .store(args.k_rope, args.k_rope_bytes, args.k_rope_token_stride, args.k_rope_head_stride)
          .size(2);
  keys.shaped({tokens, cache.kv_heads, cache.dim_qk - args.rope_dim})
      .store(args.k, args.k_bytes, args.k_token_stride, args.k_head_stride);
  in.read("v")
      .typed({args.dtype})
      .shaped({tokens, cache.kv_heads, cache.dim_v})
      .store(args.v, args.v_bytes, args.v_token_stride, args.v_head_stride);
  args.q_heads = queries.typed({args.dtype})
                     .shaped({tokens, kAny, cache.dim_qk})
                     .store(args.q, args.q_bytes, args.q_token_stride, args.q_head_stride)
                     .size(1);
}

void read_rotary(Arguments& in, attn_write_args& args) {
  args.rotary = in.integer("rotary");
  args.rotary_offset = in.integer("rotary_offset");
  Tensor angles = in.read("cos_sin").floats().shaped({kAny, kAny});
  args.cos_sin_dtype = angles.store(args.cos_sin, args.cos_sin_bytes).dtype();
  args.rotary_dim = angles.size(1);

  in.integers("mrope_sections", args.mrope_sections);
  args.mrope_interleaved = in.flag("mrope_interleaved");
  Tensor positions = in.read("positions").indices();
  args.positions_dtype = positions.dtype();
  if (in.has("mrope_sections")) {
    if (std::ranges::count(args.mrope_sections, 0) == 3) refuse("mrope_sections are all 0");
    positions.shaped({3, args.num_tokens})
        .store(args.positions, args.positions_bytes, args.positions_axis_stride);
  } else {
    positions.shaped({args.num_tokens}).store(args.positions, args.positions_bytes);
  }
}

void read_norms(Arguments& in, const attn_cache_desc& cache, attn_write_args& args) {
  args.q_norm = in.integer("q_norm");
  args.k_norm = in.integer("k_norm");
  args.v_norm = in.integer("v_norm");
  args.norm_eps = in.factor("norm_eps");
  args.k_norm_dim = in.integer("k_norm_dim");

  // The first weight sets the type of all.
  const auto store = [&](Tensor weight, int32_t dim, const void*& data, uint64_t& bytes) {
    if (args.norm_weight_dtype == ATTN_DTYPE_DEFAULT)
      args.norm_weight_dtype = weight.floats().dtype();
    weight.typed({args.norm_weight_dtype}).shaped({dim}).store(data, bytes);
  };
  const int32_t k_dim = args.k_norm_dim != 0 ? args.k_norm_dim : cache.dim_qk;
  store(in.read("q_norm_weight"), cache.dim_qk, args.q_norm_weight, args.q_norm_weight_bytes);
  store(in.read("k_norm_weight"), k_dim, args.k_norm_weight, args.k_norm_weight_bytes);
  store(in.read("v_norm_weight"), cache.dim_v, args.v_norm_weight, args.v_norm_weight_bytes);
}

}  // namespace

attn_write_args read_write(Arguments& in, const attn_cache_desc& cache) {
  auto args = sized<attn_write_args>();
  read_new_tokens(in, cache, args);
  read_rotary(in, args);
  read_norms(in, cache, args);
  args.status = in.status();
  return args;
}

}  // namespace attn::python
