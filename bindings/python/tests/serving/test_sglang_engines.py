"""Real SGLang engines on a GPU: libattn against the stock backend, by their log-probabilities.

Each starts two or three engines. Run the tests side by side, and find the logs under --basetemp:

    pytest -n 4 -rP --basetemp logs bindings/python/tests/serving/test_sglang_engines.py
"""

import importlib.metadata
import re
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import pytest
from test_vllm_engines import BENCH, DEEPSEEK_V3, FEWER_EXPERTS, LENGTHS, SMALL, STEPS, distance

import libattn

pytestmark = [
    pytest.mark.skipif(
        not libattn.device_count("cuda"), reason="needs a CUDA GPU to run SGLang on"
    ),
    pytest.mark.skipif(
        "libattn" not in importlib.metadata.entry_points(group="sglang.srt.plugins").names
        or not list(importlib.metadata.distributions(name="sglang")),
        reason="needs libattn installed beside SGLang: pip install '.[sglang]'",
    ),
]

ENGINE = {
    "load_format": "dummy",
    "context_length": 4096,
    "max_running_requests": 16,
    "max_total_tokens": 16384,
    "chunked_prefill_size": 2048,
    "cuda_graph_bs_decode": [1, 4, 16],
    "cuda_graph_bs_prefill": [64, 512],
    "decode_log_interval": 10,
}
# The model drafts for itself, so that most drafts are accepted.
TREE = {
    "speculative_algorithm": "STANDALONE",
    "speculative_num_steps": 3,
    "speculative_eagle_topk": 4,
    "speculative_num_draft_tokens": 8,
}
# In Llama, the stock backend's batched and single runs share most of their roundings, so they say
# little about the noise. This engine shows how far each backend is from the truth.
FINER = {"attention_backend": "triton", "dtype": "float16", "disable_cuda_graph": True}


class Case(NamedTuple):
    model: str
    fused_layers: int = 0  # Those whose write takes over RoPE.
    options: dict = {}
    stock: str | None = None  # SGLang's default.


CASES = {
    "llama": Case("llama", 6),
    "llama-triton": Case("llama", 6, stock="triton"),
    "llama-pages-mixed": Case("llama", 6, {"page_size": 16, "enable_mixed_chunk": True}),
    "llama-full-graphs": Case("llama", 6, {"cuda_graph_backend_prefill": "full"}),
    "llama-fp8": Case("llama", 6, {"kv_cache_dtype": "fp8_e4m3"}),
    "llama-tree": Case("llama", 12, TREE),
    "gpt-oss": Case("gpt-oss", options={"moe_runner_backend": "triton"}),
    "deepseek-v3": Case("deepseek-v3"),
}


def write_model(name, folder):
    import engine_models

    config = {
        "llama": engine_models.LLAMA_8B | SMALL,
        "gpt-oss": engine_models.GPT_OSS_20B | SMALL | FEWER_EXPERTS,
        "deepseek-v3": DEEPSEEK_V3 | SMALL | {"moe_layer_freq": 1},
    }[name]
    engine_models.write(config, folder)
    return str(folder)


@pytest.mark.parametrize("name", CASES)
def test_libattn_differs_from_the_stock_backend_as_that_does_from_itself(
    name, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(BENCH)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    from sglang_process import SGLangProcess

    case = CASES[name]
    model = write_model(case.model, tmp_path / "model")
    options = dict(case.options)
    if has_drafts := "speculative_algorithm" in options:
        options["speculative_draft_model_path"] = model
    engines = ExitStack()

    def start(label, **options):
        log = tmp_path / f"{name}-{label}.log"
        return engines.enter_context(SGLangProcess(log, 420, **ENGINE | options, model_path=model))

    with engines:
        ours = start("libattn", **options, attention_backend="libattn")
        stock = start("stock", **options, attention_backend=case.stock)
        precise = case.model == "llama" and start("finer", **FINER)
        for together in True, False:
            stock.send("log_probabilities", LENGTHS, STEPS, together)
        our_batch = ours.call("log_probabilities", LENGTHS, STEPS, True)
        our_singles = ours.call("log_probabilities", LENGTHS, STEPS, False)
        description = ours.call("describe")
        print(f"{name}: libattn from itself {distance(our_batch, our_singles):.5f}, {description}")
        batch, singles = stock.receive(), stock.receive()
        stock_description = stock.call("describe")
        truth = precise and precise.call("log_probabilities", LENGTHS, STEPS, True)

    noise = distance(batch, singles)
    distances = distance(our_batch, batch), distance(our_singles, singles)
    print(f"{name}: stock from itself {noise:.5f}, {stock_description}")
    print("{}: libattn from it {:.5f} batched and {:.5f} alone".format(name, *distances))
    assert description["attention"] == "libattn"
    assert description["tokens_cached"] > 0
    assert (description["drafts_accepted"] > 0) == has_drafts
    assert description["drafts_accepted"] >= 0.9 * stock_description["drafts_accepted"]
    log = (tmp_path / f"{name}-libattn.log").read_text()
    for phase in "Prefill", "Decode":
        assert re.search(f"{phase} batch.*cuda graph: True", log)
    fused = re.findall(r"fused RoPE into the cache writes of (\d+)", log)
    assert sum(map(int, fused)) == case.fused_layers

    ratio = np.mean(distances) / noise
    if truth:
        our_error, their_error = (
            np.mean([distance(run, truth) for run in runs])
            for runs in ((our_batch, our_singles), (batch, singles))
        )
        print(f"{name}: from finer, stock {their_error:.5f} and libattn {our_error:.5f}")
        assert our_error <= 1.25 * their_error
        if ratio > 1.25:
            pytest.xfail(f"as near the truth, but {ratio:.2f} times as far from the stock backend")
    assert ratio <= 1.25
