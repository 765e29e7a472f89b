#include "bindings/python/native/arguments.h"

#include <utility>

namespace attn::python {
namespace {

// How to deal with one Python type. Its references last as long as the process.
struct Producer {
  PyObject* type;
  const DLPackExchangeAPI* exchange;  // Null unless the type has DLPack's C interface.
  PyObject* current_stream;           // From a device index to a stream address, or None.
};

Producer inspect(PyObject* type) {
  const Ref answer = call_hook("inspect_type", "(O)", type);
  PyObject* capsule = PyTuple_GetItem(answer.get(), 0);
  Producer producer{Py_NewRef(type), nullptr, Py_NewRef(PyTuple_GetItem(answer.get(), 1))};
  if (PyCapsule_IsValid(capsule, "dlpack_exchange_api") != 0) {
    const auto* exchange =
        static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
    if (exchange->header.version.major == DLPACK_MAJOR_VERSION &&
        exchange->dltensor_from_py_object_no_sync != nullptr) {
      producer.exchange = exchange;
    }
  }
  return producer;
}

Producer producer_of(PyObject* object) {
  static std::vector<Producer> known;  // Guarded by the GIL. A process uses few tensor types.
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  for (const Producer& producer : known) {
    if (producer.type == type) return producer;
  }
  return known.emplace_back(inspect(type));
}

void* address_of(const Ref& integer) {
  void* address = PyLong_AsVoidPtr(integer.get());
  if (PyErr_Occurred() != nullptr) throw PythonError{};
  return address;
}

// The keyword arguments of __dlpack__, for None or a stream number. The last ones are kept, since
// making them takes as long as an export. Python has one object each for None, -1 and 1.
Ref export_keywords(PyObject* stream) {
  static PyObject* const stream_key = PyUnicode_InternFromString("stream");
  static PyObject* const version_key = PyUnicode_InternFromString("max_version");
  static PyObject* const version = Py_BuildValue("ii", DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION);
  static PyObject* last = nullptr;  // Guarded by the GIL.
  if (last == nullptr || PyDict_GetItem(last, stream_key) != stream) {
    Ref fresh = own(Py_BuildValue("{OOOO}", stream_key, stream, version_key, version));
    const Ref stale(std::exchange(last, fresh.release()));
  }
  return Ref(Py_NewRef(last));
}

// Calls __dlpack__, and gives null if it fails.
Ref export_capsule(PyObject* object, PyObject* stream) {
  static PyObject* const method = PyUnicode_InternFromString("__dlpack__");
  const Ref keywords = export_keywords(stream);
  const Ref function(PyObject_GetAttr(object, method));
  if (!function) return nullptr;
  return Ref(PyObject_Call(function.get(), own(PyTuple_New(0)).get(), keywords.get()));
}

// Pinned memory is host memory, and managed memory serves any CUDA device.
bool reachable(DLDevice memory, DLDevice from) {
  if (from.device_type == kDLCPU) {
    return memory.device_type == kDLCPU || memory.device_type == kDLCUDAHost ||
           memory.device_type == kDLROCMHost;
  }
  if (memory.device_type == kDLCUDAManaged) return from.device_type == kDLCUDA;
  return memory.device_type == from.device_type && memory.device_id == from.device_id;
}

}  // namespace

Arguments::Arguments(DLDevice device, PyObject* stream, PyObject* leader) : device_(device) {
  owners_.reserve(16);
  if (stream != Py_None) {
    stream_ = address_of(PyLong_CheckExact(stream) ? Ref(Py_NewRef(stream))
                                                   : call_hook("stream_address", "(O)", stream));
    return;
  }
  if (device.device_type == kDLCPU) return;
  const Producer producer = producer_of(leader);
  if (producer.exchange != nullptr) {
    if (producer.exchange->current_work_stream(device.device_type, device.device_id, &stream_) !=
        0) {
      throw PythonError{};
    }
  } else if (producer.current_stream != Py_None) {
    stream_ =
        address_of(own(PyObject_CallFunction(producer.current_stream, "i", device.device_id)));
  }
}

Tensor Arguments::read_given(const char* name, PyObject* object) {
  owners_.emplace_back(Py_NewRef(object));
  const Producer producer = producer_of(object);
  if (producer.exchange != nullptr) {
    DLTensor source;
    if (producer.exchange->dltensor_from_py_object_no_sync(object, &source) != 0) {
      throw PythonError{};
    }
    return on_device(name, source, false);
  }

  // In DLPack -1 asks for no ordering, and 1 is CUDA's default stream. A framework whose streams
  // are unknown is told ours, so that it orders its own work first.
  const bool default_cuda_stream = stream_ == nullptr && device_.device_type == kDLCUDA;
  const Ref stream = own(device_.device_type == kDLCPU        ? Py_NewRef(Py_None)
                         : producer.current_stream != Py_None ? PyLong_FromLong(-1)
                         : default_cuda_stream                ? PyLong_FromLong(1)
                                                              : PyLong_FromVoidPtr(stream_));
  if (Ref capsule = export_capsule(object, stream.get())) {
    return read_capsule(name, std::move(capsule));
  }
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw PythonError{};
  PyErr_Clear();
  const Ref answer = call_hook("export_slowly", "sOO", name, object, stream.get());
  const auto dtype = static_cast<attn_dtype>(PyLong_AsLong(PyTuple_GetItem(answer.get(), 1)));
  return read_capsule(name, Ref(Py_NewRef(PyTuple_GetItem(answer.get(), 0)))).reinterpreted(dtype);
}

// The capsule is left unconsumed, so its own destructor hands the tensor back.
Tensor Arguments::read_capsule(const char* name, Ref capsule) {
  PyObject* held = owners_.emplace_back(std::move(capsule)).get();
  if (PyCapsule_IsValid(held, "dltensor_versioned") != 0) {
    const auto* managed =
        static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(held, "dltensor_versioned"));
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      refuse(name + (" uses DLPack " + std::to_string(managed->version.major)) + ", and not 1");
    }
    const uint64_t unwritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    return on_device(name, managed->dl_tensor, (managed->flags & unwritable) != 0);
  }
  const auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(held, "dltensor"));
  if (managed == nullptr) throw PythonError{};
  return on_device(name, managed->dl_tensor, false);
}

Tensor Arguments::on_device(const char* name, const DLTensor& source, bool read_only) const {
  if (!reachable(source.device, device_)) {
    call_hook("refuse_device", "s(ii)(ii)", name, source.device.device_type,
              source.device.device_id, device_.device_type, device_.device_id);
  }
  return {name, source, read_only};
}

uint64_t* Arguments::status(PyObject* object) {
  uint64_t* record = nullptr;
  uint64_t bytes = 0;
  read("status", object).writable().words(64).shaped({1}).store(record, bytes);
  return record;
}

attn_page_table Arguments::page_table(PyObject* pages, PyObject* rows, PyObject* offsets,
                                      int32_t num_requests) {
  auto table = sized<attn_page_table>();
  table.rows_dtype = read("page_rows", rows)
                         .indices()
                         .shaped({num_requests})
                         .store(table.rows, table.rows_bytes)
                         .dtype();
  table.offsets_dtype = read("page_offsets", offsets)
                            .indices()
                            .shaped({num_requests + 1LL})
                            .store(table.offsets, table.offsets_bytes)
                            .dtype();
  Tensor ids = read("page_table", pages).required().indices();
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

}  // namespace attn::python
