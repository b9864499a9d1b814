"""The data that envs, replay buffers and algorithms exchange.

Algorithms work on encoded observations and actions. An encoded observation keeps the structure of its space, and its
arrays are float32, uint8 for pixels, or int32 counted from 0 for discrete values. An encoded action is counted from 0
if it is discrete, and scaled so that its bounds are -1 and 1 if it is continuous. `Spec` converts to and from the env's
own form, in NumPy or JAX.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.arrays import Array, namespace
from canter.errors import DimensionMismatch, InvalidHyperparameter, unknown_name
from canter.spaces import MASK, choice_sizes, entry_paths, leaves, map_space, only_entries
from canter.stored import stored_as
from canter.team import Team

Tree: TypeAlias = Any
"""Arrays, nested in dicts, tuples or other pytrees."""
ActionKind: TypeAlias = Literal["discrete", "continuous", "composite"]
UNMASKED = "observation"
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_CHOICES = (spaces.Discrete, spaces.MultiDiscrete)
_LARGEST_WHOLE = 2**31 - 128  # Both an int32 and a float32 hold it.
_FEW = 4096


@stored_as("obs", "first", "reward")
class Seen(NamedTuple):
    """The input of `Algorithm.act`: what the policy sees of each env at one step.

    Attributes:
        obs: The current observations, encoded and normalized as configured, `[env, ...]`.
        first: Whether this is the first step of an episode, `[env]`. A recurrent policy resets its state here.
        reward: The reward of the previous step, `[env]`, or 0 where `first`.
    """

    obs: Tree
    first: Array
    reward: Array


class Steps(NamedTuple):
    """A sequence of transitions, as an algorithm's `update` gets them in `Batch.steps`.

    The leading axes of every field are `[time, env]` for a rollout, and `[window, batch]` for a sample from a replay
    buffer or a dataset.

    Attributes:
        obs: The encoded observation that each step acted on.
        action: The encoded action taken.
        reward: The reward received.
        terminated: Whether the step reached a terminal state.
        truncated: Whether a time limit cut the episode off at this step.
        next_obs: The observation that the step led to. At the end of an episode it is the final observation, not the
            first one after the reset.
        first: Whether the step is the first of its episode.
        extras: What `Algorithm.act` returned as its extras, such as log-probabilities.
    """

    obs: Tree
    action: Tree
    reward: Array
    terminated: Array
    truncated: Array
    next_obs: Tree
    first: Array
    extras: Tree

    @property
    def ended(self) -> Array:
        """Whether the episode ended at each step for either reason, `terminated | truncated`."""
        return self.terminated | self.truncated


@dataclass(frozen=True, eq=False)
class Spec:
    """An env's observation and action spaces, and the conversion between the env's values and an algorithm's.

    The Trainer makes it and passes it to `Algorithm.init`, where it gives the sizes of the networks.

    An encoded observation keeps the structure of its space. Its arrays are float32, uint8 for bytes and bits, or int32
    counted from 0 for discrete values. An encoded action depends on `action_kind`. A "discrete" action is an int32
    counted from 0. A "continuous" action is a float32 vector of `action_size`, scaled so that its bounds are -1 and 1.
    A "composite" action is a pair: an int32 vector with an entry for each of `action_choices`, and such a float32
    vector.

    Args:
        observation_space: The Gymnasium space of one observation.
        action_space: The Gymnasium space of one action.
        mask_in_info: Whether the env gives an action mask in its info. `observation_space` is then a Dict with the
            entries "action_mask" and "observation".
        team: For a multi-agent env, the layout of its agents. The two spaces are then the joint ones of all agents.
        origins: For each array of an observation, None or an offset that is subtracted before rounding to float32, so
            that large values keep their precision. Empty means no offsets.
        max_one_hot: The most values that a discrete observation may have and still be one-hot encoded. A larger one
            gets a learned embedding. None never embeds.
        env_as_given: Whether the env's own normalizing wrappers keep running, as a run from an older checkpoint may
            need.
    """

    observation_space: Space
    action_space: Space
    mask_in_info: bool = False
    team: Team | None = None
    origins: tuple[np.ndarray | None, ...] = ()
    max_one_hot: int | None = 10_000
    env_as_given: bool = False

    def __post_init__(self) -> None:
        leaves(spaces.Tuple([self.observation_space, self.action_space]))

    @cached_property
    def action_kind(self) -> ActionKind:
        """The kind of action: "discrete" for a Discrete space, "continuous" for a Box, and otherwise "composite"."""
        if isinstance(self.action_space, spaces.Discrete):
            return "discrete"
        return "continuous" if isinstance(self.action_space, spaces.Box) else "composite"

    @cached_property
    def action_choices(self) -> tuple[int, ...]:
        """The number of options in each discrete part of an action: `(n,)` for `Discrete(n)`, and `()` for a Box."""
        return tuple(n for (leaf,) in leaves(self.action_space) for n in choice_sizes(leaf))

    @cached_property
    def action_size(self) -> int:
        """The number of continuous dimensions in an action."""
        return sum(math.prod(leaf.shape) for (leaf,) in leaves(self.action_space) if isinstance(leaf, spaces.Box))

    @property
    def n_action_features(self) -> int:
        """The width of an action as a network's input or output, `sum(action_choices) + action_size`."""
        return sum(self.action_choices) + self.action_size

    @property
    def has_bounded_actions(self) -> bool:
        """Whether every continuous dimension of an action has a finite lower and upper bound."""
        boxes = (leaf for (leaf,) in leaves(self.action_space) if isinstance(leaf, spaces.Box))
        return all(_bounded(box).all() for box in boxes)

    @cached_property
    def goal_offsets(self) -> dict[str, np.ndarray]:
        """The float64 offsets that encoding subtracts from a goal env's "achieved_goal" and "desired_goal"."""
        encoders = iter(self._encoders)
        offsets = goal_entries(
            map_space(lambda leaf: np.zeros(leaf.shape) + next(encoders).offset, self.observation_space)
        )
        return {key: np.asarray(offsets[key]) for key in (ACHIEVED, DESIRED)}

    @property
    def own_observation_space(self) -> Space:
        """The observation space that the env itself declares, without any action mask from its info."""
        return self.observation_space[UNMASKED] if self.mask_in_info else self.observation_space  # type: ignore[index]

    def reading(self, entries: Sequence[str] | None, key: str = "observation") -> "Spec":
        """Makes the spec for a network that reads only some entries of a Dict observation.

        Any action mask is kept. A network that is made for the result can still be given whole observations.

        Args:
            entries: The names of the entries, with a nested one written as "outer.inner". None keeps all.
            key: The config key that error messages name.

        Returns:
            A `Spec` whose observation space has only those entries.

        Raises:
            InvalidHyperparameter: If the observation is not a Dict, or lacks one of the entries.
        """
        if entries is None:
            return self
        if not (known := entry_paths(self.own_observation_space)):
            raise InvalidHyperparameter(
                f"{key} names entries of a Dict observation, but the observation is {self.own_observation_space}. "
                f"Have the env give a Dict, or leave {key} out."
            )
        if self.mask_in_info:
            known = {name: (UNMASKED, *path) for name, path in known.items()} | {MASK: (MASK,)}
        for name in entries:
            if name not in known:
                raise unknown_name(f"{key} entry", name, known)
        paths = frozenset(known[name] for name in (*entries, *[MASK] * (MASK in known and bool(self.action_choices))))
        if self.mask_in_info and len(paths) == 1:
            raise InvalidHyperparameter(f"{key} must name an entry of the observation, beside the mask from the info.")
        if paths not in self._readings:
            space = only_entries(self.observation_space, paths)
            places = self.places_of(space)
            is_whole = len(places) == len(leaves(self.observation_space))
            origins = tuple(self.origins[place] for place in places) if self.origins else ()
            self._readings[paths] = None if is_whole else replace(self, observation_space=space, origins=origins)
        return self._readings[paths] or self

    def places_of(self, part: Space) -> tuple[int, ...]:
        """Finds where the arrays of a part of the observation lie among the arrays of the whole.

        Args:
            part: A space with some of the entries of `observation_space`.

        Returns:
            For each array of `part`, its index in the flattened observation, where Dict keys are in sorted order.
        """
        count = itertools.count()
        return tuple(place for _, place in leaves(part, map_space(lambda _: next(count), self.observation_space)))

    def picked(self, obs: Tree) -> Tree:
        """Drops the entries of a Dict observation that this spec's observation space does not have.

        Args:
            obs: An observation that has at least the entries of `observation_space`.

        Returns:
            The observation with only those entries.
        """
        return map_space(lambda _, x: x, self.observation_space, obs)

    def embeds(self, n_values: int) -> bool:
        """Tells whether a discrete observation gets a learned embedding instead of a one-hot vector.

        Args:
            n_values: The number of values that the observation can take.

        Returns:
            Whether `n_values` exceeds `max_one_hot`.
        """
        return self.max_one_hot is not None and n_values > self.max_one_hot

    def action_mask(self, obs: Tree) -> Array | None:
        """Reads the action mask from an observation's "action_mask" entry.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            True for each legal option, `[..., sum(action_choices)]`. None if there is no such entry, or if the action
            has no discrete part.
        """
        if not isinstance(obs, dict) or MASK not in obs or not self.action_choices:
            return None
        mask, needed = obs[MASK], (sum(self.action_choices),)
        declared = self.observation_space[MASK].shape  # type: ignore[index]
        if declared != needed:
            raise DimensionMismatch(f"The observation's action_mask has shape {declared}, but needs {needed}.")
        return mask != 0

    def blank_observation(self, *leading: int) -> Tree:
        """Makes an encoded observation of zeros, for example to find a network's output shape.

        Args:
            *leading: The sizes of any leading axes.

        Returns:
            NumPy arrays `[*leading, ...]`, in the structure of the observation space.
        """
        return map_space(lambda leaf: np.zeros(leading + leaf.shape, _inner_dtype(leaf)), self.observation_space)

    def encode_observation(self, obs: Tree) -> Tree:
        """Converts observations from the env's form to the encoded form. It does not normalize them.

        Args:
            obs: The env's observations, in NumPy or JAX, with any leading axes.

        Returns:
            The encoded observations, with the same structure and shapes.
        """
        if self._is_one_leaf:
            return self._encoders[0](obs)
        encoders = iter(self._encoders)
        return map_space(lambda _, x: next(encoders)(x), self.observation_space, obs)

    def decode_action(self, action: Tree) -> Tree:
        """Converts encoded actions to the env's form, and clips continuous ones to the bounds of the action space.

        Args:
            action: Encoded actions, in NumPy or JAX, with any leading axes.

        Returns:
            The actions to pass to the env, with the same leading axes.
        """
        if self.action_kind != "composite":
            return self._decoders[0](action)
        (choices, reals), parts = action, zip(self._decoders, self._spans, strict=True)

        def decode(leaf: Space) -> Array:
            decoder, span = next(parts)
            if isinstance(decoder, _Rescale):
                return decoder(reals[..., span])
            return decoder(choices[..., span].reshape(choices.shape[:-1] + leaf.shape))

        return map_space(decode, self.action_space)

    def encode_action(self, action: Tree) -> Tree:
        """Converts actions from the env's form to the encoded form, which is the inverse of `decode_action`.

        Args:
            action: The env's actions, as NumPy arrays with exactly one leading axis.

        Returns:
            The encoded actions, with the same leading axis.
        """
        pairs = zip(self._decoders, leaves(self.action_space, action), strict=True)
        parts = [decoder.undo(rows) for decoder, (_, rows) in pairs]
        if self.action_kind != "composite":
            return parts[0]
        flat = [part.reshape(len(part), -1) for part in parts]
        return tuple(
            np.concatenate([np.zeros((len(flat[0]), 0), dtype), *(x for x in flat if x.dtype == dtype)], axis=1)
            for dtype in (np.int32, np.float32)
        )

    @cached_property
    def _readings(self) -> dict[Any, "Spec | None"]:
        """JAX compares the specs that networks hold by identity, so each is made only once."""
        return {}

    @cached_property
    def _is_one_leaf(self) -> bool:
        return not isinstance(self.observation_space, spaces.Dict | spaces.Tuple)

    @cached_property
    def _encoders(self) -> list["_Encoder"]:
        parts = [leaf for (leaf,) in leaves(self.observation_space)]
        return [_Encoder(*pair) for pair in zip(parts, self.origins or [None] * len(parts), strict=True)]

    @cached_property
    def _spans(self) -> list[slice]:
        """The slice that each leaf of a composite action takes, of the discrete or of the continuous vector."""
        spans, used = [], {True: 0, False: 0}
        for (leaf,) in leaves(self.action_space):
            is_real = isinstance(leaf, spaces.Box)
            start, used[is_real] = used[is_real], used[is_real] + math.prod(leaf.shape)
            spans.append(slice(start, used[is_real]))
        return spans

    @cached_property
    def _decoders(self) -> list[Any]:
        return [
            _Rescale(leaf) if isinstance(leaf, spaces.Box) else _Offset(leaf) for (leaf,) in leaves(self.action_space)
        ]


