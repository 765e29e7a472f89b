#include "src/ops/select/plan.h"

#include "kernels/portable/select/launch.h"
#include "src/base/dtype.h"
#include "src/core/operands.h"

namespace attn::select {
namespace {

constexpr Routine<ScheduleParams> kSchedule{schedule_on_host,
                                            ATTN_GPU_FUNCTION(select::load_schedule),
                                            ATTN_GPU_FUNCTION(select::launch_schedule)};
constexpr Routine<RunParams> kKeepBest{keep_best_on_host, ATTN_GPU_FUNCTION(select::load_keep_best),
                                       ATTN_GPU_FUNCTION(select::launch_keep_best)};

// All that shapes a schedule, besides the kernel.
std::vector<int64_t> schedule_shape(const Device& device, const Problem& p) {
  return {p.by_blocks ? 1 : 0, p.heads, p.max_requests, p.max_tokens,          p.max_query_len,
          p.max_kv_len,        p.top_k, p.span.value,   device.multiprocessors};
}

}  // namespace

std::unique_ptr<const Plan> SelectPlan::create(const std::shared_ptr<const Backend>& backend,
                                               const attn_select_desc& given) {
  const Choice choice(*backend, given);
  choice.selection().require_served();
  backend->require_device();
  const auto& kernel = static_cast<const SelectKernel&>(*choice.selection().chosen().front());
  const Layout layout(choice.problem(), kernel.tiling(backend->device(), choice.problem()));
  return std::unique_ptr<const Plan>(new SelectPlan(backend, choice, kernel, layout));
}

SelectPlan::SelectPlan(const std::shared_ptr<const Backend>& backend, const Choice& choice,
                       const SelectKernel& kernel, const Layout& layout)
    : Plan(backend, choice.selection(), schedule_shape(backend->device(), choice.problem()),
           layout.bytes()),
      desc_(choice.desc()),
      problem_(choice.problem()),
      kernel_(kernel),
      layout_(layout) {
  const Device& device = backend->device();
  backend->executor().load([&] {
    kSchedule.load(device);
    kernel_.score.load(device);
    kKeepBest.load(device);
  });
}

ScheduleParams SelectPlan::checked(const attn_batch& batch, void* workspace, uint64_t bytes) const {
  Buffers buffers(backend().device());
  ScheduleParams p{.problem = problem_, .workspace = workspace_at(buffers, workspace, bytes)};
  p.num_requests = size_field("num_requests", batch.num_requests, 0);
  require(p.num_requests <= problem_.max_requests, "num_requests is ", p.num_requests,
          ", but the plan's max_requests is ", problem_.max_requests);
  require_plain_batch(batch);
  p.q_offsets = buffers.index_array(ATTN_INDICES(batch, q_offsets), p.num_requests + 1);
  p.kv_lens = buffers.index_array(ATTN_INDICES(batch, kv_lens), p.num_requests);
  p.status = buffers.status_record(batch.status);
  return p;
}

void SelectPlan::schedule(const attn_batch& batch, void* workspace, uint64_t bytes,
                          void* stream) const {
  ScheduleParams p = checked(batch, workspace, bytes);
  backend().launch(kSchedule, p, stream);
}

RunParams SelectPlan::checked(const Cache& cache, const attn_select_args& args) const {
  Buffers buffers(backend().device());
  RunParams p{.problem = problem_,
              .workspace = workspace_at(buffers, args.workspace, args.workspace_bytes)};
  p.num_tokens = size_field("num_tokens", args.num_tokens, 0);
  require(p.num_tokens <= problem_.max_tokens, "num_tokens is ", p.num_tokens,
          ", but the plan's max_tokens is ", problem_.max_tokens);
  p.q = buffers.value_rows(ATTN_TENSOR(args, q),
                           {p.num_tokens, problem_.heads, problem_.dim, problem_.q_dtype});
  if (problem_.by_blocks) {
    require_absent("weights", args.weights, "scores of blocks have none");
  } else {
    p.weights = buffers.element_rows(ATTN_TENSOR(args, weights),
                                     {p.num_tokens, problem_.heads, 1, ATTN_DTYPE_F32});
  }
  p.kv = keys_of(buffers, cache);
  p.table = page_table(buffers, args.page_table);
  p.indices = buffers.element_rows(
      ATTN_TENSOR(args, indices),
      {p.num_tokens, problem_.lists(), problem_.list_width(), ATTN_DTYPE_I32}, Access::kWrite);
  if (args.index_lens != nullptr) {
    p.index_lens =
        buffers.element_rows(ATTN_TENSOR(args, index_lens),
                             {p.num_tokens, problem_.lists(), 1, ATTN_DTYPE_I32}, Access::kWrite);
  }
  require(!problem_.indices_are_slots || int64_t{p.kv.num_pages} * p.kv.page_tokens <= INT32_MAX,
          "the plan has indices_are_slots, but the cache has more slots than an int32 can name");
  p.status = buffers.status_record(args.status);
  return p;
}

void SelectPlan::run(const Cache& cache, const attn_select_args& args, void* stream) const {
  const Device& device = backend().device();
  RunParams p = checked(cache, args);
  // With no rows, all that is left to do is to report a schedule that has some.
  const auto launches = [&](void* queue) {
    for (p.round = 0; p.round < greater(rounds_for(p.workspace, p.num_tokens), 1); ++p.round) {
      kernel_.score.launch(device, p, queue);
      kKeepBest.launch(device, p, queue);
    }
  };
  backend().executor().launch(std::cref(launches), p.status, stream);
}

KvView SelectPlan::keys_of(Buffers& buffers, const Cache& cache) const {
  cache.require_shape(backend().device(), {.kv = {.page_tokens = problem_.page_size.value},
                                           .dtype = problem_.kv_dtype,
                                           .kv_heads = 1,
                                           .dim_qk = problem_.dim,
                                           .dim_v = cache.view().dim_v,
                                           .row_format = problem_.row_format});
  cache.add_to(buffers, Access::kRead);
  return cache.view().kv;
}

Workspace SelectPlan::workspace_at(Buffers& buffers, void* base, uint64_t bytes) const {
  check_workspace(buffers, base, bytes);
  Workspace workspace = layout_.at(base);
  workspace.signature = signature();
  return workspace;
}

}  // namespace attn::select
