#include "src/capture/tensors.h"

#include <array>

#include "src/core/require.h"

namespace attn {

bool wants_tensors(const attn_capture_desc& desc) {
  require(desc.path != nullptr && *desc.path != '\0', "path is NULL or empty");
  return switch_field("tensors", desc.tensors);
}

std::unique_ptr<formats::TensorT> TensorRecorder::describe(const Pages& view, int32_t width,
                                                           Scales scales, int32_t heads) {
  auto tensor = std::make_unique<formats::TensorT>();
  tensor->width = width;
  tensor->scales = reader_.array(scales.data, scales.step == 0 ? 1 : heads);
  tensor->original_page_stride = view.page_stride;
  tensor->original_token_stride = view.token_stride;
  tensor->original_head_stride = view.head_stride;
  views_[tensor.get()] = view;
  return tensor;
}

void TensorRecorder::reserve(const std::vector<formats::ShapedTensor>& tensors) {
  if (views_.size() != tensors.size()) {
    fail(ATTN_ERROR_INTERNAL, "tensors_of lacks a tensor of the capture");
  }
  for (const formats::ShapedTensor& shaped : tensors) reader_.reserve(shaped.bytes());
}

void TensorRecorder::record(const formats::ShapedTensor& shaped) {
  static constexpr std::array<int32_t, 1> kOnlyPage = {0};
  using Ids = std::span<const int32_t>;
  record(shaped, shaped.pages != nullptr ? Ids(shaped.pages->original_ids) : Ids(kOnlyPage));
}

void TensorRecorder::record(const formats::ShapedTensor& shaped, std::span<const int32_t> pages) {
  const auto tokens = static_cast<int32_t>(shaped.page_size > 0 ? shaped.page_size : shaped.tokens);
  shaped.tensor->data = reader_.pages(
      views_.at(shaped.tensor), {tokens, shaped.heads, shaped.tensor->width, shaped.dtype}, pages);
}

}  // namespace attn
