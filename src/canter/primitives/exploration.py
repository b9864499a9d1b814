"""Exploration noise for deterministic policies."""

import sys
from typing import Any

import numpy as np

from canter.arrays import Array, Operands, Rng, Scalar, clamp, draw, framework_of, is_readable
from canter.errors import DimensionMismatch, InvalidDistribution, InvalidHyperparameter
from canter.primitives import checks
from canter.primitives.shapes import as_shape


class DeterministicPolicy:
    """A deterministic policy's action, with the bounds and the Gaussian noise that DDPG and TD3 apply to it.

    Noise is in the same units as the action: it is not scaled by the bounds.

    Args:
        action: The actor's output, `[..., dim]`.
        low: The lower bound of an action: one number, or `[dim]`.
        high: The upper bound of an action: one number, or `[dim]`.

    Raises:
        InvalidDistribution: If `action` holds NaN.
    """

    def __init__(self, action: Array, *, low: Array = -1.0, high: Array = 1.0) -> None:
        self._operands = operands = Operands(action)
        self._action = action = operands.real(action)
        for name, bound in (("low", low), ("high", high)):
            if tuple(np.shape(bound)) not in ((), tuple(action.shape[-1:])):
                raise DimensionMismatch(
                    f"{name} has shape {tuple(np.shape(bound))}, but needs () or {tuple(action.shape[-1:])}."
                )
        self._low, self._high = operands.coefficient(low), operands.coefficient(high)
        if is_readable(ordered := self._low <= self._high) and not np.asarray(ordered).all():
            raise InvalidHyperparameter(f"low must be at most high, got {low} and {high}.")
        if is_readable(action) and operands.xp.isnan(action).any():
            raise InvalidDistribution("action holds NaN.")

    def mode(self) -> Array:
        """Returns the action without noise, `clip(action, low, high)`, as `[..., dim]`."""
        return self._bounded(self._action)

    def explore(self, rng: Rng, sigma: Scalar = 0.1) -> Array:
        """Adds Gaussian exploration noise to the action.

            noisy = clip(action + sigma * N(0, 1), low, high)

        Args:
            rng: An `RlHandle`, a NumPy or PyTorch generator, or a JAX key. Under `jax.jit` it must be a key.
            sigma: The standard deviation of the noise.

        Returns:
            The noisy action, `[..., dim]`.
        """
        return self._bounded(self._action + self._noise(rng, sigma))

    def smooth_target(self, rng: Rng, sigma: Scalar = 0.2, clip: Scalar = 0.5) -> Array:
        """Adds clipped Gaussian noise to the action, which is TD3's target policy smoothing (arXiv:1802.09477).

            noise = min(max(sigma * N(0, 1), -clip), clip)
            smoothed = min(max(action + noise, low), high)

        Args:
            rng: An `RlHandle`, a NumPy or PyTorch generator, or a JAX key. Under `jax.jit` it must be a key.
            sigma: The standard deviation of the noise before it is clipped.
            clip: The largest size of the noise.

        Returns:
            The action to give the target critics, `[..., dim]`.
        """
        checks.in_range("clip", clip, 0)
        clip = self._operands.coefficient(clip)
        return self._bounded(self._action + clamp(self._noise(rng, sigma), -clip, clip))

    def _noise(self, rng: Rng, sigma: Scalar) -> Array:
        checks.in_range("sigma", sigma, 0)
        return self._operands.coefficient(sigma) * draw("normal", rng, self._action)

    def _bounded(self, action: Array) -> Array:
        return self._operands.result(clamp(action, self._low, self._high))


def ornstein_uhlenbeck_step(noise: Array, rng: Rng, theta: Scalar, sigma: Scalar) -> Array:
    """Advances Ornstein-Uhlenbeck noise by one step, as a pure function for use under `jax.jit`.

        next_noise = (1 - theta) * noise + sigma * N(0, 1)

    Args:
        noise: The noise of the previous step, of any shape `[...]`. Start each episode from zeros.
        rng: An `RlHandle`, a NumPy or PyTorch generator, or a JAX key. Under `jax.jit` it must be a key.
        theta: The fraction of the noise that decays in each step, from 0 to 1.
        sigma: The standard deviation of each step's new noise.

    Returns:
        The next noise, `[...]`.
    """
    return (1 - theta) * noise + sigma * draw("normal", rng, noise)


class OrnsteinUhlenbeck:
    """Ornstein-Uhlenbeck exploration noise, which is correlated in time, as in DDPG (arXiv:1509.02971).

        noise[t] = (1 - theta) * noise[t-1] + sigma * N(0, 1),  starting from 0

    The object keeps the noise as its state. Under `jax.jit`, use `ornstein_uhlenbeck_step` instead.

    Args:
        shape: The shape of the noise: an int, a tuple or a Box space.
        theta: The fraction of the noise that decays in each step, from 0 to 1.
        sigma: The standard deviation of each step's new noise.
    """

    def __init__(self, shape: Any, *, theta: float = 0.15, sigma: float = 0.2) -> None:
        checks.in_range("theta", theta, 0, 1)
        checks.in_range("sigma", sigma, 0)
        self._shape, self._theta, self._sigma = as_shape("shape", shape), float(theta), float(sigma)
        self._noise: Array | None = None

    def sample(self, rng: Rng) -> Array:
        """Advances the noise by one step, and returns it.

        Args:
            rng: An `RlHandle`, a NumPy or PyTorch generator, or a JAX key that is not traced.

        Returns:
            A float32 array of `shape`, in the framework and on the device of the first `rng` since the last reset.
        """
        rng = getattr(rng, "rng", rng)
        noise = _zeros_for(rng, self._shape) if self._noise is None else self._noise
        noise = ornstein_uhlenbeck_step(noise, rng, self._theta, self._sigma)
        if framework_of(noise) == "jax" and isinstance(noise, sys.modules["jax"].core.Tracer):
            raise InvalidHyperparameter(
                "rng is traced, and this class cannot keep state under a JAX transformation. "
                "Carry the noise through canter.primitives.exploration.ornstein_uhlenbeck_step."
            )
        self._noise = noise
        return noise * 1  # A copy, which the caller may edit.

    def reset(self) -> None:
        """Sets the noise back to 0. Call it at the start of each episode."""
        self._noise = None


def _zeros_for(rng: Rng, shape: tuple[int, ...]) -> Array:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(rng, torch.Generator):
        return torch.zeros(shape, dtype=torch.float32, device=rng.device)
    xp = sys.modules["jax"].numpy if framework_of(rng) == "jax" else np
    return xp.zeros(shape, xp.float32)
