"""Exploration for deterministic policies."""

import sys
from typing import Any

import numpy as np

from canter.arrays import Array, Operands, Rng, Scalar, clamp, draw, framework_of, is_readable
from canter.errors import DimensionMismatch, InvalidDistribution, InvalidHyperparameter
from canter.primitives import checks
from canter.primitives.shapes import as_shape


class DeterministicPolicy:
    """An `action`, `[..., dim]`, kept between `low` and `high`, each one number or `[dim]`.

    Every method gives an array like `action`. Noise is in the action's own units.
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
        """The action without noise."""
        return self._bounded(self._action)

    def explore(self, rng: Rng, sigma: Scalar = 0.1) -> Array:
        """The action plus Gaussian noise of std `sigma`."""
        return self._bounded(self._action + self._noise(rng, sigma))

    def smooth_target(self, rng: Rng, sigma: Scalar = 0.2, clip: Scalar = 0.5) -> Array:
        """TD3's target action (arXiv:1802.09477): as `explore`, with the noise limited to `[-clip, clip]`."""
        checks.in_range("clip", clip, 0)
        clip = self._operands.coefficient(clip)
        return self._bounded(self._action + clamp(self._noise(rng, sigma), -clip, clip))

    def _noise(self, rng: Rng, sigma: Scalar) -> Array:
        checks.in_range("sigma", sigma, 0)
        return self._operands.coefficient(sigma) * draw("normal", rng, self._action)

    def _bounded(self, action: Array) -> Array:
        return self._operands.result(clamp(action, self._low, self._high))


def ornstein_uhlenbeck_step(noise: Array, rng: Rng, theta: Scalar, sigma: Scalar) -> Array:
    """The next value of the process, of any shape. A compiled loop carries `noise` and calls this."""
    return (1 - theta) * noise + sigma * draw("normal", rng, noise)


class OrnsteinUhlenbeck:
    """Noise of `shape` that is correlated in time: from 0, each sample is `(1 - theta) * x + sigma * normal`."""

    def __init__(self, shape: Any, *, theta: float = 0.15, sigma: float = 0.2) -> None:
        checks.in_range("theta", theta, 0, 1)
        checks.in_range("sigma", sigma, 0)
        self._shape, self._theta, self._sigma = as_shape("shape", shape), float(theta), float(sigma)
        self._noise: Array | None = None

    def sample(self, rng: Rng) -> Array:
        """The next noise: float32 of `shape`, in the framework and on the device of the first `rng` since a reset."""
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
        """Start again from 0, as at an episode's start."""
        self._noise = None


def _zeros_for(rng: Rng, shape: tuple[int, ...]) -> Array:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(rng, torch.Generator):
        return torch.zeros(shape, dtype=torch.float32, device=rng.device)
    xp = sys.modules["jax"].numpy if framework_of(rng) == "jax" else np
    return xp.zeros(shape, xp.float32)
