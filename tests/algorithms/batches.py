"""Hand-made steps and networks, for calling an algorithm's `update` directly."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.algorithms import Batch
from canter.networks.layers import Dense
from canter.steps import Spec, Steps
from tests.probe_envs import ACTIONS, NUMBER

DISCRETE, CONTINUOUS = Spec(NUMBER, ACTIONS["discrete"]), Spec(NUMBER, ACTIONS["continuous"])
MASKED = Spec(spaces.Dict({"action_mask": spaces.MultiBinary(2)}), ACTIONS["discrete"])


def started(algorithm, spec=DISCRETE):
    return jax.jit(algorithm.init, static_argnums=1)(jax.random.key(0), spec)


def steps_of(reward, obs=0, next_obs=0, terminated=0, truncated=0, action=None, extras=()):
    """Each is `[time, batch]`, or one value for all. An observation is one number."""

    def filled(x, dtype):
        return jnp.asarray(np.broadcast_to(x, np.shape(reward)).astype(dtype))

    obs, next_obs = (filled(x, np.float32)[..., None] for x in (obs, next_obs))
    action, flags = (
        filled(0, np.int32) if action is None else action,
        (filled(x, bool) for x in (terminated, truncated)),
    )
    return Steps(obs, action, filled(reward, np.float32), *flags, next_obs, filled(0, bool), extras)


def masked_step(next_mask):
    obs, next_obs = ({"action_mask": jnp.array([[mask]], jnp.uint8)} for mask in ((1, 1), next_mask))
    return steps_of([[0]], truncated=1)._replace(obs=obs, next_obs=next_obs)


@jax.jit
def updated(algorithm, state, steps, new_steps=0, seed=0):
    return algorithm.at(jnp.float32(0)).update(
        state, Batch(steps, None, jnp.int32(new_steps), jnp.float32(0)), jax.random.key(seed)
    )


def constant(tree, outputs):
    """With each one-layer network in `tree` giving `outputs`, which may be a dict by the number of outputs."""

    def fixed(layer):
        if not isinstance(layer, Dense):
            return layer
        chosen = outputs[len(layer.bias)] if isinstance(outputs, dict) else outputs
        return Dense(0 * layer.weight, jnp.asarray(chosen, jnp.float32))

    def models_only(node):
        if hasattr(node, "optimizer"):
            return type(node)(constant(node.model, outputs), node.optimizer, node.rule)
        return fixed(node)

    return jax.tree.map(models_only, tree, is_leaf=lambda x: isinstance(x, Dense) or hasattr(x, "optimizer"))
