"""The benchmark scripts, with the CPU in place of a GPU."""

import csv
import dataclasses
import importlib
import json
import math
import os
import runpy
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
import os, time, torch, compare, peers, timing, vllm_package
compare.DEVICE, vllm_package.folder = "cpu", lambda: None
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
def standard(load):
    return load("workload").workloads_of(BENCH / "workloads.json")


@pytest.fixture
def large_heads(load):
    return load("workload").workloads_of(BENCH / "large-heads.json")


@pytest.fixture
def judge(load, standard, large_heads):
    works = {work.name: work for work in standard + large_heads}
    return lambda name, device, **times: load("results").judged(works[name], device, times)


def test_floors_and_peers_are_the_published_ones(load, judge, standard):
    peers = load("peers", "torch")
    for work, target in zip(standard, TARGETS, strict=True):
        assert target["floor_us"] in ("", judge(work.name, H100)["floor_us"])
        serving = {peer for peer in load("results").PEERS if peers.serves(peer, work)}
        assert target["best_peer"] in (serving - {"triton"} or {""}), work.name


def test_no_peer_is_asked_for_a_head_size_that_it_lacks(load, large_heads):
    peers = load("peers", "torch")
    serving = {name for name in peers.LIBRARIES for work in large_heads if peers.serves(name, work)}
    assert serving == {"libattn", "triton"}


def test_each_operations_target_has_a_script(load, standard, large_heads):
    peers = load("peers", "torch")
    names = {work.name for work in standard + large_heads if peers.serves("triton", work)}
    names |= {row.name for script in ("select_time", "recur_time") for row in load(script).ROWS}
    targets = load("results").operation_targets().keys()
    assert names <= targets <= names | {row["name"] for row in load("sparse_mla_time").ROWS}


def test_triton_judges_its_rows_and_stays_out_of_the_others_mean(load, judge):
    blocks = judge("sparse-prefill-2k", H100, us="100", triton_us="390")
    heads = judge("dim512-prefill-8k", H100, us="1000", triton_us="6000")
    assert (blocks["target_speedup"], blocks["met"]) == ("4.040", "no")
    assert (heads["target_speedup"], heads["met"]) == ("5.950", "yes")
    assert judge("sparse-prefill-2k", H100, us="100")["met"] == "yes"
    assert judge("dim512-prefill-8k", H100, us="1000")["met"] == ""
    summary = load("results").summary
    assert summary([heads]).startswith("6.00x")
    assert summary([blocks, judge("decode-b1-2k", H100, us="4", fa3_us="8")]).startswith("2.00x")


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
    assert "Triton is skipped: vLLM is not installed" in done.stdout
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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["a$b_$^c", "$x$", "a\u2028b"])
def test_a_name_stays_text(load, judge, tmp_path, name):
    chart, results = load("chart", "matplotlib"), load("results")
    row = judge("decode-b1-2k", H100, us="4", fa3_us="8") | {"workload": name, "gpu": "$_$"}
    (tmp_path / "r").write_text(",".join(row) + "\n" + ",".join(row.values()), "utf-8")
    assert results.read_rows(tmp_path / "r") == [row]
    chart.draw([row], tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text("utf-8")
    assert name in text and "Oblique" not in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpu,workload,us,met\nh100,a,1", "line 2 is cut short"),
        ('gpu,workload,us\nh100,"a\n', "line 2 is cut short"),
        ("gpu,workload,us\nh100,a,1,5\n", "line 2 has more cells"),
        ("gpu,workload,us\n\nh100,a,fast\n", "line 3: us is 'fast', but must be a positive"),
        ("gpu,workload,us\nh100,a,0\n", "us is '0'"),
        ("gpu,workload,us,cudnn_us\nh100,a,1,nan\n", "cudnn_us is 'nan'"),
        ("gpu,workload,us,target_speedup\nh100,a,1,2x\n", "target_speedup is '2x'"),
        ("gpu,workload,us,best_peer,best_us\nh100,a,1,,2\n", "best_peer is ''"),
        ("gpu;workload;us\nh100;a;1,5\n", "has semicolons between its cells"),
        ('"gpu"\t"workload"\t"us"\n', "has tabs between its cells"),
        ("", "has no column 'gpu'"),
    ],
)
def test_a_bad_csv_is_refused_with_its_cause(load, tmp_path, text, message):
    (tmp_path / "r").write_text(text)
    with pytest.raises(SystemExit, match=message):
        load("results").read_rows(tmp_path / "r")


