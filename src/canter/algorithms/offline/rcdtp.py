"""The return-conditioned decision tree policy (arXiv:2401.11630)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms.base import Decision, Entries, Fitted
from canter.algorithms.data import Batch
from canter.algorithms.parts.history import return_to_go
from canter.algorithms.parts.trees import XGBOOST_KEYS, Bins, Depth, TreePolicy
from canter.config.kinds import Count, NonNegative, PositiveFraction
from canter.steps import Seen, Spec


class RcdtpState(NamedTuple):
    policy: TreePolicy


class Goal(NamedTuple):
    wanted: jax.Array
    timestep: jax.Array


@dataclass(frozen=True, kw_only=True)
class RCDTP(Fitted):
    """Boosted trees that regress the dataset's actions on the observation, the return-to-go and the timestep.

    It plays for `target_return`, by default the dataset's best, less each reward that it is told of. The other keys
    are XGBoost's.
    """

    action_kinds = ("continuous",)

    n_estimators: Count = 300
    max_depth: Depth = 8
    learning_rate: PositiveFraction = 0.1
    subsample: PositiveFraction = 0.8
    reg_lambda: NonNegative = 1.0
    min_child_weight: NonNegative = 1.0
    max_bin: Bins = 256
    actor_obs: Entries | None = None
    target_return: float | Literal["auto"] = "auto"

    def init(self, key: jax.Array, spec: Spec) -> RcdtpState:
        return RcdtpState(TreePolicy.blank(key, self.roles(spec).actor, self.n_estimators, self.max_depth))

    def initial_carry(self, spec: Spec, n_envs: int) -> Goal:
        return Goal(jnp.zeros(n_envs, jnp.float32), jnp.zeros(n_envs, jnp.int32))

    def act(self, policy: TreePolicy, carry: Goal, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        wanted = return_to_go(carry.wanted, seen.first, seen.reward, self.target_return, policy.best_return)
        goal = Goal(wanted, jnp.where(seen.first, 0, carry.timestep + 1))
        return policy(seen.obs, *goal), goal, ()

    def fit(self, state: RcdtpState, batch: Batch, seed: int) -> tuple[RcdtpState, dict[str, float]]:
        assert batch.hindsight
        goal = Goal(batch.hindsight.returns, batch.hindsight.timesteps)
        options = {name: getattr(self, name) for name in XGBOOST_KEYS}
        policy, loss = state.policy.fitted(batch, np.ones(len(goal.wanted)), *goal, seed=seed, **options)
        return RcdtpState(policy), {"loss": loss}
