/* A program for release 0.2 that calls each function that it added, and uses each struct that grew.
 * Every later library must run it. */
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

static int near(float got, float want) { return got > want - 1e-4F && got < want + 1e-4F; }

static int is_chosen(const attn_kernel_info* info, const char* name) {
  return info->verdict == ATTN_VERDICT_CHOSEN && strcmp(info->name, name) == 0;
}

/* One request has one query, and four keys in one page. A key is also its own value. */
enum { kDim = 16, kKeys = 4, kTopK = 2 };
static float keys[kKeys][kDim] = {{1}, {4}, {2}, {3}};
static const int32_t pages[] = {0};
static const attn_page_table table = {sizeof table, BUFFER(pages, pages), .columns = 1};
static const int32_t q_offsets[] = {0, 1};
static const int32_t kv_lens[] = {kKeys};
static const attn_batch batch = {sizeof batch, .num_requests = 1, BUFFER(q_offsets, q_offsets),
                                 BUFFER(kv_lens, kv_lens)};
static const attn_capture_desc capture = {sizeof capture, .tensors = 1, .path = "call.capture"};

static float q[kDim] = {2};
static int32_t list[kTopK];
static int32_t list_len[1];

/* Returns a workspace that holds the batch's schedule. */
static void* schedule(const attn_plan* plan, uint64_t* bytes) {
  CALL(attn_plan_workspace_size(plan, bytes));
  void* workspace = malloc(*bytes);
  CALL(attn_schedule(plan, &batch, workspace, *bytes, NULL));
  return workspace;
}

/* The query's root mean square is 1/2. */
static void norm_query(const attn_cache* cache) {
  const float weight[kDim] = {0.25F};
  const attn_write_args write = {sizeof write,
                                 .num_tokens = 1,
                                 BUFFER(q, q),
                                 .q_heads = 1,
                                 .q_norm = ATTN_NORM_WEIGHT,
                                 .norm_weight_dtype = ATTN_DTYPE_F32,
                                 BUFFER(q_norm_weight, weight)};
  CALL(attn_cache_write(cache, &write, NULL));
  EXPECT(near(q[0], 1));
}

static attn_plan* make_indexer(const attn_backend* backend) {
  const attn_select_desc desc = {sizeof desc,           .score_kind = ATTN_SCORE_RELU_SUM,
                                 .q_heads = 1,          .dim = kDim,
                                 .page_size = kKeys,    .q_dtype = ATTN_DTYPE_F32,
                                 .max_requests = 1,     .max_tokens = 1,
                                 .max_kv_len = kKeys,   .top_k = kTopK,
                                 .kernel = "cpu_select"};
  attn_plan* plan = NULL;
  CALL(attn_select_plan_create(backend, &desc, &plan));
  attn_select_desc resolved = {sizeof resolved};
  CALL(attn_select_plan_describe(plan, &resolved));
  EXPECT(resolved.ratio == 1 && strcmp(resolved.kernel, "cpu_select") == 0);

  int32_t count = 0;
  int found = 0;
  CALL(attn_select_kernel_count(&count));
  for (int32_t i = 0; i < count; i++) {
    attn_kernel_info info = {sizeof info};
    CALL(attn_select_kernel_explain(backend, &desc, i, &info));
    found += is_chosen(&info, "cpu_select");
  }
  EXPECT(found == 1);
  return plan;
}

static void choose_keys(const attn_backend* backend, const attn_cache* cache) {
  attn_plan* plan = make_indexer(backend);
  const float weights[] = {1};
  attn_select_args args = {sizeof args,
                           .num_tokens = 1,
                           .page_table = &table,
                           BUFFER(q, q),
                           BUFFER(weights, weights),
                           BUFFER(indices, list),
                           BUFFER(index_lens, list_len)};
  args.workspace = schedule(plan, &args.workspace_bytes);
  CALL(attn_select(plan, cache, &args, NULL));
  EXPECT(list[0] == 1 && list[1] == 3 && list_len[0] == 2);
  CALL(attn_select_capture(plan, cache, &batch, &args, &capture, NULL));
  EXPECT(remove(capture.path) == 0);
  free(args.workspace);
  CALL(attn_plan_destroy(plan));
}

