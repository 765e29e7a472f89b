// The functions of attn.h. Each reads its structs and calls the core or an operation.
#include "attn/attn.h"

#include "src/api/errors.h"
#include "src/api/structs.h"
#include "src/base/fault.h"
#include "src/base/float_mode.h"
#include "src/capture/capture.h"
#include "src/ops/attention/plan.h"
#include "src/ops/attention/registry.h"
#include "src/ops/merge/merge.h"
#include "src/ops/recur/plan.h"
#include "src/ops/select/plan.h"

#include <array>

struct attn_backend {
  std::shared_ptr<const attn::Backend> backend;
};

struct attn_cache {
  attn::Cache cache;
};

struct attn_state {
  attn::recur::State state;
};

struct attn_plan {
  std::unique_ptr<const attn::Plan> plan;
};

namespace {

using attn::copy_text;
using attn::deref;
using attn::fill;
using attn::guarded;
using attn::read;

// Leaves NULL in `result` if `make` fails.
template <class Handle, class Make>
void create(const char* name, Handle** result, const Make& make) {
  deref(name, result) = nullptr;
  *result = new Handle{make()};
}

template <class Kind>
const Kind& plan_of_kind(const attn_plan* plan, const char* maker) {
  const auto* ours = dynamic_cast<const Kind*>(deref("plan", plan).plan.get());
  if (ours != nullptr) return *ours;
  attn::fail(ATTN_ERROR_INVALID, "plan is for another operation: this call needs one from ", maker);
}

const attn::AttentionPlan& attention(const attn_plan* plan) {
  return plan_of_kind<attn::AttentionPlan>(plan, "attn_plan_create");
}

const attn::recur::RecurPlan& recurrence(const attn_plan* plan) {
  return plan_of_kind<attn::recur::RecurPlan>(plan, "attn_recur_plan_create");
}

const attn::select::SelectPlan& indexer(const attn_plan* plan) {
  return plan_of_kind<attn::select::SelectPlan>(plan, "attn_select_plan_create");
}

attn_kernel_info info_of(const attn::Judgement& judgement) {
  const attn::Kernel& kernel = *judgement.kernel;
  attn_kernel_info info{.phase = kernel.phase,
                        .device_type = kernel.device_type,
                        .priority = kernel.priority,
                        .verdict = judgement.verdict,
                        .built = judgement.built ? 1 : 0};
  copy_text(info.name, kernel.name);
  copy_text(info.reasons, judgement.joined_reasons());
  return info;
}

// `desc` is optional, and `counter` names the function that counts the registry.
template <class Choice, class Desc, class Registry>
void explain(const attn_backend* handle, const Desc* desc, int32_t index, attn_kernel_info* info,
             Registry registry, const char* counter) {
  const attn::Backend& backend = *deref("backend", handle).backend;
  attn::require(index >= 0 && index < std::ssize(registry), "index is ", index,
                ", but must be at least 0 and below ", counter, ", which is ", registry.size());
  const attn::Selection selection = desc != nullptr
                                        ? Choice(backend, read("desc", desc)).selection()
                                        : attn::Selection(backend, registry);
  fill("info", info, info_of(selection.judgements()[index]));
}

// Arguments whose page table has been read too, into `table`.
template <class Args>
Args read_with_table(const Args* given, attn_page_table& table) {
  Args args = read("args", given);
  if (args.page_table != nullptr) {
    table = read("page_table", args.page_table);
    args.page_table = &table;
  }
  return args;
}

// The arguments of a run, with what they point at read too. It points into itself.
struct AttentionRun {
  AttentionRun(const attn_cache* cache, const attn_run_args* given)
      : args(read_with_table(given, table)),
        caches{cache != nullptr ? &cache->cache : nullptr,
               args.extra_cache != nullptr ? &args.extra_cache->cache : nullptr} {
    if (args.extra_page_table == nullptr) return;
    extra_table = read("extra_page_table", args.extra_page_table);
    args.extra_page_table = &extra_table;
  }
  AttentionRun(const AttentionRun&) = delete;
  AttentionRun& operator=(const AttentionRun&) = delete;

  attn_page_table table{};
  attn_page_table extra_table{};
  attn_run_args args;
  attn::Caches caches;
};

}  // namespace

int32_t attn_version() { return ATTN_VERSION; }

attn_status attn_fault_decode(uint64_t record, attn_fault* fault) {
  return guarded(__func__, [&] {
    if (fault != nullptr) fill("fault", fault, attn::decode_fault(record));
    attn::raise_fault(record);
  });
}

attn_status attn_device_count(attn_device_type device_type, int32_t* count) {
  return guarded(__func__, [&] { deref("count", count) = attn::device_count(device_type); });
}

