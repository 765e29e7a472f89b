// attn_select_capture.
#include <cstring>

#include "src/capture/capture.h"
#include "src/capture/metadata.h"
#include "src/capture/tensors.h"
#include "src/formats/select_capture.h"

namespace attn {
namespace {

static_assert(sizeof(attn_select_args) == 168, "A capture must hold the new argument.");

// A request without queries, or with a length at fault, reads no page.
std::vector<int32_t> page_counts(const select::Problem& problem, const formats::BatchT& batch) {
  std::vector<int32_t> counts(batch.num_requests);
  const std::vector<int64_t>& offsets = batch.q_offsets->values;
  for (int32_t r = 0; r < batch.num_requests; ++r) {
    const int64_t kv_len = batch.kv_lens->values[r];
    if (offsets[r + 1] <= offsets[r] || kv_len < 0 || kv_len > problem.max_kv_len) continue;
    const auto length = static_cast<int32_t>(kv_len);
    counts[r] =
        problem.page_size.ceiling(problem.by_blocks ? length : problem.span.quotient(length));
  }
  return counts;
}

// A slot of a page that is not recorded goes past the end of the cache.
void renumber_slots(Divisor page_size, formats::SelectCaptureT& c) {
  std::unordered_map<int32_t, int32_t> ids;
  for (const int32_t page : c.pages->original_ids)
    ids.emplace(page, static_cast<int32_t>(ids.size()));
  std::vector<uint8_t>& data = c.indices->data;
  for (size_t i = 0; i < data.size(); i += sizeof(int32_t)) {
    int32_t slot = 0;
    std::memcpy(&slot, &data[i], sizeof slot);
    if (slot < 0) continue;
    const auto id = ids.find(page_size.quotient(slot));
    slot = id == ids.end() ? INT32_MAX : id->second * page_size.value + page_size.remainder(slot);
    std::memcpy(&data[i], &slot, sizeof slot);
  }
}

}  // namespace

void capture(const select::SelectPlan& plan, const Cache& cache, const attn_batch& batch,
             const attn_select_args& args, const attn_capture_desc& desc, void* stream) {
  formats::SelectCaptureT c;
  c.has_tensors = wants_tensors(desc);
  const select::RunParams run = plan.checked(cache, args);
  const select::ScheduleParams schedule = plan.checked(batch, args.workspace, args.workspace_bytes);
  formats::require_writable(desc.path);

  const select::Problem& problem = run.problem;
  c.format_version = formats::kFormatVersion;
  c.origin = formats::origin_of(plan.backend().info());
  c.plan = formats::plan_of(plan.desc());
  c.choice = formats::choice_of({.decode_kernel = plan.desc().kernel});
  c.num_tokens = run.num_tokens;

  DeviceReader reader(plan.backend().executor(), stream);
  c.batch = record_lengths(reader, schedule.num_requests, schedule.q_offsets, schedule.kv_lens);
  if (!c.batch->kv_lens) c.batch->kv_lens = make_indices(false, {});
  if (run.status != nullptr) c.status = reader.array(run.status, 1)[0];
  c.pages = record_first_pages(reader, run.table, run.kv.num_pages, page_counts(problem, *c.batch));

  TensorRecorder tensors(reader);
  c.q = tensors.describe(run.q, problem.dim);
  if (!problem.by_blocks) c.weights = tensors.describe(run.weights, 1);
  const bool packed = problem.row_format != ATTN_ROW_PLAIN;
  Pages keys = run.kv.k;
  if (packed) keys.token_stride = problem.row_format;  // Its pages are recorded byte for byte.
  c.k = tensors.describe(keys, packed ? problem.row_format : problem.dim, run.kv.k_scale, 1);
  c.indices = tensors.describe(run.indices, problem.list_width());
  if (run.index_lens) c.index_lens = tensors.describe(run.index_lens, 1);
  if (c.has_tensors) {
    tensors.reserve(tensors_of(c));
    for (const formats::ShapedTensor& shaped : tensors_of(c)) tensors.record(shaped);
  }
  if (problem.indices_are_slots) renumber_slots(problem.page_size, c);
  formats::write_capture(c, desc.path);
}

}  // namespace attn
