"""Random tensors for the peers that take other layouts than libattn, and so get their own."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

DEVICE = "cuda"
FP8 = torch.float8_e4m3fn


class Layers(NamedTuple):
    """What is timed of a peer: `run` takes the number of a layer."""

    run: Callable[[int], torch.Tensor]
    size: int = 2


def layers_for(bytes_read: int) -> int:
    """Between them they read four times what L2 holds."""
    return min(max(math.ceil(200e6 / bytes_read), 2), 32)


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).to(dtype)


def filled(value: float, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.full(shape, value, dtype=dtype, device=DEVICE)


def integers(values: Iterable[int]) -> torch.Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def offsets(requests: int, tokens: int) -> torch.Tensor:
    return integers(range(0, requests * tokens + 1, tokens))


def page_table(requests: int, pages: int) -> torch.Tensor:
    return torch.randperm(requests * pages, dtype=torch.int32, device=DEVICE).view(requests, pages)


def packed(*parts: torch.Tensor) -> torch.Tensor:
    """The bytes of the parts, side by side along the last axis."""
    return torch.cat([part.view(torch.uint8) for part in parts], -1)
