"""Turns the mask of a transformers model into libattn's lengths and mask fields.

transformers describes a mask by an arbitrary function. It is evaluated here, once for each forward
pass, and compared with the masks that libattn has, so that no other mask passes for one of them.
"""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from transformers.masking_utils import prepare_padding_mask, sdpa_mask

from libattn._errors import UnsupportedError
from libattn._plan import Step
from libattn._types import PlanDesc

# The most entries of a mask that exist at one time.
_ENTRIES_AT_ONCE = 1 << 24


class _NotATensorError(UnsupportedError, AttributeError):
    pass


@dataclass
class Mask:
    """In batch row b, the first `queries[b]` queries attend to the keys `starts[b]:ends[b]`."""

    q_length: int
    kv_length: int
    queries: list[int]
    starts: list[int]
    ends: list[int]
    fields: PlanDesc
    steps: dict[object, Step] = field(default_factory=dict)  # Shared by the layers.

    # generate() hands a prepared mask back to the model, which leaves it alone if it is not 2D.
    ndim = 4

    # A model that does arithmetic on its mask would go wrong in silence if this were a tensor.
    def _refuse(self, *_: object) -> NoReturn:
        raise _NotATensorError("libattn cannot serve a model that works on its own attention mask")

    __getattr__ = __getitem__ = __add__ = __radd__ = _refuse


def _visible_keys(q_length: int, q_offset: int, **arguments: Any) -> torch.Tensor:
    """Each query's first key, one past its last key, and its count of keys: [3, batch, queries]."""
    kv_length = arguments["kv_length"]
    rows = max(_ENTRIES_AT_ONCE // (arguments["batch_size"] * kv_length), 1)
    pieces = []
    for row in range(0, q_length, rows):
        mask = sdpa_mask(
            q_length=min(rows, q_length - row),
            q_offset=q_offset + row,
            allow_is_causal_skip=False,
            allow_is_bidirectional_skip=False,
            **arguments,
        )
        assert mask is not None
        seen = mask[:, 0].to(torch.uint8)
        end = kv_length - seen.flip(-1).argmax(-1)
        pieces.append(torch.stack([seen.argmax(-1), end, seen.sum(-1)]))
    return torch.cat(pieces, dim=-1).cpu()


def _candidates(size: int | None) -> list[PlanDesc]:
    if not size:
        return [{"causal": True}]
    return [
        {"causal": True, "window": size},
        {"causal": True, "chunk_size": size},
        {"window": size + 1, "window_right": size + 1},
    ]


def _predict(
    fields: PlanDesc, positions: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The range of keys that libattn shows to the queries at these positions."""
    first, end = torch.zeros_like(positions), lengths.expand_as(positions)
    if fields.get("causal"):
        end = positions + 1
    if "window" in fields:
        first = (positions - fields["window"] + 1).clamp(min=0)
    if "window_right" in fields:
        end = torch.minimum(end, positions + fields["window_right"])
    if "chunk_size" in fields:
        first = positions - positions % fields["chunk_size"]
    return first, end


def _fit(
    visible: torch.Tensor, real: torch.Tensor, fields: PlanDesc, kv_length: int
) -> Mask | None:
    """The Mask with these fields that shows each real query exactly its keys, if there is one."""
    first, end, count = visible
    rows = torch.arange(real.shape[1])
    queries = torch.where(real, rows + 1, 0).amax(1, keepdim=True)
    ends = torch.where(real & (count > 0), end, 0).amax(1, keepdim=True)
    starts = torch.where(real & (count > 0), first, ends).amin(1, keepdim=True)
    lengths = ends - starts
    our_first, our_end = _predict(fields, lengths - queries + rows, lengths)
    same_ends = (starts + our_first == first) & (starts + our_end == end)
    same = (count == our_end - our_first) & (same_ends | (count == 0))
    if not (same | ~real).all():
        return None
    queries, starts, ends = (column[:, 0].tolist() for column in (queries, starts, ends))
    return Mask(real.shape[1], kv_length, queries, starts, ends, fields)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    attention_mask: torch.Tensor | Mask | None = None,
    local_size: int | None = None,
    **kwargs: Any,
) -> Mask:
    """The mask interface of transformers."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    q_offset = int(q_offset)
    visible = _visible_keys(
        q_length,
        q_offset,
        batch_size=batch_size,
        kv_length=kv_length,
        kv_offset=kv_offset,
        attention_mask=attention_mask,
        **{key: kwargs[key] for key in ("mask_function", "use_vmap", "device") if key in kwargs},
    )

    # Decoding, encoders and cross-attention: all the queries of a row see one range of keys.
    real = torch.ones(batch_size, q_length, dtype=torch.bool)
    if mask := _fit(visible, real, {}, kv_length):
        return mask

    # What is left is self-attention, where the results for padding tokens do not matter.
    padding = prepare_padding_mask(attention_mask, q_length, q_offset)
    if padding is not None:
        real = padding[:, q_offset : q_offset + q_length].to("cpu", torch.bool)
    for fields in _candidates(local_size):
        if mask := _fit(visible, real, fields, kv_length):
            return mask
    raise UnsupportedError(
        "libattn cannot honour this attention mask. It takes causal, sliding, chunked and "
        "bidirectional masks with padding at either end, but not gaps, packed sequences or overlays"
    )
