/* The MLA example's stand-in for the rest of a DeepSeek-V3 layer, at 16 heads: random activations,
 * the matrix products that an engine leaves to its GEMM library, and plain attention to check by.
 */
#ifndef ATTN_EXAMPLES_MLA_MODEL_H
#define ATTN_EXAMPLES_MLA_MODEL_H

#include "examples/common.h"

enum { kHeads = 16, kLatentDim = 512, kRopeDim = 64, kNopeDim = 128, kValueDim = 128 };
enum { kRequests = 2, kMaxKvLen = 384 };

/* 1 / sqrt(128 + 64), in prefill and in decode. A model with YaRN multiplies it by mscale^2. */
#define SOFTMAX_SCALE 0.07216878F

/* All that the cache holds for a token. */
typedef struct Compressed {
  bf16 latent[kLatentDim];
  bf16 rope[kRopeDim];
} Compressed;

/* A latent's up-projection. */
typedef struct Expanded {
  struct {
    bf16 k[kNopeDim];
    bf16 v[kValueDim];
  } heads[kHeads];
} Expanded;

typedef struct Query {
  struct {
    bf16 nope[kNopeDim];
    bf16 rope[kRopeDim];
  } heads[kHeads];
} Query;

/* A query, or an output, in the latent's space. */
typedef struct Absorbed {
  bf16 heads[kHeads][kLatentDim];
} Absorbed;

typedef struct Output {
  float heads[kHeads][kValueDim];
} Output;

void model_create(void);
void model_compressed(int request, int position, Compressed* token);
void model_query(int request, int position, Query* query);

void model_expand(const Compressed* token, Expanded* expanded); /* latent . [W_K W_V] */
void model_absorb(const Query* query, Absorbed* absorbed);      /* nope . W_K^T */
void model_release(const Absorbed* absorbed, Output* out);      /* absorbed . W_V */

/* |out - reference| / |reference|, against float64 attention on the up-projected K and V. */
double model_error(int request, int position, const Output* out);

#endif
