"""Folding consecutive steps into n-step transitions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from canter.arrays import Array, Operands, framework_of, stop_gradient
from canter.errors import DimensionMismatch
from canter.primitives import checks
from canter.primitives.buffers.fields import as_numbers
from canter.primitives.buffers.transitions import Transition
from canter.primitives.estimators import n_step_return
from canter.saved_arrays import savable

__all__ = ["NStepBuffer", "Transition"]

_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class NStepBuffer:
    """Turns consecutive env steps into n-step transitions, to be stored in a replay buffer.

        reward = r[t] + gamma * r[t+1] + ... + gamma**(k-1) * r[t+k-1]
        discount = gamma**k

    `k` is `n`, or less if the episode ends first. A transition has the `obs` and `action` of its first step, and the
    `next_obs` and end flags of its last. Store the transitions in a replay buffer with `n_envs=1`, however many envs
    they come from.

    Arrays stay in their framework and on their device. Only the two end flags are read on the host, because they decide
    how many transitions are complete.

    Args:
        n: The most steps in one transition.
        gamma: The discount factor, from 0 to 1.
        n_envs: The number of envs whose steps are pushed together.
    """

    def __init__(self, n: int, gamma: float = 0.99, *, n_envs: int = 1) -> None:
        checks.in_range("gamma", gamma, 0, 1)
        self._n, self._gamma = checks.count("n", n), float(gamma)
        self._pending: list[list[dict[str, Any]]] = [[] for _ in range(checks.count("n_envs", n_envs))]

    def __len__(self) -> int:
        """The number of steps whose transitions are not complete yet."""
        return sum(map(len, self._pending))

    def push(
        self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: Any, truncated: Any = False
    ) -> list[Transition]:
        """Adds one step of every env, and returns the transitions that the step completes.

        With one env, the `n_envs` axis may be left out. A call that raises changes nothing.

        Args:
            obs: The observations that were acted on, `[n_envs, ...]`.
            action: The actions taken, `[n_envs, ...]`.
            reward: The rewards received, `[n_envs]`.
            next_obs: The observations that the step led to, `[n_envs, ...]`, such as `VecStep.final_obs`.
            terminated: Whether each env reached a terminal state, `[n_envs]`.
            truncated: Whether a time limit cut each episode off: `[n_envs]`, or one value for all.

        Returns:
            A list of `Transition`, each with no batch axis. An env adds none in the first `n - 1` steps of an episode,
            then one in each step, and all that remain when the episode ends.
        """
        steps = self._split(obs, action, reward, next_obs, terminated, truncated)
        complete = []
        for pending, step in zip(self._pending, steps, strict=True):
            pending.append(step)
            complete += self._release(pending, 0 if step["terminated"] or step["truncated"] else self._n - 1)
        return complete

    def flush(self) -> list[Transition]:
        """Returns all pending steps as a list of shorter transitions. Call it before a reset in mid-episode."""
        return [transition for pending in self._pending for transition in self._release(pending, 0)]

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of each env's pending steps, which `torch.save` and `torch.load` also accept."""
        return {
            name: [[_map(fn, step) for step in pending] for pending in self._pending]
            for name, fn in (("pending", _to_save), ("is_numpy", lambda x: framework_of(x) == "numpy"))
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores saved pending steps.

        Args:
            state: The `state_dict()` of a buffer with the same `n` and `n_envs`.
        """
        saved = state.get("pending", [])
        if len(saved) != len(self._pending) or max(map(len, saved)) >= self._n:
            raise DimensionMismatch(
                f"state has {[len(steps) for steps in saved]} pending steps per env, "
                f"but needs {len(self._pending)} envs with fewer than {self._n} each."
            )
        kinds = state.get("is_numpy") or [[_map(lambda _: False, step) for step in pending] for pending in saved]
        self._pending = [
            [_map(_restored, *pair) for pair in zip(*env, strict=True)] for env in zip(saved, kinds, strict=True)
        ]

    def _split(self, *fields: Any) -> list[dict[str, Any]]:
        """Each env's own step, checked, and copied since an env may edit its arrays in place."""
        step = dict(zip(_FIELDS, fields, strict=True))
        for name in ("reward", "terminated", "truncated"):
            if framework_of(step[name]) == "numpy":
                step[name] = as_numbers(name, step[name])
        # Rewards of two frameworks are refused now, since summing them would fail after the step is stored.
        framework_of(step["reward"], *(held["reward"] for pending in self._pending for held in pending))
        step = _map(_snapshot, step)
        n_envs = len(self._pending)
        leading = () if n_envs == 1 and np.ndim(step["reward"]) == 0 else (n_envs,)
        for name, value in step.items():
            if name in ("obs", "action", "next_obs"):
                _map(lambda x, name=name: _check_axis(name, x, leading), value)
            elif (shape := tuple(np.shape(value))) != leading and not (name == "truncated" and shape == ()):
                raise DimensionMismatch(f"{name} has shape {shape}, but needs {leading} for n_envs={n_envs}.")
        if (found := _map(np.shape, step["next_obs"])) != (needed := _map(np.shape, step["obs"])):
            raise DimensionMismatch(f"next_obs has shape {found}, but needs the shape of obs, {needed}.")
        for name in ("terminated", "truncated"):
            step[name] = np.broadcast_to(np.array(step[name].tolist(), bool), leading)
        steps = [_map(lambda x, env=env: x[env], step) for env in range(n_envs)] if leading else [step]
        return [one | {name: bool(one[name]) for name in ("terminated", "truncated")} for one in steps]

    def _release(self, pending: list[dict[str, Any]], keep: int) -> list[Transition]:
        complete = []
        while len(pending) > keep:
            operands, last = Operands(*(step["reward"] for step in pending)), pending[-1]
            rewards = operands.xp.stack([operands.real(step["reward"]) for step in pending])
            total, discount, _ = n_step_return(
                rewards, operands.xp.zeros_like(rewards, dtype=operands.xp.bool), self._gamma
            )
            first = pending.pop(0)
            ends = last["next_obs"], last["terminated"], last["truncated"]
            complete.append(Transition(first["obs"], first["action"], total[()], *ends, discount[()]))
        return complete


def _map(fn: Callable[..., Any], value: Any, *others: Any) -> Any:
    if isinstance(value, Mapping):
        keys: Any = value
    elif isinstance(value, tuple):
        keys = range(len(value))
    else:
        return fn(value, *others)
    parts = {key: _map(fn, value[key], *[other[key] for other in others]) for key in keys}
    return tuple(parts.values()) if isinstance(value, tuple) else parts


def _to_save(x: Any) -> Any:
    if type(x) is bool:
        return x
    x = _snapshot(x)
    is_text = isinstance(x, np.ndarray) and x.dtype.kind in "OU"
    return x.tolist() if is_text else savable(x)


def _restored(x: Any, is_numpy: bool) -> Array:
    if type(x) is bool:
        return x
    return _snapshot(x.cpu().numpy() if is_numpy and framework_of(x) == "torch" else x)


def _snapshot(x: Any) -> Array:
    framework = framework_of(x)
    if framework == "numpy":
        return np.array(x)
    return stop_gradient(x).clone() if framework == "torch" else x


def _check_axis(name: str, x: Array, leading: tuple[int, ...]) -> None:
    if tuple(x.shape[: len(leading)]) != leading:
        raise DimensionMismatch(f"{name} has shape {tuple(x.shape)}, but needs {leading[0]} envs on axis 0.")
