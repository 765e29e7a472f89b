#include "src/verify/recur/slots.h"

#include <algorithm>

namespace attn::test {

Slots::Slots(Target& target, const attn_recur_desc& plan, SlotLayout layout, int32_t slots,
             int32_t conv_rows)
    : desc_{.struct_size = sizeof desc_,
            .recurrent_dtype = plan.state_dtype,
            .num_slots = slots,
            .first_slot = layout.first_slot,
            .v_heads = plan.v_heads,
            .dim_k = plan.dim_k,
            .dim_v = plan.dim_v,
            .conv_dtype = plan.dtype,
            .conv_rows = plan.conv_width > 0 ? conv_rows : 0,
            .conv_channels = plan.conv_width > 0 ? conv_channels(plan) : 0} {
  constexpr int64_t kPagePadding = 48;
  attn_state_desc& d = desc_;
  const int64_t width = ref_dtype_bytes(d.recurrent_dtype);
  const int64_t conv_width = ref_dtype_bytes(d.conv_dtype);
  const auto aligned = [](int64_t bytes) { return (bytes + 15) / 16 * 16; };
  const int64_t conv_bytes = conv_width * d.conv_rows * d.conv_channels;
  const int64_t recurrent_bytes = width * recurrent_size();
  const int64_t page = aligned(conv_bytes) + aligned(recurrent_bytes) + kPagePadding;

  recurrent_start_ = aligned(layout.paged ? conv_bytes : conv_bytes * slots);
  d.recurrent_slot_stride = (layout.paged ? page : recurrent_bytes) / width;
  d.recurrent_head_stride = int64_t{d.dim_v} * d.dim_k;
  d.conv_slot_stride = (layout.paged ? page : conv_bytes) / conv_width;
  d.conv_row_stride = layout.channels_first ? 1 : d.conv_channels;
  d.conv_channel_stride = layout.channels_first ? d.conv_rows : 1;

  const int64_t end = recurrent_offset(slots - 1) + recurrent_bytes;
  array_ = make_array(target, "state", ATTN_DTYPE_F16, end / 2);
  array_->bind(d.recurrent, d.recurrent_bytes, recurrent_start_ / 2);
  if (plan.conv_width > 0) array_->bind(d.conv, d.conv_bytes);

  attn_state_desc given = d;
  if (!layout.paged) given.recurrent_slot_stride = given.recurrent_head_stride = 0;
  if (!layout.paged && !layout.channels_first) {
    given.conv_slot_stride = given.conv_row_stride = given.conv_channel_stride = 0;
  }
  attn_state* state = nullptr;
  require(attn_state_create(target.backend(), &given, &state));
  handle_.reset(state, attn_state_destroy);
}

std::vector<double> Slots::recurrent(const Bytes& bytes, int32_t slot) const {
  std::vector<double> values(recurrent_size());
  ref_load_row(&bytes[recurrent_offset(slot)], desc_.recurrent_dtype, 0, recurrent_size(), 1,
               values.data());
  return values;
}

std::vector<double> Slots::history(const Bytes& bytes, int32_t slot, int32_t row) const {
  std::vector<double> values;
  for (const int64_t offset : history_offsets(slot, row)) {
    values.push_back(ref_load(&bytes[offset], desc_.conv_dtype, 0));
  }
  return values;
}

void Slots::set_recurrent(int32_t slot, const std::function<double()>& value) {
  uint8_t* first = array_->host() + recurrent_offset(slot);
  for (int32_t i = 0; i < recurrent_size(); ++i)
    ref_store(first, desc_.recurrent_dtype, i, value());
}

void Slots::set_history(int32_t slot, int32_t row, const std::function<double()>& value) {
  for (const int64_t offset : history_offsets(slot, row)) {
    ref_store(array_->host() + offset, desc_.conv_dtype, 0, value());
  }
}

void Slots::copy_recurrent(Bytes& bytes, int32_t slot) const {
  const int64_t offset = recurrent_offset(slot);
  std::copy_n(&array_->bytes()[offset], recurrent_size() * ref_dtype_bytes(desc_.recurrent_dtype),
              &bytes[offset]);
}

void Slots::copy_history(Bytes& bytes, int32_t slot, int32_t row) const {
  for (const int64_t offset : history_offsets(slot, row)) {
    std::copy_n(&array_->bytes()[offset], ref_dtype_bytes(desc_.conv_dtype), &bytes[offset]);
  }
}

int64_t Slots::recurrent_offset(int32_t slot) const {
  return recurrent_start_ +
         slot * desc_.recurrent_slot_stride * ref_dtype_bytes(desc_.recurrent_dtype);
}

std::vector<int64_t> Slots::history_offsets(int32_t slot, int32_t row) const {
  std::vector<int64_t> offsets;
  for (int32_t i = row; i < row + kHistoryRows; ++i) {
    for (int32_t c = 0; c < desc_.conv_channels; ++c) {
      const int64_t index =
          slot * desc_.conv_slot_stride + i * desc_.conv_row_stride + c * desc_.conv_channel_stride;
      offsets.push_back(index * ref_dtype_bytes(desc_.conv_dtype));
    }
  }
  return offsets;
}

}  // namespace attn::test
