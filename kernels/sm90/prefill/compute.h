// A computing warpgroup: 64 rows of each of the block's works.
//
// Each turn it issues the scores of one tile together with the values of the tile before, and then
// does the softmax while another warpgroup has the tensor cores. The two tiles may belong to
// different works, so the pipeline never drains between them.
#pragma once

#include "kernels/sm90/common/long_sum.h"
#include "kernels/sm90/common/scores.h"
#include "kernels/sm90/common/store.h"
#include "kernels/sm90/prefill/config.h"

namespace attn::sm90::prefill {

template <class C>
class Computer {
 public:
  ATTN_DEVICE Computer(const RunParams& p, Shared<C>& shared, int warp)
      : p_(p), shared_(shared), group_(C::kGroups > 1 ? warp / 4 : 0), first_row_(warp * 16) {}

  ATTN_DEVICE void run() {
    Queries q;
    Scores s;
    Weights w;
    Outputs o = {};
    LongSum<C::kDimV / 2> long_sum;
    if (group_ == C::kGroups - 1) pass_turn();
    if (!next_work(q)) return;
    start_rows();
    issue_scores(s, q);
    pass_turn();
    await_scores</*kPending=*/0>(s);
    weigh_scores(s);
    softmax_.template pack_weights<C::kPvType>(w, s);
    for (;;) {
      const bool between_works = tiles_left_ == 0;
      if (between_works) {
        work_place_.advance();
        if (!next_work(q)) break;
      }
      issue_scores(s, q);
      issue_values(o, w);
      pass_turn();
      if (between_works) {
        const RowPair rows = end_rows();
        start_rows();
        wgmma_wait<0>();
        pin(o);
        rows.store(o, transposer());
      }
      await_scores<1>(s);
      const bool raised = replace_weights(s, w, o);
      has_output_ = !between_works;
      // One branch for both rare cases.
      if (has_output_ && (raised || long_sum.is_due(tiles_left_))) {
        if (raised) scale_rows(o, rescale_);
        long_sum.tend(o, softmax_, tiles_left_, work().run.tiles);
      }
    }
    await_turn();
    issue_values(o, w);
    pass_turn();
    const RowPair rows = end_rows();
    await_values(o, w);
    rows.store(o, last_transposer());
    if constexpr (C::kTwins) mailbox().close();
  }

 private:
  static constexpr int kQkSteps = C::kQkBytes / 32;
  // Whether wgmma may read tiles that came by cp.async, which takes a fence.
  static constexpr bool kReadsCopies = C::kAnyPages && !C::kWidensV && !C::kHasCopiers;
  using Queries = uint32_t[kQkSteps][4];
  using Scores = float[C::kKeys / 2];
  using Weights = uint32_t[C::kKeys / 16][4];
  using Outputs = float[C::kDimV / 2];

  ATTN_DEVICE auto transposer() const {
    if constexpr (C::kHasStoreScratch) {
      return ScratchTransposer(shared_.store_scratch[first_row_ / 16]);
    } else {
      return ShuffleTransposer();
    }
  }

  // In the group's buffer for queries. Its warps have all read theirs, as it has since had a turn.
  ATTN_DEVICE ScratchTransposer last_transposer() const {
    auto* const memory = reinterpret_cast<ScratchTransposer::Memory*>(shared_.q[group_]);
    return ScratchTransposer(memory[first_row_ / 16 % 4]);
  }

  ATTN_DEVICE auto& mailbox() const { return shared_.mailboxes[first_row_ / 16]; }

  ATTN_DEVICE const Work& work() const { return shared_.works[work_place_.stage]; }

  // Waits for a work and its queries. Returns false if there is none.
  ATTN_DEVICE bool next_work(Queries& q) {
    shared_.work_ring.wait_full(work_place_);
    tiles_left_ = uniform(work().run.tiles);
    key_ = uniform(work().run.origin);
    if (tiles_left_ == 0) return false;
    shared_.q_ring[group_].wait_full(q_place_);
    if constexpr (C::kQueryInRegisters) {
      const uint32_t tile = shared_address(&shared_.q[group_][q_place_.stage]);
      const int row = first_row_ % kGroupRows + lane_id() % 16;
#pragma unroll
      for (int i = 0; i < kQkSteps; ++i) {
        load_tiles(q[i], tile + C::QueryTile::offset(row, 2 * i + lane_id() / 16));
      }
    } else {
      fence_async_proxy();  // Q may have come by cp.async, and wgmma will read it.
    }
    return true;
  }

