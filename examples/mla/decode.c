/* MLA decode absorbs the up-projection into Q, and attends to the cache as it is. */
#include "examples/mla/layer.h"

double decode(Layer* layer, const int* cached_lens) {
  Machine* machine = &layer->machine;
  const attn_plan_desc desc = {.struct_size = sizeof desc,
                               .q_heads = kHeads,
                               .kv_heads = 1,
                               .dim_qk = kLatentDim + kRopeDim,
                               .dim_v = kLatentDim,
                               .page_size = kPageSize,
                               .scale = SOFTMAX_SCALE,
                               .causal = 1,
                               .max_requests = kRequests,
                               .max_tokens = kRequests,
                               .max_query_len = 1,
                               .max_kv_len = kMaxKvLen};
  attn_plan* plan = NULL;
  check(attn_plan_create(machine->backend, &desc, &plan));
  const Buffer workspace = machine_workspace(machine, plan);
  const Buffer kv_lens = machine_alloc(machine, sizeof(int32_t[kRequests]));
  const Buffer q = machine_alloc(machine, sizeof(Absorbed[kRequests]));
  const Buffer out = machine_alloc(machine, sizeof(Absorbed[kRequests]));

  int32_t lens[kRequests];
  for (int r = 0; r < kRequests; r++) lens[r] = cached_lens[r] + 1;
  machine_upload(machine, kv_lens, lens);
  const Rows rows = rows_between(cached_lens, lens);
  const Query* queries = begin_step(layer, &rows);
  static Absorbed absorbed[kRequests];
  for (int r = 0; r < kRequests; r++) model_absorb(&queries[r], &absorbed[r]);
  machine_upload(machine, q, absorbed);

  const Rows* on_device = layer->q_rows.data;
  const attn_batch batch = {.struct_size = sizeof batch,
                            .num_requests = kRequests,
                            .q_offsets = on_device->offsets,
                            .q_offsets_bytes = sizeof on_device->offsets,
                            .kv_lens = kv_lens.data,
                            .kv_lens_bytes = kv_lens.bytes};
  check(attn_schedule(plan, &batch, workspace.data, workspace.bytes, machine->stream));

  /* Q comes in two parts: the absorbed one, and the RoPE part where the projection left it. */
  const Buffer rope = buffer_from(layer->q, sizeof(bf16[kNopeDim]));
  const attn_run_args args = {.struct_size = sizeof args,
                              .num_tokens = kRequests,
                              .workspace = workspace.data,
                              .workspace_bytes = workspace.bytes,
                              .page_table = &layer->table,
                              .q = q.data,
                              .q_bytes = q.bytes,
                              .rope_dim = kRopeDim,
                              .q_rope = rope.data,
                              .q_rope_bytes = rope.bytes,
                              .q_rope_token_stride = sizeof(Query) / sizeof(bf16),
                              .q_rope_head_stride = kNopeDim + kRopeDim,
                              .out = out.data,
                              .out_bytes = out.bytes};
  check(attn_run(plan, layer->cache, &args, machine->stream));

  static Output released[kRequests];
  machine_download(machine, absorbed, out);
  for (int r = 0; r < kRequests; r++) model_release(&absorbed[r], &released[r]);
  attn_plan_destroy(plan);
  return worst_error(&rows, released);
}