class Roles(NamedTuple):
    """The specs of what an algorithm's actor and its critic each read of an observation."""

    actor: Spec
    critic: Spec


def with_mask(obs: Tree, mask: Any) -> dict[str, Any]:
    """An env's observation and the mask from its info, as one observation."""
    return {MASK: mask, UNMASKED: obs}


def goal_entries(obs: Tree) -> Tree:
    """The dict, in an observation or its space, that has `achieved_goal` and `desired_goal`; or None."""
    entries = obs.spaces if isinstance(obs, spaces.Dict) else obs
    if not isinstance(entries, dict):
        return None
    if entries.keys() == {MASK, UNMASKED}:
        return goal_entries(entries[UNMASKED])
    return entries if entries.keys() >= {ACHIEVED, DESIRED} else None


def with_goals(obs: Tree, **goals: Array) -> Tree:
    """A goal env's observation with other goals."""
    return obs | goals if ACHIEVED in obs else obs | {UNMASKED: obs[UNMASKED] | goals}


def _inner_dtype(leaf: Space) -> type:
    if isinstance(leaf, spaces.Box):
        return np.uint8 if leaf.dtype.char in "B?" else np.float32
    return np.uint8 if isinstance(leaf, spaces.MultiBinary) else np.int32


class _Encoder:
    def __init__(self, leaf: Space, origin: np.ndarray | None) -> None:
        self._dtype, self._origin = np.dtype(_inner_dtype(leaf)), origin
        self._start = np.asarray(leaf.start, np.int64) if isinstance(leaf, _CHOICES) else None
        self._only_casts = origin is None and (self._start is None or not self._start.any())
        self.offset = sum(x for x in (origin, self._start) if x is not None)

    def __call__(self, value: Array) -> Array:
        if self._only_casts and type(value) is np.ndarray:
            return value.astype(self._dtype, copy=self._start is not None)
        xp = namespace(value)
        if self._origin is not None:
            value = xp.asarray(value)
            value = value - np.broadcast_to(self._origin, value.shape)
        if self._start is None:
            return xp.asarray(value, dtype=self._dtype)
        if xp is np:
            return np.asarray(np.asarray(value, np.int64) - self._start, np.int32)
        value = xp.asarray(value, dtype=np.int32)
        return value - np.broadcast_to(self._start, value.shape).astype(np.int32)


