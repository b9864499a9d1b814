"""The spaces of a run that starts on a dataset alone. They are the data's, so that no env changes what is trained."""

import contextlib
import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.algorithms import Algorithm
from canter.algorithms.registry import algorithm_class
from canter.data.dataset import Dataset
from canter.data.fitting import holds
from canter.envs.source import EnvSource, with_origins
from canter.errors import DatasetError
from canter.spaces import leaves
from canter.steps import Spec

UNSEEN_SHARE = 0.02
"""Of an action's range. Even uniform play stops a little short of its bounds."""
ENVS_SPACES = "dataset.for_env(env) in Python, or --dataset-option spaces_of=ENV on the command line"


def starts_online(algorithm: Any, has_dataset: bool) -> bool:
    """Whether a new run starts in its env rather than on its dataset, unless its first `train` call says otherwise."""
    cls = algorithm_class(algorithm)
    return not has_dataset or not (cls.starts_offline or cls.needs_dataset)


def offline_spec(dataset: Dataset, algorithm: Algorithm, source: EnvSource | None, taken: Spec | None) -> Spec:
    """The spaces of a run that starts on a dataset.

    `taken` is that of the weights that the run starts from, whose spaces stay if the data lies in them.

    A space of the env's is used only where a policy for the data's own could not play there at all.
    """
    observed, acted = dataset.observation_space, dataset.action_space
    if taken and _can_read(taken.observation_space, observed):
        observed = taken.observation_space
    if taken and _can_take(taken.action_space, acted):
        with contextlib.suppress(DatasetError):  # A dataset that declares its own space keeps it.
            acted = dataset.for_env(Spec(observed, taken.action_space)).action_space
    spec = Spec(observed, acted)
    if source:
        env = source.spec
        observed = observed if _can_read(observed, env.observation_space) else env.observation_space
        acted = acted if _can_take(env.action_space, acted) else env.action_space
        spec = dataclasses.replace(env, observation_space=observed, action_space=acted)
    if not algorithm.normalize_obs:
        return spec
    return with_origins(spec, dataset.for_env(spec).observations)


def spaces_taken(dataset: Dataset, spec: Spec, source: EnvSource) -> str | None:
    """What to tell the user, if `offline_spec` had to use one of the env's."""
    names = [
        f"{name.partition('_')[0]}s as {getattr(spec, name)}"
        for name in ("observation_space", "action_space")
        if getattr(spec, name) is getattr(source.spec, name) and getattr(spec, name) != getattr(dataset, name)
    ]
    if not names:
        return None
    return (
        f"A policy for the dataset's own spaces could not play in {source.name}, so this run reads "
        f"{' and '.join(names)}. To train the same one without the env, use {ENVS_SPACES}."
    )


def lacking_actions(spec: Spec, source: EnvSource) -> str | None:
    """How the env's actions go beyond those that a policy for `spec` can take, if they do."""
    ours, theirs = spec.action_space, source.spec.action_space
    if all(_spans(a, b) for (a,), (b,) in zip(leaves(ours), leaves(theirs), strict=True)):
        return None
    return f"The policy's actions stay within the data's {ours}, where {source.name} allows {theirs}."


def _spans(leaf: Any, whole: Any) -> bool:
    if (holds_all := holds(leaf, whole, real_bounds=True)) or not isinstance(leaf, spaces.Box):
        return holds_all
    widths, needed = (np.float64(x.high) - np.float64(x.low) for x in (leaf, whole))
    return bool(np.all(widths >= (1 - UNSEEN_SHARE) * needed))


def _can_read(space: Space, observed: Space) -> bool:
    return holds(space, observed, real_bounds=False)


def _can_take(space: Space, acted: Space) -> bool:
    if not holds(space, acted, real_bounds=True):
        return False
    pairs = zip(leaves(space), leaves(acted), strict=True)
    return all((a.dtype.kind == "f") == (b.dtype.kind == "f") for (a,), (b,) in pairs)
