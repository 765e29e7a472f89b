// The write of K into a packed cache. A scale needs all of its group, so a team of lanes takes each
// part of a row: a group of codes, or the values in bf16.
#pragma once

#include "kernels/cache/slots.h"
#include "kernels/common/fault.h"
#include "kernels/common/packed_row.h"
#include "kernels/common/run_format.h"

namespace attn {

// A team has kLanes, its own `lane`, and sum(x) and max(x) over its lanes.
struct LoneLane {
  static constexpr int kLanes = 1;
  static constexpr int lane = 0;

  static float sum(float x) { return x; }
  static float max(float x) { return x; }
};

class PackedWriteJob {
 public:
  static constexpr int kMaxParts = 8;

  explicit PackedWriteJob(const WriteParams& p)
      : p_(p), format_(packed_format(p.cache.row_format)) {}

  ATTN_HD int32_t rows() const { return p_.num_tokens; }
  ATTN_HD int32_t parts() const { return format_.groups() + (format_.wide > 0 ? 1 : 0); }

  // Every lane reaches the team's exchanges, even for a part past the last.
  template <class Team>
  ATTN_HD void move_part(int32_t token, int32_t part, Team team) const {
    constexpr int kRuns = PackedFormat::kMaxGroup / kVectorRun / Team::kLanes;
    const Range values =
        intersection({part * format_.group, (part + 1) * format_.group}, {0, format_.dim()});
    const auto start_of = [&](int run) {
      return values.begin + (team.lane * kRuns + run) * kVectorRun;
    };
    const Source source{token, norm_factor(token, team), position_of(token)};
    const Slot slot = check_slot(source);
    float runs[kRuns][kVectorRun] = {};
    float largest = 0;
    for (int run = 0; run < kRuns; ++run) {
      const int32_t start = start_of(run);
      if (!slot.valid() || !values.contains(start) || start >= p_.cache.dim_qk) continue;
      for (int n = 0; n < kVectorRun; ++n) {
        runs[run][n] = turned(source, start + n);
        largest = fmaxf(largest, fabsf(runs[run][n]));
      }
    }
    const float scale = format_.scale_for(team.max(largest));
    if (!slot.valid()) return;
    const PackedRow row(format_, p_.cache.kv, slot);
    for (int run = 0; run < kRuns; ++run) {
      if (values.contains(start_of(run))) row.store(start_of(run), runs[run], scale);
    }
  }

 private:
  struct Source {
    int32_t token;
    float norm_factor;
    int64_t position;
  };

  ATTN_HD bool turns() const { return p_.rotary.pairing != ATTN_ROTARY_NONE; }
  ATTN_HD int64_t position_of(int32_t token) const {
    return turns() ? p_.rotary.positions[token] : 0;
  }

  // Invalid for a token that is skipped or at fault.
  ATTN_HD Slot check_slot(const Source& source) const {
    const int64_t number = p_.slots[source.token];
    if (number < 0) return {};
    const Slot slot = slot_at(p_.cache.kv, number);
    if (!slot.valid()) report_fault(p_.status, ATTN_FAULT_SLOT, source.token);
    if (!turns() || (source.position >= 0 && source.position < p_.rotary.table_rows)) return slot;
    report_fault(p_.status, ATTN_FAULT_POSITION, source.token);
    return {};
  }

  ATTN_HD float given(int32_t token, int32_t i) const {
    const int32_t split = p_.cache.dim_qk - p_.rope_dim;
    return i < split ? load_value(p_.k.at(token, 0), p_.dtype, i)
                     : load_value(p_.k_rope.at(token, 0), p_.dtype, i - split);
  }

  template <class Team>
  ATTN_HD float norm_factor(int32_t token, Team team) const {
    if (!p_.k_norm) return 1;
    float sum = 0;
    for (int32_t i = team.lane; i < p_.k_norm.dim; i += Team::kLanes)
      sum += given(token, i) * given(token, i);
    return inverse_root(team.sum(sum) / static_cast<float>(p_.k_norm.dim) + p_.norm_eps);
  }

  ATTN_HD float normed(const Source& source, int32_t i) const {
    const Norm& norm = p_.k_norm;
    const float value = given(source.token, i);
    if (i >= norm.dim) return value;
    const float weight = norm.weight != nullptr ? load_value(norm.weight, p_.norm_dtype, i) : 0;
    return value * source.norm_factor * (norm.bias + weight);
  }

  ATTN_HD float turned(const Source& source, int32_t i) const {
    const Rotary& rotary = p_.rotary;
    const int32_t n = i - rotary.offset;
    if (!Range{0, rotary.dim}.contains(n)) return normed(source, i);
    const int32_t pairs = rotary.dim / 2;
    const bool halves = rotary.pairing == ATTN_ROTARY_HALVES;
    const int32_t apart = halves ? pairs : 1;
    const bool leads = halves ? n < pairs : n % 2 == 0;
    const int32_t pair = halves ? n - (leads ? 0 : pairs) : n / 2;
    const char* angles = static_cast<const char*>(rotary.cos_sin) +
                         source.position * rotary.dim * dtype_bytes(rotary.cos_sin_dtype);
    const float other = leads ? -normed(source, i + apart) : normed(source, i - apart);
    return normed(source, i) * load_value(angles, rotary.cos_sin_dtype, pair) +
           other * load_value(angles, rotary.cos_sin_dtype, pairs + pair);
  }

  WriteParams p_;
  PackedFormat format_;
};

}  // namespace attn
