"""XQC (arXiv:2509.25174)."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import EARLY_EPISODES, OffPolicy
from canter.algorithms.parts.critics import CriticLoss, fit_critic, weighted_mean
from canter.algorithms.parts.delay import Delay
from canter.algorithms.parts.entropy import SOFT_ACTOR_METRICS, SoftActor, fit_soft_actor, in_batch_units
from canter.algorithms.parts.optimize import Trained, polyak
from canter.algorithms.parts.transitions import n_step_transitions
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, Positive, PositiveFraction, Sizes
from canter.config.schedule import falling
from canter.errors import InvalidHyperparameter
from canter.networks.renormalized import (
    ActorWithStatistics,
    Learning,
    RenormalizedActor,
    RenormalizedNetwork,
    Running,
    each_output,
)
from canter.primitives.estimators import one_step_target
from canter.primitives.losses import TdLoss, sac_actor_loss
from canter.steps import Seen, Spec, Tree

_Twins = tuple[RenormalizedNetwork, ...]


class XqcState(NamedTuple):
    """`statistics` are the critics'. The target needs none, since it is normalized by each batch."""

    actor: SoftActor
    actor_statistics: Running
    critic: Trained[_Twins]
    statistics: tuple[Running, ...]
    target: _Twins
    delay: Delay

    @property
    def policy(self) -> ActorWithStatistics:
        return ActorWithStatistics(self.actor.network.model, self.actor_statistics)


def project(values: jax.Array, probs: jax.Array, max_value: jax.Array | float) -> jax.Array:
    """A distribution over `values`, as one over as many evenly spaced atoms on ±`max_value`. All are `[n, batch]`.

    Each value's mass goes to its two neighbours by nearness, which keeps the mean (arXiv:1707.06887).
    """
    last, columns = len(values) - 1, jnp.arange(values.shape[1])[None]
    places = jnp.clip((values / max_value + 1) * (last / 2), 0, last)
    below = jnp.minimum(places.astype(jnp.int32), last - 1)
    upper = probs * (places - below)
    return jnp.zeros_like(probs).at[below, columns].add(probs - upper).at[below + 1, columns].add(upper)


def _on_sphere(networks: Tree) -> Tree:
    return jax.tree.map(
        lambda x: x.with_unit_weights() if isinstance(x, RenormalizedNetwork) else x,
        networks,
        is_leaf=lambda x: isinstance(x, RenormalizedNetwork),
    )


