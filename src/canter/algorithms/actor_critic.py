"""A stochastic actor beside a critic of the observation."""

from typing import Any, NamedTuple

import jax

from canter.algorithms.optimize import Trained
from canter.networks import Actor, Architecture, Critic
from canter.steps import Spec


class ActorCritic(NamedTuple):
    actor: Any
    critic: Any

    @classmethod
    def create(cls, key: jax.Array, spec: Spec, architecture: Architecture, log_std_init: float) -> "ActorCritic":
        actor_key, critic_key = jax.random.split(key)
        return cls(Actor(actor_key, spec, architecture, log_std_init), Critic(critic_key, spec, architecture))


class TrainedApart(NamedTuple):
    """The state of an algorithm that gives each of the two an optimizer of its own."""

    actor: Trained[Actor]
    critic: Trained[Critic]

    @property
    def policy(self) -> Actor:
        return self.actor.model
