// What every SWIG binding needs to read attn.h. A language's own interface names the module, adds
// its typemaps, and then includes this file. Run SWIG with -DSWIGWORDSIZE64 and -I on include/.

%{
#include "attn/attn.h"
%}

%include <stdint.i>

#define __attribute__(x)

// The library fills these.
%immutable attn_device_info::name;
%immutable attn_device_info::architecture;
%immutable attn_device_info::profile_note;
%immutable attn_kernel_info::name;
%immutable attn_kernel_info::reasons;

%include "attn/attn.h"
