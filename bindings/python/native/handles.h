// The classes that SWIG wraps. Each method checks its tensors, fills a C struct and makes one
// library call. A PyObject* is a DLPack tensor, a stream or None, as in the typed layer above.
#pragma once

#include <vector>

#include "bindings/python/native/arguments.h"

namespace attn::python {

#ifndef SWIG
template <auto kDestroy>
struct Destroy {
  void operator()(auto* handle) const { kDestroy(handle); }
};
#endif

class Backend {
 public:
  explicit Backend(const attn_backend_desc& desc);

  attn_device_info info() const;
  attn_kernel_info explain(const attn_plan_desc* desc, int32_t index) const;

  // `outs` and `lses` are tuples of one length.
  void merge(PyObject* outs, PyObject* lses, PyObject* out, PyObject* lse, PyObject* out_scale,
             PyObject* sinks, PyObject* stream) const;

 private:
  friend class Cache;
  friend class Plan;

  std::unique_ptr<attn_backend, Destroy<attn_backend_destroy>> handle_;
  DLDevice device_{kDLCPU, 0};
};

class Cache {
 public:
  Cache(const Backend& backend, PyObject* k, PyObject* v, int32_t dim_v, attn_dtype dtype,
        PyObject* k_scale, PyObject* v_scale);

  void write(PyObject* slots, PyObject* k, PyObject* v, PyObject* k_rope, PyObject* q,
             PyObject* cos_sin, PyObject* positions, attn_rotary rotary, int32_t rotary_offset,
             PyObject* status, PyObject* stream) const;
  void gather(PyObject* page_table, PyObject* page_rows, PyObject* page_offsets, PyObject* offsets,
              PyObject* starts, PyObject* k, PyObject* v, PyObject* status, PyObject* stream) const;
  void copy(PyObject* sources, PyObject* destinations, int32_t whole_pages, PyObject* status,
            PyObject* stream) const;

 private:
  friend class Step;

  void require_writable() const;

  std::vector<Ref> owners_;
  std::unique_ptr<attn_cache, Destroy<attn_cache_destroy>> handle_;
  DLDevice device_;
  attn_cache_desc desc_;
  bool read_only_ = false;
};

class Plan {
 public:
  Plan(const Backend& backend, const attn_plan_desc& desc);

  uint64_t workspace_size() const;
  // Without the names, since Python's descriptors own and free their strings.
  attn_plan_desc desc() const {
    attn_plan_desc nameless = desc_;
    nameless.decode_kernel = nameless.prefill_kernel = nullptr;
    return nameless;
  }
  const char* decode_kernel() const { return desc_.decode_kernel; }
  const char* prefill_kernel() const { return desc_.prefill_kernel; }

 private:
  friend class Step;

  std::shared_ptr<attn_plan> handle_;
  DLDevice device_;
  attn_plan_desc desc_ = sized<attn_plan_desc>();  // With every default resolved.
};

// A scheduled batch. It keeps its plan, its workspace and the batch's arrays alive.
class Step {
 public:
  Step(const Plan& plan, PyObject* workspace, PyObject* q_offsets, PyObject* kv_lens,
       PyObject* kv_offsets, PyObject* prefix_offsets, PyObject* prefix_lens, PyObject* tree_mask,
       PyObject* tree_lens, PyObject* tree_positions, PyObject* span_offsets, PyObject* spans,
       PyObject* status, PyObject* stream);

  // `capture` is a path, as bytes, or None.
  void run(PyObject* q, const Cache* cache, PyObject* page_table, PyObject* page_rows,
           PyObject* page_offsets, PyObject* k, PyObject* v, PyObject* out, PyObject* lse,
           PyObject* q_rope, PyObject* k_rope, PyObject* q_scale, PyObject* k_scale,
           PyObject* v_scale, PyObject* out_scale, PyObject* sinks, PyObject* alibi_slopes,
           PyObject* block_indices, int32_t keep_padding, PyObject* status, PyObject* capture,
           int32_t capture_tensors, PyObject* stream) const;

 private:
  Plan plan_;
  std::vector<Ref> owners_;
  void* workspace_ = nullptr;
  uint64_t workspace_bytes_ = 0;
  attn_batch batch_{};
};

}  // namespace attn::python
