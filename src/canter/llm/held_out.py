"""Evaluations during a run: when they are due, and which had the best weights."""

import math
from collections.abc import Callable, Mapping

from canter.llm.config import LanguageConfig
from canter.llm.episodes import FAILURES
from canter.llm.run import Run
from canter.runs.status import HELD_OUT_MEASURES

_MOST_POINTS, _TRAINING_PER_EVALUATION = 20, 5


class HeldOut:
    """A run's evaluations on `n_rows` held-out rows. `evaluated_at` is the last step whose scores are on record."""

    def __init__(self, run: Run, config: LanguageConfig, n_rows: int) -> None:
        self._run, self._every = run, config.eval_every
        self._cost_in_steps = math.ceil(n_rows / config.rows_evaluated_in_a_step)
        self._measure, self._sign = HELD_OUT_MEASURES[config.name]
        self._best: float | None = None
        self.evaluated_at: int | None = None

    def is_due(self, step: int, is_last: bool, is_watched: bool) -> bool:
        """Whether to evaluate now. `is_watched` means that the curve is recorded. All processes get one answer."""
        if step == self.evaluated_at or is_last:
            return step != self.evaluated_at
        if self._every is None or (not is_watched and (self._every == "auto" or step == 0)):
            return False
        automatic = max(self._run.header.horizon // _MOST_POINTS, _TRAINING_PER_EVALUATION * self._cost_in_steps)
        return step % (automatic if self._every == "auto" else self._every) == 0

    def is_in(self, row: Mapping[str, float]) -> bool:
        return f"eval_{self._measure}" in row

    def score(self, evaluate: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Evaluate, and keep the weights if they are the best. Of two that score the same, the later wins."""
        run = self._run
        if self._best is None and run.best_step is not None:
            # A resumed run may have other held-out rows or rewards, under which a stored score would mean nothing.
            with run.best_weights():
                self._best = self._merit(evaluate())
        metrics = evaluate()
        merit = self._merit(metrics)
        if run.folder and merit > -math.inf and (self._best is None or merit >= self._best):
            run.keep_as_best(run.folder)
            self._best = merit
        self.evaluated_at = run.header.steps
        best = {} if run.best_step is None else {"best_step": run.best_step}
        return {f"eval_{name}": value for name, value in metrics.items()} | best

    def _merit(self, metrics: Mapping[str, float]) -> float:
        """The score to maximize. An evaluation that finished no episode avoided the env's penalties, so it is -inf."""
        cut_short = sum(metrics.get(f"{ending}_fraction", 0) for ending in ("unfinished", *FAILURES))
        if math.isclose(cut_short, 1) and metrics.get("rewards/environment", 1) <= 0:
            return -math.inf
        return self._sign * value if math.isfinite(value := metrics[self._measure]) else -math.inf
