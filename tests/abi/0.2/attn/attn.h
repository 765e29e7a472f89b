/* libattn: attention for LLM serving. This header is the whole ABI; docs/api.md is its manual.
 *
 * Rules that hold everywhere:
 *  - Zero a struct, set `struct_size` to its sizeof, then set the fields you need. Zero is always
 *    the default. A shorter struct from an older header works, and so does a longer one whose
 *    unknown tail is zero. A switch is 0 or 1, and a `reserved` field stays 0.
 *  - Every buffer `x` lives on the backend's device, belongs to the caller, and comes with
 *    `x_bytes`, the bytes that may be touched from `x` on. What a call writes must not overlap its
 *    other buffers.
 *  - Strides count elements, and the last dimension is contiguous. A tensor whose strides are all 0
 *    is packed; otherwise a stride of 0 broadcasts. On a GPU the bases and strides of Q, K, V and
 *    the output must be multiples of 16 bytes.
 *  - Index arrays are int32 unless their `_dtype` field says ATTN_DTYPE_I64.
 *  - Scales are positive fp32 values, real = stored * scale: one for the tensor (4 bytes) or one
 *    for each head. NULL means 1.
 *  - A call that takes a `stream` (cudaStream_t or hipStream_t; ignored on the CPU) only enqueues
 *    kernels, and may be captured in a graph; the _capture calls are the exception. No call keeps
 *    the structs or the strings it is given.
 *  - Handles do not change after creation, and threads may share them. A cache or a state is a
 *    view: its buffers must outlive the work that uses it, and its destruction frees none.
 */
#ifndef ATTN_ATTN_H
#define ATTN_ATTN_H

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define ATTN_API __attribute__((visibility("default")))
#else
#define ATTN_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Version and errors ---------------------------------------------------------------------- */

#define ATTN_VERSION_MAJOR 0
#define ATTN_VERSION_MINOR 2
#define ATTN_VERSION_PATCH 0
#define ATTN_VERSION (ATTN_VERSION_MAJOR * 10000 + ATTN_VERSION_MINOR * 100 + ATTN_VERSION_PATCH)

typedef int32_t attn_status;
enum {
  ATTN_OK = 0,
  ATTN_ERROR_INVALID = 1,       /* The call breaks the contract. */
  ATTN_ERROR_UNSUPPORTED = 2,   /* The call is valid, but this build or device cannot serve it. */
  ATTN_ERROR_DEVICE = 3,        /* The driver or the device failed. */
  ATTN_ERROR_METADATA = 4,      /* Bad metadata in device memory: see attn_fault. */
  ATTN_ERROR_OUT_OF_MEMORY = 5, /* Host memory ran out. */
  ATTN_ERROR_INTERNAL = 6,      /* A bug in libattn. */
  ATTN_ERROR_FILE = 7           /* A file cannot be read or written, or is damaged. */
};

/* The ATTN_VERSION of the loaded library. */
ATTN_API int32_t attn_version(void);

/* Why this thread's last failing call failed. Valid until the thread's next failing call. */
ATTN_API const char* attn_last_error(void);

/* A static name such as "invalid argument". */
ATTN_API const char* attn_status_name(attn_status status);

/* Kernels report bad metadata in an optional status record: one uint64_t in device memory that the
 * caller zeroes. It stays 0 while all is well. Otherwise its low half is an attn_fault_kind and its
 * high half is INT32_MAX minus the lowest index at fault. The index is a request, or for a cache
 * write a token, or for a cache copy a pair. */
typedef int32_t attn_fault_kind;
enum {
  ATTN_FAULT_NONE = 0,
  ATTN_FAULT_OFFSETS = 1,    /* Offsets are negative, decrease, or pass the end of their tensor. */
  ATTN_FAULT_QUERY_LEN = 2,  /* A request has more queries than max_query_len. */
  ATTN_FAULT_KV_LEN = 3,     /* A KV length is negative, or more than max_kv_len or its keys. */
  ATTN_FAULT_PAGE = 4,       /* A page id is out of range, or the table has no entry for a key. */
  ATTN_FAULT_SLOT = 5,       /* A slot is past the end of the cache or the state. */
  ATTN_FAULT_POSITION = 6,   /* A position is outside the rotary table. */
  ATTN_FAULT_MASK = 7,       /* A tree length, tree position or span list is out of range. */
  ATTN_FAULT_BLOCK = 8,      /* A block index is below -1, or a list's length is out of range. */
  ATTN_FAULT_PREFIX = 9,     /* Prefix groups are out of range or out of order. */
  ATTN_FAULT_WORKSPACE = 10, /* The workspace was last scheduled by another plan, or never. */
  ATTN_FAULT_DRAFT = 11      /* A draft's length, accepted count or parent is out of range. */
};

typedef struct attn_fault {
  uint32_t struct_size;
  attn_fault_kind kind;
  int64_t index;
} attn_fault;

/* Reads a status record that the caller has copied to the host. Returns ATTN_OK for 0, and
 * otherwise ATTN_ERROR_METADATA with a message. `fault` may be NULL. */
ATTN_API attn_status attn_fault_decode(uint64_t record, attn_fault* fault);

/* ---- Types ----------------------------------------------------------------------------------- */

typedef int32_t attn_dtype;
enum {
  ATTN_DTYPE_DEFAULT = 0,
  ATTN_DTYPE_BF16 = 1,
  ATTN_DTYPE_F16 = 2,
  ATTN_DTYPE_F32 = 3,
  ATTN_DTYPE_E4M3 = 4,     /* OCP FP8, largest value 448. */
  ATTN_DTYPE_E4M3FNUZ = 5, /* AMD gfx942 FP8, largest value 240. */
  ATTN_DTYPE_I32 = 6,
  ATTN_DTYPE_I64 = 7
};

/* ---- Backend: one device and its kernels ----------------------------------------------------- */

