#include "bindings/python/native/arguments.h"

namespace attn::python {
namespace {

int32_t as_int32(const char* name, PyObject* value) {
  if (PyIndex_Check(value) == 0) {
    PyErr_Format(PyExc_TypeError, "%s is %R, but must be an integer", name, value);
    throw PythonError{};
  }
  const Py_ssize_t number = PyNumber_AsSsize_t(value, nullptr);  // Saturates.
  if (PyErr_Occurred() != nullptr) throw PythonError{};
  if (number < INT32_MIN || number > INT32_MAX) refuse(std::string(name) + " does not fit 32 bits");
  return static_cast<int32_t>(number);
}

}  // namespace

Arguments::Arguments(DLDevice device, PyObject* keywords, const char* leader) : place_{device} {
  keywords_.reserve(PyDict_Size(keywords));
  sources_.reserve(keywords_.capacity());
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(keywords, &position, &key, &value) != 0;) {
    Py_ssize_t length = 0;
    const char* name = PyUnicode_AsUTF8AndSize(key, &length);
    if (name == nullptr) throw PythonError{};
    keywords_.push_back({std::string_view(name, length), value, false});
  }

  PyObject* stream = take("stream");
  if (stream != Py_None) {
    place_.stream = PyLong_CheckExact(stream)
                        ? address_of(stream)
                        : address_of(call_hook("stream_address", "(O)", stream).get());
  } else if (device.device_type != kDLCPU) {
    place_.stream = current_stream(take(leader), device);
  }
}

int32_t Arguments::flag(const char* name, bool fallback) {
  PyObject* value = take(name);
  return (value == Py_None ? fallback : is_true(value)) ? 1 : 0;
}

int32_t Arguments::integer(const char* name) {
  PyObject* value = take(name);
  return value == Py_None ? 0 : as_int32(name, value);
}

void Arguments::integers(const char* name, std::span<int32_t> values) {
  if (!has(name)) return;
  const Ref tuple = own(PySequence_Tuple(take(name)));
  if (PyTuple_Size(tuple.get()) != std::ssize(values)) {
    refuse(name + (" must have " + std::to_string(values.size())) + " entries");
  }
  Py_ssize_t index = 0;
  for (int32_t& value : values) value = as_int32(name, PyTuple_GetItem(tuple.get(), index++));
}

float Arguments::factor(const char* name) {
  if (!has(name)) return 0;
  const auto value = static_cast<float>(PyFloat_AsDouble(take(name)));
  if (PyErr_Occurred() != nullptr) throw PythonError{};
  // C would take it for the default.
  if (value == 0) refuse(std::string(name) + " is 0 in fp32, but must be positive");
  return value;
}

Ref Arguments::path(const char* name) {
  PyObject* bytes = nullptr;
  if (has(name) && PyUnicode_FSConverter(take(name), &bytes) == 0) throw PythonError{};
  return Ref(bytes);
}

Tensor Arguments::read_given(const char* name, PyObject* object) {
  const Source& source = sources_.emplace_back(name, object, place_);
  track(source);
  return source.tensor();
}

Tensor Arguments::result(const char* name) {
  PyObject* object = take(name);
  if (object != Py_None) results_.push_back(object);
  return read(name, object).writable();
}

uint64_t* Arguments::status() {
  uint64_t* record = nullptr;
  uint64_t bytes = 0;
  read("status").writable().words(64).shaped({1}).store(record, bytes);
  return record;
}

attn_page_table Arguments::page_table(int32_t num_requests, const TableNames& names) {
  auto table = sized<attn_page_table>();
  table.rows_dtype =
      read(names.rows).indices().shaped({num_requests}).store(table.rows, table.rows_bytes).dtype();
  table.offsets_dtype = read(names.offsets)
                            .indices()
                            .shaped({num_requests + 1LL})
                            .store(table.offsets, table.offsets_bytes)
                            .dtype();
  Tensor ids = read(names.pages).required().indices();
  table.pages_dtype = ids.dtype();
  if (table.offsets != nullptr) {
    ids.shaped({kAny}).store(table.pages, table.pages_bytes);
    return table;
  }
  ids.shaped({kAny, kAny}).store(table.pages, table.pages_bytes, table.row_stride);
  if (table.rows == nullptr && ids.size(0) < num_requests) ids.shaped({num_requests, kAny});
  table.columns = ids.size(1);
  if (table.pages_bytes == 0) table.columns = table.row_stride = 0;  // A batch with no keys.
  return table;
}

void Arguments::require_all_taken() const {
  for (const Keyword& keyword : keywords_) {
    if (keyword.taken) continue;
    const std::string name(keyword.name);
    PyErr_Format(PyExc_TypeError, "got an unexpected keyword argument '%s'", name.c_str());
    throw PythonError{};
  }
}

void Arguments::track(const Source& source) {
  if (source.requires_grad()) track_all(own(Py_BuildValue("[O]", source.object())).get());
}

void Arguments::track_all(PyObject* list) {
  tracked_ = own(tracked_ ? PySequence_Concat(tracked_.get(), list) : Py_NewRef(list));
}

void Arguments::forbid_backward() const {
  if (!tracked_) return;
  for (PyObject* result : results_) call_hook("forbid_backward", "OO", result, tracked_.get());
}

}  // namespace attn::python
