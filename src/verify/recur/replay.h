// Reruns a capture of attn_recur, and judges results for its inputs.
#pragma once

#include "src/formats/recur_capture.h"
#include "src/verify/recur/layer.h"
#include "src/verify/replay_buffers.h"

namespace attn::test {

// Gives a capture that has no tensors seeded normal inputs and states. It stays without a result.
void invent_inputs(formats::RecurCaptureT& capture);

// What a call left, laid out as in a capture.
struct RecurResult {
  struct State {
    std::vector<uint8_t> recurrent;
    std::vector<uint8_t> conv;
    bool operator==(const State&) const = default;
  };

  std::vector<uint8_t> out;
  State state;
  State drafts;
};

RecurResult recorded_result(const formats::RecurCaptureT& capture);

class RecurReplay {
 public:
  // `plan` is the capture's, with any kernels. All three must outlive this.
  RecurReplay(const ReplayDevice& device, const attn_plan* plan,
              const formats::RecurCaptureT& capture);

  // Only the first of these calls starts from the captured state.
  attn_status run() const;
  uint64_t step() const;  // Schedules and runs. Returns the status record.
  RecurResult result() const;

 private:
  struct Store {
    attn_state_desc desc = sized<attn_state_desc>();
    std::shared_ptr<attn_state> handle;
  };

  Store make_store(int32_t slots, int32_t columns, bool is_captured) const;
  RecurResult::State fetch(const Store& store, const std::vector<int32_t>& slots) const;

  const ReplayDevice& device_;
  const attn_plan* plan_;
  const formats::RecurCaptureT& capture_;
  Store state_;
  Store drafts_;
  attn_batch batch_ = sized<attn_batch>();
  attn_recur_args args_ = sized<attn_recur_args>();
};

// The rest needs a replay without a fault, which vouches for the capture's metadata.

// Rows outside the requests hold whatever the caller left there.
bool same_bits(const formats::RecurCaptureT& capture, const RecurResult& a, const RecurResult& b);

struct RecurAudit {
  int64_t requests = 0;  // That have tokens.
  int64_t compared = 0;
  std::vector<RecurVerdict> verdicts;  // For each result.
};

// Compares as many requests as `products` multiplications pay for, from those on whose outputs
// differ between the results.
RecurAudit audit(const formats::RecurCaptureT& capture, const std::vector<RecurResult>& results,
                 double products);

}  // namespace attn::test
