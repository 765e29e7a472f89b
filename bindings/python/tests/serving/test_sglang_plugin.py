"""How SGLang finds the backend, and what the backend refuses."""

import argparse
import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sglang_on_cpu import DEEPSEEK, GPT_OSS, Engine, ServerArgs, arguments

# isort: split
from sglang.srt.runtime_context import attention_backends, get_context

import libattn.sglang
from libattn.sglang import _refusals


def test_the_entry_point_names_register():
    project = (Path(__file__).parents[4] / "pyproject.toml").read_text()
    assert '"sglang.srt.plugins"]\nlibattn = "libattn.sglang:register"' in project


def test_importing_the_plugin_loads_neither_the_backend_nor_pytorch():
    script = "import sys, libattn.sglang; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not [name for name in modules if name.startswith(("torch", "sglang", "libattn.sglang."))]


def test_the_command_line_takes_the_flag():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    flags = parser.parse_args(["--model-path", "any", "--attention-backend", "libattn"])
    assert flags.attention_backend == "libattn"


def test_checks_by_name_are_lifted_for_libattn_alone():
    arguments(GPT_OSS)
    assert attention_backends() == ("libattn", "libattn")
    arguments(GPT_OSS, attention_backend="triton", decode_attention_backend="libattn")
    assert attention_backends() == ("triton", "libattn")
    with pytest.raises(AssertionError, match="GptOss"):
        arguments(GPT_OSS, attention_backend="torch_native")


def test_another_version_fails_only_when_the_backend_is_asked_for(monkeypatch):
    runner = Engine().runner
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.01.0")
    libattn.sglang.register()
    with pytest.raises(libattn.UnsupportedError, match="for SGLang 1.0, and this is SGLang 1.01.0"):
        runner.init_attention_backends()


def test_an_e5m2_cache_is_refused():
    runner = Engine().runner
    runner.kv_cache_dtype = torch.float8_e5m2
    with pytest.raises(libattn.UnsupportedError, match="e5m2.*--kv-cache-dtype fp8_e4m3"):
        runner.init_attention_backends()


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("enable_two_batch_overlap", "--enable-two-batch-overlap"),
        ("enable_deterministic_inference", "--enable-deterministic-inference"),
        ("enable_torch_compile", "--enable-torch-compile"),
        ("speculative_adaptive", "--speculative-adaptive"),
        ("enable_multi_layer_eagle", "--enable-multi-layer-eagle"),
    ],
)
def test_flags_are_refused_by_name(flag, reason):
    runner = Engine().runner
    get_context().override("test", **{flag: True})
    with pytest.raises(libattn.UnsupportedError, match=reason):
        _refusals.check_engine(runner)


def test_images_that_need_spans_are_refused():
    runner = Engine().runner
    runner.model_config.hf_text_config.use_bidirectional_attention = "vision"
    _refusals.check_engine(runner)
    runner.model_config.is_multimodal = True
    with pytest.raises(libattn.UnsupportedError, match="images.*--language-model-only"):
        _refusals.check_engine(runner)


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("is_cross_attention", True, "cross-attention"),
        ("xai_temperature_len", 1024, "temperature"),
        ("pos_encoding_mode", "ALIBI", "ALIBI"),
        ("qk_head_dim", 4096, "cannot serve a layer with .*4096"),
    ],
)
def test_layers_are_refused_as_the_engine_starts(field, value, reason):
    with pytest.raises(libattn.UnsupportedError, match=reason):
        Engine(change=lambda layer: setattr(layer, field, value))


def test_an_argument_that_would_be_ignored_is_refused():
    engine = Engine(DEEPSEEK)
    batch, _ = engine.grow({1: 1})
    engine.prepare(batch)
    q, k = torch.zeros(1, 4, 576).bfloat16(), torch.zeros(1, 1, 576).bfloat16()
    with engine.running(), pytest.raises(libattn.UnsupportedError, match="topk_indices"):
        engine.layers[0](q, k, k[..., :512], batch, topk_indices=torch.zeros(1, 1))
