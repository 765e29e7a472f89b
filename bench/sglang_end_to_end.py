"""Times SGLang with libattn and with its own attention backends, on Llama-3.1-8B's shapes.

The engines share one card and take turns, so they meet the same clocks and temperature.
"""

import argparse
import collections
import json
import re
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, TextIO

import engine_models
from end_to_end import record
from engine_process import EngineError
from sglang_process import SGLangProcess

Engines = dict[str, SGLangProcess]  # By backend.
Runs = dict[str, list[dict[str, float]]]  # Likewise.


class Case(NamedTuple):
    name: str
    method: str  # Of an Engine.
    args: tuple[int, ...]
    warm_up_args: tuple[int, ...]
    target: float  # libattn's speed over the best other's.


CASES = [
    Case("answer-128-2048", "answer", (128, 2048), (128, 16), 1.03),
    Case("serve-32-1000-100", "serve", (32, 96, 1000, 100), (32, 36, 1000, 16), 1.0),
]
ENGINE_OPTIONS = {
    "load_format": "dummy",
    "context_length": 4096,
    "max_total_tokens": 36864,  # No request waits for pages, and three engines fit in 80 GB.
    "max_running_requests": 32,
    # Fewer sizes than SGLang's own, which are slow to capture.
    "cuda_graph_bs_decode": [1, 2, 4, 8, 16, 24, 32],
    "cuda_graph_bs_prefill": [128, 1024, 2048],
}


def time_cases(engines: Engines, cases: list[Case], repeats: int, results: TextIO) -> None:
    for case in cases:
        for engine in engines.values():
            engine.send(case.method, 0, *case.warm_up_args)
        for engine in engines.values():
            engine.receive()
    runs: dict[Case, Runs] = {case: collections.defaultdict(list) for case in cases}
    for seed in range(1, 1 + repeats):
        for case in cases:
            for backend in list(engines)[:: 1 if seed % 2 else -1]:
                speeds = engines[backend].call(case.method, seed, *case.args)
                record(results, case=case.name, backend=backend, tokens_per_second=speeds)
                runs[case][backend].append(speeds)

    comparison = [f"{'speed-up':>9} {'target':>7}"] * ("libattn" in engines and len(engines) > 1)
    print(f"{'tokens a second':20}", *(f"{name:>10}" for name in engines), *comparison)
    for case in cases:
        print_case(case, runs[case])


def print_case(case: Case, runs: Runs) -> None:
    wholes = {backend: [run["whole"] for run in each] for backend, each in runs.items()}
    speeds = {backend: statistics.median(each) for backend, each in wholes.items()}
    cells = [f"{speed:10.1f}" for speed in speeds.values()]
    if (ours := speeds.pop("libattn", None)) and speeds:
        cells.append(f"{ours / max(speeds.values()):9.3f} {case.target:7.2f}")
    print(f"{case.name:20}", *cells)
    if case.method == "answer":
        kept = (statistics.median(run["end"] / run["start"] for run in r) for r in runs.values())
        print(f"{'  end over start':20}", *(f"{each:10.3f}" for each in kept))
    spreads = (f"{max(each) / min(each) - 1:10.2%}" for each in wholes.values())
    print(f"{'  spread of the runs':20}", *spreads, flush=True)


def profile(engines: Engines, keys: int, results: TextIO) -> None:
    for backend, engine in engines.items():
        kernels = engine.call("profile", keys)
        record(results, keys=keys, backend=backend, kernels=kernels)
        busy, idle = (sum(each[key] for each in kernels.values()) for key in ("added", "idle"))
        print(f"\nA step after {keys} tokens, {backend}: {busy:.0f} us busy, {idle:.0f} us idle")
        print(f"{'calls':>7} {'own us':>9} {'added us':>9} {'idle us':>9}  for each call")
        for name, kernel in sorted(kernels.items(), key=lambda item: -item[1]["added"]):
            times = (f"{kernel[key] / kernel['calls']:9.2f}" for key in ("own", "added", "idle"))
            label = name.removeprefix("void ")[:70]
            print(f"{kernel['calls']:7.1f}", *times, "", label, flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    backends = ["fa3", "triton", "libattn"]
    parser.add_argument("--backends", nargs="+", default=backends, metavar="NAME")
    parser.add_argument("--only", default="", type=re.compile, metavar="REGEX", help="cases to run")
    parser.add_argument(
        "--profile",
        nargs="+",
        type=int,
        default=[],
        metavar="TOKENS",
        help="also list the kernels of a decode step after so many tokens",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, help="keywords of sglang.Engine")
    parser.add_argument("--timeout", type=float, default=600, help="seconds to start, or for a run")
    parser.add_argument("--out", type=Path, required=True, help="a folder for results and logs")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def run(options: argparse.Namespace, cases: list[Case], stack: ExitStack) -> None:
    model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    engine_models.write(engine_models.LLAMA_8B, model)
    options.out.mkdir(parents=True, exist_ok=True)
    results = stack.enter_context((options.out / "sglang.jsonl").open("w"))
    settings = ENGINE_OPTIONS | {"model_path": str(model)} | options.options
    engines: Engines = {}
    for backend in options.backends:
        log = options.out / f"sglang-{backend}.log"
        engine = SGLangProcess(log, options.timeout, **settings, attention_backend=backend)
        stack.enter_context(engine)
        engines[backend] = engine
    for backend in options.backends:
        try:
            record(results, **engines[backend].call("describe"))
        except EngineError as error:
            print(f"{backend} is left out. {error}", file=sys.stderr, flush=True)
            del engines[backend]
    if not engines:
        sys.exit("No engine has started")

    time_cases(engines, cases, options.repeats, results)
    for keys in options.profile:  # Last, since launches stay slower once the profiler has run.
        profile(engines, keys, results)
    if len(engines) < len(options.backends):
        sys.exit("Not every engine has started")


def main() -> None:
    options = parse_options()
    if not (cases := [case for case in CASES if options.only.search(case.name)]):
        sys.exit("No case is left to run")
    try:
        with ExitStack() as stack:
            run(options, cases, stack)
    except EngineError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