/* A query of zeros weighs the listed keys alike. */
static void attend_to_list(const attn_backend* backend, const attn_cache* cache) {
  const attn_plan_desc desc = {
      sizeof desc,        .q_heads = 1,      .dim_qk = kDim,  .q_dtype = ATTN_DTYPE_F32,
      .page_size = kKeys, .max_requests = 1, .max_tokens = 1, .max_kv_len = kKeys,
      .top_k = kTopK,     .v_in_k = 1,       .index_lens = 1, .indices_are_slots = 1};
  attn_plan* plan = NULL;
  CALL(attn_plan_create(backend, &desc, &plan));
  const float zeros[kDim] = {0};
  float out[kDim];
  attn_run_args run = {sizeof run,
                       .num_tokens = 1,
                       BUFFER(q, zeros),
                       BUFFER(out, out),
                       BUFFER(block_indices, list),
                       BUFFER(index_lens, list_len)};
  run.workspace = schedule(plan, &run.workspace_bytes);
  CALL(attn_run(plan, cache, &run, NULL));
  EXPECT(near(out[0], 3.5F));
  list_len[0] = 1;
  CALL(attn_run(plan, cache, &run, NULL));
  EXPECT(near(out[0], 4));
  free(run.workspace);
  CALL(attn_plan_destroy(plan));
}

static attn_plan* make_recurrence(const attn_backend* backend) {
  const attn_recur_desc desc = {sizeof desc,
                                .v_heads = 1,
                                .dim_k = 1,
                                .dtype = ATTN_DTYPE_F32,
                                .max_requests = 1,
                                .max_tokens = 1,
                                .decode_kernel = "cpu_recur"};
  attn_plan* plan = NULL;
  CALL(attn_recur_plan_create(backend, &desc, &plan));
  attn_recur_desc resolved = {sizeof resolved};
  CALL(attn_recur_plan_describe(plan, &resolved));
  EXPECT(resolved.scale == 1 && strcmp(resolved.decode_kernel, "cpu_recur") == 0);

  int32_t count = 0;
  int found = 0;
  CALL(attn_recur_kernel_count(&count));
  for (int32_t i = 0; i < count; i++) {
    attn_kernel_info info = {sizeof info};
    CALL(attn_recur_kernel_explain(backend, &desc, i, &info));
    found += is_chosen(&info, "cpu_recur");
  }
  EXPECT(found == 1);
  return plan;
}

/* With gates of 0, a step halves the state and then moves it half way to v. */
static void recur(const attn_backend* backend) {
  float recurrent[] = {2};
  const attn_state_desc desc = {sizeof desc,    .recurrent_dtype = ATTN_DTYPE_F32,
                                .num_slots = 1, .v_heads = 1,
                                .dim_k = 1,     BUFFER(recurrent, recurrent)};
  attn_state* state = NULL;
  CALL(attn_state_create(backend, &desc, &state));
  attn_plan* plan = make_recurrence(backend);

  const float zero[] = {0};
  const float one[] = {1};
  const float v[] = {4};
  const int32_t slots[] = {0};
  float out[1];
  attn_recur_args args = {sizeof args,         .num_requests = 1,     .num_tokens = 1,
                          BUFFER(q, one),      BUFFER(k, one),        BUFFER(v, v),
                          BUFFER(a, zero),     BUFFER(b, zero),       BUFFER(out, out),
                          BUFFER(a_log, zero), BUFFER(dt_bias, zero), BUFFER(slots, slots)};
  args.workspace = schedule(plan, &args.workspace_bytes);
  CALL(attn_recur(plan, state, &args, NULL));
  EXPECT(near(out[0], 2.5F) && near(recurrent[0], 2.5F));
  CALL(attn_recur_and_capture(plan, state, &batch, &args, &capture, NULL));
  EXPECT(near(recurrent[0], 2.625F) && remove(capture.path) == 0);
  free(args.workspace);
  CALL(attn_plan_destroy(plan));
  CALL(attn_state_destroy(state));
}

int main(void) {
  EXPECT(attn_version() >= ATTN_VERSION);
  const attn_backend_desc cpu = {sizeof cpu, .device_type = ATTN_DEVICE_CPU, .threads = 2};
  attn_backend* backend = NULL;
  CALL(attn_backend_create(&cpu, &backend));

  const attn_cache_desc desc = {
      sizeof desc,   .dtype = ATTN_DTYPE_F32, .num_pages = 1,  .page_size = kKeys,
      .kv_heads = 1, .dim_qk = kDim,          BUFFER(k, keys), .row_format = ATTN_ROW_PLAIN};
  attn_cache* cache = NULL;
  CALL(attn_cache_create(backend, &desc, &cache));
  norm_query(cache);
  choose_keys(backend, cache);
  attend_to_list(backend, cache);
  recur(backend);
  CALL(attn_cache_destroy(cache));
  CALL(attn_backend_destroy(backend));
  puts("The program for 0.2 runs");
  return 0;
}
