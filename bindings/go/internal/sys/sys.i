// The Go view of attn.h. bindings/generate turns it into sys.go and sys_wrap.c.
%module sys

%insert(cgo_comment_typedefs) %{
#cgo !attn_static pkg-config: attn
#cgo attn_static pkg-config: attn-static
%}

// Buffers, streams and handles are plain addresses. Most are not Go memory, and the package above
// pins those that are.
%define AS_ADDRESS(TYPE)
%typemap(gotype) TYPE "uintptr"
%typemap(in) TYPE "$1 = ($1_ltype)$input;"
%typemap(out) TYPE "*($&1_ltype)&$result = ($1_ltype)$1;"
%typemap(goin) TYPE ""
%typemap(goout) TYPE ""
%enddef

AS_ADDRESS(const float*)
AS_ADDRESS(float*)
AS_ADDRESS(const int32_t*)
AS_ADDRESS(int32_t* indices)
AS_ADDRESS(int32_t* index_lens)
AS_ADDRESS(const uint32_t*)
AS_ADDRESS(const uint8_t*)
AS_ADDRESS(int32_t mrope_sections[3])
AS_ADDRESS(uint64_t* status)
AS_ADDRESS(attn_backend*)
AS_ADDRESS(attn_cache*)
AS_ADDRESS(attn_state*)
AS_ADDRESS(attn_plan*)

// SWIG's own way to return a string makes two copies, and fails go vet.
%go_import("strings")
%typemap(out) char*, char[ANY] "$result.p = (char*)$1; $result.n = (intgo)strlen($1);"
%typemap(goout) char*, char[ANY] "$result = strings.Clone($1)"

// SWIG would copy a string into its struct, and never free the copy.
%define AS_BORROWED_STRING(NAME)
AS_ADDRESS(const char* NAME)
%typemap(freearg) const char* NAME ""
%typemap(memberin) const char* NAME "$1 = $input;"
%enddef

AS_BORROWED_STRING(architecture)
AS_BORROWED_STRING(profile)
AS_BORROWED_STRING(path)
AS_BORROWED_STRING(kernel)
AS_BORROWED_STRING(decode_kernel)
AS_BORROWED_STRING(prefill_kernel)

%define AS_RESULT(TYPE, GO_TYPE)
%typemap(gotype) TYPE GO_TYPE
%typemap(in) TYPE "$1 = ($1_ltype)$input;"
%enddef

AS_RESULT(attn_backend**, "*uintptr")
AS_RESULT(attn_cache**, "*uintptr")
AS_RESULT(attn_state**, "*uintptr")
AS_RESULT(attn_plan**, "*uintptr")
AS_RESULT(int32_t* count, "*int32")
AS_RESULT(uint64_t* bytes, "*uint64")

%include "attn.i"

// Every new struct is zero but for its struct_size.
%define SIZED(TYPE)
%extend TYPE {
  TYPE() {
    TYPE* self = calloc(1, sizeof(TYPE));
    if (self != NULL) self->struct_size = sizeof(TYPE);
    return self;
  }
}
%enddef

SIZED(attn_fault)
SIZED(attn_backend_desc)
SIZED(attn_device_info)
SIZED(attn_cache_desc)
SIZED(attn_page_table)
SIZED(attn_write_args)
SIZED(attn_gather_args)
SIZED(attn_copy_args)
SIZED(attn_plan_desc)
SIZED(attn_kernel_info)
SIZED(attn_batch)
SIZED(attn_run_args)
SIZED(attn_select_desc)
SIZED(attn_select_args)
SIZED(attn_capture_desc)
SIZED(attn_partial)
SIZED(attn_merge_args)
SIZED(attn_state_desc)
SIZED(attn_recur_desc)
SIZED(attn_recur_args)

// Reads a string whose address a struct holds.
%inline %{
static const char* string_at(void* address) { return address != NULL ? address : ""; }
%}

%include <carrays.i>
%array_functions(attn_partial, partials)
