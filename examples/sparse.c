/* One layer of DeepSeek V3.2's sparse attention, over packed FP8 rows. A step writes the new keys,
 * chooses each query's best ones and attends to those. One captured graph serves every step. */
#include <math.h>
#include <stddef.h>
#include <stdio.h>

#include "examples/common.h"

enum { kHeads = 16, kDimQk = 576, kDimV = 512, kIndexHeads = 32, kIndexDim = 128, kTopK = 64 };
enum { kRequests = 3, kMaxTokens = 256, kPageSize = 64, kMaxPages = 5, kSteps = 5 };
enum { kMaxKvLen = kMaxPages * kPageSize, kNumPages = kRequests * kMaxPages };

static const float kScale = 0.072F; /* (128 + 64)^-0.5: of a head before it is absorbed. */
static const double kErrorLimit = 5e-3;

/* Each request's length after each step: chunks of prefill, then those beside decode, then decode.
 */
static const int kLengths[kSteps][kRequests] = {
    {200, 30, 0}, {290, 31, 100}, {291, 32, 170}, {292, 33, 171}, {293, 34, 172}};

/* What the model's projections give for one token. */
typedef struct Token {
  bf16 q[kHeads][kDimQk];
  bf16 k[kDimQk];
  uint8_t index_q[kIndexHeads][kIndexDim]; /* In e4m3, with its scales folded into the weights. */
  bf16 index_k[kIndexDim];
  float index_weights[kIndexHeads];
} Token;

/* All that changes from one step to the next. */
typedef struct Batch {
  Token tokens[kMaxTokens];
  int32_t slots[kMaxTokens];
  int32_t q_offsets[kRequests + 1];
  int32_t kv_lens[kRequests];
  int32_t page_table[kRequests][kMaxPages];
} Batch;

typedef struct Results {
  bf16 out[kMaxTokens][kHeads][kDimV];
  int32_t lists[kMaxTokens][kTopK];
  uint64_t status;
} Results;

/* The indexer and attention each have one of these. */
typedef struct Stage {
  attn_plan* plan;
  attn_cache* cache;
  Buffer workspace;
} Stage;

typedef struct Layer {
  Stage indexer;
  Stage attention;
  Buffer batch;
  Buffer results;
} Layer;

/* ---- The engine ------------------------------------------------------------------------------ */

static attn_cache* create_cache(Machine* machine, attn_row_format format, int dim_qk, int dim_v) {
  const Buffer pages = machine_alloc(machine, (uint64_t)format * kNumPages * kPageSize);
  const attn_cache_desc desc = {.struct_size = sizeof desc,
                                .num_pages = kNumPages,
                                .page_size = kPageSize,
                                .kv_heads = 1,
                                .dim_qk = dim_qk,
                                .dim_v = dim_v,
                                .row_format = format,
                                .k = pages.data,
                                .k_bytes = pages.bytes};
  attn_cache* cache = NULL;
  check(attn_cache_create(machine->backend, &desc, &cache));
  return cache;
}

static Stage create_indexer(Machine* machine) {
  const attn_select_desc desc = {.struct_size = sizeof desc,
                                 .q_heads = kIndexHeads,
                                 .dim = kIndexDim,
                                 .row_format = ATTN_ROW_PACKED_132,
                                 .page_size = kPageSize,
                                 .max_requests = kRequests,
                                 .max_tokens = kMaxTokens,
                                 .max_kv_len = kMaxKvLen,
                                 .top_k = kTopK};
  Stage stage = {.cache = create_cache(machine, desc.row_format, kIndexDim, kIndexDim)};
  check(attn_select_plan_create(machine->backend, &desc, &stage.plan));
  stage.workspace = machine_workspace(machine, stage.plan);
  return stage;
}

static Stage create_attention(Machine* machine) {
  const attn_plan_desc desc = {.struct_size = sizeof desc,
                               .q_heads = kHeads,
                               .kv_heads = 1,
                               .dim_qk = kDimQk,
                               .dim_v = kDimV,
                               .row_format = ATTN_ROW_PACKED_656,
                               .page_size = kPageSize,
                               .scale = kScale,
                               .causal = 1,
                               .max_requests = kRequests,
                               .max_tokens = kMaxTokens,
                               .max_kv_len = kMaxKvLen,
                               .top_k = kTopK,
                               .block_size = 1}; /* The lists hold positions. */
  Stage stage = {.cache = create_cache(machine, desc.row_format, kDimQk, kDimV)};
  check(attn_plan_create(machine->backend, &desc, &stage.plan));
  stage.workspace = machine_workspace(machine, stage.plan);
  return stage;
}

