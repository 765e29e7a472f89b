"""Reads the kernels of a decode step from a trace that SGLang's profiler wrote."""

import collections
import gzip
import json
from pathlib import Path

_ON_THE_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")


def decode_step(trace: Path) -> dict[str, dict[str, float]]:
    """For each kernel: its calls and its times in us, in the mean step.

    `own` is from its start to its end. `added` leaves out what overlaps earlier kernels, and
    `idle` is the gap before it, so that those two add up to the step.
    """
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    runs = sorted(
        (event["ts"], event["ts"] + event["dur"], event["name"], event["args"]["correlation"])
        for event in events
        if event.get("cat") in _ON_THE_DEVICE
    )
    # A graph's kernels share a launch, and a prompt's graphs are in pieces or come first.
    launches = collections.defaultdict(list)
    for index, (*_, launch) in enumerate(runs):
        launches[launch].append(index)
    largest = max(map(len, launches.values()), default=0)
    steps = [each[0] for each in launches.values() if 2 * len(each) > largest > 1][2:]
    if len(steps) < 2:
        raise ValueError(f"{trace} has too few replays of a graph")

    kernels: dict[str, dict[str, float]] = {}
    busy_until, share = max(end for _, end, *_ in runs[: steps[0]]), 1 / (len(steps) - 1)
    for start, end, name, _ in runs[steps[0] : steps[-1]]:
        kernel = kernels.setdefault(name, collections.defaultdict(float))
        kernel["calls"] += share
        kernel["own"] += (end - start) * share
        kernel["added"] += max(end - max(start, busy_until), 0) * share
        kernel["idle"] += max(start - busy_until, 0) * share
        busy_until = max(busy_until, end)
    return kernels