typedef struct attn_backend attn_backend;

typedef int32_t attn_device_type;
enum {
  ATTN_DEVICE_AUTO = 0, /* The GPU, or the CPU if there is none. An unusable GPU is an error. */
  ATTN_DEVICE_CPU = 1,
  ATTN_DEVICE_CUDA = 2,
  ATTN_DEVICE_HIP = 3
};

typedef struct attn_backend_desc {
  uint32_t struct_size;
  attn_device_type device_type;
  int32_t device_index;
  int32_t threads;             /* CPU threads. 0: one for each core that the process may use. */
  int32_t multiprocessors;     /* Divide work among this many. 0: all SMs, or all CPU threads. */
  int32_t shared_memory_bytes; /* Use at most this much for each block. 0: the device's limit. */
  /* Such as "sm_90" or "gfx942": a backend with no device, which can only list kernels. */
  const char* architecture;
  /* The path of a tuning profile from `attn tune`. NULL: $ATTN_PROFILE. Empty: none. */
  const char* profile;
} attn_backend_desc;

typedef struct attn_device_info {
  uint32_t struct_size;
  attn_device_type device_type;
  int32_t device_index;
  int32_t multiprocessors;
  int32_t shared_memory_bytes;
  int32_t threads;
  char name[128];
  char architecture[32];
  int32_t profile_entries; /* Those of the tuning profile that are for this device and version. */
  char profile_note[512];  /* Whether the profile is applied, and if not why. Empty without one. */
} attn_device_info;

/* Counts the devices of one type. A missing driver, or a build without that type, counts 0. */
ATTN_API attn_status attn_device_count(attn_device_type device_type, int32_t* count);

/* `desc` may be NULL for all defaults. */
ATTN_API attn_status attn_backend_create(const attn_backend_desc* desc, attn_backend** backend);

/* Caches, states and plans keep their backend alive, so handles may be destroyed in any order.
 * Every destroy function accepts NULL. */
ATTN_API attn_status attn_backend_destroy(attn_backend* backend);

ATTN_API attn_status attn_backend_info(const attn_backend* backend, attn_device_info* info);

/* ---- Cache: a view of one layer's paged K and V ---------------------------------------------- */

typedef struct attn_cache attn_cache;

/* Packed rows are e4m3 with scales of their own, and those of MLA have 64 more values in bf16.
 * Each format is named by its bytes for a token. docs/sparse.md has their layouts. */
typedef int32_t attn_row_format;
enum {
  ATTN_ROW_PLAIN = 0,
  ATTN_ROW_PACKED_656 = 656, /* DeepSeek V3.2, GLM-5: dim_qk is 576, or 512 without a RoPE part. */
  ATTN_ROW_PACKED_584 = 584, /* DeepSeek V4: dim_qk is 512. */
  ATTN_ROW_PACKED_132 = 132  /* Keys of 128 values for attn_select, all in e4m3. */
};

/* K is [num_pages, page_size, kv_heads, dim_qk] and V is [num_pages, page_size, kv_heads, dim_v],
 * in any strides. Slot s is token s % page_size of page s / page_size. */
typedef struct attn_cache_desc {
  uint32_t struct_size;
  attn_dtype dtype; /* Default: bf16. */
  int32_t num_pages;
  int32_t page_size;
  int32_t kv_heads;
  int32_t dim_qk;
  int32_t dim_v; /* 0: dim_qk. */
  int32_t reserved;

  void* k;
  uint64_t k_bytes;
  int64_t k_page_stride;
  int64_t k_token_stride;
  int64_t k_head_stride;

  /* NULL, or K's pointer and strides: V is the first dim_v values of K, as in MLA. */
  void* v;
  uint64_t v_bytes;
  int64_t v_page_stride;
  int64_t v_token_stride;
  int64_t v_head_stride;

  const float* k_scale;
  uint64_t k_scale_bytes;
  const float* v_scale; /* Where V is part of K, NULL means k_scale. */
  uint64_t v_scale_bytes;

  /* With packed rows, k is pages of page_size * row_format bytes, k_page_stride bytes apart. dtype
   * is e4m3, kv_heads is 1, and there is no v and no scale. MLA's dim_v is 512. */
  attn_row_format row_format;
  int32_t reserved_2;
} attn_cache_desc;

ATTN_API attn_status attn_cache_create(const attn_backend* backend, const attn_cache_desc* desc,
                                       attn_cache** cache);
ATTN_API attn_status attn_cache_destroy(attn_cache* cache);

/* Maps each request's pages to page ids. Entries that hold no visible key are never used. */
typedef struct attn_page_table {
  uint32_t struct_size;
  attn_dtype pages_dtype;
  const void* pages;
  uint64_t pages_bytes;

  /* Dense: request r has `columns` entries from pages[row * row_stride], where row is r, or
   * rows[r] when `rows` is given. Either of `columns` and `row_stride` defaults to the other. */
  int64_t columns;
  int64_t row_stride;
  const void* rows;
  uint64_t rows_bytes;

  /* CSR, when `offsets` is given: request r has entries offsets[r] to offsets[r + 1]. */
  const void* offsets;
  uint64_t offsets_bytes;

  attn_dtype rows_dtype;
  attn_dtype offsets_dtype;
} attn_page_table;

typedef int32_t attn_rotary;
enum {
  ATTN_ROTARY_NONE = 0,
  ATTN_ROTARY_HALVES = 1,     /* Pairs value i with value i + rotary_dim / 2 (NeoX, Llama). */
  ATTN_ROTARY_INTERLEAVED = 2 /* Pairs value 2i with value 2i + 1 (GPT-J). */
};

