"""The defaults that adapt to `n_envs`, so that an algorithm learns well from one env or from thousands."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from canter.algorithms.base import Algorithm
from canter.algorithms.off_policy.dqn import DQN
from canter.algorithms.on_policy.ppo import PPO
from canter.algorithms.on_policy.recurrent_ppo import RecurrentPPO
from canter.errors import InvalidHyperparameter

MANY_ENVS = 64
_SHORTEST_ROLLOUT = 32  # Advantages are summed along it, and GAE's usual lambda looks about 20 steps ahead.
_FEWEST_EPOCHS = 5
# Many envs mean long runs, in which a policy's noise dies away. With none left, it never recovers from a bad update.
_LEAST_ENT_COEF = 0.01
_SIMULATOR_KL = 0.01
_LEAST_HELD, _LEAST_BEFORE_LEARNING = 256, 8  # Of each env's steps.
_STEPS_OF_EACH_ON_POLICY, _STEPS_OF_EACH_WITH_REPLAY = 6_400, 1_600


def keep_pace(algorithm: Any, tuned: Any, chosen: Collection[str]) -> Algorithm:
    """`algorithm`, with the keys that the user has not `chosen` adapted from `tuned.n_envs` to its own `n_envs`."""
    if algorithm.n_envs == tuned.n_envs:
        return algorithm
    free = pace_keys(algorithm).difference(chosen)
    paced = (_rollout_keys if algorithm.data().on_policy else _replay_keys)(algorithm, tuned, free)
    return dataclasses.replace(algorithm, **{key: value for key, value in paced.items() if key in free})


def paced_timesteps(algorithm: Algorithm, preset: int | None) -> int:
    """The default length of a run. Many envs need more than a `preset`'s, or each would take only a few steps."""
    return max(preset or algorithm.usual_steps, least_timesteps(algorithm))


def least_timesteps(algorithm: Algorithm) -> int:
    each = _STEPS_OF_EACH_ON_POLICY if algorithm.data().on_policy else _STEPS_OF_EACH_WITH_REPLAY
    return each * algorithm.n_envs if _has_many_envs(algorithm) else 0


def simulator_envs(algorithm: type[Algorithm], on_accelerator: bool) -> int:
    """The default `n_envs` for a simulator that gains from a wide batch. With replay, the updates cost more than it."""
    if algorithm.needs_dataset:
        return algorithm.n_envs
    on_cpu, on_gpu = (16, 128) if hasattr(algorithm, "buffer_size") else (MANY_ENVS, 2048)
    return on_gpu if on_accelerator else on_cpu


def simulator_keys(algorithm: type[Algorithm], chosen: Collection[str]) -> dict[str, float]:
    """Further defaults for a simulator. A precise policy has little noise, so a step of the usual size can wreck it."""
    sets_rate = {"learning_rate", "optimizer", "adaptive_kl"}.intersection(chosen)
    return {"adaptive_kl": _SIMULATOR_KL} if issubclass(algorithm, PPO | RecurrentPPO) and not sets_rate else {}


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
    """The keys that `keep_pace` may set."""
    data = algorithm.data()
    keys = ["n_steps"] if data.on_policy else ["train_freq", "gradient_steps"]
    if _has_many_envs(algorithm):
        keys += ["batch_size", "n_epochs"] if data.on_policy else ["batch_size", "buffer_size", "learning_starts"]
    if isinstance(algorithm, DQN):
        keys.append("target_update_interval")
    counts = {key for key in keys if isinstance(getattr(algorithm, key, None), int)}
    return counts | ({"ent_coef"} if _has_many_envs(algorithm) and isinstance(algorithm, PPO | RecurrentPPO) else set())


def _has_many_envs(algorithm: Algorithm) -> bool:
    return algorithm.n_envs >= MANY_ENVS and algorithm.data().learns_online


def _rollout_keys(algorithm: Any, tuned: Any, free: Collection[str]) -> dict[str, float]:
    """A rollout keeps its size until that would make it too short. It then grows, and its minibatches with it."""
    if "n_steps" not in pace_keys(algorithm):
        return {}
    usual = tuned.n_steps * tuned.n_envs
    # A recurrent policy's gradients reach back no further than the rollout.
    shortest = tuned.n_steps if isinstance(algorithm, RecurrentPPO) else min(tuned.n_steps, _SHORTEST_ROLLOUT)
    shortest = max(shortest, getattr(algorithm, "sequence_length", None) or 1)
    n_steps = max(shortest, usual // algorithm.n_envs) if "n_steps" in free else algorithm.n_steps
    growth = max(1, min(n_steps * algorithm.n_envs / usual, algorithm.n_envs / tuned.n_envs))
    keys = {"n_steps": n_steps}
    if "batch_size" in free:
        keys["batch_size"] = tuned.batch_size * _root_in_doublings(growth)
    if "n_epochs" in free:
        keys["n_epochs"] = max(min(tuned.n_epochs, _FEWEST_EPOCHS), tuned.n_epochs // _root_in_doublings(growth))
    if "ent_coef" in free:
        keys["ent_coef"] = tuned.ent_coef or _LEAST_ENT_COEF
    return keys


def _replay_keys(algorithm: Any, tuned: Any, free: Collection[str]) -> dict[str, int]:
    """Keep the updates per env step until the envs would mostly wait for them. Beyond that, grow the batches."""
    n_envs, usual = algorithm.n_envs, _steps_per_update(tuned)
    keys = {}
    if "buffer_size" in free:
        keys["buffer_size"] = max(tuned.buffer_size, _LEAST_HELD * n_envs)
    if "learning_starts" in free:
        keys["learning_starts"] = tuned.learning_starts and max(tuned.learning_starts, _LEAST_BEFORE_LEARNING * n_envs)
    if "train_freq" in free and "gradient_steps" in free:
        train_freq = max(1, tuned.train_freq * tuned.n_envs // n_envs)
        wanted = max(1, round(train_freq * n_envs / usual))
        updates = min(wanted, MANY_ENVS * tuned.gradient_steps)
        keys |= {"train_freq": train_freq, "gradient_steps": updates}
        if "batch_size" in free:
            keys["batch_size"] = tuned.batch_size * _root_in_doublings(wanted / updates)
        rarer = wanted / updates
    else:
        rarer = min(n_envs / tuned.n_envs, _steps_per_update(algorithm) / usual)
    if "target_update_interval" in free:  # As far as more envs make updates rarer, the target waits longer.
        keys["target_update_interval"] = round(tuned.target_update_interval * max(1, rarer))
    return keys


def _root_in_doublings(growth: float) -> int:
    """The largest power of two that is at most its square root."""
    return 2 ** int(math.log2(growth) / 2)


def _steps_per_update(algorithm: Any) -> float:
    return algorithm.n_envs * getattr(algorithm, "train_freq", 1) / getattr(algorithm, "gradient_steps", 1)
