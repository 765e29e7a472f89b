// Reads and writes captures.
#pragma once

#include <capture_generated.h>

#include "src/formats/common.h"

namespace attn::formats {

// One of a capture's tensors, with the shape that the rest of the capture gives it.
struct ShapedTensor {
  const char* name;
  TensorT* tensor;
  bool is_input;
  attn_dtype dtype;
  int64_t tokens;
  int32_t heads;
  const PagesT* pages = nullptr;  // If given, its tokens are those of each of these in turn.
  int32_t page_size = 0;

  // Saturates far above any memory's size.
  uint64_t bytes() const;
};

// Those that the call had.
std::vector<ShapedTensor> tensors_of(const CaptureT& capture);

// Every array of the result has the size that its counts imply. The values in them, and most of the
// plan, are for the library to judge. `path` names the buffer in errors.
CaptureT parse_capture(Bytes flatbuffer, const std::string& path);
CaptureT read_capture(const std::string& path);
void write_capture(const CaptureT& capture, const std::string& path);

}  // namespace attn::formats
