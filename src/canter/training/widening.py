"""Going online from a dataset whose continuous actions span less than the env's."""

import dataclasses
import math

import jax

from canter.algorithms.registry import check_fit
from canter.data.dataset import Dataset
from canter.envs.source import EnvSource
from canter.errors import RlError
from canter.spaces import space_to_json
from canter.steps import Spec
from canter.training.action_bounds import in_new_bounds
from canter.training.checkpoint.file import Header
from canter.training.checkpoint.state import learner_tensors, restore_learner
from canter.training.learner import Learner
from canter.training.replay.choice import Placement
from canter.training.replay.dataset import DatasetArrays


def can_widen(learner: Learner, dataset: Dataset, source: EnvSource) -> bool:
    """Whether the policy can be converted to the env's wider action bounds.

    Not if choices are lacking, for which it has no weights, nor if the dataset declares its own bounds.
    """
    spec = _wide(learner, source)
    try:
        check_fit(learner.algorithm, spec)
        dataset.for_env(spec)
    except RlError:
        return False
    return spec.action_choices == learner.spec.action_choices


def widened(learner: Learner, dataset: Dataset, source: EnvSource, record: Header) -> Learner:
    """A learner that continues from `learner` with the env's action space, which `record` then has too."""
    spec, placement = _wide(learner, source), Placement(0 if record.host_replay else math.inf, record.frame_stack)
    wide = Learner(learner.algorithm, spec, learner._home, placement, record.init_from)
    restore_learner(wide, learner_tensors(learner))
    wide.updates = learner.updates
    wide.configure(learner.algorithm, record.horizon)
    wide.hold(DatasetArrays.of(dataset.for_env(spec), learner.algorithm, spec, record.split_seed))
    learning = wide.state.learning
    agent = in_new_bounds(learning.agent, learner.spec, spec, wide.dataset, learning.scaling)
    wide.state = wide.state.with_learning(agent=jax.device_put(agent, wide.device, may_alias=False))
    record.action_space = space_to_json(spec.action_space)
    return wide


def _wide(learner: Learner, source: EnvSource) -> Spec:
    return dataclasses.replace(learner.spec, action_space=source.spec.action_space)
