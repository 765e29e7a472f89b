"""Times libattn, cuDNN through PyTorch, and FlashInfer where it is installed, in one run.

cuDNN is also set beside its time in targets.csv, which shows how like that table's machine this
one is.
"""

import argparse
import csv
import importlib.util
import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
import torch
from results import Row, read_rows, targets_of

HERE = Path(__file__).parent
COLUMNS = "gpu workload us error cudnn_us cudnn_error flashinfer_us flashinfer_error".split()
WRONG = 0.05  # The most error that any peer's arithmetic explains.
SAME_MACHINE = 0.03


def time_libattn(attn: Path, workloads: Path, only: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "libattn.csv"
        command = [attn.absolute(), "bench", "--workloads", workloads, "--csv", results]
        subprocess.run([*map(str, command), *(["--only", only] if only else [])], check=False)
        if not results.exists():
            sys.exit("attn bench wrote no results")
        return read_rows(results)


def time_peers(name: str, work: peers.Workload) -> Row:
    libraries = {"cudnn": peers.cudnn}
    if importlib.util.find_spec("flashinfer"):
        libraries["flashinfer"] = peers.flashinfer
    cells = {}
    for library, make in libraries.items():
        try:
            if peer := work.is_plain and make(work):
                us, error = peers.measure(work, peer)
                cells[f"{library}_error"] = f"{error:.3g}"
                if not error < WRONG:
                    raise ValueError(f"its error is {error:.3g}, so its time does not count")
                cells[f"{library}_us"] = f"{us:.2f}"
        except (RuntimeError, ValueError, TypeError) as failure:
            print(f"{name}: {library} failed: {str(failure)[:200]}", file=sys.stderr)
    return cells


def ratio(top: str | None, bottom: str | None) -> float | None:
    return float(top) / float(bottom) if top and bottom else None


def print_line(name: str, *cells: str | float | None) -> None:
    texts = (f"{cell:.3f}" if isinstance(cell, float) else cell or "-" for cell in cells)
    print(f"{name:28}", *(f"{text:>11}" for text in texts), flush=True)


def report_machine(drifts: list[float]) -> None:
    if not drifts:
        print("No cuDNN time here has one in targets.csv to be compared with.")
        return
    drift = statistics.geometric_mean(drifts)
    print(f"cuDNN takes {drift:.3f}x its time in targets.csv, over {len(drifts)} rows.")
    if abs(drift - 1) > SAME_MACHINE:
        print(f"This machine differs from the table's: scale the targets by {drift:.3f}.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=Path, default=HERE / "workloads.json")
    parser.add_argument("--only", default="", metavar="REGEX", help="rows whose name matches")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--attn", type=Path, default=HERE.parent / "build/attn", help="the command")
    source.add_argument("--libattn-csv", type=Path, help="take libattn's times from attn bench")
    parser.add_argument("--csv", type=Path, help="write all the times here")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="draw the chart here")
    options = parser.parse_args()
    for path in (options.workloads, options.libattn_csv or options.attn):
        if not path.is_file():
            parser.error(f"{path} does not exist")
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only {options.only}: {error}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU, and a CUDA build of PyTorch")
    return options


def main() -> None:
    options = parse_options()
    if options.libattn_csv:
        rows = read_rows(options.libattn_csv)
    else:
        rows = time_libattn(options.attn, options.workloads, options.only)
    workloads = {row["name"]: row for row in json.loads(options.workloads.read_bytes())}
    names = [name for name in workloads if name == options.only or re.search(options.only, name)]
    rows = [row for row in rows if row["workload"] in names]
    if not rows:
        sys.exit(f"No row of {options.workloads} has both a result and a name that --only matches")

    torch.manual_seed(0)
    cudnn_version = torch.backends.cudnn.version()
    print(f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {cudnn_version}")
    print_line(
        "times in us", "libattn", "cuDNN", "speed-up", "cuDNN/table", "FlashInfer", "speed-up"
    )
    drifts = []
    for row in rows:
        name = row["workload"]
        row.update(time_peers(name, peers.Workload(workloads[name])))
        ours, cudnn, flashinfer = row["us"], row.get("cudnn_us"), row.get("flashinfer_us")
        drift = ratio(cudnn, targets_of(row).get("cudnn_unpaged_us"))
        drifts += [drift] if drift else []
        print_line(
            name, ours, cudnn, ratio(cudnn, ours), drift, flashinfer, ratio(flashinfer, ours)
        )
    print("cuDNN reads contiguous K and V, where libattn and FlashInfer follow a page table.")
    report_machine(drifts)

    if options.csv:
        with options.csv.open("w", newline="") as file:
            columns = dict.fromkeys([*COLUMNS, *rows[0]])
            writer = csv.DictWriter(file, columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
    if options.chart:
        import chart

        chart.draw(rows, options.chart)
    if untimed := [row["workload"] for row in rows if not row["us"]]:
        sys.exit(f"libattn has no time for {', '.join(untimed)}")


if __name__ == "__main__":
    main()