def test_a_spreadsheets_csv_is_read(load, tmp_path):
    (tmp_path / "r").write_bytes(b'gpu,workload,us\r\nh100,"a;\r\nb",1,\r\n,,\r\nh100,c\r\n')
    rows = load("results").read_rows(tmp_path / "r")
    assert [(row["workload"], row["us"]) for row in rows] == [("a;\r\nb", "1"), ("c", "")]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("chart.py in.svg --chart in.svg", "--chart would overwrite in.svg"),
        ("chart.py in.svg --chart hard.svg", "--chart would overwrite in.svg"),
        ("chart.py in.svg --chart no/x.svg", "--chart: cannot write no/x.svg: No such file"),
        ("chart.py in.svg --chart x.txt", "must end in an image's suffix"),
        ("chart.py in.svg --chart x", "must end in an image's suffix"),
        ("compare.py --csv no/x.csv", "--csv: cannot write no/x.csv: No such file"),
        ("compare.py --csv .", "--csv: cannot write .: Is a directory"),
        ("compare.py --csv in.svg --chart no/x.svg", "--chart: cannot write no/x.svg"),
        ("compare.py --csv x.svg --chart x.svg", "--chart would overwrite x.svg"),
        ("compare.py --workloads in.svg --csv hard.svg", "--csv would overwrite in.svg"),
        ("compare.py --workloads in.svg --chart in.svg", "--chart would overwrite in.svg"),
    ],
)
def test_a_bad_output_is_refused_first(load, monkeypatch, capsys, tmp_path, command, message):
    load("chart", "matplotlib")
    load("compare", "torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", command.split())
    Path("in.svg").write_text("kept")
    os.link("in.svg", "hard.svg")
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(BENCH / sys.argv[0]), run_name="__main__")
    assert message in capsys.readouterr().err
    files = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert files == {"in.svg": "kept", "hard.svg": "kept"}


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


def test_a_peer_is_timed_skipped_or_reported(load, monkeypatch, capsys, outs):
    beside, inputs = load("beside_peers", "torch"), load("peer_inputs")
    monkeypatch.setattr(beside, "DEVICE", "cpu")
    monkeypatch.setattr(beside.torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(load("vllm_package"), "folder", lambda: None)
    monkeypatch.setattr(sys, "argv", ["script", "--only", r"\w-"])
    rows = {
        "gdn-decode-b1": lambda: inputs.Layers(str),
        "gdn-decode-b64": lambda: inputs.Layers(lambda layer: 1 / layer),
        "gdn-prefill-8k": lambda: inputs.Layers(str),
        "kda-prefill-8k": lambda: load("recur_peers").kda_prefill(1, 1, 1, 5.0),
        "no-target": None,
        "unchosen": None,
    }
    with pytest.raises(SystemExit, match=r"A peer failed on gdn-decode-b64$"):
        beside.main("", rows, lambda backend, row: 4.0, lambda backend, row: row())
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:]] == [
        "gdn-decode-b1 4.00 5.00 1.250 0.74 yes vLLM Triton",
        "gdn-decode-b64 4.00 - - 1.02 - vLLM Triton failed: division by zero",
        "gdn-prefill-8k 4.00 5.00 1.250 1.99 no flash-linear-attention",
        "kda-prefill-8k 4.00 - - 1.15 - FlashKDA is skipped: vLLM is not installed: "
        "pip install vllm==0.36.0",
        "no-target 4.00 - - - -",
    ]


def test_flashmla_gets_distinct_slots_in_each_requests_own_pages(load, monkeypatch):
    monkeypatch.setattr(load("peer_inputs", "torch"), "DEVICE", "cpu")
    slots = load("sparse_mla_peers")._slots(3, 2, 256, 200)
    assert all(len(each.unique()) == 200 for each in slots.flatten(0, 1))
    pages = [(request // 64).unique().tolist() for request in slots]
    assert sorted(sum(pages, [])) == list(range(12)) and {len(own) for own in pages} == {4}


@pytest.mark.parametrize("window", [-1, 99])
def test_the_float64_control_is_exact(load, window):
    control, torch = load("engine_float64", "torch"), pytest.importorskip("torch")
    torch.manual_seed(0)
    q, (k, v) = torch.randn(605, 4, 8).double(), torch.randn(2, 80, 16, 2, 8)
    out, table = torch.zeros_like(q), torch.randperm(80).view(2, 40).int()
    control.attend(
        q=q,
        k=k,
        v=v,
        out=out,
        cu_seqlens_q=torch.tensor([0, 5, 605]),
        seqused_k=torch.tensor([9, 630]),
        block_table=table,
        softmax_scale=0.3,
        causal=True,
        window_size=[window, 0],
    )
    for row, request, position in [(0, 0, 4), (5, 1, 30), (604, 1, 629)]:
        seen = slice(max(position - window, 0) if window >= 0 else 0, position + 1)
        keys, values = (cache[table[request]].flatten(0, 1)[seen, 1].double() for cache in (k, v))
        assert torch.allclose(out[row, 3], (keys @ q[row, 3] * 0.3).softmax(0) @ values)
