#include "src/capture/capture.h"

#include <array>
#include <cstring>

#include "kernels/common/convert.h"
#include "src/base/run_arrays.h"
#include "src/capture/metadata.h"
#include "src/capture/tensors.h"
#include "src/core/operands.h"

namespace attn {
namespace {

using formats::CaptureT;

static_assert(sizeof(attn_batch) == 192 && run_args_bytes_outside_the_table() == 376 &&
                  sizeof(attn_cache_desc) == 152 && sizeof(attn_page_table) == 80,
              "A capture must hold every argument. Give the new one a row in run_arrays.h, or "
              "record it here and update its size.");

constexpr std::array<int32_t, 1> kOnlyPage = {0};

void describe_tensors(TensorRecorder& tensors, const RunParams& run, CaptureT& c) {
  const Problem& p = run.problem;
  const KvView& kv = run.kv;
  c.q = tensors.describe(one_page(run.q), run.q_dim, run.q_scale, p.q_heads);
  if (run.q_rope) c.q_rope = tensors.describe(one_page(run.q_rope), p.dim_qk - run.q_dim);
  const auto describe_k = [&](KvView keys) {
    if (p.packed()) keys.k.token_stride = p.row_format;  // Its pages are recorded byte for byte.
    return tensors.describe(keys.k, p.packed() ? p.row_format : keys.k_dim, keys.k_scale,
                            p.kv_heads);
  };
  c.k = describe_k(kv);
  if (p.has_extra) c.extra_k = describe_k(run.extra_kv);
  if (kv.k_rope) c.k_rope = tensors.describe(kv.k_rope, p.dim_qk - kv.k_dim);
  const bool has_v = !v_in_k(kv) || p.dim_v > kv.k_dim;  // Empty tensors may both be NULL.
  c.v = tensors.describe(kv.v, has_v ? p.dim_v : 0, kv.v_scale, p.kv_heads);
  c.out = tensors.describe(one_page(run.out.values), p.dim_v, run.out.scale, p.q_heads);
  if (run.out.lse) c.lse = tensors.describe(one_page(run.out.lse), 1);
}

void record_sinks(DeviceReader& reader, const RunParams& run, CaptureT& c) {
  const Sinks& sinks = run.out.sinks;
  if (sinks.data == nullptr) return;
  const int32_t heads = run.problem.q_heads;
  const std::vector<char> stored =
      reader.array(static_cast<const char*>(sinks.data), heads * dtype_bytes(sinks.dtype));
  c.sinks_dtype = static_cast<formats::Dtype>(sinks.dtype);
  for (int32_t head = 0; head < heads; ++head) {
    c.sinks.push_back(load_value(stored.data(), sinks.dtype, head));
  }
}

template <class T>
void record_array(DeviceReader& reader, const Shape& shape, const T* from, std::vector<T>& to) {
  to = reader.array(from, shape.heads);
}

template <class T>
void record_array(DeviceReader& reader, const Shape& shape, const Rows& from, std::vector<T>& to) {
  if (!from || shape.tokens == 0) return;
  const uint64_t count = uint64_t{1} * shape.tokens * shape.heads * shape.width;
  reader.reserve(count * sizeof(T));
  const std::vector<uint8_t> packed = reader.pages(one_page(from), shape, kOnlyPage);
  to.resize(count);
  std::memcpy(to.data(), packed.data(), packed.size());
}

}  // namespace

void capture(const AttentionPlan& plan, const Caches& caches, const attn_batch& batch,
             const attn_run_args& args, const attn_capture_desc& desc, void* stream) {
  const bool with_tensors = wants_tensors(desc);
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
  record_sinks(reader, run, c);
  for_each_run_array(problem, [&](const RunArray& array, auto member, auto /*fields*/) {
    record_array(reader, {run.num_tokens, array.heads, array.values_in_head(), array.dtype},
                 member(run), member(c));
  });
  if (run.problem.paged) record_pages(reader, run, c);
  TensorRecorder tensors(reader);
  describe_tensors(tensors, run, c);
  c.has_tensors = with_tensors;
  if (with_tensors) {
    tensors.reserve(tensors_of(c));
    for (const formats::ShapedTensor& shaped : tensors_of(c)) tensors.record(shaped);
  }
  formats::write_capture(c, desc.path);
}

}  // namespace attn
