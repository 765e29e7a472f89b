"""vLLM's MLA layer over libattn's CPU backend, against float64."""

import numpy as np
import pytest
from vllm_on_cpu import MAX_LEN, MAX_REQUESTS, MAX_TOKENS, engine, rows

# isort: split
import torch
from reference import TOLERANCE, attend, error
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear

import libattn

pytestmark = pytest.mark.usefixtures("one_rank")

HEADS, LATENT, NOPE, DIM_V, SCALE, TOP_K = 2, 512, 128, 128, 0.07, 200
SPARSE_MODEL = {
    "index_topk": TOP_K,
    "kv_lora_rank": LATENT,
    "qk_nope_head_dim": NOPE,
    "v_head_dim": DIM_V,
}

# vLLM puts short queries first. They are decoded, and the others are expanded and prefilled.
DECODE_STEPS = [
    [(1, 1), (20, 20), (100, 100)],
    [(1, 2), (1, 21), (1, 101), (0, 0)],
    [(3, 5), (4, 25), (60, 161)],
]
PREFILL_STEPS = [
    [(1, 1), (130, 130), (200, 200)],
    [(1, 2), (140, 270), (150, 350), (131, 131)],
    [(1, 3), (1, 271), (160, 510)],
]


def make_layer(vllm, rope=64, latent=LATENT, nope=NOPE, **options):
    # Each expanded value is one of the latent's, so that vLLM's own products are exact.
    expand = ColumnParallelLinear(latent, HEADS * (nope + DIM_V), bias=False, prefix="kv_b_proj")
    expand.weight.copy_(torch.eye(latent)[torch.randperm(len(expand.weight)) % latent])
    expand.cpu_linear = torch.nn.functional.linear
    options |= {"cache_config": vllm.config.cache_config, "prefix": "layers.0.attn"}
    layer = MLAAttention(HEADS, SCALE, nope, rope, DIM_V, None, latent, expand, **options)
    layer.process_weights_after_loading()
    return layer


def choose_keys(layer, requests):
    """Stands in for the indexer. Returns what each request's queries see."""
    masks = [np.arange(keys) <= np.arange(keys - n, keys)[:, None] for n, keys in requests]
    if not layer.impl.is_sparse:
        return masks
    lists = layer.impl.topk_indices_buffer.fill_(-1)
    for token, seen in enumerate(row for mask in masks for row in mask):
        chosen = torch.randperm(seen.sum())[:TOP_K]
        lists[token, : len(chosen)] = chosen
        seen[:] = np.isin(np.arange(len(seen)), chosen)
    return masks


def check_steps(vllm, layer, steps, stored=lambda x: x):
    nope, rope, rank = layer.qk_nope_head_dim, layer.qk_rope_head_dim, layer.kv_lora_rank
    q = torch.randn(MAX_REQUESTS, MAX_LEN, HEADS, nope + rope)
    latent, k_rope = (torch.randn(MAX_REQUESTS, MAX_LEN, *n) for n in ([rank], [1, rope]))
    expanded = stored(latent).double() @ layer.kv_b_proj.weight.double().T
    k, v = expanded.unflatten(-1, (HEADS, -1)).split([nope, DIM_V], -1)
    k = torch.cat([k, stored(k_rope).double().expand(-1, -1, HEADS, -1)], -1)
    for requests in steps:
        inputs = [rows(x, requests, padding=2) for x in (q, latent, k_rope)]
        masks = choose_keys(layer, requests)
        with vllm.step(vllm.describe(requests, padding=2)):
            out = layer(*inputs, output_shape=(len(inputs[0]), HEADS * DIM_V))[:-2]
        wanted = [
            attend(
                q[r, keys - n : keys],
                k[r, :keys],
                v[r, :keys],
                masks[r],
                SCALE,
            )[0]
            for r, (n, keys) in enumerate(requests)
        ]
        assert error(out, np.concatenate(wanted)) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize(
    "sizes",
    [{}, {"rope": 0}, {"latent": 256, "nope": 64}],
    ids=["deepseek-v3", "no-rope", "mistral-small-4"],
)
@pytest.mark.parametrize("steps", [DECODE_STEPS, PREFILL_STEPS], ids=["decode", "prefill"])
def test_mla(steps, sizes):
    with engine() as vllm:
        layer = make_layer(vllm, **sizes)
        vllm.start()
        assert type(layer.prefill_backend).__module__.startswith("libattn")
        check_steps(vllm, layer, steps)


@pytest.mark.parametrize("rope", [64, 0])
@pytest.mark.parametrize("steps", [DECODE_STEPS, PREFILL_STEPS], ids=["decode", "prefill"])
def test_sparse_mla(steps, rope):
    """The first prompts are no longer than a list, so vLLM expands them."""
    with engine(model=SPARSE_MODEL | {"qk_rope_head_dim": rope}) as vllm:
        lists = torch.empty(MAX_TOKENS, TOP_K, dtype=torch.int32)
        layer = make_layer(vllm, rope, use_sparse=True, topk_indices_buffer=lists)
        vllm.start()
        check_steps(vllm, layer, steps)


@pytest.mark.parametrize("rope", [64, 0])
def test_sparse_mla_over_packed_rows(rope):
    def stored(x):
        if x.shape[-1] != LATENT:
            return x
        groups = x.float().unflatten(-1, (-1, 128))
        scales = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)

    with engine(cache_dtype="fp8_ds_mla", model=SPARSE_MODEL | {"qk_rope_head_dim": rope}) as vllm:
        lists = torch.empty(MAX_TOKENS, TOP_K, dtype=torch.int32)
        layer = make_layer(vllm, rope, use_sparse=True, topk_indices_buffer=lists)
        vllm.start()
        check_steps(vllm, layer, [*DECODE_STEPS, [(1, 6), (1, 26), (100, 261)]], stored)


def test_a_context_in_several_chunks():
    with engine() as vllm:
        layer = make_layer(vllm)
        vllm.start()
        vllm.group.get_metadata_builder().chunked_prefill_workspace_size = 256
        last = vllm.group.build_metadata(vllm.describe(PREFILL_STEPS[-1]))
        assert len(last.prefill.chunked_context.chunks) == 2
        check_steps(vllm, layer, PREFILL_STEPS)


def test_fp8_cache():
    with engine(cache_dtype="fp8") as vllm:
        layer = make_layer(vllm)
        layer._k_scale.fill_(0.25)
        vllm.start()
        check_steps(
            vllm, layer, DECODE_STEPS, lambda x: (x * 4).to(torch.float8_e4m3fn).float() / 4
        )


def test_one_name_serves_mla_and_dense_layers_in_one_model():
    with engine() as vllm:
        latent, dense = make_layer(vllm), Attention(2, 64, 0.1, prefix="layers.1.attn")
        assert latent.attn_backend.is_mla() and not dense.attn_backend.is_mla()


def test_refusals():
    with engine() as vllm, pytest.raises(ValueError, match="sliding window not supported"):
        make_layer(vllm, sliding_window=64)
    with engine() as vllm, pytest.raises(libattn.UnsupportedError, match="indexer"):
        make_layer(vllm, indexer=object())
