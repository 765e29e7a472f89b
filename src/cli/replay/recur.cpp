// attn replay, for a capture of attn_recur.
#include "src/cli/error.h"
#include "src/cli/replay/operations.h"
#include "src/cli/replay/show.h"
#include "src/cli/text.h"
#include "src/verify/recur/replay.h"

namespace attn::cli {
namespace {

using formats::RecurCaptureT;

// With the captured kernels if they work here, unless flags ask for others.
Plan plan_for(const attn_backend* backend, const RecurCaptureT& capture, const KernelFlags& flags) {
  if (flags.decode_workers != 0 || flags.split_keys != 0) {
    throw InputError(
        "attn_recur has no split settings: give only --decode-kernel and --prefill-kernel");
  }
  attn_recur_desc desc = formats::desc_of(*capture.plan);
  attn_plan* plan = nullptr;
  desc.decode_kernel = capture.choice->decode_kernel.c_str();
  desc.prefill_kernel = capture.choice->prefill_kernel.c_str();
  if (flags.empty() && attn_recur_plan_create(backend, &desc, &plan) == ATTN_OK) return Plan(plan);
  desc.decode_kernel = c_str_or_null(flags.decode);
  desc.prefill_kernel = c_str_or_null(flags.prefill);
  require_ok(attn_recur_plan_create(backend, &desc, &plan));
  return Plan(plan);
}

std::string kernels_of(const attn_plan* plan) {
  auto desc = sized<attn_recur_desc>();
  require_ok(attn_recur_plan_describe(plan, &desc));
  const auto choice = formats::choice_of(
      {.decode_kernel = desc.decode_kernel, .prefill_kernel = desc.prefill_kernel});
  return trim(choice->decode_kernel + " " + choice->prefill_kernel);
}

bool report_verdict(const char* label, const test::RecurVerdict& verdict) {
  return report_problems(
      label, std::format(": error {:.1e}, tolerance {:.0e}", verdict.error, verdict.tolerance),
      verdict.problems);
}

bool audit_results(const RecurCaptureT& capture, test::RecurResult replayed, bool all) {
  std::vector<test::RecurResult> results;
  results.push_back(std::move(replayed));
  if (capture.has_tensors) results.push_back(test::recorded_result(capture));
  const test::RecurAudit audit = test::audit(capture, results, affordable_products(all));
  report_compared(audit.compared, audit.requests, "requests");
  const bool replay_is_right = report_verdict("replay", audit.verdicts[0]);
  if (!capture.has_tensors) return replay_is_right;
  const bool record_is_right = report_verdict("recorded", audit.verdicts[1]);
  report_bits(test::same_bits(capture, results[0], results[1]));
  return replay_is_right && record_is_right;
}

bool replay(const ReplaySettings& settings, RecurCaptureT& capture) {
  print("{}", summary(capture));
  test::Target target(timed_target(settings.backend));
  const Plan plan = plan_for(target.backend(), capture, settings.kernels);
  report_device(target, kernels_of(plan.get()));

  require_memory(tensors_of(capture));
  if (!capture.has_tensors) test::invent_inputs(capture);
  const test::ReplayDevice device = replay_device(target);
  const test::RecurReplay replay(device, plan.get(), capture);
  const bool had_no_fault = report_status("recorded", capture.status);
  if (!report_status("replay", replay.step())) return false;
  const bool right = audit_results(capture, replay.result(), settings.all);
  report_time(target, "attn_recur", [&](int) { return replay.run(); });
  return had_no_fault && right;
}

}  // namespace

int replay_recur(const ReplaySettings& settings) {
  RecurCaptureT capture = formats::read_recur_capture(settings.path);
  if (!settings.json) return replay(settings, capture) ? 0 : kExitFailure;
  print("{}\n", to_json(std::move(capture)));
  return 0;
}

}  // namespace attn::cli
