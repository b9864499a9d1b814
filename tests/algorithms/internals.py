"""All that the conformance tests need of a Trainer beyond its public names."""

import jax
import numpy as np


def lowered(trainer, **options):
    """The program that trains it."""
    program = trainer._run.loop().program
    return program.jitted.trace(*program.shapes).lower(**options)


def exported_for_cuda(trainer):
    program = trainer._run.loop().program
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), program.shapes)
    return jax.export.export(jax.jit(program.flat), platforms=["cuda"])(*shapes)


def normalized(trainer, obs):
    """As its networks are given it."""
    return jax.tree.map(np.asarray, trainer._run.learner.state.learning.scaling.scale_obs(obs))
