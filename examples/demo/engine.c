#include "examples/demo/engine.h"

const attn_plan_desc kPlanDesc = {.struct_size = sizeof(attn_plan_desc),
                                  .q_heads = kQHeads,
                                  .kv_heads = kKvHeads,
                                  .dim_qk = kDim,
                                  .q_dtype = ATTN_DTYPE_BF16,
                                  .page_size = kPageSize,
                                  .causal = 1,
                                  .max_requests = kMaxRequests,
                                  .max_tokens = kMaxTokens,
                                  .max_kv_len = kMaxKvLen};

static attn_status enqueue_layer(const Engine* engine, const Layer* layer, void* stream) {
  const Batch* batch = engine->batch.data; /* On the device: only its addresses are used here. */

  /* Q, K and V are read in place, as slices of the fused projection. */
  const Buffer k = buffer_from(layer->qkv, offsetof(Qkv, k));
  const Buffer v = buffer_from(layer->qkv, offsetof(Qkv, v));
  const int64_t token_stride = sizeof(Qkv) / sizeof(bf16);

  const attn_write_args write = {.struct_size = sizeof write,
                                 .num_tokens = kMaxTokens,
                                 .slots = batch->slots,
                                 .slots_bytes = sizeof batch->slots,
                                 .k = k.data,
                                 .k_bytes = k.bytes,
                                 .k_token_stride = token_stride,
                                 .k_head_stride = kDim,
                                 .v = v.data,
                                 .v_bytes = v.bytes,
                                 .v_token_stride = token_stride,
                                 .v_head_stride = kDim,
                                 .status = engine->status.data};
  TRY(attn_cache_write(layer->cache, &write, stream));

  const attn_page_table table = {.struct_size = sizeof table,
                                 .pages = batch->page_table,
                                 .pages_bytes = sizeof batch->page_table,
                                 .columns = kMaxPages};
  const attn_run_args run = {.struct_size = sizeof run,
                             .num_tokens = kMaxTokens,
                             .workspace = engine->workspace.data,
                             .workspace_bytes = engine->workspace.bytes,
                             .page_table = &table,
                             .q = layer->qkv.data,
                             .q_bytes = layer->qkv.bytes,
                             .q_token_stride = token_stride,
                             .q_head_stride = kDim,
                             .out = layer->out.data,
                             .out_bytes = layer->out.bytes,
                             .status = engine->status.data};
  return attn_run(engine->plan, layer->cache, &run, stream);
}

/* One step. No length is known here, which is why one capture serves all steps. */
static attn_status enqueue_step(void* context, void* stream) {
  const Engine* engine = context;
  const Batch* batch = engine->batch.data;
  const attn_batch lengths = {.struct_size = sizeof lengths,
                              .num_requests = kMaxRequests,
                              .q_offsets = batch->q_offsets,
                              .q_offsets_bytes = sizeof batch->q_offsets,
                              .kv_lens = batch->kv_lens,
                              .kv_lens_bytes = sizeof batch->kv_lens,
                              .status = engine->status.data};
  TRY(attn_schedule(engine->plan, &lengths, engine->workspace.data, engine->workspace.bytes,
                    stream));
  for (int i = 0; i < kLayers; i++) TRY(enqueue_layer(engine, &engine->layers[i], stream));
  return ATTN_OK;
}

static Layer create_layer(Machine* machine) {
  const uint64_t bytes = sizeof(bf16[kNumPages][kPageSize][kKvHeads][kDim]);
  const attn_cache_desc desc = {.struct_size = sizeof desc,
                                .dtype = ATTN_DTYPE_BF16,
                                .num_pages = kNumPages,
                                .page_size = kPageSize,
                                .kv_heads = kKvHeads,
                                .dim_qk = kDim,
                                .k = machine_alloc(machine, bytes).data,
                                .k_bytes = bytes,
                                .v = machine_alloc(machine, bytes).data,
                                .v_bytes = bytes};
  Layer layer = {.qkv = machine_alloc(machine, sizeof(Qkv[kMaxTokens])),
                 .out = machine_alloc(machine, sizeof(Output[kMaxTokens]))};
  check(attn_cache_create(machine->backend, &desc, &layer.cache));
  return layer;
}

void engine_create(Engine* engine, Machine* machine) {
  check(attn_plan_create(machine->backend, &kPlanDesc, &engine->plan));
  engine->workspace = machine_workspace(machine, engine->plan);
  engine->batch = machine_alloc(machine, sizeof(Batch));
  engine->status = machine_alloc(machine, sizeof(uint64_t));
  for (int i = 0; i < kLayers; i++) engine->layers[i] = create_layer(machine);
  /* The CPU has no graphs: there each replay calls enqueue_step. */
  engine->graph = device_capture(machine->device, enqueue_step, engine);
  machine_wait(machine);
}

void engine_destroy(Engine* engine, Machine* machine) {
  device_graph_free(machine->device, engine->graph);
  for (int i = 0; i < kLayers; i++) attn_cache_destroy(engine->layers[i].cache);
  attn_plan_destroy(engine->plan);
}

void engine_step(Engine* engine, Machine* machine, const Batch* batch) {
  machine_upload(machine, engine->batch, batch);
  device_replay(machine->device, engine->graph);

  /* Bad metadata, such as a page id out of range, is reported here and never faults. */
  uint64_t status = 0;
  machine_download(machine, &status, engine->status);
  check(attn_fault_decode(status, NULL));
}
