"""Times vLLM with libattn and with another attention backend, at a model's full size.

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
from typing import Any, NamedTuple, TextIO

import engine_models
from engine_process import EngineError, EngineProcess

Engines = dict[str, EngineProcess]  # By backend.


class Case(NamedTuple):
    name: str
    method: str  # Of an Engine.
    args: tuple[int, ...]
    cache_gib: float  # The least with which no request waits for pages.
    target: float = 1.0  # libattn's speed over FLASH_ATTN's.


CASES = {
    "llama-8b": [
        Case("decode-b1-200", "decode", (1, 200), 5, 1.03),
        Case("decode-b1-750", "decode", (1, 750), 5),
        Case("decode-b1-2000", "decode", (1, 2000), 5, 1.03),
        Case("decode-b1-32000", "decode", (1, 32000), 5, 1.03),
        Case("decode-b64-4096", "decode", (64, 4096), 34, 1.05),
        Case("first-token-32768", "first_token", (32768,), 5, 1.06),
        Case("serve-32-1000-100", "serve", (32, 1000, 100), 5),
    ],
    "gpt-oss-20b": [
        Case("decode-b1-2000", "decode", (1, 2000), 2, 1.04),
        Case("decode-b1-32000", "decode", (1, 32000), 2, 1.04),
        Case("decode-b64-4096", "decode", (64, 4096), 14),
        Case("first-token-32768", "first_token", (32768,), 2),
        Case("serve-128-1000-100", "serve", (128, 1000, 100), 8, 1.06),
    ],
}
ENGINE_GIB = 20  # Either model's weights, activations and graphs.
ENGINE_OPTIONS = {
    "load_format": "random",
    "max_model_len": 34816,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,  # As `vllm serve` has on an H100.
    "gpu_memory_utilization": 0.2,  # The cache's size is given, so this is only a check.
    # Fewer sizes than vLLM's own, which take a minute to capture.
    "compilation_config": {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 64, 96, 128, 256, 512]},
}


def record(file: TextIO, **fields: Any) -> None:
    print(json.dumps(fields), file=file, flush=True)


def time_case(engines: Engines, case: Case, repeats: int, results: TextIO) -> None:
    runs: dict[str, list[float]] = {backend: [] for backend in engines}
    for seed in range(1 + repeats):
        for backend in list(engines)[:: -1 if seed % 2 else 1]:
            speed = engines[backend].call(case.method, seed, *case.args)
            runs[backend] += [round(speed, 2)] * (seed > 0)  # The first only warms up.
    speeds = [statistics.median(each) for each in runs.values()]
    cells = [f"{speed:12.1f}" for speed in speeds]
    if len(speeds) == 2:
        cells.append(f"{speeds[1] / speeds[0]:9.3f} {case.target:7.2f}")
    print(f"{case.name:20}", *cells)
    spreads = (f"{max(each) / min(each) - 1:12.2%}" for each in runs.values())
    print(f"{'  spread of the runs':20}", *spreads, flush=True)
    record(results, case=case.name, target=case.target, tokens_per_second=runs)


def profile_case(engines: Engines, case: Case, results: TextIO) -> None:
    for backend, engine in engines.items():
        kernels = engine.call("profile", case.method, 1000, *case.args)
        record(results, case=case.name, backend=backend, kernels=kernels)
        busy, idle = (sum(each[key] for each in kernels.values()) for key in ("added", "idle"))
        print(f"\n{case.name}, {backend}: {busy / 1e3:.1f} ms busy, {idle / 1e3:.1f} ms idle")
        print(f"{'calls':>7} {'own us':>9} {'added us':>9} {'idle us':>9}  for each call")
        for name, kernel in sorted(kernels.items(), key=lambda item: -item[1]["added"])[:16]:
            times = (f"{kernel[key] / kernel['calls']:9.2f}" for key in ("own", "added", "idle"))
            print(
                f"{kernel['calls']:7.0f}", *times, "", name.removeprefix("void ")[:70], flush=True
            )


def cases_that_fit(cases: list[Case], engines: int) -> list[Case]:
    import torch

    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA GPU, and a CUDA build of PyTorch")
    room = torch.cuda.get_device_properties(0).total_memory / 2**30 / engines - ENGINE_GIB
    for case in cases:
        if case.cache_gib > room:
            print(f"{case.name} is left out: {engines} caches of {case.cache_gib} GiB do not fit.")
    return [case for case in cases if case.cache_gib <= room]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-8b", choices=CASES)
    parser.add_argument("--backends", nargs="+", default=["FLASH_ATTN", "CUSTOM"], metavar="NAME")
    parser.add_argument("--only", default="", type=re.compile, metavar="REGEX", help="cases to run")
    parser.add_argument(
        "--profile", type=re.compile, metavar="REGEX", help="cases whose kernels to time as well"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, help="keywords of vllm.LLM")
    parser.add_argument("--timeout", type=float, default=600, help="seconds to start, or for a run")
    parser.add_argument("--out", type=Path, required=True, help="a folder for results and logs")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def run(options: argparse.Namespace, cases: list[Case], stack: ExitStack) -> None:
    model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    engine_models.write(engine_models.MODELS[options.model], model)
    options.out.mkdir(parents=True, exist_ok=True)
    results = stack.enter_context((options.out / f"{options.model}.jsonl").open("w"))
    cache_bytes = int(max(case.cache_gib for case in cases) * 2**30)
    settings = ENGINE_OPTIONS | {"model": str(model), "kv_cache_memory_bytes": cache_bytes}
    engines: Engines = {}
    for backend in options.backends:
        log = options.out / f"{options.model}-{backend}.log"
        keywords = settings | options.options | {"attention_backend": backend}
        engines[backend] = stack.enter_context(EngineProcess(log, options.timeout, **keywords))
    for backend, engine in engines.items():
        description = engine.call("describe")
        print(f"{backend}: {description}", flush=True)
        record(results, backend=backend, **description)

    comparison = [f"{'speed-up':>9} {'target':>7}"] * (len(engines) == 2)
    print(f"{'tokens a second':20}", *(f"{name:>12}" for name in engines), *comparison)
    for case in cases:
        time_case(engines, case, options.repeats, results)
    for case in cases:  # Last, since launches stay slower once the profiler has run.
        if options.profile and options.profile.search(case.name):
            profile_case(engines, case, results)
    for engine in engines.values():
        engine.call("describe")


def main() -> None:
    options = parse_options()
    cases = [case for case in CASES[options.model] if options.only.search(case.name)]
    if not (cases := cases and cases_that_fit(cases, len(options.backends))):
        sys.exit("No case is left to run")
    try:
        with ExitStack() as stack:
            run(options, cases, stack)
    except EngineError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