attn_status attn_backend_create(const attn_backend_desc* desc, attn_backend** backend) {
  return guarded(__func__, [&] {
    create("backend", backend, [&] {
      auto made = std::make_shared<const attn::Backend>(desc != nullptr ? read("desc", desc)
                                                                        : attn_backend_desc{});
      // These operations have no plan to load their kernels before a graph is captured.
      if (made->has_device()) {
        attn::Cache::load_kernels(*made);
        attn::load_merge(*made);
      }
      return made;
    });
  });
}

attn_status attn_backend_destroy(attn_backend* backend) {
  delete backend;
  return ATTN_OK;
}

attn_status attn_backend_info(const attn_backend* backend, attn_device_info* info) {
  return guarded(__func__, [&] { fill("info", info, deref("backend", backend).backend->info()); });
}

attn_status attn_cache_create(const attn_backend* backend, const attn_cache_desc* desc,
                              attn_cache** cache) {
  return guarded(__func__, [&] {
    create("cache", cache,
           [&] { return attn::Cache(deref("backend", backend).backend, read("desc", desc)); });
  });
}

attn_status attn_cache_destroy(attn_cache* cache) {
  delete cache;
  return ATTN_OK;
}

attn_status attn_cache_write(const attn_cache* cache, const attn_write_args* args, void* stream) {
  return guarded(__func__, [&] { deref("cache", cache).cache.write(read("args", args), stream); });
}

attn_status attn_cache_gather(const attn_cache* cache, const attn_gather_args* args, void* stream) {
  return guarded(__func__, [&] {
    attn_page_table table;
    deref("cache", cache).cache.gather(read_with_table(args, table), stream);
  });
}

attn_status attn_cache_copy(const attn_cache* cache, const attn_copy_args* args, void* stream) {
  return guarded(__func__, [&] { deref("cache", cache).cache.copy(read("args", args), stream); });
}

attn_status attn_plan_create(const attn_backend* backend, const attn_plan_desc* desc,
                             attn_plan** plan) {
  return guarded(__func__, [&] {
    const attn::DefaultFloatMode mode;  // For the default scale.
    create("plan", plan, [&] {
      return attn::AttentionPlan::create(deref("backend", backend).backend, read("desc", desc));
    });
  });
}

attn_status attn_plan_destroy(attn_plan* plan) {
  delete plan;
  return ATTN_OK;
}

attn_status attn_plan_describe(const attn_plan* plan, attn_plan_desc* desc) {
  return guarded(__func__, [&] { fill("desc", desc, attention(plan).desc()); });
}

attn_status attn_plan_workspace_size(const attn_plan* plan, uint64_t* bytes) {
  return guarded(__func__,
                 [&] { deref("bytes", bytes) = deref("plan", plan).plan->workspace_bytes(); });
}

attn_status attn_kernel_count(int32_t* count) {
  return guarded(__func__, [&] {
    deref("count", count) = static_cast<int32_t>(attn::attention_kernels().size());
  });
}

attn_status attn_kernel_explain(const attn_backend* backend, const attn_plan_desc* desc,
                                int32_t index, attn_kernel_info* info) {
  return guarded(__func__, [&] {
    explain<attn::AttentionChoice>(backend, desc, index, info, attn::attention_kernels(),
                                   "attn_kernel_count");
  });
}

attn_status attn_schedule(const attn_plan* plan, const attn_batch* batch, void* workspace,
                          uint64_t workspace_bytes, void* stream) {
  return guarded(__func__, [&] {
    deref("plan", plan).plan->schedule(read("batch", batch), workspace, workspace_bytes, stream);
  });
}

attn_status attn_run(const attn_plan* plan, const attn_cache* cache, const attn_run_args* args,
                     void* stream) {
  return guarded(__func__, [&] {
    const AttentionRun run(cache, args);
    attention(plan).run(run.caches, run.args, stream);
  });
}

attn_status attn_capture(const attn_plan* plan, const attn_cache* cache, const attn_batch* batch,
                         const attn_run_args* args, const attn_capture_desc* desc, void* stream) {
  return guarded(__func__, [&] {
    const AttentionRun run(cache, args);
    attn::capture(attention(plan), run.caches, read("batch", batch), run.args, read("desc", desc),
                  stream);
  });
}

