// Cache write. A row is a token, and its pieces are the runs of its K, then of its V, then of its
// Q. A rotary piece is two runs that hold both values of each pair, so Q can turn in place.
#pragma once

#include "kernels/cache/slots.h"
#include "kernels/common/fault.h"
#include "kernels/common/run_format.h"

namespace attn {

template <class Format>
class WriteJob {
 public:
  // As read: checks wait until the token's values are on their way too.
  struct Row {
    int32_t token;
    int64_t slot;
    int64_t position;
  };

  explicit WriteJob(const WriteParams& p)
      : p_(p),
        turned_(p.rotary.pairing != ATTN_ROTARY_NONE ? p.rotary.dim : 0),
        k_(p.cache.kv_heads, (p.cache.dim_qk - turned_ / 2) / kWidth),
        v_(p.cache.kv_heads, p.v ? p.cache.dim_v / kWidth : 0),
        q_(p.q_heads, p.q ? turned_ / 2 / kWidth : 0) {}

  ATTN_HD int32_t rows() const { return p_.num_tokens; }
  ATTN_HD int32_t pieces() const { return k_.count + v_.count + q_.count; }

  ATTN_HD Row read_row(int32_t token) const {
    return {token, p_.slots[token], turned_ > 0 ? p_.rotary.positions[token] : 0};
  }

  ATTN_HD void move_piece(const Row& row, int32_t index) const {
    if (index < k_.count) return write_k(row, k_.head(index), k_.piece(index) * kWidth);
    index -= k_.count;
    if (index < v_.count) return write_v(row, v_.head(index), v_.piece(index) * kWidth);
    index -= v_.count;
    turn_q(row, q_.head(index), q_.piece(index) * kWidth);
  }

 private:
  static constexpr int kWidth = Format::kWidth;
  using Run = float[kWidth];

  struct Source {
    const char* row;
    int32_t first;
  };

  // Where the two runs that hold the pairs from `pair` on begin.
  struct Partners {
    int32_t low;
    int32_t high;
  };

  ATTN_HD attn_dtype dtype() const { return Format::known(p_.dtype); }

  ATTN_HD Source k_source(const Row& row, int32_t head, int32_t i) const {
    const int32_t split = p_.cache.dim_qk - p_.rope_dim;
    if (p_.k_rope && i >= split) return {p_.k_rope.at(row.token, head), i - split};
    return {p_.k.at(row.token, head), i};
  }

  ATTN_HD Partners partners(int32_t pair) const {
    const int32_t offset = p_.rotary.offset;
    if (p_.rotary.pairing == ATTN_ROTARY_HALVES)
      return {offset + pair, offset + pair + turned_ / 2};
    return {offset + 2 * pair, offset + 2 * pair + kWidth};
  }

  ATTN_HD bool check_position(const Row& row) const {
    if (turned_ == 0 || (row.position >= 0 && row.position < p_.rotary.table_rows)) return true;
    report_fault(p_.status, ATTN_FAULT_POSITION, row.token);
    return false;
  }

  // Invalid for a token that is skipped or at fault.
  ATTN_HD Slot check_slot(const Row& row) const {
    if (row.slot < 0) return {};
    const Slot slot = slot_at(p_.cache.kv, row.slot);
    if (!slot.valid()) report_fault(p_.status, ATTN_FAULT_SLOT, row.token);
    return check_position(row) ? slot : Slot{};
  }

  ATTN_HD static void turn_pair(float& x, float& y, float cos, float sin) {
    const float turned_x = x * cos - y * sin;
    y = y * cos + x * sin;
    x = turned_x;
  }

