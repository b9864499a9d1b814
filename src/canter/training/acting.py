"""One step of a policy, as both collectors take it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms import Algorithm
from canter.arrays import Array
from canter.envs.jax_env import key_from
from canter.steps import Seen, Tree
from canter.stored import stored_as
from canter.training.normalization import Scaling


@stored_as("key", "carry")
class Memory(NamedTuple):
    """What acting carries from step to step. `key` is a key's two words, which cross `jit` faster than a key does."""

    key: Array
    carry: Tree


class Behaviour(NamedTuple):
    """All that it takes to act. While `warming_up`, exploring actions are uniform.

    An `act` that returns extras or a recurrent carry may have recorded its action there, so that action stands.
    """

    algorithm: Algorithm
    policy: Any
    scaling: Scaling
    warming_up: jax.Array | None = None

    def act(self, memory: Memory, seen: Seen, deterministic: bool = False) -> tuple[Memory, Tree, Tree]:
        """Return `(memory, action, extras)`."""
        key, policy_key, warmup_key = jax.random.split(key_from(memory.key), 3)
        seen = seen._replace(obs=self.scaling.scale_obs(seen.obs))
        action, carry, extras = self.algorithm.act(self.policy, memory.carry, seen, policy_key, deterministic)
        recorded = jax.tree.leaves((extras, () if self.algorithm.carries_only_noise else carry))
        if self.warming_up is not None and not recorded:
            uniform = jax.random.uniform(warmup_key, action.shape, action.dtype, -1, 1)
            action = jnp.where(self.warming_up, uniform, action)
        return Memory(jax.random.key_data(key), carry), action, extras
