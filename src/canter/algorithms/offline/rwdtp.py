"""The return-weighted decision tree policy (arXiv:2401.11630)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from canter.algorithms.base import Decision, Entries, Fitted
from canter.algorithms.data import Batch
from canter.algorithms.parts.trees import XGBOOST_KEYS, Bins, Depth, TreePolicy
from canter.config.kinds import Count, NonNegative, PositiveFraction
from canter.steps import Seen, Spec, Tree


class RwdtpState(NamedTuple):
    policy: TreePolicy


@dataclass(frozen=True, kw_only=True)
class RWDTP(Fitted):
    """Boosted trees that regress the dataset's actions, weighted by their returns. The other keys are XGBoost's.

    Each step counts by its discounted return, scaled to [0, 1], to the power `weight_power`.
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
    weight_power: NonNegative = 4.0

    def init(self, key: jax.Array, spec: Spec) -> RwdtpState:
        return RwdtpState(TreePolicy.blank(key, self.roles(spec).actor, self.n_estimators, self.max_depth))

    def act(self, policy: TreePolicy, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        return policy(seen.obs), carry, ()

    def fit(self, state: RwdtpState, batch: Batch, seed: int) -> tuple[RwdtpState, dict[str, float]]:
        assert batch.hindsight
        values = np.asarray(batch.hindsight.values, np.float64)
        scaled = (values - values.min()) / np.ptp(values) if np.ptp(values) else np.ones_like(values)
        options = {name: getattr(self, name) for name in XGBOOST_KEYS}
        policy, loss = state.policy.fitted(batch, scaled**self.weight_power, seed=seed, **options)
        return RwdtpState(policy), {"loss": loss}
