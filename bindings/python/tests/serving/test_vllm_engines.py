"""Real vLLM engines on a GPU: libattn against the stock backend, by their log-probabilities.

Each starts two to four engines. Run the tests side by side, and find the logs under --basetemp:

    pytest -n 9 -rP --basetemp logs bindings/python/tests/serving/test_vllm_engines.py
"""

import fcntl
import importlib.metadata
import os
import re
import statistics
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import libattn

BENCH = Path(__file__).parents[4] / "bench"
pytestmark = [
    pytest.mark.skipif(not libattn.device_count("cuda"), reason="needs a CUDA GPU to run vLLM on"),
    pytest.mark.skipif(
        "libattn" not in importlib.metadata.entry_points(group="vllm.general_plugins").names
        or not list(importlib.metadata.distributions(name="vllm")),
        reason="needs libattn installed beside vLLM: pip install '.[vllm]'",
    ),
]

LENGTHS = (1, 5, 16, 17, 100, 129, 300, 500, 1000, 1500, 2047, 3000)
LONG_LENGTHS = (*LENGTHS, 6000, 10000)  # An indexer drops most of these keys.
STEPS = 32
ENGINE = {
    "max_model_len": 4096,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 2048,
    "kv_cache_memory_bytes": 400 << 20,
    "gpu_memory_utilization": 0.02,
    "disable_log_stats": False,
}
GRAPHS = {"cudagraph_capture_sizes": [1, 4, 16, 64, 512]}

