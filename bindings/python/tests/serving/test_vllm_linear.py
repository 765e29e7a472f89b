"""vLLM's Gated DeltaNet layers, once libattn has taken them over, against a float64 recurrence."""

from types import SimpleNamespace

import pytest
import vllm_on_cpu

# isort: split
import torch
from torch.nn import functional
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.v1.worker.utils import AttentionGroup

from libattn.vllm import check_status

pytestmark = pytest.mark.usefixtures("one_rank")

DIM, K_HEADS, V_HEADS, TOKENS = 128, 1, 2, 100
CHANNELS = (2 * K_HEADS + V_HEADS) * DIM
MODEL = {
    "hidden_size": 64,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": K_HEADS,
    "linear_num_value_heads": V_HEADS,
    "linear_key_head_dim": DIM,
    "linear_value_head_dim": DIM,
    "linear_conv_kernel_dim": 4,
}


@pytest.fixture(autouse=True)
def _asked_for(monkeypatch):
    monkeypatch.setenv("ATTN_VLLM_LINEAR", "1")


def build_layers(vllm, **model):
    """Two linear layers, and then the full one that tells libattn of the model."""
    vllm.config.cache_config.mamba_block_size = vllm_on_cpu.PAGE_SIZE
    config = SimpleNamespace(**MODEL | model)
    layers = [QwenGatedDeltaNetAttention(config, vllm.config, f"layers.{i}.gdn") for i in (0, 1)]
    for layer in layers:
        layer.conv1d.weight.normal_(0, 0.5)
        layer.A_log.uniform_(-1, 1)
        layer.dt_bias.uniform_(-6, -2)
    Attention(1, DIM, 1.0, prefix="layers.2.attn").process_weights_after_loading()
    return layers


def start(vllm, layers):
    """Gives each layer a group of its own, and slots full of NaN."""
    groups = []
    for i, layer in enumerate(layers):
        spec = layer.get_kv_cache_spec(vllm.config)
        pages = torch.full((vllm_on_cpu.PAGES, 1, 1, spec.page_size_bytes), -1, dtype=torch.int8)
        layer.bind_kv_cache(pages)
        groups.append(AttentionGroup(layer.get_attn_backend(), [layer.prefix], spec, i))
        groups[-1].create_metadata_builders(vllm.config, torch.device("cpu"))
    return [group.get_metadata_builder(0) for group in groups]


def reference(layer, sequence):
    x, b, a = sequence.double().split([CHANNELS, V_HEADS, V_HEADS], dim=1)
    x = functional.conv1d(
        functional.pad(x.T, (3, 0)), layer.conv1d.weight.double(), groups=CHANNELS
    )
    q, k, v = functional.silu(x).T.unflatten(1, (-1, DIM)).split([K_HEADS, K_HEADS, V_HEADS], 1)
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    decays = (-layer.A_log.double().exp() * functional.softplus(a + layer.dt_bias)).exp()
    state, outputs = torch.zeros(V_HEADS, DIM, DIM, dtype=torch.float64), []
    for t in range(len(sequence)):
        state = state * decays[t, :, None, None]
        state += (b[t, :, None].sigmoid() * (v[t] - state @ k[t, 0]))[..., None] * k[t, 0]
        outputs.append(state @ q[t, 0] / DIM**0.5)
    return torch.stack(outputs)


def check_step(vllm, layers, builders, sequences, requests, **drafts):
    common = vllm.describe(requests, padding=2)
    batches = {
        layer.prefix: builder.build(0, common, **drafts)
        for layer, builder in zip(layers, builders, strict=True)
    }
    inputs = vllm_on_cpu.rows(sequences, requests, 2).split([CHANNELS, V_HEADS, V_HEADS], dim=1)
    with set_forward_context(batches, vllm.config):
        for layer in layers:
            out = torch.empty(len(inputs[0]), V_HEADS, DIM)
            torch.ops.vllm.qwen_gdn_attention_core(*inputs, out, layer_name=layer.prefix)
            expected = vllm_on_cpu.rows([reference(layer, each) for each in sequences], requests)
            errors = (out[:-2] - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
            assert errors.max() < 5e-3
    check_status()


def draw_sequences():
    return [torch.randn(TOKENS, CHANNELS + 2 * V_HEADS) for _ in range(3)]


def test_prefill_and_decode_in_mixed_batches():
    with vllm_on_cpu.engine() as vllm:
        vllm.config.cache_config.enable_prefix_caching = False
        layers = build_layers(vllm)
        builders, sequences = start(vllm, layers), draw_sequences()
        assert layers[0].schedules is layers[1].schedules
        for requests in (
            [(70, 70), (1, 1)],
            [(1, 71), (20, 21), (5, 5)],
            [(1, 72), (1, 22), (1, 6)],
        ):
            check_step(vllm, layers, builders, sequences, requests)


def test_a_cached_prefix_stays_as_it_was():
    with vllm_on_cpu.engine() as vllm:
        vllm.config.cache_config.enable_prefix_caching = True
        layers = build_layers(vllm)
        builders, sequences = start(vllm, layers), draw_sequences()
        check_step(vllm, layers, builders, sequences, [(32, 32)])
        cached, running = vllm.page_table[0, 1:3]
        for _ in range(2):  # vLLM copies the prefix's state into each request that hits it.
            for part in (part for layer in layers for part in layer.kv_cache):
                part[running] = part[cached]
            sequences[0][32:].normal_()
            check_step(vllm, layers, builders, sequences, [(9, 41)])


def test_a_draft_starts_from_the_accepted_token():
    drafter = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    with vllm_on_cpu.engine(drafter=drafter) as vllm:
        vllm.config.cache_config.enable_prefix_caching = False
        layers = build_layers(vllm)
        builders, sequences = start(vllm, layers), draw_sequences()
        for requests, accepted, drafted in (
            ([(10, 10), (20, 20)], [1, 1], [-1, -1]),
            ([(4, 14), (30, 50)], [1, 1], [3, -1]),
            ([(4, 16), (3, 53)], [2, 1], [3, 2]),
            ([(1, 17), (4, 55), (7, 7)], [4, 1, 1], [0, 3, -1]),
        ):
            for sequence, (queries, keys) in zip(sequences, requests, strict=False):
                sequence[keys - queries :].normal_()  # Rejected tokens must leave no trace.
            drafts = {
                "num_accepted_tokens": torch.tensor(accepted, dtype=torch.int32),
                "num_decode_draft_tokens_cpu": torch.tensor(drafted),
            }
            check_step(vllm, layers, builders, sequences, requests, **drafts)


@pytest.mark.parametrize("model", [{"hidden_act": "relu"}, {"linear_conv_kernel_dim": 3}])
def test_other_layers_stay_with_vllm(model):
    with vllm_on_cpu.engine() as vllm:
        assert {type(layer) for layer in build_layers(vllm, **model)} == {
            QwenGatedDeltaNetAttention
        }


def test_all_stay_with_vllm_by_default(monkeypatch):
    monkeypatch.delenv("ATTN_VLLM_LINEAR")
    with vllm_on_cpu.engine() as vllm:
        assert {type(layer) for layer in build_layers(vllm)} == {QwenGatedDeltaNetAttention}
