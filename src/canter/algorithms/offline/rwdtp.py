"""The return-weighted decision tree policy (arXiv:2401.11630)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import numpy as np

from canter.algorithms.base import Decision, Entries, Fitted
from canter.algorithms.data import Batch
from canter.algorithms.parts.trees import FITTING_KEYS, Bins, Depth, TreePolicy
from canter.config.kinds import Count, NonNegative, Percent, PositiveFraction
from canter.steps import Seen, Spec, Tree

_HIGHEST_POWER, _LEAST_EFFECTIVE_SHARE = 13, 0.05


class RwdtpState(NamedTuple):
    policy: TreePolicy


@dataclass(frozen=True, kw_only=True)
class RWDTP(Fitted):
    """The return-weighted decision tree policy, fitted once by XGBoost (arXiv:2401.11630).

    Boosted trees regress the dataset's actions on the observations. Each step is weighted by G, its discounted return
    scaled to [0, 1]:

        loss = mean(G ** weight_power * (policy(s) - a) ** 2) / mean(G ** weight_power)

    Args:
        weight_power: The exponent of the weights. 0 is behavior cloning, and higher values favor high returns more.
            `"auto"` is the highest power from 1 to 13 that leaves an effective sample size of 5% of the steps.

    Metrics:
        loss: The weighted mean squared error of the fitted actions.
        weight_power: The exponent that the fit used.
    """

    action_kinds = ("discrete", "continuous")

    n_estimators: Count = 200
    max_depth: Depth = 6
    learning_rate: PositiveFraction = 0.2
    subsample: PositiveFraction = 0.8
    reg_lambda: NonNegative = 10.0
    min_child_weight: NonNegative = 1.0
    max_bin: Bins = 256
    actor_obs: Entries | None = None
    weight_power: NonNegative | Literal["auto"] = "auto"
    cloning_percent: Percent = 40
    validation_percent: Percent = 10

    def init(self, key: jax.Array, spec: Spec) -> RwdtpState:
        return RwdtpState(TreePolicy.blank(key, self.roles(spec).actor, self.n_estimators, self.max_depth))

    def act(self, policy: TreePolicy, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        return policy.action(key, deterministic, seen.obs), carry, ()

    def action_probabilities(self, policy: TreePolicy, obs: Tree) -> jax.Array:
        return policy.options(obs).probs

    def fit(self, state: RwdtpState, batch: Batch, seed: int) -> tuple[RwdtpState, dict[str, float]]:
        assert batch.hindsight
        values = np.asarray(batch.hindsight.values, np.float64)
        scaled = (values - values.min()) / np.ptp(values) if np.ptp(values) else np.ones_like(values)
        power = _affordable_power(scaled) if isinstance(self.weight_power, str) else float(self.weight_power)
        options = {name: getattr(self, name) for name in FITTING_KEYS}
        policy, loss = state.policy.fitted(batch, scaled**power, seed=seed, **options)
        return RwdtpState(policy), {"loss": loss, "weight_power": power}


def _affordable_power(scaled: np.ndarray) -> float:
    """The highest power that leaves a large enough effective sample, so that no few lucky steps decide the policy."""
    for power in range(_HIGHEST_POWER, 1, -1):
        weights = scaled**power
        if weights.mean() ** 2 >= _LEAST_EFFECTIVE_SHARE * np.square(weights).mean():
            return float(power)
    return 1.0
