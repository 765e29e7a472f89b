#include "src/ops/cache/write_steps.h"

#include "src/base/dtype.h"
#include "src/core/require.h"

#include <algorithm>

namespace attn {
namespace {

constexpr float kDefaultEps = 1e-6F;
constexpr int64_t kMaxAxisStride = int64_t{1} << 40;

void require_wide_input(const char* step, attn_dtype dtype) {
  require(!is_fp8(dtype), "dtype is ", dtype_name(dtype), ", but ", step,
          " needs bf16, fp16 or fp32 input");
}

bool has_sections(const attn_write_args& args) {
  return std::ranges::any_of(args.mrope_sections, [](int32_t pairs) { return pairs != 0; });
}

void read_axes(const attn_write_args& args, Rotary& rotary) {
  rotary.interleaved_axes = switch_field("mrope_interleaved", args.mrope_interleaved);
  if (!has_sections(args)) {
    require(!rotary.interleaved_axes, "mrope_interleaved is set, but mrope_sections are all 0");
    return;
  }
  const auto& [time, height, width] = args.mrope_sections;
  require(std::min({time, height, width}) >= 0 && int64_t{time} + height + width == rotary.dim / 2,
          "mrope_sections are ", time, ", ", height, " and ", width,
          ", but must be counts that add up to rotary_dim / 2, which is ", rotary.dim / 2);
  require(args.positions_axis_stride >= 0 && args.positions_axis_stride < kMaxAxisStride,
          "positions_axis_stride is ", args.positions_axis_stride, ", but must be from 0 to 2^40");
  rotary.axes = 3;
  std::ranges::copy(args.mrope_sections, rotary.sections);
  rotary.axis_stride =
      args.positions_axis_stride != 0 ? args.positions_axis_stride : args.num_tokens;
}

struct NormArgs {
  const char* name;
  attn_norm kind;
  Buffer weight;
  int32_t dim;
  bool has_tensor;
};

Norm read_norm(Buffers& buffers, const NormArgs& norm, const WriteParams& write) {
  require(norm.kind >= ATTN_NORM_NONE && norm.kind <= ATTN_NORM_ONE_PLUS_WEIGHT, norm.name, " is ",
          norm.kind, ", but must be ATTN_NORM_NONE, _PLAIN, _WEIGHT or _ONE_PLUS_WEIGHT");
  const bool weighted = norm.kind >= ATTN_NORM_WEIGHT;
  require(weighted || norm.weight.data == nullptr, norm.weight.name, " is given, but ", norm.name,
          " is neither ATTN_NORM_WEIGHT nor _ONE_PLUS_WEIGHT");
  if (norm.kind == ATTN_NORM_NONE) return {};
  require(norm.has_tensor || write.num_tokens == 0, norm.name, " is set, but this call has no ",
          std::string(norm.name, 1), " of its own to norm");
  require_wide_input(norm.name, write.dtype);
  if (weighted) buffers.array_size(norm.weight, write.norm_dtype, norm.dim);
  return {norm.dim, norm.kind == ATTN_NORM_WEIGHT ? 0.0F : 1.0F, norm.weight.data};
}

}  // namespace

Rotary read_rotary(Buffers& buffers, const attn_write_args& args, const WriteParams& write) {
  if (args.rotary == ATTN_ROTARY_NONE) {
    require_absent("cos_sin", args.cos_sin, "rotary is ATTN_ROTARY_NONE");
    require(!has_sections(args), "mrope_sections are given, but rotary is ATTN_ROTARY_NONE");
    return {};
  }
  require(args.rotary == ATTN_ROTARY_HALVES || args.rotary == ATTN_ROTARY_INTERLEAVED, "rotary is ",
          args.rotary, ", but must be ATTN_ROTARY_NONE, _HALVES or _INTERLEAVED");
  require_wide_input("rotary", write.dtype);

  Rotary rotary;
  rotary.pairing = args.rotary;
  rotary.offset = size_field("rotary_offset", args.rotary_offset, 0);
  const int32_t room = write.cache.dim_qk - rotary.offset;
  rotary.dim = size_or("rotary_dim", args.rotary_dim, room);
  require(rotary.dim > 0 && rotary.dim <= room && rotary.dim % 2 == 0, "rotary_dim is ", rotary.dim,
          " from rotary_offset ", rotary.offset,
          ", but must be even and end within dim_qk, which is ", write.cache.dim_qk);
  rotary.cos_sin = args.cos_sin;
  rotary.cos_sin_dtype =
      dtype_field("cos_sin_dtype", args.cos_sin_dtype, ATTN_DTYPE_F32, kFloatTypes);
  rotary.table_rows =
      buffers.array_size(ATTN_BUFFER(args, cos_sin), rotary.cos_sin_dtype, rotary.dim) / rotary.dim;
  read_axes(args, rotary);
  const int64_t tokens = write.num_tokens;
  const int64_t count = tokens > 0 ? (rotary.axes - 1) * rotary.axis_stride + tokens : 0;
  rotary.positions = buffers.index_array(ATTN_INDICES(args, positions), count);
  return rotary;
}

void read_norms(Buffers& buffers, const attn_write_args& args, WriteParams& write) {
  const CacheView& cache = write.cache;
  require_factor("norm_eps", args.norm_eps);
  write.norm_eps = args.norm_eps != 0 ? args.norm_eps : kDefaultEps;
  write.norm_dtype = dtype_field("norm_weight_dtype", args.norm_weight_dtype,
                                 is_fp8(write.dtype) ? ATTN_DTYPE_F32 : write.dtype, kFloatTypes);
  const int32_t k_dim = size_or("k_norm_dim", args.k_norm_dim, cache.dim_qk);
  require(k_dim <= cache.dim_qk, "k_norm_dim is ", k_dim, ", but dim_qk is only ", cache.dim_qk);

#define ATTN_NORM(x, dim)                                                                        \
  read_norm(                                                                                     \
      buffers,                                                                                   \
      {#x "_norm", args.x##_norm, ATTN_BUFFER(args, x##_norm_weight), (dim), args.x != nullptr}, \
      write)
  write.q_norm = ATTN_NORM(q, cache.dim_qk);
  write.k_norm = ATTN_NORM(k, k_dim);
  write.v_norm = ATTN_NORM(v, cache.dim_v);
#undef ATTN_NORM
}

}  // namespace attn
