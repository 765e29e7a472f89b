#include "src/verify/random_case.h"

#include "src/verify/kernels.h"
#include "src/verify/masks.h"

#include <algorithm>

namespace attn::test {
namespace {

void draw_types(const Target& target, Case& c, Random& random) {
  attn_plan_desc& plan = c.plan;
  plan.q_dtype = random.pick({ATTN_DTYPE_BF16, ATTN_DTYPE_BF16, ATTN_DTYPE_F16});
  if (!target.is_gpu() && random.chance(0.25)) plan.q_dtype = ATTN_DTYPE_F32;
  const attn_dtype fp8 =
      !target.is_gpu() && random.chance(0.3) ? ATTN_DTYPE_E4M3FNUZ : target.fp8();
  if (random.chance(0.35)) {
    plan.kv_dtype = fp8;
    if (random.chance(0.4)) plan.q_dtype = fp8;
  }
  if (random.chance(0.3))
    plan.out_dtype = random.pick({int{ATTN_DTYPE_F32}, fp8, int{ATTN_DTYPE_F16}});
  c.layout.scaling = random.pick({Scaling::kNone, Scaling::kPerTensor, Scaling::kPerHead});
}

// Any two sizes if the plan takes them, so that nothing is accepted untested. Or else two of those
// that every GPU must take.
void draw_head_sizes(Target& target, Case& c, Random& random) {
  attn_plan_desc& plan = c.plan;
  const auto draw = [&](const auto& size) {
    plan.dim_qk = size();
    plan.dim_v = random.chance(0.5) ? plan.dim_qk : size();
    plan.scale = static_cast<float>(1 / std::sqrt(plan.dim_qk));
  };
  const int32_t most = random.chance(0.3) ? random.pick({576, 576, 2048}) : 300;
  draw([&] { return random.chance(0.5) ? random.length(most) : random.between(1, most); });
  if (target.is_gpu() && !is_served(target, c)) {
    const bool fp8 = ref_dtype_bytes(plan.kv_dtype) == 1 || ref_dtype_bytes(plan.out_dtype) == 1;
    const int32_t step = fp8 ? 16 : 8;
    draw([&] { return step * random.between(1, 256 / step); });
  }
  if (plan.dim_qk + plan.dim_v > 600) {  // One KV head keeps the reference quick.
    plan.q_heads /= plan.kv_heads;
    plan.kv_heads = 1;
  }
  const bool implied = target.is_gpu() && plan.dim_qk > 256 && plan.dim_v < plan.dim_qk;
  if (implied || (plan.dim_v <= plan.dim_qk && random.chance(0.15))) {
    c.layout.kv = KvLayout::kVInK;
    plan.v_in_k = random.chance(0.5) ? 1 : 0;
  }
}

void draw_geometry(Target& target, Case& c, Random& random) {
  attn_plan_desc& plan = c.plan;
  plan.kv_heads = random.pick({1, 1, 2, 2, 3, 4, 8});
  plan.q_heads = plan.kv_heads * random.pick({1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 16, 24});
  plan.page_size = random.pick({0, 0, 0, 1, 1, 2, 5, 8, 16, 16, 16, 24, 32, 64, 64, 128, 256, 528});
  if (random.chance(0.1)) plan.q_heads = plan.kv_heads * random.length(160 / plan.kv_heads);
  if (random.chance(0.1)) plan.page_size = random.length(600);
  plan.dim_qk = random.pick({64, 128, 128, 256});
  if (random.chance(0.1)) plan.dim_qk = random.pick({80, 96});
  c.layout.kv = random.pick({KvLayout::kNhd, KvLayout::kNhd, KvLayout::kHnd, KvLayout::kPackedRows,
                             KvLayout::kInterleaved});
  const double kind = random.uniform(0, 1);
  if (kind < 0.3) {
    draw_head_sizes(target, c, random);
  } else if (kind < 0.42) {
    const int32_t heads = random.pick({8, 16, 16, 20, 32, 64, 128});
    use_mla(c, heads, random.pick({320, 512, 576, 576}));
    // At 512/512, V would reach the second part of a ragged K, and a first part in FP8 is too odd.
    const bool whole = plan.dim_v == plan.dim_qk && (plan.page_size == 0 || plan.kv_dtype != 0);
    c.layout.rope_dim = whole ? 0 : random.pick({0, 64});
  } else if (kind < 0.45) {
    plan.kv_heads = random.pick({1, 2});
    plan.q_heads = 8 * plan.kv_heads;
    plan.dim_qk = 512;
  } else if (kind < 0.55) {
    plan.q_heads = random.pick({1, 2, 4, 16});
    use_mla_prefill(c);
    c.layout.rope_dim = random.pick({0, 64});
  }
}

void draw_scores(Case& c, Random& random) {
  attn_plan_desc& plan = c.plan;
  plan.causal = random.chance(0.75) ? 1 : 0;
  if (random.chance(0.15))
    plan.scale = static_cast<float>(random.uniform(0.3, 1.3) / std::sqrt(plan.dim_qk));
  if (random.chance(0.25)) plan.window = random.length(600);
  if (random.chance(plan.causal != 0 ? 0.03 : 0.3)) plan.window_right = random.length(200);
  if (random.chance(0.12)) plan.chunk_size = random.length(600);
  if (random.chance(0.12)) plan.softcap = random.pick({1.5F, 30.0F, 50.0F});
  if (random.chance(0.12)) plan.alibi = 1;
  if (random.chance(0.12)) plan.spans = 1;
  if (random.chance(0.15)) plan.max_tree_len = random.pick({8, 32, 33, 70});
  c.tree_positions = plan.max_tree_len > 0 && random.chance(0.5);
  if (random.chance(0.3)) c.sinks = random.pick({ATTN_DTYPE_F32, ATTN_DTYPE_BF16});
}

void draw_long_context_features(Case& c, Random& random) {
  attn_plan_desc& plan = c.plan;
  if (random.chance(0.12)) {
    plan.block_size = random.pick({1, 1, 7, 32, 64, 128, 128});
    plan.top_k = random.pick({1, 3, 8, 16}) * (plan.block_size == 1 ? random.between(1, 40) : 1);
  }
  if (random.chance(0.12)) {
    plan.cp_size = random.between(2, 5);
    plan.cp_rank = random.between(0, plan.cp_size - 1);
    plan.cp_interleave = random.pick({0, 3, 16, 64});
  }
  plan.shared_prefixes = plan.page_size > 0 && random.chance(0.2) ? 1 : 0;
  plan.batch_invariant = random.chance(0.15) ? 1 : 0;
}

// Blocks and heads as MiniMax M3 has them, which chance would seldom bring together.
void use_blocks_of_128(Case& c, Random& random) {
  attn_plan_desc& plan = c.plan;
  plan.block_size = 128;
  plan.top_k = random.pick({16, random.length(64)});
  plan.softcap = 0;
  plan.alibi = plan.spans = plan.max_tree_len = plan.cp_size = plan.cp_rank = 0;
  c.tree_positions = false;
}

// Lists of keys and packed rows, which mostly come with MLA.
void draw_latent_features(Case& c, Random& random) {
  attn_plan_desc& plan = c.plan;
  const bool is_mla = plan.v_in_k != 0 && plan.kv_heads == 1 && plan.dim_v == 512 &&
                      (plan.dim_qk == 512 || plan.dim_qk == 576);
  if (!is_mla || plan.page_size == 0) return;
  if (random.chance(0.4)) {
    plan.top_k = random.length(700);
    plan.block_size = 1;
  }
  if (!random.chance(0.3)) return;
  plan.row_format = plan.dim_qk == 512 ? random.pick({656, 584}) : 656;
  plan.q_dtype = ATTN_DTYPE_BF16;
  plan.kv_dtype = ATTN_DTYPE_E4M3;
}

// Lengths, slots and an extra cache. The last two bring keys that have no position.
void draw_list_features(Case& c, Random& random) {
  attn_plan_desc& plan = c.plan;
  if (plan.top_k > 0 && random.chance(0.3)) plan.index_lens = 1;
  if (plan.page_size == 0) return;
  const bool extra = plan.v_in_k != 0 && plan.kv_heads == 1 && random.chance(0.35);
  const bool slots = plan.top_k > 0 && random.chance(0.25);
  if (!extra && !slots) return;
  plan.window_right = plan.chunk_size = plan.max_tree_len = plan.spans = plan.alibi = 0;
  plan.cp_size = plan.cp_rank = plan.block_size = 0;
  c.tree_positions = false;
  plan.indices_are_slots = slots ? 1 : 0;
  plan.causal = extra ? 1 : 0;
  plan.window = extra ? random.pick({128, random.length(300)}) : 0;
  if (!extra) return;
  plan.extra_ratio = random.pick({1, 3, 4, 4, 128});
  plan.extra_page_size = random.pick({0, 1, 2, 2, 64});
  c.layout.scaling = Scaling::kNone;
}

void draw_layout(const Target& target, Case& c, Random& random) {
  Layout& layout = c.layout;
  const auto orders = {Order::kPacked, Order::kPacked, Order::kSlice, Order::kHeadMajor};
  layout.table = random.pick({Table::kDense, Table::kRows, Table::kCsr});
  layout.ragged = random.pick({Ragged::kLens, Ragged::kOffsets, Ragged::kBoth});
  // Offsets count one rank's rows, so they cannot stand in for global lengths.
  if (c.plan.cp_size > 1 && layout.ragged == Ragged::kOffsets) layout.ragged = Ragged::kBoth;
  layout.index_dtype = random.pick({ATTN_DTYPE_I32, ATTN_DTYPE_I64});
  layout.q = random.pick(orders);
  layout.out = random.pick(orders);
  const attn_plan_desc plan = ref_with_defaults(&c.plan);
  if (target.is_gpu() && plan.dim_v * ref_dtype_bytes(plan.out_dtype) % 16 != 0) {
    layout.out = Order::kSlice;  // Whose rows are padded.
  }
  layout.lse = random.chance(0.85);
  layout.rows_before = random.pick({0, 0, 0, 3});
  layout.rows_after = random.pick({0, 0, 1, 20});
  layout.keep_padding = random.chance(0.2);
}

void draw_requests(const Target& target, attn_phase phase, Case& c, Random& random) {
  const attn_plan_desc plan = ref_with_defaults(&c.plan);
  const double width = plan.dim_qk + plan.dim_v;
  double products = target.is_gpu() ? 2e10 : 1.5e8;
  double stored = target.is_gpu() ? 8e6 : 2e6;
  double rows = 3e6;
  if (target.emulated()) products = 2e7, stored = 3e5, rows = 1e5;
  if (target.concurrent()) products = target.is_gpu() ? 5e8 : 5e7, stored = 6e5, rows = 3e5;
  const int32_t longest_query =
      phase == ATTN_PHASE_PREFILL ? random.pick({32, 700, 700, 700}) : random.pick({1, 1, 4, 16});
  const int32_t count = random.length(phase == ATTN_PHASE_PREFILL ? 12 : 200);
  for (int32_t r = 0; r < count && std::min({products, stored, rows}) > 0; ++r) {
    int32_t q_len = random.chance(0.08) ? 0 : random.length(longest_query);
    if (r == 0 && phase == ATTN_PHASE_PREFILL) q_len = random.between(17, longest_query);
    q_len = std::min(q_len, 17 + static_cast<int32_t>(rows / (plan.q_heads * width)));
    const double affordable = std::min(products / (std::max(q_len, 1) * plan.q_heads * width),
                                       stored / (plan.kv_heads * width));
    const auto longest_kv = static_cast<int32_t>(std::clamp(affordable, 40.0, 20000.0));
    c.requests.push_back(random_request(plan, q_len, longest_kv, random));
    products -= width * plan.q_heads * q_len * c.requests.back().kv_len;
    stored -= width * plan.kv_heads * c.requests.back().kv_len;
    rows -= width * plan.q_heads * q_len;
  }
}

}  // namespace

Request random_request(const attn_plan_desc& plan, int32_t q_len, int32_t max_kv_len,
                       Random& random) {
  // A shared prefix is of use only where all of a group have a context.
  const int32_t context = plan.shared_prefixes != 0 ? 80 : 0;
  Request request{q_len, q_len + context + (random.chance(0.2) ? 0 : random.length(max_kv_len))};
  if (random.chance(0.06)) request.kv_len = random.between(0, q_len);
  request.kv_len = std::min(request.kv_len, max_kv_len);

  const int32_t longest_tree = std::min(plan.max_tree_len, request.kv_len);
  if (q_len <= longest_tree && random.chance(0.8)) {
    request.tree_len = random.chance(0.5) ? q_len : random.between(q_len, longest_tree);
  }
  if (plan.spans == 0 || request.kv_len == 0) return request;
  for (int32_t s = random.between(0, Masks::kSpansPerRequest); s > 0; --s) {
    const int32_t inside = std::max(request.kv_len - random.between(1, q_len + 20), 0);
    const int32_t begin = std::max(inside + 1 - random.length(200), 0);
    request.spans.push_back({begin, std::min(inside + random.length(200), request.kv_len)});
  }
  return request;
}

std::vector<Prefix> random_prefixes(const std::vector<Request>& requests, int32_t groups,
                                    int32_t page_size, Random& random) {
  std::vector<Prefix> prefixes(groups);
  auto next = requests.begin();
  for (Prefix& prefix : prefixes) {
    prefix.requests = random.between(0, std::min(static_cast<int32_t>(requests.end() - next), 12));
    int32_t shortest = prefix.requests > 0 ? next->kv_len : 0;
    for (const auto end = next + prefix.requests; next != end; ++next) {
      shortest = std::min(shortest, next->kv_len);
    }
    prefix.keys = random.chance(0.7) ? shortest : random.between(0, shortest);
    if (random.chance(0.7)) prefix.keys -= prefix.keys % page_size;
  }
  return prefixes;
}

Case random_case(Target& target, attn_phase phase, uint64_t seed) {
  Random random(seed);
  Case c;
  c.seed = seed;
  draw_types(target, c, random);
  draw_geometry(target, c, random);
  draw_scores(c, random);
  draw_long_context_features(c, random);
  draw_latent_features(c, random);
  Random lists(Random::seed_of({seed, 'l'}));
  if (phase == ATTN_PHASE_PREFILL && c.plan.dim_qk == 128 && lists.chance(0.25)) {
    use_blocks_of_128(c, lists);
  } else {
    draw_list_features(c, lists);
  }
  draw_layout(target, c, random);
  draw_requests(target, phase, c, random);
  if (c.plan.shared_prefixes != 0) {
    const int32_t groups = random.between(1, std::min(static_cast<int32_t>(c.requests.size()), 4));
    c.prefixes = random_prefixes(c.requests, groups, c.plan.page_size, random);
  }
  c.multiprocessors = random.pick({0, 0, 132, 132, 1, 3, 7, 20});
  if (random.chance(0.3)) {  // Capacities that the batch does not reach.
    c.plan = plan_desc_of(c);
    c.plan.max_requests += random.length(100);
    c.plan.max_tokens += random.length(1000);
    c.plan.max_query_len = random.pick({0, c.plan.max_query_len});
    c.plan.max_kv_len += random.length(1 << 20);
  }
  return c;
}

}  // namespace attn::test
