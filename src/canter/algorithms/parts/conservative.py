"""CQL's conservative penalty, which lowers the value of actions that the dataset lacks (arXiv:2006.04779)."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Feedback
from canter.algorithms.parts.critics import CriticLoss, fit_critic
from canter.algorithms.parts.optimize import Model, Trained, descend
from canter.algorithms.parts.spread import fit_spread
from canter.algorithms.parts.transitions import Transitions
from canter.arrays import Scalar, pick
from canter.networks import DeterministicActor, SquashedActor, TwinCritic
from canter.primitives.losses import TdLoss, sac_actor_loss, sac_critic_loss
from canter.steps import Tree

_LARGEST_LOG_MULTIPLIER = math.log(1e6)
_LEAST_UNEXPLAINED = 0.25


def action_proposals(actor: SquashedActor, data: Transitions, n: int, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Samples the actions at which the conservative penalty of CQL evaluates the critic.

    For each transition there are `n` actions that are uniform in [-1, 1], `n` from the actor at `obs`, and `n` from the
    actor at `next_obs`.

    Args:
        actor: The current policy.
        data: The transitions, `[batch, ...]`.
        n: The number of actions from each of the three sources.
        key: A JAX random key.

    Returns:
        `(actions, log_densities)`: `[3 * n, batch, action_size]`, and each action's log-density under its own source,
        `[3 * n, batch]`.
    """
    uniform_key, policy_key = jax.random.split(key)
    uniform = jax.random.uniform(uniform_key, (n, *data.action.shape), jnp.float32, -1, 1)
    both = jax.tree.map(lambda *obs: jnp.stack(obs), data.obs, data.next_obs)
    drawn = jax.vmap(actor(both).sample_and_log_prob)(jax.random.split(policy_key, n))
    actions, log_probs = (x.reshape(2 * n, *x.shape[2:]) for x in drawn)
    flat = jnp.full(uniform.shape[:-1], -uniform.shape[-1] * math.log(2), jnp.float32)
    return jnp.concatenate([uniform, actions]), jnp.concatenate([flat, log_probs])


def soft_maximum(q: jax.Array, log_densities: jax.Array, floor: jax.Array | None = None) -> jax.Array:
    """Estimates the soft maximum of Q over continuous actions by importance sampling, for CQL's penalty.

        soft_maximum = log(sum over the actions of exp(max(q, floor) - log_densities))

    The sum is not divided by the number of actions. See Kumar et al., "Conservative Q-Learning" (arXiv:2006.04779), and
    for the floor, Nakamoto et al., "Cal-QL" (arXiv:2303.05479).

    Args:
        q: The Q-values of sampled actions, `[critic, action, batch]`.
        log_densities: The log-densities with which those actions were sampled, `[action, batch]`.
        floor: A lower bound on the Q-values, `[batch]`, such as the dataset's own returns. None sets no bound.

    Returns:
        The soft maximum, `[critic, batch]`.
    """
    q = q if floor is None else jnp.maximum(q, floor[None, None])
    return jax.nn.logsumexp(q - log_densities[None], axis=1)


def fit_multiplier(
    log_multiplier: Trained[jax.Array], value: jax.Array, limit: Scalar | None, learning_rate: Scalar
) -> Trained[jax.Array]:
    """Takes one gradient step on a Lagrange multiplier, which grows while a value is above its limit.

        loss = log_multiplier * (limit - value)

    The multiplier is then clipped to between 1e-6 and 1e6.

    Args:
        log_multiplier: The log of the multiplier and its optimizer state, from `Optimizer().start(...)`.
        value: The scalar that is constrained.
        limit: The most that `value` should be. None leaves the multiplier unchanged.
        learning_rate: The learning rate.

    Returns:
        The new `log_multiplier`.
    """
    if limit is None:
        return log_multiplier
    moved, _, _ = descend(log_multiplier, lambda x: (x * (limit - value), None), learning_rate)
    held = jnp.clip(moved.model, -_LARGEST_LOG_MULTIPLIER, _LARGEST_LOG_MULTIPLIER)
    return Trained(held, moved.optimizer, moved.rule)


