// A cache write with its inputs, and what it must leave in the cache and in Q.
#pragma once

#include "tests/contract/cache_fixture.h"

namespace attn::test {

constexpr int32_t kPositions = 20;

inline std::vector<double> random_slots(const Case& c, Random& random) {
  std::vector<double> slots;
  for (const int32_t slot : random.permutation(kCachePages * c.plan.page_size)) {
    if (slots.empty() || random.chance(0.5)) slots.push_back(random.chance(0.1) ? -1 - slot : slot);
  }
  return slots;
}

// New tokens, and the arguments that write them to a poisoned cache.
struct Write {
  Target& target;
  KvStore kv;
  Array slots;
  Tensor k;
  Tensor v;
  Tensor q;
  Tensor cos_sin;
  ArrayPtr positions;
  ArrayPtr q_weight;
  ArrayPtr k_weight;
  ArrayPtr v_weight;
  std::vector<std::vector<double>> queries;  // What the last run had to make of each head of Q.
  StatusRecord status;
  attn_write_args args = sized<attn_write_args>();

  Write(Target& target, const Case& c, attn_dtype dtype, const std::vector<double>& slot_list)
      : target(target),
        kv(target, c, kCachePages, c.plan.page_size),
        slots(target, "slots", c.layout.index_dtype, slot_list),
        status(target) {
    const int32_t rope_dim = c.layout.rope_dim;
    const auto tokens = static_cast<int32_t>(slot_list.size());
    const int32_t heads = c.plan.kv_heads;
    k = Tensor(target, "new k", dtype, {tokens, heads, c.plan.dim_qk - rope_dim}, c.layout.q);
    v = Tensor(target, "new v", dtype, {tokens, heads, kv.v.shape.dim}, c.layout.q);
    if (rope_dim > 0) {
      k.tail =
          std::make_shared<Tensor>(target, "new k_rope", dtype, Shape{tokens, heads, rope_dim});
      ATTN_BIND(args, k_rope, *k.tail);
    }
    k.randomize(c.seed);
    v.randomize(c.seed + 1);
    args.dtype = dtype;
    args.num_tokens = tokens;
    args.rope_dim = rope_dim;
    args.slots_dtype = slots.dtype();
    args.status = status.pointer();
    slots.bind(args.slots, args.slots_bytes);
    ATTN_BIND(args, k, k);
    if (!kv.v_in_k) ATTN_BIND(args, v, v);
  }

  // Token t is at position t % kPositions, where pair i turns by angle(position, i).
  void add_rotary(attn_rotary rotary, int32_t offset, int32_t dim, attn_dtype table_dtype,
                  const std::function<double(int32_t, int32_t)>& angle) {
    args.rotary = rotary;
    args.rotary_offset = offset;
    args.rotary_dim = dim;
    args.cos_sin_dtype = table_dtype;
    cos_sin = Tensor(target, "cos_sin", table_dtype, {kPositions, 2, dim / 2});
    for (int32_t i = 0; i < kPositions * dim / 2; ++i) {
      const int32_t position = i % kPositions;
      const int32_t pair = i / kPositions;
      cos_sin.set(position, 0, pair, std::cos(angle(position, pair)));
      cos_sin.set(position, 1, pair, std::sin(angle(position, pair)));
    }
    cos_sin.upload();
    cos_sin.array->bind(args.cos_sin, args.cos_sin_bytes);
    positions = make_array(target, "positions", slots.dtype(), args.num_tokens);
    for (int32_t t = 0; t < args.num_tokens; ++t) positions->set(t, t % kPositions);
    positions->upload();
    positions->bind(args.positions, args.positions_bytes);
    args.positions_dtype = positions->dtype();
    add_q();
  }

  void add_q() {
    args.q_heads = 3;
    q = Tensor(target, "q", args.dtype, {args.num_tokens, args.q_heads, kv.k.shape.dim},
               Order::kSlice);
    q.randomize(7);
    ATTN_BIND(args, q, q);
  }

  // After add_rotary. Each axis has other positions, with `gap` unused entries after them.
  void add_axes(std::array<int32_t, 3> sections, bool interleaved, int32_t gap) {
    std::ranges::copy(sections, args.mrope_sections);
    args.mrope_interleaved = interleaved ? 1 : 0;
    const int32_t stride = args.num_tokens + gap;
    args.positions_axis_stride = gap > 0 ? stride : 0;
    positions = make_array(target, "positions", slots.dtype(), 3 * stride - gap);
    for (int32_t i = 0; i < positions->size(); ++i) {
      positions->set(i, i % stride < args.num_tokens ? position(i / stride, i % stride) : -1);
    }
    positions->upload();
    positions->bind(args.positions, args.positions_bytes);
  }

