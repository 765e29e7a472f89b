"""The CSV of compare.py: how a row is judged, and what the rows come to."""

import csv
import functools
import io
import itertools
import math
import os
import re
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from workload import LARGE_HEADS, STANDARD, Workload, workloads_of

Row: TypeAlias = dict[str, str]

PEERS = {"fa3": "FA3", "flashmla": "FlashMLA", "cudnn": "cuDNN", "triton": "Triton"}
COLUMNS = ["gpu", "workload", "us", "error", "floor_us", "best_peer", "best_us", "target_speedup"]
COLUMNS += ["met", *(f"{peer}_{what}" for peer in PEERS for what in ("us", "error")), "message"]
CARDS, TARGETS = Path(__file__).with_name("cards.csv"), Path(__file__).with_name("targets.csv")
OPERATIONS = Path(__file__).with_name("operations.csv")
SLACK = 0.02
NEAREST_FLOOR = 0.97  # No target on an H200 asks for more than this share of the floor's speed.


def _is_positive(cell: str) -> bool:
    try:
        return 0 < float(cell) < math.inf
    except ValueError:
        return False


def _checked_row(where: str, header: list[str], cells: list[str]) -> Row:
    if any(cells[len(header) :]):
        sys.exit(f"{where} has more cells than the header")
    pairs = itertools.zip_longest(header, cells, fillvalue="")
    row = {key: cell.removeprefix("'") for key, cell in pairs if key}
    for key, cell in row.items():
        if cell and key.rpartition("_")[2] in ("us", "speedup") and not _is_positive(cell):
            sys.exit(f"{where}: {key} is {cell!r}, but must be a positive number such as 1234.56")
    if row.get("best_us") and (peer := row.get("best_peer")) not in (None, *PEERS):
        sys.exit(f"{where}: best_peer is {peer!r}, but must be one of {', '.join(PEERS)}")
    return row


def read_rows(path: Path, needs: tuple[str, ...] = ("gpu", "workload", "us")) -> list[Row]:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8")
    if separator := re.match(r"[^,\r\n]*?([;\t])", text):
        name = "semicolons" if separator[1] == ";" else "tabs"
        sys.exit(f"{path} has {name} between its cells, but must have commas")
    reader = csv.reader(io.StringIO(text, newline=""), strict=True)
    try:
        header = next(reader, [])
        records = [(f"{path}: line {reader.line_num}", cells) for cells in reader]
    except csv.Error as error:
        sys.exit(f"{path}: line {reader.line_num} is cut short or wrongly quoted: {error}")
    if missing := [column for column in needs if column not in header]:
        sys.exit(f"{path} has no column {missing[0]!r}")
    # Spreadsheets may leave out a row's empty last cells, but they end its line.
    if records and len(records[-1][1]) < len(header) and not text.endswith(("\n", "\r")):
        sys.exit(f"{records[-1][0]} is cut short: the file ends before the row's last cell")
    return [_checked_row(where, header, cells) for where, cells in records if any(cells)]


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:  # One is yet to be written.
        return os.path.realpath(first) == os.path.realpath(second)


def check_output(flag: str, path: Path, used: Iterable[Path]) -> None:
    """Raises ValueError if `path` is one of `used` or cannot be written. It changes no file."""
    for other in used:
        if _is_same_file(path, other):
            raise ValueError(f"{flag} would overwrite {other}, which this run uses")
    try:
        if not path.exists():
            target = Path(os.path.realpath(path))
            target.touch(exist_ok=False)
            target.unlink()
        elif not path.is_fifo():  # Closing a pipe would end its reader.
            os.close(os.open(path, os.O_WRONLY))
    except OSError as error:
        raise ValueError(f"{flag}: cannot write {path}: {error.strerror}") from None


def as_text(row: Row) -> Row:
    """Guards the cells that a spreadsheet would take for formulas, as attn bench does."""
    return {key: "'" * cell.startswith(tuple("=+-@\t\r'")) + cell for key, cell in row.items()}


