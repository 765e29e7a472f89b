// One tensor argument: its checks, and its translation into the fields of a C struct.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>

#include "attn/attn.h"

namespace attn::python {

// In an expected shape, any size.
inline constexpr int64_t kAny = -1;

// An argument that was None passes every check but `required`, and stores nothing.
class Tensor {
 public:
  explicit Tensor(const char* name) : name_(name) {}
  Tensor(const char* name, const DLTensor& source, bool read_only);

  explicit operator bool() const { return data_ != nullptr; }
  bool empty() const { return elements_ == 0; }
  const char* name() const { return name_; }
  attn_dtype dtype() const { return dtype_; }
  int32_t size(int dim) const { return static_cast<int32_t>(shape_[dim]); }
  bool read_only() const { return read_only_; }
  bool is_integer() const { return source_dtype_.code == kDLInt || source_dtype_.code == kDLUInt; }

  // Whether the two have one address, type and layout.
  bool same_as(const Tensor& other) const;

  // How many ranges these offsets delimit.
  int32_t ranges() const;

  // Whether this is `whole` cut short in its last dimension, as MLA's V is K.
  bool is_prefix_of(const Tensor& whole) const;

  // Takes unsigned integers of the right width as the bits of `dtype`, unless that is the default.
  Tensor& reinterpreted(attn_dtype dtype);

  Tensor& required();
  Tensor& writable();
  Tensor& shaped(std::initializer_list<int64_t> expected);
  Tensor& typed(std::initializer_list<attn_dtype> allowed);
  Tensor& floats();
  Tensor& indices() { return typed({ATTN_DTYPE_I32, ATTN_DTYPE_I64}); }
  Tensor& words(int bits);        // Integers of either sign.
  Tensor& switches();             // Booleans, or integers of one byte.
  Tensor& scales(int64_t heads);  // fp32: one value, or one for each head.

  // Fills a pointer, its extent, and the strides of the leading dimensions. The dimensions that
  // get no stride must be packed.
  template <class Element, class... Strides>
  Tensor& store(Element*& data, uint64_t& bytes, Strides&... strides) {
    if (!*this) return *this;
    check_strides(sizeof...(strides));
    data = static_cast<Element*>(data_);
    bytes = bytes_;
    [[maybe_unused]] int dim = 0;
    ((strides = strides_[dim++]), ...);
    return *this;
  }

 private:
  static constexpr int kMaxDims = 4;

  void check_strides(int leading) const;
  [[noreturn]] void refuse_dtype(const std::string& expected) const;
  [[noreturn]] void refuse_strides(const char* why) const;

  const char* name_;
  void* data_ = nullptr;
  uint64_t bytes_ = 0;
  int64_t elements_ = 1;
  DLDataType source_dtype_{};
  attn_dtype dtype_ = ATTN_DTYPE_DEFAULT;  // The default, for a type that libattn has no name for.
  int ndim_ = 0;
  bool read_only_ = false;
  std::array<int64_t, kMaxDims> shape_{};
  std::array<int64_t, kMaxDims> strides_{};
};

}  // namespace attn::python
