#include "src/ops/recur/state.h"

#include "src/base/dtype.h"
#include "src/core/require.h"
#include "src/ops/recur/descriptor.h"

namespace attn::recur {
namespace {

constexpr int64_t kGpuAlignment = 16;
constexpr int64_t kMaxExtent = int64_t{1} << 58;  // More than an address space, for each axis.

struct Axis {
  const char* field = "";
  int64_t stride = 0;  // In elements.
  int32_t count = 1;
};

// A part of a state: rows of `width` elements at every index of the axes, outermost first.
Region checked_part(const Buffer& buffer, attn_dtype dtype, int64_t alignment,
                    std::array<Axis, 3> axes, int32_t width) {
  require_aligned(buffer.name, buffer.data, alignment);
  const int64_t element = dtype_bytes(dtype);
  const bool packed = axes[0].stride == 0 && axes[1].stride == 0 && axes[2].stride == 0;
  Region region{buffer.name, buffer.data, width * element};
  for (int i = 2; i >= 0; --i) {
    const auto [field, given, count] = axes[i];
    if (count == 1) continue;
    const int64_t stride = packed ? region.extent() / element : given;
    require(stride > 0, field, " is ", stride, ", but must be positive, unless all of ",
            buffer.name, "'s strides are 0 for a packed tensor");
    require(stride < kMaxExtent / element / count, field, " is ", stride, ", which for ", count,
            " indices needs more than an address space holds");
    require(stride * element % alignment == 0, field, " is ", stride, " (", stride * element,
            " bytes), but on a GPU it must be a multiple of ", alignment, " bytes");
    region.axes[i] = {stride * element, count};
  }
  require(static_cast<uint64_t>(region.extent()) <= buffer.bytes, buffer.name, "_bytes is ",
          buffer.bytes, ", but its sizes and strides need ", region.extent());
  const Pages strides{nullptr, region.axes[0].stride, region.axes[1].stride, region.axes[2].stride};
  require(is_disjoint(strides, {axes[1].count, axes[2].count, width, dtype, axes[0].count}),
          "the strides of ", buffer.name, " make its elements overlap, but a state is written");
  return region;
}

}  // namespace

State::State(std::shared_ptr<const Backend> backend, const attn_state_desc& given)
    : backend_(std::move(backend)), desc_(given) {
  backend_->require_device();
  view_.num_slots = size_field("num_slots", desc_.num_slots, 1);
  view_.first_slot = size_field("first_slot", desc_.first_slot, 0);
  require(view_.first_slot <= view_.num_slots, "first_slot is ", view_.first_slot,
          ", but num_slots is only ", view_.num_slots);
  read_recurrent();
  read_conv();
}

void State::read_recurrent() {
  attn_state_desc& d = desc_;
  d.recurrent_dtype =
      dtype_field("recurrent_dtype", d.recurrent_dtype, ATTN_DTYPE_F32, kFloatTypes);
  size_field("v_heads", d.v_heads, 1, kMaxRecurHeads);
  size_field("dim_k", d.dim_k, 1, kMaxRecurHeadSize);
  d.dim_v = size_or("dim_v", d.dim_v, d.dim_k, kMaxRecurHeadSize);
  require(d.recurrent != nullptr, "recurrent is NULL, but a state needs it");
  const bool is_cpu = backend_->device().type == ATTN_DEVICE_CPU;
  const Region& part = parts_[0] =
      checked_part(ATTN_BUFFER(d, recurrent), d.recurrent_dtype,
                   is_cpu ? dtype_bytes(d.recurrent_dtype) : kGpuAlignment,
                   {{{"recurrent_slot_stride", d.recurrent_slot_stride, d.num_slots},
                     {"recurrent_head_stride", d.recurrent_head_stride, d.v_heads}}},
                   d.dim_v * d.dim_k);
  view_.recurrent = {static_cast<char*>(d.recurrent), part.axes[0].stride, part.axes[1].stride};
}

void State::read_conv() {
  attn_state_desc& d = desc_;
  d.conv_dtype = dtype_field("conv_dtype", d.conv_dtype, ATTN_DTYPE_BF16, kFloatTypes);
  if (d.conv == nullptr) {
    require(d.conv_rows == 0 && d.conv_channels == 0,
            "conv is NULL, so conv_rows and conv_channels must be 0");
    return;
  }
  d.conv_rows = size_or("conv_rows", d.conv_rows, kConvHistory);
  size_field("conv_channels", d.conv_channels, 1);
  const Region& part = parts_[1] =
      checked_part(ATTN_BUFFER(d, conv), d.conv_dtype, dtype_bytes(d.conv_dtype),
                   {{{"conv_slot_stride", d.conv_slot_stride, d.num_slots},
                     {"conv_row_stride", d.conv_row_stride, d.conv_rows},
                     {"conv_channel_stride", d.conv_channel_stride, d.conv_channels}}},
                   1);
  require(!overlap(parts_[0], part), "conv overlaps recurrent, but a state's parts may only ",
          "interleave");
  if (part.axes[1].stride > INT32_MAX || part.axes[2].stride > INT32_MAX) {
    fail(ATTN_ERROR_UNSUPPORTED, "conv_row_stride is ", d.conv_row_stride,
         " and conv_channel_stride is ", d.conv_channel_stride,
         ", but the limit is 2^31 - 1 bytes");
  }
  view_.conv = static_cast<char*>(d.conv);
  view_.conv_slot_stride = part.axes[0].stride;
  view_.conv_row_stride = part.axes[1].stride;
  view_.conv_channel_stride = part.axes[2].stride;
}

StateView State::checked(const char* name, Buffers& buffers, const Problem& problem,
                         int32_t conv_rows) const {
  const Device& own = backend_->device();
  require(own.type == buffers.device().type && own.index == buffers.device().index, name,
          " was made for another device than the plan");
  const attn_state_desc& d = desc_;
  require(d.v_heads == problem.v_heads && d.dim_v == problem.dim_v && d.dim_k == problem.dim_k &&
              d.recurrent_dtype == problem.state_dtype,
          "a slot of ", name, " is ", dtype_name(d.recurrent_dtype), " [", d.v_heads, ", ", d.dim_v,
          ", ", d.dim_k, "], but the plan's state_dtype, v_heads, dim_v and dim_k give ",
          dtype_name(problem.state_dtype), " [", problem.v_heads, ", ", problem.dim_v, ", ",
          problem.dim_k, "]");
  if (problem.convolves) {
    require(d.conv != nullptr, name, " has no conv, but the plan has a conv_width");
    require(d.conv_channels == problem.channels(), name, "'s conv_channels is ", d.conv_channels,
            ", but the plan's q, k and v have ", problem.channels());
    require(d.conv_rows >= conv_rows, name, "'s conv_rows is ", d.conv_rows,
            ", but this call needs ", conv_rows);
    require(d.conv_dtype == problem.dtype, name, "'s conv_dtype is ", dtype_name(d.conv_dtype),
            ", but must be the plan's dtype, which is ", dtype_name(problem.dtype));
  }
  std::array<Region, 2> parts = parts_;
  for (Region& part : parts) part.name = name;
  buffers.add_parts({parts.data(), problem.convolves ? 2U : 1U}, Access::kWrite);
  return view_;
}

}  // namespace attn::recur
