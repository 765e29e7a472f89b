// Unusual head sizes are refused or served, and never write past a row.
#include "tests/contract/test.h"

namespace attn::test {
namespace {

// Rows with gaps between them, in split decode, in prefill and in padding.
Case with_sizes(int32_t dim_qk, int32_t dim_v, attn_dtype dtype) {
  Case c{.name = std::format("{}, sizes {} and {}", ref_dtype_name(dtype), dim_qk, dim_v),
         .layout = {.q = Order::kSlice, .out = Order::kSlice, .rows_after = 2},
         .requests = {{1, 400}, {20, 50}},
         .multiprocessors = 8};
  c.plan.dim_qk = dim_qk;
  c.plan.dim_v = dim_v;
  c.plan.scale = static_cast<float>(1 / std::sqrt(dim_qk));
  c.plan.q_dtype = dtype;
  return c;
}

// A GPU moves 16 bytes at a time, even where the rows' strides would be aligned.
void expect_served_only_on_the_cpu(Target& target, const Case& c) {
  if (!target.is_gpu()) return expect_right(target, c);
  variant(c.name, [&] {
    attn_plan_desc desc = plan_desc_of(c);
    for (const int32_t max_query_len : {1, 20}) {
      desc.max_query_len = max_query_len;
      attn_plan* plan = nullptr;
      expect_error(attn_plan_create(target.backend(), &desc, &plan), ATTN_ERROR_UNSUPPORTED,
                   {"multiple of"});
      attn_plan_destroy(plan);
    }
  });
}

ATTN_TEST(of_part_of_16_bytes_are_served_only_on_the_cpu) {
  for (const int32_t size : {1, 2, 3, 5, 6, 7, 15, 17, 60, 100, 127, 252}) {
    for (const attn_dtype dtype : {ATTN_DTYPE_BF16, ATTN_DTYPE_F16}) {
      expect_served_only_on_the_cpu(target, with_sizes(size, size, dtype));
    }
    expect_served_only_on_the_cpu(target, with_sizes(size, 64, ATTN_DTYPE_BF16));
    expect_served_only_on_the_cpu(target, with_sizes(128, size, ATTN_DTYPE_BF16));
  }
  for (const int32_t size : {6, 72, 104, 248}) {
    Case c = with_sizes(size, size, target.fp8());
    expect_served_only_on_the_cpu(target, c);
    c.plan.q_dtype = ATTN_DTYPE_BF16;
    c.plan.kv_dtype = target.fp8();
    expect_served_only_on_the_cpu(target, c);
  }
}

ATTN_TEST(of_any_multiple_of_16_bytes_stay_inside_their_rows) {
  for (const int32_t size : {8, 24, 56, 72, 104, 120, 136, 200, 248}) {
    Case c = with_sizes(size, size, ATTN_DTYPE_BF16);
    expect_right(target, c);
    c.plan.out_dtype = ATTN_DTYPE_F32;
    expect_right(target, c);
  }
  for (const int32_t size : {16, 48, 112, 144, 240}) {
    Case c = with_sizes(size, size, target.fp8());
    c.plan.out_dtype = target.fp8();
    expect_right(target, c);
  }
}

}  // namespace
}  // namespace attn::test
