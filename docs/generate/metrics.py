"""Generates reference/metrics.md from the descriptions of metrics in the source."""

from collections.abc import Mapping
from typing import Any

from canter.algorithms.registry import ALGORITHMS
from canter.config.docstrings import inherited_entries
from canter.llm.config import CONFIGS
from canter.runs.metric_descriptions import LANGUAGE_METRICS, RUN_METRICS, SHARED_METRICS, described_metrics
from docs.generate.markdown import page, table

_INTRODUCTION = """\
Every metric that a run logs. A row of metrics goes to `metrics.jsonl`, to TensorBoard, to any tracker and to callbacks,
and `train()` returns the latest row. A metric that has no value yet is left out of the file. A callback can add its own
with `trainer.log`.

In a name, a word in capitals stands for a part that varies. [Normalized units](defaults.md#units) are the env's units
of reward divided by `trainer.reward_scale`."""
_OF_ALGORITHMS = """\
An algorithm's metrics are means over the updates of the latest iteration, and appear once it has made an update. This
table has those that several algorithms log. Each algorithm's section below names the ones that it logs, and describes
any of its own."""


def _table(meanings: Mapping[str, str]) -> str:
    return table(["Metric", "Meaning"], ([f"`{name}`", text] for name, text in meanings.items())) if meanings else ""


def _section(name: str, cls: Any) -> list[str]:
    own = inherited_entries(cls, "Metrics")
    shared = ", ".join(f"`{metric}`" for metric in described_metrics(cls) if metric not in own)
    return [f"### {name}", shared and f"[Shared metrics](#algorithms): {shared}.", _table(own)]


def pages() -> dict[str, str]:
    blocks = [_INTRODUCTION]
    for group in RUN_METRICS:
        blocks += [f"## {group.title}", group.logged_by, _table(group.meanings)]
    blocks += ["## Algorithms", _OF_ALGORITHMS, _table({name: x.meaning for name, x in SHARED_METRICS.items()})]
    blocks += [block for name, cls in ALGORITHMS.items() for block in _section(name, cls)]
    blocks += [f"## {LANGUAGE_METRICS.title}", LANGUAGE_METRICS.logged_by, _table(LANGUAGE_METRICS.meanings)]
    blocks += [block for name, cls in CONFIGS.items() for block in _section(name, cls)]
    return {"reference/metrics.md": page("Metrics", "docstrings and canter/runs/metric_descriptions.py", *blocks)}
