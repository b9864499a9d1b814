"""Evaluating at fixed steps of training."""

import math
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.config.kinds import Count, LargeCount, Seed, parse
from canter.config.paths import user_path
from canter.errors import InvalidHyperparameter
from canter.runs.callback import Callback
from canter.runs.folder import BEST
from canter.training.checkpoint.file import CHECKPOINT_FILE

if TYPE_CHECKING:
    from canter.inference.evaluation import Evaluation
    from canter.trainer import Trainer


class EvalCallback(Callback):
    """Evaluates every `every` steps, keeps the best policy, and can stop training early.

    The best goes to `best_path`, by default `best.safetensors` in the run folder if there is one. Training stops once
    the mean return reaches `stop_at`, or after `patience` evaluations in a row that are no better than the best.
    `history` lists `(step, evaluation)`.
    """

    def __init__(
        self,
        every: int = 10_000,
        *,
        n_episodes: int = 10,
        seed: int = 0,
        env: Any = None,
        best_path: str | Path | None = None,
        stop_at: float | None = None,
        patience: int | None = None,
    ) -> None:
        self.every = parse("every", every, LargeCount)
        self._options = {
            "n_episodes": parse("n_episodes", n_episodes, Count),
            "seed": parse("seed", seed, Seed),
            "env": env,
        }
        self._best_path = None if best_path is None else user_path(best_path).absolute()
        self._stop_at = parse("stop_at", stop_at, float | None)
        self._patience = parse("patience", patience, Count | None)
        self._trainer: Callable[[], Trainer | None] = lambda: None
        self._since_best = 0
        self.best_reward = -math.inf
        self.history: list[tuple[int, Evaluation]] = []

    @property
    def _arguments(self) -> dict[str, Any] | None:
        """What makes it again, unless that would take an env, a path or a subclass of the user's."""
        if type(self) is not EvalCallback or self._options["env"] is not None or self._best_path:
            return None
        counts = {"every": self.every, "n_episodes": self._options["n_episodes"], "seed": self._options["seed"]}
        return counts | {"stop_at": self._stop_at, "patience": self._patience}

    def on_start(self, trainer: "Trainer") -> None:
        if self._options["env"] is None and not trainer.has_env:
            raise InvalidHyperparameter("Evaluating during training needs an env, and this run has only a dataset.")
        if self._trainer() is not trainer:
            self._trainer, self.best_reward, self.history = weakref.ref(trainer), -math.inf, []
        self._since_best = 0
        # A resumed run must not replace its best policy with a worse one.
        path = self._path(trainer)
        if path and path.exists() and not self.history:
            score = CHECKPOINT_FILE.read(path)[0].score
            if score is None or trainer.num_timesteps == 0:
                raise InvalidHyperparameter(f"best_path {path} holds another run's checkpoint; choose another.")
            self.best_reward = score

    def on_step(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        result = trainer.evaluate(**self._options)
        self.history.append((trainer.num_timesteps, result))
        trainer.log(eval_mean_reward=result.mean_reward, eval_mean_length=result.mean_length)
        self._since_best += 1
        if result.mean_reward > self.best_reward:
            self.best_reward, self._since_best = result.mean_reward, 0
            if path := self._path(trainer):
                trainer.save(path, replay=False, score=result.mean_reward)
        if self._since_best == self._patience or (self._stop_at is not None and result.mean_reward >= self._stop_at):
            trainer.stop()

    def _path(self, trainer: "Trainer") -> Path | None:
        return self._best_path or (trainer.log_dir and trainer.log_dir / BEST)