# Each model keeps its attention, and has few layers, a narrow MLP and a small vocabulary.
SMALL = {"num_hidden_layers": 6, "intermediate_size": 2048, "vocab_size": 8192}
GEMMA_LAYERS = ["sliding_attention", "sliding_attention", "full_attention"] * 2
GEMMA = {"hidden_size": 2560, "head_dim": 256, "sliding_window": 512, "layer_types": GEMMA_LAYERS}
GEMMA_3 = GEMMA | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
}
GEMMA_4 = GEMMA | {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "global_head_dim": 512,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 0,
}
QWEN_3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 2560,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 2048,
    "first_k_dense_replace": 6,
    "routed_scaling_factor": 1.0,  # An engine in fp16 divides its residuals by this.
    "num_attention_heads": 16,  # One rank's of eight.
    "num_key_value_heads": 16,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 32.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    },
}
# As vLLM reads Mistral's own format.
MISTRAL_SMALL_4 = DEEPSEEK_V3 | {
    "architectures": ["MistralLarge3ForCausalLM"],
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "q_lora_rank": 1024,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    # The model scales Q from position 8,192 on, which no prompt here reaches.
    "llama_4_scaling": {"original_max_position_embeddings": 1024, "beta": 0.1},
}
DEEPSEEK_V3_2 = DEEPSEEK_V3 | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 2048,
}
QWEN_3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 2048,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
KIMI_LINEAR = DEEPSEEK_V3 | {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "q_lora_rank": None,
    "mla_use_nope": True,
    "rope_parameters": None,
    "linear_attn_config": {
        "kda_layers": [1, 2, 4, 5],
        "full_attn_layers": [3, 6],
        "num_heads": 32,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
}
MINIMAX_M3 = {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "model_type": "minimax_m3_vl_text",
    "hidden_size": 2048,
    "dense_intermediate_size": 2048,
    "layer_types": ["full_attention"] + ["minimax_m3_sparse"] * 5,
    "mlp_layer_types": ["dense"] * 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# For the engines that are timed. vLLM compiles only the Triton kernels that they come to use.
LONG = {
    "max_model_len": 20480,
    "max_num_batched_tokens": 8192,
    "kv_cache_memory_bytes": 2 << 30,
    "kernel_config": {"enable_jit_warmup": False},
}
TIMINGS = {
    "decode, 1 x 16,384": ("decode", 1, 16384),
    "decode, 16 x 4,096": ("decode", 16, 4096),
    "prompt of 16,384": ("first_token", 16384),
}
HYBRID = LONG | {"additional_config": {"gdn_prefill_backend": "triton"}}
FEWER_EXPERTS = {
    "num_local_experts": 4,
    "intermediate_size": 1024,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
}
FP8 = {"kv_cache_dtype": "fp8", "attention_config": {"flash_attn_version": 3}}
FINER = {
    "attention_backend": "TRITON_ATTN",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 30,
    "compilation_config": {},
    "speculative_config": None,
}
FINER_MLA = {"dtype": "float16", "attention_backend": "TRITON_MLA"}
N_GRAMS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}


class Case(NamedTuple):
    model: str
    stock: str = "FLASH_ATTN"
    fused_layers: int = 6  # Those whose write takes over RoPE.
    normed_layers: int = 0  # Those whose write takes over norms too.
    options: dict = {}
    # Where the stock backend's batched and single runs share most of their roundings, they say
    # little about the noise. A run with these options then shows how far each is from the truth.
    finer: dict = {}
    takes_over: str = ""  # What libattn says that it serves, beside attention. These are timed.
    # A model that may pick only two tokens repeats itself, so some drafts are right and some wrong.
    choices: list | None = None
    control: str = ""  # Another of vLLM's backends. Its ratio is printed, and decides nothing.


CASES = {
    "llama": Case("llama"),
    "llama-fp8": Case(
        "llama",
        fused_layers=0,
        options=FP8,
        finer={"dtype": "float16", "kv_cache_dtype": "auto"},
        control="TRITON_ATTN",
    ),
    "llama-mixed-graphs": Case(
        "llama", options={"compilation_config": GRAPHS | {"cudagraph_mode": "FULL"}}
    ),
    "gpt-oss": Case("gpt-oss"),
    "gemma-3": Case("gemma-3", normed_layers=6, finer={"dtype": "float32"}, control="TRITON_ATTN"),
    "gemma-3-n-grams": Case(
        "gemma-3",
        normed_layers=6,
        options={"speculative_config": N_GRAMS},
        finer={"dtype": "float32"},
    ),
    "gemma-4": Case(
        "gemma-4", "TRITON_ATTN", fused_layers=4, normed_layers=4, finer={"dtype": "float16"}
    ),
    "qwen3": Case("qwen3", normed_layers=6, finer={"dtype": "float16"}),
    "deepseek-v3": Case("deepseek-v3", "FLASHMLA", fused_layers=0, finer=FINER_MLA),
    "mistral-small-4": Case("mistral-small-4", "TRITON_MLA", fused_layers=0, finer=FINER_MLA),
    "deepseek-v3.2": Case(
        "deepseek-v3.2",
        "FLASHMLA_SPARSE",
        fused_layers=0,
        options=LONG | {"kv_cache_dtype": "fp8_ds_mla"},
        finer={"kv_cache_dtype": "bfloat16", "attention_backend": "FLASHMLA_SPARSE"},
        takes_over="the indexer",
    ),
    "minimax-m3": Case(
        "minimax-m3", fused_layers=0, options=LONG | {"block_size": 128}, takes_over="MiniMax M3"
    ),
    "qwen3.5": Case(
        "qwen3.5",
        fused_layers=0,
        options=HYBRID,
        finer={"dtype": "float16"},
        takes_over="the linear layers",
    ),
    "qwen3.5-n-grams": Case(
        "qwen3.5",
        fused_layers=0,
        options=HYBRID | {"speculative_config": N_GRAMS},
        finer={"dtype": "float16"},
        takes_over="the linear layers",
        choices=[100, 200],
    ),
    "kimi-linear": Case(
        "kimi-linear", "FLASHMLA", fused_layers=0, options=HYBRID, takes_over="the linear layers"
    ),
    "smollm2": Case("smollm2", fused_layers=30, finer={"dtype": "float32"}, control="TRITON_ATTN"),
}


def model_options(name, request, folder):
    if name == "smollm2":
        return {"model": request.getfixturevalue("smollm2")}
    import engine_models

    config = {
        "llama": engine_models.LLAMA_8B | SMALL,
        "gpt-oss": engine_models.GPT_OSS_20B | SMALL | FEWER_EXPERTS,
        "gemma-3": GEMMA_3 | SMALL,
        "gemma-4": GEMMA_4 | SMALL,
        "qwen3": QWEN_3 | SMALL,
        "deepseek-v3": DEEPSEEK_V3 | SMALL,
        "mistral-small-4": MISTRAL_SMALL_4 | SMALL,
        "deepseek-v3.2": DEEPSEEK_V3_2 | SMALL,
        "minimax-m3": MINIMAX_M3 | SMALL,
        "qwen3.5": QWEN_3_5 | SMALL,
        "kimi-linear": KIMI_LINEAR | SMALL,
    }[name]
    engine_models.write(config, folder)
    return {"model": str(folder), "load_format": "random"}


def distance(ours, theirs):
    """The mean difference in log-probability, over each prompt's steps until its tokens part."""
    differences = []
    for our_steps, their_steps in zip(ours, theirs, strict=True):
        for (token, likeliest), (other, others) in zip(our_steps, their_steps, strict=True):
            shared = likeliest.keys() & others.keys()
            assert shared, "the 20 likeliest tokens have none in common"
            differences += [abs(likeliest[each] - others[each]) for each in shared]
            if token != other:
                break
    return np.mean(differences)


def mean_distance(runs, others):
    return np.mean([distance(*pair) for pair in zip(runs, others, strict=True)])


@pytest.fixture
def card(tmp_path_factory):
    """A lock that the tests share, until one needs the card to itself."""
    folder = os.open(tmp_path_factory.getbasetemp().parent, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_SH)
    yield folder
    os.close(folder)


def print_times(name, engines):
    """So few layers may wait for the host, and so the time of the kernels is given too."""
    for title, (method, *args) in TIMINGS.items():
        for backend, engine in engines.items():
            _, *speeds = (engine.call(method, seed, *args) for seed in range(4))
            print(f"{name}: {title}: {backend} {statistics.median(speeds):.0f} tokens/s")
    # Last, since launches stay slower once the profiler has run.
    for title, (method, *args) in TIMINGS.items():
        for backend, engine in engines.items():
            kernels = engine.call("profile", method, 4, *args)
            busy = sum(kernel["added"] for kernel in kernels.values()) / 1e3
            print(f"{name}: {title}: {backend} kernels {busy:.2f} ms")
            for label, kernel in sorted(kernels.items(), key=lambda item: -item[1]["added"])[:12]:
                mean = kernel["added"] / kernel["calls"]
                print(f"{kernel['calls']:9.0f} x {mean:8.2f} us  {label[:90]}")


@pytest.mark.parametrize("name", CASES)
def test_libattn_differs_from_the_stock_backend_as_that_does_from_itself(
    name, request, tmp_path, monkeypatch, card
):
    monkeypatch.syspath_prepend(BENCH)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")  # So that each run rewrites the graph.
    from engine_process import EngineProcess

    case = CASES[name]
    options = ENGINE | {"compilation_config": GRAPHS} | case.options
    options |= model_options(case.model, request, tmp_path / "model")
    engines, lengths = ExitStack(), LONG_LENGTHS if case.takes_over else LENGTHS
    together, alone = (
        ("log_probabilities", lengths, STEPS, each, case.choices) for each in (True, False)
    )

    def start(label, **changes):
        log = tmp_path / f"{name}-{label}.log"
        return engines.enter_context(EngineProcess(log, 420, **options | changes))

    with engines:
        ours, stock = (start(each, attention_backend=each) for each in ("CUSTOM", case.stock))
        precise = case.finer and start("finer", **FINER | case.finer)
        control = case.control and start("control", attention_backend=case.control)
        scales = [("set_cache_scales", 0.25, 0.125, 0.5)] * (options.get("kv_cache_dtype") == "fp8")
        control_calls = [*scales, together, alone] if control else []
        for call in control_calls:
            control.send(*call)
        if precise:
            precise.send(*together)
        for call in scales:
            ours.call(*call)
            stock.call(*call)
        stock.send(*together)
        stock.send(*alone)
        our_batch, our_singles = ours.call(*together), ours.call(*alone)
        description = ours.call("describe")
        accepted = ours.call("counter", "vllm:spec_decode_num_accepted_tokens")
        drafted = ours.call("counter", "vllm:spec_decode_num_draft_tokens")
        batch, singles = stock.receive(), stock.receive()
        noise = distance(batch, singles)
        distances = distance(our_batch, batch), distance(our_singles, singles)
        print(f"{name}: {case.stock} from itself {noise:.5f}", end=", ")
        print(f"libattn from itself {distance(our_batch, our_singles):.5f}", end=", ")
        print("libattn from it {:.5f} batched and {:.5f} alone".format(*distances))
        if truth := precise and precise.receive():
            our_error, their_error = (
                mean_distance(runs, (truth, truth))
                for runs in ((our_batch, our_singles), (batch, singles))
            )
            print(f"{name}: from finer, {case.stock} {their_error:.5f} and libattn {our_error:.5f}")
        if control:
            *_, other_batch, other_singles = (control.receive() for _ in control_calls)
            apart = mean_distance((other_batch, other_singles), (batch, singles))
            error = mean_distance((other_batch, other_singles), (truth, truth))
            print(f"{name}: control {case.control} from {case.stock} {apart:.5f}", end=", ")
            print(f"a ratio of {apart / noise:.2f}, and from finer {error:.5f}")
        if drafted:
            print(f"{name}: libattn accepted {accepted} of {drafted} drafts")
        elif case.takes_over:
            fcntl.flock(card, fcntl.LOCK_EX)
            print_times(name, {case.stock: stock, "CUSTOM": ours})
            ours.call("describe")

    assert any(kind.startswith("libattn") for kind in description["attention"])
    assert "FULL" in description["graphs"]
    assert (accepted > 0) == ("speculative_config" in options)
    assert not case.choices or accepted < drafted
    log = (tmp_path / f"{name}-CUSTOM.log").read_text()
    fused = re.findall(r"fused RoPE into the cache writes of (\d+)", log)
    assert sum(map(int, fused)) == case.fused_layers
    assert sum(map(int, re.findall(r"and norms into (\d+)", log))) == case.normed_layers
    assert not case.takes_over or f"libattn serves {case.takes_over}" in log

    ratio = np.mean(distances) / noise
    if truth:
        assert our_error <= 1.25 * their_error
        if ratio > 1.25:
            pytest.xfail(f"as near the truth, but {ratio:.2f} times as far from the stock backend")
    assert ratio <= 1.25
