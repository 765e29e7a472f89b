// The support matrix: which kernels each architecture gets for each kind of plan.
#include <algorithm>
#include <array>
#include <cstdlib>

#include "src/cli/command_line.h"
#include "src/cli/explain/choice.h"
#include "src/cli/explain/plan_flags.h"
#include "src/cli/text.h"

namespace attn::cli {
namespace {

constexpr std::array kArchitectures = {"sm_90",  "sm_80",  "sm_86",  "sm_89", "sm_100",
                                       "sm_120", "gfx90a", "gfx942", "cpu"};

constexpr const char* kBaseFlags = "--q-heads 32 --kv-heads 8 --dim-qk 128";

struct Feature {
  const char* name;
  const char* flags;
};

constexpr auto kFeatures = std::to_array<Feature>({
    {"bf16", ""},
    {"fp16", "--q-dtype f16"},
    {"fp32", "--q-dtype f32"},
    {"fp32 output", "--out-dtype f32"},
    {"FP8 cache", "--kv-dtype e4m3"},
    {"FP8 arithmetic", "--q-dtype e4m3"},
    {"FP8 output", "--out-dtype e4m3"},
    {"AMD FP8", "--q-dtype e4m3fnuz"},
    {"Head size 64", "--dim-qk 64"},
    {"Head size 80", "--dim-qk 80"},
    {"Head size 256", "--dim-qk 256"},
    {"Head size 512", "--dim-qk 512"},
    {"Group of 7", "--q-heads 28 --kv-heads 4"},
    {"Page size 1", "--page-size 1"},
    {"Ragged, no mask", "--page-size 0 --no-causal"},
    {"Sliding window", "--window 128"},
    {"Two-sided window", "--no-causal --window 64 --window-right 64"},
    {"Chunked mask", "--chunk-size 8192"},
    {"Soft cap", "--softcap 50"},
    {"ALiBi", "--alibi"},
    {"Drafts", "--max-query-len 16"},
    {"Draft trees", "--max-query-len 16 --max-tree-len 16"},
    {"Spans", "--spans"},
    {"MLA prefill", "--kv-heads 32 --dim-qk 192 --dim-v 128 --page-size 0"},
    {"MLA decode", "--kv-heads 1 --dim-qk 576 --dim-v 512 --max-query-len 4"},
    {"MLA decode, FP8 cache",
     "--kv-heads 1 --dim-qk 576 --dim-v 512 --max-query-len 4 --kv-dtype e4m3"},
    {"MLA decode, 320/256", "--kv-heads 1 --dim-qk 320 --dim-v 256 --max-query-len 4"},
    {"MLA decode, 512/512", "--kv-heads 1 --dim-qk 512 --v-in-k --max-query-len 4"},
    {"Block-sparse", "--page-size 128 --top-k 16 --kv-dtype e4m3"},
    {"Token-sparse MLA", "--kv-heads 1 --dim-qk 576 --dim-v 512 --top-k 2048 --block-size 1"},
    {"Token-sparse MLA, packed rows",
     "--kv-heads 1 --dim-qk 576 --dim-v 512 --top-k 2048 --block-size 1 --row-format 656"},
    {"Lists of slots, with lengths",
     "--kv-heads 1 --dim-qk 576 --dim-v 512 --top-k 2048 --no-causal --indices-are-slots "
     "--index-lens"},
    {"Window and extra cache",
     "--kv-heads 1 --dim-qk 512 --row-format 584 --window 128 --extra-ratio 4 --top-k 512"},
    {"Shared prefixes", "--max-query-len 1 --shared-prefixes"},
    {"Batch-invariant", "--batch-invariant"},
    {"Context-parallel", "--cp-size 4"},
});

attn_plan_desc plan_of(const Feature& feature) {
  attn_plan_desc plan = usual_plan();
  parse_plan_flags(std::format("{} {}", kBaseFlags, feature.flags)).apply(&plan);
  return plan;
}

Backend backend_for(const char* architecture) {
  auto desc = sized<attn_backend_desc>();
  desc.architecture = architecture;
  return create_backend(desc);
}

void print_kernels() {
  const std::vector<attn_kernel_info> kernels = explain_kernels(backend_for("cpu").get(), nullptr);
  std::vector<std::vector<std::string>> homes(kernels.size());
  for (const char* architecture : kArchitectures) {
    const auto verdicts = explain_kernels(backend_for(architecture).get(), nullptr);
    for (size_t i = 0; i < kernels.size(); i++) {
      if (verdicts[i].verdict != ATTN_VERDICT_REJECTED) homes[i].emplace_back(architecture);
    }
  }
  print("| Kernel | Phase | Priority | Architectures |\n|---|---|---|---|\n");
  for (size_t i = 0; i < kernels.size(); i++) {
    print("| `{}` | {} | {} | {} |\n", kernels[i].name, phase_name(kernels[i].phase),
          kernels[i].priority, join(homes[i]));
  }
}

// One cell for each feature.
std::vector<std::string> column_of(const char* architecture) {
  const Backend backend = backend_for(architecture);
  std::vector<std::string> cells;
  for (const Feature& feature : kFeatures) {
    const Choice choice(backend.get(), plan_of(feature));
    const std::string names =
        choice.name(ATTN_PHASE_DECODE, "") + "<br>" + choice.name(ATTN_PHASE_PREFILL, "-");
    cells.push_back(choice.refusal.empty() ? names : "no");
  }
  return cells;
}

void print_choices() {
  std::vector<std::string> titles;
  std::vector<std::vector<std::string>> columns;  // Architectures that agree share one.
  for (const char* architecture : kArchitectures) {
    const std::vector<std::string> cells = column_of(architecture);
    const auto same = std::ranges::find(columns, cells);
    if (same != columns.end()) {
      titles[same - columns.begin()] += std::string(", ") + architecture;
    } else {
      titles.emplace_back(architecture);
      columns.push_back(cells);
    }
  }
  print("| Plan | Flags | {} |\n|---|---|{}|\n", join(titles, " | "),
        join(std::vector<std::string>(titles.size(), "---"), "|"));
  for (size_t row = 0; row < kFeatures.size(); row++) {
    const Feature& feature = kFeatures[row];
    print("| {} |{} |", feature.name,
          *feature.flags != '\0' ? std::format(" `{}`", feature.flags) : "");
    for (const auto& cells : columns) print(" {} |", cells[row]);
    print("\n");
  }
}

}  // namespace

void print_support_matrix() {
  unsetenv("ATTN_DECODE_KERNEL");
  unsetenv("ATTN_PREFILL_KERNEL");
  print(
      "# Kernels\n\n"
      "This page is generated from the registry by `attn explain --matrix > docs/kernels.md`.\n\n"
      "A plan gets the decode kernel, and if it needs one the prefill kernel, of the highest "
      "priority that\nfits. These names are stable: give one in the plan descriptor, "
      "`ATTN_DECODE_KERNEL` or\n`ATTN_PREFILL_KERNEL`.\n\n");
  print_kernels();
  print(
      "\n## What each plan gets\n\n"
      "A cell has the decode kernel above the prefill kernel, or `-` where none is used. \"no\" "
      "means that\nthe plan is refused. Sinks, LSE and strides are arguments of a run, and do not "
      "affect the choice.\nFor the reasons behind a cell, add its row's flags to:\n\n"
      "```sh\nattn explain --architecture sm_90 {}\n```\n\n",
      kBaseFlags);
  print_choices();
}

}  // namespace attn::cli
