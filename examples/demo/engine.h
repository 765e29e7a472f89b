/* The attention side of an inference engine: every libattn call of the demo is in engine.c. */
#ifndef ATTN_EXAMPLES_DEMO_ENGINE_H
#define ATTN_EXAMPLES_DEMO_ENGINE_H

#include "examples/demo/model.h"

/* Capacities. One plan, and one graph, serve every step within them. */
enum {
  kMaxRequests = 12,
  kMaxTokens = 256,
  kMaxKvLen = 1024,
  kPageSize = 16,
  kMaxPages = kMaxKvLen / kPageSize, /* Of one request. */
  kNumPages = 256                    /* Of the whole cache. */
};

/* All that changes between steps, besides the tensors. libattn reads it on the device. */
typedef struct Batch {
  int32_t q_offsets[kMaxRequests + 1]; /* A request with no queries is padding. */
  int32_t kv_lens[kMaxRequests];
  int32_t page_table[kMaxRequests][kMaxPages];
  int32_t slots[kMaxTokens]; /* Where each token's K and V go, or -1 for padding. */
} Batch;

typedef struct Layer {
  attn_cache* cache;
  Buffer qkv; /* Qkv[kMaxTokens] */
  Buffer out; /* Output[kMaxTokens] */
} Layer;

typedef struct Engine {
  attn_plan* plan;
  Buffer workspace;
  Buffer batch;
  Buffer status;
  Layer layers[kLayers];
  device_graph* graph;
} Engine;

extern const attn_plan_desc kPlanDesc;

void engine_create(Engine* engine, Machine* machine);
void engine_destroy(Engine* engine, Machine* machine);

/* Runs every layer on `batch` and each layer's `qkv`, and waits for each layer's `out`. */
void engine_step(Engine* engine, Machine* machine, const Batch* batch);

#endif