/* RMS norm of a head: rms(x) = x / sqrt(mean(x^2) + norm_eps), in fp32. */
typedef int32_t attn_norm;
enum {
  ATTN_NORM_NONE = 0,
  ATTN_NORM_PLAIN = 1,          /* rms(x) */
  ATTN_NORM_WEIGHT = 2,         /* rms(x) * w (Qwen3, Gemma 4, MLA) */
  ATTN_NORM_ONE_PLUS_WEIGHT = 3 /* rms(x) * (1 + w) (Gemma 3, Qwen3.5) */
};

typedef struct attn_write_args {
  uint32_t struct_size;
  /* Of k, k_rope, v and q. Default: the cache's, or bf16 for packed rows, which take no FP8. Other
   * caches copy FP8 input as it is. */
  attn_dtype dtype;
  int32_t num_tokens;
  attn_dtype slots_dtype;

  const void* slots; /* [num_tokens]. A negative slot skips its token's K and V. */
  uint64_t slots_bytes;

  const void* k; /* [num_tokens, kv_heads, dim_qk - rope_dim] */
  uint64_t k_bytes;
  int64_t k_token_stride;
  int64_t k_head_stride;

  const void* v; /* [num_tokens, kv_heads, dim_v]. NULL where V is part of K. */
  uint64_t v_bytes;
  int64_t v_token_stride;
  int64_t v_head_stride;

  const void* k_rope; /* Optional [num_tokens, kv_heads, rope_dim]: the last values of K. */
  uint64_t k_rope_bytes;
  int64_t k_rope_token_stride;
  int64_t k_rope_head_stride;
  int32_t rope_dim;

  /* Optional RoPE on values rotary_offset to rotary_offset + rotary_dim of each head. K is rotated
   * on its way into the cache, and Q in place. */
  attn_rotary rotary;
  int32_t rotary_dim; /* 0: dim_qk - rotary_offset. */
  int32_t rotary_offset;
  const void* cos_sin; /* Packed [positions, rotary_dim]: a row's cosines, then its sines. */
  uint64_t cos_sin_bytes;
  const void* positions; /* [num_tokens], or with mrope_sections [3, num_tokens]. */
  uint64_t positions_bytes;
  attn_dtype cos_sin_dtype; /* Default: fp32. */
  attn_dtype positions_dtype;

  /* Optional [num_tokens, q_heads, dim_qk]. A layer that stores nothing gives it without slots, k
   * and v. */
  void* q;
  uint64_t q_bytes;
  int64_t q_token_stride;
  int64_t q_head_stride;
  int32_t q_heads;
  int32_t reserved;

  uint64_t* status; /* Optional status record. */

  /* Optional norms, before RoPE. Q is normed in place. Give a weight only to a norm that has one.
   * All heads share it. */
  attn_norm q_norm;
  attn_norm k_norm;
  attn_norm v_norm;
  attn_dtype norm_weight_dtype; /* Of all three. Default: dtype. */
  const void* q_norm_weight;    /* [dim_qk] */
  uint64_t q_norm_weight_bytes;
  const void* k_norm_weight; /* [k_norm_dim] */
  uint64_t k_norm_weight_bytes;
  const void* v_norm_weight; /* [dim_v] */
  uint64_t v_norm_weight_bytes;
  float norm_eps;     /* 0: 1e-6. */
  int32_t k_norm_dim; /* Only so many first values of K are normed: MLA's latent. 0: dim_qk. */

  /* M-RoPE: how many pairs turn by a token's time, height and width, rotary_dim / 2 in all. All 0:
   * plain RoPE. */
  int32_t mrope_sections[3];
  int32_t mrope_interleaved;     /* Switch: the axes take turns, as in Qwen3-VL. */
  int64_t positions_axis_stride; /* Between the three rows of positions. 0: num_tokens. */
} attn_write_args;

/* Stores new K and V in their slots, divided by the cache's scales, after any norms and RoPE. FP8
 * stores saturate. */
ATTN_API attn_status attn_cache_write(const attn_cache* cache, const attn_write_args* args,
                                      void* stream);

typedef struct attn_gather_args {
  uint32_t struct_size;
  attn_dtype dtype; /* Of k and v, with the default and the rules of attn_write_args. */
  int32_t num_requests;
  int32_t num_tokens; /* Rows of k and v. */
  const attn_page_table* page_table;

  const void* offsets; /* [num_requests + 1]: request r fills rows offsets[r] to offsets[r + 1]. */
  uint64_t offsets_bytes;
  const void* starts; /* Optional [num_requests]: the first key to take. Default: 0. */
  uint64_t starts_bytes;
  attn_dtype offsets_dtype;
  attn_dtype starts_dtype;

  void* k; /* Optional [num_tokens, kv_heads, dim_qk]. */
  uint64_t k_bytes;
  int64_t k_token_stride;
  int64_t k_head_stride;

  void* v; /* Optional [num_tokens, kv_heads, dim_v]. */
  uint64_t v_bytes;
  int64_t v_token_stride;
  int64_t v_head_stride;

  uint64_t* status; /* Optional status record. */
} attn_gather_args;

/* Copies a run of each request's keys out of their pages, multiplied by the cache's scales. */
ATTN_API attn_status attn_cache_gather(const attn_cache* cache, const attn_gather_args* args,
                                       void* stream);

typedef struct attn_copy_args {
  uint32_t struct_size;
  int32_t num_pairs;
  int32_t whole_pages; /* 1: the indices are page ids. 0: they are slots. */
  attn_dtype index_dtype;

  const void* sources; /* [num_pairs]. A negative index on either side skips the pair. */
  uint64_t sources_bytes;
  const void* destinations; /* [num_pairs] */
  uint64_t destinations_bytes;

  uint64_t* status; /* Optional status record. */
} attn_copy_args;

/* Copies K and V within a cache. A pair may overwrite the source of an earlier pair, as when an
 * accepted draft branch moves left, but not the source or the destination of a later one. */
ATTN_API attn_status attn_cache_copy(const attn_cache* cache, const attn_copy_args* args,
                                     void* stream);

/* ---- Plan: one kind of layer, at given capacities -------------------------------------------- */

