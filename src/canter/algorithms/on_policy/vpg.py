"""The vanilla policy gradient (Williams, 1992), with a learned baseline."""

from dataclasses import dataclass

import jax

from canter.algorithms.actor_critic import TrainedApart
from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.on_policy.shared import OnPolicy, estimate_advantages, fit_baseline, policy_gradient_loss
from canter.algorithms.optimize import descend
from canter.config.kinds import Count, Fraction, NonNegative, Positive
from canter.networks import Actor
from canter.steps import Spec


@dataclass(frozen=True, kw_only=True)
class VPG(OnPolicy):
    """One policy step on each fresh rollout. The baseline then takes `n_epochs` over it, in minibatches.

    With `gae_lambda=1`, the advantage is the reward-to-go less the baseline.
    """

    learning_rate: NonNegative = 3e-3
    critic_learning_rate: NonNegative = 1e-3
    n_steps: Count = 128
    gae_lambda: Fraction = 0.97
    n_epochs: Count = 5
    batch_size: Count = 256
    ent_coef: NonNegative = 0.0
    max_grad_norm: Positive | None = None

    def init(self, key: jax.Array, spec: Spec) -> TrainedApart:
        actor, critic = self.actor_critic(key, spec)
        return TrainedApart(self.trained(actor), self.trained(critic))

    def update(self, state: TrainedApart, batch: Batch, key: jax.Array) -> tuple[TrainedApart, Feedback, Metrics]:
        samples = estimate_advantages(self, state.critic.model, batch.steps)

        def loss(actor: Actor) -> tuple[jax.Array, Metrics]:
            return policy_gradient_loss(self, actor, samples, self.ent_coef)

        actor, grad_norm, metrics = descend(state.actor, loss, self.learning_rate, self.max_grad_norm)
        critic, fit = fit_baseline(
            state.critic, samples, key, self.n_epochs, self.batch_size, self.critic_learning_rate
        )
        return TrainedApart(actor, critic), Feedback(), {**metrics, **fit, "grad_norm": grad_norm}
