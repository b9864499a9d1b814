"""The training rows as a picture."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import number

COLUMNS = 3


def draw(speeds: dict[str, dict[str, float]], path: Path) -> None:
    rows = list(speeds.items())
    n_columns = min(COLUMNS, len(rows))
    # Each line of panels is as tall as its fullest, so that all bars are equally thick.
    bars = [max(len(row) for _, row in rows[at : at + n_columns]) for at in range(0, len(rows), n_columns)]
    size = max(6.0, 3.1 * n_columns), 0.3 + 0.4 * len(bars) + 0.25 * sum(bars)
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    grid = figure.add_gridspec(math.ceil(len(rows) / n_columns), n_columns, height_ratios=bars)
    for place, (title, row) in enumerate(rows):
        axes, names = figure.add_subplot(grid[place]), sorted(row, key=row.__getitem__, reverse=True)
        colours = ["#d9480f" if name == "Canter" else "#adb5bd" for name in names]
        drawn = axes.barh(names, [row[name] for name in names], color=colours)
        axes.bar_label(drawn, [number(row[name]) for name in names], padding=3, fontsize=9)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.4 * max(row.values())), ylim=(bars[place // n_columns] - 0.5, -0.5))
        axes.tick_params(length=0, labelsize=9)
        axes.spines[:].set_visible(False)
    figure.supxlabel("env steps a second, with the same networks, batches and number of updates", fontsize=9)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)
