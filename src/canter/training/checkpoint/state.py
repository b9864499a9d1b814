"""A learner's state as a checkpoint's tensors, and back."""

import jax
import numpy as np

from canter.errors import NonFiniteError
from canter.training.checkpoint.file import Tensors, from_tensors, to_tensors
from canter.training.learner import Learner, LearnerState


def _groups(state: LearnerState) -> dict[str, object]:
    return {**state.learning._asdict(), "memory": state.memory, "iterations": state.iterations}


def learner_tensors(learner: Learner, max_replay_bytes: float) -> Tensors:
    """Replay goes in as far as it is filled, unless that is more than `max_replay_bytes`."""
    state = learner.state
    tensors: Tensors = {}
    for group, tree in _groups(state).items():
        if group != "replay":
            tensors |= to_tensors(tree, group)
    for name, tensor in tensors.items():
        if tensor.dtype.kind == "f" and not np.isfinite(tensor).all():
            raise NonFiniteError(f"{name} is not finite at step {learner.num_timesteps:,}, so it was not saved.")
    if (replay := state.learning.replay) is not None:
        rows = int(replay.length) * learner.algorithm.n_envs
        if rows * replay.layout.row_bytes <= max_replay_bytes:
            stored = to_tensors(replay, "replay")
            tensors |= {name: x[:rows] if name.startswith("replay.blocks.") else x for name, x in stored.items()}
    return tensors


def restore_learner(learner: Learner, tensors: Tensors) -> bool:
    """Returns whether the learner needs a replay that was not saved. It then starts with an empty one."""
    shapes, tensors = _groups(learner.shapes), dict(tensors)
    replay = learner.shapes.learning.replay
    lacks_replay = replay is not None and "replay.length" not in tensors
    if replay is not None and lacks_replay:
        empty = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), replay)
        tensors |= to_tensors(empty._replace(max_priority=None if replay.tree is None else np.float32(1)), "replay")
    elif replay is not None:
        for block, shape in replay.blocks.items():
            filled = tensors.get(f"replay.blocks.{block}")
            if filled is not None and filled.ndim == 2 and len(filled) < shape.shape[0]:
                tensors[f"replay.blocks.{block}"] = np.pad(filled, [(0, shape.shape[0] - len(filled)), (0, 0)])
    learner.leaves = jax.tree.leaves(
        [from_tensors(tree, tensors, name, learner.device) for name, tree in shapes.items()]
    )
    return lacks_replay
