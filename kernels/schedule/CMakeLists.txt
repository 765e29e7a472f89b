attn_host_sources(attn_schedule_host host.cpp layout.cpp)
attn_cuda_sources(attn_schedule_cuda finish.cu schedule.cu)
