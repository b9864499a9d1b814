"""A linear system with quadratic costs, whose optimal policy is known in closed form."""

from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from canter.arrays import Array
from canter.errors import DimensionMismatch, EnvError
from canter.primitives import checks

if TYPE_CHECKING:
    from canter.envs.jax_env import JaxEnv

DECAY, GAIN, ACTION_COST, RADIUS = 0.9, 0.1, 0.1, 10.0


def start_state(dim: int) -> np.ndarray:
    return np.resize(np.array([0.5, -0.5], np.float32), dim)


def move(state: Array, action: Array) -> tuple[Array, Array, Array]:
    """The next state, the reward and whether it terminates, for NumPy or JAX vectors."""
    reward = -(state * state).sum() - ACTION_COST * (action * action).sum()
    state = DECAY * state + GAIN * action
    return state, reward, (state * state).sum() > RADIUS**2


class LinearQuadraticEnv(gymnasium.Env):
    """Steer `x`, `[dim]`, from `[0.5, -0.5, ...]` to 0 with actions `u`, `[dim]`.

    A step pays `-|x|^2 - 0.1 |u|^2`, then sets `x = 0.9 x + 0.1 u`. It terminates when `|x| > 10` and truncates at
    `max_steps`. The action space is `[-max_action, max_action]`, but `step` does not clip.
    """

    def __init__(self, dim: int, max_steps: int, *, max_action: float = 1.0) -> None:
        self.dim, self.max_steps = checks.count("dim", dim), checks.count("max_steps", max_steps)
        checks.in_range("max_action", max_action, 0, above=True)
        self.max_action = max_action
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (self.dim,), np.float32)
        self.action_space = gymnasium.spaces.Box(-float(max_action), float(max_action), (self.dim,), np.float32)
        self._state: np.ndarray | None = None
        self._elapsed = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Return `(observation, info)`. The start is the same for every seed."""
        super().reset(seed=seed)
        self._state, self._elapsed = start_state(self.dim), 0
        return self._state.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Take `action`, `[dim]`, and return `(observation, reward, terminated, truncated, info)`."""
        if self._state is None:
            raise EnvError("step needs a reset first.")
        action = np.asarray(action, np.float32)
        if action.shape != (self.dim,):
            raise DimensionMismatch(f"action has shape {action.shape}, but needs {(self.dim,)}.")
        self._state, reward, terminated = move(self._state, action)
        self._elapsed += 1
        return self._state.copy(), float(reward), bool(terminated), self._elapsed >= self.max_steps, {}

    def jax_twin(self) -> "JaxEnv":
        """The same env as pure JAX functions, which trains compiled."""
        from canter.envs.builtin.linear_quadratic_jax import LinearQuadraticJaxEnv

        if not moves_as_written(self):
            raise EnvError("This env's step or reset has been replaced, so its JAX port would be another env.")
        return LinearQuadraticJaxEnv(self)


_WRITTEN = {"step": LinearQuadraticEnv.step, "reset": LinearQuadraticEnv.reset}


def moves_as_written(env: LinearQuadraticEnv) -> bool:
    """Whether neither a subclass nor a patch has replaced its `step` or `reset`."""
    return all(getattr(getattr(env, name), "__func__", None) is method for name, method in _WRITTEN.items())
