#include "src/ops/recur/plan.h"

#include "kernels/cpu/recur/recur.h"
#include "kernels/portable/recur/launch.h"
#include "kernels/recur/chunks.h"
#include "src/ops/recur/step.h"

namespace attn::recur {
namespace {

constexpr Routine<ScheduleParams> kSchedule{schedule_on_host,
                                            ATTN_GPU_FUNCTION(recur::load_schedule),
                                            ATTN_GPU_FUNCTION(recur::launch_schedule)};

const RecurKernel& as_recur(const Kernel* kernel) {
  return *static_cast<const RecurKernel*>(kernel);
}

// Offsets into a workspace, which starts with its header.
struct Layout {
  Layout(const Problem& problem, const std::vector<const Kernel*>& kernels) {
    const uint64_t requests = problem.max_requests;
    const uint64_t places =
        as_recur(kernels.back()).stores_chunks ? chunks_before(problem.max_tokens) : 0;
    tickets = entries + requests * sizeof(Entry);
    long_requests = tickets + requests * problem.k_heads * kTicketsPerHead * sizeof(int32_t);
    chunk_owners = long_requests + requests * sizeof(int32_t);
    chunks = round_up<uint64_t>(chunk_owners + places * sizeof(int32_t), 128);
    end = chunks + places * problem.v_heads * kChunkBytes;
  }

  uint64_t entries = sizeof(Header);
  uint64_t tickets;
  uint64_t long_requests;
  uint64_t chunk_owners;
  uint64_t chunks;
  uint64_t end;
};

// All that shapes a schedule, besides the kernels.
std::vector<int64_t> schedule_shape(const Problem& problem) {
  return {problem.k_heads, problem.max_requests, problem.max_tokens, problem.max_query_len};
}

}  // namespace

std::unique_ptr<const Plan> RecurPlan::create(std::shared_ptr<const Backend> backend,
                                              const attn_recur_desc& given) {
  const Choice choice(*backend, given);
  choice.selection().require_served();
  backend->require_device();
  return std::unique_ptr<const Plan>(new RecurPlan(std::move(backend), choice));
}

RecurPlan::RecurPlan(std::shared_ptr<const Backend> backend, const Choice& choice)
    : Plan(std::move(backend), choice.selection(), schedule_shape(choice.problem()),
           Layout(choice.problem(), choice.selection().chosen()).end),
      desc_(choice.desc()),
      problem_(choice.problem()),
      kernels_(choice.selection().chosen()) {
  const Device& device = this->backend().device();
  this->backend().executor().load([&] {
    kSchedule.load(device);
    for (const Kernel* kernel : kernels_) as_recur(kernel).code.load(device);
  });
}

ScheduleParams RecurPlan::checked(const attn_batch& batch, void* workspace, uint64_t bytes) const {
  Buffers buffers(backend().device());
  return schedule_params(buffers, problem_, workspace_at(buffers, workspace, bytes), batch);
}

void RecurPlan::schedule(const attn_batch& batch, void* workspace, uint64_t bytes,
                         void* stream) const {
  ScheduleParams params = checked(batch, workspace, bytes);
  backend().launch(kSchedule, params, stream);
}

RunParams RecurPlan::checked(const State& state, const State* draft_state,
                             const attn_recur_args& args) const {
  Buffers buffers(backend().device());
  const Workspace workspace = workspace_at(buffers, args.workspace, args.workspace_bytes);
  return run_params(buffers, problem_, workspace, state, draft_state, args);
}

void RecurPlan::run(const State& state, const State* draft_state, const attn_recur_args& args,
                    void* stream) const {
  const Device& device = backend().device();
  RunParams params = checked(state, draft_state, args);
  const auto launches = [&](void* queue) {
    for (const Kernel* kernel : kernels_) as_recur(kernel).code.launch(device, params, queue);
  };
  backend().executor().launch(std::cref(launches), params.status, stream);
}

Workspace RecurPlan::workspace_at(Buffers& buffers, void* base, uint64_t bytes) const {
  check_workspace(buffers, base, bytes);
  const Layout layout(problem_, kernels_);
  char* const start = static_cast<char*>(base);
  const auto integers = [&](uint64_t offset) { return reinterpret_cast<int32_t*>(start + offset); };
  return {signature(),
          static_cast<Header*>(base),
          reinterpret_cast<Entry*>(start + layout.entries),
          integers(layout.tickets),
          desc_.prefill_kernel != nullptr ? integers(layout.long_requests) : nullptr,
          integers(layout.chunk_owners),
          layout.end > layout.chunks ? start + layout.chunks : nullptr};
}

}  // namespace attn::recur
