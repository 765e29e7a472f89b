// Records a call's tensors: first all but their data, and later that, if it is wanted.
#pragma once

#include <map>

#include "src/capture/reader.h"
#include "src/formats/capture.h"

namespace attn {

inline Pages one_page(const Rows& rows) {
  return {rows.data, 0, rows.token_stride, rows.head_stride};
}

// Checks the descriptor, and returns whether it asks for tensors.
bool wants_tensors(const attn_capture_desc& desc);

class TensorRecorder {
 public:
  explicit TensorRecorder(DeviceReader& reader) : reader_(reader) {}

  std::unique_ptr<formats::TensorT> describe(const Pages& view, int32_t width, Scales scales = {},
                                             int32_t heads = 0);
  std::unique_ptr<formats::TensorT> describe(const Rows& rows, int32_t width) {
    return describe(one_page(rows), width);
  }

  // Takes all that were described, and throws if their data would not fit in a capture.
  void reserve(const std::vector<formats::ShapedTensor>& tensors);
  void record(const formats::ShapedTensor& shaped);
  // For one that has a page_size, but no page table.
  void record(const formats::ShapedTensor& shaped, std::span<const int32_t> pages);

 private:
  DeviceReader& reader_;
  std::map<const formats::TensorT*, Pages> views_;
};

}  // namespace attn
