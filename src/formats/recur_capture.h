// Reads and writes captures of attn_recur, as capture.h does those of attn_run.
#pragma once

#include <recur_capture_generated.h>

#include "src/formats/capture.h"

namespace attn::formats {

constexpr int32_t kSlotPastTheEnd = INT32_MAX;

std::unique_ptr<RecurPlanT> plan_of(const attn_recur_desc& desc);
attn_recur_desc desc_of(const RecurPlanT& plan);  // With the default kernels.

// The entries of `slots` for each request.
inline int32_t slot_columns(const RecurCaptureT& capture) {
  return capture.accepted.empty() ? 1 : capture.plan->max_draft_len;
}

// In the parts of a state, a page is a slot.
std::vector<ShapedTensor> tensors_of(const RecurCaptureT& capture);

RecurCaptureT read_recur_capture(const std::string& path);
void write_capture(const RecurCaptureT& capture, const std::string& path);

}  // namespace attn::formats