@dataclass(frozen=True, kw_only=True)
class XQC(OffPolicy):
    """XQC: a well-conditioned SAC that spends much computation to need few env steps (arXiv:2509.25174).

    Batch normalization comes before each activation, and each unit's weights are kept at a norm of 1. The critics
    predict a categorical distribution of the return, learn by cross-entropy, and have target networks. On a large
    problem the default sizes are the paper's.

    Args:
        hidden_sizes: The widths of the actor's hidden layers. `"auto"` is four layers, whose width follows the size of
            the observation and the action.
        critic_hidden_sizes: The widths of the critics' hidden layers. `"auto"` is twice `hidden_sizes`, and `null` the
            same as `hidden_sizes`.
        target_entropy: The entropy that a learned temperature aims for, in nats, of the action scaled to [-1, 1].
            `"auto"` is minus half the number of action dimensions.
        n_atoms: The number of evenly spaced values in the critics' distribution, at least 2.
        max_value: The distribution spans ±`max_value`, in normalized units of reward.

    Metrics:
        clipped_share: The fraction of the targets' probability that falls well outside ±`max_value`. Above 0.1 the
            critics cannot represent the returns: raise `max_value`, or turn on `normalize_reward`.
    """

    action_kinds = ("continuous",)
    needs_bounded_actions = True

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(1e-3)
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | Auto | None = "auto"
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    learning_starts: CountOrZero = 1_000
    batch_size: Count = 128
    gradient_steps: Count = 2
    ent_coef: NonNegative | Auto = "auto"
    ent_coef_init: Positive = 0.01
    target_entropy: float | Auto = "auto"
    held_noise_share: Fraction | None = EARLY_EPISODES
    tau: PositiveFraction = 0.005
    policy_delay: Count = 3
    batch_norm_momentum: Fraction = 0.99
    n_atoms: Count = 101
    max_value: Positive = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_atoms < 2:
            raise InvalidHyperparameter("n_atoms must be at least 2, got 1.")

    def sized_for(self, spec: Spec) -> Self:
        sized = super().sized_for(spec)
        if self.hidden_sizes == "auto":
            sized = replace(sized, hidden_sizes=sized.architecture.hidden_sizes * 2)
        return replace(sized, critic_hidden_sizes=sized._critic_sizes)

    @property
    def _critic_sizes(self) -> tuple[int, ...]:
        sizes, actors = self.critic_hidden_sizes, self.architecture.hidden_sizes
        return tuple(2 * size for size in actors) if sizes == "auto" else actors if sizes is None else sizes

    @property
    def atoms(self) -> jax.Array:
        """`[n_atoms, 1]`."""
        return self.max_value * jnp.linspace(-1, 1, self.n_atoms, dtype=jnp.float32)[:, None]

    def expected(self, logits: jax.Array) -> jax.Array:
        """The means, `[critic, batch]`, of `[critic, n_atoms, batch]`."""
        return (jax.nn.softmax(logits, axis=1) * self.atoms[None]).sum(axis=1)

    def init(self, key: jax.Array, spec: Spec) -> XqcState:
        roles = self.roles(spec)
        actor_key, *keys = jax.random.split(key, 3)
        actor = _on_sphere(RenormalizedActor(actor_key, roles.actor, self.architecture, norm_first=True))
        wide = self.architecture._replace(hidden_sizes=self._critic_sizes)
        critics = _on_sphere(
            tuple(
                RenormalizedNetwork(key, roles.critic, self.n_atoms, wide, spec.action_size, norm_first=True)
                for key in keys
            )
        )
        return XqcState(
            SoftActor.start(self.trained(actor), self.ent_coef_init),
            actor.network.initial_statistics(),
            self.trained(critics),
            tuple(critic.initial_statistics() for critic in critics),
            critics,
            Delay.start(SOFT_ACTOR_METRICS),
        )

    def act(
        self, policy: ActorWithStatistics, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool
    ) -> Decision:
        distribution = policy(seen.obs)
        return distribution.mode() if deterministic else distribution.sample(key), carry, ()

    def action_values(self, state: XqcState, obs: Tree, action: Tree) -> jax.Array:
        return self.expected(each_output(state.critic.model, state.statistics, obs, action)[0]).mean(axis=0)

    def update(self, state: XqcState, batch: Batch, key: jax.Array) -> tuple[XqcState, Feedback, Metrics]:
        next_key, actor_key = jax.random.split(key)
        data = n_step_transitions(batch.steps, self.gamma)
        ent_coef, size = in_batch_units(self.ent_coef, batch), len(data.reward)
        alpha = state.actor.temperature(ent_coef)
        next_action, next_log_probs = state.policy(data.next_obs).sample_and_log_prob(next_key)
        # One pass over both, so that the statistics are those of the mixture that the critics are asked about.
        both = jax.tree.map(lambda *x: jnp.concatenate(x), (data.obs, data.action), (data.next_obs, next_action))
        learning = Learning(self.batch_norm_momentum)

        next_logits = each_output(state.target, state.statistics, both[0], both[1], learning)[0][..., size:]
        first, second = self.expected(next_logits)
        next_probs = jax.nn.softmax(jnp.where((first < second)[None], next_logits[0], next_logits[1]), axis=0)
        soft_atoms = self.atoms - alpha * next_log_probs[None]
        returns = one_step_target(data.reward[None], soft_atoms, data.terminated[None], data.discount[None])
        targets = project(returns, next_probs, self.max_value)

        def critic_loss(critics: _Twins) -> CriticLoss:
            logits, statistics = each_output(critics, state.statistics, both[0], both[1], learning)
            losses = -(targets[None] * jax.nn.log_softmax(logits[..., :size], axis=1)).sum(axis=(0, 1))
            q = self.expected(logits[..., :size])
            errors = (targets * self.atoms).sum(axis=0, keepdims=True) - q
            return CriticLoss(q, TdLoss(weighted_mean(losses, batch.weights), errors), statistics)

        critic, feedback, metrics, statistics = fit_critic(state.critic, critic_loss, self.learning_rate)
        critic = replace(critic, model=_on_sphere(critic.model))
        # The best returns lie at the very edge, so only those count that lead to values a fifth beyond it.
        beyond = jnp.abs(returns) > self.max_value * (1 + 0.2 * (1 - data.discount[None]))
        metrics["clipped_share"] = (next_probs * beyond).sum(axis=0).mean()

        def actor_loss(model: RenormalizedActor) -> tuple[jax.Array, jax.Array]:
            action, log_probs = model(state.actor_statistics, data.obs, learning)[0].sample_and_log_prob(actor_key)
            q = self.expected(each_output(critic.model, statistics, data.obs, action)[0])
            return sac_actor_loss(log_probs, q.min(axis=0), alpha=alpha), log_probs

        def move(delayed: Tree) -> tuple[Tree, Metrics]:
            before, of_actor = delayed
            entropy = -next_action.shape[-1] / 2 if isinstance(self.target_entropy, str) else self.target_entropy
            actor, fit = fit_soft_actor(before, actor_loss, self.learning_rate, ent_coef, entropy, batch.reward_scale)
            network = replace(actor.network, model=_on_sphere(actor.network.model))
            return (actor._replace(network=network), before.network.model(of_actor, data.obs, learning)[1]), fit

        (actor, of_actor), delay = state.delay.step(self.policy_delay, move, (state.actor, state.actor_statistics))
        target = polyak(state.target, critic.model, self.tau)
        return XqcState(actor, of_actor, critic, statistics, target, delay), feedback, metrics | delay.metrics
