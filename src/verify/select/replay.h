// Reruns a capture of attn_select, and judges results for its inputs.
#pragma once

#include "src/formats/select_capture.h"
#include "src/verify/replay_buffers.h"
#include "src/verify/select/reference.h"

namespace attn::test {

// Gives a capture that has no tensors seeded normal inputs. It stays without a result.
void invent_inputs(formats::SelectCaptureT& capture);

class SelectReplay {
 public:
  struct Result {
    std::vector<uint8_t> indices;
    std::vector<uint8_t> index_lens;
    bool on_cuda = false;
  };

  // `plan` is the capture's, with any kernel. All three must outlive this.
  SelectReplay(const ReplayDevice& device, const attn_plan* plan,
               const formats::SelectCaptureT& capture);
  SelectReplay(const SelectReplay&) = delete;
  SelectReplay& operator=(const SelectReplay&) = delete;

  attn_status run() const;
  uint64_t step() const;  // Schedules and runs. Returns the status record.
  Result result() const;
  Result recorded() const;

  // The rest needs a step without a fault, which vouches for the batch.

  // As many rows as `products` multiplications pay for, from those on where the results differ.
  std::vector<ListedToken> choose(const Result& a, const Result& b, double products) const;
  std::string wrong_lists(const Result& result, const std::vector<ListedToken>& tokens) const;

 private:
  void read_key(int32_t request, int32_t index, double* row) const;

  const ReplayDevice& device_;
  const attn_plan* plan_;
  const formats::SelectCaptureT& capture_;
  attn_select_desc desc_ = sized<attn_select_desc>();
  std::vector<std::vector<int32_t>> pages_;  // Of each request.
  std::shared_ptr<attn_cache> cache_;
  attn_batch batch_ = sized<attn_batch>();
  attn_page_table table_ = sized<attn_page_table>();
  attn_select_args args_ = sized<attn_select_args>();
};

}  // namespace attn::test
