"""vLLM's linear-attention layers, once libattn has taken them over, against float64."""

from types import SimpleNamespace

import pytest
import vllm_on_cpu
from vllm_groups import build

# isort: split
import torch
from torch.nn import functional
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.models.glm5next.common.kda import Glm5NextLinearAttention
from vllm.v1.worker.utils import AttentionGroup

from libattn import RecurStep
from libattn.vllm import check_status

pytestmark = pytest.mark.usefixtures("one_rank")

DIM, HEADS, TOKENS = 128, 2, 100
KIMI = {"head_dim": DIM, "num_heads": HEADS, "short_conv_kernel_size": 4}
MODEL = {
    "hidden_size": 64,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": HEADS,
    "linear_key_head_dim": DIM,
    "linear_value_head_dim": DIM,
    "linear_attn_config": KIMI,
    "linear_head_dim": DIM,
    "linear_num_heads": HEADS,
    "linear_lower_bound": -5.0,
}
QWEN, KDA, GLM = QwenGatedDeltaNetAttention, KimiGatedDeltaNetAttention, Glm5NextLinearAttention
kinds = pytest.mark.parametrize("kind", [QWEN, KDA, GLM])


def build_layers(vllm, kind, **model):
    vllm.config.cache_config.mamba_block_size = vllm_on_cpu.PAGE_SIZE
    config = SimpleNamespace(**MODEL | model)
    layers = build(vllm, lambda: [kind(config, vllm.config, f"layers.{i}.x") for i in (0, 1)])
    for layer in layers:
        layer.conv1d.weight.normal_(0, 0.5)
        layer.A_log.uniform_(-1, 1)
        layer.dt_bias.uniform_(-6, -2)
        if isinstance(layer, KDA):  # It calls vLLM's gated norm itself.
            layer.o_norm.forward = lambda out, gates: out * gates
    return layers


def widths(layer):
    """Of q, k and v together, of b, and of a."""
    return [len(layer.conv1d.weight), HEADS, len(layer.dt_bias)]


def call(layer, qkv, b, a):
    out = torch.empty(1, len(qkv), HEADS, DIM)
    if isinstance(layer, QWEN):
        torch.ops.vllm.qwen_gdn_attention_core(qkv, b, a, out[0], layer_name=layer.prefix)
        return out[0]
    gates = {"g1": a.unflatten(1, (HEADS, DIM))[None], "g2": 2, "beta": b[None]}
    layer._forward(qkv, **gates, core_attn_out=out)
    return out[0] / 2 if isinstance(layer, KDA) else out[0]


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
    x, b, a = sequence.double().split(widths(layer), dim=1)
    x = functional.conv1d(
        functional.pad(x.T, (3, 0)), layer.conv1d.weight.double(), groups=x.shape[1]
    )
    qk, v = functional.silu(x).T.unflatten(1, (-1, DIM)).tensor_split([-HEADS], 1)
    q, k = (qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).chunk(2, 1)
    a, rates = (a + layer.dt_bias).unflatten(1, (HEADS, 1, -1)), layer.A_log.view(-1, 1, 1).exp()
    if bound := getattr(layer, "kda_lower_bound", getattr(layer, "gate_lower_bound", None)):
        decays = (bound * (rates * a).sigmoid()).exp()
    else:
        decays = (-rates * functional.softplus(a)).exp()
    state, outputs = torch.zeros(HEADS, DIM, DIM, dtype=torch.float64), []
    for t in range(len(sequence)):
        state, key = state * decays[t], k[t, :, None]
        state += (b[t, :, None].sigmoid() * (v[t] - (state * key).sum(-1)))[..., None] * key
        outputs.append((state * q[t, :, None]).sum(-1) / DIM**0.5)
    return torch.stack(outputs)


