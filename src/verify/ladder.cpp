#include "src/verify/ladder.h"

#include <algorithm>

namespace attn::test {
namespace {

class Ladder {
 public:
  Ladder(const Target& target, attn_phase phase)
      : gpu_(target.is_gpu()), prefill_(phase == ATTN_PHASE_PREFILL), fp8_(target.fp8()) {}

  std::vector<Case> climb() {
    first_steps();
    scheduling();
    geometry();
    pages();
    layouts();
    types();
    masks();
    long_contexts();
    mla();
    large_heads();
    if (!prefill_) token_lists();
    if (prefill_) head_size_variants();
    return std::move(cases_);
  }

 private:
  // A copy of the base. The reference is good until the next call.
  Case& add(const std::string& name) {
    Case& c = cases_.emplace_back(base_);
    c.name += name;
    c.seed = cases_.size();
    return c;
  }

  // Lengths for a decode kernel, or for a prefill kernel.
  std::vector<Request> either(const std::vector<Request>& decode,
                              const std::vector<Request>& prefill) const {
    return prefill_ ? prefill : decode;
  }

  // Several queries in each request, as masks need.
  std::vector<Request> drafts() const {
    return either({{4, 4}, {3, 130}, {1, 50}, {4, 700}, {2, 1}}, base_.requests);
  }

  // Those with one multiprocessor are neither split nor merged.
  void first_steps() {
    base_.plan.q_heads = prefill_ ? 1 : 4;
    base_.plan.kv_heads = 1;
    base_.plan.page_size = 128;
    base_.plan.causal = 0;
    base_.multiprocessors = 1;
    base_.requests = either({{1, 64}}, {{128, 128}});
    add("one-tile");
    add("one-tile-flat-scores").q = [](Element) { return 0; };
    add("one-tile-flat-values").v = [](Element) { return 1; };
    add("one-key").requests = either({{1, 1}}, {{128, 1}});
    add("part-tile").requests = either({{1, 37}}, {{100, 77}});
    add("two-tiles").requests = either({{1, 128}}, {{128, 256}});
    add("many-tiles").requests = either({{1, 1500}}, {{128, 1500}});
    base_.requests = either({{4, 300}}, {{400, 400}});
    add("more-queries");
    base_.plan.causal = 1;
    add("causal");
    base_.plan.q_heads = prefill_ ? 4 : 8;
    base_.plan.kv_heads = 2;
    base_.requests = either({{1, 300}}, {{200, 300}});
    add("two-kv-heads");
    base_.requests = either({{1, 1},
                             {1, 63},
                             {1, 64},
                             {1, 65},
                             {0, 0},
                             {1, 300},
                             {1, 0},
                             {1, 1000},
                             {1, 129},
                             {1, 2500}},
                            {{130, 130}, {257, 400}, {0, 9}, {64, 1100}, {70, 40}});
    add("batch-in-one-block");
  }

  void scheduling() {
    base_.multiprocessors = 132;
    add("split").requests = either({{1, 4000}}, {{40, 6000}});
    add("batch");
    add("batch-in-five-blocks").multiprocessors = 5;
    add("more-queries-split").requests =
        either({{4, 4}, {3, 130}, {2, 3000}}, {{17, 3000}, {200, 900}});
    add("sixteen-queries").requests = {{16, 16}, {9, 700}, {1, 90}, {13, 1500}};
    add("mixed").requests = {{1, 900}, {150, 150}, {1, 30}, {4, 2000}, {90, 700}, {1, 1}};
    add("batch-invariant").plan.batch_invariant = 1;
    Random random(1);
    Case& crowd = add("many-requests");
    crowd.requests.resize(prefill_ ? 150 : 1100);
    for (Request& request : crowd.requests) {
      request.q_len = prefill_ ? random.between(17, 60) : 1;
      request.kv_len = request.q_len + random.length(gpu_ ? 200 : 40);
    }
    add("long").requests =
        either({{1, gpu_ ? 65537 : 16385}}, {{gpu_ ? 4100 : 900, gpu_ ? 4100 : 900}});
  }

  void geometry() {
    for (const int32_t group : {1, 3, 5, 7, 8, 16, 40}) {
      Case& c = add(std::format("group-{}", group));
      c.plan.kv_heads = group == 1 ? 5 : (group < 8 ? 2 : 1);
      c.plan.q_heads = group * c.plan.kv_heads;
      c.requests = either({{1, 200}, {4, 900}, {1, 70}}, {{70, 70}, {50, 400}});
    }
    for (const int32_t dim : {64, 256, 8, 32, 72, 80, 96, 160, 248}) {
      add(std::format("dim-{}", dim)).plan.dim_qk = dim;
    }
  }

