attn_host_sources(attn_core api/api.cpp)
attn_cuda_sources(attn_backend_cuda backends/cuda/runtime.cpp)
