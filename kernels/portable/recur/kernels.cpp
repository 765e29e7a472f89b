#include "kernels/portable/recur/kernels.h"

#include "kernels/portable/recur/chunks/chunk.h"
#include "kernels/portable/recur/launch.h"
#include "src/base/error.h"

namespace attn::recur {
namespace {

constexpr int32_t kPriority = 10;

void supports_device(const Device& device, Reasons& reasons) {
  if (device.type == ATTN_DEVICE_CUDA && device.arch < 80) {
    reasons.push_back(text("needs sm_80 or later, not ", device.architecture));
  }
}

void supports(const Problem& problem, Reasons& reasons) {
  if (problem.dim_k % kPortableDimStep != 0 || problem.dim_k > kMaxPortableDimK) {
    reasons.push_back(text("dim_k is ", problem.dim_k, ", but must be a multiple of ",
                           kPortableDimStep, " up to ", kMaxPortableDimK));
  }
  if (problem.dim_v % kPortableDimStep != 0) {
    reasons.push_back(
        text("dim_v is ", problem.dim_v, ", but must be a multiple of ", kPortableDimStep));
  }
}

void supports_device_in_chunks(const Device& device, Reasons& reasons) {
  supports_device(device, reasons);
  if (device.shared_memory_bytes >= kAdvanceStages * kChunkBytes) return;
  reasons.push_back(text("shared_memory_bytes is ", device.shared_memory_bytes, ", and it needs ",
                         kAdvanceStages * kChunkBytes));
}

void supports_in_chunks(const Problem& problem, Reasons& reasons) {
  supports_chunks(problem, reasons);
  if (problem.dtype == ATTN_DTYPE_F32)
    reasons.emplace_back("dtype is f32, and it multiplies in fp16");
}

bool is_built(const Device& device) {
  return device.type == ATTN_DEVICE_CUDA ? cuda_code_for(device.arch) != 0
                                         : hip::has_code_for(device.architecture);
}

constexpr RecurKernel row(const char* name, attn_device_type type) {
  return {{name, ATTN_PHASE_DECODE, type, kPriority, supports_device},
          supports,
          is_built,
          {.load_on_gpu = ATTN_GPU_FUNCTION(recur::load_portable),
           .launch_on_gpu = ATTN_GPU_FUNCTION(recur::launch_portable)}};
}

constexpr RecurKernel chunked_row(const char* name, attn_device_type type) {
  return {{name, ATTN_PHASE_PREFILL, type, kPriority, supports_device_in_chunks},
          supports_in_chunks,
          is_built,
          {.load_on_gpu = ATTN_GPU_FUNCTION(recur::load_chunks),
           .launch_on_gpu = ATTN_GPU_FUNCTION(recur::launch_chunks)},
          /*stores_chunks=*/true};
}

}  // namespace

constinit const RecurKernel kPortableChunks = chunked_row("portable_chunks", ATTN_DEVICE_CUDA);
constinit const RecurKernel kHipChunks = chunked_row("hip_chunks", ATTN_DEVICE_HIP);
constinit const RecurKernel kPortableKernel = row("portable_recur", ATTN_DEVICE_CUDA);
constinit const RecurKernel kHipKernel = row("hip_recur", ATTN_DEVICE_HIP);

}  // namespace attn::recur
