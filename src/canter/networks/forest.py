"""Boosted regression trees as plain arrays: fitted by XGBoost, and evaluated in JAX without it."""

import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.arrays import Array
from canter.errors import InvalidHyperparameter
from canter.stored import stored_as


def _xgboost() -> Any:
    try:
        import xgboost
    except ImportError as error:
        raise InvalidHyperparameter('Fitting trees needs xgboost: pip install ".[offline]"') from error
    return xgboost


def boost(inputs: Array, targets: Array, weights: Array, n_rounds: int, even_bins: bool = False, **options: Any) -> Any:
    """XGBoost's booster, started from 0. `options` are its own.

    It puts its bins where the weight is, which leaves light rows few places to split at; unless `even_bins`.
    """
    xgboost, weights = _xgboost(), weights / weights.mean()
    rows = xgboost.QuantileDMatrix(
        inputs, targets, weight=None if even_bins else weights, max_bin=options.get("max_bin")
    )
    rows.set_weight(weights)
    return xgboost.train(options | {"base_score": 0}, rows, n_rounds)


def boosted_quantile(inputs: Array, values: Array, quantile: float, n_rounds: int, **options: Any) -> np.ndarray:
    """The `quantile` of `values` given each row of `inputs`, by gradient boosting on the pinball loss.

    XGBoost only splits the rows, and each leaf then moves halfway to its exact quantile. From release 3.4, its own
    quantile objective is smoothed, and in so few rounds stays far from an extreme quantile.
    """
    xgboost, found = _xgboost(), np.zeros(len(values))
    rows = xgboost.QuantileDMatrix(inputs)
    for _ in range(n_rounds):
        errors = values - found
        rows.set_label(quantile - (errors <= 0))
        leaves = xgboost.train(options | {"base_score": 0}, rows, 1).predict(rows, pred_leaf=True).ravel()
        for leaf in np.unique(leaves):
            found[leaves == leaf] += np.quantile(errors[leaves == leaf], quantile) / 2
    return found


@stored_as("features", "thresholds", "leaves")
class Forest(NamedTuple):
    """Complete binary trees, `[output, tree, node]`. Under its threshold node i leads to 2i + 1, else to 2i + 2."""

    features: Array
    thresholds: Array
    leaves: Array

    @classmethod
    def blank(cls, n_outputs: int, n_trees: int, depth: int) -> "Forest":
        inner, outer = ((n_outputs, n_trees, n_nodes) for n_nodes in (2**depth - 1, 2**depth))
        return cls(jnp.zeros(inner, jnp.int32), jnp.zeros(inner, jnp.float32), jnp.zeros(outer, jnp.float32))

    @property
    def depth(self) -> int:
        return self.features.shape[-1].bit_length()

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """`[batch, n]` to `[batch, n_outputs]`."""

        def at(table: jax.Array, nodes: jax.Array) -> jax.Array:
            return jnp.take_along_axis(table, nodes, axis=-1)

        def descend(_: Any, nodes: jax.Array) -> jax.Array:
            values = inputs[jnp.arange(len(inputs))[None, None], at(self.features, nodes)]
            return 2 * nodes + jnp.where(values < at(self.thresholds, nodes), 1, 2)

        roots = jnp.zeros((*self.features.shape[:2], len(inputs)), jnp.int32)
        nodes = jax.lax.fori_loop(0, self.depth, descend, roots)
        return at(self.leaves, nodes - self.features.shape[-1]).sum(axis=1).T

    def fitted(self, inputs: Array, targets: Array, weights: Array, **options: Any) -> tuple["Forest", np.ndarray]:
        """A forest of this shape, fitted to `targets`, `[row, n_outputs]`; and its outputs for `inputs`.

        `options` are those of `boost`.
        """
        booster = boost(inputs, targets, weights, self.features.shape[1], max_depth=self.depth, **options)
        return self.of_booster(booster), booster.inplace_predict(inputs).reshape(targets.shape)

    def plus(self, other: "Forest") -> "Forest":
        """The trees of both, whose outputs add up."""
        return Forest(*(np.concatenate(pair, axis=1) for pair in zip(self, other, strict=True)))

    def of_booster(self, booster: Any) -> "Forest":
        model = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]["model"]
        forest = Forest(*(np.zeros(x.shape, x.dtype) for x in self))
        for index, (output, tree) in enumerate(zip(model["tree_info"], model["trees"], strict=True)):
            features, thresholds, leaves = (x[output, index // len(x)] for x in forest)
            # A leaf's "condition" is its value. An early leaf stands for all the nodes that would be under it.
            splits, conditions = np.array(tree["split_indices"]), np.array(tree["split_conditions"])
            children = np.array([tree["left_children"], tree["right_children"]]).T
            nodes = np.zeros(1, int)
            for _ in range(self.depth):
                level = slice(len(nodes) - 1, 2 * len(nodes) - 1)
                features[level], thresholds[level] = splits[nodes], conditions[nodes]
                nodes = np.where(children[nodes] < 0, nodes[:, None], children[nodes]).ravel()
            leaves[:] = conditions[nodes]
        return forest
