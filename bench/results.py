"""Reads the CSVs of `attn bench` and compare.py, and the peers' recorded times."""

import csv
import functools
import sys
from pathlib import Path
from typing import TypeAlias

Row: TypeAlias = dict[str, str]


def read_rows(path: Path, needs: tuple[str, ...] = ("gpu", "workload", "us")) -> list[Row]:
    try:
        reader = csv.DictReader(path.read_text("utf-8-sig").splitlines(keepends=True))
    except OSError as error:
        sys.exit(f"{path}: {error.strerror}")
    if missing := [column for column in needs if column not in (reader.fieldnames or ())]:
        sys.exit(f"{path} has no column {missing[0]!r}")
    return list(reader)


@functools.cache
def _targets() -> dict[tuple[str, str], Row]:
    rows = read_rows(Path(__file__).with_name("targets.csv"), ("gpu", "workload", "best_us"))
    return {(row["gpu"], row["workload"]): row for row in rows}


def targets_of(row: Row) -> Row:
    """The line of targets.csv for a result's card and workload, or an empty one."""
    target = _targets().get((row["gpu"], row["workload"]), {})
    # A workloads file may reuse a name for another shape.
    return target if row.get("bytes") in (None, target.get("bytes")) else {}
