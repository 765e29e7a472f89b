"""Norms and RoPE move into the write as vLLM compiles a layer, and only where that is safe."""

import pytest
from vllm_on_cpu import MAX_LEN, MAX_REQUESTS, engine, rows

# isort: split
import torch
from reference import TOLERANCE, error
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama
from vllm import ir
from vllm.compilation.backends import VllmBackend
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from libattn.vllm._backends import Dense

HEADS, DIM = (4, 2, 2), 64
WIDTHS = [heads * DIM for heads in HEADS]
STEPS = [[(30, 30), (7, 7)], [(1, 31), (1, 8), (9, 9)]]


def by_head(norm, x):
    return norm(x.unflatten(-1, (-1, DIM))).flatten(-2)


class Layer(torch.nn.Module):
    """`prepare` makes Q, K and V of the projection, and may return more for the model to use."""

    def __init__(self, prepare, norm=RMSNorm, is_neox=True, rotary_dim=DIM, table=torch.float32):
        super().__init__()
        self.prepare = prepare
        self.rope = RotaryEmbedding(DIM, rotary_dim, MAX_LEN, 1e4, is_neox, table)
        self.angles = modeling_llama.LlamaRotaryEmbedding(LlamaConfig(head_dim=DIM))
        self.q_norm, self.k_norm, self.other_eps = norm(DIM), norm(DIM), norm(DIM, eps=0.5)
        self.v_norm = RMSNorm(DIM, has_weight=False)
        for weight in (self.q_norm.weight, self.k_norm.weight):
            weight.add_(torch.randn(DIM) / 4)
        self.attn = Attention(HEADS[0], DIM, 0.1, HEADS[1], prefix="layers.0.attn")

    def forward(self, x, positions):
        q, k, v, *more = self.prepare(self, positions, x, *(2 * x).split(WIDTHS, -1))
        return torch.cat([self.attn(q, k, v), *more], -1)


def rope_alone(layer, positions, x, q, k, v):
    return *layer.rope(positions, q, k), v


def norms(layer, positions, x, q, k, v):
    return *layer.rope(positions, by_head(layer.q_norm, q), by_head(layer.k_norm, k)), v


def all_norms(layer, positions, x, q, k, v):
    return norms(layer, positions, x, q, k, by_head(layer.v_norm, v))


def as_transformers(layer, positions, x, q, k, v, change_angles=lambda angles: angles):
    q, k = (each.view(1, x.shape[0], -1, DIM).transpose(1, 2) for each in (q, k))
    cos, sin = map(change_angles, layer.angles(x, positions[None]))
    q, k = modeling_llama.apply_rotary_pos_emb(q, k, cos, sin)
    return *(each.transpose(1, 2).reshape(x.shape[0], -1) for each in (q, k)), v


def unequal_halves(*args):
    return as_transformers(*args, lambda angles: angles.roll(1, -1).tril(40))


def scaled_after(*args):
    q, k, v = rope_alone(*args)
    return q * 0.5, k, v


def rotated_k_used_again(*args):
    q, k, v = rope_alone(*args)
    return q, k, v, k


def plain_q_used_again(layer, positions, x, q, k, v):
    return *rope_alone(layer, positions, x, q, k, v), q


def q_in_the_input(layer, positions, x, q, k, v):
    return rope_alone(layer, positions, x, *x.split(WIDTHS, -1))


def projection_used_again(layer, positions, x, q, k, v):
    projection = 3 * x
    return *rope_alone(layer, positions, x, *projection.split(WIDTHS, -1)), projection


def two_epsilons(layer, positions, x, q, k, v):
    return *layer.rope(positions, by_head(layer.q_norm, q), by_head(layer.other_eps, k)), v


FUSED = {
    "rope": {"prepare": rope_alone},
    "interleaved part": {"prepare": rope_alone, "is_neox": False, "rotary_dim": 32},
    "table of another type": {"prepare": rope_alone, "table": torch.bfloat16},
    "transformers": {"prepare": as_transformers},
    "qwen 3": {"prepare": norms},
    "gemma 3": {"prepare": norms, "norm": GemmaRMSNorm},
    "gemma 4": {"prepare": all_norms},
}
LEFT_ALONE = [
    unequal_halves,
    scaled_after,
    rotated_k_used_again,
    plain_q_used_again,
    q_in_the_input,
    projection_used_again,
    two_epsilons,
]


def fused_writes(add_layers=lambda: None, **options):
    """Compiles a layer, checks it against itself uncompiled, and counts its fused writes."""
    compilation = {"mode": 3, "backend": "eager", "compile_sizes": [], "cudagraph_mode": "NONE"}
    with engine(torch.float32, **compilation) as vllm, ir.enable_torch_wrap(True):
        layer = Layer(**options)
        vllm.start()
        add_layers()
        backend = VllmBackend(vllm.config)
        torch._dynamo.reset()
        compiled = torch.compile(layer, backend=backend, fullgraph=True)
        x = torch.randn(MAX_REQUESTS, MAX_LEN, sum(WIDTHS))
        positions = torch.arange(MAX_LEN).expand(MAX_REQUESTS, -1)
        outs = {compiled: [], layer: []}
        for model in outs:
            for requests in STEPS:
                inputs = [rows(each, requests) for each in (x, positions)]
                for each in inputs:
                    torch._dynamo.mark_dynamic(each, 0)
                with vllm.step(vllm.describe(requests)):
                    outs[model].append(model(*inputs))
                assert torch.equal(inputs[0], rows(x, requests))
    assert error(*map(torch.cat, outs.values())) < TOLERANCE["float32"]
    return sum("libattn" in str(node.target) for node in backend.graph.graph.nodes)


@pytest.fixture(autouse=True)
def in_fp32_with_no_compile_cache(monkeypatch, tmp_path):
    """In fp32, which only the CPU serves, where a value is rounded makes no difference."""
    monkeypatch.setattr(Dense, "supported_dtypes", [torch.float32])
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))


@pytest.mark.parametrize("name", FUSED)
def test_fused(name):
    assert fused_writes(**FUSED[name]) == 1


@pytest.mark.parametrize("prepare", LEFT_ALONE)
def test_left_alone(prepare):
    assert fused_writes(prepare=prepare) == 0


def test_not_beside_a_layer_that_reads_k_itself():
    def add_encoder():
        EncoderOnlyAttention(2, DIM, 0.1, prefix="encoder.0.attn")

    assert fused_writes(add_encoder, prepare=rope_alone) == 0


def test_switched_off(monkeypatch):
    monkeypatch.setenv("ATTN_VLLM_FUSE_WRITE", "0")
    assert fused_writes(prepare=rope_alone) == 0
