"""Policy and value losses for NumPy, PyTorch and JAX, differentiable in the last two.

Targets, advantages and old log-probabilities are held constant, so they need no `detach` or `stop_gradient`. Every mean
is over the entries where `mask` is true, and is 0 if there are none. A masked entry may hold anything, even NaN. A
squared error has no factor of a half, and the Huber loss has its usual one:

    huber(e) = 0.5 * e**2 if abs(e) <= huber_delta else huber_delta * (abs(e) - 0.5 * huber_delta)

Half-precision inputs give float32 losses, because a squared error soon overflows float16.
"""

from collections.abc import Callable
from typing import NamedTuple

from canter.arrays import Array, Operands, Scalar, clamp, namespace, pick, record, stop_gradient
from canter.errors import DimensionMismatch, InvalidHyperparameter
from canter.primitives import checks, fused
from canter.primitives.estimators import one_step_target
from canter.primitives.reductions import blank, masked_mean


@record
class PpoLoss:
    """The result of `ppo_loss`: the loss to minimize, its terms and two diagnostics. All are scalars.

    Attributes:
        total: The loss to minimize, `policy_loss + vf_coef * value_loss - ent_coef * entropy`.
        policy_loss: Minus the mean of the clipped surrogate objective.
        value_loss: The mean squared error of the values, before `vf_coef`.
        entropy: The policy's mean entropy.
        clip_fraction: The fraction of probability ratios that lie outside the clip range.
        approx_kl: An estimate of KL(old policy || policy), `mean(ratio - 1 - log(ratio))`, with no gradient.
    """

    total: Array
    policy_loss: Array
    value_loss: Array
    entropy: Array
    clip_fraction: Array
    approx_kl: Array


class TdLoss(NamedTuple):
    """The result of a critic's loss, which unpacks as `(loss, td_errors)`.

    Attributes:
        loss: The scalar to minimize.
        td_errors: Target minus estimate for each entry, as prioritized replay needs. Canter's loss functions give them
            in the dtype of their inputs, with no gradient, and 0 where masked.
    """

    loss: Array
    td_errors: Array


def checked_entries(operands: Operands, mask: Array | None, **arrays: Array) -> tuple[Array | None, tuple[Array, ...]]:
    """Check that `arrays` and `mask` have one shape. Gives the mask, and the arrays with masked entries zeroed."""
    arrays = {name: operands.real(x) for name, x in arrays.items()}
    mask = None if mask is None else operands.flag(mask)
    checks.same_shape(**arrays, mask=mask)
    name, first = next(iter(arrays.items()))
    if 0 in first.shape:
        raise DimensionMismatch(f"{name} needs at least one entry, got shape {tuple(first.shape)}.")
    return mask, blank(mask, *arrays.values())


def clipped_objective(log_ratios: Array, advantages: Array, clip_range: Scalar) -> tuple[Array, Array]:
    """PPO's clipped surrogate objective for each entry, and whether the entry's ratio is outside the clip range."""
    if isinstance(clip_range, float) and fused.on_gpu(log_ratios, advantages):
        return fused.kernels("cuda.elementwise").ppo_ratio(log_ratios, advantages, clip_range)
    xp = namespace(log_ratios)
    ratios = stop_gradient(xp.exp(log_ratios))
    bounded = clamp(ratios, 1 - clip_range, 1 + clip_range)
    below, above = ratios < bounded, ratios > bounded
    held = (above & (advantages > 0)) | (below & (advantages < 0)) | (advantages == 0)
    # A held entry's ratio is not differentiated at all: if it had overflowed, its zero gradient would become NaN.
    return advantages * xp.where(held, bounded, xp.exp(xp.where(held, 0, log_ratios))), below | above


