"""Finds the range of keys that a transformers mask function shows to each query.

A function that is built from the pieces in `transformers.masking_utils` is taken apart, at a cost
that grows with the tokens. Any other has to be evaluated for every query and key.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import masking_utils

Array: TypeAlias = NDArray[Any]
MaskFunction: TypeAlias = Callable[..., Any]

# The most entries of a mask that exist at one time.
_ENTRIES_AT_ONCE = 1 << 24


class Ranges(NamedTuple):
    """Each query's first key, and one past its last. Both are [batch, queries]."""

    first: Array
    end: Array

    def cut(self, first: Array | None = None, end: Array | None = None) -> "Ranges":
        first = self.first if first is None else np.clip(first, self.first, self.end)
        return Ranges(first, self.end if end is None else np.clip(end, first, self.end))


@dataclass(frozen=True)
class Grid:
    """The queries and keys of a mask, as `masking_utils.sdpa_mask` takes them."""

    batch_size: int
    q_length: int
    kv_length: int
    q_offset: int
    kv_offset: int
    device: Any


class _UnreadableError(Exception):
    pass


def to_host(tensor: torch.Tensor) -> Array:
    return np.asarray(tensor.cpu())


def _at(values: Array, indices: Array) -> Array:
    if not 0 <= indices.min() <= indices.max() < values.shape[1] or len(values) != len(indices):
        raise _UnreadableError
    return np.take_along_axis(values, indices, 1)


def _runs(ids: Array) -> Ranges:
    """For each entry of [batch, tokens], the run of equal neighbours that it is in."""
    index, length = np.arange(ids.shape[1]), ids.shape[1]
    starts = np.diff(ids, prepend=ids[:, :1] - 1) != 0
    first = np.maximum.accumulate(np.where(starts, index, 0), 1)
    ends = np.where(np.roll(starts, -1, 1), index + 1, length)
    return Ranges(first, np.minimum.accumulate(ends[:, ::-1], 1)[:, ::-1])


def _same_id(q: Array, within: Ranges, tensor: torch.Tensor, *, from_zero: bool) -> Ranges:
    """The keys that have their query's id. With `from_zero`, a negative id is like no other."""
    ids = to_host(tensor).astype(np.int64)
    counts = ids >= 0 if from_zero else np.ones(ids.shape, bool)
    runs = _runs(ids)
    for row, heads in zip(ids, counts & (runs.first == np.arange(ids.shape[1])), strict=True):
        if len(np.unique(row[heads])) != heads.sum():  # An id comes back after another.
            raise _UnreadableError
    first = _at(runs.first, q)
    return within.cut(first, np.where(_at(counts, q), _at(runs.end, q), first))


def _chunk(q: Array, within: Ranges, chunk_size: int, left_padding: torch.Tensor) -> Ranges:
    first = q - (q - to_host(left_padding)[:, None]) % chunk_size
    return within.cut(first, first + chunk_size)


def _all_of(q: Array, within: Ranges, mask_functions: tuple[MaskFunction, ...]) -> Ranges:
    for function in mask_functions:
        within = _read(function, q, within)
    return within


def _any_of(q: Array, within: Ranges, mask_functions: tuple[MaskFunction, ...]) -> Ranges:
    first = end = within.first
    for function in mask_functions:
        other = _read(function, q, within)
        had, has = first < end, other.first < other.end
        if (had & has & ((other.first > end) | (first > other.end))).any():
            raise _UnreadableError
        first = np.where(had, np.where(has, np.minimum(first, other.first), first), other.first)
        end = np.where(had, np.where(has, np.maximum(end, other.end), end), other.end)
    return Ranges(first, end)


# By the name of a mask function, or of the function that makes it. Each reader takes the queries'
# indices, the keys to choose from, and the variables of the mask function's closure.
_READERS: dict[str, Callable[..., Ranges]] = {
    "and_masks": _all_of,
    "or_masks": _any_of,
    "causal_mask_function": lambda q, within: within.cut(end=q + 1),
    "bidirectional_mask_function": lambda q, within: within,
    "sliding_window_overlay": lambda q, within, sliding_window: within.cut(q - sliding_window + 1),
    "sliding_window_bidirectional_overlay": lambda q, within, sliding_window: within.cut(
        q - sliding_window, q + sliding_window + 1
    ),
    "chunked_overlay": _chunk,
    "blockwise_overlay": lambda q, within, block_sequence_ids: _same_id(
        q, within, block_sequence_ids, from_zero=True
    ),
    "packed_sequence_mask_function": lambda q, within, packed_sequence_mask: _same_id(
        q, within, packed_sequence_mask, from_zero=False
    ),
}


def _read(function: MaskFunction, q: Array, within: Ranges) -> Ranges:
    if not inspect.isfunction(function) or function.__globals__ is not vars(masking_utils):
        raise _UnreadableError
    reader = _READERS.get(function.__qualname__.partition(".")[0])
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if reader is None or cells.keys() != {*inspect.getargs(reader.__code__).args[2:]}:
        raise _UnreadableError
    return reader(q, within, **{name: cell.cell_contents for name, cell in cells.items()})


def _agrees_at_edges(function: MaskFunction, grid: Grid, q: Array, ranges: Ranges) -> bool:
    """Asks the function about both sides of each edge, in case a release changes its meaning."""
    edges = np.stack([ranges.first - 1, ranges.first, ranges.end - 1, ranges.end])
    keys = edges.clip(grid.kv_offset, grid.kv_offset + grid.kv_length - 1)
    rows = np.arange(grid.batch_size)[:, None]
    indices = torch.from_numpy(np.stack(np.broadcast_arrays(rows, 0, q, keys))).to(grid.device)
    seen = to_host(function(*indices))
    return bool((seen == ((ranges.first <= keys) & (keys < ranges.end))).all())


def read_ranges(function: MaskFunction, grid: Grid) -> Ranges | None:
    """The ranges, from key 0 of the grid and before padding, if the function can be taken apart."""
    shape = (grid.batch_size, grid.q_length)
    q = np.broadcast_to(np.arange(grid.q_length) + grid.q_offset, shape)
    first = np.full(shape, grid.kv_offset)
    try:
        ranges = _read(function, q, Ranges(first, first + grid.kv_length))
    except _UnreadableError:
        return None
    if not _agrees_at_edges(function, grid, q, ranges):
        return None
    return Ranges(ranges.first - grid.kv_offset, ranges.end - grid.kv_offset)


def evaluate_ranges(
    function: MaskFunction, grid: Grid, padding: torch.Tensor | None, use_vmap: bool
) -> tuple[Ranges, Array]:
    """The smallest range that holds each query's keys, and how many keys it sees in there."""
    rows = max(_ENTRIES_AT_ONCE // (grid.batch_size * grid.kv_length), 1)
    pieces = []
    for row in range(0, grid.q_length, rows):
        piece = {"q_length": min(rows, grid.q_length - row), "q_offset": grid.q_offset + row}
        mask = masking_utils.sdpa_mask(
            **(vars(grid) | piece),
            mask_function=function,
            attention_mask=padding,
            use_vmap=use_vmap,
            allow_is_causal_skip=False,
            allow_is_bidirectional_skip=False,
        )
        seen = mask[:, 0].to(torch.uint8)
        end = grid.kv_length - seen.flip(-1).argmax(-1)
        pieces.append(torch.stack([seen.argmax(-1), end, seen.sum(-1)]))
    first, end, count = to_host(torch.cat(pieces, dim=-1))
    return Ranges(first, np.where(count > 0, end, first)), count
