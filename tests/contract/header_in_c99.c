/* This file is built as strict C99, with implicit padding in any struct as an error. */
#include "attn/attn.h"

int32_t version_seen_from_c(void) { return attn_version(); }