def ppo_loss(
    log_probs: Array,
    old_log_probs: Array,
    advantages: Array,
    values: Array,
    returns: Array,
    entropy: Array,
    *,
    old_values: Array | None = None,
    clip_range: Scalar = 0.2,
    vf_coef: Scalar = 0.5,
    ent_coef: Scalar = 0.01,
    value_clip: Scalar | None = None,
    huber_delta: Scalar | None = None,
    mask: Array | None = None,
) -> PpoLoss:
    """Computes the loss of proximal policy optimization (PPO): clipped surrogate, value error and entropy bonus.

        ratio = exp(log_probs - old_log_probs)
        policy_loss = -mean(min(ratio * advantages, clip(ratio, 1 - clip_range, 1 + clip_range) * advantages))
        value_loss = mean((values - returns)**2)
        total = policy_loss + vf_coef * value_loss - ent_coef * mean(entropy)

    Only `log_probs`, `values` and `entropy` get a gradient. See Schulman et al., "Proximal Policy Optimization
    Algorithms" (arXiv:1707.06347).

    Args:
        log_probs: The current policy's log-probability of each action taken, of any shape `[...]`.
        old_log_probs: The log-probabilities of those actions when they were taken, `[...]`.
        advantages: The advantage of each action, `[...]`. This function does not normalize them.
        values: The current critic's value of each observation, `[...]`.
        returns: The targets for `values`, `[...]`.
        entropy: The current policy's entropy at each observation, `[...]`.
        old_values: The values when the actions were taken, `[...]`. Only `value_clip` uses them.
        clip_range: How far the probability ratio may move from 1 before the objective is clipped.
        vf_coef: The weight of the value loss.
        ent_coef: The weight of the entropy bonus.
        value_clip: If given, each value error is the larger in size of `values - returns` and
            `clip(values, old_values - value_clip, old_values + value_clip) - returns`.
        huber_delta: If given, a value error larger than this is penalized linearly. The value loss is then twice the
            Huber loss, so that it still equals the squared error for small errors.
        mask: True for the entries that each mean is over, `[...]`. The others may hold anything. None counts all.

    Returns:
        A `PpoLoss`. Minimize its `total`.
    """
    for name, value in (("clip_range", clip_range), ("vf_coef", vf_coef), ("ent_coef", ent_coef)):
        checks.in_range(name, value, 0)
    operands = Operands(log_probs, old_log_probs, advantages, values, returns, entropy)
    xp = operands.xp
    mask, (log_probs, old_log_probs, advantages, values, returns, entropy) = checked_entries(
        operands,
        mask,
        log_probs=log_probs,
        old_log_probs=operands.constant(old_log_probs),
        advantages=operands.constant(advantages),
        values=values,
        returns=operands.constant(returns),
        entropy=entropy,
    )
    errors = values - returns
    if value_clip is not None:
        checks.in_range("value_clip", value_clip, 0)
        if old_values is None:
            raise InvalidHyperparameter("value_clip needs old_values, got None.")
        _, (_, old_values) = checked_entries(operands, mask, values=values, old_values=operands.constant(old_values))
        value_clip = operands.coefficient(value_clip)
        held_errors = clamp(values, old_values - value_clip, old_values + value_clip) - returns
        errors = xp.where(held_errors**2 > errors**2, held_errors, errors)
    if huber_delta is None:
        value_errors = errors**2
    else:
        checks.in_range("huber_delta", huber_delta, 0, above=True)
        value_errors = 2 * _huber(errors, operands.coefficient(huber_delta))

    log_ratios = log_probs - old_log_probs
    objective, clipped = clipped_objective(log_ratios, advantages, operands.coefficient(clip_range))
    policy_loss, value_loss, entropy = (masked_mean(x, mask) for x in (-objective, value_errors, entropy))
    total = policy_loss + operands.coefficient(vf_coef) * value_loss - operands.coefficient(ent_coef) * entropy
    clip_fraction = masked_mean(operands.real(clipped), mask)
    approx_kl = masked_mean(stop_gradient(xp.expm1(log_ratios) - log_ratios), mask)
    return PpoLoss(total, policy_loss, value_loss, entropy, clip_fraction, approx_kl)


def _huber(errors: Array, delta: Scalar) -> Array:
    inner = clamp(errors, -delta, delta)
    return inner * (errors - 0.5 * inner)


