// The masks and ALiBi of an item's rows.
#pragma once

#include "kernels/common/mask.h"
#include "kernels/common/params.h"
#include "kernels/cpu/scratch.h"

#include <algorithm>
#include <memory>
#include <span>

namespace attn::cpu {

// A matrix with one line for each query row, in either order.
struct RowMatrix {
  float* data;
  int64_t row_stride;
  int64_t column_stride;

  float& operator()(int32_t row, int32_t column) const {
    return data[row * row_stride + column * column_stride];
  }
};

// `rows` are packed rows of the item's request.
class ItemMask {
 public:
  ItemMask(const RunParams& p, const Item& item, Scratch& scratch)
      : p_(p), tokens_(tokens_of({item.row_begin, item.row_begin + item.row_count})) {
    masks_ = scratch.take<Token>(tokens_.size());
    for (int32_t token = tokens_.begin; token < tokens_.end; ++token) {
      const TokenMask mask(p.problem, p.workspace.header->masks, item, token);
      std::construct_at(masks_ + (token - tokens_.begin),
                        Token{mask, mask.sure_keys(p.problem), mask.possible_keys(p.problem)});
    }
  }

  struct Reach {
    Range sure;      // Every row sees these keys.
    Range possible;  // No row sees any other.
  };

  Reach reach(Range rows) const {
    const Range tokens = tokens_of(rows);
    Reach all{{0, INT32_MAX}, {}};
    for (int32_t token = tokens.begin; token < tokens.end; ++token) {
      all = {intersection(all.sure, at(token).sure), hull(all.possible, at(token).possible)};
    }
    return all;
  }

  void add_alibi(Range rows, int32_t kv_head, std::span<const int32_t> keys,
                 RowMatrix scores) const {
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const QueryRow query = query_row(p_.problem, 0, kv_head, row);
      const TokenMask& mask = at(query.token).mask;
      const float slope = kLog2e * p_.alibi_slopes[query.head];
      for (int32_t n = 0; n < std::ssize(keys); ++n) {
        scores(row - rows.begin, n) -= slope * mask.distance(p_.problem, keys[n]);
      }
    }
  }

  // Sets the scores of unseen keys to -inf.
  void hide(Range rows, std::span<const int32_t> keys, RowMatrix scores) const {
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      const Token token = at(p_.problem.group.quotient(row));
      for (int32_t n = 0; n < std::ssize(keys); ++n) {
        if (token.sure.contains(keys[n])) continue;
        if (token.possible.contains(keys[n]) && token.mask.sees(p_.problem, keys[n])) continue;
        scores(row - rows.begin, n) = -INFINITY;
      }
    }
  }

 private:
  struct Token {
    TokenMask mask;
    Range sure;
    Range possible;
  };

  Range tokens_of(Range rows) const {
    return {p_.problem.group.quotient(rows.begin), p_.problem.group.quotient(rows.end - 1) + 1};
  }

  const Token& at(int32_t token) const { return masks_[token - tokens_.begin]; }

  const RunParams& p_;
  Range tokens_;
  Token* masks_ = nullptr;
};

}  // namespace attn::cpu
