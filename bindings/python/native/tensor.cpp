#include "bindings/python/native/tensor.h"

#include <algorithm>
#include <span>

#include "bindings/python/native/interpreter.h"

namespace attn::python {
namespace {

struct KnownType {
  uint8_t code;
  uint8_t bits;
  const char* name;
};

// Indexed by attn_dtype.
constexpr std::array<KnownType, 8> kKnownTypes{{{kDLOpaqueHandle, 0, "unknown"},
                                                {kDLBfloat, 16, "bfloat16"},
                                                {kDLFloat, 16, "float16"},
                                                {kDLFloat, 32, "float32"},
                                                {kDLFloat8_e4m3fn, 8, "float8_e4m3fn"},
                                                {kDLFloat8_e4m3fnuz, 8, "float8_e4m3fnuz"},
                                                {kDLInt, 32, "int32"},
                                                {kDLInt, 64, "int64"}}};

// Frameworks give empty tensors a null pointer, which libattn would take for a missing argument.
alignas(16) char no_elements;

attn_dtype find_dtype(DLDataType type) {
  for (attn_dtype i = 1; i < static_cast<attn_dtype>(kKnownTypes.size()); i++) {
    if (kKnownTypes[i].code == type.code && kKnownTypes[i].bits == type.bits && type.lanes == 1) {
      return i;
    }
  }
  return ATTN_DTYPE_DEFAULT;
}

std::string type_name(DLDataType type) {
  const std::string bits = std::to_string(type.bits);
  if (type.code == kDLInt) return "int" + bits;
  if (type.code == kDLUInt) return "uint" + bits;
  if (type.code == kDLFloat) return "float" + bits;
  if (type.code == kDLBool) return "bool";
  if (type.code == kDLFloat8_e5m2) return "float8_e5m2";
  return "DLPack code " + std::to_string(type.code) + " of " + bits + " bits";
}

std::string bracketed(std::span<const int64_t> values, const char* minus_one) {
  std::string text;
  for (const int64_t value : values) {
    text += (text.empty() ? "" : ", ") + (value == -1 ? minus_one : std::to_string(value));
  }
  return "[" + text + "]";
}

}  // namespace

Tensor::Tensor(const char* name, const DLTensor& source, bool read_only)
    : name_(name),
      source_dtype_(source.dtype),
      dtype_(find_dtype(source.dtype)),
      ndim_(source.ndim),
      read_only_(read_only) {
  if (ndim_ > kMaxDims) {
    refuse(name + (" has " + std::to_string(ndim_)) + " dimensions, and no argument has over 4");
  }
  const int64_t width = (source.dtype.bits * source.dtype.lanes + 7) / 8;
  int64_t span = 1;  // Elements from the first to the last, over the dimensions seen so far.
  for (int dim = ndim_ - 1; dim >= 0; dim--) {
    const int64_t size = shape_[dim] = source.shape[dim];
    int64_t& stride = strides_[dim] = source.strides != nullptr ? source.strides[dim] : elements_;
    // A dimension of one element may come with any stride, even one that a GPU would refuse.
    if (size <= 1 && (stride <= 0 || stride * width % 16 != 0)) stride = span;
    span += std::max<int64_t>(size - 1, 0) * stride;
    elements_ *= size;
  }
  data_ = empty() ? &no_elements : static_cast<char*>(source.data) + source.byte_offset;
  bytes_ = empty() ? 0 : span * width;
}

bool Tensor::same_as(const Tensor& other) const {
  return data_ == other.data_ && bytes_ == other.bytes_ && dtype_ == other.dtype_ &&
         shape_ == other.shape_ && strides_ == other.strides_;
}

int32_t Tensor::ranges() const {
  if (size(0) == 0) refuse(std::string(name_) + " is empty, but n requests need n + 1 offsets");
  return size(0) - 1;
}

bool Tensor::is_prefix_of(const Tensor& whole) const {
  if (data_ != whole.data_ || bytes_ == 0) return false;
  for (int dim = 0; dim < ndim_; dim++) {
    if (shape_[dim] > whole.shape_[dim]) return false;
    if (shape_[dim] > 1 && strides_[dim] != whole.strides_[dim]) return false;
  }
  return true;
}

Tensor& Tensor::reinterpreted(attn_dtype dtype) {
  if (!*this || dtype == ATTN_DTYPE_DEFAULT) return *this;
  if (source_dtype_.code == kDLUInt && source_dtype_.bits == kKnownTypes.at(dtype).bits) {
    dtype_ = dtype;
  }
  return typed({dtype});
}

Tensor& Tensor::required() {
  if (!*this) refuse(std::string(name_) + " is required");
  return *this;
}

Tensor& Tensor::writable() {
  if (read_only_) refuse(std::string(name_) + " is read-only, but this call writes to it");
  return *this;
}

Tensor& Tensor::shaped(std::initializer_list<int64_t> expected) {
  if (!*this) return *this;
  const std::span<const int64_t> shape(shape_.data(), ndim_);
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; };
  if (!std::ranges::equal(shape, expected, fits)) {
    refuse(name_ + (" has shape " + bracketed(shape, "")) + ", but must be " +
           bracketed(expected, "*"));
  }
  if (std::ranges::any_of(shape, [](int64_t size) { return size > INT32_MAX; })) {
    refuse(name_ + (" has shape " + bracketed(shape, "")) + ", but sizes must be under 2^31");
  }
  return *this;
}

