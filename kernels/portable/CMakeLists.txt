attn_host_sources(attn_portable_host kernels.cpp recur/kernels.cpp select/kernels.cpp)
attn_cuda_sources(attn_portable_cuda bf16.cu f16.cu launch.cpp recur/recur.cu recur/schedule.cu
                  recur/chunks/instances.cu recur/chunks/launch.cpp
                  select/keep_best.cu select/score.cu)
