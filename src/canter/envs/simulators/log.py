"""The numbers that Isaac Lab and mjlab put in `extras["log"]`."""

import math
from collections import defaultdict
from typing import Any

import torch

from canter.envs.simulators.simulator import TensorStep


class SimulatorLog:
    """Averages the numbers in `extras["log"]` over finished episodes, taking each at the episode's last step.

    Most of the numbers are means over the envs that a step resets, and stay in the log until the next reset.
    """

    def __init__(self) -> None:
        self._unread: list[dict[str, Any]] = []
        self._counts: list[torch.Tensor] = []
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._means: dict[str, float] = {}

    def add(self, step: TensorStep) -> None:
        if step.log:
            self._unread.append(step.log)
            self._counts.append(step.ended.sum(dtype=torch.float32))

    def read(self) -> None:
        """Bring what was added to the host, in one transfer."""
        logs, counts, self._unread, self._counts = self._unread, self._counts, [], []
        tensors = [*counts, *(x for log in logs for x in log.values() if torch.is_tensor(x))]
        numbers = torch.stack(tensors).tolist() if tensors else []
        values = iter(numbers[len(counts) :])
        for log, count in zip(logs, numbers, strict=False):
            for key, logged in log.items():
                value = next(values) if torch.is_tensor(logged) else float(logged)
                if count and math.isfinite(value):
                    self._sums[key][0] += count * value
                    self._sums[key][1] += count

    def metrics(self, for_row: bool) -> dict[str, float]:
        """The means since the last row of metrics. A key with no new episodes keeps its previous mean."""
        self._means |= {f"log/{key}": total / count for key, (total, count) in self._sums.items()}
        if for_row:
            self._sums.clear()
        return dict(self._means)
