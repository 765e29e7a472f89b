// An item's rows are cut into panels, which stay in scratch memory while the item's keys stream
// past in tiles. All arithmetic is fp32, and its order depends on nothing but the item and the
// plan's geometry.
#include "kernels/cpu/attend.h"

#include "kernels/common/output.h"
#include "kernels/cpu/item_mask.h"
#include "kernels/cpu/key_walk.h"

#include <algorithm>

namespace attn::cpu {
namespace {

constexpr int32_t kMaxItemRows = 256;
constexpr int32_t kPanelBytes = 1 << 20;  // For all panels at once: about a level 2 cache.
// Up to this many rows convert K and V as they use them. More share one converted copy.
constexpr int32_t kMaxDirectRows = 8;

// Beside the panels, scratch holds one converted tile of K and of V, and small things.
static_assert(kMaxPanelRows * 2 * kMaxHeadSize * sizeof(float) <= kPanelBytes);
static_assert(2 * kPanelBytes + (1 << 20) <= ThreadPool::kScratchBytes);

int32_t panel_bytes_per_row(const Problem& problem) {
  return (padded(problem.dim_qk) + padded(problem.dim_v)) * static_cast<int32_t>(sizeof(float));
}

class ItemAttention {
 public:
  ItemAttention(const RunParams& p, const Item& item, Range heads, const TileMath& math,
                const Form& form, Scratch scratch)
      : p_(p),
        item_(item),
        heads_(heads),
        math_(math),
        form_(form),
        panels_per_head_(ceil_div(item.row_count, form.panel_rows)),
        mask_(p, item, scratch),
        keys_(math, p.problem.dim_qk, scratch),
        values_(math, p.problem.dim_v, scratch),
        scores_(scratch.take<float>(int64_t{kTileKeys} * form.panel_rows)),
        reaches_(scratch.take<ItemMask::Reach>(panels_per_head_)),
        panels_(scratch.take<Panel>(int64_t{heads.size()} * panels_per_head_)) {
    for (int32_t n = 0; n < panels_per_head_; ++n) reaches_[n] = mask_.reach(rows_of(n));
    for_each_panel([&](int32_t head, int32_t n) { start_panel(head, n, scratch); });
  }

  void run() {
    KeyWalk walk(p_, item_, heads_);
    while (walk.advance()) {
      if (p_.problem.packed()) {
        attend_packed_tile(walk);
        continue;
      }
      for (int32_t head = heads_.begin; head < heads_.end; ++head) attend_tile(walk, head);
    }
    for_each_panel([&](int32_t head, int32_t n) { finish_panel(head, n); });
  }

 private:
  QueryRow query_at(int32_t head, int32_t row) const {
    return query_row(p_.problem, item_.q_begin, head, row);
  }

  // The packed rows in each head's panel `n`.
  Range rows_of(int32_t n) const {
    const int32_t begin = item_.row_begin + n * form_.panel_rows;
    return {begin, lesser(begin + form_.panel_rows, item_.row_begin + item_.row_count)};
  }

  Panel& panel_at(int32_t head, int32_t n) const {
    return panels_[(head - heads_.begin) * panels_per_head_ + n];
  }

  template <class Visitor>
  void for_each_panel(const Visitor& visit) const {
    for (int32_t head = heads_.begin; head < heads_.end; ++head) {
      for (int32_t n = 0; n < panels_per_head_; ++n) visit(head, n);
    }
  }

  void start_panel(int32_t head, int32_t n, Scratch& scratch) {
    const Problem& problem = p_.problem;
    const Range rows = rows_of(n);
    const auto take = [&](int64_t columns, float value) {
      const int64_t count = columns * (form_.rows_in_lanes ? form_.panel_rows : rows.size());
      auto* data = scratch.take<float>(count);
      std::fill_n(data, count, value);
      return data;
    };
    const Panel& panel = panel_at(head, n) = {.rows = rows.size(),
                                              .q = take(padded(problem.dim_qk), 0),
                                              .out = take(padded(problem.dim_v), 0),
                                              .max = take(1, -INFINITY),
                                              .sum = take(1, 0)};
    read_q(p_.q, head, rows, {0, p_.q_rope ? p_.q_dim : problem.dim_qk});
    if (p_.q_rope) read_q(p_.q_rope, head, rows, {p_.q_dim, problem.dim_qk});
    const float scale = kLog2e * problem.scale * p_.kv.k_scale[head];
    for (int32_t r = 0; r < panel.rows; ++r) {
      keys_.scale(r, scale * p_.q_scale[query_at(head, rows.begin + r).head]);
    }
    keys_.to_panel(form_, panel.rows, panel.q);
  }

