#include "attn/attn.h"

int32_t attn_version(void) { return ATTN_VERSION; }
