"""Measures the host time of the Python binding's calls, for each framework that is installed.

On a GPU this is the time to enqueue. On the CPU the batch has no queries, so nothing is computed.
"""

import argparse
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import libattn

# Few enough calls in a row that a GPU's queue of launches never fills.
CALLS, ROUNDS = 100, 51


def host_us(call: Callable[[], object], wait: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        wait()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


def measure(backend: libattn.Backend, name: str) -> list[float]:
    module: Any = importlib.import_module(name)
    on_gpu = backend.device_type != "cpu"
    place = {"device": "cuda"} if on_gpu and name == "torch" else {}
    tokens = 16 if on_gpu else 0  # With fewer, a mixed plan could leave out a launch.

    def tensor(values: Any) -> Any:
        return module.asarray(values, **place)

    q, out = (tensor(np.zeros((tokens, 32, 128), np.float16)) for _ in range(2))
    new = tensor(np.zeros((tokens, 8, 128), np.float16))
    cache = libattn.Cache(backend, *tensor(np.zeros((2, 64, 16, 8, 128), np.float16)))
    table, slots = tensor(np.arange(64, dtype=np.int32).reshape(8, 8)), tensor(np.arange(tokens))
    lengths = tensor(np.minimum(np.arange(9), tokens)), tensor(np.full(8, 100))
    desc: dict[str, Any] = {"q_heads": 32, "kv_heads": 8, "dim_qk": 128, "q_dtype": "f16"}
    desc |= {"page_size": 16, "causal": True, "max_requests": 8, "max_kv_len": 131072}
    decode = libattn.Plan(backend, **desc, max_tokens=16, max_query_len=1)
    mixed = libattn.Plan(backend, **desc, max_tokens=2048)
    workspace = tensor(np.empty(decode.workspace_size, np.uint8))
    decode_step, mixed_step = decode.schedule(*lengths), mixed.schedule(*lengths)
    calls: list[Callable[[], object]] = [
        lambda: decode_step.run(q, cache, table, out=out),
        lambda: mixed_step.run(q, cache, table, out=out),
        lambda: cache.write(slots, new, new),
        lambda: decode.schedule(*lengths, workspace=workspace),
    ]
    return [host_us(call, table[0, 0].item) for call in calls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    backend = libattn.Backend(parser.parse_args().device)
    print(f"Host time of one call in us, with {backend.name}")
    print(f"{'':6}{'run, decode plan':>18}{'run, mixed plan':>18}{'write':>18}{'schedule':>18}")
    for name in ("torch", "numpy" if backend.device_type == "cpu" else "cupy"):
        if importlib.util.find_spec(name):
            print(f"{name:6}", *(f"{us:18.2f}" for us in measure(backend, name)), sep="")


if __name__ == "__main__":
    main()
