// The memory behind an attn_state, in one of the engines' layouts. It starts as NaN.
#pragma once

#include "src/verify/recur/case.h"
#include "src/verify/recur/reference.h"

namespace attn::test {

class Slots {
 public:
  using Bytes = std::vector<uint8_t>;

  Slots(Target& target, const attn_recur_desc& plan, SlotLayout layout, int32_t slots,
        int32_t conv_rows);

  const attn_state_desc& desc() const { return desc_; }
  const attn_state* handle() const { return handle_.get(); }
  Array& array() { return *array_; }  // Both parts, in words.

  // These act on the host's copy, or on a copy of its bytes. History starts at conv row `row`.
  std::vector<double> recurrent(const Bytes& bytes, int32_t slot) const;
  std::vector<double> history(const Bytes& bytes, int32_t slot, int32_t row) const;
  void set_recurrent(int32_t slot, const std::function<double()>& value);
  void set_history(int32_t slot, int32_t row, const std::function<double()>& value);

  // Give `bytes` what the host's copy holds there.
  void copy_recurrent(Bytes& bytes, int32_t slot) const;
  void copy_history(Bytes& bytes, int32_t slot, int32_t row) const;

 private:
  int32_t recurrent_size() const { return desc_.v_heads * desc_.dim_v * desc_.dim_k; }
  // In bytes.
  int64_t recurrent_offset(int32_t slot) const;
  std::vector<int64_t> history_offsets(int32_t slot, int32_t row) const;

  attn_state_desc desc_;
  int64_t recurrent_start_;
  ArrayPtr array_;
  std::shared_ptr<attn_state> handle_;
};

}  // namespace attn::test