typedef struct attn_plan attn_plan;

/* Query i of a request with Q queries is at position p = kv_len - Q + i, and sees key j when every
 * mask that is set allows it. */
typedef struct attn_plan_desc {
  uint32_t struct_size;
  int32_t q_heads;
  int32_t kv_heads; /* Divides q_heads. 0: q_heads. */
  int32_t dim_qk;
  int32_t dim_v;        /* 0: dim_qk. */
  attn_dtype q_dtype;   /* Default: bf16. */
  attn_dtype kv_dtype;  /* Default: q_dtype. */
  attn_dtype out_dtype; /* Default: q_dtype, or bf16 for an FP8 Q. */
  int32_t page_size;    /* 0: ragged K and V, and no cache. */

  int32_t max_requests;
  int32_t max_tokens;    /* Query tokens in a batch: no query offset is larger. */
  int32_t max_query_len; /* Query tokens in a request. 0: max_tokens. */
  int32_t max_kv_len;

  float scale;   /* 0: 1 / sqrt(dim_qk). Required when dim_v differs from dim_qk. */
  float softcap; /* c: a score x becomes c * tanh(x / c). */
  int32_t alibi; /* Switch: subtracts alibi_slopes[head] * |p - j|. */

  int32_t causal;       /* Switch: j <= p. */
  int32_t window;       /* W: j > p - W. */
  int32_t window_right; /* R: j < p + R. */
  int32_t chunk_size;   /* C: floor(j / C) == floor(p / C). */
  int32_t max_tree_len; /* Above 0, batches may carry a tree mask over this many keys. */
  int32_t spans;        /* Switch: batches may carry spans. */

  int32_t top_k; /* Above 0, each query sees only the blocks in its list: its block_indices. */
  /* Keys in a block: 1 for a list of positions. 0: page_size, or 1 with indices_are_slots or
   * extra_ratio, which take no other. */
  int32_t block_size;

  int32_t shared_prefixes; /* Switch: batches may carry prefix groups. */
  int32_t batch_invariant; /* Switch: a request's bits do not depend on its batch. */

  /* Context parallelism: this rank holds, densely packed, the positions p with
   * (p / cp_interleave) % cp_size == cp_rank. Lengths, masks and blocks stay global. */
  int32_t cp_size; /* 0: 1. */
  int32_t cp_rank;
  int32_t cp_interleave; /* 0: 1. */
  int32_t reserved;

  /* Kernel names. NULL: $ATTN_DECODE_KERNEL or $ATTN_PREFILL_KERNEL, or else the tuning profile's,
   * or else the best that fits. */
  const char* decode_kernel;
  const char* prefill_kernel;

  /* How decode work is split. 0: the tuning profile's setting, or else the kernel's own. */
  int32_t decode_workers; /* At most this many blocks, or CPU tasks, share it. */
  int32_t split_keys;     /* Splits fall on multiples of this, rounded up to suit the kernel. */

  /* Switch: in every run V is the first dim_v values of K, as in MLA, so kernels read each row
   * once. On a GPU a dim_qk over 256 with a smaller dim_v implies it. */
  int32_t v_in_k;
  attn_row_format row_format; /* The cache's. Packed rows imply v_in_k and a kv_dtype of e4m3. */

  int32_t index_lens; /* Switch, with top_k: runs may carry the length of each list. */
  /* Switch, with top_k: lists name slots of the cache, or of the extra cache if there is one. No
   * mask and no page table applies to those keys. */
  int32_t indices_are_slots;

  /* DeepSeek V4. Above 0, a query sees its causal window of the cache, and in the same softmax the
   * entries e < floor((p + 1) / extra_ratio) of an extra cache: with top_k, those in its list. It
   * needs causal, a window and v_in_k. */
  int32_t extra_ratio;     /* The positions that an entry stands for. */
  int32_t extra_page_size; /* Entries in a page. 0: page_size. */
} attn_plan_desc;

/* Chooses and loads kernels. Call it outside graph capture. */
ATTN_API attn_status attn_plan_create(const attn_backend* backend, const attn_plan_desc* desc,
                                      attn_plan** plan);
ATTN_API attn_status attn_plan_destroy(attn_plan* plan);

/* Fills `desc` with every default resolved: types, scale, kernels and split settings. The names are
 * static strings, and prefill_kernel is NULL for a plan that needs none. */
ATTN_API attn_status attn_plan_describe(const attn_plan* plan, attn_plan_desc* desc);

/* A workspace is this much device memory, aligned to 16 bytes, with any contents. It belongs to its
 * last attn_schedule, and to one stream at a time. */
ATTN_API attn_status attn_plan_workspace_size(const attn_plan* plan, uint64_t* bytes);

typedef int32_t attn_phase;
enum { ATTN_PHASE_DECODE = 1, ATTN_PHASE_PREFILL = 2 };

typedef int32_t attn_verdict;
enum {
  ATTN_VERDICT_USABLE = 0, /* It could serve, but another is preferred or none is needed. */
  ATTN_VERDICT_CHOSEN = 1,
  ATTN_VERDICT_REJECTED = 2
};

typedef struct attn_kernel_info {
  uint32_t struct_size;
  attn_phase phase;
  attn_device_type device_type;
  int32_t priority; /* The highest that fits is chosen. */
  attn_verdict verdict;
  int32_t built; /* 1 when this build holds its code for the backend's architecture. */
  char name[64];
  char reasons[1024]; /* Every reason for the verdict, separated by "; ". */
} attn_kernel_info;

/* Counts the kernels of attn_run that libattn knows, for all devices. */
ATTN_API attn_status attn_kernel_count(int32_t* count);

/* Says what attn_plan_create would make of kernel `index`, even for a plan that none can serve.
 * With a NULL `desc`, says whether the kernel runs on the backend's device at all. */
