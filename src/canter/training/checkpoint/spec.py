"""The spaces that a run was made for: as a header holds them, and whether an env has them."""

from pathlib import Path
from typing import Any

from canter.data.fitting import holds
from canter.envs.source import EnvSource
from canter.errors import CheckpointError, DimensionMismatch
from canter.spaces import space_from_json, space_to_json
from canter.steps import Spec
from canter.team import Team
from canter.training.checkpoint.file import Header


def spec_fields(spec: Spec) -> dict[str, Any]:
    return {
        "observation_space": space_to_json(spec.observation_space),
        "action_space": space_to_json(spec.action_space),
        "mask_in_info": spec.mask_in_info,
        "team": spec.team.to_json() if spec.team else None,
    }


def stored_spec(header: Header, path: Path) -> Spec:
    try:
        spaces = space_from_json(header.observation_space), space_from_json(header.action_space)
        return Spec(*spaces, header.mask_in_info, Team.from_json(header.team) if header.team else None)
    except (KeyError, TypeError, ValueError, AssertionError) as error:
        raise CheckpointError(f"{path} holds a space that cannot be read: {error!r}") from error


def fitting_source(env: Any, spec: Spec, from_dataset: bool) -> EnvSource:
    """`env`, if a policy made for `spec` can act in it. A dataset shows only part of its env's spaces."""
    source = EnvSource(env, spec.mask_in_info)
    found, needed = spec_fields(source.spec), spec_fields(spec)
    fits = {name: found[name] == needed[name] for name in ("observation_space", "action_space")}
    if from_dataset:
        fits["observation_space"] = holds(spec.observation_space, source.spec.observation_space, real_bounds=False)
        fits["action_space"] = holds(source.spec.action_space, spec.action_space, real_bounds=True)
    for name, fit in (fits | {"team": found["team"] == needed["team"]}).items():
        if not fit:
            source.close()
            has, needs = (
                (found[name], needed[name]) if name == "team" else (getattr(x, name) for x in (source.spec, spec))
            )
            what = "agents are" if name == "team" else f"{name} is"
            raise DimensionMismatch(f"The env's {what} {has}, but the policy was made for {needs}.")
    return source
