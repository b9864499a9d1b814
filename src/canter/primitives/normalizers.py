"""Running statistics, and the scaling of observations and rewards by them.

The statistics follow the data: they move to the framework and the device of each batch that they are given. They are
float64, or float32 on JAX without its 64-bit mode.
"""

import sys
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from canter.arrays import Array, Operands, framework_of, is_readable, namespace, stop_gradient
from canter.errors import DimensionMismatch, InvalidHyperparameter, NonFiniteError, unknown_name
from canter.primitives import checks
from canter.primitives.moments import (
    COUNT_BASE,
    Moments,
    advance_returns,
    merge_moments,
    no_moments,
    rescale,
    standardize,
    update_moments,
)
from canter.primitives.shapes import as_shape
from canter.saved_arrays import savable


class RunningStats:
    """The mean and population variance of items of `shape`: an int, a tuple or a Box. With no data, 0 and 1."""

    def __init__(self, shape: Any = ()) -> None:
        self._shape = as_shape("shape", shape)
        self._moments = no_moments(np, self._shape, np.float64)

    @property
    def mean(self) -> Array:
        """A copy, of `shape`."""
        return self._moments.mean * 1

    @property
    def var(self) -> Array:
        """A copy of the population variance, of `shape`."""
        return self._moments.var * 1

    @property
    def std(self) -> Array:
        """The square root of `var`."""
        return namespace(self.var).sqrt(self.var)

    @property
    def count(self) -> int:
        """The number of items seen."""
        return int(self._moments.count_high) * COUNT_BASE + int(self._moments.count_low)

    def update(self, batch: Array) -> None:
        """Add `batch`, `[..., *shape]`. NaN and infinity are refused, where they can be read."""
        self._add("batch", self._checked("batch", batch))

    def merge(self, other: "RunningStats") -> None:
        """Add the data that `other`, of the same shape, has seen."""
        if other._shape != self._shape:
            raise DimensionMismatch(f"other has shape {other._shape}, but needs {self._shape}.")
        like = self.mean if framework_of(self.mean) != "numpy" else other.mean
        self._moments = merge_moments(self._beside(like), other._beside(like))

    def state_dict(self) -> dict[str, np.ndarray]:
        """The statistics, as NumPy arrays."""
        return {name: savable(_on_host(x)) for name, x in self._moments._asdict().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on the statistics of the same shape."""
        shapes = (self._shape, self._shape, (), ())
        self._moments = Moments(*(_saved(state, *entry) for entry in zip(Moments._fields, shapes, strict=True)))

    def _checked(self, name: str, x: Array) -> Array:
        x = _wide(x)
        _check_untraced(name, x)
        if tuple(x.shape[max(0, x.ndim - len(self._shape)) :]) != self._shape:
            raise DimensionMismatch(f"{name} has shape {tuple(x.shape)}, but needs to end in {self._shape}.")
        return x

    def _add(self, name: str, batch: Array) -> None:
        _check_learnable(name, batch)
        self._moments = update_moments(self._beside(batch), stop_gradient(batch))

    def _beside(self, like: Array) -> Moments:
        return Moments(*(_moved(x, like) for x in self._moments))


class ObservationNormalizer:
    """Standardises observations of `shape` by their running `stats`, and limits them to `[-clip, clip]`."""

    def __init__(self, shape: Any, *, clip: float = 5.0) -> None:
        checks.in_range("clip", clip, 0, above=True)
        self.stats, self._clip = RunningStats(shape), float(clip)

    def __call__(self, obs: Array, update: bool = True) -> Array:
        """`obs` is `[..., *shape]`. With `update`, it joins the statistics first. Whole numbers give float32."""
        wide = self.stats._checked("obs", obs)
        if update:
            self.stats._add("obs", wide)
        return _narrow(standardize(self.stats._beside(wide), wide, self._clip), obs)

    def state_dict(self) -> dict[str, np.ndarray]:
        """That of `stats`."""
        return self.stats.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on the statistics of the same shape."""
        self.stats.load_state_dict(state)


class RewardNormalizer:
    """Limits rewards to `[-clip, clip]`; in "return" mode, after dividing by the std of the discounted reward sums."""

    def __init__(
        self, n_envs: int, *, gamma: float = 0.99, clip: float = 10.0, mode: Literal["return", "clip"] = "return"
    ) -> None:
        checks.in_range("gamma", gamma, 0, 1)
        checks.in_range("clip", clip, 0, above=True)
        if mode not in ("return", "clip"):
            raise unknown_name("mode", mode, ("return", "clip"))
        self._gamma, self._clip, self._mode = float(gamma), float(clip), mode
        self.stats, self._returns = RunningStats(), np.zeros(checks.count("n_envs", n_envs))

    def __call__(self, rewards: Array, dones: Array, update: bool = True) -> Array:
        """One step's `rewards` and `dones`, both `[n_envs]`. Without `update`, any shape will do."""
        operands, wide = Operands(rewards), _wide(rewards)
        dones = operands.flag(dones)
        if update and wide.shape != self._returns.shape:
            raise DimensionMismatch(f"rewards has shape {tuple(wide.shape)}, but needs ({len(self._returns)},).")
        checks.same_shape(rewards=wide, dones=dones)
        if self._mode == "clip":
            return _narrow(operands.xp.clip(wide, -self._clip, self._clip), rewards)
        _check_untraced("rewards", wide)
        if update:
            carried, returns = advance_returns(_moved(self._returns, wide), stop_gradient(wide), dones, self._gamma)
            self.stats._add("rewards", returns)
            self._returns = carried
        return _narrow(rescale(self.stats._beside(wide), wide, self._clip), rewards)

    def state_dict(self) -> dict[str, np.ndarray]:
        """The statistics and each env's running sum, as NumPy arrays."""
        return self.stats.state_dict() | {"returns": savable(_on_host(self._returns))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on the state of a normalizer with the same `n_envs`."""
        returns = _saved(state, "returns", tuple(self._returns.shape))
        self.stats.load_state_dict(state)
        self._returns = returns


def _wide(x: Array) -> Array:
    operands = Operands(x)
    return operands.array(x, float if operands.framework == "jax" else operands.xp.float64)


def _narrow(result: Array, given: Array) -> Array:
    operands = Operands(given)
    is_whole = hasattr(given, "dtype") and not operands.xp.isdtype(given.dtype, "real floating")
    return operands.array(result, operands.xp.float32 if is_whole else operands.dtype)


def _on_host(x: Array) -> np.ndarray:
    return np.array(x.cpu().numpy() if framework_of(x) == "torch" else x, np.float64)


def _moved(x: Array, like: Array) -> Array:
    if type(x) is type(like) is np.ndarray:
        return x
    return Operands(like).array(x if framework_of(x) == framework_of(like) else _on_host(x), like.dtype)


def _saved(state: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name not in state:
        raise DimensionMismatch(f"state needs the key {name!r}, but has {sorted(state)}.")
    if (value := _on_host(state[name])).shape != shape:
        raise DimensionMismatch(f"state[{name!r}] has shape {value.shape}, but needs {shape}.")
    _check_learnable(f"state[{name!r}]", value)
    return value


def _check_untraced(name: str, x: Array) -> None:
    if framework_of(x) == "jax" and isinstance(x, sys.modules["jax"].core.Tracer):
        raise InvalidHyperparameter(
            f"{name} is traced, but a JAX transformation can neither update a normalizer nor see its later updates. "
            "Normalize outside it, or use the pure functions of canter.primitives.moments."
        )


def _check_learnable(name: str, x: Array) -> None:
    _check_untraced(name, x)
    if is_readable(x) and not namespace(x).isfinite(x).all():
        raise NonFiniteError(f"{name} holds NaN or infinity, which would spoil the statistics for good.")