  // What the scores of row h lack after its conversion to fp16.
  ATTN_DEVICE float query_unit(int h) const {
    if constexpr (!C::kWidensK) return 1;
    return shared_
        .query_units[group_][q_place_.stage][first_row_ % kGroupRows + lane_id() / 4 + 8 * h];
  }

  ATTN_DEVICE void start_rows() {
    const Item& item = work().item;
    visible_.find<C::kGeneral>(p_.problem, shared_.masks, item, first_row_, item.keys);
    visible_.start_run(key_);
    find_score_scales(p_, item, work().run.head, first_row_, score_scale_);
    float scale[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // Rows past the item's end may hold anything. As NaN they sway none of the warp's votes.
      if (first_row_ + lane_id() / 4 + 8 * h >= item.row_count) score_scale_[h] = NAN;
      if constexpr (C::kTwins) {
        units_[h] = query_unit(h);
      } else {
        score_scale_[h] *= query_unit(h);
      }
      scale[h] = C::kGeneral && changes_scores(p_.problem) ? 1 : score_scale_[h];
      if constexpr (C::kCapped) {
        scale[h] = p_.problem.softcap;
        score_scale_[h] = __fdividef(score_scale_[h], scale[h]);
      }
    }
    softmax_.start(scale);
    if constexpr (C::kReadsSinkEarly) sink_ = read_sink(work());
    if constexpr (C::kQueryInRegisters) shared_.q_ring[group_].release(q_place_);
  }

  ATTN_DEVICE uint32_t read_sink(const Work& work) const {
    return RowPair::read_sink(p_, work.item, work.run.head, first_row_);
  }

  // Of the work before the present one.
  ATTN_DEVICE RowPair end_rows() {
    const int stage = (work_place_.stage + kWorkStages - 1) % kWorkStages;
    const Work& done = shared_.works[stage];
    const RowPair rows(p_, done.item, done.run.head, first_row_, C::Worker::first_column(),
                       {softmax_.total(0), softmax_.total(1)},
                       C::kReadsSinkEarly ? sink_ : read_sink(done));
    shared_.work_ring.empty[stage].arrive_as_warp();
    return rows;
  }

  // The warpgroups take the tensor cores in turn, through named barriers from 1 on.
  ATTN_DEVICE void pass_turn() {
    if (C::kGroups > 1) arrive_named(1 + (group_ + 1) % C::kGroups, 2 * kWarpgroup);
  }

  ATTN_DEVICE void await_turn() { sync_named(1 + group_, lesser(C::kGroups, 2) * kWarpgroup); }

  ATTN_DEVICE void issue_scores(Scores& s, const Queries& q) {
    const Operand q_tile(shared_.q[group_][q_place_.stage]);
    const Operand k(shared_.k[k_place_.stage]);
    shared_.k_ring.wait_full(k_place_);
    if constexpr (kReadsCopies) fence_async_proxy();
    await_turn();
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kQkSteps; ++i) {
      const Operand k_part = k + (i / 4 * C::KTile::kPanelBytes + i % 4 * 32);
      if constexpr (C::kQueryInRegisters) {
        wgmma<C::kQkType, false>(s, q[i], k_part, i > 0);
      } else {
        wgmma<C::kQkType, false>(s, q_tile + (i / 4 * C::QueryTile::kPanelBytes + i % 4 * 32),
                                 k_part, i > 0);
      }
    }
    wgmma_commit();
  }