  ATTN_HD void turn(const Row& row, int32_t pair, Run& low, Run& high) const {
    const Rotary& rotary = p_.rotary;
    const char* angles = static_cast<const char*>(rotary.cos_sin) +
                         row.position * turned_ * dtype_bytes(rotary.cos_sin_dtype);
    Run cos;
    Run sin;
    load_values(angles, rotary.cos_sin_dtype, pair, cos);
    load_values(angles, rotary.cos_sin_dtype, turned_ / 2 + pair, sin);
    const auto value = [&](int n) -> float& { return n < kWidth ? low[n] : high[n - kWidth]; };
    if (rotary.pairing == ATTN_ROTARY_HALVES) {
      for (int n = 0; n < kWidth; ++n) turn_pair(low[n], high[n], cos[n], sin[n]);
    } else {
      for (int n = 0; n < kWidth; ++n) turn_pair(value(2 * n), value(2 * n + 1), cos[n], sin[n]);
    }
  }

  ATTN_HD void load(Source source, Run& values) const {
    load_values(source.row, dtype(), source.first, values);
  }

  ATTN_HD void store(char* row, int32_t i, Run& values, float scale) const {
    if (scale != 1) {
      for (float& value : values) value /= scale;
    }
    store_values(row, p_.cache.dtype, i, values);
  }

  ATTN_HD void write_plain(const Row& row, Source source, const Pages& pages, float scale,
                           int32_t head, int32_t i) const {
    Run values;
    load(source, values);
    const Slot slot = check_slot(row);
    if (!slot.valid()) return;
    if (is_fp8(dtype()))
      return copy_codes<kWidth>(source.row, source.first, pages.at(slot, head), i);
    store(pages.at(slot, head), i, values, scale);
  }

  // `n` counts through the head's rotary pairs, and then through its other values.
  ATTN_HD void write_k(const Row& row, int32_t head, int32_t n) const {
    const KvView& kv = p_.cache.kv;
    const float scale = kv.k_scale[head];
    if (n >= turned_ / 2) {
      const int32_t other = n - turned_ / 2;
      const int32_t i = other < p_.rotary.offset ? other : other + turned_;
      return write_plain(row, k_source(row, head, i), kv.k, scale, head, i);
    }
    const Partners at = partners(n);
    Run low;
    Run high;
    load(k_source(row, head, at.low), low);
    load(k_source(row, head, at.high), high);
    const Slot slot = check_slot(row);
    if (!slot.valid()) return;
    turn(row, n, low, high);
    store(kv.k.at(slot, head), at.low, low, scale);
    store(kv.k.at(slot, head), at.high, high, scale);
  }

  ATTN_HD void write_v(const Row& row, int32_t head, int32_t i) const {
    const KvView& kv = p_.cache.kv;
    write_plain(row, {p_.v.at(row.token, head), i}, kv.v, kv.v_scale[head], head, i);
  }

  ATTN_HD void turn_q(const Row& row, int32_t head, int32_t pair) const {
    char* q = p_.q.at(row.token, head);
    const Partners at = partners(pair);
    Run low;
    Run high;
    load({q, at.low}, low);
    load({q, at.high}, high);
    if (!check_position(row)) return;
    turn(row, pair, low, high);
    store_values(q, dtype(), at.low, low);
    store_values(q, dtype(), at.high, high);
  }

  WriteParams p_;
  int32_t turned_;  // Values of a head that RoPE turns.
  HeadPieces k_;
  HeadPieces v_;
  HeadPieces q_;
};

// Calls visit(WriteJob).
template <class Visitor>
void visit_job(const WriteParams& p, const Visitor& visit) {
  int32_t edges = p.cache.dim_qk | p.cache.dim_v | p.rope_dim;
  bool aligned = true;
  if (p.rotary.pairing != ATTN_ROTARY_NONE) {
    edges |= p.rotary.offset | p.rotary.dim / 2;
    aligned = reinterpret_cast<uintptr_t>(p.rotary.cos_sin) % 16 == 0;
  }
  visit_format(aligned && edges % kVectorRun == 0, p.dtype,
               [&](auto format) { visit(WriteJob<decltype(format)>(p)); });
}

}  // namespace attn
