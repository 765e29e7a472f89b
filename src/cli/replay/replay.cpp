// attn replay: runs a capture again, compares it with float64 and times it.
#include <algorithm>
#include <map>

#include "src/cli/bench/timing.h"
#include "src/cli/commands.h"
#include "src/cli/error.h"
#include "src/cli/explain/choice.h"
#include "src/cli/replay/show.h"
#include "src/cli/text.h"
#include "src/verify/replay_arguments.h"
#include "src/verify/replay_audit.h"

namespace attn::cli {
namespace {

using formats::CaptureT;
using test::Outputs;

constexpr double kProductsPerThread = 3e9;  // A few seconds.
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
  if (flags.empty() && can_use(backend, captured)) return captured;
  flags.apply(&desc);
  return desc;
}

class Replay {
 public:
  Replay(test::Target& target, const attn_plan* plan, const CaptureT& capture)
      : target_(target), plan_(plan), arguments_(capture, [this](const void* data, uint64_t bytes) {
          return place(data, bytes);
        }) {
    attn_run_args& args = arguments_.run;
    require_ok(attn_plan_workspace_size(plan, &args.workspace_bytes));
    args.workspace = place(nullptr, args.workspace_bytes);
    const auto create = [&](const attn_cache_desc& desc) {
      attn_cache* cache = nullptr;
      require_ok(attn_cache_create(target.backend(), &desc, &cache));
      return cache;
    };
    if (capture.pages) cache_.reset(create(arguments_.cache));
    if (capture.extra_pages) extra_cache_.reset(create(arguments_.extra_cache));
    args.extra_cache = extra_cache_.get();
  }

  // Returns the status record.
  uint64_t step() {
    const attn_run_args& args = arguments_.run;
    const auto require_launched = [](attn_status status) {
      if (status != ATTN_ERROR_METADATA) require_ok(status);
    };
    require_launched(attn_schedule(plan_, &arguments_.batch, args.workspace, args.workspace_bytes,
                                   target_.stream()));
    require_launched(run());
    uint64_t record = 0;
    target_.download(&record, args.status, sizeof record);
    return record;
  }

  Outputs outputs() {
    return arguments_.outputs(std::bind_front(&test::Target::download, &target_));
  }

  double microseconds() {
    return time_calls(target_, [&](int) { return run(); }, 1).us;
  }

 private:
  void* place(const void* data, uint64_t bytes) {
    void* memory = target_.allocate("a buffer", bytes, 0xFF);
    if (data != nullptr) target_.upload(memory, data, bytes);
    return memory;
  }

  attn_status run() { return attn_run(plan_, cache_.get(), &arguments_.run, target_.stream()); }

  test::Target& target_;
  const attn_plan* plan_;
  test::Arguments arguments_;
  Cache cache_;
  Cache extra_cache_;
};

// Each of these two returns whether all is well.
bool report_status(const char* label, uint64_t record) {
  if (attn_fault_decode(record, nullptr) == ATTN_OK) return true;
  const std::string message = attn_last_error();
  print("{:10}FAULT:{}\n", label, message.substr(message.find(':') + 1));
  return false;
}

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
  const auto comparisons =
      audit.compare(results, all ? INFINITY : kProductsPerThread * test::host_threads());
  const int64_t compared = std::ssize(comparisons[0]);
  print("compared  {} of {} queries with float64{}\n", compared, audit.queries(),
        compared < audit.queries() ? "; --all takes the rest" : "");

  const attn_plan_desc plan = formats::desc_of(*capture.plan);
  const bool replay_is_right = report_errors("replay", comparisons[0], ref_tolerance(&plan));
  if (!capture.has_tensors) return replay_is_right;
  const bool record_is_right = report_errors("recorded", comparisons[1], ref_tolerance(&plan));
  print("bits      {}\n", audit.same_bits(results[0], results[1]) ? "the same" : "differ");
  return replay_is_right && record_is_right;
}

bool replay(const ReplaySettings& settings, CaptureT& capture) {
  print("{}", summary(capture));
  test::Target target(timed_target(settings.backend));
  const Plan plan =
      create_plan(target.backend(), plan_for(target.backend(), capture, settings.kernels));
  const attn_device_info& device = target.info();
  print("replayed  on {} ({}), by {}\n", device.name, device.architecture,
        KernelFlags(describe_plan(plan.get())).text());
  print_profile_note(device);

  uint64_t bytes = 0;
  for (const formats::ShapedTensor& shaped : tensors_of(capture)) bytes += shaped.bytes();
  test::require_host_memory(static_cast<double>(bytes));
  if (!capture.has_tensors) test::invent_inputs(capture);
  Replay replay(target, plan.get(), capture);
  const bool had_no_fault = report_status("recorded", capture.status);
  if (!report_status("replay", replay.step())) return false;
  const bool right = audit_results(capture, replay.outputs(), settings.all);
  print("time      {:.1f} us for one attn_run\n", replay.microseconds());
  return had_no_fault && right;
}

}  // namespace

int run_replay(const ReplaySettings& settings) {
  CaptureT capture = formats::read_capture(settings.path);
  if (!settings.json) return replay(settings, capture) ? 0 : kExitFailure;
  print("{}\n", to_json(std::move(capture)));
  return 0;
}

}  // namespace attn::cli
