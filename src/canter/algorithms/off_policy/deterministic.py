"""The deterministic actor and its exploration noise, which DDPG and TD3 share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.off_policy.shared import OffPolicy
from canter.algorithms.optimize import Trained, descend
from canter.arrays import Scalar
from canter.config.kinds import Fraction, NonNegative, PositiveFraction
from canter.networks import Critic
from canter.networks.heads import DeterministicActor
from canter.primitives.exploration import DeterministicPolicy, ornstein_uhlenbeck_step
from canter.primitives.losses import td3_actor_loss
from canter.steps import Seen, Spec, Tree

ACTOR_METRICS = ("actor_loss", "actor_grad_norm")
ActorLoss = Callable[[jax.Array, jax.Array], jax.Array]
"""Of the critic's values of the actor's actions, and of those actions."""


@dataclass(frozen=True, kw_only=True)
class Deterministic(OffPolicy):
    """Noise is added to the action scaled to [-1, 1]. This class holds no learning logic.

    "ornstein-uhlenbeck" noise starts each episode at 0, and loses the share `noise_theta` of itself in each step.
    """

    action_kinds = ("continuous",)
    needs_bounded_actions = True
    carries_only_noise = True

    learning_rate: NonNegative = 1e-3
    tau: PositiveFraction = 0.005
    noise_type: Literal["normal", "ornstein-uhlenbeck"] = "normal"
    noise_std: NonNegative = 0.1
    noise_theta: Fraction = 0.15

    def initial_carry(self, spec: Spec, n_envs: int) -> Tree:
        return () if self.noise_type == "normal" else jnp.zeros((n_envs, spec.action_size), jnp.float32)

    def act(
        self, policy: DeterministicActor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool
    ) -> tuple[Tree, Tree, Tree]:
        action = policy(seen.obs)
        if deterministic:
            return action, carry, ()
        if self.noise_type == "normal":
            return DeterministicPolicy(action).explore(key, self.noise_std), carry, ()
        noise = ornstein_uhlenbeck_step(jnp.where(seen.first[:, None], 0, carry), key, self.noise_theta, self.noise_std)
        return DeterministicPolicy(action + noise).mode(), noise, ()


def climb(q: jax.Array, action: jax.Array) -> jax.Array:
    return td3_actor_loss(q)


def improve_deterministic_actor(
    actor: Trained[DeterministicActor], critic: Critic, obs: Tree, learning_rate: Scalar, actor_loss: ActorLoss = climb
) -> tuple[Trained[DeterministicActor], Metrics]:
    def loss(model: DeterministicActor) -> tuple[jax.Array, jax.Array]:
        action = model(obs)
        value = actor_loss(critic(obs, action), action)
        return value, value

    actor, grad_norm, value = descend(actor, loss, learning_rate)
    return actor, dict(zip(ACTOR_METRICS, (value, grad_norm), strict=True))