@functools.cache
def _table(path: Path, key: str) -> dict[str, Row]:
    return {row[key]: row for row in read_rows(path, (key,))}


def operation_targets() -> dict[str, Row]:
    return _table(OPERATIONS, "workload")


def meets(gain: float, wanted: float) -> bool:
    return gain >= wanted * (1 - SLACK)


def failure(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or repr(error)


def print_line(name: str, cells: list[str], note: str = "") -> None:
    print(f"{name:28}", *(f"{cell or '-':>9}" for cell in cells), note, flush=True)


def speed_up(row: Row, column: str = "best_us") -> float | None:
    return float(row[column]) / float(row["us"]) if row.get(column) and row["us"] else None


def _target(work: Workload, timed: list[str]) -> Row | None:
    is_standard = work in workloads_of(STANDARD)
    if "triton" in timed and (is_standard or work in workloads_of(LARGE_HEADS)):
        return operation_targets()[work.name] | {"best_peer": "triton"}
    return _table(TARGETS, "workload")[work.name] if is_standard else None


def judged(work: Workload, device: str, times: Row) -> Row:
    """`times`, with the row's floor, its best peer, and whether it meets its target."""
    card = _table(CARDS, "device").get(device)
    row = dict.fromkeys(COLUMNS, "") | times
    row.update(gpu=card["gpu"] if card else device, workload=work.name)
    # cuDNN follows no page table, so it is a peer only where nobody has one.
    timed = [peer for peer in PEERS if row[f"{peer}_us"] and not (peer == "cudnn" and work.page)]
    if timed:
        row["best_peer"] = min(timed, key=lambda peer: float(row[f"{peer}_us"]))
        row["best_us"] = row[f"{row['best_peer']}_us"]
    if card is None:
        return row

    moved, flops = work.cost
    tflops = float(card["gemm_tflops"]) * (2 if work.q_dtype == "e4m3" else 1)
    floor = max(moved / float(card["read_gbs"]) / 1e3, flops / tflops / 1e6)
    floor += float(card["launch_us"])
    row["floor_us"] = f"{floor:.1f}"
    target, met = _target(work, timed), None
    if target is None:
        return row
    if target["best_peer"] in timed:  # Or else the ratio could flatter libattn.
        wanted = float(target["target_speedup"])
        if row["gpu"] != "h100":
            wanted = min(wanted, NEAREST_FLOOR * float(row["best_us"]) / floor)
        row["target_speedup"] = f"{wanted:.3f}"
        met = meets(speed_up(row) or 0, wanted)
    elif not target["best_peer"] and row["gpu"] == "h100":
        met = float(row["us"] or "inf") <= float(target["target_us"]) * (1 + SLACK)
    row["met"] = {None: "", True: "yes", False: "no"}[met]
    return row


def compared(rows: list[Row]) -> list[Row]:
    """The rows of a mean or a chart. Among other peers' rows, Triton's would flatter libattn."""
    with_peer = [row for row in rows if row.get("best_us")]
    return [row for row in with_peer if row["best_peer"] != "triton"] or with_peer


def summary(rows: list[Row]) -> str:
    gains = {row["workload"]: gain for row in compared(rows) if (gain := speed_up(row))}
    if not gains:
        return "No row has a time of both libattn and a peer."
    worst, verdicts = min(gains, key=gains.__getitem__), [row.get("met") for row in rows]
    return (
        f"{statistics.geometric_mean(gains.values()):.2f}x the best peer's speed in geometric mean "
        f"over {len(gains)} rows, and behind on {sum(gain < 1 for gain in gains.values())}. "
        f"The lowest is {gains[worst]:.2f}x, on `{worst}`. "
        f"{verdicts.count('yes')} of {sum(map(bool, verdicts))} targets are met."
    )
