"""Scoring a policy on whole episodes."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

import numpy as np

from canter.envs.vec_env import HostEnvs
from canter.errors import NonFiniteError
from canter.inference.compiled_playing import CompiledPlayer, CompiledRound, NeedsHost
from canter.inference.inputs import all_finite
from canter.inference.playing import Player, Round, rounds
from canter.runs.progress import slow_work_printer

MAX_STEPS = 100_000


@dataclass(frozen=True)
class Evaluation(Mapping[str, float]):
    """Undiscounted episode returns, in the env's own units. Read a field as an attribute or as a key.

    `n_cut_off` counts the episodes that were stopped at `max_steps`, whose returns are those of the steps played.
    """

    mean_reward: float
    std_reward: float
    min_reward: float
    max_reward: float
    mean_length: float
    n_episodes: int
    n_cut_off: int = 0

    def __getitem__(self, name: str) -> float:
        return asdict(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(asdict(self))

    def __len__(self) -> int:
        return len(asdict(self))


def evaluate(
    policy: Player,
    compiled: CompiledPlayer | None,
    envs: HostEnvs,
    n_episodes: int,
    seed: int,
    max_steps: int | None,
    progress: bool | None,
) -> Evaluation:
    """With no `max_steps`, an env whose first episodes all reach `MAX_STEPS` is taken to be endless.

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
        warnings.warn(message + " Set max_steps, or give the env a time limit." * (max_steps is None), stacklevel=3)
    statistics = (returns.mean(), returns.std(), returns.min(), returns.max(), lengths.mean())
    mean, std, low, high, length = map(float, statistics)
    return Evaluation(mean, std, low, high, length, len(returns), n_cut_off)
