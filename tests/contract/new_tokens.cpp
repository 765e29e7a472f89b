#include "tests/contract/new_tokens.h"

#include <algorithm>

namespace attn::test {

NewTokens::NewTokens(Layer& layer)
    : layer(layer),
      slots(layer.target, "slots", ATTN_DTYPE_I64, layer.num_tokens),
      k(layer.target, "new k", layer.desc.kv_dtype,
        {layer.num_tokens, layer.desc.kv_heads, layer.desc.dim_qk}),
      v(layer.target, "new v", layer.desc.kv_dtype,
        {layer.num_tokens, layer.desc.kv_heads, layer.desc.dim_v}) {
  args.num_tokens = layer.num_tokens;
  args.slots_dtype = slots.dtype();
  args.status = layer.status.pointer();
  slots.bind(args.slots, args.slots_bytes);
  ATTN_BIND(args, k, k);
  if (!layer.kv.v_in_k) ATTN_BIND(args, v, v);
}

void NewTokens::hold_back() {
  const KvStore& kv = layer.kv;
  std::vector<std::array<int32_t, 3>> moved;
  slots.poison();
  for (int32_t r = 0; r < layer.batch.num_requests; ++r) {
    const Request& request = layer.spec.requests[r];
    layer.placements[r].for_each_owned([&](int32_t position, int32_t head, int32_t slot) {
      const int32_t query = position - (request.kv_len - request.q_len);
      if (query >= 0 && query < request.q_len)
        moved.push_back({layer.q_begins[r] + query, head, slot});
    });
  }
  k.poison();
  v.poison();
  for (const auto& [token, head, slot] : moved) {
    slots.set(token, slot);
    copy_row(k, token, head, kv.k, slot);
    copy_row(v, token, head, kv.v, slot);
    kv.k.poison(slot, head);
    kv.v.poison(slot, head);
  }
  slots.upload();
  k.upload();
  v.upload();
  kv.upload();
  for (const auto& [token, head, slot] : moved) {
    copy_row(kv.k, slot, head, k, token);
    copy_row(kv.v, slot, head, v, token);
  }
}

void copy_row(const Tensor& to, int32_t to_token, int32_t head, const Tensor& from,
              int32_t from_token) {
  const int64_t first = from.index(from_token, head);
  std::copy(from.array->host(first), from.array->host(first + from.shape.dim),
            to.array->host(to.index(to_token, head)));
}

}  // namespace attn::test
