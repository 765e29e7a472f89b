/* What MLA's prefill and decode share: the cache, and a step's new tokens. */
#ifndef ATTN_EXAMPLES_MLA_LAYER_H
#define ATTN_EXAMPLES_MLA_LAYER_H

#include "examples/mla/model.h"

enum { kPageSize = 64, kMaxPages = kMaxKvLen / kPageSize, kNumPages = kRequests * kMaxPages };
enum { kChunk = 128, kMaxQueries = 64, kMaxRows = kRequests * kMaxKvLen };

/* The positions from starts[r] on of each request r, as rows offsets[r] to offsets[r + 1]. */
typedef struct Rows {
  int32_t starts[kRequests];
  int32_t offsets[kRequests + 1];
} Rows;

typedef struct Layer {
  Machine machine;
  attn_cache* cache;
  attn_page_table table;
  Buffer q_rows, kv_rows, slots;  /* Rows, Rows and int32_t[kMaxRows] */
  Buffer q, compressed, expanded; /* Query[kMaxQueries], and Compressed and Expanded[kMaxRows] */
} Layer;

Rows rows_between(const int* begins, const int* ends);

void create_layer(Layer* layer);

/* Puts tokens in layer->compressed, and from there in the cache. */
void write_tokens(Layer* layer, const Rows* rows);

/* Writes a step's new tokens, and puts their queries in layer->q. Returns the host's copy. */
const Query* begin_step(Layer* layer, const Rows* rows);

double worst_error(const Rows* rows, const Output* out);

/* Each runs a step over the tokens after the cached ones, and returns its worst error. */
double prefill(Layer* layer, const int* cached_lens, const int* prompt_lens);
double decode(Layer* layer, const int* cached_lens);

#endif
