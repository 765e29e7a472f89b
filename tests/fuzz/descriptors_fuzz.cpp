// Changes the numbers in a valid set of the API's structs, and makes every call with them. Pointers
// and extents stay true, so whatever the library accepts must stay inside its buffers.
#include <array>

#include "tests/fuzz/fuzz.h"

namespace attn::fuzz {
namespace {

// Bytes 2i and 2i + 1 of the input name a field and its new value.
class Edits {
 public:
  Edits(const uint8_t* data, size_t size) {
    for (size_t i = 0; i + 1 < size; i += 2) codes_[data[i]] = data[i + 1];
  }

  template <class... Fields>
  void apply(Fields&... fields) {
    (edit(fields), ...);
  }

 private:
  // Small numbers, and those around each power of two. A float takes their bits.
  template <class T>
  void edit(T& field) {
    const uint64_t code = codes_.at(next_++);
    if (code == 0) return;
    const uint64_t power = uint64_t{1} << (sizeof(T) == 4 ? code % 32 : code % 32 * 2 + 1);
    const std::array values = {code - 1,  code - 1, power,     power - 1,
                               power + 1, -power,   3 * power, 8 * (code % 32)};
    std::memcpy(&field, &values[code / 32], sizeof field);
  }

  std::array<uint8_t, 256> codes_{};
  size_t next_ = 0;
};

#define ATTN_STRIDES(args, x) (args).x##_token_stride, (args).x##_head_stride
#define ATTN_GIVE(args, x, values) give((args).x, (args).x##_bytes, values)

class Calls {
 public:
  explicit Calls(const Edits& edits) : edits_(edits) {}

  void make_all() {
    describe_cache();
    describe_plan();
    const auto cache = make_cache(cache_);
    const auto plan = make_plan(cpu(), plan_);
    static const std::array gpus = {named_backend("sm_80"), named_backend("sm_90"),
                                    named_backend("gfx942")};
    for (const attn_backend* backend : gpus) explain_all(backend, plan_);
    move_tokens(cache.get());
    merge();
    step(plan.get(), cache.get());
  }

 private:
  inline static const std::vector<int32_t> kValues = std::vector<int32_t>(512);
  inline static const std::vector<int32_t> kIndices = {0, 1, 3, 2};

  static attn_backend* named_backend(const char* architecture) {
    const attn_backend_desc desc{
        .struct_size = sizeof desc, .architecture = architecture, .profile = ""};
    attn_backend* backend = nullptr;
    succeeded(attn_backend_create(&desc, &backend));
    return backend;
  }

  template <class T>
  void give(T*& field, uint64_t& bytes, const std::vector<int32_t>& values) {
    bytes = values.size() * sizeof(int32_t);
    field = static_cast<T*>(memory_.place(values.data(), bytes));
  }

  void describe_cache() {
    auto& c = cache_ = {sizeof cache_, ATTN_DTYPE_BF16, 4, 4, 2, 8};
    ATTN_GIVE(c, k, kValues);
    ATTN_GIVE(c, v, kValues);
    edits_.apply(c.dtype, c.num_pages, c.page_size, c.kv_heads, c.dim_qk, c.dim_v, c.row_format,
                 c.k_page_stride, ATTN_STRIDES(c, k), c.v_page_stride, ATTN_STRIDES(c, v));
    table_ = {.struct_size = sizeof table_, .columns = 2};
    ATTN_GIVE(table_, pages, kIndices);
    edits_.apply(table_.pages_dtype, table_.columns, table_.row_stride);
  }

  void describe_plan() {
    auto& p = plan_ = {.struct_size = sizeof plan_,
                       .q_heads = 4,
                       .kv_heads = 2,
                       .dim_qk = 8,
                       .page_size = 4,
                       .max_requests = 2,
                       .max_tokens = 4,
                       .max_kv_len = 8};
    edits_.apply(p.q_heads, p.kv_heads, p.dim_qk, p.dim_v, p.q_dtype, p.kv_dtype, p.out_dtype,
                 p.page_size, p.max_requests, p.max_tokens, p.max_query_len, p.max_kv_len, p.scale,
                 p.softcap, p.alibi, p.causal, p.window, p.window_right, p.chunk_size,
                 p.max_tree_len, p.spans, p.top_k, p.block_size, p.shared_prefixes,
                 p.batch_invariant, p.cp_size, p.cp_rank, p.cp_interleave, p.decode_workers,
                 p.split_keys, p.v_in_k, p.row_format, p.index_lens, p.indices_are_slots,
                 p.extra_ratio, p.extra_page_size);
  }

