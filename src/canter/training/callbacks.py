"""Evaluating at fixed steps of training."""

import copy
import math
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.config.kinds import Count, LargeCount, Seed, parse
from canter.config.paths import user_path
from canter.errors import InvalidHyperparameter
from canter.runs.callback import Callback
from canter.runs.folder import best_file
from canter.sides import RANDOM, Lineup
from canter.team import AGENT_RETURN
from canter.training.best_estimate import is_by_estimate
from canter.training.checkpoint.file import CHECKPOINT_FILE
from canter.training.opposition import advice_on, opposed_agents
from canter.training.run_envs import is_same_env

if TYPE_CHECKING:
    from canter.inference.evaluation import Evaluation
    from canter.trainer import Trainer


class EvalCallback(Callback):
    """A callback that evaluates the policy at regular steps, saves the best one, and can stop training early.

    It evaluates deterministic actions, and logs `eval_mean_reward`, `eval_mean_length`, any `eval_success_rate` and
    `eval_info/KEY`, and `eval_cut_off` if episodes were cut off. The best policy has the highest mean return, and is
    saved without its replay buffer. In a turn-based game, the best is the latest policy whose rating is not clearly
    below an earlier one. A resumed run replaces its best policy only with a better one.

    If several teams learn, each is evaluated against random opponents, and is logged and saved under its own name.
    `best_path`, `stop_at` and `patience` cannot be used then.

    Args:
        every: The number of training steps between evaluations.
        n_episodes: The number of episodes in each evaluation.
        seed: The seed of the episodes, which is the same in each evaluation.
        env: The env to evaluate in. By default it is the run's `eval_env`, or else its `env`.
        best_path: The file for the best policy. By default it is `best.safetensors` in the run folder, and a run with
            no folder saves none. A file of another run, or one scored in another env, raises `InvalidHyperparameter`.
        stop_at: Stop training once the mean return is at least this.
        patience: Stop training after this many evaluations in a row without a new best.
        max_steps: The length at which an episode is cut off, as for `Trainer.evaluate`.
        name: A name that tells this callback from others: letters, digits, `_` and `-`. The metrics become
            `eval_NAME_mean_reward` and so on, and the file `best_eval_NAME.safetensors`. Among several callbacks
            without a name, the second is named "2" and the third "3".

    Attributes:
        best_reward: The best score so far, or -inf if there is none yet.
        history: A list of `(step, Evaluation)`, one for each evaluation.
        by_team: If several teams learn, an `EvalCallback` for each team's name, with its own `history`.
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
        max_steps: int | None = None,
        name: str | None = None,
    ) -> None:
        self.every = parse("every", every, LargeCount)
        self._options: dict[str, Any] = {
            "n_episodes": parse("n_episodes", n_episodes, Count),
            "seed": parse("seed", seed, Seed),
            "max_steps": parse("max_steps", max_steps, LargeCount | None),
        }
        if parse("name", name, str | None) is not None and not re.fullmatch(r"[\w-]+", str(name)):
            raise InvalidHyperparameter(f"An EvalCallback's name must be letters, digits, _ and -; got {name!r}.")
        self._env, self._given_name, self._name = env, name, ""
        self._best_path = None if best_path is None else user_path(best_path).absolute()
        self._stop_at = parse("stop_at", stop_at, float | None)
        self._patience = parse("patience", patience, Count | None)
        self._trainer: Callable[[], Trainer | None] = lambda: None
        self._since_best = 0
        self._stored_env: str | None = None
        self.best_reward = -math.inf
        self.history: list[tuple[int, Evaluation]] = []
        self.by_team: dict[str, EvalCallback] = {}

    def on_start(self, trainer: "Trainer") -> None:
        """Check that the run can be evaluated, and read the score of a best policy that it has already saved.

        Args:
            trainer: The Trainer that is running.
        """
        if self._env is None and not trainer.has_env:
            raise InvalidHyperparameter("Evaluating during training needs an env, and this run has only a dataset.")
        if self._env is None:
            trainer._run.envs.check_evaluation_is_stored()
        peers = trainer._member.evaluations if trainer._member else []
        if self not in peers:  # A callback of the user's holds it.
            peers.append(self)
        self._name = self._name_among(peers)
        path = self._path(trainer)
        for other in peers[: peers.index(self)]:
            if other._name.lower() == self._name.lower() or (path and path == other._path(trainer)):
                raise InvalidHyperparameter("Two EvalCallbacks have the same name or best_path. Give each its own.")
        if self._trainer() is not trainer:
            self.by_team = {}
        if (lineup := trainer._inference.lineup) and not lineup.has_one_score:
            self.by_team, self._trainer = self.by_team or self._split(lineup), weakref.ref(trainer)
        for each in self.by_team.values() or [self]:
            each._take_up(trainer)

    def _split(self, lineup: Lineup) -> dict[str, "EvalCallback"]:
        names = [side.name for side in lineup.learners]
        if self._best_path or self._stop_at is not None or self._patience:
            raise InvalidHyperparameter(
                f"stop_at, patience and best_path need one score, and the teams {names} all learn. Leave those out, or "
                "fix all teams but one with the key opponents."
            )
        parts = {name: copy.copy(self) for name in names}
        for name, part in parts.items():
            part._name, part._trainer = "_".join(filter(None, (self._name, name))), lambda: None
            part._options = self._options | {"opponent": {other: RANDOM for other in names if other != name}}
        return parts

    def _take_up(self, trainer: "Trainer") -> None:
        path = self._path(trainer)
        if self._trainer() is not trainer:
            self._trainer, self.best_reward, self.history = weakref.ref(trainer), -math.inf, []
        self._since_best, self._stored_env = 0, None
        # A resumed run must not replace its best policy with a worse one.
        if not path or not path.exists() or self.history or (self._best_path is None and is_by_estimate(path)):
            return
        if self._best_path is None and _starts_from(trainer, path):
            self.best_reward = -math.inf
            self._offer(trainer, trainer.evaluate(env=self._env, **self._options))
        else:
            self.best_reward, self._stored_env = _stored_score(trainer, path)

    def on_step(self, trainer: "Trainer", metrics: Mapping[str, float]) -> None:
        """Evaluate the policy, log the result, save the policy if it is the best, and stop training if that is due.

        Args:
            trainer: The Trainer that is running.
            metrics: The latest training metrics, which are not used.
        """
        for each in self.by_team.values() or [self]:
            each._evaluate(trainer)

    def _evaluate(self, trainer: "Trainer") -> None:
        result = trainer.evaluate(env=self._env, **self._options)
        if math.isnan(result.mean_reward):
            self._refuse_opposed(trainer, result)
        if not self.history and self._stored_env not in (None, trainer._evaluated_in):
            raise InvalidHyperparameter(
                f"{self._path(trainer)} holds the best policy in {self._stored_env}, and this EvalCallback plays in "
                f"{trainer._evaluated_in}. Give it another name or best_path."
            )
        self.history.append((trainer.num_timesteps, result))
        trainer.log(**result.as_metrics("eval", self._name))
        self._since_best += 1
        self._offer(trainer, result)
        if self._since_best == self._patience or (self._stop_at is not None and result.mean_reward >= self._stop_at):
            trainer.stop()

    def _offer(self, trainer: "Trainer", result: "Evaluation") -> None:
        """Keep the policy if it is the best."""
        score, bar = result._score, self.best_reward
        if score.raised(bar) > bar:
            self.best_reward, self._since_best = score.raised(bar), 0
        if score.clears(bar) and (path := self._path(trainer)):
            trainer._save(path, False, self.best_reward, trainer._evaluated_in)

    def _refuse_opposed(self, trainer: "Trainer", result: "Evaluation") -> None:
        """An evaluation may show them before training does."""
        record, algorithm, lineup = trainer._run.record, trainer._run.learner.algorithm, trainer._inference.lineup
        assert lineup
        self._withdraw(trainer)
        keys = [f"{AGENT_RETURN}{name}" for name in result.agent_returns]
        episodes = [dict(zip(keys, x, strict=True)) for x in zip(*result.agent_returns.values(), strict=True)]
        record.opposed = record.opposed or opposed_agents(episodes, lineup, algorithm, least=1)
        advice = advice_on(record.opposed, algorithm, lineup) if record.opposed else "Call on_start first."
        raise InvalidHyperparameter(f"No policy can be the best by the mean reward of opposed agents. {advice}")

    def _withdraw(self, trainer: "Trainer") -> None:
        """Give up a best policy that was chosen by the mean of agents who have turned out to be opposed."""
        if self.best_reward > -math.inf and (path := self._path(trainer)):
            path.unlink(missing_ok=True)
        self.best_reward = -math.inf

    def _name_among(self, peers: Sequence["EvalCallback"]) -> str:
        if self._given_name:
            return self._given_name
        place = [peer for peer in peers if not peer._given_name].index(self)
        return str(place + 1) if place else ""

    def _arguments(self, peers: Sequence["EvalCallback"]) -> dict[str, Any] | None:
        """The arguments that recreate this callback, or None if it has the user's own env, path or subclass."""
        if type(self) is not EvalCallback or self._env is not None or self._best_path:
            return None
        given = self._options | {"name": self._name_among(peers) or None}
        limits = {"stop_at": self._stop_at, "patience": self._patience}
        return {"every": self.every, **{key: value for key, value in given.items() if value is not None}, **limits}

    def _is_elsewhere(self, peers: Sequence["EvalCallback"]) -> bool:
        """Whether this callback logs `eval_mean_reward`, in an env that may differ from the run's."""
        return self._env is not None and not self._name_among(peers)

    def _path(self, trainer: "Trainer") -> Path | None:
        return self._best_path or (trainer.log_dir and trainer.log_dir / best_file(self._name))


def _starts_from(trainer: "Trainer", path: Path) -> bool:
    """Whether the run has just taken over the best policy in `path`, whose score is an earlier run's."""
    best, learner = CHECKPOINT_FILE.read_header(path), trainer._run.learner
    is_new = trainer._run.record.first_step == trainer.num_timesteps > 0
    return (
        is_new and best.score is not None and (best.iterations, best.updates) == (learner.iterations, learner.updates)
    )


def _stored_score(trainer: "Trainer", path: Path) -> tuple[float, str | None]:
    """The score of the policy in `path`, and the env that gave it. Raises if it is another run's policy."""
    best, record = CHECKPOINT_FILE.read(path)[0], trainer._run.record
    is_this_run = all(getattr(best, x) == getattr(record, x) for x in ("algorithm", "seed", "first_step"))
    is_this_run &= not best.env_name or is_same_env(best, record.env_name, record.env_variant)
    if best.score is None or trainer.num_timesteps == 0 or not is_this_run:
        raise InvalidHyperparameter(f"best_path {path} holds another run's checkpoint; choose another.")
    return best.score, best.score_env
