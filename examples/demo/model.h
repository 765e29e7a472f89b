/* The demo's stand-in for a language model. Its Q, K and V are random, but fixed by the request,
 * the position and the layer, so any token's attention can be worked out again without a cache. */
#ifndef ATTN_EXAMPLES_DEMO_MODEL_H
#define ATTN_EXAMPLES_DEMO_MODEL_H

#include "examples/common.h"

enum { kLayers = 2, kQHeads = 16, kKvHeads = 4, kDim = 128 };

/* One token's row of a fused QKV projection. */
typedef struct Qkv {
  bf16 q[kQHeads][kDim];
  bf16 k[kKvHeads][kDim];
  bf16 v[kKvHeads][kDim];
} Qkv;

typedef struct Output {
  bf16 heads[kQHeads][kDim];
} Output;

typedef struct Token {
  int request_id;
  int position;
  int layer;
} Token;

void model_project(Token token, Qkv* qkv);

/* |out - reference| / |reference|, against attention in float64. */
double model_error(const attn_plan_desc* plan, Token token, const Output* out);

#endif