  // Of Q, K and V. Set k_norm_dim and norm_weight_dtype first.
  void add_norms(attn_norm of_q, attn_norm of_k, attn_norm of_v) {
    Random random(11);
    const auto weight = [&](attn_norm norm, int32_t dim, const void*& data, uint64_t& bytes) {
      if (norm < ATTN_NORM_WEIGHT) return ArrayPtr();
      const attn_dtype dtype = args.norm_weight_dtype != 0 ? args.norm_weight_dtype : args.dtype;
      ArrayPtr array = make_array(target, "weight", dtype, dim);
      for (int32_t d = 0; d < dim; ++d) array->set(d, random.between(-100, 100) / 80.0);
      array->upload();
      array->bind(data, bytes);
      return array;
    };
    args.q_norm = of_q;
    args.k_norm = of_k;
    args.v_norm = of_v;
    q_weight = weight(of_q, kv.k.shape.dim, args.q_norm_weight, args.q_norm_weight_bytes);
    k_weight = weight(of_k, k_norm_dim(), args.k_norm_weight, args.k_norm_weight_bytes);
    v_weight = weight(of_v, kv.v.shape.dim, args.v_norm_weight, args.v_norm_weight_bytes);
    if (of_q != ATTN_NORM_NONE) add_q();
  }

  attn_status run() {
    queries.clear();
    for (int32_t t = 0; t < args.num_tokens && q; ++t) {
      for (int32_t head = 0; head < q.shape.heads; ++head) {
        queries.push_back(
            turned(normed(row_of(q, t, head), args.q_norm, q_weight, q.shape.dim), t));
      }
    }
    const attn_status result = attn_cache_write(kv.cache.get(), &args, target.stream());
    kv.download();
    if (q) q.download();
    return result;
  }

  int32_t k_norm_dim() const { return args.k_norm_dim > 0 ? args.k_norm_dim : kv.k.shape.dim; }

  std::vector<double> normed(std::vector<double> row, attn_norm norm, const ArrayPtr& weight,
                             int32_t dim) const {
    if (norm == ATTN_NORM_NONE) return row;
    double mean = 0;
    for (int32_t d = 0; d < dim; ++d) mean += row[d] * row[d] / dim;
    for (int32_t d = 0; d < dim; ++d) {
      row[d] /= std::sqrt(mean + (args.norm_eps > 0 ? args.norm_eps : 1e-6));
      if (norm == ATTN_NORM_WEIGHT) row[d] *= weight->get(d);
      if (norm == ATTN_NORM_ONE_PLUS_WEIGHT) row[d] *= 1 + weight->get(d);
    }
    return row;
  }

  static int32_t position(int32_t axis, int32_t token) { return (token + 7 * axis) % kPositions; }

  int32_t axis_of(int32_t pair) const {
    const auto& [time, height, width] = args.mrope_sections;
    if (time + height + width == 0) return 0;
    if (args.mrope_interleaved == 0) return pair < time ? 0 : pair < time + height ? 1 : 2;
    if (pair % 3 == 1 && pair < 3 * height) return 1;
    return pair % 3 == 2 && pair < 3 * width ? 2 : 0;
  }

  std::vector<double> turned(std::vector<double> row, int32_t token) const {
    const int32_t pairs = args.rotary_dim / 2;
    const bool halves = args.rotary == ATTN_ROTARY_HALVES;
    for (int32_t i = 0; i < pairs; ++i) {
      double& x = row[args.rotary_offset + (halves ? i : 2 * i)];
      double& y = row[args.rotary_offset + (halves ? i + pairs : 2 * i + 1)];
      const double cos = cos_sin.get(position(axis_of(i), token), 0, i);
      const double sin = cos_sin.get(position(axis_of(i), token), 1, i);
      std::tie(x, y) = std::pair(x * cos - y * sin, y * cos + x * sin);
    }
    return row;
  }

  // Checks the slots of all tokens but `left_out`, and that nothing else in the cache was written.
  void expect_stored(int32_t left_out = -1) {
    if (ref_dtype_bytes(args.dtype) == 1) {  // FP8 is copied as it is.
      k.scales = kv.k.scales;
      if (k.tail) k.tail->scales = kv.k.scales;
      v.scales = kv.v.scales;
    }
    const bool computed = kv.k.scales || args.rotary != ATTN_ROTARY_NONE;
    for (int32_t t = 0; t < args.num_tokens; ++t) {
      const auto slot = static_cast<int32_t>(std::max(slots.get(t), -1.0));
      for (int32_t head = 0; head < k.shape.heads && slot >= 0 && t != left_out; ++head) {
        const auto key = normed(row_of(k, t, head), args.k_norm, k_weight, k_norm_dim());
        const auto value = normed(row_of(v, t, head), args.v_norm, v_weight, v.shape.dim);
        expect_row(kv.k, slot, head, turned(key, t), slack(args.k_norm, computed), "K");
        if (!kv.v_in_k) expect_row(kv.v, slot, head, value, slack(args.v_norm, computed), "V");
        kv.k.poison(slot, head);
        kv.v.poison(slot, head);
      }
    }
    for (const ArrayPtr& array : {kv.k.array, kv.v.array}) {
      expect(array->poisoned(0, array->size()), "the cache was written outside the given slots");
    }
  }

  void expect_queries() const {
    for (int32_t row = 0; row < std::ssize(queries); ++row) {
      expect_row(q, row / q.shape.heads, row % q.shape.heads, queries[row],
                 slack(args.q_norm, true), "Q");
    }
    expect(!q || q.gaps_poisoned(), "memory between the rows of Q was written");
  }

  // A norm adds up a whole head in fp32.
  static double slack(attn_norm norm, bool computed) {
    return norm != ATTN_NORM_NONE ? 1e-5 : slack_if(computed);
  }
};

}  // namespace attn::test