def check_step(vllm, layers, builders, sequences, requests, **drafts):
    common = vllm.describe(requests, padding=2)
    batches = {
        layer.prefix: builder.build(0, common, **drafts)
        for layer, builder in zip(layers, builders, strict=True)
    }
    inputs = vllm_on_cpu.rows(sequences, requests, 2).split(widths(layers[0]), dim=1)
    with set_forward_context(batches, vllm.config):
        for layer in layers:
            out = call(layer, *inputs)
            expected = vllm_on_cpu.rows([reference(layer, each) for each in sequences], requests)
            errors = (out[:-2] - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
            assert errors.max() < 5e-3
    check_status()


def draw_sequences(layer):
    return [torch.randn(TOKENS, sum(widths(layer))) for _ in range(3)]


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        (QWEN, {}),
        (KDA, {}),
        (KDA, {"linear_attn_config": KIMI | {"gate_lower_bound": -3}}),
        (GLM, {}),
    ],
)
def test_prefill_and_decode_in_mixed_batches(kind, model):
    with vllm_on_cpu.engine() as vllm:
        vllm.config.cache_config.enable_prefix_caching = False
        layers = build_layers(vllm, kind, **model)
        builders, sequences = start(vllm, layers), draw_sequences(layers[0])
        assert layers[0].schedules is layers[1].schedules
        for requests in (
            [(70, 70), (1, 1)],
            [(1, 71), (20, 21), (5, 5)],
            [(1, 72), (1, 22), (1, 6)],
        ):
            check_step(vllm, layers, builders, sequences, requests)


def test_rows_are_aligned_for_a_gpu(monkeypatch):
    run, strides = RecurStep.run, []

    def spy(step, q, *args, **keywords):
        strides.append(q.stride(0) * q.element_size())
        return run(step, q, *args, **keywords)

    monkeypatch.setattr(RecurStep, "run", spy)
    with vllm_on_cpu.engine() as vllm:
        layers = build_layers(vllm, KDA)
        assert sum(widths(layers[0])) % 8
        check_step(vllm, layers, start(vllm, layers), draw_sequences(layers[0]), [(5, 5)])
    assert [stride % 16 for stride in strides] == [0, 0]


@kinds
def test_a_cached_prefix_stays_as_it_was(kind):
    with vllm_on_cpu.engine() as vllm:
        vllm.config.cache_config.enable_prefix_caching = True
        layers = build_layers(vllm, kind)
        builders, sequences = start(vllm, layers), draw_sequences(layers[0])
        check_step(vllm, layers, builders, sequences, [(32, 32)])
        cached, running = vllm.page_table[0, 1:3]
        for _ in range(2):  # vLLM copies the prefix's state into each request that hits it.
            for part in (part for layer in layers for part in layer.kv_cache):
                part[running] = part[cached]
            sequences[0][32:].normal_()
            check_step(vllm, layers, builders, sequences, [(9, 41)])


@kinds
def test_a_draft_starts_from_the_accepted_token(kind):
    drafter = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    with vllm_on_cpu.engine(drafter=drafter) as vllm:
        vllm.config.cache_config.enable_prefix_caching = False
        layers = build_layers(vllm, kind)
        builders, sequences = start(vllm, layers), draw_sequences(layers[0])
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


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        (QWEN, {"hidden_act": "relu"}),
        (QWEN, {"linear_conv_kernel_dim": 3}),
        (KDA, {"linear_attn_config": KIMI | {"short_conv_kernel_size": 3}}),
    ],
)
def test_other_layers_stay_with_vllm(kind, model):
    with vllm_on_cpu.engine() as vllm:
        assert {type(layer) for layer in build_layers(vllm, kind, **model)} == {kind}


@kinds
@pytest.mark.parametrize(("variable", "is_ours"), [("", True), ("1", True), ("0", False)])
def test_the_variable_turns_them_off(kind, variable, is_ours, monkeypatch):
    monkeypatch.setenv("ATTN_VLLM_LINEAR", variable)
    with vllm_on_cpu.engine() as vllm:
        assert {type(layer) is not kind for layer in build_layers(vllm, kind)} == {is_ours}


def test_another_value_of_the_variable_is_refused(monkeypatch):
    monkeypatch.setenv("ATTN_VLLM_LINEAR", "yes")
    with vllm_on_cpu.engine() as vllm, pytest.raises(ValueError, match="must be 0 or 1"):
        build_layers(vllm, QWEN)


def test_micro_batches_stay_with_vllm():
    with vllm_on_cpu.engine() as vllm:
        vllm.config.parallel_config.enable_dbo = True
        assert {type(layer) for layer in build_layers(vllm, QWEN)} == {QWEN}
