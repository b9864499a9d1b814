"""Maximum a posteriori policy optimization (arXiv:1806.06920), with the decoupled M-step of arXiv:1812.02256."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Replay
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import OffPolicy
from canter.algorithms.parts.critics import CriticLoss, fit_critic, squared_errors
from canter.algorithms.parts.delay import Delay
from canter.algorithms.parts.optimize import Optimizer, Trained, descend, polyak
from canter.algorithms.parts.transitions import n_step_transitions
from canter.arrays import Scalar
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, Positive, PositiveFraction, Sizes
from canter.config.schedule import falling
from canter.errors import InvalidHyperparameter
from canter.networks import Critic, GaussianActor, choose
from canter.primitives.distributions import GaussianPolicy
from canter.primitives.estimators import compute_retrace
from canter.steps import Seen, Spec, Steps, Tree

# While a bound is slack its multiplier falls, and without a floor it would be slow to come back.
_LOG_MULTIPLIER_RANGE = (-4.0, 12.0)
_FIRST_MULTIPLIERS = (10.0, 1000.0)


class MpoState(NamedTuple):
    """`log_multipliers` are those of the KL bounds on the mean and on the spread: `[2, entries]`, or `[2]`."""

    actor: Trained[GaussianActor]
    old_actor: GaussianActor
    log_multipliers: Trained[jax.Array]
    critic: Trained[Critic]
    target: Critic
    delay: Delay

    @property
    def policy(self) -> GaussianActor:
        return self.actor.model


def e_step(q: jax.Array, epsilon: Scalar) -> tuple[jax.Array, jax.Array]:
    """Weights for `q`, `[n_actions, batch]`, and the temperature that minimizes their dual.

    The dual's slope is `epsilon` less the weights' mean KL divergence from uniform, so bisection finds its zero.
    """
    centred = q - q.max(axis=0, keepdims=True)
    # The root if Q is Gaussian and the bound is small. Searching around it makes the scale of Q irrelevant.
    guess = jnp.sqrt(q.var(axis=0).mean() / (2 * epsilon)) + 1e-8

    def halve(index: int, log_factor: jax.Array) -> jax.Array:
        logits = centred / (guess * jnp.exp(log_factor))
        masses = jnp.exp(logits)
        total = masses.sum(axis=0)
        kl = ((masses * logits).sum(axis=0) / total - jnp.log(total)).mean() + math.log(len(q))
        return log_factor + jnp.where(kl > epsilon, 2.0, -2.0) * 0.5**index

    temperature = guess * jnp.exp(jax.lax.fori_loop(0, 12, halve, jnp.float32(-3)))
    return jax.nn.softmax(centred / temperature, axis=0), temperature


def _sample(mean: jax.Array, log_std: jax.Array, key: jax.Array, count: int) -> jax.Array:
    return _repeated(mean, log_std, count).sample(key)


def _repeated(mean: jax.Array, log_std: jax.Array, count: int) -> GaussianPolicy:
    return GaussianPolicy(*(jnp.broadcast_to(x, (count, *x.shape)) for x in (mean, log_std)))


def _by_entry(mean: jax.Array, log_std: jax.Array) -> GaussianPolicy:
    return GaussianPolicy(mean[..., None], log_std[..., None])


def _value(critic: Critic, obs: Tree, action: jax.Array) -> jax.Array:
    """Of the action as the env gets it."""
    return critic(obs, jnp.clip(action, -1, 1))


@dataclass(frozen=True, kw_only=True)
class MPO(OffPolicy):
    """Maximum a posteriori policy optimization (MPO), an off-policy actor-critic (arXiv:1806.06920).

    The E-step samples actions from an older copy of the policy, and weighs them by their values. The M-step fits a
    Gaussian to the weighted actions, with separate KL bounds on its mean and its standard deviation (arXiv:1812.02256):

        w = softmax over the sampled actions of Q(s, a) / temperature
        actor_loss = -mean(sum(w * log pi(a | s)))

    The temperature is solved for on each batch, and not learned, so the scale of rewards does not matter to it. Even
    the actions before `learning_starts` come from the policy.

    Args:
        dual_learning_rate: The learning rate of the Lagrange multipliers of `epsilon_mean` and `epsilon_std`.
        epsilon: The E-step's bound: the KL divergence of the actions' weights from uniform weights.
        epsilon_mean: The M-step's bound on the KL divergence that comes from moving the Gaussian's mean.
        epsilon_std: The M-step's bound on the KL divergence that comes from changing its standard deviation.
        epsilon_penalty: The KL bound of a second weighting, which penalizes actions outside their bounds. `null` is no
            penalty.
        per_entry_bounds: Whether `epsilon_mean` and `epsilon_std` bound each action dimension. If false, they bound the
            sum.
        layer_norm: Whether the actor and the critic have layer normalization.
        policy_period: The number of updates between renewals of the older policy.
        n_action_samples: The number of actions that the E-step samples for each observation, at least 2.
        n_value_samples: The number of actions that are averaged for the value of the next observation.
        retrace: Whether the critic learns Retrace targets for each step of a window of `n_steps`, which must then be at
            least 2. If false, it learns plain n-step returns.
        retrace_lambda: The lambda of Retrace's traces.

    Metrics:
        temperature: The E-step's temperature, in normalized units of reward.
        kl_mean: The KL divergence from the older policy that comes from the mean. Compare it with `epsilon_mean`.
        kl_std: The KL divergence that comes from the standard deviation. Compare it with `epsilon_std`.
    """

    action_kinds = ("continuous",)
    needs_bounded_actions = True

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(1e-3)
    dual_learning_rate: NonNegative = 1e-2
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    learning_starts: CountOrZero = 1_000
    batch_size: Count = 128
    tau: PositiveFraction = 0.01
    epsilon: Positive = 0.1
    epsilon_mean: Positive = 2.5e-3
    epsilon_std: Positive = 1e-6
    epsilon_penalty: Positive | None = 1e-3
    per_entry_bounds: bool = True
    layer_norm: bool = True
    policy_period: Count = 100
    n_action_samples: Count = 20
    n_value_samples: Count = 2
    retrace: bool = False
    retrace_lambda: Fraction = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_action_samples < 2:
            raise InvalidHyperparameter("n_action_samples must be at least 2, or there is nothing to compare; got 1.")
        if self.retrace and self.n_steps < 2:
            raise InvalidHyperparameter("retrace needs windows of n_steps of at least 2, got 1.")

    def data(self) -> Replay:
        # Retrace needs the probability of each action, so even the first come from the policy.
        return dataclasses.replace(super().data(), random_warmup=False, whole_windows=self.retrace)

    def init(self, key: jax.Array, spec: Spec) -> MpoState:
        roles = self.roles(spec)
        actor_key, critic_key = jax.random.split(key)
        architecture = self.architecture._replace(layer_norm=self.layer_norm)
        actor = GaussianActor(actor_key, roles.actor, architecture)
        critic = Critic(critic_key, roles.critic, architecture.with_sizes(self.critic_hidden_sizes), of_action=True)
        shape, firsts = ((spec.action_size,), _FIRST_MULTIPLIERS) if self.per_entry_bounds else ((), (1.0, 1.0))
        multipliers = Optimizer().start(jnp.stack([jnp.full(shape, math.log(x), jnp.float32) for x in firsts]))
        return MpoState(self.trained(actor), actor, multipliers, self.trained(critic), critic, Delay.start())

    def act(self, policy: GaussianActor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        action, log_prob = choose(policy(seen.obs), key, deterministic)
        return action, carry, log_prob

    def action_values(self, state: MpoState, obs: Tree, action: Tree) -> jax.Array:
        return _value(state.critic.model, obs, action)

    def update(self, state: MpoState, batch: Batch, key: jax.Array) -> tuple[MpoState, Feedback, Metrics]:
        value_key, action_key = jax.random.split(key)
        obs, action, targets = self.targets(state, batch.steps, value_key)

        def critic_loss(model: Critic) -> CriticLoss:
            q = _value(model, obs, action)
            return CriticLoss(q, squared_errors(q, targets, batch.weights))

        critic, feedback, metrics, _ = fit_critic(state.critic, critic_loss, self.learning_rate)
        actor, multipliers, fit = self._improve(state, jax.tree.map(lambda x: x[0], batch.steps.obs), action_key)
        old_actor, delay = state.delay.step(self.policy_period, lambda _: (actor.model, {}), state.old_actor)
        state = MpoState(actor, old_actor, multipliers, critic, polyak(state.target, critic.model, self.tau), delay)
        return state, feedback, metrics | fit

    def targets(self, state: MpoState, steps: Steps, key: jax.Array) -> tuple[Tree, jax.Array, jax.Array]:
        """Observations, actions, and what the critic should say of them."""

        def expected_value(obs: Tree) -> jax.Array:
            actions = _sample(*state.old_actor.parameters(obs), key, self.n_value_samples)
            return _value(state.target, obs, actions).mean(axis=0)

        if not self.retrace:
            data = n_step_transitions(steps, self.gamma)
            return data.obs, data.action, data.target(expected_value(data.next_obs))
        targets, _ = compute_retrace(
            steps.reward,
            _value(state.target, steps.obs, steps.action),
            expected_value(steps.next_obs),
            state.old_actor(steps.obs).log_prob(steps.action) - steps.extras,
            steps.terminated,
            steps.truncated,
            gamma=self.gamma,
            lam=self.retrace_lambda,
        )
        return steps.obs, steps.action, targets

    def _improve(
        self, state: MpoState, obs: Tree, key: jax.Array
    ) -> tuple[Trained[GaussianActor], Trained[jax.Array], Metrics]:
        count = self.n_action_samples
        old_mean, old_log_std = state.old_actor.parameters(obs)
        old = GaussianPolicy(old_mean, old_log_std)
        actions = _sample(old_mean, old_log_std, key, count)
        weights, temperature = e_step(_value(state.target, obs, actions), self.epsilon)
        if self.epsilon_penalty is not None:
            weights += e_step(-jnp.linalg.norm(actions - jnp.clip(actions, -1, 1), axis=-1), self.epsilon_penalty)[0]
        multipliers = jnp.exp(state.log_multipliers.model)

        def loss(actor: GaussianActor) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            mean, log_std = actor.parameters(obs)
            # Fitted with the other held as it was, the spread can grow while the mean moves.
            halves = ((mean, old_log_std), (old_mean, log_std))
            misfit = (
                -jnp.stack([weights * _repeated(*half, count).log_prob(actions) for half in halves]).sum((0, 1)).mean()
            )
            kls = jnp.stack([_by_entry(old_mean, old_log_std).kl(_by_entry(*half)).mean(axis=0) for half in halves])
            kls = kls if self.per_entry_bounds else kls.sum(axis=1)
            return misfit + (multipliers * kls).sum(), (misfit, kls)

        actor, _, (misfit, kls) = descend(state.actor, loss, self.learning_rate)
        slack = 1 - jnp.stack([kls[0] / self.epsilon_mean, kls[1] / self.epsilon_std])
        duals, _, _ = descend(state.log_multipliers, lambda logs: ((logs * slack).sum(), None), self.dual_learning_rate)
        duals = dataclasses.replace(duals, model=jnp.clip(duals.model, *_LOG_MULTIPLIER_RANGE))
        metrics = {"actor_loss": misfit, "temperature": temperature, "kl_mean": kls[0].mean(), "kl_std": kls[1].mean()}
        return actor, duals, metrics | {"entropy": old.entropy().mean()}
