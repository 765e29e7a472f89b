"""Attention over transformers' [batch, heads, tokens, dim] tensors, which are read in place."""

from typing import Any

import numpy as np
import torch

from libattn._cache import Cache
from libattn._mask_ranges import Array
from libattn._mask_requests import Requests, group_queries
from libattn._masks import Mask
from libattn._shared import backend_for, plan_for
from libattn._types import PlanDesc


def _rows_per_batch(states: torch.Tensor) -> int | None:
    """How many token strides apart the batch rows of [batch, heads, tokens, dim] are, if whole."""
    batch, _, tokens, _ = states.shape
    if states.stride(3) != 1 or states.stride(2) == 0:
        return None
    if batch == 1:
        return int(tokens)
    rows, rest = divmod(states.stride(0), states.stride(2))
    return int(rows) if rest == 0 and rows >= tokens else None


def _as_ragged(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Views K and V as [tokens, heads, dim], where batch row b starts at b times the last result.

    The layouts of transformers' caches need no copy: a row's other heads are just skipped tokens.
    """
    rows = _rows_per_batch(key)
    if rows is None or rows != _rows_per_batch(value):
        key, value = (s.clone(memory_format=torch.contiguous_format) for s in (key, value))
        rows = key.shape[1] * key.shape[2]
    batch, heads, tokens, _ = key.shape
    k, v = (
        s.as_strided(
            ((batch - 1) * rows + tokens, heads, s.shape[3]), (s.stride(2), s.stride(1), 1)
        )
        for s in (key, value)
    )
    return k, v, rows


def _ragged_offsets(requests: Requests, places: Array) -> Array | None:
    """The `kv_offsets`, if each request's keys are adjacent and follow those of the one before."""
    has_keys = requests.kv_lens > 0
    starts, lengths = requests.starts[has_keys], requests.kv_lens[has_keys]
    first, end = places[starts], places[starts + lengths - 1] + 1
    if (end - first != lengths).any() or (first[1:] < end[:-1]).any():
        return None
    # A request without keys starts where the next one does.
    offsets: Array = np.append(first, end.max(initial=0))[np.append(0, has_keys.cumsum())]
    return offsets


def _to_device(arrays: dict[str, Array | None], device: torch.device) -> dict[str, torch.Tensor]:
    """Moves the arrays that are given in one copy."""
    given = {name: array for name, array in arrays.items() if array is not None}
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in given.values()]))
    pieces = joined.to(device, torch.int32).split([array.size for array in given.values()])
    return {name: piece.view(given[name].shape) for name, piece in zip(given, pieces, strict=True)}


class _Pass:
    """The schedule that the layers of one kind share in a forward pass.

    Ragged requests can neither skip keys nor share them. Where they would have to, as around the
    padding between two turns, each token counts as a page, and a page table lists the kept ones.
    """

    def __init__(self, mask: Mask, q: torch.Tensor, rows: int, desc: PlanDesc) -> None:
        requests = group_queries(mask.first, mask.end, mask.own)
        longest = int(requests.kv_lens.max())
        row, column = mask.kept.nonzero()
        places = row * rows + column
        arrays = {
            "q_offsets": requests.q_offsets,
            "kv_lens": requests.kv_lens,
            "kv_offsets": _ragged_offsets(requests, places),
            "span_offsets": requests.span_offsets,
            "spans": requests.spans,
        }
        paged = arrays["kv_offsets"] is None
        if paged:
            arrays |= {"pages": np.pad(places, (0, longest)), "page_rows": requests.starts}
        batch = _to_device(arrays, q.device)

        self._table: dict[str, Any] = {}
        if paged:  # Row i of the table is the kept keys from number i on.
            self._table["page_table"] = batch.pop("pages").unfold(0, longest, 1)
            self._table["page_rows"] = batch.pop("page_rows")
        plan = plan_for(
            q,
            page_size=int(paged),
            max_requests=len(requests),
            max_tokens=len(q),
            max_query_len=int(np.diff(requests.q_offsets).max()),
            max_kv_len=longest,
            **(desc | requests.fields),
        )
        self._step = plan.schedule(**batch)

    def run(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        if not self._table:
            return self._step.run(q, k=k, v=v, sinks=sinks)
        cache = Cache(backend_for(q), k[:, None], v[:, None])
        return self._step.run(q, cache, sinks=sinks, **self._table)


def attend_dense(
    q: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Mask,
    desc: PlanDesc,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """`q` and the result are [batch * tokens, heads, dim]."""
    k, v, rows = _as_ragged(key, value)
    kind = (q.device, rows, *desc.values())
    if kind not in mask.shared:
        mask.shared[kind] = _Pass(mask, q, rows, desc)
    return mask.shared[kind].run(q, k, v, sinks)
