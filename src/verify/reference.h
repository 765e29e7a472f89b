/* Attention in float64, one query token at a time, written straight from the contract. It shares no
 * code with any kernel. All pointers are to host memory, and threads may call it at once. */
#ifndef ATTN_VERIFY_REFERENCE_H
#define ATTN_VERIFY_REFERENCE_H

#include "attn/attn.h"
#include "src/verify/numbers.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Writes the real (stored * scale) K or V row of a global position. Only visible keys are asked
 * for. */
typedef void (*ref_fetch)(const void* context, int32_t position, int32_t kv_head, double* row);

typedef struct ref_request {
  int32_t q_len;
  int32_t kv_len;
  ref_fetch fetch_k;
  ref_fetch fetch_v;
  const void* context;

  /* The rest is optional. */
  const double* sinks;        /* [q_heads] */
  const double* alibi_slopes; /* [q_heads] */
  int32_t tree_len;
  int32_t num_spans;
  const uint32_t* tree_mask;     /* [q_len, ceil(max_tree_len / 32)] */
  const int32_t* tree_positions; /* [tree_len] */
  const int32_t* spans;          /* [num_spans, 2] */
  const int32_t* block_indices;  /* [q_len, kv_heads, top_k] */
  const int32_t* index_lens;     /* [q_len, kv_heads] */
  /* Slots, and entries of the extra cache, are fetched with this, by their number. */
  const void* listed_context;
} ref_request;

/* `plan` with every default filled in. */
attn_plan_desc ref_with_defaults(const attn_plan_desc* plan);

/* Whether query `query` of the request sees `position` through a KV head. `plan` comes from
 * ref_with_defaults. */
int ref_sees(const attn_plan_desc* plan, const ref_request* request, int32_t query, int32_t kv_head,
             int32_t position);

/* Attends with query `query` of the request, whose real values are q[q_heads, dim_qk]. Writes
 * out[q_heads, dim_v] and, unless they are NULL, lse[q_heads] and magnitude[q_heads, dim_v], which
 * is softmax . |V|. Returns the fewest keys that a head saw. */
int32_t ref_attend(const attn_plan_desc* plan, const ref_request* request, int32_t query,
                   const double* q, double* out, double* lse, double* magnitude);

/* |got - want| / |want|: the contract's error, given one token's heads. Infinite if `got` has a
 * NaN. */
double ref_error(const double* got, const double* want, int64_t count);

/* The error for tiny or cancelling inputs: what exceeds one ulp of `dtype`, over |magnitude|. */
double ref_error_beyond_ulp(const double* got, const double* want, const double* magnitude,
                            int64_t count, attn_dtype dtype);

/* The contract's bound on either error. */
double ref_tolerance(const attn_plan_desc* plan);

#ifdef __cplusplus
}
#endif

#endif
