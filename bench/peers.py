"""How libattn and each of its peers runs a workload. Planning and casts stay out of the call."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch
import vllm_package
from inputs import Inputs
from torch.nn.attention import SDPBackend, sdpa_kernel
from workload import Workload

Call: TypeAlias = Callable[[int], torch.Tensor]
"""Runs a layer. Its result holds [tokens, q_heads, dim_v], perhaps with two token axes."""

LONGEST_DECODE = 16  # Query tokens in a request.
MLA_LATENT = 512
MLA_DIM = 576
LARGEST_DIM = 256  # Of any other head, for all peers but Triton.
TRITON_SPLIT_BLOCKS, TRITON_SPLITS = 128, 16  # vLLM splits the keys of a grid up to this size.
M3_BLOCK = 128
VLLM_FILES = {
    "fa3": ["vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so"],
    "flashmla": ["vllm/_flashmla_C.abi3.so", "vllm/_flashmla_extension_C.abi3.so"],
}


def serves(library: str, work: Workload) -> bool:
    """Whether the library has a kernel for the workload that makes a fair comparison."""
    (q_len, kv_len), decodes = work.requests[0], max(work.q_lens) <= LONGEST_DECODE
    plain = not (work.window or work.softcap or work.sinks)
    if library == "libattn":
        return True
    if library == "triton":  # Only where no other peer has a kernel.
        simple = plain and work.causal and not (work.mla or work.shared_prefix)
        if not simple or work.dim_qk != work.dim_v or work.q_dtype == "e4m3":
            return False
        if work.topk_blocks:
            return work.page == M3_BLOCK and not decodes
        return work.page > 0 and work.dim_qk > LARGEST_DIM and work.kv_dtype == work.q_dtype
    size_fits = work.dim_qk == MLA_DIM if work.mla else work.dim_qk <= LARGEST_DIM
    if not size_fits or work.shared_prefix or (work.topk_blocks and not decodes):
        return False
    if library == "fa3":
        sinks_fit = work.dim_qk == work.dim_v and work.q_heads <= 64
        return (sinks_fit or not work.sinks) and not (work.mla and work.kv_dtype == "e4m3")
    if library == "flashmla":
        return plain and work.mla and work.page == 64 and decodes and set(work.q_lens) == {q_len}
    aligned = not work.causal or q_len in (1, kv_len)  # PyTorch's mask starts at the first key.
    uniform = len(set(work.requests)) == 1
    return (
        plain and aligned and uniform and not work.mla and work.kv_dtype == work.q_dtype != "e4m3"
    )


@functools.cache
def load(library: str, vllm: Path) -> None:
    for file in VLLM_FILES.get(library, ()):
        torch.ops.load_library(str(vllm / file))


def libattn(x: Inputs) -> Call:
    import libattn as library

    work, backend = x.work, library.Backend(x.device)
    plan = library.Plan(
        backend,
        q_heads=work.q_heads,
        kv_heads=work.kv_heads,
        dim_qk=work.dim_qk,
        dim_v=work.dim_v,
        q_dtype=work.q_dtype,
        kv_dtype=work.kv_dtype,
        page_size=work.page,
        max_requests=len(work.requests),
        max_tokens=max(sum(work.q_lens), work.max_query_len),
        max_query_len=max(work.max_query_len, *work.q_lens),
        max_kv_len=max(131072, *work.kv_lens),
        scale=work.scale,
        softcap=work.softcap,
        causal=work.causal,
        window=work.window,
        top_k=work.topk_blocks,
        shared_prefixes=work.shared_prefix > 0,
        batch_invariant=work.batch_invariant,
    )
    hint: dict[str, Any] = {}
    if work.shared_prefix:
        hint["prefix_offsets"] = x.kv_lens.new_tensor([0, len(work.requests)])
        hint["prefix_lens"] = x.kv_lens.new_tensor([work.shared_prefix])
    step = plan.schedule(x.q_offsets, x.kv_lens, **hint)
    run = functools.partial(step.run, sinks=x.sinks, block_indices=x.block_indices)
    if not work.page:
        return lambda i: run(x.q[i], k=x.k[i], v=x.v[i], out=x.out[i])
    caches = [library.Cache(backend, k, v) for k, v in zip(x.k, x.v, strict=True)]
    return lambda i: run(x.q[i], caches[i], x.page_table, out=x.out[i])


def fa3(x: Inputs) -> Call:
    """An FP8 cache needs an FP8 Q. For MLA, Q and K are the RoPE parts and `q_v` is the rest."""
    work, ops = x.work, torch.ops._vllm_fa3_C
    batch, first = len(work.requests), MLA_LATENT if work.mla else 0
    queries = [q.to(x.k[0].dtype) for q in x.q]
    ones = torch.ones(batch, work.kv_heads, device=x.device) if work.kv_dtype == "e4m3" else None
    longest = max(work.q_lens), max(work.kv_lens)
    mask = work.causal, work.window - 1, 0 if work.window and work.causal else -1
    splits = 0, None, 0  # Its own choice of splits and of packed heads, on every SM.
    schedule = None
    if work.page:
        geometry = work.q_heads, work.kv_heads, work.dim_qk - first, work.dim_v, queries[0].dtype
        lengths = x.kv_lens, x.q_offsets, None, None, None, None, work.page, 0
        schedule = ops.get_scheduler_metadata(
            batch, *longest, *geometry, *lengths, *mask, work.softcap > 0, *splits
        )
    kv_offsets, kv_lens = (None, x.kv_lens) if work.page else (x.kv_offsets, None)
    layout = x.q_offsets, kv_offsets, None, None, kv_lens, *longest, x.page_table
    unused = (None,) * 5  # Batch indices, left padding and RoPE.
    scores = ones, ones, ones, work.scale, *mask, work.softcap, True
    one_rank = 1, 0, None

    def run(i: int) -> torch.Tensor:
        q, q_v = queries[i][..., first:], queries[i][..., :first] if work.mla else None
        tensors = q, x.k[i][..., first:], x.v[i], None, None, q_v, x.out[i]
        return ops.fwd(*tensors, *layout, *unused, *scores, schedule, *splits, x.sinks, *one_rank)[
            0
        ]

    return run


def flashmla(x: Inputs) -> Call:
    """An FP8 cache needs an FP8 Q."""
    work = x.work
    q = [q.unflatten(0, (len(work.requests), -1)).to(x.k[0].dtype) for q in x.q]
    common = MLA_LATENT, x.kv_lens, x.page_table, work.scale, work.causal
    if work.kv_dtype == "e4m3":
        ops, one = torch.ops._flashmla_extension_C, torch.ones(1, device=x.device)
        rows = work.q_lens[0] * work.q_heads
        schedule = ops.get_mla_decoding_metadata_dense_fp8(x.kv_lens, rows, 1)
        return lambda i: ops.fwd_kvcache_mla_fp8(q[i], x.k[i], *common, *schedule, one, one)[0]
    decode = torch.ops._flashmla_C.dense_decode_fwd
    schedule = decode(q[0], x.k[0], *common, None, None, None)[2:]  # A first call makes it.
    return lambda i: decode(q[i], x.k[i], *common, *schedule, None)[0]


def cudnn(x: Inputs) -> Call:
    """Through PyTorch, on K and V that were copied out of their pages."""
    work, (q_len, kv_len) = x.work, x.work.requests[0]
    requests = torch.arange(len(work.requests), device=x.device)
    q = [q.unflatten(0, (-1, q_len)).transpose(1, 2) for q in x.q]
    k = [x.rows(k, requests, range(kv_len)).transpose(1, 2) for k in x.k]
    v = [x.rows(v, requests, range(kv_len)).transpose(1, 2) for v in x.v]

    def run(i: int) -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):  # Or an error, and never another kernel.
            return torch.nn.functional.scaled_dot_product_attention(
                q[i], k[i], v[i], is_causal=work.causal and q_len > 1, enable_gqa=True
            ).transpose(1, 2)

    return run


def _triton_dense(x: Inputs) -> Call:
    attend = vllm_package.load("v1.attention.ops.triton_unified_attention").unified_attention
    work, most_split = x.work, TRITON_SPLIT_BLOCKS // x.work.kv_heads
    partial_rows = most_split, work.q_heads, TRITON_SPLITS
    call = functools.partial(
        attend,
        cu_seqlens_q=x.q_offsets,
        max_seqlen_q=max(work.q_lens),
        seqused_k=x.kv_lens,
        max_seqlen_k=max(work.kv_lens),
        softmax_scale=work.scale,
        causal=True,
        window_size=(-1, -1),
        block_table=x.page_table,
        softcap=0.0,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
        seq_threshold_3D=most_split,
        num_par_softmax_segments=TRITON_SPLITS,
        softmax_segm_output=torch.empty(
            *partial_rows, 1 << (work.dim_v - 1).bit_length(), device=x.device
        ),
        softmax_segm_max=torch.empty(partial_rows, device=x.device),
        softmax_segm_expsum=torch.empty(partial_rows, device=x.device),
    )

    def run(i: int) -> torch.Tensor:
        call(x.q[i], x.k[i], x.v[i], x.out[i])
        return x.out[i]

    return run


def _triton_blocks(x: Inputs, block_indices: torch.Tensor) -> Call:
    """MiniMax M3's prefill. It takes K and V as the one tensor that they are views of."""
    attend, work = vllm_package.load_minimax_m3().minimax_m3_sparse_attn, x.work
    keys = [k.transpose(1, 2) for k in x.k]
    caches = [k.as_strided((*k.shape[:3], 2 * work.dim_qk), k.stride()) for k in keys]
    lists, one = block_indices.transpose(0, 1).contiguous(), torch.ones(1, device=x.device)
    batch = x.page_table, x.q_offsets, x.kv_lens, x.kv_lens - x.q_offsets.diff(), max(work.q_lens)

    def run(i: int) -> torch.Tensor:
        attend(x.q[i], caches[i], lists, *batch, work.kv_heads, work.scale, x.out[i], one, one)
        return x.out[i]

    return run


def triton(x: Inputs) -> Call:
    return _triton_dense(x) if x.block_indices is None else _triton_blocks(x, x.block_indices)


LIBRARIES: dict[str, Callable[[Inputs], Call]] = {
    "libattn": libattn,
    "fa3": fa3,
    "flashmla": flashmla,
    "cudnn": cudnn,
    "triton": triton,
}
