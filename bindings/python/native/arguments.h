// Reads the Python arguments of one call through DLPack, and keeps their memory alive.
#pragma once

#include <vector>

#include "bindings/python/native/interpreter.h"
#include "bindings/python/native/tensor.h"

namespace attn::python {

template <class Struct>
Struct sized() {
  Struct zeroed{};
  zeroed.struct_size = sizeof(Struct);
  return zeroed;
}

class Arguments {
 public:
  // `stream` is None for the current stream of the framework that `leader` belongs to.
  Arguments(DLDevice device, PyObject* stream, PyObject* leader);

  void* stream() const { return stream_; }

  // Refuses a tensor that is on another device. No data moves, and no stream waits for one that
  // a known framework owns.
  Tensor read(const char* name, PyObject* object) {
    return object == Py_None ? Tensor(name) : read_given(name, object);
  }

  uint64_t* status(PyObject* object);

  attn_page_table page_table(PyObject* pages, PyObject* rows, PyObject* offsets,
                             int32_t num_requests);

  // What must outlive any later use of the tensors that were read.
  std::vector<Ref> take_owners() { return std::move(owners_); }

 private:
  Tensor read_given(const char* name, PyObject* object);
  Tensor read_capsule(const char* name, Ref capsule);
  Tensor on_device(const char* name, const DLTensor& source, bool read_only) const;

  DLDevice device_;
  void* stream_ = nullptr;
  std::vector<Ref> owners_;
};

}  // namespace attn::python