  void read_q(const Rows& part, int32_t head, Range rows, Range values) {
    constexpr int32_t kRowsAhead = 4;
    RowList list;
    for (int32_t r = 0; r < rows.size() + kRowsAhead; ++r) {
      const QueryRow query = query_at(head, lesser(rows.begin + r, rows.end - 1));
      list[r] = part.at(query.token, query.head);
    }
    const attn_dtype dtype = p_.problem.q_dtype;
    const Ahead ahead{list.data() + kRowsAhead, values.size() * dtype_bytes(dtype)};
    keys_.read({list.data(), rows.size(), values.size(), dtype, ahead}, values.begin);
  }

  void attend_tile(const KeyWalk& walk, int32_t head) {
    const Problem& problem = p_.problem;
    const auto count = static_cast<int32_t>(walk.keys().size());
    HeadRows tile;
    walk.list(head, tile);
    const auto stored = [&](const RowList& rows, int32_t dim) {
      return TileRows{rows.data(), count, dim, problem.kv_dtype};
    };
    const bool direct = item_.row_count <= kMaxDirectRows && !form_.rows_in_lanes;
    const int32_t k_dim = p_.kv.k_rope ? p_.kv.k_dim : problem.dim_qk;
    TileRows k = stored(tile.k, k_dim);
    if (!direct || k_dim != padded(problem.dim_qk)) {
      keys_.read(k, 0);
      if (p_.kv.k_rope) keys_.read(stored(tile.k_rope, problem.dim_qk - k_dim), k_dim);
      k = keys_.tile(count);
    }
    TileRows v = stored(tile.v, problem.dim_v);
    if (!direct || v.dim != padded(problem.dim_v)) {
      values_.read(v, 0);
      v = values_.tile(count);
    }

    const int32_t last = panels_per_head_ - 1;
    for (int32_t n = 0; n < last; ++n) attend_panel(walk.keys(), head, n, k, v);
    HeadRows ahead;
    if (walk.list_ahead(head, ahead)) {
      k.ahead = {ahead.k.data(), k_dim * dtype_bytes(problem.kv_dtype)};
      v.ahead = {ahead.v.data(), problem.dim_v * dtype_bytes(problem.kv_dtype)};
    }
    attend_panel(walk.keys(), head, last, k, v);
  }

  // Its one head's V is part of K.
  void attend_packed_tile(const KeyWalk& walk) {
    const PackedFormat format = packed_format(p_.problem.row_format);
    int32_t count = 0;
    for (const ListedRow& row : walk.found()) {
      keys_.unpack(count++, PackedRow(format, row.cache(p_), row.slot));
    }
    const TileRows k = keys_.tile(count);
    TileRows v = k;
    v.dim = p_.problem.dim_v;
    for (int32_t n = 0; n < panels_per_head_; ++n) attend_panel(walk.keys(), 0, n, k, v);
  }

