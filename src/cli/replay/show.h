// Shows a capture without running it.
#pragma once

#include "src/formats/recur_capture.h"
#include "src/formats/select_capture.h"

namespace attn::cli {

// Where it comes from, its plan and its batch, on a few lines.
std::string summary(const formats::CaptureT& capture);
std::string summary(const formats::RecurCaptureT& capture);
std::string summary(const formats::SelectCaptureT& capture);

// Every field of the schema that is not zero, but for the values of tensors, which it drops.
std::string to_json(formats::CaptureT&& capture);
std::string to_json(formats::RecurCaptureT&& capture);
std::string to_json(formats::SelectCaptureT&& capture);

}  // namespace attn::cli
