attn_host_sources(attn_cache cache.cpp)
attn_cuda_sources(attn_cache_cuda cache.cu)