def sampled_loss(
    actor: SquashedActor,
    target: TwinCritic,
    data: Transitions,
    weights: jax.Array | None,
    keys: Sequence[jax.Array],
    n_samples: int,
    max_backup: bool,
    alpha: Scalar,
    floor: jax.Array | None = None,
    floors_uniform: bool = True,
) -> Callable[[TwinCritic], CriticLoss]:
    """SAC's critic loss, whose `aux` is the gap from the data's Q up to the `soft_maximum`, `[critic, batch]`.

    It takes two `keys`. With `max_backup`, the target is that of the best of `n_samples` next actions. `alpha` weighs
    the next action's entropy there, and `weights` is `Batch.weights`. The `floor`, `[batch]`, holds for the actor's
    actions, and with `floors_uniform` for the uniform ones too.
    """
    next_key, proposal_key = keys
    sample = actor(data.next_obs).sample_and_log_prob
    next_action, next_log_probs = (
        jax.vmap(sample)(jax.random.split(next_key, n_samples)) if max_backup else sample(next_key)
    )
    soft_next = target(data.next_obs, next_action).min(axis=0), next_log_probs
    if max_backup:
        soft_next = jax.tree.map(lambda x: pick(x.T, soft_next[0].argmax(axis=0)), soft_next)
    proposed, log_densities = action_proposals(actor, data, n_samples, proposal_key)

    def loss(model: TwinCritic) -> CriticLoss:
        q = model(data.obs, data.action)
        values = model(data.obs, proposed)
        if floor is not None and not floors_uniform:
            values = jnp.concatenate([values[:, :n_samples], jnp.maximum(values[:, n_samples:], floor[None, None])], 1)
        highest = soft_maximum(values, log_densities, floor if floors_uniform else None)
        td = sac_critic_loss(
            q, data.reward, *soft_next, data.terminated, gamma=data.discount, alpha=alpha, weights=weights
        )
        return CriticLoss(q, td, highest - q)

    return loss


def adapted_weight(
    weight: Scalar, clone: Trained[DeterministicActor] | None, data: Transitions, learning_rate: Scalar
) -> tuple[Scalar, Trained[DeterministicActor] | None]:
    """Divides the penalty's `weight` by the square of `Spread.unexplained`, and trains `clone`, if there is one.

    No fixed weight both lets a policy improve on random data, and holds it close to data whose actions vary little.
    """
    if clone is None:
        return weight, None
    clone, spread = fit_spread(clone, data, learning_rate)
    return weight / jnp.maximum(spread.unexplained, _LEAST_UNEXPLAINED) ** 2, clone


def fit_penalized(
    critic: Trained[Model],
    log_multiplier: Trained[jax.Array],
    loss: Callable[[Model], CriticLoss],
    learning_rate: Scalar,
    weight: Scalar,
    target_gap: Scalar | None,
    unit: Scalar,
) -> tuple[Trained[Model], Trained[jax.Array], Feedback, Metrics]:
    """One step of the critic on its TD loss plus `weight * multiplier * gap`, and one of the multiplier.

    The loss's `aux` is the gaps, `[critic, batch]`. Like their TD losses, the critics' penalties are summed. Gaps are
    multiplied by `unit` to be reported, and to be compared with `target_gap`.
    """

    def penalized(model: Model) -> CriticLoss:
        q, td, gaps = loss(model)
        penalty = weight * jnp.exp(log_multiplier.model) * gaps.mean(axis=-1).sum()
        return CriticLoss(q, TdLoss(td.loss + penalty, td.td_errors), gaps.mean())

    critic, feedback, metrics, gap = fit_critic(critic, penalized, learning_rate)
    moved = fit_multiplier(log_multiplier, gap, None if target_gap is None else target_gap / unit, learning_rate)
    metrics |= {"action_gap": gap * unit, "conservative_weight": weight * jnp.exp(moved.model)}
    return critic, moved, feedback, metrics


def soft_actor_loss(
    critic: TwinCritic, obs: Tree, alpha: Scalar, key: jax.Array
) -> Callable[[SquashedActor], tuple[jax.Array, jax.Array]]:
    """SAC's actor loss on the smaller of two critics, as the function that `fit_soft_actor` takes."""

    def loss(model: SquashedActor) -> tuple[jax.Array, jax.Array]:
        action, log_probs = model(obs).sample_and_log_prob(key)
        return sac_actor_loss(log_probs, critic(obs, action).min(axis=0), alpha=alpha), log_probs

    return loss