def _td_loss(
    operands: Operands,
    estimates: dict[str, Array],
    rewards: Array,
    next_values: dict[str, Array],
    terminated: Array,
    gamma: Scalar,
    huber_delta: Scalar | None,
    weights: Array | None,
    mask: Array | None,
    target_of: Callable[..., Array] = one_step_target,
) -> tuple[Array, list[Array]]:
    """The summed losses of `estimates` against one target, and the TD errors of each. Keys name the arguments.

    The target is `target_of(rewards, *next_values, terminated, gamma)`.
    """
    weighting = {} if weights is None else {"weights": operands.constant(weights)}
    mask, arrays = checked_entries(operands, mask, rewards=rewards, **estimates, **next_values, **weighting)
    rewards, guesses, bootstrap = arrays[0], arrays[1 : 1 + len(estimates)], list(arrays[1 + len(estimates) :])
    weights = bootstrap.pop() if weighting else None
    terminated = operands.flag(terminated)
    checks.same_shape(rewards=rewards, terminated=terminated)
    checks.discount(gamma, rewards.shape, mask)
    if huber_delta is not None:
        checks.in_range("huber_delta", huber_delta, 0, above=True)
        huber_delta = operands.coefficient(huber_delta)
    (target,) = blank(mask, stop_gradient(target_of(rewards, *bootstrap, terminated, operands.coefficient(gamma))))

    def loss(error: Array) -> Array:
        losses = error * error if huber_delta is None else _huber(error, huber_delta)
        return masked_mean(losses if weights is None else losses * weights, mask)

    errors = [target - guess for guess in guesses]
    total = sum(map(loss, errors[1:]), loss(errors[0]))
    return total, [operands.result(stop_gradient(error)) for error in errors]


def _allowed_q(operands: Operands, name: str, next_q: Array, q_taken: Array, next_mask: Array | None) -> Array:
    """`next_q`, checked, with minus infinity for the actions that `next_mask` forbids."""
    next_q, batch = operands.constant(next_q), tuple(operands.array(q_taken).shape)
    if next_q.ndim == 0 or tuple(next_q.shape[:-1]) != batch or next_q.shape[-1] == 0:
        raise DimensionMismatch(
            f"{name} has shape {tuple(next_q.shape)}, but needs the shape of q_taken, {batch}, and an axis of actions."
        )
    if next_mask is None:
        return next_q
    next_mask = operands.flag(next_mask)
    checks.same_shape(**{name: next_q}, next_mask=next_mask)
    return operands.xp.where(next_mask, next_q, -operands.xp.inf)


def _if_any_action(operands: Operands, value: Array, next_mask: Array | None) -> Array:
    """A state with no legal action has nothing to bootstrap from."""
    return (
        value if next_mask is None else operands.xp.where(operands.xp.any(operands.flag(next_mask), axis=-1), value, 0)
    )


def dqn_loss(
    q_taken: Array,
    rewards: Array,
    next_q: Array,
    terminated: Array,
    *,
    gamma: Scalar = 0.99,
    huber_delta: Scalar | None = 1.0,
    next_mask: Array | None = None,
    weights: Array | None = None,
    mask: Array | None = None,
) -> TdLoss:
    """Computes the Q-learning loss of DQN.

        target = rewards + gamma * (1 - terminated) * max(next_q over the legal actions)
        td_errors = target - q_taken
        loss = mean(weights * huber(td_errors))
        huber(e) = 0.5 * e**2 if abs(e) <= huber_delta else huber_delta * (abs(e) - 0.5 * huber_delta)

    See Mnih et al., "Playing Atari with Deep Reinforcement Learning" (arXiv:1312.5602).

    Args:
        q_taken: The online network's Q-value of the action taken, `Q(s[t], a[t])`, `[...]`. Only this argument gets a
            gradient.
        rewards: The reward of each transition, or its discounted sum over n steps, `[...]`.
        next_q: The target network's Q-values in the next state, `[..., n_actions]`.
        terminated: Whether the transition reached a terminal state, `[...]`. A truncation is not a termination.
        gamma: The discount factor: one number, or `[...]` such as the `discount` of an n-step batch.
        huber_delta: The size of error at which the Huber loss turns from quadratic to linear. None uses the squared
            error, with no factor of a half.
        next_mask: True for the legal actions in the next state, `[..., n_actions]`. None allows all. A next state with
            no legal action has a value of 0.
        weights: The importance weights of prioritized replay, `[...]`. None weights all entries by 1.
        mask: True for the entries that each mean is over, `[...]`. The others may hold anything. None counts all.

    Returns:
        A `TdLoss` of `(loss, td_errors)`: a scalar, and `[...]`.
    """
    operands = Operands(q_taken, rewards, next_q)
    checks.same_shape(q_taken=operands.array(q_taken), rewards=operands.array(rewards))
    best = operands.xp.max(_allowed_q(operands, "next_q", next_q, q_taken, next_mask), axis=-1)
    best = _if_any_action(operands, best, next_mask)
    loss, (errors,) = _td_loss(
        operands, {"q_taken": q_taken}, rewards, {"next_q": best}, terminated, gamma, huber_delta, weights, mask
    )
    return TdLoss(loss, errors)


