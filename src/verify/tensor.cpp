#include "src/verify/tensor.h"

#include "src/verify/normal_pool.h"

#include <algorithm>
#include <cstring>

namespace attn::test {

Array::Array(Target& target, const char* name, attn_dtype dtype, int64_t size, int32_t layers)
    : target_(target),
      dtype_(dtype),
      width_(ref_dtype_bytes(dtype)),
      poison_(dtype == ATTN_DTYPE_E4M3FNUZ ? 0x80 : 0xFF),
      size_(size),
      layers_(layers),
      host_(layers > 0 ? 0 : size * width_, poison_),
      device_(target.allocate(name, layers > 0 ? layers * layer_bytes() : host_.size(), poison_)) {}

Array::Array(Target& target, const char* name, attn_dtype dtype, const std::vector<double>& values)
    : Array(target, name, dtype, std::ssize(values)) {
  for (int64_t i = 0; i < size(); ++i) set(i, values[i]);
  upload();
}

void Array::draw(const uint8_t* pool, uint64_t seed) {
  pool_ = pool;
  seed_ = seed;
  target_.draw(device_, pool_, width_, seed, layers_ * layer_bytes() / width_);
}

void Array::read(int64_t index, int32_t count, double scale, double* values) const {
  if (layers_ == 0) {
    ref_load_row(host_.data(), dtype_, index, count, scale, values);
    return;
  }
  std::vector<uint8_t> stored(static_cast<size_t>(count) * width_);
  if (pool_ != nullptr) {
    draw_values(pool_, width_, seed_, index, count, stored.data());
  } else {
    target_.download(stored.data(), device_ + index * width_, stored.size());
  }
  ref_load_row(stored.data(), dtype_, 0, count, scale, values);
}

void Array::poison(int64_t index, int64_t count) {
  std::fill_n(host(index), count * width_, poison_);
}

bool Array::poisoned(int64_t index, int64_t count) const {
  const uint8_t* first = host_.data() + index * width_;
  return std::all_of(first, first + count * width_, [&](uint8_t byte) { return byte == poison_; });
}

ArrayPtr make_array(Target& target, const char* name, attn_dtype dtype, int64_t size,
                    int32_t layers) {
  return std::make_shared<Array>(target, name, dtype, size, layers);
}

StatusRecord::StatusRecord(Target& target)
    : word_(target, "status", ATTN_DTYPE_I64, std::vector<double>(1)) {
  uint64_t bytes = 0;
  word_.bind(pointer_, bytes);
}

attn_fault StatusRecord::take() {
  word_.download();
  uint64_t record = 0;
  std::memcpy(&record, word_.host(), sizeof record);
  auto fault = sized<attn_fault>();
  attn_fault_decode(record, &fault);
  word_.set(0, 0);
  word_.upload();
  return fault;
}

Tensor::Tensor(Target& target, const char* name, attn_dtype dtype, Shape shape, Order order,
               int32_t layers)
    : shape(shape),
      token_stride(int64_t{shape.heads} * shape.dim),
      head_stride(shape.dim),
      packed(order == Order::kPacked) {
  if (order == Order::kSlice) {
    // On a GPU rows of values must stay 16 bytes apart, but LSEs and indices need not.
    const int64_t gap = shape.dim % 8 == 0 ? 16 : 1;
    offset = gap;
    head_stride += gap + (gap == 16 ? shape.dim % 16 : 0);
    token_stride = shape.heads * head_stride + 3 * gap;
  } else if (order == Order::kHeadMajor) {
    token_stride = shape.dim;
    head_stride = int64_t{shape.tokens} * shape.dim;
  }
  const int64_t end = index(std::max(shape.tokens - 1, 0), shape.heads - 1) + shape.dim;
  array = make_array(target, name, dtype, end, layers);
}

void Tensor::add_scales(Target& target, Scaling scaling, double stored_spread, uint64_t seed) {
  if (scaling == Scaling::kNone) return;
  Random random(seed);
  std::vector<double> values(scaling == Scaling::kPerHead ? shape.heads : 1);
  for (double& value : values) value = random.uniform(0.7, 1.2) / stored_spread;
  scales = std::make_shared<Array>(target, "scales", ATTN_DTYPE_F32, values);
  spread = stored_spread;
  if (tail) {
    tail->scales = scales;
    tail->spread = spread;
  }
}

double Tensor::scale(int32_t head) const {
  return scales ? scales->get(scales->bytes().size() > sizeof(float) ? head : 0) : 1;
}

double Tensor::get(int32_t token, int32_t head, int32_t d) const {
  if (d >= shape.dim) return tail->get(token, head, d - shape.dim);
  return array->get(index(token, head) + d) * scale(head);
}

void Tensor::set(int32_t token, int32_t head, int32_t d, double value) const {
  if (d >= shape.dim) {
    tail->set(token, head, d - shape.dim, value);
  } else {
    array->set(index(token, head) + d, value / scale(head));
  }
}

void Tensor::read(int32_t token, int32_t head, double* row) const {
  array->read(index(token, head), shape.dim, scale(head), row);
  if (tail) tail->read(token, head, row + shape.dim);
}

void Tensor::randomize(int32_t token, int32_t head, uint64_t seed) const {
  draw_values(normal_pool(array->dtype(), spread, coarse), ref_dtype_bytes(array->dtype()), seed, 0,
              shape.dim, array->host(index(token, head)));
  if (tail) tail->randomize(token, head, ~seed);
}

void Tensor::randomize(uint64_t seed) const {
  Random random(seed);
  for (int32_t token = 0; token < shape.tokens; ++token) {
    for (int32_t head = 0; head < shape.heads; ++head) randomize(token, head, random.next());
  }
  upload();
}

void Tensor::draw(uint64_t seed) const {
  array->draw(normal_pool(array->dtype(), spread, coarse), seed);
  if (tail) tail->draw(~seed);
}

void Tensor::poison() const {
  if (array) array->poison();
  if (tail) tail->poison();
}

bool Tensor::poisoned(int32_t token, int32_t head) const {
  return array->poisoned(index(token, head), shape.dim);
}

bool Tensor::gaps_poisoned() const {
  if (packed) return true;
  const std::vector<uint8_t> saved = array->bytes();
  for (int32_t token = 0; token < shape.tokens; ++token) {
    for (int32_t head = 0; head < shape.heads; ++head) poison(token, head);
  }
  const bool clean = array->poisoned(0, array->size());
  std::copy(saved.begin(), saved.end(), array->host());
  return clean;
}

std::vector<uint8_t> Tensor::bits(int32_t first_token, int32_t tokens) const {
  std::vector<uint8_t> all;
  for (int32_t token = first_token; token < first_token + tokens; ++token) {
    for (int32_t head = 0; head < shape.heads; ++head) {
      const int64_t first = index(token, head);
      all.insert(all.end(), array->host(first), array->host(first + shape.dim));
    }
  }
  return all;
}

void Tensor::upload() const {
  if (array) array->upload();
  if (tail) tail->upload();
}

}  // namespace attn::test
