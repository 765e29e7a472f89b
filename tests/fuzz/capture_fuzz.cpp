// Reads a capture, and if it is sound and small does what attn replay does with it.
#include "src/verify/recur/replay.h"
#include "src/verify/replay_arguments.h"
#include "src/verify/replay_audit.h"
#include "src/verify/select/replay.h"
#include "tests/fuzz/fuzz.h"

namespace attn::fuzz {
namespace {

constexpr int32_t kLongest = 1 << 12;

// Larger ones are valid, and only slow.
bool are_small(const std::vector<formats::ShapedTensor>& tensors) {
  return std::ranges::all_of(tensors,
                             [](const auto& shaped) { return shaped.bytes() <= (1 << 16); });
}

bool is_small(const formats::CaptureT& capture) {
  if (!are_small(tensors_of(capture))) return false;
  const formats::PlanT& plan = *capture.plan;
  return plan.max_kv_len <= kLongest && plan.q_heads <= 64 && plan.top_k <= 64 &&
         plan.block_size <= kLongest;
}

void replay(formats::CaptureT& capture) {
  attn_plan_desc desc = formats::desc_of(*capture.plan);
  formats::apply(*capture.choice, desc);
  const auto plan = make_plan(cpu(), desc);
  if (plan == nullptr || !is_small(capture)) return;
  if (!capture.has_tensors) test::invent_inputs(capture);

  Memory memory;
  test::Arguments call(capture,
                       [&](const void* data, uint64_t bytes) { return memory.place(data, bytes); });
  attn_run_args& args = call.run;
  succeeded(attn_plan_workspace_size(plan.get(), &args.workspace_bytes));
  args.workspace = memory.place(nullptr, args.workspace_bytes);
  const auto cache = capture.pages ? make_cache(call.cache) : nullptr;
  const auto extra_cache = capture.extra_pages ? make_cache(call.extra_cache) : nullptr;
  args.extra_cache = extra_cache.get();
  const bool scheduled = succeeded(
      attn_schedule(plan.get(), &call.batch, args.workspace, args.workspace_bytes, nullptr));
  if (!succeeded(attn_run(plan.get(), cache.get(), &args, nullptr)) || !scheduled) return;

  const test::Outputs outputs = call.outputs(
      [](void* to, const void* from, uint64_t bytes) { std::memcpy(to, from, bytes); });
  const test::SingleThreaded alone;
  const test::Audit audit(capture);
  if (!audit.same_bits(outputs, outputs) || audit.compare({outputs}, 1e5).size() != 1) std::abort();
}

test::ReplayDevice device_with(Memory& memory) {
  return {cpu(), nullptr, std::bind_front(&Memory::place, &memory),
          [](void* to, const void* from, uint64_t bytes) { std::memcpy(to, from, bytes); },
          [](attn_status status) {
            if (!succeeded(status)) fail(status, "refused");
          }};
}

void replay(formats::SelectCaptureT capture) {
  const attn_select_desc desc = formats::desc_of(*capture.plan);
  if (!are_small(tensors_of(capture)) || desc.max_kv_len > kLongest) return;
  Memory memory;
  const test::ReplayDevice device = device_with(memory);
  attn_plan* made = nullptr;
  device.check(attn_select_plan_create(cpu(), &desc, &made));
  const std::shared_ptr<attn_plan> plan(made, attn_plan_destroy);
  if (!capture.has_tensors) test::invent_inputs(capture);
  const test::SelectReplay call(device, made, capture);
  if (call.step() != 0) return;
  const test::SingleThreaded alone;
  const auto result = capture.has_tensors ? call.recorded() : call.result();
  call.wrong_lists(result, call.choose(result, call.result(), 1e5));
}

void replay(formats::RecurCaptureT capture) {
  const attn_recur_desc desc = formats::desc_of(*capture.plan);
  if (!are_small(tensors_of(capture))) return;
  Memory memory;
  const test::ReplayDevice device = device_with(memory);
  attn_plan* made = nullptr;
  device.check(attn_recur_plan_create(cpu(), &desc, &made));
  const std::shared_ptr<attn_plan> plan(made, attn_plan_destroy);
  if (!capture.has_tensors) test::invent_inputs(capture);
  const test::RecurReplay call(device, made, capture);
  if (call.step() != 0) return;
  const test::SingleThreaded alone;
  const auto result = capture.has_tensors ? test::recorded_result(capture) : call.result();
  if (!same_bits(capture, result, result)) std::abort();
  test::audit(capture, {call.result(), result}, 1e5);
}

void replay(const std::string& path) {
  if (formats::is_kind(formats::kRecurFile, path)) return replay(formats::read_recur_capture(path));
  if (formats::is_kind(formats::kSelectFile, path))
    return replay(formats::read_select_capture(path));
  formats::CaptureT capture = formats::read_capture(path);
  replay(capture);
}

}  // namespace
}  // namespace attn::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace attn;
  try {
    fuzz::replay(fuzz::as_file(data, size));
  } catch (const Error& refusal) {
    fuzz::succeeded(refusal.status());
  } catch (const fuzz::Memory::TooLarge&) {
    return -1;  // Keeps it out of the corpus.
  }
  return 0;
}
