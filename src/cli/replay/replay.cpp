// attn replay: runs a capture again, compares it with float64 and times it.
#include <algorithm>
#include <map>

#include "src/cli/bench/timing.h"
#include "src/cli/commands.h"
#include "src/cli/error.h"
#include "src/cli/explain/choice.h"
#include "src/cli/replay/operations.h"
#include "src/cli/replay/show.h"
#include "src/cli/text.h"
#include "src/verify/replay_arguments.h"
#include "src/verify/replay_audit.h"

namespace attn::cli {
namespace {

using formats::CaptureT;
using test::Outputs;

constexpr int kRequestsShown = 10;

bool can_use(const attn_backend* backend, const attn_plan_desc& desc) {
  try {
    return Choice(backend, desc).refusal.empty();
  } catch (const LibraryError&) {
    return false;  // Another version's kernel.
  }
}

// The captured kernels and split settings if they work here, unless flags ask for others.
attn_plan_desc plan_for(const attn_backend* backend, const CaptureT& capture,
                        const KernelFlags& flags) {
  attn_plan_desc desc = formats::desc_of(*capture.plan);
  attn_plan_desc captured = desc;
  formats::apply(*capture.choice, captured);
  // A sparse plan that names a prefill kernel for dense plans gets none, as the captured one had.
  if (desc.top_k > 0 && capture.choice->prefill_kernel.empty())
    captured.prefill_kernel = "portable_prefill";
  if (flags.empty() && can_use(backend, captured)) return captured;
  flags.apply(&desc);
  return desc;
}

class Replay {
 public:
  Replay(const test::ReplayDevice& device, const attn_plan* plan, const CaptureT& capture)
      : device_(device), plan_(plan), arguments_(capture, device.place) {
    attn_run_args& args = arguments_.run;
    require_ok(attn_plan_workspace_size(plan, &args.workspace_bytes));
    args.workspace = device.place(nullptr, args.workspace_bytes);
    const auto create = [&](const attn_cache_desc& desc) {
      attn_cache* cache = nullptr;
      require_ok(attn_cache_create(device.backend, &desc, &cache));
      return cache;
    };
    if (capture.pages) cache_.reset(create(arguments_.cache));
    if (capture.extra_pages) extra_cache_.reset(create(arguments_.extra_cache));
    args.extra_cache = extra_cache_.get();
  }

  attn_status run() const { return attn_run(plan_, cache_.get(), &arguments_.run, device_.stream); }

  // Returns the status record.
  uint64_t step() const {
    return device_.step(plan_, arguments_.batch, arguments_.run, [this] { return run(); });
  }

  Outputs outputs() const { return arguments_.outputs(device_.fetch); }

 private:
  const test::ReplayDevice& device_;
  const attn_plan* plan_;
  test::Arguments arguments_;
  Cache cache_;
  Cache extra_cache_;
};

// Returns whether all is well.
bool report_errors(const char* label, const std::vector<test::Comparison>& comparisons,
                   double tolerance) {
  double worst = 0;
  std::map<int32_t, std::vector<int32_t>> wrong;
  for (const test::Comparison& c : comparisons) {
    worst = std::max(worst, c.error);
    if (c.wrong(tolerance)) wrong[c.request].push_back(c.query);
  }
  const bool wrong_lse =
      std::ranges::any_of(comparisons, [](const auto& c) { return !c.wrong_lse_heads.empty(); });
  print("{:10}{}: error {:.1e}, tolerance {:.0e}{}\n", label, wrong.empty() ? "right" : "WRONG",
        worst, tolerance, wrong_lse ? ", and the LSE differs" : "");
  int shown = 0;
  for (const auto& [request, queries] : wrong) {
    if (shown++ == kRequestsShown) {
      print("            and {} more requests\n", wrong.size() - kRequestsShown);
      break;
    }
    print("            request {}, queries {}\n", request, test::ranges(queries));
  }
  return wrong.empty();
}

bool audit_results(const CaptureT& capture, Outputs replayed, bool all) {
  std::vector<Outputs> results;
  results.push_back(std::move(replayed));
  if (capture.has_tensors) {
    results.push_back(
        {capture.out->data, capture.lse ? capture.lse->data : std::vector<uint8_t>()});
  }
  const test::Audit audit(capture);
  const auto comparisons = audit.compare(results, affordable_products(all));
  const int64_t compared = std::ssize(comparisons[0]);
  report_compared(compared, audit.queries(), "queries");

  const attn_plan_desc plan = formats::desc_of(*capture.plan);
  const bool replay_is_right = report_errors("replay", comparisons[0], ref_tolerance(&plan));
  if (!capture.has_tensors) return replay_is_right;
  const bool record_is_right = report_errors("recorded", comparisons[1], ref_tolerance(&plan));
  report_bits(audit.same_bits(results[0], results[1]));
  return replay_is_right && record_is_right;
}

bool replay(const ReplaySettings& settings, CaptureT& capture) {
  print("{}", summary(capture));
  test::Target target(timed_target(settings.backend));
  const Plan plan =
      create_plan(target.backend(), plan_for(target.backend(), capture, settings.kernels));
  report_device(target, KernelFlags(describe_plan(plan.get())).text());

  require_memory(tensors_of(capture));
  if (!capture.has_tensors) test::invent_inputs(capture);
  const test::ReplayDevice device = replay_device(target);
  const Replay replay(device, plan.get(), capture);
  const bool had_no_fault = report_status("recorded", capture.status);
  if (!report_status("replay", replay.step())) return false;
  const bool right = audit_results(capture, replay.outputs(), settings.all);
  report_time(target, "attn_run", [&](int) { return replay.run(); });
  return had_no_fault && right;
}

}  // namespace

int run_replay(const ReplaySettings& settings) {
  if (formats::is_kind(formats::kRecurFile, settings.path)) return replay_recur(settings);
  if (formats::is_kind(formats::kSelectFile, settings.path)) return replay_select(settings);
  CaptureT capture = formats::read_capture(settings.path);
  if (!settings.json) return replay(settings, capture) ? 0 : kExitFailure;
  print("{}\n", to_json(std::move(capture)));
  return 0;
}

}  // namespace attn::cli
