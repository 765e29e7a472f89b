#include "bindings/python/native/source.h"

#include <forward_list>
#include <utility>

namespace attn::python {

// How to deal with one Python type. Its references last as long as the process.
struct Producer {
  PyObject* type;
  const DLPackExchangeAPI* exchange;  // Null unless the type has DLPack's C interface.
  PyObject* current_stream;           // From a device index to a stream address, or None.
  PyObject* is_neg;                   // The method of a PyTorch type, or None.

  bool is_torch() const { return is_neg != Py_None; }
};

namespace {

Producer inspect(PyObject* type) {
  const Ref answer = call_hook("inspect_type", "(O)", type);
  PyObject* capsule = PyTuple_GetItem(answer.get(), 0);
  Producer producer{.type = Py_NewRef(type),
                    .current_stream = Py_NewRef(PyTuple_GetItem(answer.get(), 1)),
                    .is_neg = Py_NewRef(PyTuple_GetItem(answer.get(), 2))};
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

const Producer& producer_of(PyObject* object) {
  static std::forward_list<Producer> known;  // Guarded by the GIL. A process uses few tensor types.
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  for (const Producer& producer : known) {
    if (producer.type == type) return producer;
  }
  return known.emplace_front(inspect(type));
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

// A tensor as its framework describes it.
struct Export {
  DLTensor source{.device = {kDLCPU, 0}};
  bool read_only = false;
  attn_dtype bits_of = ATTN_DTYPE_DEFAULT;  // For a type that came as unsigned integers.
  Ref capsule;

  Tensor tensor(const char* name) const {
    return Tensor(name, source, read_only).reinterpreted(bits_of);
  }
};

void read_capsule(const char* name, Export& exported) {
  PyObject* capsule = exported.capsule.get();
  if (PyCapsule_IsValid(capsule, "dltensor_versioned") != 0) {
    const auto* managed =
        static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      refuse(name + (" uses DLPack " + std::to_string(managed->version.major)) + ", and not 1");
    }
    const uint64_t unwritable = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
    exported.source = managed->dl_tensor;
    exported.read_only = (managed->flags & unwritable) != 0;
    return;
  }
  const auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  if (managed == nullptr) throw PythonError{};
  exported.source = managed->dl_tensor;
}

// Names the argument in the exception that its framework has raised.
[[noreturn]] void refuse_export(const char* name) {
  if (PyErr_ExceptionMatches(PyExc_Exception) != 0) {
    PyObject* type = nullptr;
    PyObject* error = nullptr;
    PyObject* traceback = nullptr;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    const Ref owned[] = {Ref(type), Ref(error), Ref(traceback)};
    call_hook("refuse_export", "sO", name, error);
  }
  throw PythonError{};
}

Export export_tensor(const char* name, PyObject* object, const Producer& producer, Place place) {
  Export exported;
  if (producer.exchange != nullptr) {
    if (producer.exchange->dltensor_from_py_object_no_sync(object, &exported.source) != 0) {
      refuse_export(name);
    }
    return exported;
  }

  // In DLPack -1 asks for no ordering, and 1 is CUDA's default stream. A framework whose streams
  // are unknown is told ours, so that it orders its own work first.
  const bool default_cuda_stream = place.stream == nullptr && place.device.device_type == kDLCUDA;
  const Ref stream = own(place.device.device_type == kDLCPU   ? Py_NewRef(Py_None)
                         : producer.current_stream != Py_None ? PyLong_FromLong(-1)
                         : default_cuda_stream                ? PyLong_FromLong(1)
                                                              : PyLong_FromVoidPtr(place.stream));
  exported.capsule = export_capsule(object, stream.get());
  if (!exported.capsule) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw PythonError{};
    PyErr_Clear();
    const Ref answer = call_hook("export_slowly", "sOO", name, object, stream.get());
    exported.capsule.reset(Py_NewRef(PyTuple_GetItem(answer.get(), 0)));
    exported.bits_of = static_cast<attn_dtype>(PyLong_AsLong(PyTuple_GetItem(answer.get(), 1)));
  }
  read_capsule(name, exported);
  return exported;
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

// A PyTorch view of a storage that has no memory has its offset for an address. Most real addresses
// are larger than any offset, which saves asking for it.
bool lacks_memory(const DLTensor& source, PyObject* object, const Producer& producer) {
  constexpr uintptr_t kLargestStorage = uintptr_t{1} << 40;
  if (source.data == nullptr) return true;
  const uintptr_t address = reinterpret_cast<uintptr_t>(source.data) + source.byte_offset;
  if (!producer.is_torch() || address > kLargestStorage) return false;
  const Ref offset = own(PyObject_CallMethod(object, "storage_offset", nullptr));
  return address == PyLong_AsSize_t(offset.get()) * source.dtype.bits / 8;
}

}  // namespace

void* current_stream(PyObject* tensor, DLDevice device) {
  const Producer& producer = producer_of(tensor);
  void* stream = nullptr;
  if (producer.exchange != nullptr) {
    if (producer.exchange->current_work_stream(device.device_type, device.device_id, &stream) !=
        0) {
      throw PythonError{};
    }
  } else if (producer.current_stream != Py_None) {
    stream = address_of(
        own(PyObject_CallFunction(producer.current_stream, "i", device.device_id)).get());
  }
  return stream;
}

Source::Source(const char* name, PyObject* object, Place place)
    : object_(Py_NewRef(object)), producer_(&producer_of(object)), tensor_(name) {
  Export exported = export_tensor(name, object, *producer_, place);
  tensor_ = exported.tensor(name);
  capsule_ = std::move(exported.capsule);

  const DLDevice found = exported.source.device;
  if (!reachable(found, place.device)) {
    call_hook("refuse_device", "s(ii)(ii)", name, found.device_type, found.device_id,
              place.device.device_type, place.device.device_id);
  }
  if (!tensor_.empty() && lacks_memory(exported.source, object, *producer_)) {
    refuse(std::string(name) +
           " has no memory of its own: it wraps another tensor, or its storage was freed. Pass "
           "to_local() of a DTensor, and wait() of a collective's result");
  }
  if (producer_->is_torch() &&
      is_true(own(PyObject_CallFunctionObjArgs(producer_->is_neg, object, nullptr)).get())) {
    refuse(std::string(name) + " has its negative bit set: pass its resolve_neg()");
  }
}

bool Source::has_moved(Place place) const {
  const char* name = tensor_.name();
  return producer_->is_torch() &&
         !export_tensor(name, object(), *producer_, place).tensor(name).same_as(tensor_);
}

bool Source::requires_grad() const {
  static PyObject* const attribute = PyUnicode_InternFromString("requires_grad");
  return producer_->is_torch() && !tensor_.is_integer() &&
         is_true(own(PyObject_GetAttr(object(), attribute)).get());
}

}  // namespace attn::python
