"""The scores of policies that have learned nothing: random actions, and a constant action."""

import contextlib
from typing import Any

import jax
import numpy as np

from canter.envs.source import EnvSource
from canter.inference.evaluation import evaluate
from canter.inference.playing import Player
from canter.inference.recording import Recorder
from canter.steps import Spec, Tree

RANDOM, IDLE = "random play", "doing nothing"


class _Constant:
    def __init__(self, spec: Spec, action: Any) -> None:
        self._spec, self._action = spec, action

    def reset(self) -> None: ...

    def act_on_whole(self, obs: Tree, reward: np.ndarray) -> Tree:
        return self._spec.decode_action(jax.tree.map(lambda x: np.repeat(x[None], len(reward), axis=0), self._action))


def untrained_scores(env: Any, n_episodes: int, seed: int) -> dict[str, float]:
    """To do nothing is to hold the middle of a continuous action's range, or whichever choice then does best.

    The agents of a team all hold the same choice.
    """
    with contextlib.closing(EnvSource(env)) as source, source.for_evaluation(min(n_episodes, 10), None) as envs:
        spec = source.spec

        def score(player: Player) -> float:
            return evaluate(player, None, envs, n_episodes, seed, None, False).mean_reward

        return {RANDOM: score(Recorder(spec, None, 1, seed)), IDLE: max(score(_Constant(spec, x)) for x in _held(spec))}


def _held(spec: Spec) -> list[Tree]:
    middle, options = np.zeros(spec.action_size), np.arange(min(spec.action_choices, default=1))
    if spec.action_kind == "composite":
        return [(np.full(len(spec.action_choices), option), middle) for option in options]
    return list(options) if spec.action_choices else [middle]
