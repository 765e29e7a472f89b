"""Turns the mask of a transformers model into ranges of keys, once for each forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.masking_utils import causal_mask_function, prepare_padding_mask

from libattn._errors import UnsupportedError
from libattn._mask_ranges import Array, Grid, MaskFunction, evaluate_ranges, read_ranges, to_host


class _NotATensorError(UnsupportedError, AttributeError):
    pass


@dataclass
class Mask:
    """What the layers get in place of a tensor.

    The queries of all rows lie end to end, and so do the kept keys. Query i sees the kept keys
    `first[i]:end[i]`, and in self-attention its own key is number `own[i] - 1`.
    """

    q_length: int
    kept: Array  # [batch, keys]: those that are not padding.
    first: Array
    end: Array
    own: Array
    shared: dict[object, Any] = field(default_factory=dict)  # What one layer leaves for the rest.

    # generate() hands a prepared mask back to the model, which leaves it alone if it is not 2D.
    ndim = 4

    def within_sequences(self, offsets: Array) -> "Mask":
        """Hides the keys of other sequences, which start at these tokens of the flat batch."""
        tokens = len(self.first)
        sizes = np.diff(offsets)
        if self.kept.size != tokens or offsets[0] != 0 or offsets[-1] != tokens or sizes.min() < 0:
            raise UnsupportedError(
                "libattn takes cu_seq_lens_q only if it divides all the tokens of a pass that has "
                "no earlier keys"
            )
        bounds = _kept_before(self.kept)[offsets]
        first, end = np.repeat(bounds[:-1], sizes), np.repeat(bounds[1:], sizes)
        return replace(
            self, first=self.first.clip(first, end), end=self.end.clip(first, end), shared={}
        )

    def flip(self, dims: Sequence[int]) -> "Mask":
        """Mirrors the keys, as Gemma 4's draft model does to put its window on the last ones."""
        if list(dims) not in ([-1], [3]):
            self._refuse()
        bounds = np.append(0, self.kept.sum(1).cumsum())
        mirror = np.repeat(bounds[:-1] + bounds[1:], self.q_length)
        edges = mirror - self.end, mirror - self.first, mirror - self.own + 1
        return Mask(self.q_length, self.kept[:, ::-1], *edges)

    # A model that does arithmetic on its mask would go wrong in silence if this were a tensor.
    def _refuse(self, *_: object) -> NoReturn:
        raise _NotATensorError("libattn cannot serve a model that works on its own attention mask")

    __getattr__ = __getitem__ = __add__ = __radd__ = _refuse


def _kept_before(kept: Array) -> Array:
    """How many kept keys come before each key of the flat batch, and before its end."""
    return np.concatenate([[0], kept.cumsum()])


def _from_rows(kept: Array, first: Array, end: Array, own: Array) -> Mask:
    """The last three arguments count the keys of a row, and broadcast to [batch, queries]."""
    batch_size, kv_length = kept.shape
    before, row_starts = _kept_before(kept), np.arange(batch_size)[:, None] * kv_length
    edges = (before[row_starts + edge.clip(0, kv_length)].ravel() for edge in (first, end, own))
    return Mask(own.shape[-1], kept, *edges)


def _unpadded(padding: torch.Tensor | None, grid: Grid) -> tuple[Array, Array]:
    """Which keys are not padding, and which queries are not if this is self-attention."""
    queries = np.ones((grid.batch_size, grid.q_length), bool)
    if padding is None:
        return np.ones((grid.batch_size, grid.kv_length), bool), queries
    real = to_host(prepare_padding_mask(padding, grid.kv_length, grid.kv_offset).bool())
    real = real[: grid.batch_size]
    if padding.shape[-1] == grid.q_offset + grid.q_length:
        queries = real[:, grid.q_offset : grid.q_offset + grid.q_length]
    return real[:, grid.kv_offset : grid.kv_offset + grid.kv_length], queries


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: torch.Tensor | Mask | None = None,
    use_vmap: bool = False,
    device: Any = "cpu",
    **_: Any,
) -> Mask:
    """The mask interface of transformers."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    grid = Grid(batch_size, q_length, kv_length, int(q_offset), int(kv_offset), device)
    kept, needed = _unpadded(attention_mask, grid)
    ranges, counts = read_ranges(mask_function, grid), None
    if ranges is None:
        ranges, counts = evaluate_ranges(mask_function, grid, attention_mask, use_vmap)
    mask = _from_rows(kept, *ranges, np.arange(q_length) + grid.q_offset - grid.kv_offset + 1)

    # In decoding, encoders and cross-attention, all the queries of a row see the same keys. What is
    # left is self-attention, where the results for padding tokens do not matter.
    edges = np.stack([mask.first, mask.end]).reshape(2, batch_size, q_length)
    needed = (needed | (edges == edges[..., :1]).all()).ravel()
    if counts is not None and (counts.ravel() != mask.end - mask.first)[needed].any():
        raise UnsupportedError(
            "libattn cannot honour this attention mask: apart from padding, each query must see "
            "one unbroken range of keys. Use attn_implementation='eager'"
        )
    return replace(mask, end=np.where(needed, mask.end, mask.first))


def implied_mask(batch_size: int, q_length: int, kv_length: int, causal: bool, window: int) -> Mask:
    """The mask of a model that makes none. Its queries are the last tokens."""
    own = np.arange(q_length) + kv_length - q_length + 1
    reach = window or q_length + kv_length
    end = own if causal else own + reach - 1
    return _from_rows(np.ones((batch_size, kv_length), bool), own - reach, end, own)
