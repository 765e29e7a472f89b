// attn_cache_write: slots, quantisation and RoPE.
#include <cstring>

#include "tests/contract/write_fixture.h"

namespace attn::test {
namespace {

ATTN_TEST(random_writes) {
  for (int seed = 0; seed < repetitions(target, 400, 400); ++seed) {
    Random random(seed);
    Case c = random_cache_case(target, random);
    const attn_dtype dtype = random_transfer_dtype(c, random);
    c.layout.q = random.pick({Order::kPacked, Order::kSlice, Order::kHeadMajor});
    c.layout.index_dtype = random.pick({ATTN_DTYPE_I32, ATTN_DTYPE_I64});
    c.layout.rope_dim = c.plan.dim_qk > 64 && random.chance(0.4) ? 64 : 0;
    const std::vector<double> slots = random_slots(c, random);
    variant(std::format("seed {}", seed), [&] {
      Write write(target, c, dtype, slots);
      if (ref_dtype_bytes(dtype) > 1 && random.chance(0.6)) {
        const int32_t dim = random.pick({c.plan.dim_qk, c.plan.dim_qk / 2, 16, 6});
        write.add_rotary(
            random.pick({ATTN_ROTARY_HALVES, ATTN_ROTARY_INTERLEAVED}),
            random.pick({0, c.plan.dim_qk - dim}), dim,
            random.pick({ATTN_DTYPE_F32, ATTN_DTYPE_BF16, ATTN_DTYPE_F16}),
            [](int32_t position, int32_t pair) { return position / (1 + 0.3 * pair); });
      }
      require(write.run());
      write.expect_stored();
      write.expect_queries();
      assert_int_equal(write.status.take().kind, ATTN_FAULT_NONE);
    });
  }
}

// A quarter turn takes the pair (x, y) to (-y, x).
ATTN_TEST(rope_pairs_halves_or_neighbours) {
  using Row = std::array<double, 8>;
  for (const auto& [rotary, want] : std::initializer_list<std::pair<attn_rotary, Row>>{
           {ATTN_ROTARY_HALVES, {1, 2, -5, -6, 3, 4, 7, 8}},
           {ATTN_ROTARY_INTERLEAVED, {1, 2, -4, 3, -6, 5, 7, 8}}}) {
    Case c;
    c.plan.dim_qk = 8;
    Write write(target, c, ATTN_DTYPE_BF16, {17});
    write.add_rotary(rotary, 2, 4, ATTN_DTYPE_F32, [](int32_t, int32_t) { return M_PI / 2; });
    for (const Tensor& tensor : {write.k, write.q}) {
      for (int32_t d = 0; d < 8; ++d) tensor.set(0, 1, d, d + 1);
      tensor.upload();
    }
    require(write.run());
    for (int32_t d = 0; d < 8; ++d) {
      expect_near(write.kv.k.get(17, 1, d), want.at(d), 0, "a value of K");
      expect_near(write.q.get(0, 1, d), want.at(d), 0, "a value of Q");
    }
  }
}

// Ties, subnormals, infinities and values past the largest are all among them.
ATTN_TEST(every_16_bit_value_rounds_and_saturates_to_fp8) {
  for (const attn_dtype dtype : {ATTN_DTYPE_BF16, ATTN_DTYPE_F16}) {
    Case c{.layout = {.scaling = Scaling::kNone}};
    c.plan.q_heads = c.plan.kv_heads = 256;
    c.plan.dim_qk = 256;
    c.plan.page_size = 1;
    c.plan.kv_dtype = target.fp8();
    Write write(target, c, dtype, {3});
    for (int32_t code = 0; code < 1 << 16; ++code) {
      std::memcpy(write.k.array->host(code), &code, 2);
      if (std::isnan(write.k.array->get(code))) write.k.array->set(code, 0);
    }
    write.k.upload();
    require(write.run());
    write.expect_stored();
  }
}

ATTN_TEST(slot_past_the_end_is_reported) {
  for (const double slot : {kCachePages * 16.0, 0x1p40}) {
    Write write(target, {.layout = {.index_dtype = ATTN_DTYPE_I64}}, ATTN_DTYPE_BF16,
                {5, -1, slot, 191});
    expect_fault(target, write.run(), write.status, ATTN_FAULT_SLOT, 2);
    write.expect_stored(2);
  }
}

ATTN_TEST(position_outside_the_table_is_reported) {
  for (const int32_t position : {kPositions, -1}) {
    Write write(target, {}, ATTN_DTYPE_BF16, {5, 6, 7});
    write.add_rotary(ATTN_ROTARY_HALVES, 0, 128, ATTN_DTYPE_F32,
                     [](int32_t p, int32_t) { return p; });
    write.positions->set(1, position);
    write.positions->upload();
    expect_fault(target, write.run(), write.status, ATTN_FAULT_POSITION, 1);
    write.expect_stored(1);
  }
}

}  // namespace
}  // namespace attn::test
