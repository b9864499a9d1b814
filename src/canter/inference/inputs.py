"""Checking what a policy is given. Each quick test only ever lets through what the full check after it would."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.envs.masks import leaves_no_action, stack_masks
from canter.envs.values import BadValue, as_leaf
from canter.errors import DimensionMismatch, InvalidDistribution, InvalidHyperparameter
from canter.game import is_game
from canter.inference.positions import whole_position
from canter.spaces import MASK, leaves, split_mask, whole_range
from canter.steps import Spec, Tree, with_mask

FEW = 64  # Python goes through this many numbers sooner than NumPy starts.


def all_finite(x: np.ndarray) -> bool:
    if x.dtype.kind != "f":
        return True
    return (x.size <= FEW and math.isfinite(sum(x.ravel().tolist()))) or bool(np.isfinite(x).all())


def check_whole_numbers(leaf: Any, value: Any) -> None:
    """Refuse what a cast to the space `leaf` would wrap round or cut short. `value` may have leading axes."""
    if leaf.dtype.kind != "f" and not _plainly_fits(leaf, value):
        try:
            as_leaf(leaf, value, np.shape(value)[: np.ndim(value) - len(leaf.shape)], "obs")
        except BadValue as error:
            raise DimensionMismatch(str(error)) from None


def batch_size(space: Space, obs: Tree) -> int | None:
    """The length of the observation's batch axis, or None if it has none. Raises if its shape does not fit."""
    batches = set()
    for leaf, value in leaves(space, obs):
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict):
            raise DimensionMismatch("obs is the (observation, info) pair that reset() returns; pass its first part.")
        shape, needed = value.shape if type(value) is np.ndarray else tuple(np.shape(value)), leaf.shape
        if (shape != needed and shape[1:] != needed) or 0 in shape:
            raise DimensionMismatch(f"obs has shape {shape}, but needs {needed}, or that after a batch axis.")
        check_whole_numbers(leaf, value)
        batches.add(None if shape == needed else shape[0])
    if len(batches) > 1:
        raise DimensionMismatch(f"The parts of obs need one batch size, got {batches}.")
    return batches.pop()


def missing_entries(space: Space, obs: Tree) -> list[str]:
    """The names of the entries of nested Dicts that `obs` lacks."""
    if not (isinstance(space, spaces.Dict) and isinstance(obs, Mapping)):
        return []
    inner = [f"{key}.{name}" for key in obs if key in space.spaces for name in missing_entries(space[key], obs[key])]
    return [str(key) for key in space.spaces if key not in obs] + inner


def with_info_mask(spec: Spec, obs: Tree, mask: Any) -> Tree:
    if is_game(spec.observation_space):
        return whole_position(spec, obs, mask)
    if not spec.mask_in_info:
        if mask is not None:
            raise InvalidHyperparameter("action_mask was given, but this policy's env gave no mask in its info.")
        return obs
    obs, undeclared = split_mask(spec.own_observation_space, obs)
    if (mask := undeclared if mask is None else mask) is None:
        raise InvalidHyperparameter(
            f"This policy was trained with action masks: pass action_mask=info[{MASK!r}], or env.action_masks()."
        )
    batch, choices = batch_size(spec.own_observation_space, obs), spec.action_choices
    if batch is None and _is_plain_mask(mask, choices):
        return with_mask(obs, mask)
    if batch is not None and (isinstance(mask, Mapping) or not np.iterable(mask) or len(list(mask)) != batch):
        raise DimensionMismatch(f"obs is a batch of {batch}, so action_mask needs a row for each; got {mask!r}.")
    masks = stack_masks(
        [mask] if batch is None else mask, sum(choices), lambda _, x: DimensionMismatch(f"action_mask {x}.")
    )
    # A vector env's batch may hold an episode's final observation, whose action is ignored.
    if batch is None and leaves_no_action(masks, choices).any():
        raise InvalidDistribution("action_mask leaves no legal action.")
    return with_mask(obs, masks[0] if batch is None else masks)


def _plainly_fits(leaf: Any, value: Any) -> bool:
    if type(leaf) is spaces.MultiDiscrete:
        return False
    if type(leaf) is spaces.Discrete and (type(value) is int or isinstance(value, np.integer)):
        return 0 <= int(value) - int(leaf.start) < int(leaf.n)
    # The shape is part of the full check.
    if type(value) is not np.ndarray or leaf.shape not in (value.shape, value.shape[1:]):
        return False
    if type(leaf) is spaces.Box:
        return bool(value.dtype == leaf.dtype)
    if type(leaf) not in (spaces.Discrete, spaces.MultiBinary) or value.dtype.kind not in "biu":
        return False
    if not 0 < value.size <= FEW:
        return False
    numbers, (low, high) = value.ravel().tolist(), whole_range(leaf)
    return bool(low <= min(numbers) and max(numbers) <= high)


def _is_plain_mask(mask: Any, choices: tuple[int, ...]) -> bool:
    """Whether it is for one choice, in whole numbers that are 0 or 1, and leaves an option."""
    if type(mask) is not np.ndarray or mask.shape != choices[:1] or choices[1:] or mask.dtype.kind not in "biu":
        return False
    return mask.size <= FEW and set(mask.tolist()) in ({1}, {0, 1})