  void move_tokens(const attn_cache* cache) {
    attn_write_args w{.struct_size = sizeof w,
                      .num_tokens = 2,
                      .rotary = ATTN_ROTARY_HALVES,
                      .q_heads = 4,
                      .k_norm = ATTN_NORM_WEIGHT};
    ATTN_GIVE(w, k, kValues);
    ATTN_GIVE(w, v, kValues);
    ATTN_GIVE(w, cos_sin, kValues);
    ATTN_GIVE(w, q, kValues);
    ATTN_GIVE(w, slots, kIndices);
    ATTN_GIVE(w, positions, kIndices);
    ATTN_GIVE(w, k_norm_weight, kValues);
    edits_.apply(w.dtype, w.num_tokens, w.slots_dtype, ATTN_STRIDES(w, k), ATTN_STRIDES(w, v),
                 ATTN_STRIDES(w, q), w.rope_dim, w.rotary, w.rotary_dim, w.rotary_offset,
                 w.cos_sin_dtype, w.positions_dtype, w.q_heads, w.q_norm, w.k_norm, w.v_norm,
                 w.norm_weight_dtype, w.norm_eps, w.k_norm_dim, w.mrope_sections[0],
                 w.mrope_sections[1], w.mrope_sections[2], w.mrope_interleaved,
                 w.positions_axis_stride);
    succeeded(attn_cache_write(cache, &w, nullptr));

    attn_gather_args g{
        .struct_size = sizeof g, .num_requests = 2, .num_tokens = 3, .page_table = &table_};
    ATTN_GIVE(g, offsets, kIndices);
    ATTN_GIVE(g, starts, kIndices);
    ATTN_GIVE(g, k, kValues);
    ATTN_GIVE(g, v, kValues);
    edits_.apply(g.dtype, g.num_requests, g.num_tokens, g.offsets_dtype, g.starts_dtype,
                 ATTN_STRIDES(g, k), ATTN_STRIDES(g, v));
    succeeded(attn_cache_gather(cache, &g, nullptr));

    attn_copy_args c{.struct_size = sizeof c, .num_pairs = 1};
    ATTN_GIVE(c, sources, kIndices);
    ATTN_GIVE(c, destinations, std::vector({2, 2}));
    edits_.apply(c.num_pairs, c.whole_pages, c.index_dtype);
    succeeded(attn_cache_copy(cache, &c, nullptr));
  }

  void merge() {
    attn_partial p{.struct_size = sizeof p};
    ATTN_GIVE(p, out, kValues);
    ATTN_GIVE(p, lse, kValues);
    attn_merge_args m{sizeof m, 1, &p, 3, 4, 8};
    ATTN_GIVE(m, out, kValues);
    ATTN_GIVE(m, lse, kValues);
    ATTN_GIVE(m, sinks, kIndices);
    edits_.apply(p.dtype, ATTN_STRIDES(p, out), ATTN_STRIDES(p, lse), m.num_tokens, m.heads, m.dim,
                 m.out_dtype, ATTN_STRIDES(m, out), ATTN_STRIDES(m, lse), m.sinks_dtype);
    succeeded(attn_merge(cpu(), &m, nullptr));
  }

  void step(const attn_plan* plan, const attn_cache* cache) {
    attn_run_args a{.struct_size = sizeof a, .num_tokens = 4};
    if (!succeeded(attn_plan_workspace_size(plan, &a.workspace_bytes))) return;
    if (int64_t{plan_.top_k} * plan_.block_size > (1 << 16) || plan_.top_k > 64) return;  // Slow.
    a.workspace = memory_.place(nullptr, a.workspace_bytes);
    attn_batch b{.struct_size = sizeof b, .num_requests = 2};
    ATTN_GIVE(b, q_offsets, kIndices);
    ATTN_GIVE(b, kv_lens, std::vector({7, 5}));
    if (plan_.max_tree_len != 0) ATTN_GIVE(b, tree_mask, kIndices);
    ATTN_GIVE(b, prefix_offsets, kIndices);
    ATTN_GIVE(b, prefix_lens, kIndices);
    edits_.apply(b.num_requests, b.q_offsets_dtype, b.kv_lens_dtype, b.num_prefixes);
    succeeded(attn_schedule(plan, &b, a.workspace, a.workspace_bytes, nullptr));

    ATTN_GIVE(a, q, kValues);
    ATTN_GIVE(a, out, kValues);
    ATTN_GIVE(a, lse, kValues);
    ATTN_GIVE(a, sinks, kIndices);
    if (plan_.alibi != 0) ATTN_GIVE(a, alibi_slopes, kIndices);
    if (plan_.top_k != 0) ATTN_GIVE(a, block_indices, kValues);
    if (plan_.page_size != 0) {
      a.page_table = &table_;
    } else {
      cache = nullptr;
      a.kv_tokens = 12;
      ATTN_GIVE(a, k, kValues);
      ATTN_GIVE(a, v, kValues);
    }
    edits_.apply(a.num_tokens, a.kv_tokens, a.rope_dim, a.sinks_dtype, a.keep_padding,
                 ATTN_STRIDES(a, q), ATTN_STRIDES(a, out), ATTN_STRIDES(a, lse), ATTN_STRIDES(a, k),
                 ATTN_STRIDES(a, v), ATTN_STRIDES(a, block_indices));
    if (a.rope_dim != 0) ATTN_GIVE(a, q_rope, kValues);
    succeeded(attn_run(plan, cache, &a, nullptr));
  }

  Edits edits_;
  Memory memory_;
  attn_cache_desc cache_{};
  attn_page_table table_{};
  attn_plan_desc plan_{};
};

}  // namespace
}  // namespace attn::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace attn::fuzz;
  try {
    Calls(Edits(data, size)).make_all();
  } catch (const Memory::TooLarge&) {
    return -1;  // Keeps it out of the corpus.
  }
  return 0;
}
