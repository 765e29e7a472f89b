#include "kernels/portable/kernels.h"

#include "kernels/portable/fit.h"
#include "kernels/portable/launch.h"
#include "src/base/routine.h"

namespace attn {
namespace {

constexpr int32_t kPriority = 10;

void supports_nvidia(const Device& device, Reasons& reasons) {
  if (device.arch < 80) reasons.push_back(text("needs sm_80 or later, not ", device.architecture));
}

void supports_amd(const Device& device, Reasons& reasons) {
  if (device.arch != 0x90a && device.arch != 0x942) {
    reasons.push_back(text("needs gfx90a or gfx942, not ", device.architecture));
  }
}

void supports_types(const Device& device, const Problem& problem, Reasons& reasons) {
  const auto supports_input = [&](const char* field, attn_dtype dtype) {
    if (dtype == ATTN_DTYPE_F32) {
      reasons.push_back(text(field, " is f32, but must be bf16, f16 or FP8"));
    } else if (dtype == ATTN_DTYPE_E4M3FNUZ && device.type != ATTN_DEVICE_HIP) {
      reasons.push_back(text(field, " is e4m3fnuz, but NVIDIA's FP8 is e4m3"));
    }
  };
  supports_input("q_dtype", problem.q_dtype);
  supports_input("kv_dtype", problem.kv_dtype);
  if (dtype_bytes(problem.q_dtype) == 2 && dtype_bytes(problem.kv_dtype) == 2 &&
      problem.q_dtype != problem.kv_dtype) {
    reasons.emplace_back("q_dtype and kv_dtype mix bf16 and f16, but must agree unless one is FP8");
  }
}

template <attn_phase kPhase>
void supports(const Device& device, const Problem& problem, Reasons& reasons) {
  supports_types(device, problem, reasons);
  supports_gpu_head_sizes(problem, reasons);
  supports_gpu_row_format(problem, reasons);
  if (kPhase == ATTN_PHASE_PREFILL && problem.sparse()) {
    reasons.emplace_back("top_k or extra_ratio is set");
  }
  const portable::Launch launch = portable::fit(device, problem, kPhase);
  if (launch.rows == 0) {
    reasons.push_back(text("head sizes are ", problem.dim_qk, " and ", problem.dim_v,
                           ", but must be at most 512, or with v_in_k 576 and 512"));
  } else if (launch.shared_bytes > device.shared_memory_bytes) {
    reasons.push_back(text("shared_memory_bytes is ", device.shared_memory_bytes,
                           ", but these head sizes need ", launch.shared_bytes));
  }
}

template <attn_phase kPhase>
Tiling tiling(const Device& device, const Problem& problem) {
  const portable::Launch launch = portable::fit(device, problem, kPhase);
  Tiling tiling{launch.rows, portable::kShapes[launch.shape].keys, launch.workers};
  if (kPhase == ATTN_PHASE_DECODE)
    tiling.max_query_len = greater(launch.rows / problem.group.value, 1);
  return tiling;
}

template <attn_phase kPhase>
const KernelCode* code(const Device& device) {
  static constexpr KernelCode kCode{[](const Device& gpu, const Problem& problem) {
                                      ATTN_GPU_FUNCTION(portable::load_attention)(
                                          gpu, problem, portable::fit(gpu, problem, kPhase));
                                    },
                                    [](const Device& gpu, const RunParams& params, void* stream) {
                                      ATTN_GPU_FUNCTION(portable::launch_attention)(
                                          gpu, params, portable::fit(gpu, params.problem, kPhase),
                                          stream);
                                    }};
  const bool built = device.type == ATTN_DEVICE_CUDA ? cuda_code_for(device.arch) != 0
                                                     : hip::has_code_for(device.architecture);
  return built ? &kCode : nullptr;
}

template <attn_phase kPhase>
constexpr AttentionKernel row(const char* name, attn_device_type type) {
  return {
      {name, kPhase, type, kPriority, type == ATTN_DEVICE_CUDA ? supports_nvidia : supports_amd},
      supports<kPhase>,
      tiling<kPhase>,
      code<kPhase>};
}

}  // namespace

constinit const AttentionKernel kPortableDecode =
    row<ATTN_PHASE_DECODE>("portable_decode", ATTN_DEVICE_CUDA);
constinit const AttentionKernel kPortablePrefill =
    row<ATTN_PHASE_PREFILL>("portable_prefill", ATTN_DEVICE_CUDA);
constinit const AttentionKernel kMfmaDecode =
    row<ATTN_PHASE_DECODE>("mfma_decode", ATTN_DEVICE_HIP);
constinit const AttentionKernel kMfmaPrefill =
    row<ATTN_PHASE_PREFILL>("mfma_prefill", ATTN_DEVICE_HIP);

}  // namespace attn
