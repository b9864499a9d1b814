"""Scoring a policy on whole episodes."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from canter.envs.infos import SUCCESS, column_of, means_of
from canter.envs.vec_env import HostEnvs
from canter.errors import NonFiniteError
from canter.inference.compiled_playing import CompiledPlayer, CompiledRound, NeedsHost
from canter.inference.inputs import all_finite
from canter.inference.playing import Player, Round, rounds
from canter.runs.progress import slow_work_printer
from canter.team import AGENT_RETURN, TEAM_RETURN
from canter.training.best_rating import Score

MAX_STEPS = 100_000


@dataclass(frozen=True, eq=False)
class Evaluation(Mapping[str, float]):
    """The result of `Trainer.evaluate`: undiscounted episode returns in the env's units, and their statistics.

    It is also a read-only mapping of its summary numbers, so `result.mean_reward` equals `result["mean_reward"]`, and
    `dict(result)` has them all. The mapping also has the means "success_rate", "info/KEY", "agent_return/NAME" and
    "team_return/NAME", where they apply.

    With several agents, `returns` and its statistics are those of the team that learned. If several teams learned, or
    one team's agents have opposed rewards, those statistics are NaN and are left out of the mapping.

    Attributes:
        mean_reward: The mean return of the episodes.
        std_reward: The standard deviation of their returns.
        min_reward: The lowest return.
        max_reward: The highest return.
        mean_length: The mean number of steps in an episode.
        n_episodes: The number of episodes that were run.
        n_cut_off: How many of them were cut off at `max_steps`. Their returns cover only the steps that were run.
        returns: Each episode's return, `[n_episodes]`.
        lengths: Each episode's number of steps, `[n_episodes]`.
        infos: For each of the run's `info_keys`, and for `is_success` if the env reports it, the value at each
            episode's last step, `[n_episodes]`.
        agent_returns: With several agents, each agent's returns, `[n_episodes]`, by its name.
        team_returns: With teams, each team's returns, `[n_episodes]`, by its name.
    """

    mean_reward: float
    std_reward: float
    min_reward: float
    max_reward: float
    mean_length: float
    n_episodes: int
    n_cut_off: int
    returns: np.ndarray = field(repr=False)
    lengths: np.ndarray = field(repr=False)
    infos: dict[str, np.ndarray] = field(repr=False)
    agent_returns: dict[Any, np.ndarray] = field(default_factory=dict, repr=False)
    team_returns: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    @property
    def success_rate(self) -> float | None:
        """The share of episodes whose last `info` had a true `is_success`, or None if no episode had that key."""
        return self.get("success_rate")

    @property
    def score(self) -> float:
        """The number by which the best policy is chosen: `mean_reward`, or in a turn-based game the Elo rating."""
        return self.mean_reward

    @property
    def _score(self) -> Score:
        return Score(self.score)

    def as_metrics(self, *prefixes: str) -> dict[str, float]:
        """Return the evaluation as a row of metrics, as a run logs it.

        Args:
            *prefixes: Words to put before each name, joined by underscores. "eval" gives `eval_mean_reward`.

        Returns:
            `mean_reward`, `mean_length`, the means of the infos and of the agents' and teams' returns, and `cut_off` if
                any episode was cut off, each under its prefixed name.
        """
        row = {name: self[name] for name in ("mean_reward", "mean_length") if name in self} | self._means()
        row |= {"cut_off": self.n_cut_off} if self.n_cut_off else {}
        return {"_".join(filter(None, (*prefixes, name))): value for name, value in row.items()}

    def __getitem__(self, name: str) -> float:
        return self._summary()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._summary())

    def __len__(self) -> int:
        return len(self._summary())

    def _summary(self) -> dict[str, float]:
        figures = {x.name: getattr(self, x.name) for x in fields(self) if x.repr}
        return {name: value for name, value in figures.items() if not math.isnan(value)} | self._means()

    def _means(self) -> dict[str, float]:
        own = (TEAM_RETURN, self.team_returns), (AGENT_RETURN, self.agent_returns)
        return means_of(self.infos | {f"{prefix}{name}": x for prefix, each in own for name, x in each.items()})


def evaluate(
    policy: Player,
    compiled: CompiledPlayer | None,
    envs: HostEnvs,
    n_episodes: int,
    seed: int,
    max_steps: int | None,
    progress: bool | None,
    info_keys: Sequence[str] = (),
) -> Evaluation:
    """Run whole episodes, and summarize them.

    With no `max_steps`, an env whose first episodes all reach `MAX_STEPS` is taken to be endless.

    `compiled` is the same policy in the same envs, if they can be played so.
    """
    limit, report = max_steps or MAX_STEPS, slow_work_printer(progress)

    def play(all_rounds: Iterator[Round | CompiledRound]) -> list[Round | CompiledRound]:
        played: list[Round | CompiledRound] = []

        def status() -> str:
            done = sum(round_.n_episodes for round_ in played[:-1])
            return f"Evaluating episode {done + 1:,} of {n_episodes:,}: step {played[-1].lengths.max():,}/{limit:,}"

        for round_ in all_rounds:
            played.append(round_)
            for _ in round_.moves():
                if not all_finite(round_.returns):
                    raise NonFiniteError(
                        f"A reward was NaN or infinite at step {round_.lengths.max():,} of an evaluation episode."
                    )
                report(status)
            if max_steps is None and played[0].cut_off.all():
                break
        return played

    played = []
    if compiled:
        with contextlib.suppress(NeedsHost):
            played = play(compiled.rounds(n_episodes, seed, limit))
    played = played or play(rounds(policy, envs, n_episodes, seed, limit))
    returns, lengths = np.concatenate([x.returns for x in played]), np.concatenate([x.lengths for x in played])
    if n_cut_off := sum(int(x.cut_off.sum()) for x in played):
        message = f"Evaluation cut off episodes that had not ended after max_steps={limit:,}."
        warnings.warn(message + " Set max_steps, or give the env a time limit." * (max_steps is None), stacklevel=4)
    statistics = (returns.mean(), returns.std(), returns.min(), returns.max(), lengths.mean())
    mean, std, low, high, length = map(float, statistics)
    reported = [info for round_ in played for info in round_.infos]
    keys = [*info_keys, *[SUCCESS] * any(SUCCESS in info for info in reported)]
    infos = {key: column_of(reported, key) for key in keys}
    return Evaluation(mean, std, low, high, length, len(returns), n_cut_off, returns, lengths, infos)
