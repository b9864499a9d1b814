"""Converting a learner's state, without its replay buffer, to a checkpoint's tensors and back."""

import math
from typing import Any

import jax
import numpy as np

from canter.errors import NonFiniteError
from canter.runs.tensor_file import Tensors
from canter.training.checkpoint.tensors import from_tensors, to_tensors
from canter.training.learner import Learner
from canter.training.replay.rows import Rows
from canter.training.state import LearnerState, Learning


def _groups(state: LearnerState) -> dict[str, Any]:
    agent, scaling, _, key, endings = state.learning
    learning = {"agent": agent, "scaling": scaling, "key": key, "endings": endings}
    return learning | {"memory": state.memory, "iterations": state.iterations}


def learner_tensors(learner: Learner) -> Tensors:
    """The learner's state as named views, valid until it next trains. Raises if the state has diverged."""
    tensors: Tensors = {}
    for group, tree in _groups(learner.state).items():
        tensors |= to_tensors(tree, group)
    broken = [name for name, x in tensors.items() if x.dtype.kind == "f" and not np.isfinite(x).all()]
    if broken := broken or [name for name, value in learner.metrics.items() if not math.isfinite(value)]:
        raise NonFiniteError(f"{broken[0]} is not finite at step {learner.num_timesteps:,}, so it was not saved.")
    return tensors


def restore_learner(learner: Learner, tensors: Tensors) -> None:
    """Load a checkpoint's tensors into the learner.

    Replay on the device starts empty, and takes its memory only if the run trains.
    """
    shapes, device = learner.rule.shapes, learner.device
    agent, scaling, key, endings, memory, iterations = (
        from_tensors(tree, tensors, name, device) for name, tree in _groups(shapes).items()
    )
    if replay := shapes.learning.replay:
        rest = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), replay._replace(blocks={}))
        if rest.tree is not None:
            rest = rest._replace(max_priority=np.float32(1))
        blocks = jax.tree.map(Rows.on_host, replay.blocks)
        replay = jax.device_put(rest, device, may_alias=False)._replace(blocks=blocks)
    learner.state = LearnerState(Learning(agent, scaling, replay, key, endings), memory, iterations)