  void pages() {
    for (const int32_t size : {0, 256, 64, 16, 24, 5, 1}) {
      add(size == 0 ? "ragged" : std::format("page-{}", size)).plan.page_size = size;
    }
    base_.plan.page_size = 0;
    add("ragged-offsets").layout.ragged = Ragged::kOffsets;
    add("ragged-gaps").layout.ragged = Ragged::kBoth;
    add("ragged-head-major").layout.kv = KvLayout::kHnd;
    base_.plan.page_size = 16;
  }

  void layouts() {
    add("hnd").layout.kv = KvLayout::kHnd;
    add("packed-rows").layout.kv = KvLayout::kPackedRows;
    add("interleaved").layout.kv = KvLayout::kInterleaved;
    add("table-csr").layout.table = Table::kCsr;
    add("table-rows-int64").layout = {.table = Table::kRows, .index_dtype = ATTN_DTYPE_I64};
    add("sliced-q-and-out").layout = {.q = Order::kSlice, .out = Order::kSlice};
    add("head-major-q-and-out").layout = {.q = Order::kHeadMajor, .out = Order::kHeadMajor};
    add("padding").layout = {.rows_before = 3, .rows_after = 20};
    add("no-lse").layout.lse = false;
  }

  void types() {
    add("f16").plan.q_dtype = ATTN_DTYPE_F16;
    add("f32-out").plan.out_dtype = ATTN_DTYPE_F32;
    add("fp8-out").plan.out_dtype = fp8_;
    if (!gpu_) add("f32").plan.q_dtype = ATTN_DTYPE_F32;
    const Case plain = base_;
    for (const bool fp8_q : {false, true}) {
      base_ = plain;
      base_.name = fp8_q ? "fp8-q-and-kv" : "fp8-kv";
      base_.plan.kv_dtype = fp8_;
      base_.plan.q_dtype = fp8_q ? fp8_ : ATTN_DTYPE_BF16;
      add("");
      add("-per-head").layout.scaling = Scaling::kPerHead;
      add("-unscaled").layout.scaling = Scaling::kNone;
      add("-dim-64").plan.dim_qk = 64;
      add("-dim-256").plan.dim_qk = 256;
      add("-dim-80").plan.dim_qk = 80;
      add("-ragged").plan.page_size = 0;
      add("-page-1").plan.page_size = 1;
      add("-window").plan.window = 100;
      if (fp8_q) add("-fp8-out").plan.out_dtype = fp8_;
      if (!fp8_q) add("-f16").plan.q_dtype = ATTN_DTYPE_F16;
    }
    base_ = plain;
  }

  void masks() {
    const Case plain = base_;
    add("sinks").sinks = ATTN_DTYPE_F32;
    base_.requests = drafts();
    add("not-causal").plan.causal = 0;
    for (const int32_t window : {1, 100, 513})
      add(std::format("window-{}", window)).plan.window = window;
    Case& oss = add("window-128-sinks-dim-64");
    oss.plan.q_heads = 16;
    oss.plan.dim_qk = 64;
    oss.plan.window = 128;
    oss.sinks = ATTN_DTYPE_BF16;
    attn_plan_desc& encoder = add("two-sided-window").plan;
    encoder.causal = 0;
    encoder.window = 70;
    encoder.window_right = 2;
    add("chunks").plan.chunk_size = 116;
    add("softcap").plan.softcap = 1.5;
    add("alibi").plan.alibi = 1;

    Case& spans = add("spans");
    spans.plan.spans = 1;
    spans.plan.window = 20;
    for (Request& request : spans.requests) {
      request.spans = {
          {request.kv_len / 2, request.kv_len - std::min(request.q_len, request.kv_len) / 3}};
    }
    base_.plan.max_tree_len = 70;
    base_.requests = either({{4, 4, 4}, {3, 200, 40}, {2, 90}, {4, 900, 4}},
                            {{40, 40, 40}, {64, 300, 70}, {90, 200}});
    add("tree");
    base_.plan.window = 30;
    base_.plan.alibi = 1;
    add("tree-depths");
    add("tree-positions").tree_positions = true;
    base_ = plain;
  }

