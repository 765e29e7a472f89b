attn_host_sources(attn_merge merge.cpp)
attn_cuda_sources(attn_merge_cuda merge.cu)
