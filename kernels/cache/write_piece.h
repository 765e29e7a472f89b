// What a cache write does to one piece of a head: load, turn, quantise, store. A piece is
// two runs of values. Where they turn, those hold both values of each pair, so Q can turn in place.
#pragma once

#include "kernels/cache/rotary.h"
#include "kernels/cache/slots.h"
#include "kernels/common/fault.h"

namespace attn {

struct Head {
  enum Tensor : uint8_t { kK, kV, kQ };
  static constexpr int kTensors = 3;

  Tensor tensor;
  int32_t index;
};

template <int kWidth>
ATTN_HD float squares_of(const float (&values)[kWidth]) {
  float sum = 0;
  for (const float value : values) sum += value * value;
  return sum;
}

// Of a head, or a part of one.
struct HeadShape {
  int32_t pairs;   // Of values that turn.
  int32_t offset;  // Where those start.
  int32_t still_runs;
};

template <class Format>
class PieceWriter {
 public:
  // Unchecked. `write` checks them, after `read` has started its loads, so that the latencies
  // overlap.
  struct Row {
    int32_t token;
    int64_t slot;
    TokenAngles<Format> angles;
  };

  static constexpr int kWidth = Format::kWidth;
  static constexpr int kRuns = 2;

  struct Piece {
    int32_t starts[kRuns];  // Of each run in the head. -1: there is no such run.
    int32_t first_pair;     // -1: it does not turn.
    float values[kRuns][kWidth];
  };

  explicit PieceWriter(const WriteParams& p) : p_(p), pairs_(p.rotary.dim / 2) {}

  ATTN_HD int32_t rows() const { return p_.num_tokens; }

  ATTN_HD int32_t pieces_of(Head::Tensor tensor) const { return pieces_in(shape_of(tensor)); }

  ATTN_HD Row read_row(int32_t token) const {
    return {token, !Format::kNorms || p_.slots ? p_.slots[token] : -1,
            pairs() > 0 ? TokenAngles<Format>(p_.rotary, token) : TokenAngles<Format>()};
  }

 protected:
  using Run = float[kWidth];

  ATTN_HD const WriteParams& params() const { return p_; }

  ATTN_HD Piece read(const Row& row, Head head, int32_t index) const {
    Piece piece = piece_at(shape_of(head.tensor), index);
    for (int run = 0; run < kRuns; ++run) {
      if (run > 0 && piece.starts[run] < 0) continue;
      load_values(source(row, head, piece.starts[run]), input_dtype(), 0, piece.values[run]);
    }
    return piece;
  }

  ATTN_HD void write(Row& row, Head head, Piece& piece) const {
    const bool is_q = Format::kRotary && head.tensor == Head::kQ;
    const float scale = scale_of(head);
    const Slot slot = is_q ? Slot{} : check_slot(row);
    if (is_q ? !check_position(row) : !slot.valid()) return;
    if (Format::kRotary && piece.first_pair >= 0) {
      row.angles.aim_at(p_.rotary, piece.first_pair);
      row.angles.turn(p_.rotary, piece.values[0], piece.values[1]);
    }
    char* const to = destination(row, head, slot);
    for (int run = 0; run < kRuns; ++run) {
      const int32_t start = piece.starts[run];
      if (run > 0 && start < 0) continue;
      if (is_fp8(input_dtype())) {
        copy_codes<kWidth>(source(row, head, start), 0, to, start);
      } else {
        store(to, start, piece.values[run], scale, is_q);
      }
    }
  }

  // The address of value i of the head.
  ATTN_HD const char* source(const Row& row, Head head, int32_t i) const {
    const int64_t bytes = dtype_bytes(input_dtype());
    if (head.tensor == Head::kV) return p_.v.at(row.token, head.index) + i * bytes;
    if (head.tensor == Head::kQ) return p_.q.at(row.token, head.index) + i * bytes;
    const int32_t split = p_.cache.dim_qk - p_.rope_dim;
    if (p_.k_rope && i >= split) return p_.k_rope.at(row.token, head.index) + (i - split) * bytes;
    return p_.k.at(row.token, head.index) + i * bytes;
  }

  ATTN_HD attn_dtype input_dtype() const { return Format::input(p_.dtype); }
  ATTN_HD int32_t pairs() const { return Format::kRotary ? pairs_ : 0; }

  // Without a norm, those of Q's values that do not turn stay as they are.
  ATTN_HD HeadShape shape_of(Head::Tensor tensor) const {
    if (tensor == Head::kV) return {0, 0, p_.cache.dim_v / kWidth};
    const int32_t still = tensor == Head::kQ && !p_.q_norm ? 0 : p_.cache.dim_qk - 2 * pairs();
    return {pairs(), p_.rotary.offset, still / kWidth};
  }

  ATTN_HD static int32_t pieces_in(HeadShape shape) {
    return shape.pairs / kWidth + ceil_div(shape.still_runs, kRuns);
  }

  // Pieces count through the rotary pairs, and then through the other values.
  ATTN_HD Piece piece_at(HeadShape shape, int32_t index) const {
    const int32_t n = index * kWidth;
    const int32_t pairs = Format::kRotary ? shape.pairs : 0;
    if (Format::kRotary && n < pairs) {
      const bool halves = p_.rotary.pairing == ATTN_ROTARY_HALVES;
      const int32_t low = shape.offset + (halves ? n : 2 * n);
      return {{low, low + (halves ? pairs : kWidth)}, n, {}};
    }
    const int32_t low = n - pairs;
    const int32_t high = low + ((shape.still_runs + 1) >> 1) * kWidth;
    const auto start_of = [&](int32_t i) { return i < shape.offset ? i : i + 2 * pairs; };
    return {{start_of(low), high < shape.still_runs * kWidth ? start_of(high) : -1}, -1, {}};
  }

  ATTN_HD char* destination(const Row& row, Head head, Slot slot) const {
    const KvView& kv = p_.cache.kv;
    if (head.tensor == Head::kQ) return p_.q.at(row.token, head.index);
    return head.tensor == Head::kV ? kv.v.at(slot, head.index) : kv.k.at(slot, head.index);
  }

  ATTN_HD float scale_of(Head head) const {
    const KvView& kv = p_.cache.kv;
    if (!Format::kScales || head.tensor == Head::kQ) return 1;
    return head.tensor == Head::kV ? kv.v_scale[head.index] : kv.k_scale[head.index];
  }

  ATTN_HD bool check_position(const Row& row) const {
    if (pairs() == 0 || row.angles.in_table(p_.rotary)) return true;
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

  ATTN_HD void store(char* row, int32_t i, Run& values, float scale, bool is_q) const {
    if (scale != 1) {
      for (float& value : values) value /= scale;
    }
    store_values(row, is_q ? input_dtype() : Format::cache(p_.cache.dtype), i, values);
  }

 private:
  WriteParams p_;
  int32_t pairs_;  // Of a head's values, that RoPE turns.
};

}  // namespace attn