def _bounded(box: spaces.Box) -> np.ndarray:
    # Many envs write "no limit" as the largest float32 or int32.
    largest = np.maximum(np.abs(box.low.astype(np.float64)), np.abs(box.high.astype(np.float64)))
    return largest < (1e30 if box.dtype.kind == "f" else 2**31 - 1)


class _Offset:
    def __init__(self, leaf: Any) -> None:
        self._start, self._dtype = np.asarray(getattr(leaf, "start", 0), np.int64), leaf.dtype
        self._only_casts = not self._start.any()

    def __call__(self, index: Array) -> Array:
        if self._only_casts and type(index) is np.ndarray and index.ndim:
            return index.astype(self._dtype)
        xp = namespace(index)
        if xp is np:
            return (index + self._start).astype(self._dtype)
        return index + xp.broadcast_to(self._start.astype(np.int32), index.shape)

    def undo(self, choice: np.ndarray) -> np.ndarray:
        return (choice - self._start).astype(np.int32)


class _Rescale:
    """Maps [-1, 1] onto a Box. An entry that lacks a bound keeps its scale, and is only clipped.

    For a Box of whole numbers the result is rounded, and each number has an equal share of [-1, 1].
    """

    def __init__(self, box: spaces.Box) -> None:
        bounded = _bounded(box)
        low, high = np.where(bounded, box.low.astype(np.float64), -1), np.where(bounded, box.high.astype(np.float64), 1)
        self._shape, self._dtype, self._is_whole = box.shape, box.dtype, box.dtype.kind != "f"
        terms: list[Any] = [(high + low) / 2, (high - low) / 2, box.low, box.high]
        if self._is_whole:
            limits = (np.clip(np.float64(bound), -_LARGEST_WHOLE, _LARGEST_WHOLE) for bound in (box.low, box.high))
            terms = [terms[0], terms[1] + bounded / 2, *limits]
        self._terms = [np.asarray(x, np.float64 if self._is_whole else box.dtype) for x in terms]
        self._rows: tuple[tuple[int, ...] | None, list[np.ndarray]] = None, []

    def __call__(self, unit: Array) -> Array:
        if type(unit) is np.ndarray and len(self._shape) == 1 and not self._is_whole and unit.size <= _FEW:
            return self._of_few(unit)
        xp = namespace(unit)
        unit = unit.reshape(unit.shape[:-1] + self._shape)
        if xp is np:
            centre, radius, low, high = self._terms
            unit = unit.astype(low.dtype, copy=False)
        else:
            centre, radius, low, high = (xp.broadcast_to(xp.asarray(x, unit.dtype), unit.shape) for x in self._terms)
        action = xp.minimum(xp.maximum(centre + radius * unit, low), high)
        return xp.round(action).astype(self._dtype if xp is np else np.int32) if self._is_whole else action

    def _of_few(self, unit: np.ndarray) -> np.ndarray:
        """Broadcasting would cost more than the arithmetic, so the terms are kept in the shape last seen."""
        shape, terms = self._rows
        if shape != unit.shape:
            unit = unit.reshape(unit.shape[:-1] + self._shape)
            terms = [np.broadcast_to(x, unit.shape).copy() for x in self._terms]
            self._rows = unit.shape, terms
        centre, radius, low, high = terms
        return np.minimum(np.maximum(centre + radius * unit.astype(self._dtype, copy=False), low), high)

    def undo(self, action: np.ndarray) -> np.ndarray:
        centre, radius, _, _ = self._terms
        return ((action - centre) / np.where(radius > 0, radius, 1)).astype(np.float32).reshape(len(action), -1)
