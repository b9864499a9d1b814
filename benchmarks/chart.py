"""The training rows as a picture."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import number


def draw(speeds: dict[str, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(2.6 * len(speeds), 2.3), dpi=130, layout="constrained")
    for axes, (title, row) in zip(figure.subplots(1, len(speeds), squeeze=False)[0], speeds.items(), strict=True):
        names = sorted(row, key=row.__getitem__)
        bars = axes.barh(
            names, [row[n] for n in names], color=["#d9480f" if n == "Canter" else "#adb5bd" for n in names]
        )
        axes.bar_label(bars, [number(row[name]) for name in names], padding=3, fontsize=9)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.45 * max(row.values())))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.supxlabel("env steps a second, with the same networks, batches and number of updates", fontsize=9)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)
