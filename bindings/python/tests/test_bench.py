"""The parts of the benchmark scripts that need no GPU."""

import csv
import importlib
import json
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[3] / "bench"
TARGETS = list(csv.DictReader((BENCH / "targets.csv").read_text().splitlines()))


@pytest.fixture
def load(monkeypatch):
    def load(name, needs):
        pytest.importorskip(needs)
        monkeypatch.syspath_prepend(BENCH)
        return importlib.import_module(name)

    return load


def test_cudnn_takes_the_rows_that_it_has_recorded_times_for(load):
    peers = load("peers", "torch")
    works = {
        row["name"]: peers.Workload(row)
        for row in json.loads((BENCH / "workloads.json").read_text())
    }
    taken = {name for name, work in works.items() if work.is_plain and peers.cudnn(work)}
    assert taken == {row["workload"] for row in TARGETS if row["cudnn_unpaged_us"]}


@pytest.mark.parametrize(
    "row",
    [
        {"requests": [[3, 1, 50]]},
        {"requests": [[2, 9, 9]]},
        {"requests": [[2, 4, 9]], "causal": False},
    ],
)
def test_the_check_of_a_peer_tells_right_from_wrong(load, row):
    peers = load("peers", "torch")
    work = peers.Workload({"q_heads": 4, "kv_heads": 2, "dim_qk": 64, **row})
    layer = work.random_layer("cpu")
    out = peers.cudnn(work)(*layer)()
    assert work.error(*layer, out) < 5e-3 < 0.5 < work.error(*layer, out.flip(0))


def test_the_chart_shows_wins_losses_and_gaps(load, tmp_path):
    chart = load("chart", "matplotlib")
    rows = [
        {
            "gpu": "h100",
            "workload": target["workload"],
            "us": factor and str(float(target["best_us"]) / factor),
        }
        for target, factor in zip(TARGETS, (2, 0.8, ""), strict=False)
    ]
    chart.draw(rows, tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text()
    for label in ("2.00x", "0.80x", "no result", "1.26x in geometric mean over 2 workloads"):
        assert label in text
    with pytest.raises(SystemExit, match="one card"):
        chart.draw([{**row, "gpu": "CPU"} for row in rows], tmp_path / "chart.svg")
