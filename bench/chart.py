"""The README's chart: one panel of bars per workload, with the limit as a line."""

import math
import textwrap

from shmring._cli.benchmark import report
from shmring._cli.text import number

OURS, PEER, INK = "#0b6fb8", "#b4bbc2", "#30363b"
COLUMNS = 3


def draw(records, path):
    from matplotlib.figure import Figure

    shown = [record for record in records.values() if record["chart"]]
    if not shown:
        return False
    columns = min(COLUMNS, len(shown))
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(4.3 * columns, 2.75 * rows + 0.5), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False).ravel()
    for axes in grid[len(shown) :]:
        axes.set_axis_off()
    for axes, record in zip(grid, shown, strict=False):
        panel(axes, record)
    machine = shown[0]["machine"]
    figure.suptitle(
        f"Samples per second on {machine['cpus']} CPUs; longer is better.\n"
        "Dashed: the same work with no hand-over.",
        fontsize=11,
        color=INK,
    )
    figure.savefig(path, dpi=110)
    return True


def panel(axes, record):
    entries = record["contenders"]
    rate = {name: report.median(record, name, "samples_per_s") or 0 for name in entries}
    names = sorted((n for n in entries if entries[n]["role"] != "limit"), key=rate.get)
    colours = [OURS if entries[name]["role"] == "ours" else PEER for name in names]
    bars = axes.barh(names, [rate[name] for name in names], height=0.72, color=colours)
    labels = [number(rate[name]) if rate[name] else entries[name]["status"] for name in names]
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.6}
    axes.bar_label(bars, labels, padding=3, fontsize=8, color=INK, bbox=backing)
    if rate.get("limit"):
        axes.axvline(rate["limit"], color=INK, linestyle="--", linewidth=0.9)
    axes.set_title(textwrap.fill(record["title"], 40), fontsize=10, loc="left", color=INK)
    axes.set_xlim(0, 1.22 * max(rate.values()) or 1)
    # Panels with few contenders keep the bars as thin as the others do.
    axes.set_ylim(min(0, len(names) - 10) - 0.6, len(names) - 0.4)
    axes.set_xticks([])
    axes.tick_params(axis="y", length=0, labelsize=8.5, colors=INK)
    axes.spines[:].set_visible(False)