/* Schedules a stage, and packs the new keys, which are at `offset` in a Token, into its cache. */
static attn_status enqueue_keys(const Layer* layer, const Stage* stage, size_t offset,
                                void* stream) {
  const Batch* batch = layer->batch.data; /* On the device: only its addresses are used here. */
  Results* results = layer->results.data;
  const attn_batch lengths = {.struct_size = sizeof lengths,
                              .num_requests = kRequests,
                              .q_offsets = batch->q_offsets,
                              .q_offsets_bytes = sizeof batch->q_offsets,
                              .kv_lens = batch->kv_lens,
                              .kv_lens_bytes = sizeof batch->kv_lens,
                              .status = &results->status};
  TRY(attn_schedule(stage->plan, &lengths, stage->workspace.data, stage->workspace.bytes, stream));

  const Buffer k = buffer_from(layer->batch, offset);
  const attn_write_args write = {.struct_size = sizeof write,
                                 .num_tokens = kMaxTokens,
                                 .slots = batch->slots,
                                 .slots_bytes = sizeof batch->slots,
                                 .k = k.data,
                                 .k_bytes = k.bytes,
                                 .k_token_stride = sizeof(Token) / sizeof(bf16),
                                 .status = &results->status};
  return attn_cache_write(stage->cache, &write, stream);
}

/* One step. Neither a length nor a list reaches the host. */
static attn_status enqueue_step(void* context, void* stream) {
  const Layer* layer = context;
  TRY(enqueue_keys(layer, &layer->indexer, offsetof(Token, index_k), stream));
  TRY(enqueue_keys(layer, &layer->attention, offsetof(Token, k), stream));

  const Batch* batch = layer->batch.data;
  Results* results = layer->results.data;
  const attn_page_table table = {.struct_size = sizeof table,
                                 .pages = batch->page_table,
                                 .pages_bytes = sizeof batch->page_table,
                                 .columns = kMaxPages};
  const Buffer index_q = buffer_from(layer->batch, offsetof(Token, index_q));
  const Buffer weights = buffer_from(layer->batch, offsetof(Token, index_weights));
  const attn_select_args choose = {.struct_size = sizeof choose,
                                   .num_tokens = kMaxTokens,
                                   .workspace = layer->indexer.workspace.data,
                                   .workspace_bytes = layer->indexer.workspace.bytes,
                                   .page_table = &table,
                                   .q = index_q.data,
                                   .q_bytes = index_q.bytes,
                                   .q_token_stride = sizeof(Token),
                                   .q_head_stride = kIndexDim,
                                   .weights = weights.data,
                                   .weights_bytes = weights.bytes,
                                   .weights_token_stride = sizeof(Token) / sizeof(float),
                                   .weights_head_stride = 1,
                                   .indices = results->lists[0],
                                   .indices_bytes = sizeof results->lists,
                                   .status = &results->status};
  TRY(attn_select(layer->indexer.plan, layer->indexer.cache, &choose, stream));

  const attn_run_args run = {.struct_size = sizeof run,
                             .num_tokens = kMaxTokens,
                             .workspace = layer->attention.workspace.data,
                             .workspace_bytes = layer->attention.workspace.bytes,
                             .page_table = &table,
                             .q = batch->tokens,
                             .q_bytes = sizeof batch->tokens,
                             .q_token_stride = sizeof(Token) / sizeof(bf16),
                             .q_head_stride = kDimQk,
                             .block_indices = results->lists[0],
                             .block_indices_bytes = sizeof results->lists,
                             .out = results->out,
                             .out_bytes = sizeof results->out,
                             .status = &results->status};
  return attn_run(layer->attention.plan, layer->attention.cache, &run, stream);
}

/* ---- A made-up model, and the same layer in plain C ------------------------------------------ */

/* Its keys are small integers, which packing keeps exact. So are the indexer's scores. */
static Token model[kRequests][kMaxKvLen];

static const uint8_t kE4m3[] = {0xC0, 0xB8, 0x00, 0x38, 0x40}; /* -2 to 2. */
static int8_t index_queries[kRequests][kMaxKvLen][kIndexHeads][kIndexDim];

static int next_integer(void) {
  static uint64_t key;
  return (int)(splitmix(1, key++) % 5) - 2;
}

static void create_token(int r, int p) {
  Token* token = &model[r][p];
  for (int d = 0; d < kDimQk; d++) {
    token->k[d] = to_bf16((float)next_integer());
    for (int h = 0; h < kHeads; h++) token->q[h][d] = to_bf16((float)next_integer() / 2);
  }
  for (int d = 0; d < kIndexDim; d++) token->index_k[d] = to_bf16((float)next_integer());
  for (int h = 0; h < kIndexHeads; h++) {
    token->index_weights[h] = (float)next_integer();
    for (int d = 0; d < kIndexDim; d++) {
      index_queries[r][p][h][d] = (int8_t)next_integer();
      token->index_q[h][d] = kE4m3[index_queries[r][p][h][d] + 2];
    }
  }
}