ATTN_API attn_status attn_kernel_explain(const attn_backend* backend, const attn_plan_desc* desc,
                                         int32_t index, attn_kernel_info* info);

/* ---- A step: schedule once, then run each layer ---------------------------------------------- */

/* Runs read these arrays too, so they must stay allocated and unchanged from a schedule until its
 * last run has finished. A captured graph fixes num_requests: pad a smaller batch with requests
 * that have no queries. */
typedef struct attn_batch {
  uint32_t struct_size;
  int32_t num_requests;

  const void* q_offsets; /* [num_requests + 1]: request r has rows q_offsets[r] to [r + 1]. */
  uint64_t q_offsets_bytes;
  const void* kv_lens; /* [num_requests], new tokens included. Default: from kv_offsets. */
  uint64_t kv_lens_bytes;
  /* Ragged plans only. [num_requests + 1]: the first row of each request's K and V. Default: the
   * requests lie end to end. */
  const void* kv_offsets;
  uint64_t kv_offsets_bytes;
  attn_dtype q_offsets_dtype;
  attn_dtype kv_lens_dtype;
  attn_dtype kv_offsets_dtype;

  /* Shared prefixes: the requests prefix_offsets[g] to prefix_offsets[g + 1] have the same pages
   * for their first prefix_lens[g] keys. A hint: results agree with or without it. */
  int32_t num_prefixes;          /* At most max_requests. Groups may be empty. */
  const int32_t* prefix_offsets; /* [num_prefixes + 1] */
  uint64_t prefix_offsets_bytes;
  const int32_t* prefix_lens; /* [num_prefixes] */
  uint64_t prefix_lens_bytes;

  /* Draft trees: a query sees key t of its request's last tree_lens[r] keys only if bit t % 32 of
   * word t / 32 of its row is set. The queries are the last Q of those keys. */
  const uint32_t* tree_mask; /* Packed [query tokens, ceil(max_tree_len / 32)]. */
  uint64_t tree_mask_bytes;
  const int32_t* tree_lens; /* Optional [num_requests]: 0 for no tree, or at least Q. Default: Q. */
  uint64_t tree_lens_bytes;
  /* Optional, packed [num_requests, max_tree_len]: the position of each tree key, which replaces p
   * and j in windows, chunks and ALiBi. Default: the tree's first position plus the key's depth. */
  const int32_t* tree_positions;
  uint64_t tree_positions_bytes;

  /* Spans, such as images: a query inside one also sees all of it that `window` allows. */
  const int32_t* span_offsets; /* [num_requests + 1], counting spans. */
  uint64_t span_offsets_bytes;
  const int32_t* spans; /* Packed [spans, 2]: the first position, and one past the last. */
  uint64_t spans_bytes;

  uint64_t* status; /* Optional status record. */
} attn_batch;

/* Reads the batch's lengths on the device, and divides its work. */
ATTN_API attn_status attn_schedule(const attn_plan* plan, const attn_batch* batch, void* workspace,
                                   uint64_t workspace_bytes, void* stream);

typedef struct attn_run_args {
  uint32_t struct_size;
  /* Rows of q, out and lse. Those before the first query offset are untouched. Those from the last
   * offset on get output 0 and LSE -inf, unless keep_padding is set. */
  int32_t num_tokens;
  void* workspace;
  uint64_t workspace_bytes;
  const attn_page_table* page_table; /* Paged plans only, unless lists name the cache's slots. */

  const void* q; /* [num_tokens, q_heads, dim_qk], less rope_dim when q_rope is given. */
  uint64_t q_bytes;
  int64_t q_token_stride;
  int64_t q_head_stride;

  void* out; /* [num_tokens, q_heads, dim_v] */
  uint64_t out_bytes;
  int64_t out_token_stride;
  int64_t out_head_stride;

  float* lse; /* Optional [num_tokens, q_heads], natural log. */
  uint64_t lse_bytes;
  int64_t lse_token_stride;
  int64_t lse_head_stride;

  /* Ragged plans only. */
  const void* k; /* [kv_tokens, kv_heads, dim_qk], less rope_dim when k_rope is given. */
  uint64_t k_bytes;
  int64_t k_token_stride;
  int64_t k_head_stride;
  const void* v; /* [kv_tokens, kv_heads, dim_v]. NULL: the first dim_v values of K. */
  uint64_t v_bytes;
  int64_t v_token_stride;
  int64_t v_head_stride;
  const float* k_scale;
  uint64_t k_scale_bytes;
  const float* v_scale;
  uint64_t v_scale_bytes;
  int32_t kv_tokens;

  /* Q, and ragged K, may each come in two parts, of which the second holds the last rope_dim values
   * of a head. On a GPU the first part's width must be a multiple of 128 bytes. */
  int32_t rope_dim;
  const void* q_rope; /* [num_tokens, q_heads, rope_dim] */
  uint64_t q_rope_bytes;
  int64_t q_rope_token_stride;
  int64_t q_rope_head_stride;
  const void* k_rope; /* [kv_tokens, kv_heads, rope_dim]. A head stride of 0 shares it. */
  uint64_t k_rope_bytes;
  int64_t k_rope_token_stride;
  int64_t k_rope_head_stride;

  const float* q_scale;
  uint64_t q_scale_bytes;
  const float* out_scale;
  uint64_t out_scale_bytes;

  const void* sinks; /* Optional [q_heads]: adds exp(sink) to each softmax's denominator. */
  uint64_t sinks_bytes;
  attn_dtype sinks_dtype; /* fp32, the default, or bf16. */
  int32_t keep_padding;   /* Switch: see num_tokens. */

  const float* alibi_slopes; /* [q_heads], for plans with alibi. */
  uint64_t alibi_slopes_bytes;

  /* [num_tokens, kv_heads, top_k], for plans with top_k: distinct blocks of the request, in any
   * order, with -1 for padding anywhere. */
  const int32_t* block_indices;
  uint64_t block_indices_bytes;
  int64_t block_indices_token_stride;
  int64_t block_indices_head_stride;

  uint64_t* status; /* Optional status record. */

  /* Optional [num_tokens, kv_heads], for plans with index_lens: 0 to top_k. The rest of each list
   * is not read. */
  const int32_t* index_lens;
  uint64_t index_lens_bytes;
  int64_t index_lens_token_stride;
  int64_t index_lens_head_stride;

  /* For plans with extra_ratio. Its rows are like those of `cache`, and neither has scales. */
  const attn_cache* extra_cache;
  const attn_page_table* extra_page_table; /* NULL where lists name its slots. */
} attn_run_args;