Tensor& Tensor::typed(std::initializer_list<attn_dtype> allowed) {
  if (!*this || std::ranges::find(allowed, dtype_) != allowed.end()) return *this;
  std::string names;
  for (const attn_dtype dtype : allowed) {
    names += (names.empty() ? "" : " or ") + std::string(kKnownTypes.at(dtype).name);
  }
  refuse_dtype(names);
}

Tensor& Tensor::floats() {
  return typed(
      {ATTN_DTYPE_BF16, ATTN_DTYPE_F16, ATTN_DTYPE_F32, ATTN_DTYPE_E4M3, ATTN_DTYPE_E4M3FNUZ});
}

Tensor& Tensor::words(int bits) {
  if (*this && !(is_integer() && source_dtype_.bits == bits)) {
    refuse_dtype("int" + std::to_string(bits) + " or uint" + std::to_string(bits));
  }
  return *this;
}

Tensor& Tensor::switches() {
  if (*this && !((is_integer() || source_dtype_.code == kDLBool) && source_dtype_.bits == 8)) {
    refuse_dtype("bool, int8 or uint8");
  }
  return *this;
}

Tensor& Tensor::scales(int64_t heads) {
  if (*this && elements_ != 1 && elements_ != heads) {
    refuse(name_ + (" has " + std::to_string(elements_)) + " values, but must have 1 or " +
           std::to_string(heads));
  }
  return typed({ATTN_DTYPE_F32});
}

void Tensor::check_strides(int leading) const {
  if (bytes_ == 0) return;
  int64_t packed = 1;
  for (int dim = ndim_ - 1; dim >= leading; dim--) {
    if (shape_[dim] > 1 && strides_[dim] != packed) {
      refuse_strides(leading == 0          ? "it must be contiguous"
                     : leading + 1 < ndim_ ? "its last two dimensions must be contiguous"
                                           : "its last dimension must be contiguous");
    }
    packed *= shape_[dim];
  }
  const std::span<const int64_t> given(strides_.data(), leading);
  if (std::ranges::any_of(given, [](int64_t stride) { return stride < 0; })) {
    refuse_strides("none may be negative");
  }
  // To libattn, strides that are all 0 mean a packed tensor.
  if (leading > 0 && std::ranges::all_of(given, [](int64_t stride) { return stride == 0; })) {
    refuse_strides("it cannot be broadcast along all of its leading dimensions");
  }
}

void Tensor::refuse_dtype(const std::string& expected) const {
  const std::string actual =
      dtype_ == ATTN_DTYPE_DEFAULT ? type_name(source_dtype_) : kKnownTypes.at(dtype_).name;
  refuse(name_ + (" has dtype " + actual) + ", but must be " + expected);
}

void Tensor::refuse_strides(const char* why) const {
  const std::span<const int64_t> strides(strides_.data(), ndim_);
  refuse(name_ + (" has strides " + bracketed(strides, "-1")) + ", but " + why);
}

}  // namespace attn::python
