// attn explain: the kernels that a plan would get, and why.
#include <algorithm>
#include <array>

#include "src/cli/bench/row_plan.h"
#include "src/cli/commands.h"
#include "src/cli/error.h"
#include "src/cli/explain/choice.h"
#include "src/cli/explain/indexer.h"
#include "src/cli/explain/linear_layers.h"
#include "src/cli/explain/model_config.h"
#include "src/cli/explain/plan_flags.h"
#include "src/cli/text.h"

namespace attn::cli {
namespace {

void print_kernels(const attn_backend* backend, const std::vector<attn_kernel_info>& kernels) {
  constexpr std::array kVerdicts = {"usable", "chosen", "rejected"};
  const attn_device_info device = device_info(backend);
  for (const attn_phase phase : {ATTN_PHASE_DECODE, ATTN_PHASE_PREFILL}) {
    for (const attn_kernel_info& kernel : kernels) {
      if (kernel.phase != phase) continue;
      const bool missing = kernel.verdict != ATTN_VERDICT_REJECTED && kernel.built == 0;
      print("  {:8} {:20} {:9} {}{}\n", phase_name(phase), kernel.name,
            kVerdicts.at(kernel.verdict), kernel.reasons,
            missing ? std::format(" (not built for {} here)", device.architecture) : "");
    }
  }
}

// Each function from here on returns whether every plan can be served.
bool explain_plan(const attn_backend* backend, const LayerKind& kind) {
  const Choice choice(backend, kind.plan);
  print("\n{}: {}\n", kind.name, as_flags(kind.plan));
  print_kernels(backend, choice.kernels);
  if (!choice.refusal.empty()) print("Not served: {}\n", choice.refusal);
  return choice.refusal.empty();
}

// For an operation other than attention.
bool explain_operation(const attn_backend* backend, const std::string& title, const auto& plan,
                       auto explain) {
  print("\n{}\n", title);
  std::string refusal = "no kernel takes these layers";
  try {
    const std::vector<attn_kernel_info> kernels = explain(backend, &plan);
    print_kernels(backend, kernels);
    const auto decodes = [](const attn_kernel_info& kernel) {
      return kernel.phase == ATTN_PHASE_DECODE && kernel.verdict == ATTN_VERDICT_CHOSEN;
    };
    if (std::ranges::any_of(kernels, decodes)) return true;
  } catch (const LibraryError& error) {
    if (error.status != ATTN_ERROR_UNSUPPORTED) throw;
    refusal = error.what();
  }
  print("Not served: {}\n", refusal);
  return false;
}

bool explain_layers(const attn_backend* backend, const std::string& config,
                    const PlanEdits& edits) {
  ModelConfig model = {.kinds = {{"plan", usual_plan()}}};
  if (!config.empty()) model = read_model_config(config);
  for (const std::string& note : model.notes) print("{}\n", note);
  bool served = model.complete;
  for (LayerKind& kind : model.kinds) {
    attn_plan_desc& plan = kind.plan;
    edits.apply(&plan);
    if (kind.uncached) plan.page_size = plan.kv_dtype = 0;
    if (plan.q_heads == 0 || plan.dim_qk == 0) {
      if (config.empty()) throw InputError("give --q-heads and --dim-qk, or --config");
      throw InputError(config + (plan.q_heads == 0
                                     ? " has no num_attention_heads; give --q-heads and --kv-heads"
                                     : " has no head_dim or hidden_size; give --dim-qk"));
    }
    served = explain_plan(backend, kind) && served;
  }
  if (const auto& plan = model.indexer) {
    served = explain_operation(backend, describe_indexer(*plan), *plan, explain_select_kernels) &&
             served;
  }
  if (const auto& plan = model.linear) {
    served =
        explain_operation(backend, describe_linear_layers(*plan), *plan, explain_recur_kernels) &&
        served;
  }
  return served;
}

// For a row of another operation than attention.
bool explain_row(const attn_backend* backend, const Workload& row) {
  std::string names;
  std::string refusal = "no kernel takes this row";
  try {
    names = chosen_kernels(backend, row.spec);
  } catch (const LibraryError& error) {
    if (error.status != ATTN_ERROR_UNSUPPORTED && error.status != ATTN_ERROR_INVALID) throw;
    refusal = error.what();
  }
  print("{:32} {}\n", row.name, names.empty() ? "not served: " + refusal : names);
  return !names.empty();
}

bool explain_workloads(const attn_backend* backend, const std::string& path,
                       const PlanEdits& edits) {
  bool served = true;
  for (const Workload& row : parse_workloads(read_text(path), path)) {
    if (row.attention() == nullptr) {
      served = explain_row(backend, row) && served;
      continue;
    }
    attn_plan_desc plan = row.attention()->plan;
    edits.apply(&plan);
    const Choice choice(backend, plan);
    const std::string names =
        std::format("{:20} {}{}", choice.name(ATTN_PHASE_DECODE, "-"),
                    choice.name(ATTN_PHASE_PREFILL, "-"), choice.is_tuned() ? " (tuned)" : "");
    print("{:32} {}\n", row.name, choice.refusal.empty() ? names : "not served: " + choice.refusal);
    served = served && choice.refusal.empty();
  }
  return served;
}

}  // namespace

int run_explain(const ExplainSettings& settings) {
  if (settings.matrix) {
    print_support_matrix();
    return 0;
  }
  attn_backend_desc desc = settings.backend;
  desc.architecture = c_str_or_null(settings.architecture);
  const Backend backend = create_backend(desc);
  const attn_device_info device = device_info(backend.get());
  print("On {} ({}):\n", device.architecture, device.name);
  print_profile_note(device);
  const bool served = settings.workloads.empty()
                          ? explain_layers(backend.get(), settings.config, settings.plan)
                          : explain_workloads(backend.get(), settings.workloads, settings.plan);
  return served ? 0 : kExitFailure;
}

}  // namespace attn::cli
