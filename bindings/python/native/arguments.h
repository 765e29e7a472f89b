// The keyword arguments of one call, read by name.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "bindings/python/native/source.h"

namespace attn::python {

template <class Struct>
Struct sized() {
  Struct zeroed{};
  zeroed.struct_size = sizeof(Struct);
  return zeroed;
}

class Arguments {
 public:
  // `keywords` is a dict. Unless it has a stream, the call goes to the current one of the framework
  // that the argument `leader` belongs to.
  Arguments(DLDevice device, PyObject* keywords, const char* leader);

  Place place() const { return place_; }
  void* stream() const { return place_.stream; }

  // None for an argument that was not given.
  PyObject* take(std::string_view name) {
    for (Keyword& keyword : keywords_) {
      if (keyword.name != name) continue;
      keyword.taken = true;
      return keyword.value;
    }
    return Py_None;
  }

  bool has(const char* name) { return take(name) != Py_None; }
  int32_t flag(const char* name, bool fallback = false);
  int32_t integer(const char* name);
  void integers(const char* name, std::span<int32_t> values);
  float factor(const char* name);  // Positive, or 0 if it was not given.
  Ref path(const char* name);      // As bytes, or null.

  Tensor read(const char* name) { return read(name, take(name)); }
  Tensor read(const char* name, PyObject* object) {
    return object == Py_None ? Tensor(name) : read_given(name, object);
  }
  // A tensor that the call computes.
  Tensor result(const char* name);
  uint64_t* status();
  // The keywords of a page table.
  struct TableNames {
    const char* pages;
    const char* rows;
    const char* offsets;
  };
  static constexpr TableNames kPageTable{"page_table", "page_rows", "page_offsets"};
  static constexpr TableNames kExtraPageTable{"extra_page_table", "extra_page_rows",
                                              "extra_page_offsets"};

  bool has(const TableNames& names) {
    return has(names.pages) || has(names.rows) || has(names.offsets);
  }
  attn_page_table page_table(int32_t num_requests, const TableNames& names = kPageTable);

  // Raises TypeError for a keyword that nothing has taken.
  void require_all_taken() const;

  // Makes a call's one library call, on its stream.
  template <class... Params, class... Args>
  void call(attn_status (*function)(Params...), Args... args) {
    require_all_taken();
    without_gil(function, args..., stream());
    forbid_backward();
  }

  // The tensors that a backward pass through the results would have to reach: a list, or null.
  PyObject* tracked() const { return tracked_.get(); }
  void track(const Source& source);
  void track_all(PyObject* list);

  // For a handle that goes on using the tensors.
  std::vector<Source> take_sources() { return std::move(sources_); }

 private:
  struct Keyword {
    std::string_view name;
    PyObject* value;
    bool taken;
  };

  Tensor read_given(const char* name, PyObject* object);

  // Makes a backward pass through the results fail, where it would skip the call in silence.
  void forbid_backward() const;

  Place place_;
  std::vector<Keyword> keywords_;
  std::vector<Source> sources_;
  std::vector<PyObject*> results_;
  Ref tracked_;
};

}  // namespace attn::python
