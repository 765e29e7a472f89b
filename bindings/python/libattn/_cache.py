"""A view of one layer's paged K and V."""

from libattn import _capi
from libattn._backend import Backend
from libattn._errors import enum_names
from libattn._types import DType, Stream, Tensor, dtype_code, enum_value

_ROTARIES = enum_names("ATTN_ROTARY_")


class Cache:
    """A view of one layer's paged K and V, which it keeps alive and never copies.

    `k` is [pages, page_size, kv_heads, dim_qk] and `v` is [pages, page_size, kv_heads, dim_v], in
    any strides. For MLA pass `k[..., :512]` as `v`, or give `dim_v` alone. With `dtype`, tensors of
    unsigned integers are taken as the bits of that type. Scales are fp32 tensors of 1 or `kv_heads`
    values, and real = stored * scale.
    """

    def __init__(
        self,
        backend: Backend,
        k: Tensor,
        v: Tensor | None = None,
        *,
        dim_v: int = 0,
        dtype: DType = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        code = dtype_code("dtype", dtype)
        self._native = _capi.Cache(backend._native, k, v, dim_v, code, k_scale, v_scale)

    def write(
        self,
        slots: Tensor,
        k: Tensor,
        v: Tensor | None = None,
        *,
        k_rope: Tensor | None = None,
        rotary: str = "none",
        rotary_offset: int = 0,
        cos_sin: Tensor | None = None,
        positions: Tensor | None = None,
        q: Tensor | None = None,
        status: Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Stores `k` and `v`, [tokens, kv_heads, dim], in their slots. Negative slots are skipped.

        `k_rope` holds the last values of K, where they come separately. With `rotary` "halves" or
        "interleaved", K is rotated on its way in and `q` in place, from `rotary_offset` on, by the
        rows `positions` of `cos_sin`, which is [positions, rotary_dim].
        """
        pairing = enum_value("rotary", rotary, _ROTARIES)
        self._native.write(
            slots, k, v, k_rope, q, cos_sin, positions, pairing, rotary_offset, status, stream
        )

    def gather(
        self,
        page_table: Tensor,
        offsets: Tensor,
        *,
        k: Tensor | None = None,
        v: Tensor | None = None,
        starts: Tensor | None = None,
        page_rows: Tensor | None = None,
        page_offsets: Tensor | None = None,
        status: Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Copies request r's keys, from `starts[r]` on, to rows `offsets[r]:offsets[r + 1]`.

        `k` and `v` receive the real values. The page table is as in `Step.run`.
        """
        self._native.gather(
            page_table, page_rows, page_offsets, offsets, starts, k, v, status, stream
        )

    def copy(
        self,
        sources: Tensor,
        destinations: Tensor,
        *,
        whole_pages: bool = False,
        status: Tensor | None = None,
        stream: Stream = None,
    ) -> None:
        """Copies K and V between slots, or between pages. A negative index skips its pair."""
        self._native.copy(sources, destinations, bool(whole_pages), status, stream)
