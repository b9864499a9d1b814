"""The keys that follow `n_envs`, so that an algorithm learns alike from any number of envs."""

import dataclasses
from collections.abc import Collection
from typing import Any

from canter.algorithms.base import Algorithm
from canter.algorithms.off_policy.dqn import DQN
from canter.errors import InvalidHyperparameter


def keep_pace(algorithm: Any, tuned: Any, chosen: Collection[str]) -> Algorithm:
    """`algorithm`, with the keys that the user has not `chosen` moved from `tuned.n_envs` to its own `n_envs`."""
    free, n_envs = pace_keys(algorithm).difference(chosen), algorithm.n_envs
    if n_envs == tuned.n_envs:
        return algorithm
    if "n_steps" in free:
        # Fewer envs fill the same rollout. More do not shorten it, since advantages are summed along it.
        return dataclasses.replace(algorithm, n_steps=max(tuned.n_steps, tuned.n_steps * tuned.n_envs // n_envs))
    if {"train_freq", "gradient_steps"} <= free:
        train_freq = max(1, tuned.train_freq * tuned.n_envs // n_envs)
        updates = max(1, round(train_freq * n_envs / _steps_per_update(tuned)))
        return dataclasses.replace(algorithm, train_freq=train_freq, gradient_steps=updates)
    if "target_update_interval" in free:
        # As far as more envs make updates rarer, the target waits longer.
        rarer = min(n_envs / tuned.n_envs, _steps_per_update(algorithm) / _steps_per_update(tuned))
        interval = round(tuned.target_update_interval * max(1, rarer))
        return dataclasses.replace(algorithm, target_update_interval=interval)
    return algorithm


def check_target_lags(algorithm: Algorithm) -> None:
    """Refuse a number of envs that turns a target network into a copy of the network being trained."""
    if not isinstance(algorithm, DQN) or (algorithm.tau, algorithm.gradient_steps) != (1, 1):
        return
    if algorithm.train_freq < (interval := algorithm.target_update_interval) <= (steps := _steps_per_update(algorithm)):
        raise InvalidHyperparameter(
            f"With n_envs={algorithm.n_envs:,} and train_freq={algorithm.train_freq}, there is one update in "
            f"{steps:,.0f} env steps. target_update_interval={interval:,} counts env steps, so the target network "
            "would move at every update. Raise gradient_steps or target_update_interval."
        )


def pace_keys(algorithm: Algorithm) -> set[str]:
    """Those that `keep_pace` may set."""
    keys = ("n_steps",) if algorithm.data().on_policy else ("train_freq", "gradient_steps")
    counted_in_env_steps = {"target_update_interval"} if isinstance(algorithm, DQN) else set()
    return {key for key in keys if hasattr(algorithm, key)} | counted_in_env_steps


def _steps_per_update(algorithm: Any) -> float:
    return algorithm.n_envs * algorithm.train_freq / algorithm.gradient_steps
