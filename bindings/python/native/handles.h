// The classes that SWIG wraps. Each method checks its tensors, fills a C struct and makes one
// library call. `keywords` is the dict of a call's arguments, which libattn/_keywords.py lists.
// The GIL guards every member, but other threads may run whenever Python is called.
#pragma once

#include <thread>
#include <vector>

#include "bindings/python/native/arguments.h"

namespace attn::python {

class Backend {
 public:
  explicit Backend(const attn_backend_desc& desc);

  attn_device_info info() const;
  attn_kernel_info explain(const attn_plan_desc* desc, int32_t index) const;
  attn_kernel_info explain_recur(const attn_recur_desc* desc, int32_t index) const;
  attn_kernel_info explain_select(const attn_select_desc* desc, int32_t index) const;

  // Its `outs` and `lses` are tuples of one length.
  void merge(PyObject* keywords) const;

 private:
  friend class Cache;
  friend class Plan;
  friend class RecurPlan;
  friend class SelectPlan;
  friend class State;

  std::shared_ptr<attn_backend> handle_;
  DLDevice device_{kDLCPU, 0};
};

class Cache {
 public:
  Cache(const Backend& backend, PyObject* keywords);

  void write(PyObject* keywords);
  void gather(PyObject* keywords);
  void copy(PyObject* keywords);

 private:
  friend class Step;

  // The tensors, at the addresses that they had when they were read.
  struct View {
    std::shared_ptr<attn_cache> handle;
    attn_cache_desc desc;
    bool read_only;
    std::vector<Source> sources;
  };

  std::shared_ptr<const View> read_view() const;
  // Reads the tensors again if one has moved.
  std::shared_ptr<const View> view(Place place);
  std::shared_ptr<const View> view_to_read(Arguments& in);
  std::shared_ptr<const View> view_to_write(const Arguments& in);

  Backend backend_;
  Ref keywords_;
  std::shared_ptr<const View> view_;
  Ref written_from_;  // What the last write with a tensor that requires a gradient had tracked.
};

class State {
 public:
  State(const Backend& backend, PyObject* keywords);

 private:
  friend class Step;

  // The tensors, at the addresses that they had when they were read.
  struct View {
    std::shared_ptr<attn_state> handle;
    std::vector<Source> sources;
  };

  std::shared_ptr<const View> read_view() const;
  // Reads the tensors again if one has moved.
  std::shared_ptr<const View> view(Place place);

  Backend backend_;
  Ref keywords_;
  std::shared_ptr<const View> view_;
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
  friend class RecurPlan;
  friend class SelectPlan;
  friend class Step;

  explicit Plan(DLDevice device) : device_(device) {}

  std::shared_ptr<attn_plan> handle_;
  DLDevice device_;
  attn_plan_desc desc_ = sized<attn_plan_desc>();  // With every default resolved.
};

// To a Step it is a Plan with no options of attention.
class RecurPlan : public Plan {
 public:
  RecurPlan(const Backend& backend, const attn_recur_desc& desc);

  // Without the names, as Plan::desc.
  attn_recur_desc recur_desc() const {
    attn_recur_desc nameless = recur_desc_;
    nameless.decode_kernel = nameless.prefill_kernel = nullptr;
    return nameless;
  }

 private:
  friend class Step;

  attn_recur_desc recur_desc_ = sized<attn_recur_desc>();  // With every default resolved.
};

// So is this.
class SelectPlan : public Plan {
 public:
  SelectPlan(const Backend& backend, const attn_select_desc& desc);

  // Without the name, as Plan::desc.
  attn_select_desc select_desc() const {
    attn_select_desc nameless = select_desc_;
    nameless.kernel = nullptr;
    return nameless;
  }
  const char* kernel() const { return select_desc_.kernel; }

 private:
  friend class Step;

  attn_select_desc select_desc_ = sized<attn_select_desc>();  // With every default resolved.
};

// A scheduled batch. It keeps its plan, its workspace and the batch's arrays alive.
class Step {
 public:
  Step(const Plan& plan, PyObject* keywords);

  void run(Cache* cache, Cache* extra_cache, PyObject* keywords);
  // `plan` is the step's own, and `draft_state` is optional.
  void recur(const RecurPlan& plan, State& state, State* draft_state, PyObject* keywords);
  void select(const SelectPlan& plan, Cache& cache, PyObject* keywords);

  // Keeps only the addresses of the workspace and the arrays, for memory that a compiler manages.
  void release_tensors();

 private:
  struct Batch;

  // Reads the batch again if one of its tensors has moved.
  std::shared_ptr<Batch> batch(Place place);
  void require_ordered(void* stream);
  // Readies the batch for a run on the call's stream.
  void enter_stream(Batch& scheduled, Arguments& in);

  Plan plan_;
  Ref keywords_;
  std::shared_ptr<Batch> batch_;
  std::thread::id last_thread_;  // Of the last run on a GPU.
  void* last_stream_ = nullptr;
};

}  // namespace attn::python
