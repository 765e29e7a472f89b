// Shows a capture without running it.
#pragma once

#include "src/formats/capture.h"

namespace attn::cli {

// Where it comes from, its plan and its batch, on a few lines.
std::string summary(const formats::CaptureT& capture);

// Every field of the schema that is not zero, but for the values of tensors, which it drops.
std::string to_json(formats::CaptureT&& capture);

}  // namespace attn::cli