  ATTN_DEVICE void issue_values(Outputs& o, Weights& w) {
    const Operand v(shared_.v[v_place_.stage]);
    shared_.v_ring.wait_full(v_place_);
    if constexpr (kReadsCopies) fence_async_proxy();
    pin(o);
    pin(w);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < C::kKeys / 16; ++i) {
#pragma unroll
      for (int column = 0; column < C::kDimV; column += C::kPvWidth) {
        wgmma<C::kPvType, true>(reinterpret_cast<float (&)[C::kPvWidth / 2]>(o[column / 2]), w[i],
                                v + (column / 64 * C::VTile::kPanelBytes + i * 16 * kPanelRow),
                                i > 0 || has_output_);
      }
    }
    wgmma_commit();
  }

  template <int kPending>
  ATTN_DEVICE void await_scores(Scores& s) {
    wgmma_wait<kPending>();
    pin(s);
    --tiles_left_;
    if (!C::kQueryInRegisters && tiles_left_ == 0) shared_.q_ring[group_].release(q_place_);
    if constexpr (C::kTwins) {
      shared_.k_ring.release(k_place_);
      mailbox().complete(s, units_);
    }
  }

  // Turns scores into weights. Returns whether the output needs rescale_.
  ATTN_DEVICE bool weigh_scores(Scores& s) {
    const int seen = C::kSkipsColumns ? uniform(work().item.keys.end) - key_ : C::kKeys;
    const bool raised = seen <= C::kKeys / 2       ? weigh_first<C::kKeys / 2>(s)
                        : seen <= C::kKeys / 4 * 3 ? weigh_first<C::kKeys / 4 * 3>(s)
                                                   : weigh_first<C::kKeys>(s);
    if constexpr (!C::kTwins) shared_.k_ring.release(k_place_);
    pin(s);
    return raised;
  }

  // The later columns get no weight.
  template <int kColumns>
  ATTN_DEVICE bool weigh_first(Scores& s) {
    constexpr int kValues = (C::kSkipsColumns ? kColumns : C::kKeys) / 2;
    auto& first = reinterpret_cast<float (&)[kValues]>(s);
    mask(first);
#pragma unroll
    for (int i = kValues; i < C::kKeys / 2; ++i) s[i] = 0;
    return softmax_.weigh(first, rescale_);
  }

  template <int kValues>
  ATTN_DEVICE void mask(float (&s)[kValues]) {
    if constexpr (C::kGeneral) {
      const ScoreOptions options{p_, shared_.masks, work().item, work().run.head, first_row_};
      options.apply_to_run(s, score_scale_, visible_, key_);
    } else {
      if constexpr (C::kCapped) take_tanh(s, score_scale_);
      visible_.mask_run(s, key_);
    }
    key_ += C::kKeys;
  }

  // Once the values have used the last weights. Returns whether the output needs rescale_.
  ATTN_DEVICE bool replace_weights(Scores& s, Weights& w, Outputs& o) {
    bool raised = false;
    if constexpr (C::kGuesses) {
      mask(s);
      shared_.k_ring.release(k_place_);
      const bool guesses = softmax_.has_settled();
      if (guesses && guess_weights(s, w, o)) return false;
      raised = softmax_.weigh(s, rescale_);
      pin(s);
      await_values(o, w);
      if (!guesses) shared_.v_ring.release(v_place_);
    } else {
      raised = weigh_scores(s);
      await_values(o, w);
      shared_.v_ring.release(v_place_);
    }
    softmax_.template pack_weights<C::kPvType>(w, s);
    return raised;
  }

  // Returns whether the guess was good. It leaves the scores as they are.
  ATTN_DEVICE bool guess_weights(const Scores& s, Weights& w, Outputs& o) {
    Weights guess;
    softmax_.template guess<0, C::kEarlySteps>(guess, s);
    if constexpr (C::kEarlySteps > 0) {
      pin(reinterpret_cast<uint32_t (&)[C::kEarlySteps][4]>(guess));
      shared_.work_ring.wait_full(work_place_);  // A no-op, above which ptxas hoists no wait.
    }
    await_values(o, w);
    shared_.v_ring.release(v_place_);
    softmax_.template guess<C::kEarlySteps, C::kKeys / 16>(guess, s);
    // A 0 that the compiler cannot see keeps the early steps out of the registers that wgmma reads.
#pragma unroll
    for (int i = 0; i < C::kKeys / 4; ++i)
      w[i / 4][i % 4] = guess[i / 4][i % 4] ^ (i / 4 < C::kEarlySteps ? tiles_left_ >> 31 : 0);
    return softmax_.accept(guess);
  }

  ATTN_DEVICE void await_values(Outputs& o, Weights& w) {
    wgmma_wait<0>();
    pin(o);
    pin(w);
  }

  const RunParams& p_;
  Shared<C>& shared_;
  int group_;
  int first_row_;  // Of this warp, in the item.
  Place<kWorkStages> work_place_;
  Place<C::kQueryStages> q_place_;
  Place<C::kStages> k_place_;
  Place<C::kStages> v_place_;

  int tiles_left_ = 0;
  int key_ = 0;  // The first key of the next tile of scores.
  bool has_output_ = false;
  VisibleKeys visible_;
  Softmax<C::kFp8Scores> softmax_;
  uint32_t sink_ = 0;
  float score_scale_[2];
  float units_[2];  // Of a twin's queries, which differ from those of the other.
  float rescale_[2];
};

}  // namespace attn::sm90::prefill