def double_dqn_loss(
    q_taken: Array,
    rewards: Array,
    next_q_online: Array,
    next_q_target: Array,
    terminated: Array,
    *,
    gamma: Scalar = 0.99,
    huber_delta: Scalar | None = 1.0,
    next_mask: Array | None = None,
    weights: Array | None = None,
    mask: Array | None = None,
) -> TdLoss:
    """Computes the Double DQN loss, in which the online network picks the next action and the target one values it.

        best = argmax(next_q_online over the legal actions)
        target = rewards + gamma * (1 - terminated) * next_q_target[best]
        td_errors = target - q_taken
        loss = mean(weights * huber(td_errors))
        huber(e) = 0.5 * e**2 if abs(e) <= huber_delta else huber_delta * (abs(e) - 0.5 * huber_delta)

    See van Hasselt et al., "Deep Reinforcement Learning with Double Q-learning" (arXiv:1509.06461).

    Args:
        q_taken: The online network's Q-value of the action taken, `Q(s[t], a[t])`, `[...]`. Only this argument gets a
            gradient.
        rewards: The reward of each transition, or its discounted sum over n steps, `[...]`.
        next_q_online: The online network's Q-values in the next state, `[..., n_actions]`.
        next_q_target: The target network's Q-values in the next state, `[..., n_actions]`.
        terminated: Whether the transition reached a terminal state, `[...]`. A truncation is not a termination.
        gamma: The discount factor: one number, or `[...]` such as the `discount` of an n-step batch.
        huber_delta: The size of error at which the Huber loss turns from quadratic to linear. None uses the squared
            error, with no factor of a half.
        next_mask: True for the legal actions in the next state, `[..., n_actions]`. None allows all. A next state with
            no legal action has a value of 0.
        weights: The importance weights of prioritized replay, `[...]`. None weights all entries by 1.
        mask: True for the entries that each mean is over, `[...]`. The others may hold anything. None counts all.

    Returns:
        A `TdLoss` of `(loss, td_errors)`: a scalar, and `[...]`.
    """
    operands = Operands(q_taken, rewards, next_q_online, next_q_target)
    checks.same_shape(q_taken=operands.array(q_taken), rewards=operands.array(rewards))
    online = _allowed_q(operands, "next_q_online", next_q_online, q_taken, next_mask)
    target = operands.constant(next_q_target)
    checks.same_shape(next_q_online=online, next_q_target=target)
    chosen = _if_any_action(operands, pick(target, operands.xp.argmax(online, axis=-1)), next_mask)
    loss, (errors,) = _td_loss(
        operands, {"q_taken": q_taken}, rewards, {"next_q": chosen}, terminated, gamma, huber_delta, weights, mask
    )
    return TdLoss(loss, errors)


def _temperature(alpha: Scalar) -> Scalar:
    """`alpha`, checked. A learned one often has the shape (1,)."""
    alpha = alpha[0] if getattr(alpha, "shape", None) == (1,) else alpha
    checks.in_range("alpha", alpha, 0)
    return alpha


