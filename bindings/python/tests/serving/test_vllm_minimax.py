"""MiniMax M3's sparse layers in vLLM, from just after their fused write, against float64."""

import pytest
from vllm_groups import FP8, Groups, best, build, integers, padded, tokens_of
from vllm_on_cpu import MAX_LEN, MAX_TOKENS, engine, rows

# isort: split
import numpy as np
import torch
from reference import TOLERANCE, attend, error
from vllm.models.minimax_m3.nvidia.model import MiniMaxM3SparseAttention

import libattn

pytestmark = pytest.mark.usefixtures("one_rank")

HEADS, KV_HEADS, DIM, BLOCK, TOP_K = 4, 2, 128, 128, 2
MODEL = {
    "hidden_size": 64,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": DIM,
    "index_n_heads": KV_HEADS,
    "index_head_dim": DIM,
    "index_topk_blocks": TOP_K,
    "index_block_size": BLOCK,
    "index_local_blocks": 1,
}
STEPS = [
    [(1, 1), (300, 300)],
    [(1, 2), (90, 390), (20, 20)],
    [(1, 3), (1, 391), (1, 21), (0, 0)],
    [(4, 7), (4, 395)],
]


def make_layers(vllm, count=2):
    config, cache = vllm.config.model_config.hf_text_config, vllm.config.cache_config
    lists = torch.empty(MAX_TOKENS, KV_HEADS, TOP_K, dtype=torch.int32)
    return build(
        vllm,
        lambda: [
            MiniMaxM3SparseAttention(config, i, None, f"layers.{i}", cache, lists)
            for i in range(count)
        ],
    )


def write(groups, layer, kv, index_k):
    """Stands in for vLLM's kernel."""
    keys = layer.indexer.index_cache
    for name, pages, new in (
        (layer.layer_name, layer.kv_cache.transpose(1, 2), kv),
        (keys.prefix, keys.kv_cache, index_k),
    ):
        slots = groups.slots[name][: len(new)]
        pages.view(new.dtype)[slots // BLOCK, slots % BLOCK] = new


def chosen_blocks(q, keys):
    """For each head of one token, which is the last of `keys`."""
    blocks = (q.double() @ keys.double().T).split(BLOCK, dim=1)
    scores = torch.stack([block.amax(1) for block in blocks], dim=1)
    scores[:, -1] = torch.inf
    return [padded(best(head, TOP_K), TOP_K) for head in scores]


@pytest.mark.parametrize(
    ("layout", "cache_dtype"), [("LBNHC", "auto"), ("BLHNC", "auto"), ("LBHNC", "fp8")]
)
def test_attention_over_the_chosen_blocks(layout, cache_dtype):
    with engine(model=MODEL, page_size=BLOCK, layout=layout, cache_dtype=cache_dtype) as vllm:
        dtype, scales = torch.bfloat16, (1, 1)
        if cache_dtype == "fp8":
            vllm.config.attention_config.indexer_kv_dtype, dtype, scales = "fp8", FP8, (0.5, 4)
        layers = make_layers(vllm)
        groups, inputs = Groups(vllm), []
        for layer in layers:
            layer._k_scale.fill_(scales[0])
            layer._v_scale.fill_(scales[1])
            kv = torch.randn(3, MAX_LEN, KV_HEADS, 2 * DIM).to(dtype)
            index = integers(3, MAX_LEN, KV_HEADS * DIM), integers(3, MAX_LEN, DIM)
            inputs.append((torch.randn(3, MAX_LEN, HEADS * DIM), kv, *(x.to(dtype) for x in index)))
        for requests in STEPS:
            with groups.step(requests):
                for layer, (q, kv, index_q, index_k) in zip(layers, inputs, strict=True):
                    write(groups, layer, rows(kv, requests), rows(index_k, requests))
                    new_q, new_index_q = rows(q, requests, 2), rows(index_q, requests, 2)
                    out = torch.empty_like(new_q)
                    layer._run_attention(new_q, new_index_q, out, layer.layer_name)

                    lists = [
                        chosen_blocks(index_q[r, p].view(KV_HEADS, DIM), index_k[r, : p + 1])
                        for r, p in tokens_of(requests)
                    ]
                    assert layer.topk_indices_buffer[: len(lists)].tolist() == lists
                    wanted = expected(requests, q, kv.double(), scales, np.array(lists))
                    assert error(out[:-2], wanted) < TOLERANCE["bfloat16"]


def expected(requests, q, kv, scales, lists):
    outs = []
    for r, (n, keys) in enumerate(request for request in requests if request[0]):
        ours, lists, j = lists[:n], lists[n:], np.arange(keys)
        listed = (ours[..., None] == j // BLOCK).any(2).repeat(HEADS // KV_HEADS, axis=1)
        visible = listed.transpose(1, 0, 2) & (j <= j[-n:, None])
        k, v = (x * scale for x, scale in zip(kv[r, :keys].chunk(2, -1), scales, strict=True))
        outs.append(attend(q[r, keys - n : keys].view(n, HEADS, DIM), k, v, visible)[0])
    return np.concatenate(outs)


@pytest.mark.parametrize(
    ("part", "name", "value", "message"),
    [
        ("cache_config", "cache_dtype", "fp8_e5m2", "the cache's type is fp8_e5m2"),
        ("attention_config", "indexer_kv_dtype", "nvfp4", "lacks nvfp4 keys"),
        ("parallel_config", "decode_context_parallel_size", 2, "lacks context parallelism"),
    ],
)
def test_refusals(part, name, value, message):
    with engine(model=MODEL, page_size=BLOCK) as vllm:
        setattr(getattr(vllm.config, part), name, value)
        with pytest.raises(libattn.UnsupportedError, match=message):
            make_layers(vllm, 1)
