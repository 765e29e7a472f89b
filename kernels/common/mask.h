// Which keys a query sees, and what becomes of its scores. Ranges count this rank's keys.
#pragma once

#include "kernels/common/problem.h"
#include "kernels/schedule/work.h"

#include <cmath>

namespace attn {

constexpr float kLog2e = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

namespace detail {

ATTN_HD Range causal_limits(const Problem& problem, int32_t kv_len, int32_t position) {
  return {0, problem.causal ? clamped(position + 1, 0, kv_len) : kv_len};
}

// The positions that the causal and chunk masks allow.
ATTN_HD Range order_limits(const Problem& problem, int32_t kv_len, int32_t position) {
  const Range limits = causal_limits(problem, kv_len, position);
  if (!problem.chunked) return limits;
  if (position < 0) return {};
  const int32_t chunk = position - problem.chunk_size.remainder(position);
  return intersection(limits, {chunk, chunk + problem.chunk_size.value});
}

// The positions that the windows allow.
ATTN_HD Range window_limits(const Problem& problem, int32_t position) {
  return {problem.window > 0 ? position - problem.window + 1 : 0,
          problem.window_right > 0 ? position + problem.window_right : INT32_MAX};
}

ATTN_HD Range to_keys(const Problem& problem, Range positions) {
  return {problem.shard.keys_before(positions.begin), problem.shard.keys_before(positions.end)};
}

// The hull of the request's spans that hold any of `positions`.
ATTN_HD Range spans_over(const MaskArrays& masks, const Item& item, Range positions) {
  Range all;
  for (int64_t s = item.spans.begin; s < item.spans.end; ++s) {
    const Range span = intersection({masks.spans[2 * s], masks.spans[2 * s + 1]}, {0, item.kv_len});
    if (!intersection(span, positions).empty()) all = hull(all, span);
  }
  return all;
}

}  // namespace detail

// plain_keys within `bounds`, for a problem that has_sliding_keys.
ATTN_HD Range sliding_keys(const Problem& problem, const Item& item, int32_t token, Range bounds) {
  constexpr int32_t kAll = 2 * kMaxKvLen;
  const int32_t left = problem.window > 0 ? problem.window : kAll;
  const int32_t right = problem.causal ? 1 : problem.window_right > 0 ? problem.window_right : kAll;
  const int32_t position = item.kv_len - item.q_len + token;
  return intersection(bounds, {position - left + 1, position + right});
}

// The keys that query `token` of the item's request sees, where there are no trees or spans.
ATTN_HD Range plain_keys(const Problem& problem, const Item& item, int32_t token) {
  if (problem.has_sliding_keys()) return sliding_keys(problem, item, token, {0, item.kv_len});
  const int32_t position = item.kv_len - item.q_len + token;
  return detail::to_keys(problem, intersection(detail::order_limits(problem, item.kv_len, position),
                                               detail::window_limits(problem, position)));
}

// Every mask and score option, for one query token.
class TokenMask {
 public:
  TokenMask() = default;

  ATTN_HD TokenMask(const Problem& problem, const MaskArrays& masks, const Item& item,
                    int32_t token)
      : position_(item.kv_len - item.q_len + token), tree_begin_(item.kv_len - item.tree_len) {
    order_ = detail::order_limits(problem, item.kv_len, position_);
    span_ = detail::spans_over(masks, item, {position_, position_ + 1});
    if (item.tree_len == 0) return;
    tree_bits_ =
        masks.tree_mask + int64_t{item.q_begin + token} * ceil_div(problem.max_tree_len, 32);
    if (masks.tree_positions == nullptr) return;
    tree_positions_ = masks.tree_positions + int64_t{item.request} * problem.max_tree_len;
    position_ = tree_positions_[position_ - tree_begin_];
  }

  // Keys that it sees for certain.
  ATTN_HD Range sure_keys(const Problem& problem) const {
    return detail::to_keys(problem, intersection(windowed(problem), {0, tree_begin_}));
  }

  // It sees no key outside these.
  ATTN_HD Range possible_keys(const Problem& problem) const {
    const Range tree = tree_positions_ != nullptr ? Range{tree_begin_, INT32_MAX} : Range{};
    return detail::to_keys(problem,
                           hull(hull(windowed(problem), span_), intersection(tree, order_)));
  }

  ATTN_HD bool sees(const Problem& problem, int32_t key) const {
    const int32_t j = problem.shard.position_of(key);
    if (span_.contains(j)) return true;
    if (!order_.contains(j)) return false;
    const int32_t t = j - tree_begin_;
    if (t >= 0 && (tree_bits_[t / 32] >> (t % 32) & 1U) == 0) return false;
    return detail::window_limits(problem, position_).contains(placed(j));
  }

  // |p - j| for ALiBi.
  ATTN_HD float distance(const Problem& problem, int32_t key) const {
    const int32_t j = problem.shard.position_of(key);
    return fabsf(
        static_cast<float>(position_ - (j < greater(order_.end, span_.end) ? placed(j) : j)));
  }

 private:
  ATTN_HD Range windowed(const Problem& problem) const {
    return intersection(order_, detail::window_limits(problem, position_));
  }

  ATTN_HD int32_t placed(int32_t j) const {
    return tree_positions_ != nullptr && j >= tree_begin_ ? tree_positions_[j - tree_begin_] : j;
  }

  int32_t position_ = 0;  // For windows and ALiBi.
  int32_t tree_begin_ = 0;
  Range order_;  // In positions, as is span_.
  Range span_;
  const uint32_t* tree_bits_ = nullptr;
  const int32_t* tree_positions_ = nullptr;
};

// The hull of the keys that the request's queries `tokens` see.
ATTN_HD Range keys_for(const Problem& problem, const MaskArrays& masks, const Item& item,
                       Range tokens) {
  Range all;
  if (masks.tree_positions != nullptr && item.tree_len > 0) {
    for (int32_t token = tokens.begin; token < tokens.end; ++token) {
      all = hull(all, TokenMask(problem, masks, item, token).possible_keys(problem));
    }
    return all;
  }
  // Both ends of a query's range grow with its position.
  const Range last = plain_keys(problem, item, tokens.end - 1);
  all = {lesser(plain_keys(problem, item, tokens.begin).begin, last.begin), last.end};
  if (masks.spans == nullptr || item.spans.empty()) return all;
  const int32_t first = item.kv_len - item.q_len;
  const Range spans = detail::spans_over(masks, item, {first + tokens.begin, first + tokens.end});
  return hull(all, detail::to_keys(problem, spans));
}

// cap * tanh(x / cap). The hardware's tanh is too coarse for a cap of 50.
ATTN_HD float soft_cap(float x, float cap) {
#ifdef __CUDA_ARCH__
  const float y = __fdividef(x, cap);
  const float y2 = y * y;
  const float series = x * fmaf(y2, fmaf(y2, 2.0F / 15, -1.0F / 3), 1.0F);
  return y2 < 1.0F / 256 ? series : cap - __fdividef(2 * cap, 1 + __expf(2 * y));
#else
  return cap * tanhf(x / cap);
#endif
}

}  // namespace attn