def sac_critic_loss(
    q: Array,
    rewards: Array,
    next_q_min: Array,
    next_log_probs: Array,
    terminated: Array,
    *,
    gamma: Scalar = 0.99,
    alpha: Scalar = 0.2,
    weights: Array | None = None,
    mask: Array | None = None,
) -> TdLoss:
    """Computes the critic loss of soft actor-critic (SAC), the squared error to a target that includes entropy.

        target = rewards + gamma * (1 - terminated) * (next_q_min - alpha * next_log_probs)
        td_errors = target - q
        loss = sum over the critics of mean(weights * td_errors**2)

    See Haarnoja et al., "Soft Actor-Critic Algorithms and Applications" (arXiv:1812.05905).

    Args:
        q: The Q-value of the action taken: `[...]` for one critic, or `[critics, ...]` for several. Only this argument
            gets a gradient.
        rewards: The reward of each transition, or its discounted sum over n steps, `[...]`.
        next_q_min: The smallest of the target critics' Q-values in the next state, for an action sampled from the
            current policy, `[...]`.
        next_log_probs: The log-probability of that sampled action, `[...]`.
        terminated: Whether the transition reached a terminal state, `[...]`. A truncation is not a termination.
        gamma: The discount factor: one number, or `[...]` such as the `discount` of an n-step batch.
        alpha: The temperature, which weights the entropy: a number, or an array of shape `()` or `(1,)`. It gets no
            gradient.
        weights: The importance weights of prioritized replay, `[...]`. None weights all entries by 1.
        mask: True for the entries that each mean is over, `[...]`. The others may hold anything. None counts all.

    Returns:
        A `TdLoss` of `(loss, td_errors)`: a scalar, and an array with the shape of `q`.
    """
    alpha = _temperature(alpha)
    operands = Operands(q, rewards, next_q_min, next_log_probs)
    q, rewards, alpha = operands.real(q), operands.real(rewards), operands.coefficient(alpha)

    def soft_target(rewards: Array, next_q: Array, next_log_probs: Array, terminated: Array, gamma: Scalar) -> Array:
        arguments = (rewards, next_q, next_log_probs, terminated, gamma, alpha)
        if fused.on_gpu(*arguments):
            return fused.kernels("cuda.elementwise").sac_target(*arguments)
        return one_step_target(rewards, next_q - alpha * next_log_probs, terminated, gamma)

    bootstrap = {"next_q_min": next_q_min, "next_log_probs": next_log_probs}
    stacked = q.ndim > 0 and q.shape[0] > 0 and q.shape[1:] == rewards.shape
    critics = {f"q[{i}]": q[i] for i in range(q.shape[0])} if stacked else {"q": q}
    loss, errors = _td_loss(operands, critics, rewards, bootstrap, terminated, gamma, None, weights, mask, soft_target)
    return TdLoss(loss, operands.xp.stack(errors) if stacked else errors[0])


def sac_actor_loss(log_probs: Array, q_min: Array, *, alpha: Scalar = 0.2, mask: Array | None = None) -> Array:
    """Computes the actor loss of soft actor-critic (SAC).

        loss = mean(alpha * log_probs - q_min)

    Both arrays get a gradient, which must reach the actor through reparameterized actions, such as those of
    `GaussianPolicy.sample_and_log_prob`. See Haarnoja et al. (arXiv:1812.05905).

    Args:
        log_probs: The log-probabilities of actions freshly sampled from the policy, of any shape `[...]`.
        q_min: The smallest of the critics' Q-values of those actions, `[...]`.
        alpha: The temperature, which weights the entropy: a number, or an array of shape `()` or `(1,)`. It gets no
            gradient.
        mask: True for the entries that each mean is over, `[...]`. The others may hold anything. None counts all.

    Returns:
        The scalar loss.
    """
    alpha = _temperature(alpha)
    operands = Operands(log_probs, q_min)
    mask, (log_probs, q_min) = checked_entries(operands, mask, log_probs=log_probs, q_min=q_min)
    return masked_mean(operands.coefficient(alpha) * log_probs - q_min, mask)


