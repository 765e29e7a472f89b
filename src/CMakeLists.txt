# The SONAME never changes: docs/api.md says what stays compatible.
set_target_properties(attn PROPERTIES SOVERSION 0)

add_subdirectory(formats)

attn_host_sources(attn_core
  api/api.cpp
  api/errors.cpp
  api/structs.cpp
  backends/cpu/backend.cpp
  backends/cuda/presence.cpp
  base/fault.cpp
  core/architectures.cpp
  core/backend.cpp
  core/buffers.cpp
  core/operands.cpp
  core/plan.cpp
  core/region.cpp
  core/require.cpp
  core/selection.cpp
  core/signature.cpp
  ops/attention/choice.cpp
  ops/attention/descriptor.cpp
  ops/attention/plan.cpp
  ops/attention/registry.cpp
  ops/attention/run_params.cpp
  ops/attention/schedule_params.cpp
  ops/cache/cache.cpp
  ops/cache/write_steps.cpp
  ops/merge/merge.cpp
  ops/recur/descriptor.cpp
  ops/recur/plan.cpp
  ops/recur/state.cpp
  ops/recur/step.cpp
  ops/select/descriptor.cpp
  ops/select/plan.cpp)
if(TARGET attn_formats)
  target_sources(attn_core PRIVATE capture/capture.cpp capture/metadata.cpp capture/reader.cpp
                 capture/recur.cpp capture/select.cpp capture/tensors.cpp core/tuning.cpp)
  target_link_libraries(attn_core PRIVATE attn_formats)
else()
  target_sources(attn_core PRIVATE capture/absent.cpp)
endif()

attn_cuda_sources(attn_backend_cuda
  backends/cuda/backend.cpp
  base/cuda/driver.cpp
  base/cuda/runtime.cpp)
if(NOT ATTN_WITH_CUDA)
  target_sources(attn_core PRIVATE backends/cuda/absent.cpp)
endif()
