"""Attention and merging in one call each, for first use and for tests."""

from collections.abc import Iterable, Sequence
from operator import index
from typing import Any

from libattn._cache import Cache
from libattn._errors import InvalidArgumentError, MetadataError, check_status
from libattn._frameworks import require_tensor
from libattn._shared import backend_for, plan_for
from libattn._tracing import is_tracing, traced
from libattn._types import Tensor, dtype_name


def _is_list(value: Any) -> bool:
    is_iterable = isinstance(value, Iterable) and not isinstance(value, str)
    return is_iterable and getattr(value, "ndim", 1) > 0


def _checked_floats(name: str, value: Any) -> Any:
    """Nested lists of floats. NumPy would take None for NaN, and parse a string."""
    if _is_list(value):
        return [_checked_floats(name, entry) for entry in value]
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} holds {value!r}, but must hold only numbers")
    return float(value)


def _floats(name: str, value: Any, like: Tensor) -> Tensor:
    """Turns numbers and lists into fp32 tensors beside `like`."""
    if value is None or hasattr(value, "__dlpack__"):
        return value
    return require_tensor("q", like).constant(like, _checked_floats(name, value), "float32")


def _checked_integers(name: str, value: Any) -> Any:
    """Nested lists of ints. A framework would round fractions, and may wrap large values."""
    if _is_list(value):
        return [_checked_integers(name, entry) for entry in value]
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} holds {value!r}, but must hold only integers")
    if not -(2**31) <= index(value) < 2**31:
        raise InvalidArgumentError(f"{name} holds {value}, which does not fit 32 bits")
    return index(value)


def _integers(name: str, value: Any, like: Tensor) -> Tensor:
    """Turns lists into int32 tensors beside `like`."""
    if value is None or hasattr(value, "__dlpack__"):
        return value
    entries = _checked_integers(name, value)
    try:
        return require_tensor("q", like).constant(like, entries, "int32")
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{name} has rows of different lengths: pad them") from error


def _shape(name: str, tensor: Tensor, *dims: str, when: str = "") -> tuple[int, ...]:
    require_tensor(name, tensor)
    if len(tensor.shape) != len(dims):
        raise InvalidArgumentError(
            f"{name} has shape {list(tensor.shape)}, but must be [{', '.join(dims)}]{when}"
        )
    return tuple(tensor.shape)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_offsets: Tensor | Sequence[int],
    kv_lens: Tensor | Sequence[int],
    page_table: Tensor | Sequence[Sequence[int]] | None = None,
    causal: bool = True,
    window: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | Sequence[float] | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    block_indices: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Plans, schedules and runs one batch, and returns tensors of `q`'s framework.

    `q` is [tokens, heads, dim], and request r has its rows `q_offsets[r]:q_offsets[r + 1]`. With a
    `page_table`, [requests, pages], `k` and `v` are [pages, page_size, kv_heads, dim] in any
    strides. Without one they are [tokens, kv_heads, dim], with the requests end to end.
    `block_indices`, [tokens, kv_heads, top_k], picks pages. The LSE is [tokens, heads].

    Bad lengths or pages raise MetadataError. On a GPU, finding that out waits for the stream,
    except during graph capture.
    """
    if causal is None:
        raise TypeError("causal is None, but must be True or False")
    if is_tracing():
        return traced().attention(
            q=q,
            k=k,
            v=v,
            q_offsets=q_offsets,
            kv_lens=kv_lens,
            page_table=page_table,
            causal=bool(causal),
            window=window,
            scale=scale,
            softcap=softcap,
            sinks=sinks,
            k_scale=k_scale,
            v_scale=v_scale,
            block_indices=block_indices,
            return_lse=bool(return_lse),
        )
    framework = require_tensor("q", q)
    tokens, q_heads, dim_qk = _shape("q", q, "tokens", "heads", "dim")
    offsets = _integers("q_offsets", q_offsets, q)
    table = _integers("page_table", page_table, q)
    blocks = _integers("block_indices", block_indices, q)
    scales = {
        "k_scale": _floats("k_scale", k_scale, q),
        "v_scale": _floats("v_scale", v_scale, q),
    }

    keys: dict[str, Any]
    if table is None:
        dims, when = ("tokens", "kv_heads", "dim"), " when there is no page_table"
        max_kv_len, kv_heads, _ = _shape("k", k, *dims, when=when)
        _shape("v", v, *dims, when=when)
        page_size = 0
        keys = {"k": k, "v": v, **scales}
    else:
        when = " when there is a page_table"
        _, page_size, kv_heads, _ = _shape(
            "k", k, "pages", "page_size", "kv_heads", "dim", when=when
        )
        max_kv_len = page_size * _shape("page_table", table, "requests", "pages")[1]
        keys = {"cache": Cache(backend_for(q), k, v, **scales), "page_table": table}

    plan = plan_for(
        q,
        q_heads=q_heads,
        kv_heads=kv_heads,
        dim_qk=dim_qk,
        dim_v=v.shape[-1],
        q_dtype=q.dtype,
        kv_dtype=k.dtype,
        page_size=page_size,
        max_requests=_shape("q_offsets", offsets, "requests + 1")[0] - 1,
        max_tokens=tokens,
        max_kv_len=max_kv_len,
        scale=scale,
        softcap=softcap,
        causal=bool(causal),
        window=window,
        top_k=0
        if blocks is None
        else _shape("block_indices", blocks, "tokens", "kv_heads", "top_k")[2],
    )

    # A run leaves the rows before the first offset alone, so they start as seeing nothing.
    out = framework.full(q, (tokens, *plan._out_row), plan._out_dtype, 0)
    lse = framework.full(q, (tokens, q_heads), "float32", -float("inf")) if return_lse else None
    status = framework.full(q, (1,), "int64", 0)
    workspace = framework.empty(q, (plan.workspace_size,), "uint8")
    sinks = _floats("sinks", sinks, q)
    try:
        step = plan.schedule(
            offsets, _integers("kv_lens", kv_lens, q), workspace=workspace, status=status
        )
        step.run(q, out=out, lse=lse, sinks=sinks, block_indices=blocks, status=status, **keys)
    except MetadataError:
        check_status(status)  # Raises the same fault, with its kind and index.
        raise
    if not framework.is_capturing(q):
        check_status(status)
    return (out, lse) if return_lse else out


def merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], sinks: Tensor | Sequence[float] | None = None
) -> tuple[Tensor, Tensor]:
    """Combines partial results over disjoint keys, and returns `(out, lse)` over all the keys.

    Each of `outs` is [tokens, heads, dim], and each of `lses` is [tokens, heads]. A stacked tensor
    works as a list. The partials must have run without the sinks.
    """
    outs = tuple(outs)
    if is_tracing():
        merged: tuple[Tensor, Tensor] = traced().merge(outs, lses, sinks)
        return merged
    if not outs:
        raise InvalidArgumentError("outs is empty, but a merge needs at least one partial result")
    first = outs[0]
    shape = _shape("outs[0]", first, "tokens", "heads", "dim")
    framework = require_tensor("outs[0]", first)
    out = framework.empty(first, shape, dtype_name(first.dtype))
    lse = framework.empty(first, shape[:2], "float32")
    sinks = _floats("sinks", sinks, first)
    backend_for(first).merge(outs, lses, out=out, lse=lse, sinks=sinks)
    return out, lse
