"""Prefill, decode and mixed batches in SGLang's pools, against float64."""

import copy

import numpy as np
import pytest
import torch
from reference import TOLERANCE, attend, error
from sglang_on_cpu import GPT_OSS, LLAMA, QWEN_2, SLOTS, WINDOW, Engine, ForwardMode

# isort: split
from sglang.srt.layers.attention.graph_utils import attention_input_scope
from sglang.srt.layers.radix_attention import AttentionType

import libattn
from libattn._serving import status_on


def serve(engine, in_graph=False, **options):
    options |= {"in_graph": in_graph, "padding": 2 * in_graph}
    engine.step({2: 37, 1: 1, 3: 16}, **options)
    engine.step({3: 1, 2: 1}, ForwardMode.DECODE, **options)
    engine.step({4: 9, 2: 30, 1: 1, 3: 1}, ForwardMode.MIXED, **options)
    engine.step({1: 1, 2: 1, 3: 1, 4: 1}, ForwardMode.DECODE, **options)


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("page_size", [1, 16])
def test_batches(page_size, in_graph):
    serve(Engine(page_size=page_size), in_graph)


@pytest.mark.parametrize("page_size", [1, 16])
def test_a_prefix_from_the_radix_cache_is_read_in_place(page_size):
    engine = Engine(page_size=page_size)
    engine.step({1: 40})
    engine.table[2, :32], engine.lengths[2] = engine.table[1, :32], 32
    engine.step({2: 5, 1: 1}, ForwardMode.MIXED)


def test_a_graph_reads_the_table_before_the_scheduler_may_change_it():
    engine = Engine()
    engine.step({1: 9})
    batch, seen = engine.grow({1: 1}, ForwardMode.DECODE)
    engine.prepare(batch, in_graph=True)
    for shared in engine.table, batch.req_pool_indices:
        shared.zero_()
    engine.check(batch, seen)


@pytest.mark.parametrize(
    "flags", [{"page_size": 1}, {"page_size": 16}, {"disable_hybrid_swa_memory": True}], ids=str
)
def test_windows_and_sinks(flags):
    engine = Engine(GPT_OSS, **flags)
    assert engine.runner.is_hybrid_swa == ("page_size" in flags)

    def narrow(layer, slots):
        return slots[-WINDOW:] if layer.layer_id == 0 else slots

    serve(engine, narrow=narrow, sinks=torch.randn(4).bfloat16())
    if engine.runner.is_hybrid_swa:  # SGLang frees what has left the window.
        engine.pool.full_to_swa_index_mapping[engine.slots(2, 0, 32)] = 0
    engine.step({2: 1}, ForwardMode.DECODE, in_graph=True, padding=1, narrow=narrow)


@pytest.mark.parametrize("scales", [(None, None), (0.25, 2.0)])
def test_an_fp8_cache(scales):
    def change(layer):
        layer.k_scale, layer.v_scale = (scale and torch.tensor(scale) for scale in scales)

    serve(Engine(change=change, kv_cache_dtype="fp8_e4m3", page_size=16))


def test_soft_caps_and_chunked_masks():
    def change(layer):
        layer.logit_cap, layer.use_irope = 2.0, layer.layer_id == 0

    def narrow(layer, slots):
        return slots[(len(slots) - 1) // 16 * 16 :] if layer.use_irope else slots

    serve(Engine(LLAMA | {"attention_chunk_size": 16}, change), narrow=narrow)


def test_an_encoder_sees_its_whole_request():
    engine = Engine(change=lambda layer: setattr(layer, "attn_type", AttentionType.ENCODER_ONLY))
    batch, _ = engine.grow({1: 7, 2: 20})
    engine.prepare(batch)
    engine.check(batch, [engine.slots(1, 0, 7)] * 7 + [engine.slots(2, 0, 20)] * 20)


def test_a_break_in_a_prefill_graph_fills_the_real_rows_of_its_buffer():
    engine = Engine()
    layer, (batch, _) = engine.layers[0], engine.grow({1: 5})
    engine.prepare(batch)
    batch.out_cache_loc = torch.cat([batch.out_cache_loc, torch.zeros(3, dtype=torch.int64)])
    q, (k, v) = torch.randn(5, 4, 64).bfloat16(), torch.randn(2, 5, 2, 64).bfloat16()
    out = torch.zeros(8, 256, dtype=torch.bfloat16)
    with attention_input_scope(batch, out, 5, 5, {}):
        result = engine.backend.forward(q.flatten(1), k, v, layer, batch)
    assert result.data_ptr() == out.data_ptr() and not out[5:].any()
    assert error(out[:5], attend(q, k, v, np.tri(5, dtype=bool))[0]) < TOLERANCE["bfloat16"]


@pytest.mark.parametrize("model", [LLAMA, QWEN_2], ids=["llama", "qwen2"])
def test_the_fused_write_gives_what_the_models_own_rope_does(model, monkeypatch):
    outs = []
    for fuses in "0", "1":
        monkeypatch.setenv("ATTN_SGLANG_FUSE_WRITE", fuses)
        engine = Engine(model)
        module = engine.runner.model.model.layers[0].self_attn
        assert ("forward" in vars(module)) == (fuses == "1")
        for weight in module.parameters():
            weight.data.normal_(0, 1 / 16)
        outs.append([])
        for queries, mode in ({1: 30, 2: 3}, ForwardMode.EXTEND), ({1: 1}, ForwardMode.DECODE):
            batch, seen = engine.grow(queries, mode)
            engine.prepare(batch)
            with engine.running(), torch.no_grad():
                outs[-1].append(
                    module(batch.positions, torch.randn(len(seen), 256).bfloat16(), batch)
                )
    # The model's rotation rounds each product to bf16.
    assert error(*map(torch.cat, outs)) < 3 * TOLERANCE["bfloat16"]


def test_bad_metadata_stops_the_next_step():
    engine = Engine()
    engine.step({1: 9})
    batch, seen = engine.grow({1: 1}, ForwardMode.DECODE)
    engine.table[1, 3] = 2 * SLOTS
    engine.prepare(batch)
    try:
        with pytest.raises(libattn.MetadataError):
            engine.check(batch, seen)
        with pytest.raises(libattn.MetadataError, match="page"):
            engine.prepare(copy.copy(batch))
    finally:
        status_on(engine.table.device).record.zero_()
