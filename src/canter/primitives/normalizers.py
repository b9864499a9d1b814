"""Running statistics, and the normalization of observations and rewards by them, for NumPy, PyTorch and JAX.

The statistics move to the framework and the device of each batch that updates them. They are float64, or float32 on JAX
without its 64-bit mode. These classes keep state, so they reject arrays that JAX is tracing.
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
    """The running mean and population variance of a stream of arrays.

    Before the first update, the mean is 0 and the variance is 1. `update_moments` gives the equations.

    Args:
        shape: The shape of one item: an int, a tuple or a Box space. Each entry has statistics of its own.
    """

    def __init__(self, shape: Any = ()) -> None:
        self._shape = as_shape("shape", shape)
        self._moments = no_moments(np, self._shape, np.float64)

    @property
    def mean(self) -> Array:
        """A copy of the mean, with the shape of one item."""
        return self._moments.mean * 1

    @property
    def var(self) -> Array:
        """A copy of the population variance, with the shape of one item."""
        return self._moments.var * 1

    @property
    def std(self) -> Array:
        """The population standard deviation, with the shape of one item."""
        return namespace(self.var).sqrt(self.var)

    @property
    def count(self) -> int:
        """The number of items seen."""
        return int(self._moments.count_high) * COUNT_BASE + int(self._moments.count_low)

    def update(self, batch: Array) -> None:
        """Adds a batch of items to the statistics.

        Args:
            batch: The items, `[..., *shape]`, with any number of leading axes.

        Raises:
            NonFiniteError: If `batch` holds NaN or infinity, which is not checked on a GPU. The statistics stay as they
                were.
        """
        self._add("batch", self._checked("batch", batch))

    def merge(self, other: "RunningStats") -> None:
        """Adds all the items that another `RunningStats` has seen, such as one from another process.

        Args:
            other: Statistics of the same shape. They are not changed.
        """
        if other._shape != self._shape:
            raise DimensionMismatch(f"other has shape {other._shape}, but needs {self._shape}.")
        like = self.mean if framework_of(self.mean) != "numpy" else other.mean
        self._moments = merge_moments(self._beside(like), other._beside(like))

    def state_dict(self) -> dict[str, np.ndarray]:
        """Returns the statistics as a dict of NumPy arrays, which `torch.save` and `torch.load` also accept."""
        return {name: savable(_on_host(x)) for name, x in self._moments._asdict().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores saved statistics.

        Args:
            state: The `state_dict()` of a `RunningStats` of the same shape.
        """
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
    """Normalizes observations by their running mean and variance.

        normalized = min(max((obs - mean) / sqrt(var + 1e-8), -clip), clip)

    A feature that never changes becomes 0.

    Args:
        shape: The shape of one observation: an int, a tuple or a Box space.
        clip: The largest size of a result, in standard deviations.

    Attributes:
        stats: The `RunningStats` of the observations.
    """

    def __init__(self, shape: Any, *, clip: float = 5.0) -> None:
        checks.in_range("clip", clip, 0, above=True)
        self.stats, self._clip = RunningStats(shape), float(clip)

    def __call__(self, obs: Array, update: bool = True) -> Array:
        """Normalizes one observation or a batch of them.

        Args:
            obs: The observations, `[..., *shape]`.
            update: Whether to add `obs` to the statistics first. Pass False when you evaluate.

        Returns:
            An array with the shape and dtype of `obs`. Integer arrays give float32.

        Raises:
            NonFiniteError: If `update` is true and `obs` holds NaN or infinity, which is not checked on a GPU.
        """
        wide = self.stats._checked("obs", obs)
        if update:
            self.stats._add("obs", wide)
        return _narrow(standardize(self.stats._beside(wide), wide, self._clip), obs)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Returns the statistics as a dict of NumPy arrays."""
        return self.stats.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores saved statistics.

        Args:
            state: The `state_dict()` of a normalizer of the same shape.
        """
        self.stats.load_state_dict(state)


class RewardNormalizer:
    """Scales rewards by the running standard deviation of their discounted sum, and clips them.

        returns[t] = gamma * (1 - dones[t-1]) * returns[t-1] + rewards[t],  for each env
        scaled[t] = min(max(rewards[t] / sqrt(var(returns) + 1e-8), -clip), clip)

    The variance is over all envs and all steps so far, including step t. No mean is subtracted, so a reward keeps its
    sign.

    Args:
        n_envs: The number of envs, each of which has its own discounted sum.
        gamma: The discount factor of that sum.
        clip: The largest size of a result.
        mode: "return" scales and then clips. "clip" only clips; it keeps no statistics, and so works under `jax.jit`.

    Attributes:
        stats: The `RunningStats` of the discounted sums.
    """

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
        """Scales the rewards of one step of every env.

        Args:
            rewards: The rewards, `[n_envs]`. Without `update` they may have any shape, such as a batch from replay.
            dones: Whether each episode was terminated or truncated at this step, with the shape of `rewards`.
            update: Whether to advance the discounted sums and add them to the statistics first.

        Returns:
            An array with the shape and dtype of `rewards`. Integer arrays give float32.

        Raises:
            NonFiniteError: If an update would add NaN or infinity to the statistics, which is not checked on a GPU.
        """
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
        """Returns the statistics and each env's discounted sum, as a dict of NumPy arrays."""
        return self.stats.state_dict() | {"returns": savable(_on_host(self._returns))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores saved statistics and discounted sums.

        Args:
            state: The `state_dict()` of a normalizer with the same `n_envs`.
        """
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
