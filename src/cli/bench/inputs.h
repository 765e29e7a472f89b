// A row's inputs as the host knows them: where each value lies, and what it is.
#pragma once

#include <cstdint>
#include <vector>

#include "src/cli/bench/normal_tensor.h"
#include "src/cli/bench/workload.h"

namespace attn::cli {

// Where K or V lies in a layer's KV memory, in elements. Ragged K and V are one long page.
struct KvPlacement {
  int64_t offset;
  int64_t extent;
  int64_t page_stride;
  int64_t token_stride;
  int64_t head_stride;
};

// The elements in one layer's part of each tensor, and how its KV memory is divided.
struct LayerGeometry {
  explicit LayerGeometry(const Shape& shape);

  int32_t pages;
  int32_t page_tokens;
  int64_t q_elements;
  int64_t out_elements;
  int64_t kv_elements;
  KvPlacement k;
  KvPlacement v;
};

struct Inputs {
  explicit Inputs(const Shape& shape);

  // The element of a layer's KV memory where one head's row for a key begins.
  [[nodiscard]] int64_t locate(const KvPlacement& part, int32_t request, int32_t position,
                               int32_t kv_head) const;

  const Shape& shape;
  LayerGeometry geometry;
  NormalTensor q;   // All layers, end to end.
  NormalTensor kv;  // Likewise.
  std::vector<int32_t> q_offsets = {0};
  std::vector<int32_t> kv_offsets = {0};  // For ragged K and V.
  std::vector<int32_t> kv_lens;
  int64_t columns = 0;
  std::vector<int32_t> page_table;     // [requests, columns]
  std::vector<int32_t> block_indices;  // [tokens, kv_heads, topk_blocks]
  std::vector<float> sinks;
};

}  // namespace attn::cli
