"""All that the conformance tests need of a Trainer beyond its public names."""

import jax
import numpy as np


def lowered_for_cuda(trainer):
    """The text of the program that trains it."""
    return trainer._run.loop(None).program.lower(lowering_platforms=("cuda",)).as_text()


def exported_for_cuda(trainer):
    loop = trainer._run.loop(None)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), loop.program.args_info[0])
    return jax.export.export(jax.jit(loop._iterate), platforms=["cuda"])(*shapes)


def normalized(trainer, obs):
    """As its networks are given it."""
    return jax.tree.map(np.asarray, trainer._run.learner.state.learning.scaling.scale_obs(obs))
