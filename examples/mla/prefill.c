/* MLA prefill up-projects K and V. The new tokens attend causally to each other, then without a
 * mask to the cached context, a chunk at a time, and each chunk's result is merged in fp32. */
#include "examples/mla/layer.h"

/* A ragged plan with its workspace, and the fp32 output and LSE of its last run. */
typedef struct Pass {
  attn_plan* plan;
  Buffer workspace, out, lse;
} Pass;

static Pass create_pass(Machine* machine, int causal) {
  const attn_plan_desc desc = {.struct_size = sizeof desc,
                               .q_heads = kHeads,
                               .dim_qk = kNopeDim + kRopeDim,
                               .dim_v = kValueDim,
                               .out_dtype = ATTN_DTYPE_F32,
                               .scale = SOFTMAX_SCALE,
                               .causal = causal,
                               .max_requests = kRequests,
                               .max_tokens = kMaxQueries,
                               .max_kv_len = kChunk};
  Pass pass = {.out = machine_alloc(machine, sizeof(Output[kMaxQueries])),
               .lse = machine_alloc(machine, sizeof(float[kMaxQueries][kHeads]))};
  check(attn_plan_create(machine->backend, &desc, &pass.plan));
  pass.workspace = machine_workspace(machine, pass.plan);
  return pass;
}

/* Up-projects the first `count` tokens of layer->compressed, and attends to them. */
static void run_pass(Layer* layer, const Pass* pass, Buffer kv_rows, int count) {
  static Compressed tokens[kMaxRows];
  static Expanded expanded[kMaxRows];
  machine_download(&layer->machine, tokens, layer->compressed);
  for (int row = 0; row < count; row++) model_expand(&tokens[row], &expanded[row]);
  machine_upload(&layer->machine, layer->expanded, expanded);

  const Rows* queries = layer->q_rows.data;
  const Rows* keys = kv_rows.data;
  const attn_batch batch = {.struct_size = sizeof batch,
                            .num_requests = kRequests,
                            .q_offsets = queries->offsets,
                            .q_offsets_bytes = sizeof queries->offsets,
                            .kv_offsets = keys->offsets,
                            .kv_offsets_bytes = sizeof keys->offsets};
  check(attn_schedule(pass->plan, &batch, pass->workspace.data, pass->workspace.bytes,
                      layer->machine.stream));

  const Buffer v = buffer_from(layer->expanded, sizeof(bf16[kNopeDim]));
  const Buffer rope = buffer_from(layer->compressed, offsetof(Compressed, rope));
  const attn_run_args args = {.struct_size = sizeof args,
                              .num_tokens = kMaxQueries,
                              .workspace = pass->workspace.data,
                              .workspace_bytes = pass->workspace.bytes,
                              .q = layer->q.data,
                              .q_bytes = layer->q.bytes,
                              .out = pass->out.data,
                              .out_bytes = pass->out.bytes,
                              .lse = pass->lse.data,
                              .lse_bytes = pass->lse.bytes,
                              .kv_tokens = count,
                              .k = layer->expanded.data,
                              .k_bytes = layer->expanded.bytes,
                              .k_token_stride = sizeof(Expanded) / sizeof(bf16),
                              .k_head_stride = kNopeDim + kValueDim,
                              .v = v.data,
                              .v_bytes = v.bytes,
                              .v_token_stride = sizeof(Expanded) / sizeof(bf16),
                              .v_head_stride = kNopeDim + kValueDim,
                              .rope_dim = kRopeDim,
                              .k_rope = rope.data,
                              .k_rope_bytes = rope.bytes,
                              .k_rope_token_stride = kLatentDim + kRopeDim,
                              .k_rope_head_stride = 0}; /* All heads share it. */
  check(attn_run(pass->plan, NULL, &args, layer->machine.stream));
}

/* Pulls each request's context from `begin` on, if it has any, into layer->compressed. Returns the
 * number of tokens. */
static int gather_chunk(Layer* layer, const int* cached_lens, int begin) {
  int begins[kRequests];
  int ends[kRequests];
  for (int r = 0; r < kRequests; r++) {
    begins[r] = begin < cached_lens[r] ? begin : cached_lens[r];
    ends[r] = begin + kChunk < cached_lens[r] ? begin + kChunk : cached_lens[r];
  }
  const Rows rows = rows_between(begins, ends);
  machine_upload(&layer->machine, layer->kv_rows, &rows);
  const Rows* on_device = layer->kv_rows.data;
  const attn_gather_args args = {.struct_size = sizeof args,
                                 .num_requests = kRequests,
                                 .num_tokens = kMaxRows,
                                 .page_table = &layer->table,
                                 .offsets = on_device->offsets,
                                 .offsets_bytes = sizeof on_device->offsets,
                                 .starts = on_device->starts,
                                 .starts_bytes = sizeof on_device->starts,
                                 .k = layer->compressed.data,
                                 .k_bytes = layer->compressed.bytes};
  check(attn_cache_gather(layer->cache, &args, layer->machine.stream));
  return rows.offsets[kRequests];
}

static attn_partial partial_of(const Pass* pass) {
  return (attn_partial){.struct_size = sizeof(attn_partial),
                        .out = pass->out.data,
                        .out_bytes = pass->out.bytes,
                        .lse = pass->lse.data,
                        .lse_bytes = pass->lse.bytes};
}

double prefill(Layer* layer, const int* cached_lens, const int* prompt_lens) {
  Machine* machine = &layer->machine;
  const Pass total = create_pass(machine, /*causal=*/1);
  const Pass chunk = create_pass(machine, /*causal=*/0);
  const attn_partial partials[] = {partial_of(&total), partial_of(&chunk)};
  const attn_merge_args merge = {.struct_size = sizeof merge,
                                 .num_partials = 2,
                                 .partials = partials,
                                 .num_tokens = kMaxQueries,
                                 .heads = kHeads,
                                 .dim = kValueDim,
                                 .out = total.out.data, /* In place. */
                                 .out_bytes = total.out.bytes,
                                 .lse = total.lse.data,
                                 .lse_bytes = total.lse.bytes};

  const Rows rows = rows_between(cached_lens, prompt_lens);
  begin_step(layer, &rows);
  run_pass(layer, &total, layer->q_rows, rows.offsets[kRequests]);
  for (int begin = 0;; begin += kChunk) {
    const int count = gather_chunk(layer, cached_lens, begin);
    if (count == 0) break;
    run_pass(layer, &chunk, layer->kv_rows, count);
    check(attn_merge(machine->backend, &merge, machine->stream));
  }

  static Output out[kMaxQueries];
  machine_download(machine, out, total.out);
  attn_plan_destroy(total.plan);
  attn_plan_destroy(chunk.plan);
  return worst_error(&rows, out);
}