def sac_temperature_loss(
    log_alpha: Array, log_probs: Array, *, target_entropy: Scalar, mask: Array | None = None
) -> Array:
    """Computes the loss that tunes SAC's temperature, raising it while the policy's entropy is below a target.

        loss = -log_alpha * mean(log_probs + target_entropy)

    See Haarnoja et al. (arXiv:1812.05905). The paper's loss has `alpha` where this has `log_alpha`.

    Args:
        log_alpha: The log of the temperature, of shape `()` or `(1,)`. Only this argument gets a gradient.
        log_probs: The log-probabilities of actions freshly sampled from the policy, of any shape `[...]`.
        target_entropy: The entropy to aim for, usually minus the number of action dimensions.
        mask: True for the entries that each mean is over, `[...]`. The others may hold anything. None counts all.

    Returns:
        The scalar loss.
    """
    checks.in_range("target_entropy", target_entropy, -float("inf"))
    operands = Operands(log_alpha, log_probs)
    log_alpha = operands.real(log_alpha)
    if tuple(log_alpha.shape) not in ((), (1,)):
        raise DimensionMismatch(f"log_alpha must be one number, got shape {tuple(log_alpha.shape)}.")
    mask, (log_probs,) = checked_entries(operands, mask, log_probs=operands.constant(log_probs))
    shortfall = masked_mean(log_probs + operands.coefficient(target_entropy), mask)
    return -operands.xp.reshape(log_alpha, ()) * shortfall


def td3_critic_loss(
    q1: Array,
    q2: Array,
    rewards: Array,
    next_q_min: Array,
    terminated: Array,
    *,
    gamma: Scalar = 0.99,
    huber_delta: Scalar | None = None,
    weights: Array | None = None,
    mask: Array | None = None,
) -> TdLoss:
    """Computes the critic loss of TD3, the sum of two critics' squared errors to one target.

        target = rewards + gamma * (1 - terminated) * next_q_min
        loss = mean(weights * (target - q1)**2) + mean(weights * (target - q2)**2)

    Only `q1` and `q2` get a gradient. See Fujimoto et al., "Addressing Function Approximation Error in Actor-Critic
    Methods" (arXiv:1802.09477).

    Args:
        q1: The first critic's Q-value of the action taken, of any shape `[...]`.
        q2: The second critic's Q-value of the action taken, `[...]`.
        rewards: The reward of each transition, or its discounted sum over n steps, `[...]`.
        next_q_min: The smaller of the two target critics' Q-values in the next state, `[...]`, for the action from
            `DeterministicPolicy.smooth_target`.
        terminated: Whether the transition reached a terminal state, `[...]`. A truncation is not a termination.
        gamma: The discount factor: one number, or `[...]` such as the `discount` of an n-step batch.
        huber_delta: If given, the Huber loss with this threshold replaces the squared error.
        weights: The importance weights of prioritized replay, `[...]`. None weights all entries by 1.
        mask: True for the entries that each mean is over, `[...]`. The others may hold anything. None counts all.

    Returns:
        A `TdLoss` of `(loss, td_errors)`: a scalar, and `target - q` for each critic, `[2, ...]`.
    """
    operands = Operands(q1, q2, rewards, next_q_min)
    critics, bootstrap = {"q1": q1, "q2": q2}, {"next_q_min": next_q_min}
    loss, errors = _td_loss(operands, critics, rewards, bootstrap, terminated, gamma, huber_delta, weights, mask)
    return TdLoss(loss, operands.xp.stack(errors))


def td3_actor_loss(q1: Array, *, mask: Array | None = None) -> Array:
    """Computes the deterministic policy gradient loss of TD3 and DDPG.

        loss = -mean(q1)

    See Fujimoto et al. (arXiv:1802.09477).

    Args:
        q1: The first critic's Q-value of the actor's current action, of any shape `[...]`. The gradient reaches the
            actor through it.
        mask: True for the entries that each mean is over, `[...]`. The others may hold anything. None counts all.

    Returns:
        The scalar loss.
    """
    operands = Operands(q1)
    mask, (q1,) = checked_entries(operands, mask, q1=q1)
    return -masked_mean(q1, mask)