  void attend_panel(std::span<const int32_t> keys, int32_t head, int32_t n, TileRows k,
                    TileRows v) const {
    // Drop the keys at either end that no row of the panel sees.
    const bool masked = p_.problem.lists_positions();
    const ItemMask::Reach reach = reaches_[n];
    while (masked && !keys.empty() && !reach.possible.contains(keys.back())) {
      keys = keys.first(keys.size() - 1);
    }
    for (; masked && !keys.empty() && !reach.possible.contains(keys.front()); ++k.rows, ++v.rows) {
      keys = keys.subspan(1);
    }
    if (keys.empty()) return;
    k.count = v.count = static_cast<int32_t>(keys.size());

    const Panel& panel = panel_at(head, n);
    const RowMatrix scores = form_.rows_in_lanes ? RowMatrix{scores_, 1, form_.panel_rows}
                                                 : RowMatrix{scores_, kTileKeys, 1};
    form_.score(panel, k, scores_);
    if (p_.problem.softcap > 0) cap_scores(scores, panel.rows, k.count);
    if (p_.problem.alibi) mask_.add_alibi(rows_of(n), head, keys, scores);
    if (masked && (p_.problem.sparse() || !reach.sure.contains(keys.front()) ||
                   !reach.sure.contains(keys.back()))) {
      mask_.hide(rows_of(n), keys, scores);
    }
    form_.accumulate(panel, scores_, v);
  }

  void cap_scores(RowMatrix scores, int32_t rows, int32_t keys) const {
    const float cap = kLog2e * p_.problem.softcap;
    if (form_.rows_in_lanes) {
      for (int32_t key = 0; key < keys; ++key) math_.soft_cap(&scores(0, key), rows, cap);
    } else {
      for (int32_t row = 0; row < rows; ++row) math_.soft_cap(&scores(row, 0), keys, cap);
    }
  }

  void finish_panel(int32_t head, int32_t n) {
    const Panel& panel = panel_at(head, n);
    values_.from_panel(form_, panel.rows, panel.out);
    const bool split = item_.partial >= 0;
    for (int32_t r = 0; r < panel.rows; ++r) {
      const int32_t row = rows_of(n).begin + r;
      const QueryRow query = query_at(head, row);
      const RowEnd end = end_row(panel.max[r], panel.sum[r],
                                 split ? -INFINITY : sink_log2(p_.out.sinks, query.head));
      const float out_scale = split ? 1 : p_.out.scale[query.head];
      // A row that saw nothing is 0 even if a key that it did not see holds NaN.
      if (panel.sum[r] == 0) values_.clear(r);
      values_.scale(r, end.factor * p_.kv.v_scale[head] / out_scale);
      if (split) {
        const int64_t partial = item_.partial + (row - item_.row_begin) +
                                int64_t{head - item_.head_begin} * item_.partial_head_stride;
        values_.write(r, p_.workspace.partial_out + partial * p_.problem.dim_v, ATTN_DTYPE_F32);
        p_.workspace.partial_lse[partial] = end.lse2;
      } else {
        values_.write(r, p_.out.values.at(query.token, query.head), p_.out.dtype);
        if (p_.out.lse) *p_.out.lse.at<float>(query.token, query.head) = end.lse2 * kLn2;
      }
    }
  }

  const RunParams& p_;
  const Item& item_;
  Range heads_;
  const TileMath& math_;
  const Form& form_;
  int32_t panels_per_head_;
  ItemMask mask_;
  FloatRows keys_;    // A tile of K, or at the start a panel's Q.
  FloatRows values_;  // A tile of V, or at the end a panel's output.
  float* scores_;     // Of one panel against one tile.
  ItemMask::Reach* reaches_;
  Panel* panels_;
};

}  // namespace

int32_t max_item_rows(const Problem& problem) {
  const int32_t rows = kPanelBytes / panel_bytes_per_row(problem);
  return clamped(rows / kMaxPanelRows * kMaxPanelRows, kMaxPanelRows, kMaxItemRows);
}

void attend(const RunParams& params, const Item& item, Range heads, const TileMath& math,
            void* scratch) {
  if (item.row_count <= 0) return;
  const Form& form = item.row_count <= math.narrow.panel_rows ? math.narrow : math.wide;
  const int32_t rows = round_up(item.row_count, form.panel_rows);
  const int32_t together = params.problem.sparse() ? 1 : max_item_rows(params.problem) / rows;
  for (int32_t head = heads.begin; head < heads.end; head += together) {
    const Range some{head, lesser(head + together, heads.end)};
    ItemAttention(params, item, some, math, form, Scratch(scratch)).run();
  }
}

}  // namespace attn::cpu
