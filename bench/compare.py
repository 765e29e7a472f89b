"""Times libattn, FlashAttention-3, FlashMLA, cuDNN and vLLM's Triton, and judges each row."""

import argparse
import csv
import functools
import importlib.util
import json
import math
import multiprocessing
import os
import re
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import peers
import timing
import torch
import vllm_package
from inputs import Inputs
from results import (
    CARDS,
    COLUMNS,
    OPERATIONS,
    PEERS,
    TARGETS,
    Row,
    as_text,
    check_output,
    failure,
    judged,
    print_line,
    speed_up,
    summary,
)
from workload import LARGE_HEADS, STANDARD, Workload

DEVICE = "cuda:0"
ERROR_BOUNDS = {"bf16": 5e-3, "f16": 1e-3, "e4m3": 5e-2}  # libattn's, by the type of Q.
PEER_ERROR_BOUND = 0.1  # Arithmetic in FP8 explains half of this.


@functools.lru_cache(maxsize=1)
def inputs_for(work: Workload) -> Inputs:
    return Inputs(work, timing.layers_for(work), DEVICE)


def measure(work: Workload, library: str, vllm: Path | None) -> Row:
    """The cells `us` and `error`, or a `message` in place of a time."""
    ours = library == "libattn"
    runs_dense = work.topk_blocks and library not in ("libattn", "triton")
    try:
        inputs = inputs_for(work.without_selection() if runs_dense else work)
        if vllm:
            peers.load(library, vllm)
        run = peers.LIBRARIES[library](inputs)
        run(0)
    except Exception as error:
        torch.cuda.synchronize()  # Raises, and so ends this worker, if the GPU is of no more use.
        return {"message": failure(error)}
    inputs.out[0].fill_(math.nan)
    us, out = timing.in_model_us(run, len(inputs.q))
    distance = inputs.error(out)
    cells = {"error": f"{distance:.3g}"}
    if not distance <= (ERROR_BOUNDS[work.q_dtype] if ours else PEER_ERROR_BOUND):
        return cells | {"message": f"its error is {distance:.3g}, so its time does not count"}
    return cells | ({"us": f"{us:.2f}"} if us > 0 else {"message": "its time is lost in noise"})


