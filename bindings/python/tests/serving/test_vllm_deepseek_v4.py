"""DeepSeek V4's layers in vLLM, from just after the writes of their caches, against float64."""

from types import SimpleNamespace

import pytest
from vllm_groups import FP8, Groups, build, integers, lightning, tokens_of
from vllm_on_cpu import MAX_LEN, MAX_TOKENS, engine, rows

# isort: split
import torch
from reference import TOLERANCE, error
from transformers import DeepseekV4Config
from vllm.models.deepseek_v4.nvidia import flashmla
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention as Layer

pytestmark = pytest.mark.usefixtures("one_rank")

HEADS, DIM, INDEX_HEADS, INDEX_DIM, TOP_K, WINDOW = 2, 512, 32, 128, 24, 128
KINDS = ["sliding_attention", *["compressed_sparse_attention", "heavily_compressed_attention"] * 2]
MODEL = {
    "hidden_size": 64,
    "num_hidden_layers": len(KINDS),
    "layer_types": KINDS,
    "num_attention_heads": HEADS,
    "q_lora_rank": 64,
    "o_lora_rank": 64,
    "o_groups": 1,
    "index_n_heads": INDEX_HEADS,
    "index_topk": TOP_K,
    "max_position_embeddings": MAX_LEN,
}
STEPS = [
    [(1, 1), (6, 6), (255, 255)],
    [(1, 2), (1, 7), (1, 256), (0, 0)],
    [(3, 5), (4, 11), (131, 387)],
]


@pytest.fixture
def vllm(monkeypatch):
    monkeypatch.setattr(torch.cuda, "Event", lambda: None)
    monkeypatch.setattr(flashmla, "compute_fp8_einsum_recipe", lambda: (None, False))
    with engine(page_size=256, layout="BLHNC") as vllm:
        model = vllm.config.model_config
        model.hf_config = model.hf_text_config = DeepseekV4Config(**MODEL)
        vllm.config.kernel_config.enable_jit_warmup = False
        yield vllm


def make_layers(vllm):
    lists = torch.full((MAX_TOKENS, TOP_K), 7, dtype=torch.int32)
    built = build(vllm, lambda: [Layer(vllm.config, f"{i}.x", lists) for i in range(len(KINDS))])
    for name in [name for name in vllm.layers if "compressor" in name]:
        del vllm.layers[name]  # Their builders need Triton.
    return built


def write(metadata, name, pages, new):
    """Stands in for vLLM's kernels, which take their slots from the same place."""
    batch = metadata[name]
    batch.packed(name, pages).write(batch.slot_mapping, new[:, None])


def draw():
    """The caches hold these exactly. An entry lies at the last of its tokens."""
    shape = 3, MAX_LEN
    return SimpleNamespace(
        q=torch.randn(*shape, HEADS, DIM) / 2,
        keys=integers(*shape, DIM),
        entries=integers(*shape, DIM),
        index_q=integers(*shape, INDEX_HEADS, INDEX_DIM).to(FP8),
        index_keys=integers(*shape, INDEX_DIM),
        weights=integers(*shape, INDEX_HEADS).float(),
    )


def reference(layer, x, r, p):
    seen, ratio = x.keys[r, max(p + 1 - WINDOW, 0) : p + 1], layer.compress_ratio
    if ratio > 1:
        ends = slice(ratio - 1, p + 1, ratio)
        entries = x.entries[r, ends]
        if ratio == 4:
            chosen = lightning(x.index_q[r, p], x.weights[r, p], x.index_keys[r, ends], TOP_K)
            entries = entries[chosen]
        seen = torch.cat([seen, entries])
    scores = x.q[r, p].double() @ seen.double().T / DIM**0.5
    shares = torch.cat([scores, layer.attn_sink[:HEADS, None]], dim=1).softmax(1)
    return shares[:, :-1] @ seen.double()


def test_one_softmax_covers_the_window_the_entries_and_the_sink(vllm):
    layers = make_layers(vllm)
    groups, inputs = Groups(vllm), [draw() for _ in layers]
    for layer in layers:
        layer.attn_sink[:HEADS].normal_(2, 2)
    for requests in STEPS:
        with groups.step(requests) as metadata:
            for layer, x in zip(layers, inputs, strict=True):
                new = SimpleNamespace(**{n: rows(all, requests, 2) for n, all in vars(x).items()})
                window = layer.swa_cache_layer
                write(metadata, window.prefix, window.kv_cache, new.keys)
                assert metadata[window.prefix].block_size == window.kv_cache.shape[1]
                if layer.compressor:
                    write(metadata, layer.prefix, layer.kv_cache, new.entries)
                if layer.indexer:
                    keys = layer.indexer.k_cache
                    write(metadata, keys.prefix, keys.kv_cache, new.index_keys)
                padding = 0, 0, 0, layer.padded_heads - HEADS
                q = torch.nn.functional.pad(new.q, padding, value=torch.nan)
                out = torch.empty_like(q)
                index = new.index_q, None, new.weights
                layer._sparse_indexer_and_attn(None, *index, q, None, None, out)
                wanted = torch.stack([reference(layer, x, r, p) for r, p in tokens_of(requests)])
                assert error(out[:-2, :HEADS], wanted) < TOLERANCE["bfloat16"]


def test_vllm_leaves_short_lists_to_the_indexer(vllm):
    indexer = make_layers(vllm)[1].indexer
    indexer._wq_b_proj = lambda *args: torch.zeros(1, INDEX_HEADS * INDEX_DIM)
    indexer._q_rope_quant = lambda *args: ("q", "weights")
    with Groups(vllm).step([(1, 1)]):
        assert indexer(*[None] * 6, skip_compressor=True) == ("q", None, "weights")


@pytest.mark.parametrize("reason", ["images", "drafts"])
def test_other_layers_stay_with_vllm(vllm, reason):
    if reason == "images":
        vllm.config.model_config.hf_config.update({"vision_n_layers": 1, "vision_max_n_token": 64})
    else:
        dspark = {"use_dspark": lambda: True, "uses_target_hidden_states": False}
        vllm.config.speculative_config = SimpleNamespace(**dspark)
    for layer in make_layers(vllm):
        assert type(layer) is Layer
        assert layer.swa_cache_layer.get_attn_backend() is Layer.swa_backend_cls