static void fill_batch(Batch* batch, const int* lengths) {
  int row = 0;
  for (int r = 0; r < kRequests; r++) {
    for (int i = 0; i < kMaxPages; i++) batch->page_table[r][i] = i * kRequests + r;
    for (int p = batch->kv_lens[r]; p < lengths[r]; p++, row++) {
      create_token(r, p);
      batch->tokens[row] = model[r][p];
      batch->slots[row] = batch->page_table[r][p / kPageSize] * kPageSize + p % kPageSize;
    }
    batch->q_offsets[r + 1] = row;
    batch->kv_lens[r] = lengths[r];
  }
  for (; row < kMaxTokens; row++) batch->slots[row] = -1;
}

/* A list has the best keys in rising order, and then -1. A tie goes to the lower position. */
static int is_right_list(int r, int p, const int32_t* list) {
  float scores[kMaxKvLen] = {0};
  for (int j = 0; j <= p; j++) {
    float k[kIndexDim];
    for (int d = 0; d < kIndexDim; d++) k[d] = from_bf16(model[r][j].index_k[d]);
    for (int h = 0; h < kIndexHeads; h++) {
      float product = 0;
      for (int d = 0; d < kIndexDim; d++) product += (float)index_queries[r][p][h][d] * k[d];
      scores[j] += model[r][p].index_weights[h] * fmaxf(product, 0);
    }
  }
  int place = 0;
  for (int j = 0; j <= p; j++) {
    int better = 0;
    for (int i = 0; i <= p; i++) better += i < j ? scores[i] >= scores[j] : scores[i] > scores[j];
    if (better < kTopK && list[place++] != j) return 0;
  }
  while (place < kTopK && list[place] == -1) place++;
  return place == kTopK;
}

static double relative_error(int r, int p, const int32_t* list, const bf16 (*out)[kDimV]) {
  double difference = 0;
  double size = 0;
  for (int h = 0; h < kHeads; h++) {
    double total = 0;
    double sums[kDimV] = {0};
    for (int i = 0; i < kTopK && list[i] >= 0; i++) {
      const bf16* k = model[r][list[i]].k;
      double score = 0;
      for (int d = 0; d < kDimQk; d++) score += from_bf16(model[r][p].q[h][d]) * from_bf16(k[d]);
      const double weight = exp(score * kScale);
      total += weight;
      for (int d = 0; d < kDimV; d++) sums[d] += weight * from_bf16(k[d]);
    }
    for (int d = 0; d < kDimV; d++) {
      difference += pow(from_bf16(out[h][d]) - sums[d] / total, 2);
      size += pow(sums[d] / total, 2);
    }
  }
  return sqrt(difference / size);
}

static int count_wrong_tokens(const Batch* batch, const Results* results) {
  int wrong = 0;
  for (int r = 0; r < kRequests; r++) {
    for (int row = batch->q_offsets[r]; row < batch->q_offsets[r + 1]; row++) {
      const int p = batch->kv_lens[r] - (batch->q_offsets[r + 1] - row);
      wrong += !(is_right_list(r, p, results->lists[row]) &&
                 relative_error(r, p, results->lists[row], results->out[row]) <= kErrorLimit);
    }
  }
  return wrong;
}

int main(void) {
  static Batch batch;
  static Results results;
  Machine machine;
  machine_open(&machine);
  Layer layer = {.batch = machine_alloc(&machine, sizeof batch)};
  layer.results = machine_alloc(&machine, sizeof results);
  layer.indexer = create_indexer(&machine);
  layer.attention = create_attention(&machine);
  /* The CPU has no graphs: there each replay calls enqueue_step. */
  device_graph* graph = device_capture(machine.device, enqueue_step, &layer);
  machine_wait(&machine);

  int failed = 0;
  for (int step = 0; step < kSteps; step++) {
    fill_batch(&batch, kLengths[step]);
    machine_upload(&machine, layer.batch, &batch);
    device_replay(machine.device, graph);
    machine_download(&machine, &results, layer.results);
    check(attn_fault_decode(results.status, NULL));
    const int wrong = count_wrong_tokens(&batch, &results);
    printf("Step %d: %3d tokens, %d with a wrong list or an error over %.0e: %s.\n", step + 1,
           batch.q_offsets[kRequests], wrong, kErrorLimit, wrong == 0 ? "ok" : "WRONG");
    failed |= wrong != 0;
  }

  device_graph_free(machine.device, graph);
  attn_cache_destroy(layer.indexer.cache);
  attn_cache_destroy(layer.attention.cache);
  attn_plan_destroy(layer.indexer.plan);
  attn_plan_destroy(layer.attention.plan);
  machine_close(&machine);
  return failed;
}
