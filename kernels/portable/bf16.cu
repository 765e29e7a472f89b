#include "kernels/portable/instances.h"

template attn::portable::Instance attn::portable::instance_of<ATTN_DTYPE_BF16>(ShapeId, bool);
