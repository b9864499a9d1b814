"""The spaces that a run was made for: as a header holds them, and whether an env has them."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from canter.data.fitting import holds
from canter.envs.atari import as_trained
from canter.envs.source import EnvSource
from canter.errors import CheckpointError, DimensionMismatch, InvalidHyperparameter
from canter.spaces import leaves, space_from_json, space_to_json
from canter.steps import Spec
from canter.team import Team
from canter.training.checkpoint.file import Header

_FITTED = ("observation_space", "action_space", "team")


def spec_fields(spec: Spec) -> dict[str, Any]:
    return {
        "observation_space": space_to_json(spec.observation_space),
        "action_space": space_to_json(spec.action_space),
        "mask_in_info": spec.mask_in_info,
        "team": spec.team.to_json() if spec.team else None,
        "origins": [None if origin is None else origin.ravel().tolist() for origin in spec.origins],
        "max_one_hot": spec.max_one_hot,
        "env_as_given": spec.env_as_given,
    }


def stored_spec(header: Header, path: Path) -> Spec:
    try:
        spaces = space_from_json(header.observation_space), space_from_json(header.action_space)
        team = Team.from_json(header.team) if header.team else None
        parts = zip(header.origins, leaves(spaces[0]), strict=bool(header.origins))
        origins = tuple(None if origin is None else np.reshape(origin, leaf.shape) for origin, (leaf,) in parts)
        return Spec(*spaces, header.mask_in_info, team, origins, header.max_one_hot, header.env_as_given)
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise CheckpointError(f"{path} holds a space that cannot be read: {error!r}") from error


def fitting_source(
    env: Any, spec: Spec, from_dataset: bool, seed: int, entries: Sequence[str] | None = None, **making: Any
) -> EnvSource:
    """`env`, if a policy made for `spec` can act in it. A dataset shows only part of its env's spaces.

    With `entries`, only those of the observation need to fit.
    """
    source = EnvSource(as_trained(env, spec.observation_space), seed, spec, **making)
    given, spec = source.spec, spec.reading(entries)
    with contextlib.suppress(InvalidHyperparameter):  # If it lacks one, the spaces differ.
        given = given.reading(entries)
    found, needed = spec_fields(given), spec_fields(spec)
    fits = {name: _as_read(name, found[name]) == _as_read(name, needed[name]) for name in _FITTED}
    if from_dataset:
        fits["observation_space"] = holds(spec.observation_space, given.observation_space, real_bounds=False)
        fits["action_space"] = holds(given.action_space, spec.action_space, real_bounds=True)
    for name, fit in fits.items():
        if not fit:
            source.close()
            has, needs = (found[name], needed[name]) if name == "team" else (getattr(x, name) for x in (given, spec))
            what = "agents are" if name == "team" else f"{name} is"
            raise DimensionMismatch(f"The env's {what} {has}, but the policy was made for {needs}.")
    return source


def _as_read(name: str, stored: Any) -> Any:
    """Stored spaces, less what a policy never reads: the bounds and dtype of an observed Box, unless of bytes."""
    if name.startswith("action_space") or not isinstance(stored, dict | list):
        return stored
    if isinstance(stored, list):
        return [_as_read(name, part) for part in stored]
    if stored.get("type") == "Box" and stored["dtype"] not in ("uint8", "bool"):
        return stored["shape"]
    return {key: _as_read(key, part) for key, part in stored.items()}
