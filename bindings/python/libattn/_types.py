"""Type names, and the translation of keyword arguments into the header's descriptors."""

import numbers
import os
from collections.abc import Mapping
from typing import Any, TypeAlias, TypedDict

from libattn import _capi
from libattn._errors import InvalidArgumentError, enum_names

Tensor: TypeAlias = Any
"""Anything with `__dlpack__`."""

DType: TypeAlias = Any
""""bf16", "f16", "f32", "e4m3", "e4m3fnuz", or a framework's dtype."""

Stream: TypeAlias = Any
"""A framework's stream, or a stream's address. None is the framework's current stream."""

Path: TypeAlias = str | os.PathLike[str]


class PlanDesc(TypedDict, total=False):
    """The keyword arguments of `Plan`: the fields of attn_plan_desc, with the same defaults.

    `causal` must be given, and the default `scale` is None.
    """

    q_heads: int
    kv_heads: int
    dim_qk: int
    dim_v: int
    q_dtype: DType
    kv_dtype: DType
    out_dtype: DType
    page_size: int
    max_requests: int
    max_tokens: int
    max_query_len: int
    max_kv_len: int
    scale: float | None
    softcap: float
    alibi: bool
    causal: bool
    window: int
    window_right: int
    chunk_size: int
    max_tree_len: int
    spans: bool
    top_k: int
    block_size: int
    shared_prefixes: bool
    batch_invariant: bool
    cp_size: int
    cp_rank: int
    cp_interleave: int
    decode_kernel: str | None
    prefill_kernel: str | None
    decode_workers: int
    split_keys: int
    v_in_k: bool
    row_format: int
    index_lens: bool
    indices_are_slots: bool
    extra_ratio: int
    extra_page_size: int


class RecurDesc(TypedDict, total=False):
    """The keyword arguments of `RecurPlan`: the fields of attn_recur_desc, with the same defaults.

    The default `scale` is None.
    """

    v_heads: int
    k_heads: int
    dim_k: int
    dim_v: int
    dtype: DType
    state_dtype: DType
    max_requests: int
    max_tokens: int
    max_query_len: int
    max_draft_len: int
    conv_width: int
    channel_gates: bool
    gate_bound: float
    scale: float | None
    norm_eps: float
    batch_invariant: bool
    decode_kernel: str | None
    prefill_kernel: str | None


class SelectDesc(TypedDict, total=False):
    """The keyword arguments of `SelectPlan`: the fields of attn_select_desc, with its defaults.

    `score_kind` is "relu_sum" or "block_max".
    """

    score_kind: str
    q_heads: int
    dim: int
    q_dtype: DType
    kv_dtype: DType
    row_format: int
    page_size: int
    max_requests: int
    max_tokens: int
    max_query_len: int
    max_kv_len: int
    top_k: int
    ratio: int
    expand_entries: bool
    block_size: int
    first_blocks: int
    last_blocks: int
    kernel: str | None
    indices_are_slots: bool


SCORE_KINDS = enum_names("ATTN_SCORE_")

# The names that PyTorch, NumPy and ml_dtypes agree on.
DTYPE_NAMES: dict[int, str] = {
    _capi.ATTN_DTYPE_BF16: "bfloat16",
    _capi.ATTN_DTYPE_F16: "float16",
    _capi.ATTN_DTYPE_F32: "float32",
    _capi.ATTN_DTYPE_E4M3: "float8_e4m3fn",
    _capi.ATTN_DTYPE_E4M3FNUZ: "float8_e4m3fnuz",
    _capi.ATTN_DTYPE_I32: "int32",
    _capi.ATTN_DTYPE_I64: "int64",
}
_DTYPE_CODES = {
    name: code for names in (enum_names("ATTN_DTYPE_"), DTYPE_NAMES) for code, name in names.items()
} | {"fp16": _capi.ATTN_DTYPE_F16, "fp32": _capi.ATTN_DTYPE_F32}


def dtype_name(dtype: DType) -> str:
    return (dtype.__name__ if isinstance(dtype, type) else str(dtype)).removeprefix("torch.")


def dtype_code(field: str, dtype: DType) -> int:
    name = "default" if dtype is None else dtype_name(dtype)
    if name not in _DTYPE_CODES:
        raise InvalidArgumentError(
            f"{field} is {name}, but libattn takes bf16, f16, f32, e4m3 and e4m3fnuz"
        )
    return int(_DTYPE_CODES[name])


def stream_address(stream: Stream) -> int:
    if isinstance(stream, int):
        return stream
    if hasattr(stream, "cuda_stream"):  # PyTorch
        return int(stream.cuda_stream)
    if hasattr(stream, "ptr"):  # CuPy
        return int(stream.ptr)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(f"stream is a {type(stream).__name__}, but must be a stream or its address")


def enum_value(field: str, name: str, names: Mapping[int, str]) -> int:
    for value, known in names.items():
        if name == known:
            return value
    raise InvalidArgumentError(f"{field} is {name!r}, but must be one of {list(names.values())}")


def filled(struct: Any, fields: Mapping[str, Any]) -> Any:
    """Sets the fields of a descriptor, and names any whose value does not fit."""
    for field, value in fields.items():
        if value is None:
            continue
        if isinstance(value, numbers.Real):
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, str) and "\0" in value:  # C would stop reading there.
            raise InvalidArgumentError(f"{field} is {value!r}, but must hold no NUL")
        try:
            setattr(struct, field, value)
        except TypeError:
            raise TypeError(f"{field} cannot be {value!r}, a {type(value).__name__}") from None
        except OverflowError:
            raise InvalidArgumentError(f"{field} is {value}, which does not fit 32 bits") from None
    return struct


def _descriptor(struct: Any, keywords: type, fields: Mapping[str, Any]) -> Any:
    if unknown := sorted(fields.keys() - keywords.__annotations__.keys()):
        known = ", ".join(keywords.__annotations__)
        raise TypeError(f"a plan has no field {unknown[0]!r}. Its fields are {known}")
    dtypes = {key: dtype_code(key, value) for key, value in fields.items() if key.endswith("dtype")}
    filled(struct, {**fields, **dtypes})
    if fields.get("scale") is not None and struct.scale == 0:  # C would take it for the default.
        raise InvalidArgumentError(
            f"scale is {fields['scale']}, but must be positive in fp32, or None for the default"
        )
    return struct


def plan_desc(fields: Mapping[str, Any]) -> Any:
    return _descriptor(_capi.attn_plan_desc(), PlanDesc, fields)


def recur_desc(fields: Mapping[str, Any]) -> Any:
    return _descriptor(_capi.attn_recur_desc(), RecurDesc, fields)


def select_desc(fields: Mapping[str, Any]) -> Any:
    kind = enum_value("score_kind", fields.get("score_kind", "relu_sum"), SCORE_KINDS)
    return _descriptor(_capi.attn_select_desc(), SelectDesc, {**fields, "score_kind": kind})


def kernel_names(plan: Any) -> dict[str, Any]:
    """Of a native plan, whose descriptor lacks them."""
    return {"decode_kernel": plan.decode_kernel(), "prefill_kernel": plan.prefill_kernel()}


def described(struct: Any, keywords: type) -> dict[str, Any]:
    """A descriptor as keyword arguments."""
    dtypes, fields = enum_names("ATTN_DTYPE_"), {}
    for field, kind in keywords.__annotations__.items():
        value = getattr(struct, field)
        if field.endswith("dtype"):
            value = dtypes[value]
        fields[field] = bool(value) if kind is bool else value
    return fields
