// Stands in for captures and tuning profiles in a build without Flatbuffers.
#include "src/capture/capture.h"
#include "src/core/tuning.h"

namespace attn {
namespace {

constexpr const char* kWhyNot =
    "this libattn was built without Flatbuffers, which its files need: install flatc and its "
    "headers, and build again";

}  // namespace

Profile::Profile(const std::string& /*path*/, const attn_device_info& /*device*/, bool /*is_real*/)
    : note_(text("not applied: ", kWhyNot)) {}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
const Tuning* Profile::find(const attn_plan_desc& /*plan*/) const { return nullptr; }

void capture(const AttentionPlan& /*plan*/, const Caches& /*caches*/, const attn_batch& /*batch*/,
             const attn_run_args& /*args*/, const attn_capture_desc& /*desc*/, void* /*stream*/) {
  fail(ATTN_ERROR_UNSUPPORTED, kWhyNot);
}

void capture(const select::SelectPlan& /*plan*/, const Cache& /*cache*/,
             const attn_batch& /*batch*/, const attn_select_args& /*args*/,
             const attn_capture_desc& /*desc*/, void* /*stream*/) {
  fail(ATTN_ERROR_UNSUPPORTED, kWhyNot);
}

void capture(const recur::RecurPlan& plan, const recur::State& state,
             const recur::State* draft_state, const attn_batch& /*batch*/,
             const attn_recur_args& args, const attn_capture_desc& /*desc*/, void* stream) {
  plan.run(state, draft_state, args, stream);
  fail(ATTN_ERROR_UNSUPPORTED, kWhyNot);
}

}  // namespace attn
