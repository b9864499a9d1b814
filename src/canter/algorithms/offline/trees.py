"""Policies made of boosted trees (arXiv:2401.11630)."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from msgspec import Meta

from canter.algorithms.base import Fitted
from canter.algorithms.data import Batch
from canter.algorithms.offline.shared import still_wanted
from canter.config.kinds import Count, NonNegative, PositiveFraction
from canter.networks.encoders import SpaceEncoder
from canter.networks.forest import Forest
from canter.networks.layers import Architecture
from canter.steps import Seen, Spec, Tree

_Depth = Annotated[int, Meta(ge=1, le=14, description="a whole number from 1 to 14")]
_Bins = Annotated[int, Meta(ge=2, le=2**16, description="a whole number from 2 to 65,536")]
_XGBOOST_KEYS = ("learning_rate", "subsample", "reg_lambda", "min_child_weight", "max_bin")


class TreePolicy(NamedTuple):
    encoder: SpaceEncoder
    forest: Forest
    best_return: jax.Array


class TreeState(NamedTuple):
    policy: TreePolicy


@dataclass(frozen=True, kw_only=True)
class Boosted(Fitted):
    """`n_estimators` regression trees for each entry of the action, fitted by XGBoost.

    The keys mean what they do there. This class holds no learning logic.
    """

    action_kinds = ("continuous",)

    n_estimators: Count = 300
    max_depth: _Depth = 8
    learning_rate: PositiveFraction = 0.1
    subsample: PositiveFraction = 0.8
    reg_lambda: NonNegative = 1.0
    min_child_weight: NonNegative = 1.0
    max_bin: _Bins = 256

    def init(self, key: jax.Array, spec: Spec) -> TreeState:
        encoder = SpaceEncoder(key, spec, Architecture((), "relu", encoder="flat"))
        forest = Forest.blank(spec.action_size, self.n_estimators, self.max_depth)
        return TreeState(TreePolicy(encoder, forest, jnp.float32(0)))

    def grown(
        self, state: TreeState, batch: Batch, extra: np.ndarray, weights: np.ndarray, seed: int
    ) -> tuple[TreeState, dict[str, float]]:
        """Fitted to the actions, from the observation and `extra`, `[step, n]`."""
        assert batch.hindsight
        inputs = np.concatenate([state.policy.encoder(batch.steps.obs), extra], axis=1)
        options = {name: getattr(self, name) for name in _XGBOOST_KEYS} | {"seed": seed % 2**63}
        forest, error = state.policy.forest.fitted(inputs, batch.steps.action, weights, **options)
        return TreeState(TreePolicy(state.policy.encoder, forest, batch.hindsight.best_return)), {"loss": error}


@dataclass(frozen=True, kw_only=True)
class RWDTP(Boosted):
    """Return-weighted: each step counts by its discounted return, scaled to [0, 1], to the power `weight_power`."""

    weight_power: NonNegative = 4.0

    def act(
        self, policy: TreePolicy, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool
    ) -> tuple[Tree, Tree, Tree]:
        return policy.forest(policy.encoder(seen.obs)), carry, ()

    def fit(self, state: TreeState, batch: Batch, seed: int) -> tuple[TreeState, dict[str, float]]:
        assert batch.hindsight
        values = np.asarray(batch.hindsight.values, np.float64)
        scaled = (values - values.min()) / np.ptp(values) if np.ptp(values) else np.ones_like(values)
        return self.grown(state, batch, np.zeros((len(values), 0), np.float32), scaled**self.weight_power, seed)


class Goal(NamedTuple):
    wanted: jax.Array
    timestep: jax.Array


@dataclass(frozen=True, kw_only=True)
class RCDTP(Boosted):
    """Return-conditioned: the trees also see the return that is still to come, and the timestep.

    It plays for `target_return`, by default the dataset's best, less each reward that it is told of.
    """

    target_return: float | Literal["auto"] = "auto"

    def initial_carry(self, spec: Spec, n_envs: int) -> Goal:
        return Goal(jnp.zeros(n_envs, jnp.float32), jnp.zeros(n_envs, jnp.int32))

    def act(
        self, policy: TreePolicy, carry: Goal, seen: Seen, key: jax.Array, deterministic: bool
    ) -> tuple[Tree, Goal, Tree]:
        wanted = still_wanted(carry.wanted, seen.first, seen.reward, self.target_return, policy.best_return)
        goal = Goal(wanted, jnp.where(seen.first, 0, carry.timestep + 1))
        extra = jnp.stack([goal.wanted, goal.timestep.astype(jnp.float32)], axis=1)
        return policy.forest(jnp.concatenate([policy.encoder(seen.obs), extra], axis=1)), goal, ()

    def fit(self, state: TreeState, batch: Batch, seed: int) -> tuple[TreeState, dict[str, float]]:
        assert batch.hindsight
        extra = np.stack([batch.hindsight.returns, batch.hindsight.timesteps], axis=1, dtype=np.float32)
        return self.grown(state, batch, extra, np.ones(len(extra)), seed)