class Worker:
    """Measures in a child process, which is replaced when a library faults, exits or hangs."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        fork = multiprocessing.get_context("fork")  # This process never touches the GPU.
        self._child = fork.Process(target=self._serve, args=(theirs,), daemon=True)
        self._child.start()
        theirs.close()
        self.device: str = self._pipe.recv()

    def _serve(self, pipe: Connection) -> None:
        self._pipe.close()
        pipe.send(torch.cuda.get_device_name(DEVICE) if torch.cuda.is_available() else "")
        while True:
            try:
                request = pipe.recv()
            except EOFError:  # The run is over.
                return
            pipe.send(measure(*request))

    def measure(self, work: Workload, library: str, vllm: Path | None) -> Row:
        self._pipe.send((work, library, vllm))
        try:
            if self._pipe.poll(self._timeout):
                return dict(self._pipe.recv())
            message = f"no result within {self._timeout:g} s"
        except EOFError:
            message = "its process ended"
        self._child.kill()
        self._child.join()
        self._start()
        return {"message": message}


def time_row(worker: Worker, work: Workload, libraries: list[str], vllm: Path | None) -> Row:
    times, messages = {}, []
    for library in libraries:
        cells = worker.measure(work, library, vllm) if peers.serves(library, work) else {}
        if "message" in cells:
            messages.append(f"{library}: {cells.pop('message')}")
        prefix = "" if library == "libattn" else f"{library}_"
        times.update({prefix + key: cell for key, cell in cells.items()})
    return judged(work, worker.device, times | {"message": "; ".join(messages)})


def print_row(row: Row) -> None:
    gain = speed_up(row)
    cells = [row["us"], *(row[f"{peer}_us"] for peer in PEERS), f"{gain:.3f}" if gain else ""]
    print_line(row["workload"], [*cells, row["target_speedup"], row["met"]], row["message"])


def chosen_workloads(path: Path, only: str) -> list[Workload]:
    rows: list[dict[str, Any]] = json.loads(path.read_text("utf-8-sig"))
    rows = [row for row in rows if row["name"] == only or re.search(only, row["name"])]
    if not rows:
        raise ValueError(f"--only {only} matches no row")
    return [Workload.parse(row) for row in rows]


def check_outputs(options: argparse.Namespace) -> None:
    used = [options.workloads, STANDARD, LARGE_HEADS, CARDS, TARGETS, OPERATIONS]
    if options.csv:
        check_output("--csv", options.csv, used)
        used.append(options.csv)
    if options.chart:
        if importlib.util.find_spec("matplotlib") is None:
            raise ValueError("--chart needs matplotlib: pip install matplotlib")
        import chart

        chart.check_path(options.chart, used)


def missing_file(vllm: Path) -> str | None:
    files = (file for each in peers.VLLM_FILES.values() for file in each)
    return next((file for file in files if not (vllm / file).is_file()), None)


def skipped_peers(vllm: Path | None) -> dict[str, str]:
    """The reason for each."""
    reasons = {} if vllm_package.folder() else {"triton": vllm_package.NOT_INSTALLED}
    if vllm is None:
        reasons |= dict.fromkeys(peers.VLLM_FILES, vllm_package.NOT_INSTALLED)
    elif file := missing_file(vllm):
        reasons |= dict.fromkeys(peers.VLLM_FILES, f"{vllm} has no {file}")
    return reasons


def parse_options() -> tuple[argparse.Namespace, list[Workload]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=Path, default=STANDARD)
    parser.add_argument("--only", default="", metavar="REGEX", help="rows whose name matches")
    parser.add_argument(
        "--vllm", type=Path, metavar="FOLDER", help="an unpacked wheel, for FA3 and FlashMLA"
    )
    parser.add_argument("--timeout", type=float, default=60, help="seconds for one measurement")
    parser.add_argument("--csv", type=Path, help="write each row here as it ends")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the chart here")
    options = parser.parse_args()
    if options.vllm and (file := missing_file(options.vllm)):
        parser.error(f"{options.vllm} has no {file}")
    if importlib.util.find_spec("libattn") is None:
        parser.error("this needs the libattn package: pip install .")
    try:
        check_outputs(options)
    except ValueError as error:
        parser.error(str(error))
    try:
        return options, chosen_workloads(options.workloads, options.only)
    except re.error as error:
        parser.error(f"--only {options.only}: {error}")
    except KeyError as error:
        parser.error(f"{options.workloads}: a row lacks the key {error}")
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"{options.workloads}: {error}")


def main() -> None:
    options, workloads = parse_options()
    worker = Worker(options.timeout)
    if not worker.device:
        sys.exit("This needs a CUDA GPU, and a CUDA build of PyTorch")
    vllm = options.vllm or vllm_package.folder()
    skipped = skipped_peers(vllm)
    libraries = [name for name in peers.LIBRARIES if name not in skipped]
    print(f"{worker.device}, PyTorch {torch.__version__}")
    for peer, reason in skipped.items():
        print(f"{PEERS[peer]} is skipped: {reason}")
    print_line("times in us", ["libattn", *PEERS.values(), "speed-up", "target", "met"])
    rows = []
    with open(options.csv or os.devnull, "w", buffering=1, encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        for work in workloads:
            rows.append(time_row(worker, work, libraries, vllm))
            writer.writerow(as_text(rows[-1]))
            print_row(rows[-1])
    print(summary(rows))
    if options.chart:
        import chart

        chart.draw(rows, options.chart)
    if failed := [row["workload"] for row in rows if row["message"]]:
        sys.exit(f"A library failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
