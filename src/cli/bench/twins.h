// Gives more layers to a case that was built with one.
#pragma once

#include <map>

#include "src/verify/normal_pool.h"
#include "src/verify/tensor.h"

namespace attn::cli {

// Arrays like those of the built layer, for the `layers` before it. They lie only on the device.
class Twins {
 public:
  Twins(test::Target& target, int32_t layers) : target_(target), layers_(layers) {}

  // Points a field of the API, which named `size` values, at a layer's own: normal and random ones,
  // unless they are integers. One `name` stands for one array. A NULL stays.
  template <typename T>
  void redirect(T*& data, const char* name, attn_dtype dtype, int64_t size, int32_t layer) {
    if (data == nullptr) return;
    test::ArrayPtr& twin = arrays_[name];
    if (!twin) {
      twin = test::make_array(target_, name, dtype, size, layers_);
      const uint64_t seed = test::Random::seed_of({'T', arrays_.size()});
      if (dtype != ATTN_DTYPE_I32) twin->draw(test::normal_pool(dtype, 1), seed);
    }
    void* first = nullptr;
    uint64_t bytes = 0;
    twin->bind(first, bytes);
    twin->advance(first, layer);
    data = static_cast<T*>(first);
  }

  // For a field that named all of `like`.
  template <typename T>
  void redirect(T*& data, const char* name, const test::ArrayPtr& like, int32_t layer) {
    if (like) redirect(data, name, like->dtype(), like->size(), layer);
  }

 private:
  test::Target& target_;
  int32_t layers_;
  std::map<std::string, test::ArrayPtr> arrays_;
};

}  // namespace attn::cli
