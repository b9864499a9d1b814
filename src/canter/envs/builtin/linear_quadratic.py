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
    """A Gymnasium env with linear dynamics and quadratic costs, whose known optimum lets you check an algorithm.

    The observation is the state `x`, which starts at `[0.5, -0.5, 0.5, ...]`. For an action `u`:

        reward = -sum(x**2) - 0.1 * sum(u**2)
        next_x = 0.9 * x + 0.1 * u

    An episode terminates when the norm of `next_x` exceeds 10. Over a long episode, the best policy is
    `u = -1.938 * x`, with an undiscounted return of `-0.686 * dim`.

    A `Trainer` trains on the JAX port from `jax_twin`, and evaluates on copies of this env. It steps a subclass, a
    patched env or a wrapped env in Python.

    Args:
        dim: The size of the state and of the action.
        max_steps: The number of steps after which an episode is truncated.
        max_action: The bound of the action space, `[-max_action, max_action]`. `step` does not clip actions to it.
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
        """Starts a new episode, always from the same state.

        Args:
            seed: Accepted for Gymnasium's interface. The env has no randomness.
            options: Accepted for Gymnasium's interface, and ignored.

        Returns:
            `(observation, info)`.
        """
        super().reset(seed=seed)
        self._state, self._elapsed = start_state(self.dim), 0
        return self._state.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Takes one action.

        Args:
            action: The action `u`, `[dim]`.

        Returns:
            `(observation, reward, terminated, truncated, info)`.
        """
        if self._state is None:
            raise EnvError("step needs a reset first.")
        action = np.asarray(action, np.float32)
        if action.shape != (self.dim,):
            raise DimensionMismatch(f"action has shape {action.shape}, but needs {(self.dim,)}.")
        self._state, reward, terminated = move(self._state, action)
        self._elapsed += 1
        return self._state.copy(), float(reward), bool(terminated), self._elapsed >= self.max_steps, {}

    def jax_twin(self) -> "JaxEnv":
        """Returns a JAX port of this env: a `JaxEnv` with the same dynamics, which can be compiled.

        Raises:
            EnvError: If a subclass or a patch has replaced `step` or `reset`.
        """
        from canter.envs.builtin.linear_quadratic_jax import LinearQuadraticJaxEnv

        if not moves_as_written(self):
            raise EnvError("This env's step or reset has been replaced, so its JAX port would be another env.")
        return LinearQuadraticJaxEnv(self)


_WRITTEN = {"step": LinearQuadraticEnv.step, "reset": LinearQuadraticEnv.reset}


def moves_as_written(env: LinearQuadraticEnv) -> bool:
    """Whether neither a subclass nor a patch has replaced its `step` or `reset`."""
    return all(getattr(getattr(env, name), "__func__", None) is method for name, method in _WRITTEN.items())
