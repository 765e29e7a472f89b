#include "src/capture/capture.h"

#include <array>
#include <cstring>
#include <map>

#include "kernels/common/convert.h"
#include "src/capture/metadata.h"
#include "src/core/operands.h"

namespace attn {
namespace {

using formats::CaptureT;
using formats::TensorT;

static_assert(sizeof(attn_batch) == 192 && sizeof(attn_run_args) == 456 &&
                  sizeof(attn_cache_desc) == 152 && sizeof(attn_page_table) == 80,
              "A capture must hold every argument: record the new one, then update its size here.");

constexpr std::array<int32_t, 1> kOnlyPage = {0};

Pages one_page(const Rows& rows) { return {rows.data, 0, rows.token_stride, rows.head_stride}; }

using Views = std::map<const TensorT*, Pages>;

// Records all but the data of the call's tensors, and returns where that lies.
Views describe_tensors(DeviceReader& reader, const RunParams& run, CaptureT& c) {
  Views views;
  const auto describe = [&](const Pages& view, int32_t width, Scales scales = {},
                            int32_t heads = 0) {
    auto tensor = std::make_unique<TensorT>();
    tensor->width = width;
    tensor->scales = reader.array(scales.data, scales.step == 0 ? 1 : heads);
    tensor->original_page_stride = view.page_stride;
    tensor->original_token_stride = view.token_stride;
    tensor->original_head_stride = view.head_stride;
    views[tensor.get()] = view;
    return tensor;
  };
  const Problem& p = run.problem;
  const KvView& kv = run.kv;
  c.q = describe(one_page(run.q), run.q_dim, run.q_scale, p.q_heads);
  if (run.q_rope) c.q_rope = describe(one_page(run.q_rope), p.dim_qk - run.q_dim);
  const auto describe_k = [&](KvView keys) {
    if (p.packed()) keys.k.token_stride = p.row_format;  // Its pages are recorded byte for byte.
    return describe(keys.k, p.packed() ? p.row_format : keys.k_dim, keys.k_scale, p.kv_heads);
  };
  c.k = describe_k(kv);
  if (p.has_extra) c.extra_k = describe_k(run.extra_kv);
  if (kv.k_rope) c.k_rope = describe(kv.k_rope, p.dim_qk - kv.k_dim);
  const bool has_v = !v_in_k(kv) || p.dim_v > kv.k_dim;  // Empty tensors may both be NULL.
  c.v = describe(kv.v, has_v ? p.dim_v : 0, kv.v_scale, p.kv_heads);
  c.out = describe(one_page(run.out.values), p.dim_v, run.out.scale, p.q_heads);
  if (run.out.lse) c.lse = describe(one_page(run.out.lse), 1);
  if (views.size() == tensors_of(c).size()) return views;
  fail(ATTN_ERROR_INTERNAL, "tensors_of lacks a tensor of the capture");
}

void record_data(DeviceReader& reader, const Views& views, CaptureT& c) {
  for (const formats::ShapedTensor& shaped : tensors_of(c)) reader.reserve(shaped.bytes());
  for (const formats::ShapedTensor& shaped : tensors_of(c)) {
    const auto tokens =
        static_cast<int32_t>(shaped.pages != nullptr ? shaped.page_size : shaped.tokens);
    using Ids = std::span<const int32_t>;
    shaped.tensor->data = reader.pages(
        views.at(shaped.tensor), {tokens, shaped.heads, shaped.tensor->width, shaped.dtype},
        shaped.pages != nullptr ? Ids(shaped.pages->original_ids) : Ids(kOnlyPage));
  }
  c.has_tensors = true;
}

void record_score_arrays(DeviceReader& reader, const RunParams& run, CaptureT& c) {
  const Problem& p = run.problem;
  c.alibi_slopes = reader.array(run.alibi_slopes, p.q_heads);
  if (const Sinks& sinks = run.out.sinks; sinks.data != nullptr) {
    const std::vector<char> stored =
        reader.array(static_cast<const char*>(sinks.data), p.q_heads * dtype_bytes(sinks.dtype));
    c.sinks_dtype = static_cast<formats::Dtype>(sinks.dtype);
    for (int32_t head = 0; head < p.q_heads; ++head) {
      c.sinks.push_back(load_value(stored.data(), sinks.dtype, head));
    }
  }
  const auto lists = [&](const Rows& rows, int32_t width) {
    if (!rows || run.num_tokens == 0) return std::vector<int32_t>();
    const uint64_t count = uint64_t{1} * run.num_tokens * p.kv_heads * width;
    reader.reserve(count * sizeof(int32_t));
    const std::vector<uint8_t> packed = reader.pages(
        one_page(rows), {run.num_tokens, p.kv_heads, width, ATTN_DTYPE_I32}, kOnlyPage);
    std::vector<int32_t> values(count);
    std::memcpy(values.data(), packed.data(), packed.size());
    return values;
  };
  c.block_indices = lists(run.block_indices, p.top_k);
  c.index_lens = lists(run.index_lens, 1);
}

}  // namespace

void capture(const AttentionPlan& plan, const Caches& caches, const attn_batch& batch,
             const attn_run_args& args, const attn_capture_desc& desc, void* stream) {
  require(desc.path != nullptr && *desc.path != '\0', "path is NULL or empty");
  const bool with_tensors = switch_field("tensors", desc.tensors);
  const RunParams run = plan.checked(caches, args);
  const ScheduleParams schedule = plan.checked(batch, args.workspace, args.workspace_bytes);
  formats::require_writable(desc.path);

  CaptureT c;
  const Problem& problem = run.problem;
  const bool fits_format_1 =
      !problem.packed() && !problem.index_lens && !problem.indices_are_slots && !problem.has_extra;
  c.format_version = fits_format_1 ? 1 : formats::kFormatVersion;
  c.origin = formats::origin_of(plan.backend().info());
  c.plan = formats::plan_of(plan.desc());
  c.choice = formats::choice_of(plan.desc());
  c.num_tokens = run.num_tokens;
  c.kv_tokens = run.problem.paged ? 0 : run.kv.page_tokens;
  c.keep_padding = run.keep_padding;

  DeviceReader reader(plan.backend().executor(), stream);
  c.batch = record_batch(reader, schedule, run.num_tokens);
  if (run.status != nullptr) c.status = reader.array(run.status, 1)[0];
  record_score_arrays(reader, run, c);
  if (run.problem.paged) record_pages(reader, run, c);
  const Views views = describe_tensors(reader, run, c);
  if (with_tensors) record_data(reader, views, c);
  formats::write_capture(c, desc.path);
}

}  // namespace attn
