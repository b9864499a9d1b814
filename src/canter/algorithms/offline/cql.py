"""Conservative Q-learning (arXiv:2006.04779)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.off_policy.critics import Scored, fit_critic
from canter.algorithms.off_policy.shared import n_step_transitions
from canter.algorithms.offline.conservative import (
    Conservative,
    ConservativeState,
    conservative_update,
    follow_gap,
    penalised,
)
from canter.algorithms.optimize import polyak
from canter.arrays import pick
from canter.networks import QNetwork
from canter.networks.heads import choose
from canter.primitives.distributions import CategoricalPolicy
from canter.primitives.losses import double_dqn_loss
from canter.steps import Seen, Spec, Tree


@dataclass(frozen=True, kw_only=True)
class CQL(Conservative):
    """SAC with a conservative penalty. With discrete actions it is double DQN, and the soft maximum is exact."""

    action_kinds = ("discrete", "continuous")  # type: ignore[assignment]

    def init(self, key: jax.Array, spec: Spec) -> ConservativeState:
        if spec.action_kind == "continuous":
            return super().init(key, spec)
        return self.conservative_state(None, QNetwork(key, spec, self.architecture))

    def act(self, policy: Any, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> tuple[Tree, Tree, Tree]:
        if not isinstance(policy, QNetwork):
            return super().act(policy, carry, seen, key, deterministic)
        distribution = CategoricalPolicy(policy(seen.obs), mask=policy.legal(seen.obs))
        return choose(distribution, key, deterministic)[0], carry, ()

    def update(
        self, state: ConservativeState, batch: Batch, key: jax.Array
    ) -> tuple[ConservativeState, Feedback, Metrics]:
        if state.actor is not None:
            return conservative_update(self, state, batch, key, floor=None)
        data = n_step_transitions(batch.steps, self.gamma)
        next_q = state.critic.model(data.next_obs), state.target(data.next_obs)

        def score(critic: QNetwork) -> Scored:
            q, legal, next_legal = critic(data.obs), critic.legal(data.obs), critic.legal(data.next_obs)
            taken = pick(q, data.action)
            options = {"gamma": data.discount, "huber_delta": None, "next_mask": next_legal, "weights": batch.weights}
            td = double_dqn_loss(taken, data.reward, *next_q, data.terminated, **options)
            highest = jax.nn.logsumexp(q if legal is None else jnp.where(legal, q, -jnp.inf), axis=-1)
            return penalised(self, state, taken, td, (highest - taken)[None])

        critic, feedback, metrics, gap = fit_critic(state.critic, score, self.learning_rate)
        log_multiplier, gap_metrics = follow_gap(self, state, gap)
        target = polyak(state.target, critic.model, self.tau)
        return ConservativeState(None, critic, target, log_multiplier), feedback, metrics | gap_metrics
