"""Times SGLang with libattn and with its own attention backends, on Llama-3.1-8B's shapes.

The engines share one card and take turns, so they meet the same clocks and temperature.
"""

import argparse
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


class Case(NamedTuple):
    name: str
    method: str  # Of an Engine.
    args: tuple[int, ...]  # The last is the tokens of an answer.
    target: float  # libattn's speed over the best other's.


CASES = [
    Case("answer-128-2048", "answer", (128, 2048), 1.03),
    Case("serve-32-1000-100", "serve", (32, 1000, 100), 1.0),
]
WARM_UP_TOKENS = 16
ENGINE_OPTIONS = {
    "load_format": "dummy",
    "context_length": 4096,
    "max_total_tokens": 36864,  # No request waits for pages, and three engines fit in 80 GB.
    "max_running_requests": 32,
    # Fewer sizes than SGLang's own, which are slow to capture.
    "cuda_graph_bs_decode": [1, 2, 4, 8, 16, 24, 32],
    "cuda_graph_bs_prefill": [128, 1024, 2048],
}


def time_case(engines: Engines, case: Case, repeats: int, results: TextIO) -> None:
    for engine in engines.values():
        engine.send(case.method, 0, *case.args[:-1], WARM_UP_TOKENS)
    for engine in engines.values():
        engine.receive()
    runs: dict[str, list[dict[str, float]]] = {backend: [] for backend in engines}
    for seed in range(1, 1 + repeats):
        for backend in list(engines)[:: 1 if seed % 2 else -1]:
            runs[backend].append(engines[backend].call(case.method, seed, *case.args))
    record(results, case=case.name, target=case.target, tokens_per_second=runs)

    speeds = {
        backend: statistics.median(run["whole"] for run in each) for backend, each in runs.items()
    }
    cells = [f"{speed:10.1f}" for speed in speeds.values()]
    if (ours := speeds.pop("libattn", None)) and speeds:
        cells.append(f"{ours / max(speeds.values()):9.3f} {case.target:7.2f}")
    print(f"{case.name:20}", *cells, flush=True)
    if case.method == "answer":
        kept = (statistics.median(run["end"] / run["start"] for run in r) for r in runs.values())
        print(f"{'  end over start':20}", *(f"{each:10.3f}" for each in kept), flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    backends = ["fa3", "triton", "libattn"]
    parser.add_argument("--backends", nargs="+", default=backends, metavar="NAME")
    parser.add_argument("--only", default="", type=re.compile, metavar="REGEX", help="cases to run")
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

    comparison = [f"{'speed-up':>9} {'target':>7}"] * ("libattn" in engines and len(engines) > 1)
    print(f"{'tokens a second':20}", *(f"{name:>10}" for name in engines), *comparison)
    for case in cases:
        time_case(engines, case, options.repeats, results)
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
