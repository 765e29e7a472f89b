"""Real SGLang engines on a GPU: libattn against the stock backend, by their log-probabilities.

The engines start side by side, and tests share those that they have in common. Their logs and
log-probabilities are under --basetemp:

    pytest -s --basetemp logs bindings/python/tests/serving/test_sglang_engines.py
"""

import importlib.metadata
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from test_vllm_engines import BENCH, distance
from vllm_cases import LENGTHS, STEPS
from vllm_models import DEEPSEEK_V3, FEWER_EXPERTS, SMALL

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
CHAIN = {"speculative_num_steps": 3, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4}
TREE = CHAIN | {"speculative_eagle_topk": 4, "speculative_num_draft_tokens": 8}
# The stock backend's batched and single runs may share most of their roundings, and then say
# little about the noise. This engine, which has no drafts, shows how far each is from the truth.
FINER = {"attention_backend": "triton", "dtype": "float16", "disable_cuda_graph": True}
MODEL_OPTIONS = {"gpt-oss": {"moe_runner_backend": "triton"}}


class Case(NamedTuple):
    model: str
    fused_layers: int = 0  # Those whose write takes over RoPE.
    options: dict = {}
    stock: str | None = None  # SGLang's default.
    control: str | None = None  # Another of SGLang's backends, which is measured as libattn is.
    drafts_well: bool = False  # Then a fault in the drafter's attention costs accepted drafts.

    def engines(self):
        backends = {"libattn": "libattn", "stock": self.stock}
        if self.control:
            backends["control"] = self.control
        engines = {role: self.options | {"attention_backend": b} for role, b in backends.items()}
        return engines | ({"finer": FINER} if self.model.startswith("llama") else {})


def drafts(algorithm, drafter, shape, **options):
    names = {"speculative_algorithm": algorithm, "speculative_draft_model_path": drafter}
    return names | shape | options


CASES = {
    "llama": Case("llama", 6, control="triton"),
    "llama-triton": Case("llama", 6, stock="triton"),
    "llama-fp8": Case("llama", 6, {"kv_cache_dtype": "fp8_e4m3"}, control="triton"),
    "llama-tree": Case("llama", 12, drafts("STANDALONE", "llama", TREE), drafts_well=True),
    # With so few words, even a random head and n-grams have some of their drafts accepted.
    "llama-eagle-chain": Case("llama-64", 12, drafts("EAGLE", "eagle", CHAIN), drafts_well=True),
    "llama-eagle3-paged-tree": Case("llama-64", 7, drafts("EAGLE3", "eagle3", TREE, page_size=16)),
    "llama-n-grams": Case("llama-64", 6, {"speculative_algorithm": "NGRAM"}),
    "gpt-oss": Case("gpt-oss"),
    "deepseek-v3": Case("deepseek-v3"),
    "llama-pages-mixed": Case(
        "llama", 6, {"page_size": 16, "enable_mixed_chunk": True}, control="triton"
    ),
    "llama-full-graphs": Case("llama", 6, {"cuda_graph_backend_prefill": "full"}),
}


def write_models(folder):
    import engine_models

    llama = engine_models.LLAMA_8B | SMALL
    few_words = llama | {"vocab_size": 64}
    eagle3 = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": None,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 4]},
    }
    for name, config in {
        "llama": llama,
        "llama-64": few_words,
        "eagle": few_words | {"architectures": ["LlamaForCausalLMEagle"]},
        "eagle3": few_words | eagle3,
        "gpt-oss": engine_models.GPT_OSS_20B | SMALL | FEWER_EXPERTS,
        "deepseek-v3": DEEPSEEK_V3 | SMALL | {"moe_layer_freq": 1},
    }.items():
        engine_models.write(config, folder / name)


class Run(NamedTuple):
    batch: list
    singles: list | None
    description: dict
    log: str

    def noise(self):
        return distance(self.batch, self.singles)

    def distance_from(self, other):
        singles = other.singles or other.batch
        return np.mean([distance(self.batch, other.batch), distance(self.singles, singles)])


class Engines:
    """Runs each engine once, however many tests ask for it."""

    def __init__(self, folder, threads):
        self._folder, self._threads, self._runs = folder, threads, {}

    def start(self, label, model, options):
        key = json.dumps([model, options], sort_keys=True)
        if key not in self._runs:
            self._runs[key] = self._threads.submit(self._run, label, model, options)
        return self._runs[key]

    def _run(self, label, model, options):
        from sglang_process import SGLangProcess

        settings = ENGINE | MODEL_OPTIONS.get(model, {}) | options | {"model_path": model}
        for flag in {"model_path", "speculative_draft_model_path"} & settings.keys():
            settings[flag] = str(self._folder / settings[flag])
        log = self._folder / f"{label}.log"
        with SGLangProcess(log, 420, **settings) as engine:
            batch = engine.call("log_probabilities", LENGTHS, STEPS, True)
            singles = None
            if options != FINER:
                singles = engine.call("log_probabilities", LENGTHS, STEPS, False)
            description = engine.call("describe")
        (self._folder / f"{label}.json").write_text(json.dumps([batch, singles]))
        return Run(batch, singles, description, log.read_text(errors="replace"))


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCH)
        patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        write_models(folder)
        threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        engines = Engines(folder, threads)
        # A worker of pytest-xdist does not know which of the tests it will get.
        for item in () if hasattr(request.config, "workerinput") else request.session.items:
            if item.path == request.path:
                start_case(engines, item.callspec.params["name"])
        yield engines
        threads.shutdown(cancel_futures=True)


def start_case(engines, name):
    return {
        role: engines.start(f"{name}-{role}", CASES[name].model, options)
        for role, options in CASES[name].engines().items()
    }


def report(name, what, **figures):
    print(f"{name}: {what}: {json.dumps(figures)}")


@pytest.mark.parametrize("name", CASES)
def test_libattn_differs_from_the_stock_backend_as_that_does_from_itself(name, engines):
    case, runs = CASES[name], start_case(engines, name)
    ours = runs["libattn"].result()
    report(name, "libattn", itself=ours.noise(), **ours.description)
    stock = runs["stock"].result()
    report(name, "stock", itself=stock.noise(), **stock.description)
    ratio = ours.distance_from(stock) / stock.noise()
    report(name, "libattn from stock", distance=ours.distance_from(stock), ratio=ratio)
    if has_truth := "finer" in runs or ratio > 1.25:
        truth = engines.start(f"{name}-finer", case.model, FINER).result()
        our_error, their_error = ours.distance_from(truth), stock.distance_from(truth)
        report(name, "from finer", stock=their_error, libattn=our_error)
    if case.control:
        apart = runs["control"].result().distance_from(stock)
        report(name, "control from stock", distance=apart, ratio=apart / stock.noise())

    assert ours.description["attention"] == "libattn"
    assert ours.description["tokens_cached"] > 0
    accepted = ours.description["drafts_accepted"]
    assert (accepted > 0) == ("speculative_algorithm" in case.options)
    assert not case.drafts_well or accepted >= 0.9 * stock.description["drafts_accepted"]
    for phase in "Prefill", "Decode":
        assert re.search(f"{phase} batch.*cuda graph: True", ours.log)
    fused = re.findall(r"fused RoPE into the cache writes of (\d+)", ours.log)
    assert sum(map(int, fused)) == case.fused_layers

    assert not np.isnan(ratio)
    if has_truth:
        assert our_error <= 1.25 * their_error
    if ratio > 1.25:
        pytest.xfail(f"as near the truth, but {ratio:.2f} times as far from the stock backend")
