#include "kernels/sm90/common/tensor_maps.h"

#include <bit>
#include <numeric>

#include "kernels/common/ptx.h"
#include "kernels/sm90/instance.h"
#include "kernels/sm90/ptx/wgmma.h"
#include "src/base/cuda/runtime.h"

namespace attn::sm90 {
namespace {

constexpr int kQueryRows = 64;

// After the values of a row.
struct Dimension {
  int64_t length;
  int64_t stride;  // 0: all its indices are the same place, and the kernel gives 0.
  int box = 1;
};

void encode(CUtensorMap& map, char* base, attn_dtype dtype, int values,
            std::initializer_list<Dimension> dimensions) {
  const int bytes = dtype_bytes(dtype);
  cuuint64_t lengths[4] = {static_cast<cuuint64_t>(values)};
  cuuint64_t strides[3] = {};
  cuuint32_t box[4] = {static_cast<cuuint32_t>(kPanelRow / bytes)};
  const cuuint32_t ones[4] = {1, 1, 1, 1};
  cuuint32_t rank = 1;
  for (const Dimension& dimension : dimensions) {
    lengths[rank] = dimension.stride == 0 ? 1 : dimension.length;
    strides[rank - 1] = dimension.stride == 0 ? kChunk : dimension.stride;
    box[rank++] = dimension.box;
  }
  cuda::encode_tensor_map(
      &map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, base,
      lengths, strides, box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

bool suits_tma(int64_t stride) { return stride >= 0 && stride < int64_t{1} << 40; }

bool suits_tma(const Pages& pages) {
  return pages.token_stride > 0 && suits_tma(pages.token_stride) && suits_tma(pages.page_stride) &&
         suits_tma(pages.head_stride);
}

int box_keys(const RunParams& p, int tile_keys) {
  const KvView& kv = p.kv;
  if (kv.num_pages == 0 || kv.page_tokens == 0 || !suits_tma(kv.k) || !suits_tma(kv.v) ||
      (kv.k_rope && !suits_tma(kv.k_rope))) {
    return 1;
  }
  if (!p.problem.paged && kv.page_tokens >= tile_keys) return tile_keys;
  // A paged run of tiles starts on a whole box, so a window wants small ones.
  const int largest = p.problem.paged && p.problem.window > 0 ? 16 : 128;
  const auto tokens = static_cast<unsigned>(kv.page_tokens);
  const int box = std::gcd(std::gcd(tile_keys, largest),
                           static_cast<int>(p.problem.paged ? tokens : std::bit_floor(tokens)));
  return box >= kMinBoxKeys ? box : 1;
}

void encode_keys(CUtensorMap& map, const RunParams& p, const Pages& pages, int values, int box) {
  const KvView& kv = p.kv;
  const bool paged = p.problem.paged;
  encode(map, pages.data, p.problem.kv_dtype, values,
         {{paged ? kv.page_tokens : box, pages.token_stride, box},
          {p.problem.kv_heads, pages.head_stride},
          {paged ? kv.num_pages : kv.page_tokens - box + 1,
           paged ? pages.page_stride : pages.token_stride}});
}

RowSteps row_steps(const KvView& kv, const Pages& pages) {
  const int64_t page_stride = kv.num_pages > 1 ? pages.page_stride : 0;
  const int64_t token_stride = kv.page_tokens > 1 ? pages.token_stride : 0;
  const int64_t unit = greater<int64_t>(std::gcd(page_stride, token_stride), 1);
  const int64_t last = (kv.num_pages - 1) * page_stride + (kv.page_tokens - 1) * token_stride;
  if (kv.k_rope || page_stride < 0 || token_stride < 0 || greater(unit, last / unit) > UINT32_MAX)
    return {};
  return {static_cast<uint32_t>(unit), static_cast<uint32_t>(page_stride / unit),
          static_cast<uint32_t>(token_stride / unit)};
}

// Returns query_box.
int encode_queries(CUtensorMap& map, const RunParams& p) {
  const int group = p.problem.group.value;
  const int box = kQueryRows / group;
  const auto steps = [](int64_t stride) { return stride > 0 && suits_tma(stride); };
  if (kQueryRows % group != 0 || p.q_rope || !steps(p.q.token_stride) || !steps(p.q.head_stride))
    return 0;
  encode(map, p.q.data, p.problem.q_dtype, p.problem.dim_qk,
         {{p.problem.q_heads, p.q.head_stride, group}, {p.num_tokens, p.q.token_stride, box}});
  return box;
}

}  // namespace

TensorMaps make_tensor_maps(const RunParams& p, int tile_keys, bool with_queries) {
  const int box = box_keys(p, tile_keys);
  TensorMaps maps{.box = Divisor(box), .tile_boxes = box == 1 ? 0 : tile_keys / box};
  if (with_queries) maps.query_box = encode_queries(maps.q, p);
  if (box == 1) {
    maps.k_rows = row_steps(p.kv, p.kv.k);
    maps.v_rows = row_steps(p.kv, p.kv.v);
    return maps;
  }
  encode_keys(maps.k, p, p.kv.k, p.kv.k_dim, box);
  encode_keys(maps.v, p, p.kv.v, p.problem.dim_v, box);
  if (p.kv.k_rope) encode_keys(maps.k_rope, p, p.kv.k_rope, p.problem.dim_qk - p.kv.k_dim, box);
  return maps;
}

}  // namespace attn::sm90
