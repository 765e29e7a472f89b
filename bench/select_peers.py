"""vLLM's indexers. A timed call scores the keys, and then takes the best."""

from typing import Any

import torch
import vllm_package
from peer_inputs import (
    FP8,
    Layers,
    filled,
    integers,
    layers_for,
    normal,
    offsets,
    packed,
    page_table,
)

DIM = 128
TOP_KEYS, PAGE = 2048, 64  # Of the lightning indexer.
MOST_COOPERATIVE_ROWS, TOP_K_WORKSPACE_BYTES = 64, 1 << 20
BLOCK, BLOCK_CHOICE = 128, {"topk": 16, "init_blocks": 0, "local_blocks": 1}  # Of MiniMax M3.
LONGEST_DRAFT = 4


def _deep_gemm_and_top_k() -> tuple[Any, Any]:
    vllm_package.load("_C_stable_libtorch")
    return vllm_package.load("third_party.deep_gemm"), torch.ops._C


def _lightning_decode(requests: int, queries: int, keys: int, heads: int, sms: int) -> Layers:
    (deep_gemm, ops), tokens = _deep_gemm_and_top_k(), requests * queries
    top_k = ops.cooperative_topk if tokens <= MOST_COOPERATIVE_ROWS else ops.persistent_topk
    table = page_table(requests, keys // PAGE)

    def cache() -> torch.Tensor:
        """A page has its keys, and then their scales."""
        scales = filled(1, table.numel(), PAGE, dtype=torch.float32)
        pages = packed(normal(table.numel(), PAGE * DIM, dtype=FP8), scales)
        return pages.view(-1, PAGE, 1, DIM + 4)

    caches = [cache() for _ in range(layers_for(requests * keys * (DIM + 4)))]
    q = normal(requests, queries, heads, DIM, dtype=FP8), None  # It has no scales.
    weights = normal(tokens, heads, dtype=torch.float32)
    seen = integers(range(keys - queries + 1, keys + 1)).repeat(requests, 1)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(seen, PAGE, sms)
    lists = filled(-1, tokens, TOP_KEYS, dtype=torch.int32)
    workspace = filled(0, TOP_K_WORKSPACE_BYTES, dtype=torch.uint8)

    def run(i: int) -> torch.Tensor:
        score = deep_gemm.fp8_fp4_paged_mqa_logits
        scores = score(q, caches[i], weights, seen, table, schedule, keys)
        top_k(scores, seen, lists, workspace, TOP_KEYS, keys)
        return lists

    return Layers(run, len(caches))


def _lightning_prefill(queries: int, keys: int, heads: int) -> Layers:
    """Of one prompt, whose keys are already gathered from their pages."""
    deep_gemm, ops = _deep_gemm_and_top_k()
    q = normal(queries, heads, DIM, dtype=FP8), None
    k = normal(keys, DIM, dtype=FP8), filled(1, keys, dtype=torch.float32)
    weights = normal(queries, heads, dtype=torch.float32)
    seen = integers([0] * queries), integers(range(keys - queries + 1, keys + 1))
    lists = filled(-1, queries, TOP_KEYS, dtype=torch.int32)

    def run(_: int) -> torch.Tensor:
        scores = deep_gemm.fp8_fp4_mqa_logits(q, k, weights, *seen, keys)
        ops.top_k_per_row_prefill(scores, *seen, lists, queries, *scores.stride(), TOP_KEYS)
        return lists

    return Layers(run)


def lightning(requests: int, queries: int, keys: int, heads: int, sms: int) -> Layers:
    """DeepGEMM's scores and vLLM's top-k, for a card with `sms` multiprocessors."""
    if queries <= LONGEST_DRAFT:
        return _lightning_decode(requests, queries, keys, heads, sms)
    return _lightning_prefill(queries, keys, heads)


def minimax_m3(requests: int, queries: int, keys: int, heads: int) -> Layers:
    ops, table = vllm_package.load_minimax_m3(), page_table(requests, keys // BLOCK)
    layers = layers_for(requests * keys * DIM * 2)
    caches = [normal(table.numel(), BLOCK, DIM) for _ in range(layers)]
    q, starts = normal(requests * queries, heads, DIM), offsets(requests, queries)
    kv_lens, cached = integers([keys] * requests), integers([keys - queries] * requests)
    drafts = {"decode_query_len": queries, "max_decode_query_len": queries}

    def decode(i: int) -> torch.Tensor:
        return ops.minimax_m3_index_decode(
            q, caches[i], table, kv_lens, keys, num_kv_heads=heads, **BLOCK_CHOICE, **drafts
        )

    def prefill(i: int) -> torch.Tensor:
        batch = table, starts, kv_lens, cached, queries, keys
        scores = ops.minimax_m3_index_score(q, caches[i], *batch, num_kv_heads=heads)
        return ops.minimax_m3_index_topk(scores, starts, cached, queries, **BLOCK_CHOICE)

    return Layers(decode if queries <= LONGEST_DRAFT else prefill, layers)
