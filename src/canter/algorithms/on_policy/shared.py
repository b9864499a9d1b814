"""What on-policy algorithms have in common."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax

from canter.algorithms.base import Metrics
from canter.algorithms.optimize import Trained
from canter.arrays import Scalar
from canter.networks import Actor, Critic
from canter.primitives.estimators import compute_gae
from canter.steps import Steps, Tree

State = TypeVar("State")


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


def minibatch_epochs(
    step: Callable[[State, Any], tuple[State, Metrics]],
    state: State,
    samples: Tree,
    key: jax.Array,
    n_epochs: int,
    batch_size: int,
) -> tuple[State, Metrics]:
    """Run `step` on shuffled minibatches, and average its metrics.

    If `batch_size` does not divide the samples, minibatches shrink to the largest equal size, and the few samples left
    over sit that epoch out.
    """
    n_samples = len(jax.tree.leaves(samples)[0])
    n_batches = -(-n_samples // batch_size)
    size = n_samples // n_batches
    orders = jax.vmap(lambda key: jax.random.permutation(key, n_samples))(jax.random.split(key, n_epochs))
    batches = orders[:, : n_batches * size].reshape(-1, size)

    def take_step(state: State, rows: jax.Array) -> tuple[State, Metrics]:
        return step(state, jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), samples))

    state, metrics = jax.lax.scan(take_step, state, batches)
    return state, {name: values.mean() for name, values in metrics.items()}
