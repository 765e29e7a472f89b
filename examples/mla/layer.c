#include "examples/mla/layer.h"

static const int32_t kPages[kRequests][kMaxPages] = {{7, 2, 9, 0, 4, 11}, {5, 10, 1, 8, 3, 6}};

Rows rows_between(const int* begins, const int* ends) {
  Rows rows = {0};
  for (int r = 0; r < kRequests; r++) {
    rows.starts[r] = begins[r];
    rows.offsets[r + 1] = rows.offsets[r] + ends[r] - begins[r];
  }
  return rows;
}

static int request_of(const Rows* rows, int row) {
  int r = 0;
  while (row >= rows->offsets[r + 1]) r++;
  return r;
}

static int position_of(const Rows* rows, int row) {
  const int r = request_of(rows, row);
  return rows->starts[r] + row - rows->offsets[r];
}

void create_layer(Layer* layer) {
  Machine* machine = &layer->machine;
  machine_open(machine);
  const Buffer memory = machine_alloc(machine, sizeof(Compressed[kNumPages][kPageSize]));
  const attn_cache_desc desc = {.struct_size = sizeof desc,
                                .dtype = ATTN_DTYPE_BF16,
                                .num_pages = kNumPages,
                                .page_size = kPageSize,
                                .kv_heads = 1,
                                .dim_qk = kLatentDim + kRopeDim,
                                .dim_v = kLatentDim, /* With no v, V is the start of K. */
                                .k = memory.data,
                                .k_bytes = memory.bytes};
  check(attn_cache_create(machine->backend, &desc, &layer->cache));

  const Buffer pages = machine_alloc(machine, sizeof kPages);
  machine_upload(machine, pages, kPages);
  layer->table = (attn_page_table){.struct_size = sizeof layer->table,
                                   .pages = pages.data,
                                   .pages_bytes = pages.bytes,
                                   .columns = kMaxPages};
  layer->q_rows = machine_alloc(machine, sizeof(Rows));
  layer->kv_rows = machine_alloc(machine, sizeof(Rows));
  layer->slots = machine_alloc(machine, sizeof(int32_t[kMaxRows]));
  layer->q = machine_alloc(machine, sizeof(Query[kMaxQueries]));
  layer->compressed = machine_alloc(machine, sizeof(Compressed[kMaxRows]));
  layer->expanded = machine_alloc(machine, sizeof(Expanded[kMaxRows]));
}

void write_tokens(Layer* layer, const Rows* rows) {
  static Compressed tokens[kMaxRows];
  static int32_t slots[kMaxRows];
  for (int row = 0; row < rows->offsets[kRequests]; row++) {
    const int r = request_of(rows, row);
    const int position = position_of(rows, row);
    model_compressed(r, position, &tokens[row]);
    slots[row] = kPages[r][position / kPageSize] * kPageSize + position % kPageSize;
  }
  machine_upload(&layer->machine, layer->compressed, tokens);
  machine_upload(&layer->machine, layer->slots, slots);

  /* The latent and RoPE parts are given separately, so they may lie in different buffers. */
  const Buffer rope = buffer_from(layer->compressed, offsetof(Compressed, rope));
  const attn_write_args args = {.struct_size = sizeof args,
                                .num_tokens = rows->offsets[kRequests],
                                .slots = layer->slots.data,
                                .slots_bytes = layer->slots.bytes,
                                .k = layer->compressed.data,
                                .k_bytes = layer->compressed.bytes,
                                .k_token_stride = kLatentDim + kRopeDim,
                                .rope_dim = kRopeDim,
                                .k_rope = rope.data,
                                .k_rope_bytes = rope.bytes,
                                .k_rope_token_stride = kLatentDim + kRopeDim};
  check(attn_cache_write(layer->cache, &args, layer->machine.stream));
}

const Query* begin_step(Layer* layer, const Rows* rows) {
  static Query queries[kMaxQueries];
  for (int row = 0; row < rows->offsets[kRequests]; row++) {
    model_query(request_of(rows, row), position_of(rows, row), &queries[row]);
  }
  machine_upload(&layer->machine, layer->q, queries);
  machine_upload(&layer->machine, layer->q_rows, rows);
  write_tokens(layer, rows);
  return queries;
}

double worst_error(const Rows* rows, const Output* out) {
  double worst = 0;
  for (int row = 0; row < rows->offsets[kRequests]; row++) {
    const double error = model_error(request_of(rows, row), position_of(rows, row), &out[row]);
    if (error > worst) worst = error;
  }
  return worst;
}
