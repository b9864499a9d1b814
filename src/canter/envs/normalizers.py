"""Taking over from Gymnasium's normalising wrappers.

Their statistics live in each env object, so a new env, a checkpoint and an export would all lack them. They are
bypassed, and the Trainer's own normalisation does their job.
"""

import contextlib
from typing import Any

import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from canter.envs.wrappers import keeps_observations, keeps_rewards, layers
from canter.errors import EnvError

_REARRANGE = (wrappers.FrameStackObservation, wrappers.FlattenObservation, wrappers.vector.FlattenObservation)
_KEYS: dict[str, Any] = {
    "normalize_obs": (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    "normalize_reward": (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
}
_WIDE_CLIP = 5  # In standard deviations. The Trainer clips at 10.


def take_over(env: Any, outer: tuple[Any, ...] = ()) -> set[str]:
    """Bypass them in `env` itself, and return the config keys that take their place. A frozen one has no state."""
    chain, keys = (*outer, *layers(env)), set()
    if isinstance(chain[-1], AsyncVectorEnv):
        _refuse_in_workers(chain[-1])
    bypassed = []
    for place, wrapper in enumerate(chain):
        for key in (key for key, kinds in _KEYS.items() if isinstance(wrapper, kinds) and wrapper.update_running_mean):
            keys.add(key)
            bypassed += [wrapper, *(x for x in chain[:place] if _goes_with(x, wrapper, key))]
    for wrapper in (x for x in reversed(chain) if x in bypassed):
        wrapper.step, wrapper.reset = wrapper.env.step, wrapper.env.reset
    for member in chain[-1].envs if isinstance(chain[-1], SyncVectorEnv) else ():
        keys |= take_over(member, chain[:-1])
    return keys


def _goes_with(outer: Any, normalizer: Any, key: str) -> bool:
    """Whether `outer` only clips normalised values. One that might do more with them is refused."""
    is_obs = key == "normalize_obs"
    if keeps_observations(outer) or isinstance(outer, _REARRANGE) if is_obs else keeps_rewards(outer):
        return False
    if isinstance(outer, _KEYS[key]) or _only_clips(outer, is_obs):
        return True
    raise _refusal(type(normalizer).__name__, key, f"{type(outer).__name__} may rely on its output")


def _only_clips(wrapper: Any, is_obs: bool) -> bool:
    name, is_batch = "observation" if is_obs else "reward", hasattr(wrapper, "num_envs")
    shape = wrapper.env.observation_space.shape if is_obs else (wrapper.num_envs,) * is_batch
    given = np.array([-1e9, -_WIDE_CLIP, -0.3, 0, 1, _WIDE_CLIP, 1e9], np.float32)
    with contextlib.suppress(Exception):  # Then it is something else.
        found = np.array([getattr(wrapper, name + "s" * is_batch)(np.full(shape, x)) for x in given])
        expected = np.clip(given, min(found.min(), -_WIDE_CLIP), max(found.max(), _WIDE_CLIP))
        return found.shape[1:] == shape and np.allclose(found.T, expected)
    return False


def _refuse_in_workers(envs: AsyncVectorEnv) -> None:
    for key, (kind, _) in _KEYS.items():
        if any(f"<{kind.__name__}<" in member for member in envs.call("__repr__")):
            raise _refusal(kind.__name__, key, "it runs in an AsyncVectorEnv's worker")


def _refusal(name: str, key: str, reason: str) -> EnvError:
    return EnvError(
        f"The env's {name} keeps statistics that evaluation and checkpoints would lack, and Canter cannot take it "
        f"over, since {reason}. Remove {name}, and set {key}=True in the config."
    )
