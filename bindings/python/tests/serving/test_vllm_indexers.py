"""The lightning indexers of DeepSeek V3.2, GLM-5 and GLM-5.3-Flash in vLLM, against float64.

vLLM prepares their queries in Triton, so the tests begin just after that.
"""

import copy
from types import SimpleNamespace

import pytest
from vllm_groups import FP8, Groups, build, integers, lightning, padded, tokens_of
from vllm_on_cpu import MAX_LEN, MAX_TOKENS, engine, rows

# isort: split
import numpy as np
import torch
from reference import TOLERANCE, attend, error
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.models import deepseek_v2
from vllm.models.deepseek_v32 import attention as v32
from vllm.models.glm5next.common import attention as glm
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from libattn.vllm import _indexer

pytestmark = pytest.mark.usefixtures("one_rank")

HEADS, DIM, TOP_K, POOL = 32, 128, 24, 4
MODEL = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "index_n_heads": HEADS,
    "index_head_dim": DIM,
    "index_topk": TOP_K,
    "index_kpool": POOL,
}
STEPS = [
    [(1, 1), (6, 6), (141, 141)],
    [(1, 2), (1, 7), (1, 142), (0, 0)],
    [(1, 3), (4, 11), (131, 273)],
    [(1, 4), (1, 12), (3, 276)],
]


def start(page_size=64, **options):
    return engine(model=MODEL, page_size=page_size, **options)


def make_indexers(vllm, kind, lists):
    config, cache = vllm.config.model_config.hf_text_config, vllm.config.cache_config
    return build(
        vllm,
        lambda: [kind(vllm.config, config, 64, 64, None, cache, lists, f"{i}.x") for i in (0, 1)],
    )


def new_lists(places=TOP_K):
    return torch.full((MAX_TOKENS, places), 7, dtype=torch.int32)


def draw():
    """Q, weights, and keys that differ in their scales."""
    scales = torch.randint(-1, 2, (3, MAX_LEN, 1)).exp2()
    q, weights = integers(3, MAX_LEN, HEADS, DIM).to(FP8), integers(3, MAX_LEN, HEADS).float()
    return q, weights, integers(3, MAX_LEN, DIM) * scales


def expected_lists(q, weights, k, requests):
    return [
        padded(lightning(q[r, p], weights[r, p], k[r, : p + 1], TOP_K), TOP_K)
        for r, p in tokens_of(requests)
    ]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_indexer_stores_its_keys_and_lists_the_best(compiled):
    with start() as vllm:
        lists = new_lists()
        ops = [layer.indexer_op for layer in make_indexers(vllm, deepseek_v2.Indexer, lists)]
        if compiled:
            ops = [torch.compile(op, backend="aot_eager", fullgraph=True) for op in ops]
        groups, layers = Groups(vllm), [draw(), draw()]
        for requests in STEPS:
            with groups.step(requests):
                for op, (q, weights, k) in zip(ops, layers, strict=True):
                    op(None, *(rows(x, requests, 2) for x in (q, k, weights)))
                    wanted = expected_lists(q, weights, k, requests) + [[-1] * TOP_K] * 2
                    assert lists[: len(wanted)].tolist() == wanted


def test_a_compiled_model_is_cut_at_the_indexer():
    with start(splitting_ops=["vllm::sparse_attn_indexer"]) as vllm:
        make_indexers(vllm, deepseek_v2.Indexer, new_lists())
        assert vllm.config.compilation_config.splitting_ops.count("libattn_vllm::select") == 1


def test_the_fused_layer_attends_to_what_its_indexer_chose():
    with start() as vllm:
        lists, config = new_lists(), copy.deepcopy(vllm.config.model_config.hf_text_config)
        [layer] = build(vllm, lambda: [v32.DeepseekV32Attention(vllm.config, config, "0.x", lists)])
        layer.kv_b_proj.weight.copy_(torch.eye(512)[torch.randperm(512)])
        layer.process_weights_after_loading()
        groups, (index_q, weights, index_k) = Groups(vllm), draw()
        q, latents = torch.randn(3, MAX_LEN, 2, 576), torch.randn(3, MAX_LEN, 1, 576)
        for requests in STEPS:
            new_q, new_latents = (rows(x, requests, 2).split([512, 64], -1) for x in (q, latents))
            out = torch.empty(len(new_q[0]), 2 * 128)
            with groups.step(requests) as metadata:
                # One kernel of vLLM's makes both these writes.
                latent, rope = new_latents[0][:, 0], new_latents[1]
                slots = groups.slots[layer.layer_name]
                layer.impl.do_kv_cache_update(latent, rope, layer.kv_cache, slots, "auto", None)
                indexer = layer.indexer.k_cache.indexer
                indexer.write(metadata[indexer.name], rows(index_k, requests, 2))
                index = rows(index_q, requests, 2), None, rows(weights, requests, 2)
                layer._sparse_indexer_and_attn(
                    *[None] * 4, *index, None, None, *new_q, out, layer.layer_name
                )
            chosen = expected_lists(index_q, weights, index_k, requests)
            wanted = [
                attend(q[r, p, None], latents[r], latents[r, ..., :512], seen, layer.scale)[0]
                for (r, p), keys in zip(tokens_of(requests), chosen, strict=True)
                for seen in [np.isin(np.arange(MAX_LEN), keys)]
            ]
            values = torch.einsum(
                "thl,hlv->thv", torch.tensor(np.concatenate(wanted)), layer.W_UV.double()
            )
            assert error(out[:-2], values) < TOLERANCE["bfloat16"]


