#include "src/verify/masks.h"

#include <algorithm>

namespace attn::test {
namespace {

template <typename T>
T* host_of(const ArrayPtr& array, int64_t index) {
  return array ? reinterpret_cast<T*>(array->host(index)) : nullptr;
}

}  // namespace

Masks::Masks(Target& target, const Case& c, int32_t num_tokens)
    : plan_(ref_with_defaults(&c.plan)), tree_words_(divide_up(plan_.max_tree_len, 32)) {
  const int64_t requests = std::ssize(c.requests);
  const auto integers = [&](const char* name, int64_t size) {
    return make_array(target, name, ATTN_DTYPE_I32, size);
  };
  if (plan_.max_tree_len > 0) {
    tree_mask = integers("tree_mask", num_tokens * tree_words_);
    tree_lens = integers("tree_lens", requests);
    if (c.tree_positions)
      tree_positions = integers("tree_positions", requests * plan_.max_tree_len);
  }
  if (plan_.spans != 0) {
    span_offsets = integers("span_offsets", requests + 1);
    spans = integers("spans", requests * kSpansPerRequest * 2);
    span_offsets->set(0, 0);
  }
  if (plan_.top_k > 0) {
    block_indices = Tensor(target, "block_indices", ATTN_DTYPE_I32,
                           {num_tokens, plan_.kv_heads, plan_.top_k}, c.layout.out);
    packed_blocks_.resize(int64_t{num_tokens} * plan_.kv_heads * plan_.top_k);
  }
  if (plan_.top_k > 0 && plan_.index_lens != 0) {
    index_lens =
        Tensor(target, "index_lens", ATTN_DTYPE_I32, {num_tokens, plan_.kv_heads, 1}, c.layout.out);
    packed_lens_.resize(int64_t{num_tokens} * plan_.kv_heads);
  }

  Random random(Random::seed_of({c.seed, 's'}));
  for (int32_t head = 1; head <= plan_.q_heads; ++head) {
    // The largest sinks weigh as much as a few thousand keys.
    sink_values_.push_back(ref_round(c.sinks, random.uniform(-2, 8)));
    slope_values_.push_back(ref_round(ATTN_DTYPE_F32, std::exp2(-8.0 * head / plan_.q_heads)));
  }
  if (c.sinks != ATTN_DTYPE_DEFAULT) {
    sinks = std::make_shared<Array>(target, "sinks", c.sinks, sink_values_);
  }
  if (plan_.alibi != 0) {
    slopes = std::make_shared<Array>(target, "alibi_slopes", ATTN_DTYPE_F32, slope_values_);
  }
}

void Masks::draw(const Case& c, int32_t r, int32_t q_begin) {
  const Request& request = c.requests[r];
  if (tree_mask) draw_tree(request, r, q_begin, Random(Random::seed_of({request.seed, 't'})));
  if (block_indices) {
    draw_blocks(c, request, q_begin, Random(Random::seed_of({request.seed, 'b'})));
  }
  if (!spans) return;
  const int32_t first = *host_of<int32_t>(span_offsets, r);
  std::copy(request.spans.begin(), request.spans.end(),
            host_of<std::array<int32_t, 2>>(spans, int64_t{2} * first));
  span_offsets->set(r + 1, first + static_cast<double>(request.spans.size()));
}

// Each node hangs from an earlier one, or from the context, and sees itself and its ancestors.
void Masks::draw_tree(const Request& request, int32_t r, int32_t q_begin, Random random) const {
  tree_lens->set(r, request.tree_len);
  auto* rows = host_of<uint32_t>(tree_mask, q_begin * tree_words_);
  std::fill_n(rows, request.q_len * tree_words_, 0);
  std::vector<int32_t> parents;
  for (int32_t node = 0; node < request.tree_len; ++node) {
    parents.push_back(random.between(std::max(node - 4, -1), node - 1));
    const int64_t query = node - (request.tree_len - request.q_len);
    int32_t position = request.kv_len - request.tree_len - 1;
    for (int32_t t = node; t >= 0; t = parents[t], ++position) {
      if (query >= 0) rows[query * tree_words_ + t / 32] |= 1U << t % 32;
    }
    if (tree_positions) tree_positions->set(int64_t{r} * plan_.max_tree_len + node, position);
  }
}

void Masks::draw_blocks(const Case& c, const Request& request, int32_t q_begin, Random random) {
  for (int32_t query = 0; query < request.q_len; ++query) {
    KeyRange keys =
        c.layers > 0 ? visible_keys(plan_, request, query) : KeyRange{0, request.kv_len};
    if (plan_.extra_ratio > 0) keys = {0, keys.end / plan_.extra_ratio};
    const int32_t first = keys.begin / plan_.block_size;
    const int32_t blocks = divide_up(keys.end, plan_.block_size) - first;
    for (int32_t head = 0; head < plan_.kv_heads; ++head) {
      const std::vector<int32_t> order = random.permutation(std::max(blocks, plan_.top_k));
      for (int32_t i = 0; i < plan_.top_k; ++i) {
        const bool padding = order[i] >= blocks || random.chance(c.block_padding);
        select(q_begin + query, head, i, padding ? -1 : first + order[i]);
      }
      if (!index_lens) continue;
      const bool whole = c.layers > 0 || random.chance(0.2);
      const int32_t length = whole ? plan_.top_k : random.between(0, plan_.top_k);
      cut(q_begin + query, head, length);
      // What follows is not read: a key that may hold NaN, or one that would be a fault.
      for (int32_t i = length; i < plan_.top_k; i += 2) select(q_begin + query, head, i, INT32_MIN);
    }
  }
}

void Masks::select(int32_t token, int32_t kv_head, int32_t i, int32_t block) {
  packed_blocks_[(int64_t{token} * plan_.kv_heads + kv_head) * plan_.top_k + i] = block;
  block_indices.set(token, kv_head, i, block);
}

void Masks::cut(int32_t token, int32_t kv_head, int32_t length) {
  packed_lens_[int64_t{token} * plan_.kv_heads + kv_head] = length;
  index_lens.set(token, kv_head, 0, length);
}

void Masks::name_slots(int32_t begin, int32_t end,
                       const std::function<int32_t(int32_t)>& slot_of) const {
  for (int32_t token = begin; token < end; ++token) {
    for (int32_t head = 0; head < plan_.kv_heads; ++head) {
      const int64_t list = int64_t{token} * plan_.kv_heads + head;
      for (int32_t i = 0; i < (index_lens ? packed_lens_[list] : plan_.top_k); ++i) {
        const int32_t key = packed_blocks_[list * plan_.top_k + i];
        if (key >= 0) block_indices.set(token, head, i, slot_of(key));
      }
    }
  }
}

void Masks::upload() const {
  for (const ArrayPtr& array : {tree_mask, tree_lens, tree_positions, span_offsets, spans,
                                block_indices.array, index_lens.array}) {
    if (array) array->upload();
  }
}

void Masks::bind(attn_batch& batch, attn_run_args& args) const {
  if (tree_mask) tree_mask->bind(batch.tree_mask, batch.tree_mask_bytes);
  if (tree_lens) tree_lens->bind(batch.tree_lens, batch.tree_lens_bytes);
  if (tree_positions) tree_positions->bind(batch.tree_positions, batch.tree_positions_bytes);
  if (span_offsets) span_offsets->bind(batch.span_offsets, batch.span_offsets_bytes);
  if (spans) spans->bind(batch.spans, batch.spans_bytes);
  if (slopes) slopes->bind(args.alibi_slopes, args.alibi_slopes_bytes);
  if (sinks) {
    sinks->bind(args.sinks, args.sinks_bytes);
    args.sinks_dtype = sinks->dtype();
  }
  ATTN_BIND(args, block_indices, block_indices);
  ATTN_BIND(args, index_lens, index_lens);
}

ref_request Masks::reference(const Request& request, int32_t r, int32_t q_begin) const {
  ref_request result{request.q_len, request.kv_len};
  result.sinks = sinks ? sink_values_.data() : nullptr;
  result.alibi_slopes = slope_values_.data();
  result.tree_len = request.tree_len;
  result.tree_mask = host_of<uint32_t>(tree_mask, q_begin * tree_words_);
  result.tree_positions = host_of<int32_t>(tree_positions, int64_t{r} * plan_.max_tree_len);
  result.num_spans = static_cast<int32_t>(request.spans.size());
  result.spans = reinterpret_cast<const int32_t*>(request.spans.data());
  result.block_indices = packed_blocks_.data() + int64_t{q_begin} * plan_.kv_heads * plan_.top_k;
  if (index_lens) result.index_lens = packed_lens_.data() + int64_t{q_begin} * plan_.kv_heads;
  return result;
}

}  // namespace attn::test
