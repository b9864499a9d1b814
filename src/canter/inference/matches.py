"""A policy with whoever else plays in its env, as evaluations, videos and printed games take it."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from canter.envs.by_name import maker_named
from canter.envs.vec_env import HostEnvs
from canter.errors import InvalidHyperparameter
from canter.inference.compiled_playing import CompiledPlayer
from canter.inference.evaluation import Evaluation, evaluate
from canter.inference.playing import Player
from canter.inference.policy import Inference, Policy
from canter.sides import RANDOM
from canter.training.checkpoint.file import checkpoint_path
from canter.training.loading import load_run

Compiler: TypeAlias = Callable[[int, bool, tuple[int, ...]], CompiledPlayer | None]
"""From a number of envs, `deterministic` and a seed to the policy in a compiled env, if there is one."""

_POLICY_STREAM = 4


class Limits(NamedTuple):
    """The last arguments of `evaluate`."""

    n_episodes: int
    seed: int
    max_steps: int | None
    progress: bool | None
    info_keys: Sequence[str]


class Match(ABC):
    """A policy together with any opponents.

    `player` chooses the actions in the envs that `seated` gives.
    """

    player: Player

    def seated(self, envs: HostEnvs) -> HostEnvs:
        """With any opponents that act inside them."""
        return envs

    def own_return(self, episode: int, total: float) -> float:
        """The policy's, in that episode, whose rewards came to `total`. NaN if it would mix opposed sides."""
        return total

    @abstractmethod
    def evaluate(self, envs: HostEnvs, limits: Limits, compiler: Compiler) -> Evaluation: ...


class SoloMatch(Match):
    """In an env with one agent."""

    def __init__(self, inference: Inference, deterministic: bool, seed: int) -> None:
        self.player, self._deterministic = own_policy(inference, deterministic, seed), deterministic

    def evaluate(self, envs: HostEnvs, limits: Limits, compiler: Compiler) -> Evaluation:
        compiled = compiler(envs.n_envs, self._deterministic, (limits.seed, _POLICY_STREAM))
        return evaluate(self.player, compiled, envs, *limits)


def own_policy(inference: Inference, deterministic: bool, seed: int) -> Policy:
    return Policy(inference, deterministic, (seed, _POLICY_STREAM), copy=False)


def read_opponent(given: Any) -> Inference | Callable[[Any], Any] | str:
    """`RANDOM`; a function, from itself or `file.py:name`; or a run's policy, from its Trainer or its path."""
    if isinstance(given, str) and given == RANDOM:
        return given
    if isinstance(given, str) and given.rpartition(":")[0].endswith(".py"):
        given = maker_named(given)
    elif isinstance(given, str | os.PathLike):
        with contextlib.closing(load_run(checkpoint_path(os.fspath(given)))) as run:
            return Inference(run.learner)
    if isinstance(found := getattr(given, "_inference", None), Inference) and not isinstance(given, Policy):
        return found
    if not callable(given):
        raise InvalidHyperparameter(
            f'An opponent must be "random", a function, a Trainer or the path of a run; got {given!r}.'
        )
    return given
