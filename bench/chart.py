"""Draws libattn's speed-up over the best recorded peer, from attn bench's or compare.py's CSV."""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from results import Row, read_rows, targets_of

FASTER, SLOWER, INK, FAINT = "#2a78c2", "#d9730d", "#24292f", "#d0d7de"
# The peers did not use their own means of sharing a prefix, so this row proves nothing about them.
NOT_COMPARABLE = {"shared-prefix-b64"}


def speed_up(peer_us: str | None, row: Row) -> float | None:
    return float(peer_us) / float(row["us"]) if peer_us and row["us"] else None


def draw_panel(axes: Any, rows: list[Row], height: int, limits: tuple[float, float]) -> None:
    for y, row in enumerate(rows):
        target = targets_of(row)
        label = "no result"
        if gain := speed_up(target["best_us"], row):
            axes.barh(y, gain - 1, 0.7, left=1, color=FASTER if gain >= 1 else SLOWER)
            label = f"{gain:.2f}x  {target['best_peer'].split()[0]}"
        if live := speed_up(row.get("cudnn_us"), row):
            axes.plot(live, y, "o", markersize=4, color=INK, markerfacecolor="white")
        axes.text(1.02, y, label, va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["workload"] for row in rows])
    axes.set(xlim=limits, ylim=(height - 0.4, -0.6), axisbelow=True)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="x", color=FAINT, linewidth=0.5)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(results: list[Row], path: Path) -> None:
    """Draws the rows that targets.csv knows. A later result for a row replaces an earlier one."""
    latest = {(row["gpu"], row["workload"]): row for row in results}
    rows = [row for row in latest.values() if targets_of(row)]
    rows = [row for row in rows if row["workload"] not in NOT_COMPARABLE]
    gains = [gain for row in rows if (gain := speed_up(targets_of(row)["best_us"], row))]
    cards = {row["gpu"].upper() for row in rows}
    if not gains or len(cards) > 1:
        sys.exit("A chart needs times from one card, for workloads that targets.csv lists for it")
    lives = [gain for row in rows if (gain := speed_up(row.get("cudnn_us"), row))]
    limits = min(1, *gains, *lives) - 0.05, max(1, *gains, *lives) + 0.05

    matplotlib.rcParams.update({"font.size": 8, "text.color": INK, "svg.hashsalt": "libattn"})
    height = (len(rows) + 1) // 2
    figure = Figure(figsize=(9.5, 1.1 + 0.19 * height))
    figure.set_layout_engine("constrained", wspace=0.08)
    for axes, half in zip(figure.subplots(1, 2), (rows[:height], rows[height:]), strict=True):
        draw_panel(axes, half, height, limits)
    figure.suptitle(
        f"libattn's speed-up over the fastest peer on an {cards.pop()}: "
        f"{statistics.geometric_mean(gains):.2f}x in geometric mean over {len(gains)} workloads",
        fontsize=11,
    )
    note = "Bars: against the named peer's time in bench/targets.csv."
    if lives:
        note += " Circles: against cuDNN in the same run, on K and V without pages."
    figure.supxlabel(note, fontsize=8)
    unstamped = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
    figure.savefig(path, metadata=unstamped)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", metavar="CSV")
    parser.add_argument("--chart", type=Path, required=True, metavar="SVG")
    options = parser.parse_args()
    draw([row for results in options.results for row in read_rows(results)], options.chart)