  void long_contexts() {
    const Case plain = base_;
    for (const int32_t interleave : {1, 64}) {
      attn_plan_desc& plan = add(std::format("rank-1-of-3-by-{}", interleave)).plan;
      plan.cp_size = 3;
      plan.cp_rank = 1;
      plan.cp_interleave = interleave;
    }
    base_.plan.shared_prefixes = 1;
    base_.requests = {{1, 700}, {1, 641}, {2, 900}, {1, 660}, {1, 300}, {3, 200}, {1, 50}};
    base_.prefixes = {{4, 640}, {0, 0}, {2, 160}};
    add("shared-prefixes");

    base_ = plain;
    base_.name = "sparse";
    base_.plan.q_heads = 32;
    base_.plan.page_size = 128;
    base_.plan.top_k = 4;
    base_.requests = {{1, 3000}, {4, 1100}, {1, 130}, {3, 3}};
    if (!prefill_) {
      add("");
      add("-in-one-block").multiprocessors = 1;
      add("-long-query").requests = {{70, 900}};
      attn_plan_desc& small = add("-small-pages").plan;
      small.page_size = 8;
      small.block_size = 24;
      base_.plan.kv_dtype = fp8_;
      base_.layout.kv = KvLayout::kPackedRows;
      add("-fp8-kv");
      add("-fp8-q").plan.q_dtype = fp8_;
    } else if (gpu_) {
      base_.requests = {{128, 128}};
      add("-one-block").plan.top_k = 1;
      base_.requests = {{300, 3000}, {4, 1100}, {130, 130}};
      add("");
      add("-fp8-kv").plan.kv_dtype = fp8_;
      base_.plan.block_size = 128;
      add("-small-pages").plan.page_size = 8;
    }
    base_ = plain;
  }

  void mla() {
    const Case plain = base_;
    use_mla_prefill(base_);
    add("dim-192-128");
    add("dim-192-128-in-parts").layout.rope_dim = 64;

    base_ = plain;
    base_.name = "mla";
    base_.plan.page_size = 64;
    for (const int32_t heads : {128, 16}) {
      use_mla(base_, heads);
      base_.multiprocessors = 1;
      base_.requests = either({{1, 64}}, {{20, 64}});
      add(std::format("-{}-one-tile", heads));
      base_.requests = either({{1, 1}, {1, 200}, {0, 0}, {1, 700}}, {{20, 20}, {17, 100}});
      add(std::format("-{}-in-one-block", heads));
      base_.multiprocessors = 132;
      add(std::format("-{}", heads));
      add(std::format("-{}-more-queries", heads)).requests = {{4, 4}, {2, 300}, {3, 129}};
      add(std::format("-{}-fp8-kv", heads)).plan.kv_dtype = fp8_;
    }
    for (const int32_t heads : {8, 32, 64}) add(std::format("-{}", heads)).plan.q_heads = heads;
    for (const int32_t size : {16, 1}) add(std::format("-page-{}", size)).plan.page_size = size;
    add("-ragged").plan.page_size = 0;
    add("-f16").plan.q_dtype = ATTN_DTYPE_F16;
    add("-q-in-parts").layout.rope_dim = 64;
    add("-window").plan.window = 100;

    base_.plan.kv_dtype = fp8_;
    for (const attn_dtype type : {int{ATTN_DTYPE_BF16}, int{ATTN_DTYPE_F16}, fp8_}) {
      base_.name = std::format("mla-fp8-kv-{}-q", ref_dtype_name(type));
      base_.plan.q_dtype = type;
      for (const int32_t size : {16, 5, 0}) {
        add(size == 0 ? "-ragged" : std::format("-page-{}", size)).plan.page_size = size;
      }
      Case& parts = add("-ragged-in-parts");
      parts.plan.page_size = 0;
      parts.layout.rope_dim = 64;
    }
    base_ = plain;
  }

