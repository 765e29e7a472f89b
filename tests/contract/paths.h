// Cases that between them take every path through the kernels.
#pragma once

#include "tests/contract/test.h"

namespace attn::test {

// Each family of kernel instances, in decode and in prefill, whole and split. The first request has
// `keys` keys, and the second is short.
inline std::vector<Case> every_path(int32_t keys) {
  std::vector<Case> cases;
  const auto add = [&](const char* name, int32_t long_query, void (*set)(Case&)) {
    for (const int32_t q_len : {1, long_query}) {
      for (const int32_t multiprocessors : {1, 132}) {
        set(cases.emplace_back(
            Case{.name = std::format("{}, {} queries on {} SMs", name, q_len, multiprocessors),
                 .requests = {{q_len, keys}, {q_len, 32}},
                 .multiprocessors = multiprocessors}));
      }
    }
  };
  add("size 128", 20, [](Case&) {});
  add("size 128 with room for prompts", 20,
      [](Case& c) { c.plan.max_query_len = c.plan.max_tokens = 200; });
  add("size 256", 20, [](Case& c) { c.plan.dim_qk = 256; });
  add("size 64 with sinks", 20, [](Case& c) {
    c.plan.dim_qk = 64;
    c.sinks = ATTN_DTYPE_F32;
  });
  add("soft cap and ALiBi", 20, [](Case& c) {
    c.plan.softcap = 30;
    c.plan.alibi = 1;
  });
  add("MLA", 4, [](Case& c) { use_mla(c, 16); });
  Case& blocks = cases.emplace_back(
      Case{.name = "every block chosen", .requests = {{128, keys}, {1, 32}}, .block_padding = 0});
  blocks.plan.block_size = 128;
  blocks.plan.top_k = divide_up(keys, 128);
  return cases;
}

inline Case with_types(Case c, attn_dtype q, attn_dtype kv, attn_dtype out = ATTN_DTYPE_DEFAULT) {
  c.name += std::format(", {} Q, {} K and V", ref_dtype_name(q), ref_dtype_name(kv));
  c.plan.q_dtype = q;
  c.plan.kv_dtype = kv;
  c.plan.out_dtype = out;
  return c;
}

inline bool is_mla(const Case& c) { return c.layout.kv == KvLayout::kVInK; }

}  // namespace attn::test
