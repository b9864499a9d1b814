"""A policy made of boosted regression trees."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from msgspec import Meta

from canter.algorithms.data import Batch
from canter.arrays import Array
from canter.networks.encoders import SpaceEncoder
from canter.networks.forest import Forest, boosted_quantile
from canter.networks.heads import action_features, choose
from canter.networks.layers import Architecture
from canter.primitives.distributions import CategoricalPolicy
from canter.steps import Spec, Tree

Depth = Annotated[int, Meta(ge=1, le=14, description="a whole number from 1 to 14")]
Bins = Annotated[int, Meta(ge=2, le=2**16, description="a whole number from 2 to 65,536")]
FITTING_KEYS = ("cloning_percent", "learning_rate", "subsample", "reg_lambda", "min_child_weight", "max_bin")


class TreePolicy(NamedTuple):
    """A policy of gradient-boosted regression trees, which XGBoost fits and JAX evaluates.

    The trees map an observation and any further inputs to a continuous action, or to the probability of each discrete
    action. Make one with `blank`, and fit it with `fitted`.

    Attributes:
        encoder: What flattens an observation into features.
        forest: The trees.
        best_return: The best episode return in the dataset that the policy was fitted to.
        by_shortfall: None, or a second forest, conditioned on how far a return falls short of its state's target.
    """

    encoder: SpaceEncoder
    forest: Forest
    best_return: jax.Array
    by_shortfall: Forest | None = None

    @classmethod
    def blank(cls, key: jax.Array, spec: Spec, n_estimators: int, max_depth: int) -> "TreePolicy":
        """Makes an unfitted policy, whose arrays already have their final shapes.

        Args:
            key: A JAX random key, for the encoder.
            spec: The `Spec` of the env's spaces.
            n_estimators: The number of trees for each action dimension, or for each discrete action.
            max_depth: The depth of a tree.

        Returns:
            The `TreePolicy`.
        """
        encoder = SpaceEncoder(key, spec, Architecture((), "relu", encoder="flat"))
        return cls(encoder, Forest.blank(spec.n_action_features, n_estimators, max_depth), jnp.float32(0))

    def __call__(self, obs: Tree, *extra: jax.Array) -> jax.Array:
        """Evaluates the trees.

        Args:
            obs: Encoded observations, `[batch, ...]`.
            *extra: Further inputs, each `[batch]`, such as the return-to-go.

        Returns:
            The outputs, `[batch, n_action_features]`.
        """
        return self.forest(jnp.column_stack([self.encoder(obs), *(x.astype(jnp.float32) for x in extra)]))

    def options(self, obs: Tree, *extra: jax.Array) -> CategoricalPolicy:
        """Computes the distribution over discrete actions. An output below 1e-9, or negative, counts as 1e-9.

        Args:
            obs: Encoded observations, `[batch, ...]`.
            *extra: Further inputs, each `[batch]`, such as the return-to-go.

        Returns:
            A `CategoricalPolicy` that respects any action mask.
        """
        logits = jnp.log(jnp.maximum(self(obs, *extra), 1e-9))
        return CategoricalPolicy(logits, mask=self.encoder.spec.action_mask(obs))

    def action(self, key: jax.Array, deterministic: bool, obs: Tree, *extra: jax.Array) -> jax.Array:
        """Picks an action. Only discrete actions are sampled: a continuous action is always the trees' output.

        Args:
            key: A JAX random key.
            deterministic: Whether to take the most probable discrete action instead of a sample.
            obs: Encoded observations, `[batch, ...]`.
            *extra: Further inputs, each `[batch]`, such as the return-to-go.

        Returns:
            The actions, `[batch]` or `[batch, action_size]`.
        """
        if self.encoder.spec.action_kind == "continuous":
            return self(obs, *extra)
        return choose(self.options(obs, *extra), key, deterministic)[0]

    def fitted(
        self, batch: Batch, weights: np.ndarray, *extra: jax.Array, seed: int, cloning_percent: int = 0, **options: Any
    ) -> tuple["TreePolicy", float]:
        """Fits the trees to a dataset's actions with XGBoost, on the host.

            loss = sum(weights * mean((action - policy(obs, *extra))**2 over the outputs)) / sum(weights)

        A discrete action is one-hot encoded.

        Args:
            batch: The whole dataset, `[step, ...]`, as `Fitted.fit` gets it.
            weights: The weight of each step, `[step]`.
            *extra: Further inputs, each `[step]`.
            seed: XGBoost's seed.
            cloning_percent: The percentage of the trees that are fitted first, by plain behavior cloning on
                observations alone with equal weights. They decide the action wherever the other trees have too little
                weight.
            **options: XGBoost's own parameters.

        Returns:
            `(policy, loss)`: the fitted policy, and its loss on the dataset.
        """
        assert batch.hindsight
        seen = np.asarray(self.encoder(batch.steps.obs))
        wanted = np.asarray(action_features(self.encoder.spec, batch.steps.action))
        n_outputs, n_trees, _ = self.forest.features.shape
        n_cloning, options = n_trees * cloning_percent // 100, options | {"seed": seed % 2**63}
        first, rest = (Forest.blank(n_outputs, n, self.forest.depth) for n in (n_cloning, n_trees - n_cloning))
        if n_cloning:
            first, cloned = first.fitted(seen, wanted, np.ones(len(seen)), **options)
            # A clone of random play is noise for the rest to undo, so it counts by the share that it explains.
            variance = wanted.var(axis=0, dtype=np.float64).mean()
            trust = np.float32(max(1 - np.square(cloned - wanted).mean() / variance, 0) if variance else 1)
            first, wanted = first._replace(leaves=trust * first.leaves), wanted - trust * cloned
        inputs = np.column_stack([seen, *(x.astype(np.float32) for x in extra)])
        rest, found = rest.fitted(inputs, wanted, weights, even_bins=n_cloning > 0, **options)
        loss = np.average(np.square(found - wanted).mean(axis=1), weights=weights)
        return self._replace(forest=first.plus(rest), best_return=batch.hindsight.best_return), float(loss)


def under_quantile(inputs: np.ndarray, values: Array, quantile: float) -> np.ndarray:
    """How far each of `values`, `[row]`, lies below the `quantile` for similar `inputs`, in standard deviations.

    The trees are coarse, because in a small enough leaf even a random action is the best one known.
    """
    values = np.asarray(values, np.float64)
    standard = (values - values.mean()) / (values.std() or 1)
    return boosted_quantile(inputs, standard, quantile, 20, max_depth=4, min_child_weight=len(values) / 50) - standard