def pooled(k, gates, biases):
    """[requests, pools, dim] in float64, turned by Hadamard's matrix."""
    shares = (gates.double().unflatten(1, (-1, POOL)) + biases).softmax(2)
    signs = [[(-1) ** (i & j).bit_count() for j in range(DIM)] for i in range(DIM)]
    pools = (shares * k.unflatten(1, (-1, POOL))).sum(2)
    return pools @ torch.tensor(signs).double() / DIM**0.5


def stored_keys(pages, table):
    """One request's keys, from 132-byte rows."""
    size = pages.shape[1]
    codes, scales = pages[table].flatten(1).split([DIM * size, 4 * size], dim=1)
    return codes.view(FP8).double().view(-1, DIM) * scales.view(torch.float32).reshape(-1, 1)


DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
REJECTIONS = [[(30, 30), (47, 47)], [(4, 34), (4, 51)], [(4, 35), (4, 52)], [(4, 39), (1, 52)]]


@pytest.mark.parametrize(
    ("page_size", "drafter", "steps"),
    [(256, None, STEPS), (128, None, STEPS), (256, DRAFTS, REJECTIONS)],
)
def test_pools_of_keys_that_span_steps(page_size, drafter, steps):
    with start(page_size, layout="BLHNC", drafter=drafter) as vllm:
        lists, biases = new_lists(128), torch.randn(POOL, DIM, dtype=torch.float32)
        layers = make_indexers(vllm, glm.Indexer, lists)
        groups = Groups(vllm)
        inputs = [(*draw()[:2], *torch.randn(2, 3, MAX_LEN, DIM)) for _ in layers]
        for requests in steps:
            with groups.step(requests):
                for layer, (q, weights, k, gates) in zip(layers, inputs, strict=True):
                    for r, p in tokens_of(requests):  # Rejected tokens must leave no trace.
                        k[r, p], gates[r, p] = torch.randn(2, DIM)
                    *new, new_gates = (rows(x, requests, 2) for x in (q, k, weights, gates))
                    layer.indexer_op(None, *new, gate_score=new_gates, compress_ape=biases)

                    cache = layer.k_cache
                    keys = [stored_keys(cache.kv_cache, row) for row in groups.tables[cache.prefix]]
                    exact = pooled(k, gates, biases)
                    for token, (r, p) in enumerate(tokens_of(requests)):
                        seen = keys[r][: (p + 1) // POOL]
                        if len(seen):
                            assert error(seen, exact[r, : len(seen)]) < TOLERANCE["float8_e4m3fn"]
                        pools = lightning(q[r, p], weights[r, p], seen, TOP_K // POOL)
                        wanted = [POOL * pool + i for pool in pools for i in range(POOL)]
                        wanted += range(len(seen) * POOL, p + 1)
                        assert [j for j in lists[token].tolist() if j != -1] == wanted


def test_an_engine_needs_no_deep_gemm(monkeypatch):
    def make(*args):
        with monkeypatch.context() as gpu:
            gpu.setattr(current_platform, "is_cuda", lambda: True)
            return sparse_attn_indexer.SparseAttnIndexer(None, 128, "", 1, DIM, 1, 1, None)

    monkeypatch.setattr(sparse_attn_indexer, "has_deep_gemm", lambda: False)
    with start() as vllm:
        make_indexers(vllm, make, None)
        with pytest.raises(RuntimeError, match="requires DeepGEMM"):
            make()


@pytest.mark.parametrize("reason", ["backend", "heads", "ranks", "scales"])
def test_other_indexers_stay_with_vllm(reason, monkeypatch):
    with start() as vllm:
        if reason == "backend":
            vllm.config.attention_config.backend = AttentionBackendEnum.FLASHMLA_SPARSE
        elif reason == "heads":
            vllm.config.model_config.hf_text_config.index_n_heads = 128
        elif reason == "ranks":
            vllm.config.parallel_config.decode_context_parallel_size = 2
            rank = SimpleNamespace(rank_in_group=0)
            monkeypatch.setattr(sparse_attn_indexer, "get_dcp_group", lambda: rank)
        else:
            monkeypatch.setattr(_indexer, "mqa_logits_use_mx_scales", lambda: True)
        for layer in make_indexers(vllm, deepseek_v2.Indexer, new_lists()):
            assert type(layer.indexer_op) is sparse_attn_indexer.SparseAttnIndexer
            assert layer.k_cache.get_attn_backend() is DeepseekV32IndexerBackend
