"""libattn's view of one of vLLM's cache tensors."""

from typing import Any

import torch

from libattn._cache import Cache
from libattn._errors import UnsupportedError
from libattn.vllm._device import backend_on, status_on

FP8 = torch.float8_e4m3fn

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


class CacheView:
    """A `Cache`, and the tensor it was made from: vLLM binds several in turn as it starts."""

    def __init__(self, pages: torch.Tensor, k: torch.Tensor, v: torch.Tensor | None, **fp8: Any):
        device = k.device
        if k.element_size() == 1:  # vLLM holds FP8 as bytes.
            values = None if v is None else v.view(FP8)
            self.cache = Cache(backend_on(device), k.view(FP8), values, **fp8)
        else:
            self.cache = Cache(backend_on(device), k, v)
        self.status = status_on(device).record
        self._pages = pages

    def shows(self, pages: torch.Tensor) -> bool:
        known = self._pages
        return pages is known or (pages.data_ptr(), pages.shape) == (known.data_ptr(), known.shape)
