// An indexer's plan, keys and batch, built from a short description.
#pragma once

#include "src/verify/kv_store.h"
#include "src/verify/placement.h"

namespace attn::test {

struct SelectCase {
  std::string name;
  // Capacities left at 0 fit the requests exactly.
  attn_select_desc plan = {.struct_size = sizeof(attn_select_desc),
                           .q_heads = 32,
                           .dim = 128,
                           .row_format = ATTN_ROW_PACKED_132,
                           .page_size = 64,
                           .top_k = 48};
  Layout layout;  // Its table, index type, orders and rows of padding.
  std::vector<Request> requests;
  bool index_lens = false;  // Whether the call asks for them.
  int32_t multiprocessors = 0;
  uint64_t seed = 1;
  Values k;  // Normal, in rows of several sizes, unless given.
  // Above 0, the case is for timing: the keys are random, have this many layers, and lie only on
  // the device.
  int32_t layers = 0;
};

// As MiniMax M3 has it, with smaller blocks.
void use_block_scores(SelectCase& c);

// A seeded case, of a size that suits the target.
SelectCase random_select_case(const Target& target, uint64_t seed);

class Indexer {
 public:
  Indexer(Target& target, const SelectCase& c);

  // Puts another batch into the same memory. It may have no more requests, tokens or keys.
  void load(std::vector<Request> requests);

  attn_status schedule(void* stream) const;
  attn_status select(void* stream) const;
  void download() const;
  void step() const;  // All three.

  // The entries of the cache that a request of this length has.
  int32_t keys_of(int32_t kv_len) const { return kv_len / std::max(desc.ratio, 1); }
  int32_t slot(int32_t request, int32_t key) const {
    return pages[request][key / desc.page_size] * desc.page_size + key % desc.page_size;
  }

  Target& target;
  SelectCase spec;
  std::shared_ptr<attn_plan> plan;
  attn_select_desc desc;  // With no default left.
  KvStore kv;
  Tensor q;
  Tensor weights;
  Tensor indices;
  Tensor index_lens;
  Array q_offsets;
  Array kv_lens;
  PageTable table;
  std::vector<std::vector<int32_t>> pages;  // Of each request.
  Array workspace;
  StatusRecord status;
  attn_batch batch = sized<attn_batch>();
  attn_select_args args = sized<attn_select_args>();

 private:
  void fill_keys(int32_t request, Random& random) const;
};

// Says which downloaded lists differ from float64's, beyond swaps within rounding. Empty if none.
// With `rows`, it judges only those tokens.
std::string wrong_lists(const Indexer& indexer, int32_t skipped_request = -1,
                        const std::vector<int32_t>& rows = {});

}  // namespace attn::test
