"""A policy made of boosted regression trees."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from msgspec import Meta

from canter.algorithms.data import Batch
from canter.networks.encoders import SpaceEncoder
from canter.networks.forest import Forest
from canter.networks.layers import Architecture
from canter.steps import Spec, Tree

Depth = Annotated[int, Meta(ge=1, le=14, description="a whole number from 1 to 14")]
Bins = Annotated[int, Meta(ge=2, le=2**16, description="a whole number from 2 to 65,536")]
XGBOOST_KEYS = ("learning_rate", "subsample", "reg_lambda", "min_child_weight", "max_bin")


class TreePolicy(NamedTuple):
    """Boosted trees from an observation and further inputs to a continuous action; and the dataset's best return."""

    encoder: SpaceEncoder
    forest: Forest
    best_return: jax.Array

    @classmethod
    def blank(cls, key: jax.Array, spec: Spec, n_estimators: int, max_depth: int) -> "TreePolicy":
        """With `n_estimators` unfitted trees for each entry of the action."""
        encoder = SpaceEncoder(key, spec, Architecture((), "relu", encoder="flat"))
        return cls(encoder, Forest.blank(spec.action_size, n_estimators, max_depth), jnp.float32(0))

    def __call__(self, obs: Tree, *extra: jax.Array) -> jax.Array:
        """Actions `[batch, n]`. Each of `extra` is `[batch]`."""
        return self.forest(jnp.column_stack([self.encoder(obs), *(x.astype(jnp.float32) for x in extra)]))

    def fitted(
        self, batch: Batch, weights: np.ndarray, *extra: jax.Array, seed: int, **options: float
    ) -> tuple["TreePolicy", float]:
        """The policy that XGBoost fits to `mean(weights * (action - policy(obs, *extra)) ** 2)`, and that loss.

        `weights` and each of `extra` are `[step]`. `options` are XGBoost's.
        """
        assert batch.hindsight
        inputs = np.column_stack([self.encoder(batch.steps.obs), *(x.astype(np.float32) for x in extra)])
        forest, loss = self.forest.fitted(inputs, batch.steps.action, weights, **options, seed=seed % 2**63)
        return TreePolicy(self.encoder, forest, batch.hindsight.best_return), loss
