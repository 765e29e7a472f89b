"""Draws the chart, and prints the Markdown table, of compare.py's CSV."""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from results import COLUMNS, PEERS, Row, check_output, compared, read_rows, speed_up, summary

FASTER, SLOWER, INK, FAINT = "#2a78c2", "#d9730d", "#24292f", "#d0d7de"


def check_path(path: Path, used: list[Path]) -> None:
    """Raises ValueError unless a chart can go to `path` and leave `used` alone."""
    check_output("--chart", path, used)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--chart is {path}, but must end in an image's suffix, such as .svg")


def draw_panel(axes: Any, rows: list[Row], height: int, limits: tuple[float, float]) -> None:
    for y, row in enumerate(rows):
        label = "no result"
        if gain := speed_up(row):
            axes.barh(y, gain - 1, 0.7, left=1, color=FASTER if gain >= 1 else SLOWER)
            label = f"{gain:.2f}x  {PEERS[row['best_peer']]}"
        if unpaged := speed_up(row, "cudnn_us"):
            axes.plot(unpaged, y, "o", markersize=4, color=INK, markerfacecolor="white")
        axes.text(1.02, y, label, va="center", transform=axes.get_yaxis_transform())
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row["workload"] for row in rows])
    axes.set(xlim=limits, ylim=(height - 0.4, -0.6), axisbelow=True)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="x", color=FAINT, linewidth=0.5)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(results: list[Row], path: Path) -> None:
    """Draws the rows that have a peer."""
    rows = compared(results)
    gains = [gain for row in rows if (gain := speed_up(row))]
    cards = {row["gpu"].upper() for row in rows}
    if not gains or len(cards) > 1:
        sys.exit("A chart needs times of libattn and of a peer, from one card")
    unpaged = [gain for row in rows if (gain := speed_up(row, "cudnn_us"))]
    limits = min(1, *gains, *unpaged) - 0.05, max(1, *gains, *unpaged) + 0.05

    matplotlib.rcParams.update({"font.size": 8, "text.color": INK, "svg.hashsalt": "libattn"})
    matplotlib.rcParams.update({"text.parse_math": False, "text.usetex": False})
    height = (len(rows) + 1) // 2
    figure = Figure(figsize=(9.5, 1.1 + 0.19 * height))
    figure.set_layout_engine("constrained", wspace=0.08)
    for axes, half in zip(figure.subplots(1, 2), (rows[:height], rows[height:]), strict=True):
        draw_panel(axes, half, height, limits)
    figure.suptitle(
        f"libattn's speed-up over the fastest peer inside a model, on an {cards.pop()}: "
        f"{statistics.geometric_mean(gains):.2f}x in geometric mean over {len(gains)} workloads",
        fontsize=11,
    )
    note = "Bars: against the named peer. Circles: against cuDNN, on K and V without pages."
    figure.supxlabel(note, fontsize=8)
    unstamped = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
    figure.savefig(path, metadata=unstamped)


def table(rows: list[Row]) -> str:
    """A speed-up in bold is a loss."""
    lines = [
        "| Row | Time | Floor | Best peer | Its time | Speed-up | Target | Met | cuDNN, unpaged |",
        "|---|--:|--:|---|--:|--:|--:|---|--:|",
    ]
    for row in rows:
        gain, target = speed_up(row), row["target_speedup"]
        ratio = "" if gain is None else f"{gain:.2f}x" if gain >= 1 else f"**{gain:.2f}x**"
        cells = [f"`{row['workload']}`", row["us"], row["floor_us"]]
        cells += [PEERS.get(row["best_peer"], ""), row["best_us"], ratio]
        cells += [target and f"{float(target):.2f}x", row["met"], row["cudnn_us"]]
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", metavar="CSV", help="a later row wins")
    parser.add_argument("--chart", type=Path, metavar="SVG")
    options = parser.parse_args()
    if options.chart:
        try:
            check_path(options.chart, options.results)
        except ValueError as error:
            parser.error(str(error))
    every = [row for path in options.results for row in read_rows(path, tuple(COLUMNS))]
    latest = list({(row["gpu"], row["workload"]): row for row in every}.values())
    if options.chart:
        draw(latest, options.chart)
    print(summary(latest), table(latest), sep="\n\n")
