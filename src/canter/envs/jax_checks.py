"""Checks a JAX env's values inside compiled code, which cannot raise and so returns a `Flaw` instead."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.envs.masks import NO_LEGAL_ACTION, NOT_BITS, mask_fault
from canter.envs.values import BadValue, misfit, not_a_flag
from canter.envs.vec_env import env_failure
from canter.errors import EnvError
from canter.spaces import MASK, leaves, map_space, whole_range
from canter.steps import Spec, Tree

_TERMINATED, _TRUNCATED, _MASK_VALUE, _STUCK, _FIRST_LEAF = range(1, 6)


class Flaw(NamedTuple):
    """The result of a compiled check: `code` says which check failed, or is 0, and `value` is the offending value."""

    code: Any
    value: Any

    def only_if(self, condition: jax.Array) -> "Flaw":
        return self._replace(code=jnp.where(condition, self.code, 0))


def first_flaw(*flaws: Flaw | None) -> Flaw | None:
    """The first of `flaws` that failed. None stands for a check that the dtypes settle, which costs nothing."""
    first = None
    for flaw in reversed([flaw for flaw in flaws if flaw is not None]):
        first = flaw if first is None else Flaw(*(jnp.where(flaw.code > 0, *x) for x in zip(flaw, first, strict=True)))
    return first


def checked_observation(spec: Spec, obs: Tree) -> tuple[Tree, Flaw | None]:
    """`obs` cast to its space's dtypes, and any flaw in its values."""
    flaws: list[Flaw | None] = []

    def cast(leaf: Any, value: Any) -> jax.Array:
        value, dtype = _as_array("observation", value), jax.dtypes.canonicalize_dtype(leaf.dtype)
        if value.shape != leaf.shape:
            raise EnvError(f"The JAX env's observation has shape {value.shape}, but its space is {leaf}.")
        if isinstance(leaf, spaces.Box) and leaf.dtype.kind in "iu" and leaf.dtype != np.uint8:
            dtype = jnp.float32  # As it will be stored: JAX's int32 is narrower than an int64 space.
        is_safe = isinstance(leaf, spaces.Box) and (leaf.dtype.kind == "f" or np.can_cast(value.dtype, leaf.dtype))
        flaws.append(None if is_safe else _outside(_FIRST_LEAF + len(flaws), value, *whole_range(leaf)))
        return value.astype(dtype)

    cast_obs = map_space(cast, spec.observation_space, obs)
    if spec.action_mask(cast_obs) is not None:
        flaws.insert(0, _outside(_MASK_VALUE, jnp.asarray(obs[MASK]), 0, 1))
    return cast_obs, first_flaw(*flaws)


def checked_flags(terminated: Any, truncated: Any) -> tuple[jax.Array, jax.Array, Flaw | None]:
    terminated, truncated = single("terminated", terminated), single("truncated", truncated)
    flaw = first_flaw(_outside(_TERMINATED, terminated, 0, 1), _outside(_TRUNCATED, truncated, 0, 1))
    return terminated.astype(bool), truncated.astype(bool), flaw


def single(name: str, value: Any) -> jax.Array:
    if (value := _as_array(name, value)).size != 1:
        raise EnvError(
            f"A JAX env's reward, terminated and truncated must be single values; {name} has shape {value.shape}."
        )
    return value.reshape(())


def without_legal_action(spec: Spec, obs: Tree) -> Flaw | None:
    if (mask := spec.action_mask(obs)) is None:
        return None
    parts = jnp.split(mask, np.cumsum(spec.action_choices)[:-1])
    return Flaw(jnp.where(jnp.stack([part.any() for part in parts]).all(), 0, _STUCK).astype(jnp.int32), jnp.float32(0))


def refusal(spec: Spec, code: int, value: float, env: int, doing: str) -> EnvError:
    """The `EnvError` for a flaw, worded as it would be for a Python env."""
    if code in (_MASK_VALUE, _STUCK):
        return mask_fault(env, NO_LEGAL_ACTION if code == _STUCK else f"{NOT_BITS} {value:g}")
    if code in (_TERMINATED, _TRUNCATED):
        message = not_a_flag("terminated" if code == _TERMINATED else "truncated", f"{value:g}")
    else:
        message = misfit(leaves(spec.observation_space)[code - _FIRST_LEAF][0], value)
    return env_failure(env, doing, BadValue(message))


def raise_any(spec: Spec, flaw: Flaw | None, doing: str, first_index: int = 0) -> None:
    """Raise the error of the first env that failed a check. `flaw` has an entry for each env."""
    if flaw is not None and (codes := np.asarray(flaw.code)).any():
        env = int(codes.nonzero()[0][0])
        raise refusal(spec, int(codes[env]), float(flaw.value[env]), first_index + env, doing)


def _as_array(name: str, value: Any) -> jax.Array:
    try:
        if jnp.iscomplexobj(array := jnp.asarray(value)):
            raise TypeError
    except (TypeError, ValueError) as error:
        raise EnvError(f"The JAX env's {name} must hold real numbers, got {value!r}.") from error
    return array


def _outside(code: int, x: jax.Array, low: Any, high: Any) -> Flaw | None:
    """A flaw with this `code`, unless all of `x` is integers from `low` to `high`."""
    if x.dtype == bool and np.all((np.asarray(low) <= 0) & (np.asarray(high) >= 1)):
        return None
    if is_real := jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(jnp.float32)
    elif x.dtype.itemsize < 4:
        x = x.astype(jnp.int32)
    held: Callable[[Any], Any] = jnp.finfo if is_real else jnp.iinfo
    limits = float(held(x.dtype).min), float(held(x.dtype).max)
    low, high = (np.broadcast_to(np.clip(np.float64(bound), *limits), x.shape).astype(x.dtype) for bound in (low, high))
    is_bad = ((x < low) | (x > high) | (jnp.trunc(x) != x if is_real else False)).ravel()
    # Unlike picking the first, a maximum fuses with the comparison.
    value = jnp.where(is_bad, x.ravel().astype(jnp.float32), -jnp.inf).max(initial=-jnp.inf)
    return Flaw(jnp.where(is_bad.any(), code, 0).astype(jnp.int32), value)
