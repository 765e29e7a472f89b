// The Python module: the header's constants and descriptors, and the classes of handles.h.
%module(package="libattn") _capi

%begin %{
#define PY_SSIZE_T_CLEAN
%}

%{
#include "bindings/python/native/handles.h"
%}

// A misspelt field is an error, and not a new attribute.
%pythonnondynamic;

%exception {
  try {
    $action
  } catch (const attn::python::PythonError&) {
    SWIG_fail;
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
    SWIG_fail;
  }
}

// A function that returns a status raises instead, and returns its count if it has one.
%typemap(out) attn_status {
  try {
    attn::python::check($1);
  } catch (const attn::python::PythonError&) {
    SWIG_fail;
  }
  $result = SWIG_Py_Void();
}
%typemap(in, numinputs=0) int32_t* count (int32_t value = 0) "$1 = &value;"
%typemap(argout) int32_t* count {
  Py_DECREF($result);
  $result = PyLong_FromLong(*$1);
}

%define SIZED(type)
%extend type {
  type() { return new type(attn::python::sized<type>()); }
}
%enddef
SIZED(attn_backend_desc)
SIZED(attn_plan_desc)
SIZED(attn_recur_desc)
SIZED(attn_select_desc)
SIZED(attn_fault)

// A path is bytes, since a file's name need not be UTF-8.
%typemap(in) const char* profile {
  $1 = PyBytes_AsString($input);
  if ($1 == nullptr) SWIG_fail;
}

// Setting a string field copies the string, so the descriptor frees it.
#pragma SWIG nowarn=451
%extend attn_backend_desc {
  ~attn_backend_desc() {
    delete[] $self->architecture;
    delete[] $self->profile;
    delete $self;
  }
}
%define NAMES_KERNELS(type)
%extend type {
  ~type() {
    delete[] $self->decode_kernel;
    delete[] $self->prefill_kernel;
    delete $self;
  }
}
%enddef
NAMES_KERNELS(attn_plan_desc)
NAMES_KERNELS(attn_recur_desc)
%extend attn_select_desc {
  ~attn_select_desc() {
    delete[] $self->kernel;
    delete $self;
  }
}

// Whatever holds or takes a pointer is reached through handles.h, which checks it.
%rename("$ignore", regextarget=1, %$isfunction) "^attn_(backend|cache|state|plan|recur_plan|select_plan)_[a-z_]+$";
%rename("$ignore", regextarget=1, %$isfunction) "^attn_(schedule|run|(recur_|select_)?capture|merge|recur|select|(recur_|select_)?kernel_explain)$";
%rename("$ignore", regextarget=1, %$isclass) "^attn_([a-z]+_args|cache_desc|state_desc|capture_desc|page_table|batch|partial)$";

%include "attn.i"
%include "bindings/python/native/handles.h"