  // Gemma 4's full layers, and the MLA of Mistral Small 4 and GLM-5.
  void large_heads() {
    const Case plain = base_;
    base_.name = "dim-512";
    base_.plan.dim_qk = 512;
    base_.plan.kv_heads = 2;
    base_.plan.q_heads = 16;
    base_.requests = either({{1, 1}, {2, 200}, {1, 700}}, {{40, 40}, {17, 150}});
    add("");
    add("-in-one-block").multiprocessors = 1;
    add("-f16").plan.q_dtype = ATTN_DTYPE_F16;
    add("-fp8-kv").plan.kv_dtype = fp8_;
    add("-fp8-q").plan.q_dtype = fp8_;
    add("-spans").plan.spans = 1;
    add("-page-5").plan.page_size = 5;
    add("-q-in-parts").layout.rope_dim = 64;
    add("-group-3").plan.q_heads = 6;
    add("-dim-384").plan.dim_qk = 384;
    Case& parts = add("-ragged-in-parts");
    parts.plan.page_size = 0;
    parts.layout.rope_dim = 64;
    for (const int32_t dim : {320, 512}) {
      base_.name = std::format("mla-dim-{}", dim);
      use_mla(base_, 32, dim);
      add("");
      add("-fp8-kv").plan.kv_dtype = fp8_;
      add("-page-1").plan.page_size = 1;
      add("-q-in-parts").layout.rope_dim = 64;
    }
    base_ = plain;
    use_mla_prefill(base_);
    base_.plan.dim_qk = base_.plan.dim_v = 256;
    add("dim-256-256-in-parts").layout.rope_dim = 64;
    base_ = plain;
  }

  // DeepSeek V3.2 and GLM-5 list single keys.
  void token_lists() {
    const Case plain = base_;
    base_.plan.block_size = 1;
    base_.plan.top_k = 200;
    base_.requests = {{1, 900}, {2, 150}, {0, 0}, {3, 3}};
    add("token-lists");
    base_.plan.page_size = 64;
    const std::pair<attn_dtype, attn_row_format> kinds[] = {{ATTN_DTYPE_BF16, ATTN_ROW_PLAIN},
                                                            {fp8_, ATTN_ROW_PLAIN},
                                                            {ATTN_DTYPE_E4M3, ATTN_ROW_PACKED_656},
                                                            {ATTN_DTYPE_E4M3, ATTN_ROW_PACKED_584}};
    for (const auto& [type, format] : kinds) {
      base_.name = format == ATTN_ROW_PLAIN ? std::format("mla-lists-{}", ref_dtype_name(type))
                                            : std::format("mla-lists-{}", format);
      use_mla(base_, 64, format == ATTN_ROW_PACKED_584 ? 512 : 576);
      base_.plan.kv_dtype = type;
      base_.plan.row_format = format;
      if (format != ATTN_ROW_PLAIN) add("-dense").plan.top_k = 0;
      add("");
      add("-in-one-block").multiprocessors = 1;
      add("-no-padding").block_padding = 0;
      add("-all-padding").block_padding = 1;
      add("-long-query").requests = {{gpu_ ? 300 : 9, 400}};
      for (const int32_t heads : {8, 128}) add(std::format("-{}", heads)).plan.q_heads = heads;
      for (const int32_t size : {1, 5}) add(std::format("-page-{}", size)).plan.page_size = size;
      add("-sinks").sinks = ATTN_DTYPE_F32;
      add("-q-in-parts").layout.rope_dim = 64;
      use_mla(add("-dim-512"), 32, 512);
      attn_plan_desc& rank = add("-rank-1-of-2").plan;
      rank.cp_size = 2;
      rank.cp_rank = 1;
    }
    base_ = plain;
  }

  // A prefill kernel may have code of its own for each of these, at each head size.
  void head_size_variants() {
    base_.requests = {{130, 130}, {40, 400}};
    for (const attn_dtype type : {ATTN_DTYPE_BF16, ATTN_DTYPE_F16}) {
      for (const int32_t dim : {64, 72, 80, 96, 128, 192, 256}) {
        base_.name = std::format("{}-dim-{}", ref_dtype_name(type), dim);
        base_.plan.q_dtype = type;
        base_.plan.dim_qk = dim;
        base_.plan.dim_v = dim == 192 ? 128 : dim;
        base_.plan.scale = dim == 192 ? 0.0722F : 0;
        add("-plain");
        add("-softcap").plan.softcap = 1.5;
        add("-page-5").plan.page_size = 5;
        if (dim <= 80) add("-short-queries").requests = {{32, 32}, {17, 400}};
        if (dim == 128 || dim == 192) add("-short-window").plan.window = 90;
      }
    }
  }

  bool gpu_;
  bool prefill_;
  attn_dtype fp8_;
  Case base_;
  std::vector<Case> cases_;
};

}  // namespace

std::vector<Case> ladder(const Target& target, attn_phase phase) {
  return Ladder(target, phase).climb();
}

}  // namespace attn::test
