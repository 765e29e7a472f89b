// A compact description of one attention problem: its plan, its layout in memory and its batch.
#pragma once

#include "src/verify/tensor.h"

#include <array>

namespace attn::test {

struct Request {
  int32_t q_len = 0;
  int32_t kv_len = 0;
  int32_t tree_len = 0;
  std::vector<std::array<int32_t, 2>> spans;
  uint64_t seed = 0;  // Of its data. 0: from the case's seed and its place in the batch.

  bool operator==(const Request&) const = default;
};

// The next `requests` requests share the pages of their first `keys` keys.
struct Prefix {
  int32_t requests = 0;
  int32_t keys = 0;
};

enum class KvLayout : uint8_t {
  kNhd,
  kHnd,
  kPackedRows,   // HND, with K then V in each row.
  kInterleaved,  // A page holds K, V and another layer.
  kVInK
};

enum class Table : uint8_t { kDense, kRows, kCsr };

// How a batch gives the lengths of ragged K and V. With both, there are gaps between requests.
enum class Ragged : uint8_t { kLens, kOffsets, kBoth };

struct Layout {
  KvLayout kv = KvLayout::kNhd;
  Table table = Table::kDense;
  Ragged ragged = Ragged::kLens;
  attn_dtype index_dtype = ATTN_DTYPE_I32;
  Order q = Order::kPacked;
  Order out = Order::kPacked;  // Also of the LSE and the block indices.
  bool lse = true;
  int32_t rope_dim = 0;                   // Above 0, Q and ragged K come in two parts.
  Scaling scaling = Scaling::kPerTensor;  // Of FP8 tensors.
  int32_t rows_before = 0;
  int32_t rows_after = 0;
  bool keep_padding = false;
  int32_t spare_pages = 2;
  int32_t columns = 1;  // Of the page table, unless a request needs more.
};

// A real value of Q, by query of the request, or of K or V, by position.
struct Element {
  int32_t request;
  int32_t token;
  int32_t head;
  int32_t d;
};
using Values = std::function<double(Element)>;

struct Case {
  std::string name;
  // Capacities left at 0 fit the requests exactly.
  attn_plan_desc plan = {.struct_size = sizeof(attn_plan_desc),
                         .q_heads = 4,
                         .kv_heads = 2,
                         .dim_qk = 128,
                         .page_size = 16,
                         .causal = 1};
  Layout layout;
  std::vector<Request> requests;
  std::vector<Prefix> prefixes;  // The batch mentions them only if the plan has shared_prefixes.

  attn_dtype sinks = ATTN_DTYPE_DEFAULT;  // DEFAULT: none.
  bool tree_positions = false;
  double block_padding = 0.1;  // How often a selected block is replaced by -1.
  int32_t multiprocessors = 0;
  uint64_t seed = 1;
  // Above 0, the case is for timing: Q, K, V and the output have this many layers, and lie only on
  // the device. All of Q, K and V is random, and no selected block is masked.
  int32_t layers = 0;

  // Each is normal and random unless given.
  Values q;
  Values k;
  Values v;
};

// Absorbed multi-head latent attention, and the prefill that goes with it.
void use_mla(Case& c, int32_t heads, int32_t dim_qk = 576);
void use_mla_prefill(Case& c);

// A plan with an extra cache is stored as two plans would be: one with its window, and one that has
// the extra cache's entries for keys.
attn_plan_desc window_part(attn_plan_desc plan);
attn_plan_desc extra_part(attn_plan_desc plan);

// The case's plan as the library is to be given it: with capacities, but no other default.
attn_plan_desc plan_desc_of(const Case& c);

// The keys [begin, end) that causality, windows and chunks leave to one of a request's queries.
struct KeyRange {
  int32_t begin;
  int32_t end;
};
KeyRange visible_keys(const attn_plan_desc& plan, const Request& request, int32_t query);

// The whole case, on indented lines.
std::string describe(const Case& c);

}  // namespace attn::test
