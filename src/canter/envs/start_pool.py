"""First states of episodes, computed ahead and a batch at a time, for a JAX env whose reset is costly."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.steps import Tree
from canter.stored import stored_as

_STEPS_BETWEEN_REFILLS = (*range(16, 49), *range(15, 0, -1))  # The best first. With more, starts would come twice.


def steps_between_refills(n_steps: int) -> int:
    """How often to refill: a divisor of `n_steps`. On a GPU, each check makes the host wait."""
    return next(n for n in _STEPS_BETWEEN_REFILLS if n_steps % n == 0)


@stored_as("key", "starts", "taken")
class StartPool(NamedTuple):
    """A queue of two start states for each env, of which the first `taken` have been used.

    A refill leaves an unused start for every env. If more episodes end before the next refill, the queue wraps around.
    """

    key: jax.Array
    starts: Tree
    taken: jax.Array

    @classmethod
    def spent(cls, key: jax.Array, starts: Tree) -> "StartPool":
        """A pool of starts that are all used. Evaluation needs no second episode, so it never computes more."""
        pool = cls(key, _joined(starts, starts), jnp.int32(0))
        return pool._replace(taken=jnp.int32(pool.size))

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.starts)[0])

    def next_for(self, ended: jax.Array) -> Tree:
        """A start for each env. Those that have `ended` get different ones."""
        places = (self.taken + jnp.cumsum(ended, dtype=jnp.int32) - 1) % self.size
        return jax.tree.map(lambda x: x[places], self.starts)

    def after(self, ended: jax.Array) -> "StartPool":
        return self._replace(taken=self.taken + ended.sum(dtype=jnp.int32))

    def refilled(self, reset: Callable[[jax.Array], Tree]) -> "StartPool":
        """Replace the first half with new starts once it is used up, so that each episode costs one `reset`."""
        half = self.size // 2

        def refill(_: jax.Array, pool: StartPool) -> StartPool:
            keys = jax.random.split(pool.key, half + 1)
            starts = _joined(jax.tree.map(lambda x: x[half:], pool.starts), jax.vmap(reset)(keys[1:]))
            return StartPool(keys[0], starts, jnp.minimum(pool.taken, 2 * half) - half)

        # A loop of one turn or none: in a vmapped sweep, `lax.cond` would always compute both branches.
        return jax.lax.fori_loop(0, jnp.where(self.taken >= half, 1, 0), refill, self)


def _joined(first: Tree, second: Tree) -> Tree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), first, second)
