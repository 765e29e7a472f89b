// Arrays that live on the device and on the host, and strided views of them.
#pragma once

#include "src/verify/numbers.h"
#include "src/verify/target.h"

#include <memory>

namespace attn::test {

// It starts out poisoned on both sides: NaN in a floating-point type, and -1 in an integer one.
// With `layers` above 0 the device has that many end to end and the host has none, so that it may
// be very large. Only `draw`, `read` and `bind` then do anything, the last two with the first
// layer.
class Array {
 public:
  Array(Target& target, const char* name, attn_dtype dtype, int64_t size, int32_t layers = 0);
  Array(Target& target, const char* name, attn_dtype dtype, const std::vector<double>& values);
  ~Array() { target_.release(device_); }
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;

  attn_dtype dtype() const { return dtype_; }
  int64_t size() const { return size_; }
  int64_t layer_bytes() const { return (size_ * width_ + 255) / 256 * 256; }

  // Fills all layers from a normal_pool, with values that the host can work out again.
  void draw(const uint8_t* pool, uint64_t seed);
  // Stored values times `scale`. Only one thread may read layers that were not drawn.
  void read(int64_t index, int32_t count, double scale, double* values) const;

  // These act on the host's copy.
  uint8_t* host(int64_t index = 0) { return host_.data() + index * width_; }
  const std::vector<uint8_t>& bytes() const { return host_; }
  double get(int64_t index) const { return ref_load(host_.data(), dtype_, index); }
  void set(int64_t index, double value) { ref_store(host_.data(), dtype_, index, value); }
  void poison(int64_t index, int64_t count);
  void poison() { poison(0, std::ssize(host_) / width_); }
  bool poisoned(int64_t index, int64_t count) const;

  void upload() { target_.upload(device_, host_.data(), host_.size()); }
  void download() { target_.download(host_.data(), device_, host_.size()); }

  // Points a field of the API, and its extent, at the device's copy.
  template <typename T>
  void bind(T*& data, uint64_t& bytes, int64_t index = 0) const {
    data = reinterpret_cast<T*>(device_ + index * width_);
    bytes = (size_ - index) * width_;
  }

  // Moves such a pointer, unless it is NULL, from the first layer on to another.
  template <typename T>
  void advance(T*& data, int32_t layer) const {
    if (data == nullptr) return;
    data = const_cast<char*>(static_cast<const char*>(data)) + layer * layer_bytes();
  }

 private:
  Target& target_;
  attn_dtype dtype_;
  int width_;
  uint8_t poison_;
  int64_t size_;
  int32_t layers_;
  const uint8_t* pool_ = nullptr;
  uint64_t seed_ = 0;
  std::vector<uint8_t> host_;
  char* device_;
};

using ArrayPtr = std::shared_ptr<Array>;

ArrayPtr make_array(Target& target, const char* name, attn_dtype dtype, int64_t size,
                    int32_t layers = 0);

// A zeroed status record.
class StatusRecord {
 public:
  explicit StatusRecord(Target& target);
  uint64_t* pointer() const { return pointer_; }

  // Reads it, and clears it.
  attn_fault take();

 private:
  Array word_;
  uint64_t* pointer_ = nullptr;
};

enum class Order : uint8_t {
  kPacked,
  kSlice,  // Of a wider buffer, with gaps between heads and between tokens.
  kHeadMajor
};

enum class Scaling : uint8_t { kNone, kPerTensor, kPerHead };

struct Shape {
  int32_t tokens = 0;
  int32_t heads = 0;
  int32_t dim = 0;
};

// [tokens, heads, dim]. In a cache, a token is a slot.
struct Tensor {
  ArrayPtr array;
  Shape shape;
  int64_t offset = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t page_stride = 0;
  int32_t page_size = INT32_MAX;
  bool packed = false;  // The API is given strides of 0.
  ArrayPtr scales;
  double spread = 1;             // Of random stored values.
  bool coarse = false;           // They are values of e4m3, which packing keeps exactly.
  std::shared_ptr<Tensor> tail;  // Holds more values of each head, as q_rope does.

  Tensor() = default;
  Tensor(Target& target, const char* name, attn_dtype dtype, Shape shape,
         Order order = Order::kPacked, int32_t layers = 0);

  explicit operator bool() const { return array != nullptr; }
  int32_t whole_dim() const { return shape.dim + (tail ? tail->shape.dim : 0); }
  int64_t index(int32_t token, int32_t head) const {
    return offset + token / page_size * page_stride + token % page_size * token_stride +
           head * head_stride;
  }

  // Scales near 1 / stored_spread, so that random real values stay near N(0, 1).
  void add_scales(Target& target, Scaling scaling, double stored_spread, uint64_t seed);
  double scale(int32_t head) const;

  // These take and give real values, in the host's copy.
  double get(int32_t token, int32_t head, int32_t d = 0) const;
  void set(int32_t token, int32_t head, int32_t d, double value) const;
  void read(int32_t token, int32_t head, double* row) const;
  void randomize(int32_t token, int32_t head, uint64_t seed) const;
  void randomize(uint64_t seed) const;

  // Array::draw, for a tensor with layers.
  void draw(uint64_t seed) const;

  void poison() const;
  void poison(int32_t token, int32_t head) const { array->poison(index(token, head), shape.dim); }
  bool poisoned(int32_t token, int32_t head) const;
  // Whether all of the array that is outside this view is still poisoned.
  bool gaps_poisoned() const;
  // The stored bytes of some tokens, packed.
  std::vector<uint8_t> bits(int32_t first_token, int32_t tokens) const;

  void upload() const;
  void download() const { array->download(); }

  template <typename T>
  void bind(T*& data, uint64_t& bytes, int64_t& tokens_apart, int64_t& heads_apart) const {
    if (!array) return;
    array->bind(data, bytes, offset);
    tokens_apart = packed ? 0 : token_stride;
    heads_apart = packed ? 0 : head_stride;
  }

  void bind_scales(const float*& data, uint64_t& bytes) const {
    if (scales) scales->bind(data, bytes);
  }
};

// Sets the four fields of the API that describe the tensor `field`.
#define ATTN_BIND(args, field, tensor)                                           \
  (tensor).bind((args).field, (args).field##_bytes, (args).field##_token_stride, \
                (args).field##_head_stride)

}  // namespace attn::test
