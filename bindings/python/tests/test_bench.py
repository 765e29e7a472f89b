"""The benchmark scripts, with the CPU in place of a GPU."""

import csv
import dataclasses
import importlib
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
BENCH = ROOT / "bench"
TARGETS = list(csv.DictReader((BENCH / "targets.csv").read_text().splitlines()))
H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
SMALL = {"name": "a", "q_heads": 4, "kv_heads": 2, "dim_qk": 64, "page": 16}

# compare.py, with a clock that says 5 us, and a peer that goes wrong as each row's name says.
ON_THE_CPU = f"""
import os, time, torch, compare, peers, timing
compare.DEVICE = "cpu"
torch.cuda.is_available, torch.cuda.synchronize = lambda: True, lambda: None
torch.cuda.get_device_name = lambda device: "{H100}"
timing.layers_for, timing.in_model_us = lambda work: 2, lambda run, layers: (5.0, run(0))
def peer(x):
    if x.work.name == "exits": os._exit(1)
    if x.work.name == "raises": raise RuntimeError("no kernel")
    return (lambda i: x.out[i]) if x.work.name == "idles" else peers.libattn(x)
peers.LIBRARIES["cudnn"] = peer
compare.main()
"""


@pytest.fixture
def load(monkeypatch):
    def load(name, needs="csv"):
        pytest.importorskip(needs)
        monkeypatch.syspath_prepend(BENCH)
        return importlib.import_module(name)

    return load


@pytest.fixture
def judge(load):
    works = {work.name: work for work in load("workload").standard_workloads()}
    return lambda name, device, **times: load("results").judged(works[name], device, times)


def test_floors_and_peers_are_the_published_ones(load, judge):
    peers = load("peers", "torch")
    for work, target in zip(load("workload").standard_workloads(), TARGETS, strict=True):
        assert target["floor_us"] in ("", judge(work.name, H100)["floor_us"])
        serving = {peer for peer in load("results").PEERS if peers.serves(peer, work)}
        assert target["best_peer"] in (serving or {""}), work.name


def test_a_row_is_judged_by_its_ratio(judge):
    name = "decode-b64-4k"  # Its target is 1.027x, and its floor on an H200 is 237.9 us.
    assert judge(name, H100, us="1000", fa3_us="1007", cudnn_us="900")["met"] == "yes"
    assert judge(name, H100, us="1000", fa3_us="1006")["met"] == "no"
    assert judge(name, H100, fa3_us="1006")["met"] == "no"
    assert judge(name, H100, us="1", cudnn_us="900")["met"] == ""
    assert judge(name, H200, us="245", fa3_us="245")["target_speedup"] == "0.999"
    assert judge("embed-short", H100, us="1", fa3_us="9", cudnn_us="8")["best_peer"] == "cudnn"
    verdicts = [judge("shared-prefix-b64", H100, us=us)["met"] for us in ("96.8", "97")]
    assert verdicts == ["yes", "no"] and judge("shared-prefix-b64", H200, us="1")["met"] == ""


@pytest.mark.parametrize(
    "row",
    [
        {"requests": [[2, 1, 90], [1, 40, 70]], "window": 24, "sinks": True, "softcap": 1.5},
        {"requests": [[2, 4, 9]], "page": 0, "causal": False},
        {"requests": [[2, 4, 200], [1, 1, 20]], "topk_blocks": 3, "kv_dtype": "e4m3"},
        {"requests": [[3, 1, 150]], "shared_prefix": 128},
        {"requests": [[2, 2, 70]], "mla": True, "kv_heads": 1, "dim_qk": 576, "dim_v": 512},
    ],
)
def test_the_check_tells_right_from_wrong(load, row):
    inputs = load("inputs", "torch").Inputs(load("workload").Workload.parse(SMALL | row), 2, "cpu")
    run = load("peers").libattn(inputs)
    assert inputs.error(run(0)) < 5e-3 < 0.5 < inputs.error(run(1))
    assert math.isnan(inputs.error(inputs.out[0].fill_(math.nan)))


