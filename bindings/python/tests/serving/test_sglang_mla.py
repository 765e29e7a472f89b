"""DeepSeek's attention module in each of the ways that it calls the backend, against float64."""

import numpy as np
import pytest
import torch
from reference import TOLERANCE, attend, error
from sglang_on_cpu import DEEPSEEK, Engine, ForwardMode

# isort: split
from sglang.srt.model_loader.loader import post_load_weights

from libattn.sglang._tables import mla_method


@pytest.mark.parametrize(("page_size", "cache"), [(1, "auto"), (16, "fp8_e4m3")])
def test_latents_in_the_cache(page_size, cache):
    engine = Engine(DEEPSEEK, page_size=page_size, kv_cache_dtype=cache)
    engine.step({2: 21, 1: 1})
    engine.step({3: 4, 2: 9, 1: 1}, ForwardMode.MIXED, in_graph=True, padding=1)
    engine.step({1: 1, 2: 1}, ForwardMode.DECODE, in_graph=True, padding=2)


def expected(module, states):
    """A request's output, from the module's weights and with every key expanded."""

    def times(x, layer):
        return x @ layer.weight.double().T

    def rotate(x):
        cos, sin = module.rotary_emb.cos_sin_cache[: len(x), None].double().chunk(2, -1)
        even, odd = x[..., ::2], x[..., 1::2]
        return torch.cat([even * cos - odd * sin, odd * cos + even * sin], -1)

    states = states.double()
    q = times(states, module.q_proj).unflatten(1, (4, -1))
    latent, k_rope = times(states, module.kv_a_proj_with_mqa).split(512, -1)
    latent = torch.rms_norm(latent, (512,), module.kv_a_layernorm.weight.double(), 1e-6)
    k, v = times(latent, module.kv_b_proj).unflatten(1, (4, -1)).chunk(2, -1)
    q = torch.cat([q[..., :128], rotate(q[..., 128:])], -1)
    k = torch.cat([k, rotate(k_rope[:, None]).expand(-1, 4, -1)], -1)
    out, _ = attend(q, k, v, np.tri(len(q), dtype=bool), module.scaling)
    return times(torch.from_numpy(out).flatten(1), module.o_proj)


@torch.no_grad()
def test_the_module_expands_long_prefills_and_reads_latents_otherwise():
    engine = Engine(DEEPSEEK, page_size=16)
    module = engine.runner.model.model.layers[0].self_attn
    for weight in module.parameters():
        weight.normal_(*((0, weight.shape[1] ** -0.5) if weight.dim() == 2 else (1, 0.1)))
    post_load_weights(engine.runner.model)
    states = {row: torch.randn(260, 256).bfloat16() for row in (1, 2)}
    truth = {row: expected(module, each) for row, each in states.items()}
    for method, mode, queries in (
        ("MHA", ForwardMode.EXTEND, {1: 20, 2: 3}),
        ("MLA", ForwardMode.EXTEND, {2: 7, 1: 2}),
        ("MHA_ONE_SHOT", ForwardMode.MIXED, {1: 230, 2: 1}),
        ("MLA", ForwardMode.DECODE, {1: 1, 2: 1}),
    ):
        batch, _ = engine.grow(queries, mode)
        assert mla_method(batch) == method
        # SGLang would list these with a Triton kernel.
        slots = [engine.table[row, : engine.lengths[row]] for row in queries]
        batch.mha_one_shot_kv_indices = torch.cat(slots)

        def new(tokens, queries=queries):
            ends = engine.lengths
            return torch.cat([tokens[row][ends[row] - n : ends[row]] for row, n in queries.items()])

        engine.prepare(batch)
        with engine.running():
            out = module(batch.positions, new(states), batch, None)
        # The module rounds to bf16 after each of its six steps.
        assert error(out, new(truth)) < 3 * TOLERANCE["bfloat16"]
