// attn replay, for a capture of attn_select.
#include "src/cli/error.h"
#include "src/cli/replay/operations.h"
#include "src/cli/replay/show.h"
#include "src/cli/text.h"
#include "src/verify/select/replay.h"

namespace attn::cli {
namespace {

using formats::SelectCaptureT;
using test::SelectReplay;

// With the captured kernel if it works here, unless a flag asks for another.
Plan plan_for(const attn_backend* backend, const SelectCaptureT& capture,
              const KernelFlags& flags) {
  if (!flags.prefill.empty() || flags.decode_workers != 0 || flags.split_keys != 0) {
    throw InputError("attn_select has one kernel and no split settings: give only --decode-kernel");
  }
  attn_select_desc desc = formats::desc_of(*capture.plan);
  attn_plan* plan = nullptr;
  desc.kernel = capture.choice->decode_kernel.c_str();
  if (flags.empty() && attn_select_plan_create(backend, &desc, &plan) == ATTN_OK) return Plan(plan);
  desc.kernel = c_str_or_null(flags.decode);
  require_ok(attn_select_plan_create(backend, &desc, &plan));
  return Plan(plan);
}

bool audit(const SelectCaptureT& capture, const SelectReplay& replay, bool all) {
  const SelectReplay::Result replayed = replay.result();
  const SelectReplay::Result recorded = capture.has_tensors ? replay.recorded() : replayed;
  // Each result is scored by itself.
  const auto tokens = replay.choose(replayed, recorded, affordable_products(all) / 2);
  report_compared(std::ssize(tokens), capture.num_tokens, "rows");
  const bool replay_is_right = report_problems("replay", "", replay.wrong_lists(replayed, tokens));
  if (!capture.has_tensors) return replay_is_right;
  const bool record_is_right =
      report_problems("recorded", "", replay.wrong_lists(recorded, tokens));
  report_bits(replayed.indices == recorded.indices && replayed.index_lens == recorded.index_lens);
  return replay_is_right && record_is_right;
}

bool replay(const ReplaySettings& settings, SelectCaptureT& capture) {
  print("{}", summary(capture));
  test::Target target(timed_target(settings.backend));
  const Plan plan = plan_for(target.backend(), capture, settings.kernels);
  auto desc = sized<attn_select_desc>();
  require_ok(attn_select_plan_describe(plan.get(), &desc));
  report_device(target, desc.kernel);

  require_memory(tensors_of(capture));
  if (!capture.has_tensors) test::invent_inputs(capture);
  const test::ReplayDevice device = replay_device(target);
  const SelectReplay replay(device, plan.get(), capture);
  const bool had_no_fault = report_status("recorded", capture.status);
  if (!report_status("replay", replay.step())) return false;
  const bool right = audit(capture, replay, settings.all);
  report_time(target, "attn_select", [&](int) { return replay.run(); });
  return had_no_fault && right;
}

}  // namespace

int replay_select(const ReplaySettings& settings) {
  SelectCaptureT capture = formats::read_select_capture(settings.path);
  if (!settings.json) return replay(settings, capture) ? 0 : kExitFailure;
  print("{}\n", to_json(std::move(capture)));
  return 0;
}

}  // namespace attn::cli