/* Computes one layer's attention for the scheduled batch. `cache` is NULL for a ragged plan. */
ATTN_API attn_status attn_run(const attn_plan* plan, const attn_cache* cache,
                              const attn_run_args* args, void* stream);

/* ---- Choosing keys for sparse attention ------------------------------------------------------ */

/* How the query at position p scores its candidates. */
typedef int32_t attn_score_kind;
enum {
  /* The lightning indexer. Entry e < floor((p + 1) / ratio) of the cache scores the sum over the
   * heads h of weights[h] * max(q[h] . k[e], 0). A token gets one list. */
  ATTN_SCORE_RELU_SUM = 0,
  /* MiniMax M3. For head h, block b <= floor(p / block_size) scores the largest q[h] . k[j] over
   * its keys j <= p. A token gets a list for each head. */
  ATTN_SCORE_BLOCK_MAX = 1
};

/* docs/sparse.md is the manual. */
typedef struct attn_select_desc {
  uint32_t struct_size;
  attn_score_kind score_kind;
  int32_t q_heads;            /* They share one head of keys. */
  int32_t dim;                /* Of a head: the cache's dim_qk. */
  attn_dtype q_dtype;         /* Default: bf16, or e4m3 over packed rows. */
  attn_dtype kv_dtype;        /* Default: q_dtype, or e4m3 for packed rows. */
  attn_row_format row_format; /* The cache's: plain, or 132. */
  int32_t page_size;          /* The cache's. It counts entries, where ratio is above 1. */

  int32_t max_requests;
  int32_t max_tokens;
  int32_t max_query_len; /* 0: max_tokens. */
  int32_t max_kv_len;    /* In positions, as are a batch's kv_lens. */

  int32_t top_k; /* The entries or blocks to keep. */

  /* ATTN_SCORE_RELU_SUM only. */
  int32_t ratio; /* The positions that an entry stands for. 0: 1. */
  /* Switch: a list names all positions of its entries, and then those up to p that have no entry
   * yet. It has (top_k + 1) * ratio - 1 places, and not top_k. */
  int32_t expand_entries;

  /* ATTN_SCORE_BLOCK_MAX only. */
  int32_t block_size;   /* Keys in a block. 0: page_size. */
  int32_t first_blocks; /* So many of a request's first blocks are always kept, among top_k. */
  int32_t last_blocks;  /* Likewise so many that end with the query's own. */

  const char* kernel; /* NULL: $ATTN_SELECT_KERNEL, or else the best that fits. */

  /* Switch: lists name the slots of their entries, for an attention cache that has the same pages.
   * ATTN_SCORE_RELU_SUM only, and not with expand_entries. */
  int32_t indices_are_slots;
  int32_t reserved;
} attn_select_desc;

/* As attn_plan_create. The plan serves attn_plan_workspace_size, attn_schedule, attn_select and
 * attn_plan_destroy. Of a batch it takes q_offsets, kv_lens and status. */
ATTN_API attn_status attn_select_plan_create(const attn_backend* backend,
                                             const attn_select_desc* desc, attn_plan** plan);

/* As attn_plan_describe, attn_kernel_count and attn_kernel_explain, for these plans. */
ATTN_API attn_status attn_select_plan_describe(const attn_plan* plan, attn_select_desc* desc);
ATTN_API attn_status attn_select_kernel_count(int32_t* count);
ATTN_API attn_status attn_select_kernel_explain(const attn_backend* backend,
                                                const attn_select_desc* desc, int32_t index,
                                                attn_kernel_info* info);

typedef struct attn_select_args {
  uint32_t struct_size;
  int32_t num_tokens; /* At most max_tokens. Rows that belong to no request get empty lists. */
  void* workspace;
  uint64_t workspace_bytes;
  const attn_page_table* page_table;

  const void* q; /* [num_tokens, q_heads, dim] */
  uint64_t q_bytes;
  int64_t q_token_stride;
  int64_t q_head_stride;

  const float* weights; /* [num_tokens, q_heads], for ATTN_SCORE_RELU_SUM. */
  uint64_t weights_bytes;
  int64_t weights_token_stride;
  int64_t weights_head_stride;

  /* The result, as attn_run takes its block_indices: [num_tokens, lists, places], where score_kind
   * gives the lists, and places is top_k unless entries are expanded. A list has the best
   * candidates by rising index, and then -1. Ties go to the lower index, and NaN beats every
   * number. */
  int32_t* indices;
  uint64_t indices_bytes;
  int64_t indices_token_stride;
  int64_t indices_head_stride;

  uint64_t* status; /* Optional status record. */

  int32_t* index_lens; /* Optional result, [num_tokens, lists]: a list's places before its -1s. */
  uint64_t index_lens_bytes;
  int64_t index_lens_token_stride;
  int64_t index_lens_head_stride;
} attn_select_args;

/* Scores the keys in `cache` for each query of the scheduled batch, and lists the best. */
ATTN_API attn_status attn_select(const attn_plan* plan, const attn_cache* cache,
                                 const attn_select_args* args, void* stream);

/* ---- Recording a run for `attn replay` ------------------------------------------------------- */

typedef struct attn_capture_desc {
  uint32_t struct_size;
  int32_t tensors;  /* Switch: also records Q, the K and V that the run read, and its result. */
  const char* path; /* The file is replaced whole, or not at all. */
} attn_capture_desc;

