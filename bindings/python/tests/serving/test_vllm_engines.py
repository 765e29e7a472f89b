"""Real vLLM engines on a GPU: libattn against the stock backend, by their answers.

Each starts two to four engines. Run the tests side by side, and find the logs under --basetemp:

    pytest -n 9 -rP --basetemp logs bindings/python/tests/serving/test_vllm_engines.py
"""

import fcntl
import importlib.metadata
import os
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from vllm_cases import CASES, CONTROLS, ENGINE, FINER, GRAPHS, STEPS
from vllm_models import config_of
from vllm_times import print_times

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


def model_options(name, request, folder, changes=None):
    if name == "smollm2":
        return {"model": request.getfixturevalue("smollm2")}
    import engine_models

    engine_models.write(config_of(name) | (changes or {}), folder)
    return {"model": str(folder), "load_format": "random"}


def distance(ours, theirs):
    """The mean difference in log-probability, over each prompt's steps until its tokens part."""
    if isinstance(ours[0], np.ndarray):  # Or in the values of each prompt's embeddings.
        return np.mean(
            [np.abs(one - other).mean() for one, other in zip(ours, theirs, strict=True)]
        )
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


def start_engines(name, request, folder, stack):
    """By their parts in the test. Each logs to `folder`."""
    from engine_process import EngineProcess

    case = CASES[name]
    options = ENGINE | {"compilation_config": GRAPHS} | case.options
    options |= model_options(case.model, request, folder / "model")
    if (drafter := options.get("speculative_config", {})).get("method") == "eagle":
        options["speculative_config"] = drafter | {"model": options["model"]}
    changes = {"ours": {"attention_backend": "CUSTOM"}, "stock": {"attention_backend": case.stock}}
    if case.finer:
        changes["finer"] = FINER | case.finer
    if case.control:
        changes["control"] = CONTROLS[case.control]
    if case.without:
        model = model_options(case.model, request, folder / "without" / "model", case.without)
        changes["without"] = FINER | changes["ours"] | model
    return {
        part: stack.enter_context(
            EngineProcess(folder / f"{name}-{part}.log", 420, **options | own)
        )
        for part, own in changes.items()
    }


def run(case, engines):
    """Each engine's answers to all prompts at once, and then, for most, to one at a time."""
    calls = {}
    for part, engine in engines.items():
        calls[part] = [
            ("embeddings", case.lengths, together)
            if case.options.get("runner") == "pooling"
            else ("log_probabilities", case.lengths, STEPS, together, case.choices, case.prefix)
            for together in ([True] if part in ("finer", "without") else [True, False])
        ]
        if case.options.get("kv_cache_dtype") == "fp8" and part != "finer":
            calls[part].insert(0, ("set_cache_scales", 0.25, 0.125, 0.5))
        for call in calls[part]:
            engine.send(*call)
    answers = {part: [engines[part].receive() for _ in sent] for part, sent in calls.items()}
    return {part: [each for each in got if each is not None] for part, got in answers.items()}


def measure(name, runs):
    """Prints the distances, and returns libattn's ratio and each engine's distance from finer."""
    case, ours, stock = CASES[name], runs["ours"], runs["stock"]
    noise = distance(*stock)
    print(f"{name}: {case.stock} from itself {noise:.5f}", end=", ")
    print(f"libattn from itself {distance(*ours):.5f}", end=", ")
    print("libattn from it {:.5f} batched and {:.5f} alone".format(*map(distance, ours, stock)))

    def ratio(part):
        return mean_distance(runs[part], stock) / noise if noise else np.inf

    errors = {}
    if case.finer:
        errors = {part: mean_distance(its, runs["finer"] * len(its)) for part, its in runs.items()}
        print(f"{name}: from finer, {case.stock} {errors['stock']:.5f}", end=" ")
        print(f"and libattn {errors['ours']:.5f}")
    if case.control:
        apart = mean_distance(runs["control"], stock)
        print(f"{name}: control {case.control} from {case.stock} {apart:.5f}", end=", ")
        print(f"a ratio of {ratio('control'):.2f}, and from finer {errors['control']:.5f}")
    if case.without:
        print(f"{name}: without its feature, from finer {errors['without']:.5f}")
    return ratio("ours"), errors


def check_drafts(name, ours, stock):
    case = CASES[name]
    method = case.options.get("speculative_config", {}).get("method")
    assert (ours["accepted"] > 0) == bool(method)
    if method:
        print(f"{name}: libattn accepted {ours['accepted']} of {ours['drafted']} drafts", end=", ")
        print(f"and {case.stock} {stock['accepted']} of {stock['drafted']}")
        assert not case.choices or ours["accepted"] < ours["drafted"]
    if method == "eagle":  # A wrong drafter changes no answer, but its drafts are refused.
        assert all(kind.startswith("libattn") for kind in ours["attention"])
        our_share, their_share = (each["accepted"] / each["drafted"] for each in (ours, stock))
        assert their_share > 0.25
        assert our_share > 0.8 * their_share


def check_what_ran(name, ours, log):
    case = CASES[name]
    assert any(kind.startswith("libattn") for kind in ours["attention"])
    assert case.graphs in ours["graphs"]
    fused = re.findall(r"fused RoPE into the cache writes of (\d+)", log)
    assert sum(map(int, fused)) == case.fused_layers
    assert sum(map(int, re.findall(r"and norms into (\d+)", log))) == case.normed_layers
    assert ours["quantised_layers"] == case.quantised_layers
    assert not case.takes_over or f"libattn serves {case.takes_over}" in log
    if case.prefix:
        print(f"{name}: each prompt found at least {ours['least_cached']} tokens in the cache")
        assert ours["least_cached"] > 0.9 * case.prefix


@pytest.mark.parametrize("name", CASES)
def test_libattn_differs_from_the_stock_backend_as_that_does_from_itself(
    name, request, tmp_path, monkeypatch, card
):
    case = CASES[name]
    monkeypatch.syspath_prepend(BENCH)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")  # So that each run rewrites the graph.
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(case.is_invariant)))
    with ExitStack() as stack:
        engines = start_engines(name, request, tmp_path, stack)
        runs = run(case, engines)
        ratio, errors = measure(name, runs)
        if case.is_timed:
            fcntl.flock(card, fcntl.LOCK_EX)
            print_times(name, {case.stock: engines["stock"], "CUSTOM": engines["ours"]})
        ours, stock = (
            engines[part].call("describe") | engines[part].call("counts")
            for part in ("ours", "stock")
        )

    check_drafts(name, ours, stock)
    check_what_ran(name, ours, (tmp_path / f"{name}-ours.log").read_text())
    if case.is_invariant:
        batch, singles = runs["ours"]
        assert batch == singles
    if case.finer:
        assert errors["ours"] <= 1.25 * errors["stock"]
        assert not case.without or errors["without"] > 2 * errors["stock"]
        if ratio > 1.25:
            pytest.xfail(f"as near the truth, but {ratio:.2f} times as far from the stock backend")
    assert ratio <= 1.25
