// Copies the caller's device memory to the host, up to what one capture can hold.
#pragma once

#include <span>

#include "src/core/backend.h"
#include "src/core/buffers.h"

namespace attn {

class DeviceReader {
 public:
  DeviceReader(const Executor& executor, void* stream) : executor_(executor), stream_(stream) {}

  // Counts bytes that the file will hold, and throws once there are too many.
  void reserve(uint64_t bytes);

  // Empty for NULL.
  template <class T>
  std::vector<T> array(const T* data, int64_t count) {
    if (data == nullptr) return {};
    reserve(count * sizeof(T));
    std::vector<T> values(count);
    copy(values.data(), data, count * sizeof(T));
    return values;
  }

  std::vector<int64_t> indices(const IndexArray& from, int64_t begin, int64_t count);

  // The listed pages of a tensor, packed. The caller has reserved their bytes.
  std::vector<uint8_t> pages(const Pages& view, const Shape& shape, std::span<const int32_t> ids);

 private:
  struct Axis {
    int64_t count;
    int64_t from_stride;
    int64_t to_stride;
  };

  void copy(void* to, const void* from, uint64_t bytes) const;
  void copy_rows(uint8_t* to, const char* from, Axis outer, Axis inner, int64_t row_bytes);

  const Executor& executor_;
  void* stream_;
  uint64_t reserved_ = 0;
  std::vector<uint8_t> staging_;
};

}  // namespace attn