/* Writes a run and its batch to a file. Call it after attn_run, with the same arguments. It waits
 * for `stream` and copies from the device, so it cannot be part of a graph. */
ATTN_API attn_status attn_capture(const attn_plan* plan, const attn_cache* cache,
                                  const attn_batch* batch, const attn_run_args* args,
                                  const attn_capture_desc* desc, void* stream);

/* As attn_capture, after attn_select. Its tensors are Q, the weights, the keys and the lists. */
ATTN_API attn_status attn_select_capture(const attn_plan* plan, const attn_cache* cache,
                                         const attn_batch* batch, const attn_select_args* args,
                                         const attn_capture_desc* desc, void* stream);

/* ---- Merging partial results ----------------------------------------------------------------- */

#define ATTN_MAX_PARTIALS 64

/* Attention over some of the keys. A row whose LSE is -inf or +inf is empty, and its values are
 * ignored. */
typedef struct attn_partial {
  uint32_t struct_size;
  attn_dtype dtype; /* bf16, fp16 or fp32. Default: fp32. */

  const void* out; /* [num_tokens, heads, dim] */
  uint64_t out_bytes;
  int64_t out_token_stride;
  int64_t out_head_stride;

  const float* lse; /* [num_tokens, heads] */
  uint64_t lse_bytes;
  int64_t lse_token_stride;
  int64_t lse_head_stride;
} attn_partial;

typedef struct attn_merge_args {
  uint32_t struct_size;
  int32_t num_partials;         /* 1 to ATTN_MAX_PARTIALS. */
  const attn_partial* partials; /* A host array, whose elements are struct_size bytes apart. */
  int32_t num_tokens;
  int32_t heads;
  int32_t dim;
  attn_dtype out_dtype; /* Default: that of the first partial. */

  void* out; /* [num_tokens, heads, dim]. It may be one of the partials. */
  uint64_t out_bytes;
  int64_t out_token_stride;
  int64_t out_head_stride;

  float* lse; /* Optional [num_tokens, heads]. It may be one of the partials'. */
  uint64_t lse_bytes;
  int64_t lse_token_stride;
  int64_t lse_head_stride;

  const float* out_scale;
  uint64_t out_scale_bytes;

  const void* sinks; /* Optional [heads]. The partials must have run without them. */
  uint64_t sinks_bytes;
  attn_dtype sinks_dtype; /* fp32, the default, or bf16. */
  int32_t reserved;
} attn_merge_args;

/* Combines partial results over disjoint keys into the result over all of them. */
ATTN_API attn_status attn_merge(const attn_backend* backend, const attn_merge_args* args,
                                void* stream);

/* ---- State: a view of one linear-attention layer's slots ------------------------------------- */

typedef struct attn_state attn_state;

/* A slot is all that a layer remembers of one request. Its two parts may interleave in memory. */
typedef struct attn_state_desc {
  uint32_t struct_size;
  attn_dtype recurrent_dtype; /* The plan's state_dtype: fp32, the default, bf16 or fp16. */
  int32_t num_slots;
  int32_t first_slot; /* A request with a lower slot, or a negative one, is skipped. 1 in vLLM. */
  int32_t v_heads;
  int32_t dim_k;
  int32_t dim_v; /* 0: dim_k. */

  attn_dtype conv_dtype; /* The plan's dtype. Default: bf16. */
  int32_t conv_rows;     /* 0: 3. Drafts in columns need 2 + max_draft_len. */
  int32_t conv_channels; /* 2 * k_heads * dim_k + v_heads * dim_v, or 0 without conv. */

  void* recurrent; /* [num_slots, v_heads, dim_v, dim_k]. A head is packed. */
  uint64_t recurrent_bytes;
  int64_t recurrent_slot_stride;
  int64_t recurrent_head_stride;

  /* [num_slots, conv_rows, conv_channels], for plans with conv_width: the last inputs, oldest
   * first. It needs only the alignment of an element, and no dimension need be contiguous. */
  void* conv;
  uint64_t conv_bytes;
  int64_t conv_slot_stride;
  int64_t conv_row_stride;
  int64_t conv_channel_stride;
} attn_state_desc;

ATTN_API attn_status attn_state_create(const attn_backend* backend, const attn_state_desc* desc,
                                       attn_state** state);
ATTN_API attn_status attn_state_destroy(attn_state* state);

/* ---- The gated delta rule: Gated DeltaNet and KDA -------------------------------------------- */

/* For each token and value head, in fp32, with a state S of [dim_v, dim_k]:
 *   q = scale * q / sqrt(q.q + norm_eps)      k = k / sqrt(k.k + norm_eps)
 *   g = -exp(a_log) * softplus(a + dt_bias)   S = S diag(exp(g))
 *   S = S + sigmoid(b) * (v - S k) k^T        out = S q
 * docs/recur.md is the manual. */
typedef struct attn_recur_desc {
  uint32_t struct_size;
  int32_t v_heads;
  int32_t k_heads;        /* Of q and k. Divides v_heads. 0: v_heads. */
  int32_t dim_k;          /* Of q and k. */
  int32_t dim_v;          /* 0: dim_k. */
  attn_dtype dtype;       /* Of q, k, v, a, b, out and a state's conv. Default: bf16. */
  attn_dtype state_dtype; /* Of a state's recurrent. Default: fp32. */

  int32_t max_requests;
  int32_t max_tokens;
  int32_t max_query_len; /* 0: max_tokens. */
  int32_t max_draft_len; /* Above 0, requests may be drafts of up to this many tokens in all. */

  /* 4: each channel x of [all q, all k, all v] first becomes silu(sum of w[i] * x[t - 3 + i]).
   * 0: no convolution. */
  int32_t conv_width;
  int32_t channel_gates; /* Switch: g has a value for each key channel of a head, as in KDA. */
  float gate_bound;      /* Above 0, g = -gate_bound * sigmoid(exp(a_log) * (a + dt_bias)). */
  float scale;           /* 0: 1 / sqrt(dim_k). */
  float norm_eps;        /* 0: 1e-6. */

  int32_t batch_invariant; /* Switch: a request's bits do not depend on its batch. */
  int32_t reserved;

  /* Kernel names. NULL: $ATTN_RECUR_DECODE_KERNEL or $ATTN_RECUR_PREFILL_KERNEL, or else the best
   * that fits. Without a prefill kernel, the decode kernel takes requests of any length. */
  const char* decode_kernel;
  const char* prefill_kernel;
} attn_recur_desc;

