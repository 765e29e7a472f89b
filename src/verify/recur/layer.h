// A case of the gated delta rule, built on a device. Its buffers have the plan's capacities and
// never move, so it can serve one batch after another, as an engine does.
#pragma once

#include "src/verify/recur/slots.h"

#include <optional>

namespace attn::test {

struct RecurLayer {
  // It starts with the case's requests loaded.
  RecurLayer(Target& on, const RecurCase& c);
  RecurLayer(const RecurLayer&) = delete;
  RecurLayer& operator=(const RecurLayer&) = delete;

  // Makes `requests` the next batch. A token's inputs follow from the seed, its sequence and how
  // many tokens that has had. New requests find NaN in their slots. Others find what earlier steps
  // left, or random values if those left nothing.
  void load(const std::vector<RecurRequest>& requests);
  // For a test that has changed the host's copies.
  void upload();

  attn_status schedule(void* stream) const;
  attn_status run(void* stream) const;
  // Schedules, runs, waits and downloads. Returns the first failure.
  attn_status try_step();
  void step() { require(try_step()); }
  void download();

  int32_t slot_of(int32_t sequence, int32_t column = 0) const;
  // The column that a request starts from, and the conv row of its oldest input.
  int32_t start_column(const RecurRequest& request) const;
  int32_t first_row_of(int32_t request) const;
  int32_t slots_stride() const { return columns + 2; }

  Target& target;
  RecurCase spec;  // With the current requests, whose sequences are filled in.
  attn_recur_desc desc;
  int32_t columns;  // The slots of a sequence.
  std::shared_ptr<attn_plan> plan;

  Slots state;
  std::optional<Slots> draft_state;
  Slots::Bytes state_before;  // As it was uploaded last.

  Tensor q, k, v, a, b, out;
  ArrayPtr a_log, dt_bias, conv_weight, workspace;
  ArrayPtr q_offsets, kv_lens, slots, accepted, parents, is_draft;
  StatusRecord status;
  attn_batch batch = sized<attn_batch>();
  attn_recur_args args = sized<attn_recur_args>();

 private:
  void make_tokens();
  void make_weights();
  void make_metadata();
  void load_metadata(int32_t r, const RecurRequest& request);
  void load_state(const RecurRequest& request);
  void load_tokens(int32_t first_row, const RecurRequest& request);

  std::vector<int32_t> placement_;  // Of the sequences' slots.
  std::vector<int32_t> lengths_;    // Of the sequences so far.
};

struct RecurVerdict {
  double error = 0;  // The largest of any token or stored state.
  double tolerance = 0;
  std::string problems;  // Empty if all is right.
};

// Compares a downloaded step with the reference, and checks that it touched nothing else.
RecurVerdict verify(RecurLayer& layer);

}  // namespace attn::test
