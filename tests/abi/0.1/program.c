/* A program for release 0.1 that calls each of its functions. Every later library must run it. */
#include <attn/attn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(holds) expect(holds, #holds)
#define CALL(call) expect((call) == ATTN_OK, #call)
#define BUFFER(field, array) .field = (array), .field##_bytes = sizeof(array)

static void expect(int holds, const char* what) {
  if (holds) return;
  printf("Failed: %s\n%s\n", what, attn_last_error());
  exit(1);
}

static int near(float got, float want) { return got > want - 1e-5F && got < want + 1e-5F; }

/* Two pages of two tokens, with one head of size 1. */
static float keys[4];
static float values[4];
static const int32_t pages[] = {1, 0};
static const attn_page_table table = {sizeof table, BUFFER(pages, pages), .columns = 2};

/* Leaves one request with the values 2, 4 and 6, under equal keys. */
static void fill_cache(const attn_cache* cache) {
  const float k[] = {0, 0, 0};
  const float v[] = {2, 4, 6};
  const int64_t slots[] = {2, 3, 1};
  const attn_write_args write = {
      sizeof write,         .num_tokens = 3, .slots_dtype = ATTN_DTYPE_I64,
      BUFFER(slots, slots), BUFFER(k, k),    BUFFER(v, v)};
  CALL(attn_cache_write(cache, &write, NULL));

  const int32_t from[] = {1};
  const int32_t to[] = {0};
  const attn_copy_args copy = {sizeof copy, .num_pairs = 1, BUFFER(sources, from),
                               BUFFER(destinations, to)};
  CALL(attn_cache_copy(cache, &copy, NULL));

  const int32_t offsets[] = {0, 3};
  float got[3];
  const attn_gather_args gather = {sizeof gather,        .num_requests = 1,        .num_tokens = 3,
                                   .page_table = &table, BUFFER(offsets, offsets), BUFFER(v, got)};
  CALL(attn_cache_gather(cache, &gather, NULL));
  EXPECT(got[0] == 2 && got[1] == 4 && got[2] == 6);
}

static attn_plan* make_plan(const attn_backend* backend) {
  const attn_plan_desc desc = {sizeof desc,     .q_heads = 1,
                               .dim_qk = 1,     .q_dtype = ATTN_DTYPE_F32,
                               .page_size = 2,  .max_requests = 1,
                               .max_tokens = 2, .max_kv_len = 4,
                               .causal = 1,     .decode_kernel = "cpu_decode"};
  attn_plan* plan = NULL;
  CALL(attn_plan_create(backend, &desc, &plan));
  attn_plan_desc resolved = {sizeof resolved};
  CALL(attn_plan_describe(plan, &resolved));
  EXPECT(resolved.scale == 1 && strcmp(resolved.decode_kernel, "cpu_decode") == 0);

  int32_t count = 0;
  int found = 0;
  CALL(attn_kernel_count(&count));
  for (int32_t i = 0; i < count; i++) {
    attn_kernel_info info = {sizeof info};
    CALL(attn_kernel_explain(backend, &desc, i, &info));
    found += info.verdict == ATTN_VERDICT_CHOSEN && strcmp(info.name, "cpu_decode") == 0;
  }
  EXPECT(found == 1);
  return plan;
}

static void attend(const attn_backend* backend, const attn_plan* plan, const attn_cache* cache) {
  uint64_t bytes = 0;
  uint64_t status = 0;
  CALL(attn_plan_workspace_size(plan, &bytes));
  const int32_t q_offsets[] = {0, 2};
  int32_t kv_lens[] = {3};
  const attn_batch batch = {sizeof batch, .num_requests = 1, BUFFER(q_offsets, q_offsets),
                            BUFFER(kv_lens, kv_lens), .status = &status};
  const float q[] = {1, 1};
  float out[2];
  float lse[2];
  const attn_run_args run = {
      sizeof run,           .num_tokens = 2, .workspace = malloc(bytes), .workspace_bytes = bytes,
      .page_table = &table, BUFFER(q, q),    BUFFER(out, out),           BUFFER(lse, lse)};
  CALL(attn_schedule(plan, &batch, run.workspace, bytes, NULL));
  CALL(attn_run(plan, cache, &run, NULL));
  EXPECT(near(out[0], 3) && near(out[1], 4) && near(lse[0], 0.693147F));

  const attn_capture_desc capture = {sizeof capture, .tensors = 1, .path = "call.capture"};
  CALL(attn_capture(plan, cache, &batch, &run, &capture, NULL));
  EXPECT(remove(capture.path) == 0);

  /* A sink of 0 weighs as much as one more key, whose value is 0. */
  const float sinks[] = {0};
  const attn_partial partial = {sizeof partial, BUFFER(out, out), BUFFER(lse, lse)};
  const attn_merge_args merge = {sizeof merge,     .num_partials = 1,   .partials = &partial,
                                 .num_tokens = 2,  .heads = 1,          .dim = 1,
                                 BUFFER(out, out), BUFFER(sinks, sinks)};
  CALL(attn_merge(backend, &merge, NULL));
  EXPECT(near(out[0], 2) && near(out[1], 3));

  kv_lens[0] = 5;
  attn_fault fault = {sizeof fault};
  EXPECT(attn_schedule(plan, &batch, run.workspace, bytes, NULL) == ATTN_ERROR_METADATA);
  EXPECT(attn_fault_decode(status, &fault) == ATTN_ERROR_METADATA);
  EXPECT(fault.kind == ATTN_FAULT_KV_LEN && fault.index == 0);
  free(run.workspace);
}

int main(void) {
  int32_t count = 0;
  EXPECT(attn_version() >= ATTN_VERSION && strcmp(attn_status_name(ATTN_OK), "ok") == 0);
  CALL(attn_device_count(ATTN_DEVICE_CPU, &count));
  EXPECT(count == 1);

  const attn_backend_desc cpu = {sizeof cpu, .device_type = ATTN_DEVICE_CPU, .threads = 2};
  attn_backend* backend = NULL;
  attn_device_info info = {sizeof info};
  CALL(attn_backend_create(&cpu, &backend));
  CALL(attn_backend_info(backend, &info));
  EXPECT(info.threads == 2 && strcmp(info.architecture, "cpu") == 0);

  const attn_cache_desc desc = {sizeof desc,     .dtype = ATTN_DTYPE_F32, .num_pages = 2,
                                .page_size = 2,  .kv_heads = 1,           .dim_qk = 1,
                                BUFFER(k, keys), BUFFER(v, values)};
  attn_cache* cache = NULL;
  CALL(attn_cache_create(backend, &desc, &cache));
  fill_cache(cache);
  attn_plan* plan = make_plan(backend);
  attend(backend, plan, cache);
  CALL(attn_plan_destroy(plan));
  CALL(attn_cache_destroy(cache));
  CALL(attn_backend_destroy(backend));
  puts("The program for 0.1 runs");
  return 0;
}
