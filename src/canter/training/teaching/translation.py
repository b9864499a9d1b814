"""From a student's observations to its teacher's, and from the teacher's actions to the student's.

Each run encodes both by its own spaces, origins and `frame_stack`.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.algorithms import Algorithm, Distill
from canter.errors import DimensionMismatch, InvalidHyperparameter, unknown_name
from canter.spaces import MASK, choice_sizes, entry_paths, leaves, map_space, space_to_json
from canter.steps import Spec, Tree

Keys = tuple[Any, ...]
_MASK: Keys = (MASK,)


class _Leaf(NamedTuple):
    """`place` is its index among an observation's leaves. `n_frames` is 0 if it has no axis of frames."""

    place: int
    space: Any
    dtype: np.dtype
    n_frames: int
    origin: np.ndarray

    @property
    def frame(self) -> str:
        """What one frame holds. Bounds of real numbers are left out, since no policy reads them."""
        shape = list(self.space.shape[bool(self.n_frames) :])
        if not isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete):
            return f"{'real numbers' if self.dtype == np.float32 else 'bytes'} of shape {shape}"
        each = int(np.prod(shape))
        sizes, starts = choice_sizes(self.space)[-each:], np.ravel(self.space.start)[-each:].tolist()
        return f"choices of shape {shape}, among {sizes} values from {starts}"


class Translation:
    """Converts observations and actions between a student and its teacher.

    It refuses a teacher, which messages call `label`, that cannot be shown this env or act in it.
    """

    def __init__(self, teacher: Algorithm, theirs: Spec, student: Distill, ours: Spec, label: str) -> None:
        self._theirs, self._ours = theirs, ours
        if _action_kinds(theirs) != _action_kinds(ours):
            raise DimensionMismatch(
                f"The action_space is {ours.action_space}, but {label} was made for {theirs.action_space}."
            )
        if teacher.frame_stack > student.frame_stack:
            raise InvalidHyperparameter(
                f"frame_stack must be at least {teacher.frame_stack}, since {label} reads so many observations."
            )
        known, offered = _by_keys(theirs, teacher.frame_stack), _by_keys(ours, student.frame_stack)
        is_masked = [bool(ours.action_choices) and _MASK in each for each in (offered, known)]
        if is_masked[0] != is_masked[1]:
            has, had = ("an", "without") if is_masked[0] else ("no", "with")
            raise DimensionMismatch(f"The env gives {has} action mask, but {label} was trained {had} one.")
        read = [*_by_keys(teacher.roles(theirs).actor, 1)]
        self._sources: dict[int, tuple[_Leaf, _Leaf]] = {}
        for keys, here in zip(read, _renamed(read, student.teacher_obs, ours), strict=True):
            needed, found = known[keys], offered.get(here)
            if found is None or (found.frame != needed.frame and not (keys == _MASK and ours.action_choices)):
                advice = " If it is under another name, give that as teacher_obs." * (len(offered) > 1)
                has = found.frame if found else f"only {', '.join(map(_name, offered))}"
                raise DimensionMismatch(
                    f"The env does not show {label} what it reads, which is {needed.frame} as {_name(here)}. "
                    f"The env has {has}.{advice}"
                )
            self._sources[needed.place] = found, needed

    def observation(self, obs: Tree) -> Tree:
        """`obs` has one batch axis. Entries that only the teacher's critic read are 0."""
        given = jax.tree.leaves(obs)
        parts, structure = jax.tree.flatten(self._theirs.blank_observation())
        parts = [jnp.zeros((len(given[0]), *x.shape), x.dtype) for x in parts]
        for index, (found, needed) in self._sources.items():
            latest = (slice(-needed.n_frames, None) if needed.n_frames else -1) if found.n_frames else ...
            shift = (found.origin[latest] - needed.origin).astype(np.float32)
            part = given[found.place][:, latest].astype(needed.dtype)
            parts[index] = part + shift[None] if shift.any() else part
        return jax.tree.unflatten(structure, parts)

    def action(self, action: Tree) -> Tree:
        """The same action in the env's units, where it is inside the teacher's bounds."""
        if not self._ours.action_size:
            return action
        parts = leaves(self._ours.action_space, self._theirs.decode_action(action))
        with jax.numpy_rank_promotion("allow"):
            reals = [
                Spec(leaf, leaf).encode_action(x.astype(jnp.float32))
                for leaf, x in parts
                if isinstance(leaf, spaces.Box)
            ]
        joined = jnp.concatenate(reals, axis=1)
        return (action[0], joined) if self._ours.action_kind == "composite" else joined


def _by_keys(spec: Spec, frame_stack: int) -> dict[Keys, _Leaf]:
    """By the keys that lead to each in the env's own observation. A mask is beside those, wherever it came from."""
    pairs, _ = jax.tree.flatten_with_path(spec.blank_observation())
    found = {}
    for index, ((path, blank), (space,)) in enumerate(zip(pairs, leaves(spec.observation_space), strict=True)):
        keys = tuple(step.key if hasattr(step, "key") else step.idx for step in path)
        n_frames = frame_stack if frame_stack > 1 and MASK not in keys else 0
        origin = spec.origins[index] if spec.origins else None
        leaf = _Leaf(index, space, blank.dtype, n_frames, np.zeros(blank.shape) if origin is None else origin)
        found[keys[1:] if spec.mask_in_info and keys != _MASK else keys] = leaf
    return found


def _renamed(read: list[Keys], entry: str | None, spec: Spec) -> list[Keys]:
    """`entry` stands for the innermost one of the teacher's that holds all it reads."""
    if entry is None:
        return read
    if not (known := entry_paths(spec.own_observation_space)):
        raise InvalidHyperparameter(
            f"teacher_obs names an entry of a Dict observation, but the observation is {spec.own_observation_space}."
        )
    if entry not in known:
        raise unknown_name("teacher_obs entry", entry, known)
    levels = map(set, zip(*(keys for keys in read if keys != _MASK), strict=False))
    shared = len([*itertools.takewhile(lambda names: len(names) == 1, levels)])
    return [keys if keys == _MASK else known[entry] + keys[shared:] for keys in read]


def _name(keys: Keys) -> str:
    return repr(".".join(map(str, keys))) if keys else "the whole observation"


def _action_kinds(spec: Spec) -> Any:
    """Without the bounds of a Box, which can be made up for."""
    return map_space(lambda x: x.shape if isinstance(x, spaces.Box) else space_to_json(x), spec.action_space)