/* As attn_plan_create. The plan serves attn_plan_workspace_size, attn_schedule, attn_recur and
 * attn_plan_destroy. Of a batch it takes q_offsets, status and the optional kv_lens: a request with
 * no more keys than queries is new, and starts from zeros whatever its slot holds. */
ATTN_API attn_status attn_recur_plan_create(const attn_backend* backend,
                                            const attn_recur_desc* desc, attn_plan** plan);

/* As attn_plan_describe, attn_kernel_count and attn_kernel_explain, for these plans. */
ATTN_API attn_status attn_recur_plan_describe(const attn_plan* plan, attn_recur_desc* desc);
ATTN_API attn_status attn_recur_kernel_count(int32_t* count);
ATTN_API attn_status attn_recur_kernel_explain(const attn_backend* backend,
                                               const attn_recur_desc* desc, int32_t index,
                                               attn_kernel_info* info);

typedef struct attn_recur_args {
  uint32_t struct_size;
  int32_t num_requests; /* The batch's: rows of slots and of the drafts' arrays. */
  /* Rows of q, k, v, a, b and out. Those before the first query offset are untouched. Those from
   * the last offset on get output 0, unless keep_padding is set. */
  int32_t num_tokens;
  int32_t keep_padding; /* Switch. */
  void* workspace;
  uint64_t workspace_bytes;

  const void* q; /* [num_tokens, k_heads, dim_k] */
  uint64_t q_bytes;
  int64_t q_token_stride;
  int64_t q_head_stride;
  const void* k; /* [num_tokens, k_heads, dim_k] */
  uint64_t k_bytes;
  int64_t k_token_stride;
  int64_t k_head_stride;
  const void* v; /* [num_tokens, v_heads, dim_v] */
  uint64_t v_bytes;
  int64_t v_token_stride;
  int64_t v_head_stride;

  /* The gates, before their activations: a for the decay, and b for the update. */
  const void* a; /* [num_tokens, v_heads], or with channel_gates [num_tokens, v_heads, dim_k]. */
  uint64_t a_bytes;
  int64_t a_token_stride;
  int64_t a_head_stride;
  const void* b; /* [num_tokens, v_heads] */
  uint64_t b_bytes;
  int64_t b_token_stride;
  int64_t b_head_stride;

  void* out; /* [num_tokens, v_heads, dim_v] */
  uint64_t out_bytes;
  int64_t out_token_stride;
  int64_t out_head_stride;

  const void* a_log; /* [v_heads] */
  uint64_t a_log_bytes;
  const void* dt_bias; /* [v_heads], or with channel_gates packed [v_heads, dim_k]. */
  uint64_t dt_bias_bytes;
  const void* conv_weight; /* Packed [conv_channels, conv_width], for plans with conv_width. */
  uint64_t conv_weight_bytes;
  attn_dtype a_log_dtype;       /* Default: fp32. */
  attn_dtype dt_bias_dtype;     /* Default: fp32. */
  attn_dtype conv_weight_dtype; /* Default: the plan's dtype. */

  /* Request r's state is updated in slot slots[r * slots_stride]. Requests share no slot. One whose
   * slot is skipped gets output 0, and changes no state. */
  attn_dtype slots_dtype;
  const void* slots; /* [num_requests], or with accepted [num_requests, max_draft_len]. */
  uint64_t slots_bytes;
  int64_t slots_stride; /* From one request's row to the next. 0: packed. */

  /* A draft stores the state after each of its tokens, in one of two ways.
   *
   * In columns, as in vLLM: it starts from the slot in column accepted[r] - 1, and stores token t's
   * state in that of column t. Column 0 holds its conv rows. */
  const int32_t* accepted; /* [num_requests]: the previous step's count, 1 to max_draft_len. */
  uint64_t accepted_bytes;

  /* Apart, as in SGLang: its own slot stays as it is, and token t's state and conv rows go to slot
   * r * max_draft_len + t of draft_state. With parents, token t > 0 follows token parents[r, t],
   * which is below t. */
  const attn_state* draft_state;
  const int32_t* parents; /* Optional, packed [num_requests, max_draft_len]. */
  uint64_t parents_bytes;

  /* Optional [num_requests], beside accepted or draft_state: 0 for a request that is no draft.
   * Default: all are drafts. */
  const uint8_t* is_draft;
  uint64_t is_draft_bytes;

  uint64_t* status; /* Optional status record. */
} attn_recur_args;

/* Computes one layer's convolution, gates, norms and recurrence for the scheduled batch. It writes
 * the state, so calls that share a slot must be ordered, as on one stream. */
ATTN_API attn_status attn_recur(const attn_plan* plan, const attn_state* state,
                                const attn_recur_args* args, void* stream);

/* Runs the layer as attn_recur does, and records it as attn_capture does, with the state before and
 * after. A call that meets bad metadata is recorded too. If the file fails, the layer has run. */
ATTN_API attn_status attn_recur_and_capture(const attn_plan* plan, const attn_state* state,
                                            const attn_batch* batch, const attn_recur_args* args,
                                            const attn_capture_desc* desc, void* stream);

#ifdef __cplusplus
}
#endif

#endif
