"""The distribution of an action that has several parts."""

import itertools

import jax
import jax.numpy as jnp

from canter.primitives.distributions import CategoricalPolicy, GaussianPolicy

Pair = tuple[jax.Array, jax.Array]


class CompositePolicy:
    """Independent categoricals of `sizes` options each, and a Gaussian. An action is the pair that `Spec` describes."""

    def __init__(
        self, logits: jax.Array, sizes: tuple[int, ...], mask: jax.Array | None, reals: GaussianPolicy | None
    ) -> None:
        self._batch, self._reals = logits.shape[:-1], reals
        spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
        self._choices = [
            CategoricalPolicy(logits[..., a:b], mask=None if mask is None else mask[..., a:b]) for a, b in spans
        ]

    @property
    def probs(self) -> jax.Array:
        """The probability of each option of each discrete part, `[..., sum(sizes)]`."""
        return jnp.concatenate([choice.probs for choice in self._choices], axis=-1)

    def sample(self, key: jax.Array) -> Pair:
        real_key, *keys = jax.random.split(key, len(self._choices) + 1)
        choices = [choice.sample(key) for choice, key in zip(self._choices, keys, strict=True)]
        return self._pair(choices, self._reals.sample(real_key) if self._reals else None)

    def sample_and_log_prob(self, key: jax.Array) -> tuple[Pair, jax.Array]:
        action = self.sample(key)
        return action, self.log_prob(action)

    def mode(self) -> Pair:
        return self._pair([choice.mode() for choice in self._choices], self._reals.mode() if self._reals else None)

    def log_prob(self, action: Pair) -> jax.Array:
        parts = [choice.log_prob(action[0][..., i]) for i, choice in enumerate(self._choices)]
        return sum(parts, self._reals.log_prob(action[1]) if self._reals else jnp.zeros(()))

    def entropy(self) -> jax.Array:
        return sum(
            (choice.entropy() for choice in self._choices), self._reals.entropy() if self._reals else jnp.zeros(())
        )

    def kl(self, other: "CompositePolicy") -> jax.Array:
        parts = [mine.kl(theirs) for mine, theirs in zip(self._choices, other._choices, strict=True)]
        return sum(parts, self._reals.kl(other._reals) if self._reals and other._reals else jnp.zeros(()))

    def _pair(self, choices: list[jax.Array], reals: jax.Array | None) -> Pair:
        empty = (*self._batch, 0)
        return (
            jnp.stack(choices, axis=-1) if choices else jnp.zeros(empty, jnp.int32),
            jnp.zeros(empty, jnp.float32) if reals is None else reals,
        )
