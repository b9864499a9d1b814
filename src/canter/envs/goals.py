"""Goal envs: finds an env's `compute_reward`, checks it against real steps, and calls it from compiled code.

The replay buffer stores no `info`, so the env's functions always receive the info of one ordinary step.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.arrays import Array
from canter.envs.goal_probe import STEPS, Played, WithInfo, play
from canter.envs.source import EnvSource
from canter.envs.vec_env import VecEnv, describe_error
from canter.envs.wrappers import layers
from canter.errors import EnvError
from canter.runs import signals
from canter.steps import ACHIEVED, DESIRED, Spec, goal_entries

_ROUNDING = 1e-4
CONTRACT = "each step's reward must be compute_reward(obs['achieved_goal'], obs['desired_goal'], info)"
_found: weakref.WeakKeyDictionary[EnvSource, "Goals"] = weakref.WeakKeyDictionary()


class Scores(NamedTuple):
    """The rewards and terminations that the env computes for pairs of goals. A reward is NaN if the env raised."""

    reward: Array
    terminated: Array


class _Info(dict[str, Any]):
    """An info that notes whether it is read."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        self.was_read = True
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.was_read = True
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


class _GoalFunction:
    """Calls `compute_reward` or `compute_terminated` on batches: row by row, unless it proves to be vectorized."""

    def __init__(self, function: Callable[..., Any], played: Played, achieved: np.ndarray, desired: np.ndarray) -> None:
        self._function, self._info = function, played.infos[played.terminated.argmin()]
        watched = _Info(self._info)
        expected = self.each(achieved, desired, [watched] * len(achieved))
        self.reads_info = watched.was_read
        self._batch_info: Callable[[int], Any] | None = None
        # Gymnasium-Robotics passes a batch one info, and Stable-Baselines3 an array of them.
        for info_for in (lambda _: self._info, lambda n: np.full(n, self._info, object)):
            with contextlib.suppress(Exception):
                found = np.asarray(function(achieved.copy(), desired.copy(), info_for(len(achieved))), np.float64)
                if found.shape == expected.shape and np.allclose(found, expected, rtol=1e-5, atol=0):
                    self._batch_info = info_for
                    break

    def __call__(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self._batch_info is None:
            return self.each(achieved, desired, [self._info] * len(achieved))
        return np.asarray(self._function(achieved.copy(), desired.copy(), self._batch_info(len(achieved))), np.float64)

    def each(self, achieved: np.ndarray, desired: np.ndarray, infos: Sequence[Any]) -> np.ndarray:
        found = list(map(self._function, achieved.copy(), desired.copy(), infos))
        return np.array(found, np.float64).reshape(len(achieved))

    def traced(self, achieved: jax.Array, desired: jax.Array) -> jax.Array:
        found = jax.vmap(lambda *goals: jnp.asarray(self._function(*goals, self._info)))(achieved, desired)
        return found.astype(jnp.float32).reshape(len(achieved))


class Goals:
    """An env's goal functions, checked against random steps. Raises `EnvError` if relabeling would be wrong.

    `best` is the reward for a goal that is met exactly. If `reads_info`, a real reward may differ from the computed
    one; with `adds_info`, by a term that is the same for every goal. `failure` is what a function raised in training.
    """

    failure: Exception | None = None

    def __init__(self, chain: Sequence[Any], played: Played, is_jax: bool) -> None:
        """`chain` is the env and each env inside it."""
        place, ending_place = (_place_of(name, chain) for name in ("compute_reward", "compute_terminated"))
        # Each achieved goal beside the real goal, itself, the next one, and one from another episode.
        others = [played.achieved, *(np.roll(played.achieved, -by, axis=0) for by in (1, STEPS))]
        desired = np.concatenate([played.desired, *others]).astype(played.desired.dtype)
        achieved = np.concatenate([played.achieved] * 4)
        self._reward, self._ending = _GoalFunction(chain[place].compute_reward, played, achieved, desired), None
        if ending_place < len(chain):
            with contextlib.suppress(NotImplementedError):  # A base class's stub.
                self._ending = _GoalFunction(chain[ending_place].compute_terminated, played, achieved, desired)
        self._functions = [function for function in (self._reward, self._ending) if function]
        self.says_endings, self.reads_info = self._ending is not None, self._reward.reads_info

        rewards = self._reward(achieved, desired).reshape(4, -1)
        if not np.isfinite(rewards).all():
            raise EnvError("its compute_reward gives a number that is not finite")
        self.best, self._largest = float(rewards[1].max()), float(np.abs(rewards).max())
        true = self._reward.each(achieved, desired, played.infos * 4).reshape(4, -1)
        self._check_real_steps(played, true[0])
        self._check_wrappers(chain[:place], np.unique(true))
        if (true == true[1]).all():
            raise EnvError("its compute_reward gives the same reward whatever the desired_goal that it is passed")
        explained = self.alike(played.reward, rewards[0])
        is_sum = self.alike(true, rewards + (true[0] - rewards[0])).all()
        self.adds_info = bool(self.reads_info and is_sum and not explained.all())
        if not self.adds_info and (explained.mean() < 0.5 or not self.alike(true, rewards)[:, explained].all()):
            raise EnvError(
                "replay keeps no info, and what its compute_reward takes from info is not just a term that is added "
                "whatever the goal; put those values in achieved_goal"
            )
        self._check_endings(played, achieved, desired)
        self.is_traceable = is_jax and self._can_trace(achieved, desired)

    def alike(self, first: Array, second: Array) -> Array:
        """Whether rewards differ by no more than rounding."""
        return abs(first - second) <= _ROUNDING * (abs(second) + self._largest / 10)

    def is_penalty(self, reward: Array, computed: Array, terminated: Array) -> Array:
        """Whether a step ends its episode short of the goal with less than its computed reward, as a crash may."""
        return terminated & (reward < computed) & ~self.alike(computed, self.best)

    def score(self, spec: Spec, achieved: jax.Array, desired: jax.Array) -> Scores:
        """Compute rewards and terminations inside compiled code, for encoded goals with any leading axes."""
        space, offsets = goal_entries(spec.observation_space), spec.goal_offsets
        shape = space[ACHIEVED].shape

        def called(xp: Any, *goals: Array) -> Scores:
            rows = [
                (x.reshape(-1, *shape) + xp.asarray(offsets[key])[None]).astype(
                    space[key].dtype if xp is np else jax.dtypes.canonicalize_dtype(space[key].dtype)
                )
                for key, x in zip((ACHIEVED, DESIRED), goals, strict=True)
            ]
            leading = goals[0].shape[: goals[0].ndim - len(shape)]
            reward, *ending = ((f if xp is np else f.traced)(*rows).reshape(leading) for f in self._functions)
            return Scores(reward.astype(np.float32), ending[0] != 0 if ending else xp.zeros(leading, bool))

        def on_host(*goals: Array) -> Scores:
            try:
                return called(np, *map(np.asarray, goals))
            except Exception as error:  # Raised in here, it would take the learner's state with it.
                self.failure, leading = error, goals[0].shape[: goals[0].ndim - len(shape)]
                return Scores(np.full(leading, np.nan, np.float32), np.zeros(leading, bool))

        if self.is_traceable:
            with jax.numpy_dtype_promotion("standard"):
                return called(jnp, achieved, desired)
        leading = achieved.shape[: achieved.ndim - len(shape)]
        shapes = Scores(jax.ShapeDtypeStruct(leading, np.float32), jax.ShapeDtypeStruct(leading, bool))
        return jax.pure_callback(on_host, shapes, achieved, desired, vmap_method="broadcast_all")

    def _check_real_steps(self, played: Played, computed: np.ndarray) -> None:
        wrong = ~self.alike(played.reward, computed)
        if wrong.mean() < 0.5:  # A penalty is the exception.
            wrong &= ~self.is_penalty(played.reward, computed, played.terminated)
        if wrong.any():
            raise EnvError(
                f"a step's reward was {played.reward[wrong][0]:g} where compute_reward gives {computed[wrong][0]:g}; "
                f"{CONTRACT}, so a wrapper that changes rewards or goals needs a compute_reward of its own"
            )

    def _check_wrappers(self, wrappers: Sequence[Any], rewards: np.ndarray) -> None:
        """Test each `RewardWrapper` directly, since random steps may never earn the reward that it changes."""
        for wrapper in (x for x in wrappers if isinstance(x, gymnasium.RewardWrapper)):
            if not all(self.alike(wrapper.reward(reward), reward) for reward in rewards):
                raise EnvError(
                    f"{type(wrapper).__name__} changes the rewards that compute_reward gives; remove that wrapper, or "
                    "give it a compute_reward of its own"
                )

    def _check_endings(self, played: Played, achieved: np.ndarray, desired: np.ndarray) -> None:
        if self._ending is None:
            return
        true = self._ending.each(achieved, desired, played.infos * 4).reshape(4, -1) != 0
        if (true[0] & ~played.terminated).any():
            raise EnvError("a step did not end its episode although compute_terminated says that it does")
        if (true != (self._ending(achieved, desired).reshape(4, -1) != 0))[:, ~played.terminated].any():
            raise EnvError("replay keeps no info, and its compute_terminated needs that to tell whether a goal is met")

    def _can_trace(self, achieved: np.ndarray, desired: np.ndarray) -> bool:
        with contextlib.suppress(Exception):  # Then it is written in NumPy.
            for function in self._functions:
                jax.eval_shape(function.traced, achieved, desired)
            return True
        return False


def has_goals(spec: Spec) -> bool:
    """Whether observations have an `achieved_goal` and a `desired_goal`."""
    return not spec.team and goal_entries(spec.observation_space) is not None


def goals_of(source: EnvSource) -> Goals:
    """The env's goal functions. If they are unusable, the `EnvError` gives the reason as part of a sentence."""
    if source in _found:
        return _found[source]
    if not has_goals(source.spec):
        raise EnvError(f"its observation is no Dict with the entries {ACHIEVED} and {DESIRED}")
    space = goal_entries(source.spec.observation_space)
    if not _are_alike(space[ACHIEVED], space[DESIRED]):
        raise EnvError(f"its two goals must be arrays of one kind, but are {space[ACHIEVED]} and {space[DESIRED]}")
    jax_env = source.real_jax_env
    with source.for_evaluation(1, None) as envs, signals.interruptible():
        chain = _inward(jax_env or next(iter(envs.envs), None))
        if (place := _place_of("compute_reward", chain)) == len(chain):
            raise EnvError(
                "it has no method compute_reward(achieved_goal, desired_goal, info) in this process; if that is inside "
                "a vector env's workers, pass an id or a function that makes one env"
            )
        own = goal_entries(getattr(chain[place], "single_observation_space", chain[place].observation_space))
        if own is not None and own[ACHIEVED].shape != space[ACHIEVED].shape:
            raise EnvError(
                f"its compute_reward takes goals of shape {own[ACHIEVED].shape}, but frame_stack or a wrapper gives "
                f"them the shape {space[ACHIEVED].shape}; remove that"
            )
        played = play(VecEnv([WithInfo(jax_env)]) if jax_env else envs, source.spec)
    try:
        _found[source] = Goals(chain, played, bool(jax_env))
    except EnvError:
        raise
    except Exception as error:
        raise EnvError(f"a goal function failed on one step's goals and info, with {describe_error(error)}") from error
    return _found[source]


def _are_alike(achieved: spaces.Space, desired: spaces.Space) -> bool:
    if isinstance(achieved, spaces.Box) and isinstance(desired, spaces.Box):
        is_bytes = {leaf.dtype.char in "B?" for leaf in (achieved, desired)}
        return achieved.shape == desired.shape and len(is_bytes) == 1
    return achieved == desired and achieved.shape is not None


def _inward(env: Any) -> list[Any]:
    """`env` and each env inside it; of a vector env's members, the first."""
    chain = list(layers(env))
    members = getattr(chain[-1], "envs", None) if chain else None
    return chain + _inward(members[0]) if isinstance(members, list | tuple) and members else chain


def _place_of(method: str, chain: Sequence[Any]) -> int:
    """The index of the outermost layer that defines `method` itself, or the chain's length if none does."""
    return [*(callable(inspect.getattr_static(layer, method, None)) for layer in chain), True].index(True)
