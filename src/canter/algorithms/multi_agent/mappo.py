"""Multi-agent PPO (arXiv:2103.01955)."""

from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.algorithms.actor_critic import ActorCritic
from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.minibatches import merge_leading_axes
from canter.algorithms.on_policy.clipped import ADAM_EPS, Clipped, clipped_epochs
from canter.algorithms.on_policy.shared import Samples
from canter.algorithms.optimize import Trained
from canter.config.kinds import Count, NonNegative
from canter.errors import InvalidHyperparameter
from canter.networks.agents import ActionLayout, AgentEncoder, StateEncoder, TeamPolicy
from canter.networks.layers import MLP
from canter.primitives.moments import Moments, masked_moments, merge_moments, no_moments
from canter.primitives.reductions import masked_mean
from canter.steps import Spec, Steps, Tree
from canter.stored import stored_as
from canter.team import ACTIVE, ALIVE, REWARDS


@stored_as("encoder", "mlp", "log_std")
class TeamActor(eqx.Module):
    encoder: AgentEncoder
    mlp: MLP
    log_std: jax.Array

    def __call__(self, obs: Tree) -> TeamPolicy:
        return TeamPolicy(ActionLayout(self.encoder.team), self.mlp(self.encoder(obs)), self.log_std, obs)


@stored_as("encoder", "mlp")
class CentralCritic(eqx.Module):
    """Each agent's standardised value, `[..., agent]`."""

    encoder: StateEncoder
    mlp: MLP

    def __call__(self, obs: Tree) -> jax.Array:
        return self.mlp(self.encoder(obs))


class MappoState(NamedTuple):
    """`returns` are the moments of all the critic's targets so far."""

    networks: Trained[ActorCritic]
    returns: Moments

    @property
    def policy(self) -> TeamActor:
        return self.networks.model.actor

    def values(self, obs: Tree) -> jax.Array:
        return self.networks.model.critic(obs) * _spread(self.returns) + self.returns.mean


@dataclass(frozen=True, kw_only=True)
class MAPPO(Clipped):
    """PPO for a team: one actor for all agents, each on its own observation, and a critic of the global state.

    Each agent maximises its own rewards until it leaves. With `shared_reward` all maximise the team's mean reward to
    the episode's end, so that one which leaves is credited with what follows. `batch_size` counts the team's steps.
    """

    multi_agent = True

    shared_reward: bool = False
    learning_rate: NonNegative = 7e-4
    n_envs: Count = 16
    n_steps: Count = 128
    batch_size: Count = 512
    n_epochs: Count = 5
    ent_coef: NonNegative = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalize_reward:
            raise InvalidHyperparameter("mappo always normalises its values, and so takes no normalize_reward.")

    def init(self, key: jax.Array, spec: Spec) -> MappoState:
        assert spec.team
        (actor_key, critic_key), layout, shape = jax.random.split(key), ActionLayout(spec.team), self.architecture
        own, whole = AgentEncoder(actor_key, spec.team, shape), StateEncoder(critic_key, spec.team, shape)
        log_std = jnp.full(layout.reals.shape, self.log_std_init, jnp.float32)
        actor = TeamActor(own, MLP(actor_key, own.size, layout.n_outputs, shape, gain=0.01), log_std)
        critic = CentralCritic(whole, MLP(critic_key, whole.size, len(spec.team), shape))
        return MappoState(self.trained(ActorCritic(actor, critic), eps=ADAM_EPS), no_moments(jnp, (), jnp.float32))

    def update(self, state: MappoState, batch: Batch, key: jax.Array) -> tuple[MappoState, Feedback, Metrics]:
        steps, active = self._by_agent(batch.steps), batch.steps.obs[ACTIVE] != 0
        samples = Samples.of(self, steps, steps.extras, *(self._values(state, x) for x in (steps.obs, steps.next_obs)))
        returns = merge_moments(state.returns, masked_moments(samples.target, active))
        value, target = ((x - returns.mean) / _spread(returns) for x in (samples.value, samples.target))
        advantage = samples.advantage / _spread(returns)
        rows = merge_leading_axes(samples._replace(value=value, target=target, advantage=advantage, mask=active))

        def forward(model: ActorCritic, minibatch: Samples) -> tuple[TeamPolicy, jax.Array, Samples]:
            return model.actor(minibatch.obs), model.critic(minibatch.obs), minibatch

        networks, metrics = clipped_epochs(self, state.networks, forward, rows, self.batch_size, key)
        mean_value = masked_mean(samples.value, active)
        return MappoState(networks, returns), Feedback(), metrics | {"mean_value": mean_value}

    def _values(self, state: MappoState, obs: Tree) -> jax.Array:
        """A value is trained only where its agent acts, so a shared return runs on through those of the others."""
        values = state.values(obs)
        if not self.shared_reward:
            return values
        active = obs[ACTIVE] != 0
        known = jnp.where(active.any(-1, keepdims=True), active, obs[ALIVE] != 0)
        mean = jnp.where(known, values, 0).sum(-1, keepdims=True) / jnp.maximum(known.sum(-1, keepdims=True), 1)
        return jnp.where(known, values, mean)

    def _by_agent(self, steps: Steps) -> Steps:
        """With rewards and end flags `[time, env, agent]`."""
        active, after = steps.obs[ACTIVE] != 0, steps.next_obs
        reward, terminated, truncated = (
            jnp.broadcast_to(x[..., None], active.shape) for x in (steps.reward, steps.terminated, steps.truncated)
        )
        if not self.shared_reward:
            reward = jnp.where(active, jnp.clip(after[REWARDS], -1, 1) if self.clip_reward else after[REWARDS], 0)
            terminated, truncated = terminated | (after[ALIVE] == 0), truncated | (after[ACTIVE] == 0)
        return steps._replace(reward=reward, terminated=terminated, truncated=truncated)


def _spread(moments: Moments) -> jax.Array:
    return jnp.sqrt(jnp.maximum(moments.var, 1e-4))
