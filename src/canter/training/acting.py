"""One step of a policy, as both collectors take it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms import Algorithm
from canter.algorithms.base import Decision
from canter.arrays import Array
from canter.envs.jax_env import key_from
from canter.steps import Seen, Spec, Tree
from canter.stored import stored_as
from canter.training.held_noise import AddedNoise, HeldKey, first_tickets
from canter.training.normalization import Scaling


@stored_as("key", "carry", "held_noise")
class Memory(NamedTuple):
    """The random key and the recurrent state that acting carries from step to step.

    `key` is a key's two words, which cross `jit` faster than a key does.
    """

    key: Array
    carry: Tree
    held_noise: AddedNoise | HeldKey | None = None

    @classmethod
    def start(cls, key: Array, algorithm: Algorithm, spec: Spec, n_envs: int) -> "Memory":
        """For collecting. A policy in use holds no noise."""
        memory, data = cls(key, algorithm.collecting_carry(spec, n_envs)), algorithm.data()
        if data.held_noise_share is None:
            return memory
        adds = spec.action_kind == "continuous" and not data.on_policy
        tickets, noise = first_tickets(n_envs), jnp.zeros((n_envs, spec.action_size), jnp.float32)
        held = AddedNoise(tickets, noise) if adds else HeldKey(tickets, jnp.zeros(2, jnp.uint32), jnp.int32(0))
        return memory._replace(held_noise=held)


class Behaviour(NamedTuple):
    """A policy with everything needed to act. While `warming_up`, exploring actions are uniformly random.

    An `act` that returns extras or a recurrent carry may have recorded its action there, so that action stands.
    """

    algorithm: Algorithm
    policy: Any
    scaling: Scaling
    warming_up: jax.Array | None = None

    def act(self, memory: Memory, seen: Seen, deterministic: bool = False) -> tuple[Memory, Tree, Tree]:
        """Return `(memory, action, extras)`."""
        key, policy_key, warmup_key = jax.random.split(key_from(memory.key), 3)
        seen = seen._replace(obs=self.scaling.for_actor(seen.obs))
        held: Any = memory.held_noise
        share: Any = held and self.algorithm.data().held_noise_share

        def decide(key: jax.Array) -> Decision:
            return self.algorithm.act(self.policy, memory.carry, seen, key, deterministic)

        if isinstance(held, HeldKey):
            (action, carry, extras), held = held.decide(decide, seen.first, policy_key, share)
        else:
            action, carry, extras = decide(policy_key)
        recorded = jax.tree.leaves((extras, () if self.algorithm.carries_only_noise else carry))
        if isinstance(held, AddedNoise) and not recorded:
            action, held = held.add(action, seen.first, jax.random.fold_in(warmup_key, 1), share)
        if self.warming_up is not None and not recorded:
            uniform = jax.random.uniform(warmup_key, action.shape, action.dtype, -1, 1)
            action = jnp.where(self.warming_up, uniform, action)
        return Memory(jax.random.key_data(key), carry, held), action, extras
