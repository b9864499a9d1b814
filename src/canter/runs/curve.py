"""A run's learning curve, as a picture."""

import importlib
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from canter.runs.writing import replacing

EVALUATED_RETURN = re.compile(r"eval_(?:(.+)_)?mean_reward")
"""The metric of an evaluation, with its name if it has one."""
_importing = threading.Lock()
_LOSSES = {
    "loss": ("training", "-"),
    "validation_loss": ("held out", "-"),
    "eval_loss": ("held out", "o-"),
    "critic_loss": ("critic", "-"),
}


def load_plotting_in_background() -> None:
    """Matplotlib takes most of a second to import, and Python is idle while a compiled loop runs."""

    def load() -> None:
        with _importing:
            importlib.import_module("matplotlib.figure")

    threading.Thread(target=load).start()


def _opposed_agents(rows: Sequence[Mapping[str, float]]) -> list[str]:
    """The agents' own returns, if the run has given up their mean."""
    last = next((row for row in reversed(rows) if "episodes" in row), {"mean_reward": 0})
    return [] if "mean_reward" in last else [name for name in last if name.startswith("agent_return/")]


def draw_curve(rows: Sequence[Mapping[str, float]], title: str, path: Path, x_label: str = "steps") -> None:
    """Plot a run's returns; or its losses, if there are more of those to show and no curve of returns."""
    returns = {"mean_reward": ("training", "-")}
    logged = dict.fromkeys(name for row in rows for name in row)
    if own := [name for name in logged if name.startswith("team_return/")] or _opposed_agents(rows):
        returns = {name: (name.partition("/")[2], "-") for name in own}
    for found in filter(None, map(EVALUATED_RETURN.fullmatch, logged)):
        returns[found[0]] = f"evaluation {found[1] or ''}".strip(), "o-"
    is_rated = "score_vs_pool" in logged
    if is_rated:  # In self-play, returns show no progress.
        returns = {"rating": ("training", "-")}
    n_returns, n_losses = (sum(not row.keys().isdisjoint(names) for row in rows) for names in (returns, _LOSSES))
    shows_losses = n_returns < min(2, n_losses)
    with _importing:
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(7, 4), dpi=110)
    axes = figure.add_axes((0.11, 0.13, 0.86, 0.78))
    for metric, (label, style) in (_LOSSES if shows_losses else returns).items():
        if points := [(row["step"], row[metric]) for row in rows if metric in row]:
            axes.plot(*zip(*points, strict=True), style if len(points) > 1 else "o", markersize=4, label=label)
    if axes.lines:
        axes.legend(loc="upper right" if shows_losses else "lower right", frameon=False)
    else:
        axes.text(0.5, 0.5, "No episode has finished yet", ha="center", transform=axes.transAxes)
    axes.set_title(title, parse_math=False)
    axes.set(xlabel=x_label, ylabel="loss" if shows_losses else "Elo rating" if is_rated else "mean return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.locator_params(nbins=5)  # Ticks are most of the time that drawing takes.
    axes.grid(alpha=0.25)
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", pil_kwargs={"compress_level": 1})
