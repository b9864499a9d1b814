"""What on-policy algorithms have in common."""

from typing import Any, NamedTuple

import jax

from canter.algorithms.optimize import Trained
from canter.arrays import Scalar
from canter.networks import Actor, Critic
from canter.primitives.estimators import compute_gae
from canter.steps import Steps, Tree


class ActorCritic(NamedTuple):
    actor: Actor
    critic: Critic


class ActorCriticState(NamedTuple):
    networks: Trained[ActorCritic]

    @property
    def policy(self) -> Actor:
        return self.networks.model.actor


class Samples(NamedTuple):
    """A rollout ready to learn from, with time and env merged into one axis."""

    obs: Tree
    action: Tree
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array
    target: jax.Array


def act_on_policy(actor: Actor, obs: Tree, key: jax.Array, deterministic: bool) -> tuple[Tree, Any]:
    """An action and its log-probability. The action is clipped to its bounds only on its way to the env."""
    distribution = actor(obs)
    return (distribution.mode(), ()) if deterministic else distribution.sample_and_log_prob(key)


def estimate_advantages(critic: Critic, steps: Steps, gamma: Scalar, lam: Scalar) -> Samples:
    values, next_values = critic(steps.obs), critic(steps.next_obs)
    gae = compute_gae(steps.reward, values, next_values, steps.terminated, steps.truncated, gamma=gamma, lam=lam)
    samples = Samples(steps.obs, steps.action, steps.extras, values, *gae)
    return jax.tree.map(lambda x: x.reshape(values.size, *x.shape[2:]), samples)
