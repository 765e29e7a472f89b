// Reads and writes captures of attn_select, as capture.h does those of attn_run.
#pragma once

#include <select_capture_generated.h>

#include "src/formats/capture.h"

namespace attn::formats {

std::unique_ptr<SelectPlanT> plan_of(const attn_select_desc& desc);
attn_select_desc desc_of(const SelectPlanT& plan);  // With the default kernel.

std::vector<ShapedTensor> tensors_of(const SelectCaptureT& capture);

SelectCaptureT read_select_capture(const std::string& path);
void write_capture(const SelectCaptureT& capture, const std::string& path);

}  // namespace attn::formats
