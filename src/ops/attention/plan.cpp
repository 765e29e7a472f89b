#include "src/ops/attention/plan.h"

#include "kernels/cpu/finish.h"
#include "kernels/schedule/rules.h"
#include "kernels/schedule/schedule.h"
#include "src/base/plan_fields.h"
#include "src/ops/attention/step.h"

namespace attn {
namespace {

constexpr Routine<ScheduleParams> kSchedule{
    [](const ScheduleParams& params, ThreadPool& /*pool*/) { schedule_on_host(params); },
    ATTN_GPU_FUNCTION(load_schedule_kernels), ATTN_GPU_FUNCTION(launch_schedule)};
constexpr Routine<RunParams> kFinish{cpu::finish, ATTN_GPU_FUNCTION(load_finish_kernel),
                                     ATTN_GPU_FUNCTION(launch_finish)};

// All that shapes a schedule, besides the kernels.
std::vector<int64_t> schedule_shape(const AttentionChoice& choice) {
  std::vector<int64_t> shape;
  for (const PlanField& field : kPlanFields) {
    if (field.shapes == PlanField::kSchedule) shape.push_back(field.get(choice.desc()));
  }
  shape.push_back(choice.problem().window_keys);
  for (const Tiling& t : {choice.decode_tiling(), choice.prefill_tiling()}) {
    shape.insert(shape.end(),
                 {t.rows, t.keys, t.workers, t.max_query_len, t.pair_percent, t.round_lists});
  }
  return shape;
}

// Without a shared prefix, a call with no more tokens than one decode request has no prefill work.
bool may_prefill(const RunParams& params) {
  if (params.problem.sparse()) return is_sparse_prompt(params.problem, params.num_tokens);
  const int32_t decode_tokens = decode_query_limit(params.problem, params.workspace);
  return params.num_tokens > (params.problem.shared_prefixes ? 0 : decode_tokens);
}

// An idle decode kernel costs less behind prefill than before it. But in a mix decode must be
// first, so that prefill can take over the SMs that it leaves.
bool prefill_should_lead(const RunParams& params) {
  const Workspace& ws = params.workspace;
  const bool side_by_side = ws.decode.key_nanoseconds > 0 && ws.prefill.key_nanoseconds > 0;
  return side_by_side && params.problem.max_requests == 1 && !params.problem.shared_prefixes;
}

}  // namespace

std::unique_ptr<const Plan> AttentionPlan::create(std::shared_ptr<const Backend> backend,
                                                  const attn_plan_desc& given) {
  const AttentionChoice choice(*backend, given);
  choice.selection().require_served();
  backend->require_device();
  const Problem& problem = choice.problem();
  const WorkspaceLayout layout(problem, choice.decode_tiling(), choice.prefill_tiling());
  if (!layout.fits()) {
    fail(ATTN_ERROR_UNSUPPORTED, "max_requests is ", problem.max_requests, " and max_tokens is ",
         problem.max_tokens, ", which with ", problem.q_heads,
         " heads is more work than a schedule can index: lower them");
  }
  return std::unique_ptr<const Plan>(new AttentionPlan(std::move(backend), choice, layout));
}

AttentionPlan::AttentionPlan(std::shared_ptr<const Backend> backend, const AttentionChoice& choice,
                             const WorkspaceLayout& layout)
    : Plan(std::move(backend), choice.selection(), schedule_shape(choice), layout.bytes()),
      desc_(choice.desc()),
      problem_(choice.problem()),
      layout_(layout) {
  const Device& device = this->backend().device();
  for (const Kernel* kernel : choice.selection().chosen()) {
    kernels_[kernel->phase] = static_cast<const AttentionKernel*>(kernel)->code(device);
  }
  this->backend().executor().load([&] {
    kSchedule.load(device);
    kFinish.load(device);
    for (const auto& [role, code] : kernels_) code->load(device, problem_);
  });
}

void AttentionPlan::schedule(const attn_batch& batch, void* workspace, uint64_t bytes,
                             void* stream) const {
  ScheduleParams params = checked(batch, workspace, bytes);
  backend().launch(kSchedule, params, stream);
}

// The one place that decides which launches a run makes, on every backend.
void AttentionPlan::run(const Caches& caches, const attn_run_args& args, void* stream) const {
  RunParams params = checked(caches, args);
  // With no rows, all that is left to do is to report a schedule that has some.
  const bool decodes = params.num_tokens > 0;
  const bool prefills = kernels_.contains(ATTN_PHASE_PREFILL) && may_prefill(params);
  params.prefill_leads = prefills && prefill_should_lead(params);
  const Device& device = backend().device();
  const auto launches = [&](void* queue) {
    const auto launch = [&](attn_phase role) { kernels_.at(role)->launch(device, params, queue); };
    if (params.prefill_leads) launch(ATTN_PHASE_PREFILL);
    if (decodes) launch(ATTN_PHASE_DECODE);
    if (prefills && !params.prefill_leads) launch(ATTN_PHASE_PREFILL);
    kFinish.launch(device, params, queue);
  };
  backend().executor().launch(std::cref(launches), params.status, stream);
}

ScheduleParams AttentionPlan::checked(const attn_batch& batch, void* workspace,
                                      uint64_t bytes) const {
  Buffers buffers(backend().device());
  return schedule_params(buffers, problem_, workspace_at(buffers, workspace, bytes), batch);
}

RunParams AttentionPlan::checked(const Caches& caches, const attn_run_args& args) const {
  Buffers buffers(backend().device());
  const Workspace workspace = workspace_at(buffers, args.workspace, args.workspace_bytes);
  return run_params(buffers, problem_, workspace, caches, args);
}

Workspace AttentionPlan::workspace_at(Buffers& buffers, void* base, uint64_t bytes) const {
  check_workspace(buffers, base, bytes);
  Workspace workspace = layout_.at(base);
  workspace.signature = signature();
  return workspace;
}

}  // namespace attn
