// Reads a capture, and if it is sound and small does what attn replay does with it.
#include "src/verify/replay_arguments.h"
#include "src/verify/replay_audit.h"
#include "tests/fuzz/fuzz.h"

namespace attn::fuzz {
namespace {

constexpr int32_t kLongest = 1 << 12;

// Larger ones are valid, and only slow.
bool is_small(const formats::CaptureT& capture) {
  for (const formats::ShapedTensor& shaped : tensors_of(capture)) {
    if (shaped.bytes() > (1 << 16)) return false;
  }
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

}  // namespace
}  // namespace attn::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace attn;
  try {
    formats::CaptureT capture = formats::read_capture(fuzz::as_file(data, size));
    fuzz::replay(capture);
  } catch (const Error& refusal) {
    fuzz::succeeded(refusal.status());
  } catch (const fuzz::Memory::TooLarge&) {
    return -1;  // Keeps it out of the corpus.
  }
  return 0;
}
