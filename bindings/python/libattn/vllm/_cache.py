"""The types of vLLM's caches."""

import torch

from libattn._errors import UnsupportedError
from libattn._serving import FP8

# By the value of --kv-cache-dtype. None is the model's type.
CACHE_DTYPES = {
    "auto": None,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8": FP8,
    "fp8_e4m3": FP8,
}
PACKED_LATENTS = "fp8_ds_mla"  # For sparse MLA alone.


def cache_dtype(name: str, model_dtype: torch.dtype) -> torch.dtype:
    if name not in CACHE_DTYPES:
        raise UnsupportedError(f"the cache's type is {name}, not one of {list(CACHE_DTYPES)}")
    return CACHE_DTYPES[name] or model_dtype


def keys_and_values(pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`pages` is [pages, kv_heads, page_size, 2 * head_size], in any order in memory."""
    k, v = pages.transpose(1, 2).chunk(2, dim=-1)
    return k, v
