// One query token attends to two cached keys, on the CPU. Prints 7: a quarter of 4, three of 8.
#include <attn/attn.h>
#include <stdio.h>
#include <stdlib.h>
// clang-format off
#define CHECK(call) if ((call) != ATTN_OK) fprintf(stderr, "%s\n", attn_last_error()), exit(1)

int main(void) {
  float q[8] = {1}, k[16][8] = {{0}, {1.0986123F}}, v[16][8] = {{4}, {8}}, out[8];  // ln 3 = 1.09...
  int32_t q_offsets[] = {0, 1}, kv_lens[] = {2}, pages[] = {0};
  attn_backend* backend; attn_cache* cache; attn_plan* plan; uint64_t bytes;

  CHECK(attn_backend_create(&(attn_backend_desc){sizeof(attn_backend_desc), ATTN_DEVICE_CPU}, &backend));
  CHECK(attn_cache_create(backend, &(attn_cache_desc){sizeof(attn_cache_desc),
      .dtype = ATTN_DTYPE_F32, .num_pages = 1, .page_size = 16, .kv_heads = 1, .dim_qk = 8,
      .k = k, .k_bytes = sizeof k, .v = v, .v_bytes = sizeof v}, &cache));
  CHECK(attn_plan_create(backend, &(attn_plan_desc){sizeof(attn_plan_desc),
      .q_heads = 1, .dim_qk = 8, .q_dtype = ATTN_DTYPE_F32, .page_size = 16, .scale = 1, .causal = 1,
      .max_requests = 1, .max_tokens = 1, .max_kv_len = 16}, &plan));
  CHECK(attn_plan_workspace_size(plan, &bytes));
  void* workspace = malloc(bytes);

  // Each step: schedule once, then run each layer. On a GPU, the last argument is a stream.
  attn_page_table table = {sizeof table, .pages = pages, .pages_bytes = sizeof pages, .columns = 1};
  CHECK(attn_schedule(plan, &(attn_batch){sizeof(attn_batch), .num_requests = 1,
      .q_offsets = q_offsets, .q_offsets_bytes = sizeof q_offsets,
      .kv_lens = kv_lens, .kv_lens_bytes = sizeof kv_lens}, workspace, bytes, NULL));
  CHECK(attn_run(plan, cache, &(attn_run_args){sizeof(attn_run_args), .num_tokens = 1,
      .workspace = workspace, .workspace_bytes = bytes, .page_table = &table,
      .q = q, .q_bytes = sizeof q, .out = out, .out_bytes = sizeof out}, NULL));
  printf("%.3f\n", out[0]);

  free(workspace); attn_plan_destroy(plan); attn_cache_destroy(cache); attn_backend_destroy(backend);
  return 0;
}