@pytest.mark.parametrize("row", [{"requests": [[3, 1, 50]]}, {"requests": [[2, 9, 9]], "page": 0}])
def test_cudnn_is_given_the_same_problem(load, monkeypatch, row):
    peers = load("peers", "torch")
    choose = peers.sdpa_kernel
    monkeypatch.setattr(peers, "sdpa_kernel", lambda _: choose(peers.SDPBackend.MATH))
    inputs = load("inputs").Inputs(load("workload").Workload.parse(SMALL | row), 1, "cpu")
    assert inputs.error(peers.cudnn(inputs)(0)) < 5e-3


def test_the_time_is_what_the_calls_add(load, monkeypatch):
    timing, graphs = load("timing", "torch"), []

    def capture(call, count):
        """A layer takes 60 us, a call 7, and starting a graph 11."""
        graphs.append(11 + 60 * count)
        for index in range(count):
            call(index)
        return graphs[-1]

    def run(layer):
        graphs[-1] += 7
        return f"output {layer}"

    monkeypatch.setattr(timing, "_capture", capture)
    monkeypatch.setattr(timing, "_replay_us", float)
    monkeypatch.setattr(timing, "_median_us", lambda *times: times)
    assert timing.in_model_us(run, 32) == timing.in_model_us(run, 32) == (7, "output 0")
    assert len(graphs) == 6 and graphs[1] >= 3000


def test_a_run_outlives_its_peers(load, tmp_path):
    results = load("results")
    pytest.importorskip("torch")
    names, rows, written = ["exits", "raises", "idles", "=1+1"], tmp_path / "r", tmp_path / "w"
    small = SMALL | {"page": 0, "requests": [[2, 9, 9]]}
    rows.write_text("\ufeff" + json.dumps([small | {"name": name} for name in names]))
    command = [sys.executable, "-c", ON_THE_CPU, "--workloads", rows, "--csv", written]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(BENCH), *sys.path])}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.stderr.endswith("A library failed on exits, raises, idles\n")
    assert "Traceback" not in done.stderr
    assert "1.00x the best peer's speed in geometric mean over 1 rows" in done.stdout
    assert ",'=1+1," in written.read_text()
    assert [(r["workload"], r["us"], r["message"]) for r in results.read_rows(written)] == [
        ("exits", "5.00", "cudnn: its process ended"),
        ("raises", "5.00", "cudnn: no kernel"),
        ("idles", "5.00", "cudnn: its error is nan, so its time does not count"),
        ("=1+1", "5.00", ""),
    ]


def test_the_chart_and_the_table_show_wins_losses_and_gaps(load, judge, tmp_path):
    chart = load("chart", "matplotlib")
    times = zip(TARGETS, ("4", "10", ""), strict=False)
    rows = [judge(target["workload"], H100, us=us, fa3_us="8") for target, us in times]
    chart.draw(rows, tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text()
    for label in ("2.00x", "0.80x", "no result", "1.26x in geometric mean over 2 workloads"):
        assert label in text
    assert "| `decode-b1-2k` | 10 | 4.2 | FA3 | 8 | **0.80x** | 1.41x | no |" in chart.table(rows)
    with pytest.raises(SystemExit, match="one card"):
        chart.draw([rows[0], rows[1] | {"gpu": "h200"}], tmp_path / "chart.svg")


@pytest.fixture
def outs(load, monkeypatch):
    """Timing runs the last layer once and says 5 us. These are its outputs."""
    outputs = []

    def run_once(run, layers):
        outputs.append(run(layers - 1))
        return 5.0, outputs[-1]

    monkeypatch.setattr(load("timing", "torch"), "in_model_us", run_once)
    return outputs


def test_each_kind_of_recur_row_runs(load, monkeypatch, cpu, outs):
    script = load("recur_time", "torch")
    monkeypatch.setattr(script, "V_HEADS", 2)
    for row in script.ROWS:
        small = dataclasses.replace(row, requests=2, tokens=min(row.tokens, 4))
        assert script.recur_us(cpu, small) == 5.0 and outs.pop().any()


def test_each_kind_of_sparse_mla_row_runs(load, cpu, outs):
    script = load("sparse_mla_time", "torch")
    for row in {row.get("row_format"): row for row in script.ROWS}.values():
        small = row | {"q_heads": 2, "topk_blocks": 8, "requests": [[2, 2, 256]]}
        assert script.sparse_us(cpu, small) == 5.0 and outs.pop().any()
