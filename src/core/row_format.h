// What plans and caches with packed rows must both keep to.
#pragma once

#include "kernels/common/packed_row.h"
#include "src/base/dtype.h"
#include "src/core/require.h"

namespace attn {

constexpr int32_t kMaxPackedPageSize = 1 << 20;  // Keeps a page's bytes inside int32.

// Of a descriptor with its defaults filled in. `dtype_field` names its type of K.
template <class Desc>
void check_row_format(const Desc& d, const char* dtype_field, attn_dtype dtype) {
  if (d.row_format == ATTN_ROW_PLAIN) return;
  const bool is_mla = d.row_format == ATTN_ROW_PACKED_656 || d.row_format == ATTN_ROW_PACKED_584;
  require(is_mla || d.row_format == ATTN_ROW_PACKED_132, "row_format is ", d.row_format,
          ", but must be 0, 656, 584 or 132");
  const auto needs = [&](bool holds, const char* field, const auto& value, const auto&... wanted) {
    require(holds, field, " is ", value, ", but row_format ", d.row_format, " needs ", wanted...);
  };
  const int32_t dim = packed_format(d.row_format).dim();
  needs(dtype == ATTN_DTYPE_E4M3, dtype_field, dtype_name(dtype), "e4m3");
  needs(d.kv_heads == 1, "kv_heads", d.kv_heads, 1);
  const int32_t dim_v = is_mla ? PackedFormat::kDimV : dim;
  needs(d.dim_qk == dim || d.dim_qk == dim_v, "dim_qk", d.dim_qk, dim,
        dim > dim_v ? " or 512" : "");
  needs(d.dim_v == dim_v, "dim_v", d.dim_v, dim_v);
  needs(d.page_size > 0 && d.page_size <= kMaxPackedPageSize, "page_size", d.page_size,
        "1 to 2^20");
}

}  // namespace attn
