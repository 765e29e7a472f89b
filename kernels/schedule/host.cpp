// The schedule and finish steps of the CPU backend.
#include "kernels/schedule/finish.h"
#include "kernels/schedule/partition.h"
#include "kernels/schedule/schedule.h"

#include <utility>

namespace attn {
namespace {

struct OneThread {
  static int32_t thread() { return 0; }
  static int32_t threads() { return 1; }
  static void sync() {}
  static int32_t add(int32_t* x, int32_t n) { return std::exchange(*x, *x + n); }
  static void min(int32_t* x, int32_t n) { *x = lesser(*x, n); }
  static void max(int32_t* x, int32_t n) { *x = greater(*x, n); }

  template <class Weigh, class Place>
  static Sums scan(int32_t count, Weigh weigh, Place place) {
    Sums total;
    for (int32_t i = 0; i < count; ++i) {
      const Sums own = weigh(i);
      place(i, total);
      total += own;
    }
    return total;
  }
};

}  // namespace

void schedule_on_host(const ScheduleParams& params) {
  Tally tally{};
  partition(OneThread{}, params, params.workspace.ledger, params.workspace.prefill_order, tally);
}

void finish_on_host(const RunParams& params) {
  Header& header = *params.workspace.header;
  if (!params.can_follow(header)) {
    report_unusable_schedule(params, header);
    return;
  }
  header.prefill_ticket = 0;
  for (int32_t index = 0; index < header.merges * header.merge_rows; ++index) {
    const MergeRow row(params, header, index);
    for (int32_t column = 0; row.exists() && column < params.problem.dim_v; column += 4) {
      MergeTarget target(params, row);
      const Blend blend = blend_splits<true>(params, row, target, column, 0, 1, [] {});
      target.store(params, column, blend);
    }
  }
  for (int64_t row = 0; row < padding_rows(params, header); ++row) {
    for (int32_t column = 0; column < params.problem.dim_v; column += 4) {
      fill_padding(params, header, row, column);
    }
  }
}

}  // namespace attn
