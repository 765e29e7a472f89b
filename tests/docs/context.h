/* The names that the C snippets in the docs use without declaring them. */
#include <attn/attn.h>
#include <stdio.h>
#include <stdlib.h>

extern attn_backend* backend;
extern attn_plan* plan;
extern attn_cache *cache, *caches[];
extern attn_plan_desc plan_desc;
extern attn_batch batch;
extern attn_run_args run, run_args[];
extern attn_write_args write_args[];
extern attn_state* states[];
extern attn_recur_args recur_args[];
extern void *workspace, *stream, *out;
extern uint64_t bytes, record;
extern int32_t layers, requests, tokens, heads, dim, pages, page_size, rank, ranks;
extern float *outs, *lses, *sinks;

/* vLLM and SGLang. */
extern uint16_t* kv;
extern int64_t strides[], req_pool_indices[], max_context_len;
extern int32_t req_to_token[];

/* NCCL. */
enum { ncclFloat };
extern void* comm;
int ncclGroupStart(void);
int ncclGroupEnd(void);
int ncclAllGather(const void* from, void* to, size_t count, int type, void* group, void* queue);
