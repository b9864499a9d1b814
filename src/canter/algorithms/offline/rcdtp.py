"""The return-conditioned decision tree policy (arXiv:2401.11630)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms.base import Decision, Entries, Fitted
from canter.algorithms.data import Batch
from canter.algorithms.parts.history import return_to_go
from canter.algorithms.parts.shortfall import Quantile, shortfalls
from canter.algorithms.parts.trees import FITTING_KEYS, Bins, Depth, TreePolicy, under_quantile
from canter.config.kinds import Count, NonNegative, Percent, PositiveFraction
from canter.steps import Seen, Spec


class RcdtpState(NamedTuple):
    policy: TreePolicy


class Goal(NamedTuple):
    wanted: jax.Array
    timestep: jax.Array


@dataclass(frozen=True, kw_only=True)
class RCDTP(Fitted):
    """The return-conditioned decision tree policy, fitted once by XGBoost (arXiv:2401.11630).

    Boosted trees regress the dataset's actions on the observation, the return-to-go R and the timestep t:

        loss = mean((policy(s, R, t) - a) ** 2)

    The policy is then asked for a high return. By default each state has its own target, a learned quantile of the
    returns from that state. A second forest is conditioned on each step's shortfall from its target, and acts with a
    shortfall of 0.

    Metrics:
        loss: The mean squared error of the forest that is conditioned on the return-to-go.
        shortfall_loss: The weighted mean squared error of the forest that is conditioned on the shortfall. It is
            logged only with `learn_target`.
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
    target_return: float | Literal["auto"] = "auto"
    learn_target: bool = True
    target_quantile: Quantile = 0.99
    cloning_percent: Percent = 40
    validation_percent: Percent = 10

    @property
    def follows_state(self) -> bool:
        """Whether the target return is the learned one for each state, rather than one for the episode."""
        return self.learn_target and isinstance(self.target_return, str)

    @property
    def carries_only_noise(self) -> bool:  # type: ignore[override]
        """Whether the carry is unused. It is kept anyway, so that a saved run can be given a numeric target."""
        return self.follows_state

    def init(self, key: jax.Array, spec: Spec) -> RcdtpState:
        policy = TreePolicy.blank(key, self.roles(spec).actor, self.n_estimators, self.max_depth)
        return RcdtpState(policy._replace(by_shortfall=policy.forest if self.learn_target else None))

    def initial_carry(self, spec: Spec, n_envs: int) -> Goal:
        return Goal(jnp.zeros(n_envs, jnp.float32), jnp.zeros(n_envs, jnp.int32))

    def act(self, policy: TreePolicy, carry: Goal, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        if self.follows_state:
            assert policy.by_shortfall
            on_target = policy._replace(forest=policy.by_shortfall)
            return on_target.action(key, deterministic, seen.obs, jnp.zeros(len(seen.first), jnp.float32)), carry, ()
        wanted = return_to_go(carry.wanted, seen.first, seen.reward, self.target_return, policy.best_return)
        goal = Goal(wanted, jnp.where(seen.first, 0, carry.timestep + 1))
        return policy.action(key, deterministic, seen.obs, *goal), goal, ()

    def fit(self, state: RcdtpState, batch: Batch, seed: int) -> tuple[RcdtpState, dict[str, float]]:
        known = batch.hindsight
        assert known
        options = {name: getattr(self, name) for name in FITTING_KEYS} | {"seed": seed}
        goal = Goal(known.returns, known.timesteps)
        policy, loss = state.policy.fitted(batch, np.ones(len(goal.wanted)), *goal, **options)
        if not self.learn_target:
            return RcdtpState(policy), {"loss": loss}
        # Not given the timestep: good play leaves a bad state early, so later the best from it is poor play's.
        gaps = under_quantile(np.asarray(policy.encoder(batch.steps.obs)), known.values, self.target_quantile)
        shortfall, weights = shortfalls(gaps)
        second, second_loss = policy.fitted(batch, weights, shortfall, **options)
        return RcdtpState(policy._replace(by_shortfall=second.forest)), {"loss": loss, "shortfall_loss": second_loss}
