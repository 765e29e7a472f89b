// attn_cache_write: norms, M-RoPE, and Q alone.
#include "tests/contract/write_fixture.h"

namespace attn::test {
namespace {

double angle(int32_t position, int32_t pair) { return position / (1 + 0.3 * pair); }

void add_random_rotary(Write& write, int32_t head_size, Random& random) {
  const int32_t dim = random.pick({head_size, head_size / 2, 16, 6});
  const attn_rotary pairing = random.pick({ATTN_ROTARY_HALVES, ATTN_ROTARY_INTERLEAVED});
  const int32_t offset = random.pick({0, head_size - dim});
  write.add_rotary(pairing, offset, dim,
                   random.pick<attn_dtype>({ATTN_DTYPE_F32, write.args.dtype}), angle);
  if (random.chance(0.5)) return;
  const int32_t height = random.between(0, dim / 4);
  const int32_t width = random.between(0, dim / 4);
  const bool interleaved = random.chance(0.5);
  write.add_axes({dim / 2 - height - width, height, width}, interleaved, random.pick({0, 1, 5}));
}

ATTN_TEST(random_norms_and_axes) {
  for (int seed = 0; seed < repetitions(target, 300, 300); ++seed) {
    Random random(seed);
    Case c = random_cache_case(target, random);
    if (c.layout.kv != KvLayout::kVInK && random.chance(0.1)) c.plan.dim_qk = 512;
    c.layout.q = random.pick({Order::kPacked, Order::kSlice, Order::kHeadMajor});
    c.layout.index_dtype = random.pick({ATTN_DTYPE_I32, ATTN_DTYPE_I64});
    c.layout.rope_dim = c.plan.dim_qk > 64 && random.chance(0.4) ? 64 : 0;
    const attn_dtype dtype = random.pick({ATTN_DTYPE_BF16, ATTN_DTYPE_F16, ATTN_DTYPE_F32});
    std::vector<double> slots = random_slots(c, random);
    slots.resize(std::min<size_t>(slots.size(), 24));
    variant(std::format("seed {}", seed), [&] {
      Write write(target, c, dtype, slots);
      if (random.chance(0.8)) add_random_rotary(write, c.plan.dim_qk, random);
      write.args.norm_eps = random.pick({0.0F, 0.5F});
      write.args.norm_weight_dtype =
          random.pick({ATTN_DTYPE_DEFAULT, ATTN_DTYPE_F32, ATTN_DTYPE_BF16});
      write.args.k_norm_dim = random.pick({0, 0, c.plan.dim_qk - c.layout.rope_dim, 11});
      const std::array norms{random.between(0, 3), random.between(0, 3), random.between(0, 3)};
      write.add_norms(norms[0], norms[1], write.kv.v_in_k ? ATTN_NORM_NONE : norms[2]);
      require(write.run());
      write.expect_stored();
      write.expect_queries();
      assert_int_equal(write.status.take().kind, ATTN_FAULT_NONE);
    });
  }
}

// On a GPU, a warp then takes several heads, and several rows.
ATTN_TEST_THAT_RUNS(kUnsanitized, thousands_of_tokens) {
  Case c;
  c.plan.q_heads = 7;
  c.plan.kv_heads = 1;
  c.plan.dim_qk = 96;
  c.plan.page_size = 400;
  Random random(1);
  const std::vector<int32_t> order = random.permutation(kCachePages * c.plan.page_size);
  std::vector<double> slots(order.begin(), order.begin() + 4200);
  slots[3] = slots[4100] = -1;
  Write write(target, c, ATTN_DTYPE_BF16, slots);
  write.add_rotary(ATTN_ROTARY_HALVES, 0, 32, ATTN_DTYPE_F32, angle);
  write.add_norms(ATTN_NORM_WEIGHT, ATTN_NORM_WEIGHT, ATTN_NORM_NONE);
  require(write.run());
  write.expect_stored();
  write.expect_queries();
}

// The mean square of (6, 2, 0, 0, 0, 0, 4, 0) is 7, and with eps 9 the root is 4.
ATTN_TEST(each_form_of_norm) {
  using Row = std::array<double, 8>;
  constexpr Row kGiven{6, 2, 0, 0, 0, 0, 4, 0};
  for (const auto& [norm, factor] : std::initializer_list<std::pair<attn_norm, double>>{
           {ATTN_NORM_PLAIN, 1}, {ATTN_NORM_WEIGHT, -3}, {ATTN_NORM_ONE_PLUS_WEIGHT, -2}}) {
    Case c;
    c.plan.dim_qk = 8;
    Write write(target, c, ATTN_DTYPE_BF16, {17});
    write.add_norms(norm, norm, norm);
    write.args.norm_eps = 9;
    for (const Tensor& tensor : {write.q, write.k, write.v}) {
      for (int32_t d = 0; d < 8; ++d) tensor.set(0, 1, d, kGiven.at(d));
      tensor.upload();
    }
    for (const ArrayPtr& weight : {write.q_weight, write.k_weight, write.v_weight}) {
      for (int32_t d = 0; d < 8 && weight; ++d) weight->set(d, -3);
      if (weight) weight->upload();
    }
    require(write.run());
    for (int32_t d = 0; d < 8; ++d) {
      const double want = kGiven.at(d) / 4 * factor;
      expect_near(write.q.get(0, 1, d), want, 0, "a value of Q");
      expect_near(write.kv.k.get(17, 1, d), want, 0, "a value of K");
      expect_near(write.kv.v.get(17, 1, d), want, 0, "a value of V");
    }
  }
}

ATTN_TEST(nan_in_a_skipped_token_reaches_no_other) {
  Write write(target, {}, ATTN_DTYPE_BF16, {5, -1, 7});
  write.add_norms(ATTN_NORM_NONE, ATTN_NORM_WEIGHT, ATTN_NORM_PLAIN);
  for (const Tensor& tensor : {write.k, write.v}) {
    for (int32_t head = 0; head < tensor.shape.heads; ++head) tensor.poison(1, head);
    tensor.upload();
  }
  require(write.run());
  write.expect_stored();
}

ATTN_TEST(q_alone_leaves_the_cache_as_it_was) {
  for (const attn_norm norm : {ATTN_NORM_NONE, ATTN_NORM_WEIGHT}) {
    Write write(target, {}, ATTN_DTYPE_BF16, {-1, -1, -1});
    write.add_rotary(ATTN_ROTARY_HALVES, 0, 64, ATTN_DTYPE_F32, angle);
    write.add_norms(norm, ATTN_NORM_NONE, ATTN_NORM_NONE);
    write.args.slots = write.args.k = write.args.v = nullptr;
    require(write.run());
    write.expect_stored();
    write.expect_queries();
  }
}

ATTN_TEST(position_of_any_axis_outside_the_table_is_reported) {
  for (int32_t axis = 0; axis < 3; ++axis) {
    Write write(target, {}, ATTN_DTYPE_BF16, {5, 6, 7});
    write.add_rotary(ATTN_ROTARY_HALVES, 0, 128, ATTN_DTYPE_F32, angle);
    write.add_axes({16, 24, 24}, false, 0);
    write.positions->set(3 * axis + 1, axis == 1 ? -1 : kPositions);
    write.positions->upload();
    expect_fault(target, write.run(), write.status, ATTN_FAULT_POSITION, 1);
    write.expect_stored(1);
  }
}

ATTN_TEST(bad_norms_and_axes_are_refused) {
  Write write(target, {}, ATTN_DTYPE_BF16, {5, 6, 7});
  write.add_rotary(ATTN_ROTARY_HALVES, 0, 128, ATTN_DTYPE_F32, angle);
  write.add_axes({24, 20, 20}, true, 0);
  write.add_norms(ATTN_NORM_WEIGHT, ATTN_NORM_WEIGHT, ATTN_NORM_PLAIN);
  const auto refused = [&](const char* words, const std::function<void(attn_write_args&)>& edit) {
    attn_write_args args = write.args;
    edit(args);
    expect_error(attn_cache_write(write.kv.cache.get(), &args, target.stream()), ATTN_ERROR_INVALID,
                 {words});
  };
  refused("q_norm is 4", [](auto& a) { a.q_norm = 4; });
  refused("k_norm_weight is NULL", [](auto& a) { a.k_norm_weight = nullptr; });
  refused("k_norm_weight_bytes is 254", [](auto& a) { a.k_norm_weight_bytes = 254; });
  refused("v_norm_weight is given", [](auto& a) { a.v_norm_weight = a.k_norm_weight; });
  refused("has no q", [](auto& a) { a.q = nullptr; });
  refused("has no k", [](auto& a) { a.slots = a.k = a.v = nullptr; });
  refused("k is NULL", [](auto& a) { a.k = nullptr; });
  refused("overlaps", [](auto& a) { a.q_norm_weight = a.q; });
  refused("k_norm_dim is 129", [](auto& a) { a.k_norm_dim = 129; });
  refused("norm_eps is -1", [](auto& a) { a.norm_eps = -1; });
  refused("add up to", [](auto& a) { a.mrope_sections[2] = 21; });
  refused("positions_bytes", [](auto& a) { a.positions_axis_stride = 4; });
  refused("positions_axis_stride is -3", [](auto& a) { a.positions_axis_stride = -3; });
  refused("mrope_interleaved is set", [](auto& a) { std::ranges::fill(a.mrope_sections, 0); });
}

}  // namespace
}  // namespace attn::test
