#include "kernels/sm90/kernels.h"

#include "kernels/sm90/recur/launch.h"
#include "src/base/dtype.h"

namespace attn::recur {
namespace {

constexpr int32_t kPriority = 100;

void supports_bf16(const Problem& problem, Reasons& reasons) {
  if (problem.dtype != ATTN_DTYPE_BF16)
    reasons.push_back(text("dtype is ", dtype_name(problem.dtype), ", not bf16"));
}

void supports(const Problem& problem, Reasons& reasons) {
  supports_usual_sizes(problem, reasons);
  supports_bf16(problem, reasons);
  if (problem.state_dtype != ATTN_DTYPE_F32)
    reasons.push_back(text("state_dtype is ", dtype_name(problem.state_dtype), ", not f32"));
}

void supports_in_chunks(const Problem& problem, Reasons& reasons) {
  supports_chunks(problem, reasons);
  supports_bf16(problem, reasons);
  if (problem.state_dtype == ATTN_DTYPE_F16)
    reasons.emplace_back("state_dtype is f16, not f32 or bf16");
}

bool is_built(const Device& /*device*/) { return ATTN_WITH_SM90 != 0; }

#if ATTN_WITH_SM90
constexpr Routine<RunParams> kCode{nullptr, {"", sm90::load_tokens}, {"", sm90::launch_tokens}};
constexpr Routine<RunParams> kChunks{nullptr, {"", sm90::load_chunks}, {"", sm90::launch_chunks}};
#else
constexpr Routine<RunParams> kCode{};
constexpr Routine<RunParams> kChunks{};
#endif

}  // namespace

constinit const RecurKernel kSm90Kernel{
    {"sm90_recur", ATTN_PHASE_DECODE, ATTN_DEVICE_CUDA, kPriority, supports_hopper},
    supports,
    is_built,
    kCode};
constinit const RecurKernel kSm90Chunks{
    {"sm90_chunks", ATTN_PHASE_PREFILL, ATTN_DEVICE_CUDA, kPriority, supports_hopper},
    supports_in_chunks,
    is_built,
    kChunks};

}  // namespace attn::recur
