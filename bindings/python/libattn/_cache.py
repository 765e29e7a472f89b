"""A view of one layer's paged K and V."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from libattn import _capi
from libattn._backend import Backend, require_backend
from libattn._errors import enum_names
from libattn._frameworks import require_tensor
from libattn._keywords import CacheDesc, CopyArgs, GatherArgs, WriteArgs, takes
from libattn._tracing import is_tracing, traced
from libattn._types import Tensor, dtype_code, enum_value

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NORMS = enum_names("ATTN_NORM_")
_WRITE_ENUMS = {
    "rotary": enum_names("ATTN_ROTARY_"),
    "q_norm": _NORMS,
    "k_norm": _NORMS,
    "v_norm": _NORMS,
}


class Cache:
    """A view of one layer's paged K and V, which it keeps alive and never copies.

    `k` is [pages, page_size, kv_heads, dim_qk] and `v` is [pages, page_size, kv_heads, dim_v], in
    any strides. For MLA pass `k[..., :512]` as `v`, or give `dim_v` alone. With `dtype`, tensors of
    unsigned integers are taken as the bits of that type. Scales are fp32 tensors of 1 or `kv_heads`
    values, and real = stored * scale.

    With a `row_format` of 656, 584 or 132, `k` is [pages, page_size, 1, row_format] bytes, and
    there is no `v`. Give a `dim_qk` of 512 where 656-byte rows have no RoPE part.
    """

    @takes(CacheDesc)
    def __init__(
        self, backend: Backend, k: Tensor, v: Tensor | None = None, **desc: Unpack[CacheDesc]
    ) -> None:
        """The view follows a PyTorch tensor that is given other memory later."""
        require_backend(backend)
        dtype = dtype_code("dtype", desc.get("dtype"))
        self._backend, self._desc = backend, {**desc, "k": k, "v": v, "dtype": dtype}
        self._may_hold_gradients = False  # Set where a traced write has had to leave the graph.
        self._shares_allocation = False
        if not is_tracing():
            self._native = self._make_native()
            self._shares_allocation = require_tensor("k", k).are_slices_of_one(k, v)

    def _make_native(self) -> Any:
        return _capi.Cache(self._backend._native, self._desc)

    @cached_property
    def _native(self) -> Any:
        """A cache that a compiled function has made gets its handle on its first eager use."""
        return self._make_native()

    @takes(WriteArgs)
    def write(
        self,
        slots: Tensor | None = None,
        k: Tensor | None = None,
        v: Tensor | None = None,
        **args: Unpack[WriteArgs],
    ) -> None:
        """Stores `k` and `v`, [tokens, kv_heads, dim], in their slots. Negative slots are skipped.

        `k_rope` holds the last values of K, where they come separately. With `rotary` "halves" or
        "interleaved", K is rotated on its way in and `q` in place, from `rotary_offset` on, by the
        rows `positions` of `cos_sin`, which is [positions, rotary_dim]. With `mrope_sections`,
        `positions` is [3, tokens].

        Before that, `q_norm`, `k_norm` and `v_norm` apply an RMS norm to each head: "plain",
        "weight" or "one_plus_weight". A layer that stores nothing gives `q` alone.
        """
        keywords: dict[str, Any] = {**args, "slots": slots, "k": k, "v": v}
        if is_tracing():
            traced().on_cache("write", self, keywords)
            return
        for field, names in _WRITE_ENUMS.items():
            if keywords.get(field) is not None:
                keywords[field] = enum_value(field, keywords[field], names)
        self._native.write(keywords)

    @takes(GatherArgs)
    def gather(self, page_table: Tensor, offsets: Tensor, **args: Unpack[GatherArgs]) -> None:
        """Copies request r's keys, from `starts[r]` on, to rows `offsets[r]:offsets[r + 1]`.

        `k` and `v` receive the real values. The page table is as in `Step.run`.
        """
        keywords = {**args, "page_table": page_table, "offsets": offsets}
        if is_tracing():
            traced().on_cache("gather", self, keywords)
        else:
            self._native.gather(keywords)

    @takes(CopyArgs)
    def copy(self, sources: Tensor, destinations: Tensor, **args: Unpack[CopyArgs]) -> None:
        """Copies K and V between slots, or between pages. A negative index skips its pair."""
        keywords = {**args, "sources": sources, "destinations": destinations}
        if is_tracing():
            traced().on_cache("copy", self, keywords)
        else:
            self._native.copy(keywords)