attn_status attn_merge(const attn_backend* backend, const attn_merge_args* args, void* stream) {
  return guarded(__func__, [&] {
    const attn_merge_args ours = read("args", args);
    const size_t count = attn::size_field("num_partials", ours.num_partials, 1, ATTN_MAX_PARTIALS);
    std::array<attn_partial, ATTN_MAX_PARTIALS> partials;
    const char* next = reinterpret_cast<const char*>(ours.partials);
    for (size_t i = 0; i < count; ++i) {
      attn::read_struct("partials", next, &partials[i], sizeof(attn_partial));
      attn::require(partials[i].struct_size == partials[0].struct_size, "partials[", i,
                    "].struct_size is ", partials[i].struct_size, ", but that of partials[0] is ",
                    partials[0].struct_size);
      next += partials[i].struct_size;
    }
    attn::merge(*deref("backend", backend).backend, ours, {partials.data(), count}, stream);
  });
}

attn_status attn_state_create(const attn_backend* backend, const attn_state_desc* desc,
                              attn_state** state) {
  return guarded(__func__, [&] {
    create("state", state, [&] {
      return attn::recur::State(deref("backend", backend).backend, read("desc", desc));
    });
  });
}

attn_status attn_state_destroy(attn_state* state) {
  delete state;
  return ATTN_OK;
}

attn_status attn_recur_plan_create(const attn_backend* backend, const attn_recur_desc* desc,
                                   attn_plan** plan) {
  return guarded(__func__, [&] {
    const attn::DefaultFloatMode mode;  // For the default scale.
    create("plan", plan, [&] {
      return attn::recur::RecurPlan::create(deref("backend", backend).backend, read("desc", desc));
    });
  });
}

attn_status attn_recur_plan_describe(const attn_plan* plan, attn_recur_desc* desc) {
  return guarded(__func__, [&] { fill("desc", desc, recurrence(plan).desc()); });
}

attn_status attn_recur_kernel_count(int32_t* count) {
  return guarded(__func__, [&] {
    deref("count", count) = static_cast<int32_t>(attn::recur::kernels().size());
  });
}

attn_status attn_recur_kernel_explain(const attn_backend* backend, const attn_recur_desc* desc,
                                      int32_t index, attn_kernel_info* info) {
  return guarded(__func__, [&] {
    explain<attn::recur::Choice>(backend, desc, index, info, attn::recur::kernels(),
                                 "attn_recur_kernel_count");
  });
}

attn_status attn_recur(const attn_plan* plan, const attn_state* state, const attn_recur_args* args,
                       void* stream) {
  return guarded(__func__, [&] {
    const attn_recur_args ours = read("args", args);
    const attn_state* drafts = ours.draft_state;
    recurrence(plan).run(deref("state", state).state, drafts != nullptr ? &drafts->state : nullptr,
                         ours, stream);
  });
}

attn_status attn_recur_and_capture(const attn_plan* plan, const attn_state* state,
                                   const attn_batch* batch, const attn_recur_args* args,
                                   const attn_capture_desc* desc, void* stream) {
  return guarded(__func__, [&] {
    const attn_recur_args ours = read("args", args);
    const attn_state* drafts = ours.draft_state;
    attn::capture(recurrence(plan), deref("state", state).state,
                  drafts != nullptr ? &drafts->state : nullptr, read("batch", batch), ours,
                  read("desc", desc), stream);
  });
}

attn_status attn_select_plan_create(const attn_backend* backend, const attn_select_desc* desc,
                                    attn_plan** plan) {
  return guarded(__func__, [&] {
    create("plan", plan, [&] {
      return attn::select::SelectPlan::create(deref("backend", backend).backend,
                                              read("desc", desc));
    });
  });
}

attn_status attn_select_plan_describe(const attn_plan* plan, attn_select_desc* desc) {
  return guarded(__func__, [&] { fill("desc", desc, indexer(plan).desc()); });
}

attn_status attn_select_kernel_count(int32_t* count) {
  return guarded(__func__, [&] {
    deref("count", count) = static_cast<int32_t>(attn::select::kernels().size());
  });
}

attn_status attn_select_kernel_explain(const attn_backend* backend, const attn_select_desc* desc,
                                       int32_t index, attn_kernel_info* info) {
  return guarded(__func__, [&] {
    explain<attn::select::Choice>(backend, desc, index, info, attn::select::kernels(),
                                  "attn_select_kernel_count");
  });
}

attn_status attn_select(const attn_plan* plan, const attn_cache* cache,
                        const attn_select_args* args, void* stream) {
  return guarded(__func__, [&] {
    attn_page_table table;
    indexer(plan).run(deref("cache", cache).cache, read_with_table(args, table), stream);
  });
}

attn_status attn_select_capture(const attn_plan* plan, const attn_cache* cache,
                                const attn_batch* batch, const attn_select_args* args,
                                const attn_capture_desc* desc, void* stream) {
  return guarded(__func__, [&] {
    attn_page_table table;
    attn::capture(indexer(plan), deref("cache", cache).cache, read("batch", batch),
                  read_with_table(args, table), read("desc", desc), stream);
  });
}
