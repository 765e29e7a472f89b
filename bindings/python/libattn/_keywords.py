"""The keyword arguments of each call: the fields of its C struct, under the same names.

A tensor stands for a pointer with its extent, dtype, sizes and strides. The native module reads
each by name, and refuses any that it does not know.
"""

from collections.abc import Callable, Sequence
from typing import TypedDict, TypeVar

from libattn._types import DType, Path, Stream, Tensor

_Method = TypeVar("_Method", bound=Callable[..., object])


def takes(keywords: type) -> Callable[[_Method], _Method]:
    """Lists a method's keywords in its help."""

    def document(method: _Method) -> _Method:
        method.__doc__ = (
            f"{method.__doc__}\n        Keywords: {', '.join(keywords.__annotations__)}."
        )
        return method

    return document


class _Call(TypedDict, total=False):
    status: Tensor
    stream: Stream


class CacheDesc(TypedDict, total=False):
    dim_qk: int
    dim_v: int
    dtype: DType
    row_format: int
    k_scale: Tensor
    v_scale: Tensor


class WriteArgs(_Call, total=False):
    k_rope: Tensor
    rotary: str
    rotary_offset: int
    cos_sin: Tensor
    positions: Tensor
    mrope_sections: Sequence[int]
    mrope_interleaved: bool
    q: Tensor
    q_norm: str
    k_norm: str
    v_norm: str
    q_norm_weight: Tensor
    k_norm_weight: Tensor
    v_norm_weight: Tensor
    k_norm_dim: int
    norm_eps: float


class GatherArgs(_Call, total=False):
    k: Tensor
    v: Tensor
    starts: Tensor
    page_rows: Tensor
    page_offsets: Tensor


class CopyArgs(_Call, total=False):
    whole_pages: bool


class Batch(_Call, total=False):
    kv_offsets: Tensor
    prefix_offsets: Tensor
    prefix_lens: Tensor
    tree_mask: Tensor
    tree_lens: Tensor
    tree_positions: Tensor
    span_offsets: Tensor
    spans: Tensor
    workspace: Tensor


class RunArgs(_Call, total=False):
    page_rows: Tensor
    page_offsets: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor
    q_rope: Tensor
    k_rope: Tensor
    q_scale: Tensor
    k_scale: Tensor
    v_scale: Tensor
    out_scale: Tensor
    sinks: Tensor
    alibi_slopes: Tensor
    block_indices: Tensor
    index_lens: Tensor
    extra_page_table: Tensor
    extra_page_rows: Tensor
    extra_page_offsets: Tensor
    keep_padding: bool
    capture: Path | None
    capture_tensors: bool


class PlainBatch(_Call, total=False):
    workspace: Tensor


class RecurArgs(_Call, total=False):
    a: Tensor
    b: Tensor
    a_log: Tensor
    dt_bias: Tensor
    conv_weight: Tensor
    out: Tensor
    keep_padding: bool
    accepted: Tensor
    parents: Tensor
    is_draft: Tensor
    capture: Path | None
    capture_tensors: bool


class SelectArgs(_Call, total=False):
    page_rows: Tensor
    page_offsets: Tensor
    weights: Tensor
    indices: Tensor
    index_lens: Tensor
    capture: Path | None
    capture_tensors: bool


class MergeArgs(TypedDict, total=False):
    lse: Tensor
    sinks: Tensor
    out_scale: Tensor
    stream: Stream
