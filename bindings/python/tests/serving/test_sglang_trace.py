"""The benchmark's reading of a profile, which has a prompt's launches before its decode steps."""

import gzip
import json

import pytest
from test_vllm_engines import BENCH


def write_trace(path, launches):
    """Each launch is its kernels' names, starts and durations."""
    events = [{"ph": "M", "name": "process_name"}] + [
        {"cat": "kernel", "name": name, "ts": start, "dur": time, "args": {"correlation": launch}}
        for launch, kernels in enumerate(launches)
        for name, start, time in kernels
    ]
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": events[::-1]}).encode()))
    return path


def test_a_step_has_its_graph_and_what_comes_before_the_next(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    from sglang_trace import decode_step

    launches = [[("prefill", 0, 90)]]
    for at in range(100, 600, 100):
        graph = [("product", at, 40), ("attention", at + 30, 20), ("product", at + 55, 40)]
        launches += [graph, [("argmax", at + 96, 2)]]
    assert decode_step(write_trace(tmp_path / "trace", launches)) == {
        "product": {"calls": 2, "own": 80, "added": 80, "idle": 7},
        "attention": {"calls": 1, "own": 20, "added": 10, "idle": 0},
        "argmax": {"calls": 1, "own": 2, "added": 2, "idle": 1},
    }
    with pytest.raises(ValueError, match="too few replays"):
        decode_step(write_trace(tmp_path / "trace", launches[::2]))
