"""The GRPO and DPO losses for language models, computed from log-probabilities in NumPy, PyTorch or JAX."""

from typing import Any, Literal, TypeAlias, get_args

from canter.arrays import Array, Operands, Scalar, record, softplus, stop_gradient
from canter.errors import DimensionMismatch, InvalidHyperparameter
from canter.primitives import checks
from canter.primitives.losses import checked_entries, clipped_objective
from canter.primitives.reductions import blank, masked_mean, standardize

GrpoLossType: TypeAlias = Literal["dapo", "grpo", "dr_grpo"]
RatioLevel: TypeAlias = Literal["token", "sequence"]
RewardScaling: TypeAlias = Literal["group", "batch", "none", "population"]


@record
class GrpoLoss:
    """The result of `grpo_loss`: the loss to minimize, its terms and a diagnostic. All are scalars.

    Attributes:
        total: The loss to minimize, `policy_loss` plus `beta` times the KL penalty.
        policy_loss: Minus the clipped surrogate objective, averaged as `loss_type` says.
        kl: The mean over unmasked tokens of the KL penalty, before `beta`. It is 0 without a reference.
        clip_fraction: The fraction of unmasked tokens whose probability ratio lies outside the clip range.
    """

    total: Array
    policy_loss: Array
    kl: Array
    clip_fraction: Array


@record
class DpoLoss:
    """The result of `dpo_loss`: the loss to minimize and two diagnostics. All are scalars.

    Attributes:
        total: The loss to minimize.
        accuracy: The fraction of pairs in which the chosen reply has the higher implicit reward.
        margin: The mean difference in implicit reward, `beta * ((chosen - ref_chosen) - (rejected - ref_rejected))`,
            with no gradient.
    """

    total: Array
    accuracy: Array
    margin: Array


def group_advantages(rewards: Array, *, scale_rewards: RewardScaling = "population", eps: Scalar = 1e-8) -> Array:
    """Computes GRPO's advantages, which compare each completion's reward with the others for the same prompt.

        advantages = (rewards - mean of the group) / (std + eps)

    A group whose rewards are all equal gets exactly 0. See Shao et al., "DeepSeekMath" (arXiv:2402.03300).

    Args:
        rewards: The reward of each completion, `[prompts, group]`. NaN marks a completion that was not scored, which is
            left out of the statistics and gets an advantage of 0.
        scale_rewards: Which `std` to divide by. "population" is the group's population standard deviation. The others
            follow TRL: "group" is the group's sample standard deviation, "batch" is the sample standard deviation of
            all rewards, and "none" does not divide.
        eps: A small positive number that prevents a division by 0. TRL uses 1e-4.

    Returns:
        The advantages, `[prompts, group]`, with no gradient.
    """
    checks.in_range("eps", eps, 0, above=True)
    _check_choice("scale_rewards", scale_rewards, RewardScaling)
    operands = Operands(rewards)
    xp, rewards = operands.xp, operands.constant(rewards)
    if rewards.ndim != 2 or 0 in rewards.shape:
        raise DimensionMismatch(f"rewards has shape {tuple(rewards.shape)}, but needs [prompts, group], neither empty.")
    scored = ~xp.isnan(rewards)
    if scale_rewards == "population":
        return operands.result(standardize(rewards, scored, operands.coefficient(eps), axis=1))
    # Measured from one of the group's, equal rewards give exactly 0.
    (shifted,) = blank(scored, rewards - xp.max(xp.where(scored, rewards, -xp.inf), axis=1, keepdims=True))
    (advantages,) = blank(scored, shifted - masked_mean(shifted, scored, axis=1))
    if scale_rewards != "none":
        axis = 1 if scale_rewards == "group" else None
        degrees = xp.clip(xp.sum(operands.real(scored), axis=axis, keepdims=True) - 1, 1, None)
        deviations = advantages if axis else blank(scored, rewards - masked_mean(rewards, scored))[0]
        variance = xp.sum(deviations**2, axis=axis, keepdims=True) / degrees
        advantages = advantages / (xp.sqrt(variance) + operands.coefficient(eps))
    return operands.result(advantages)


def grpo_loss(
    log_probs: Array,
    old_log_probs: Array,
    advantages: Array,
    mask: Array,
    *,
    ref_log_probs: Array | None = None,
    clip_range: Scalar = 0.2,
    epsilon_high: Scalar | None = None,
    beta: Scalar = 0.04,
    use_bias_correction_kl: bool = False,
    importance_sampling_level: RatioLevel = "token",
    loss_type: GrpoLossType = "dapo",
    max_completion_length: int | None = None,
) -> GrpoLoss:
    """Computes the loss of group relative policy optimization (GRPO) and its variants, with TRL's option names.

        ratio = exp(log_probs - old_log_probs)
        objective = min(ratio * advantages, clip(ratio, 1 - clip_range, 1 + epsilon_high) * advantages)
        d = ref_log_probs - log_probs
        penalty = exp(d) - d - 1
        total = average(-objective) + beta * average(penalty)

    Only `log_probs` gets a gradient. See Shao et al., "DeepSeekMath" (arXiv:2402.03300).

    Args:
        log_probs: The current policy's log-probability of each sampled token, `[batch, length]`.
        old_log_probs: The log-probabilities of those tokens when they were sampled, `[batch, length]`.
        advantages: One advantage for each completion, `[batch]`, such as `group_advantages(rewards).flatten()`.
        mask: True for the tokens that count, `[batch, length]`. The others may hold anything, even NaN.
        ref_log_probs: The reference model's log-probabilities, `[batch, length]`. None leaves out the KL penalty.
        clip_range: How far the ratio may fall below 1 before it is clipped.
        epsilon_high: How far the ratio may rise above 1 before it is clipped. None uses `clip_range`.
        beta: The weight of the KL penalty.
        use_bias_correction_kl: Whether to multiply each token's penalty by its own ratio, which makes the penalty's
            gradient that of KL(policy || reference).
        importance_sampling_level: "token" gives each token its own ratio. "sequence" gives every token the geometric
            mean of the ratios in its completion (GSPO, arXiv:2507.18071).
        loss_type: What `average` means. "dapo" is the mean over all unmasked tokens of the batch (arXiv:2503.14476).
            "grpo" is the mean over completions of each completion's mean. "dr_grpo" is the sum divided by
            `batch * max_completion_length` (arXiv:2503.20783).
        max_completion_length: The token limit of a completion. Only "dr_grpo" uses it, and requires it.

    Returns:
        A `GrpoLoss`. Minimize its `total`.
    """
    checks.in_range("clip_range", clip_range, 0)
    checks.in_range("epsilon_high", clip_range if epsilon_high is None else epsilon_high, 0)
    checks.in_range("beta", beta, 0)
    _check_choice("importance_sampling_level", importance_sampling_level, RatioLevel)
    _check_choice("loss_type", loss_type, GrpoLossType)
    operands = Operands(log_probs, old_log_probs, advantages, ref_log_probs)
    xp, advantages = operands.xp, operands.constant(advantages)
    reference = {} if ref_log_probs is None else {"ref_log_probs": operands.constant(ref_log_probs)}
    mask, (log_probs, old_log_probs, *references) = checked_entries(
        operands, mask, log_probs=log_probs, old_log_probs=operands.constant(old_log_probs), **reference
    )
    if log_probs.ndim != 2:
        raise DimensionMismatch(f"log_probs has shape {tuple(log_probs.shape)}, but needs [batch, length].")
    if advantages.shape != log_probs.shape[:1]:
        raise DimensionMismatch(
            f"advantages has shape {tuple(advantages.shape)}, but needs one per completion, ({log_probs.shape[0]},)."
        )

    def average(x: Array) -> Array:
        if loss_type == "dr_grpo":
            return xp.sum(*blank(mask, x)) / (x.shape[0] * checks.count("max_completion_length", max_completion_length))
        return xp.mean(masked_mean(x, mask, axis=1)) if loss_type == "grpo" else masked_mean(x, mask)

    (advantages,) = blank(mask, xp.broadcast_to(advantages[:, None], log_probs.shape))
    log_ratios = token_log_ratios = log_probs - old_log_probs
    if importance_sampling_level == "sequence":
        (log_ratios,) = blank(mask, xp.broadcast_to(masked_mean(log_ratios, mask, axis=1), log_probs.shape))
    clip = operands.coefficient(clip_range)
    if epsilon_high is not None:
        clip = xp.where(log_ratios > 0, xp.zeros_like(log_ratios) + operands.coefficient(epsilon_high), clip)
    objective, clipped = clipped_objective(log_ratios, advantages, clip)
    total = policy_loss = average(-objective)
    kl = xp.zeros_like(policy_loss)
    if references:
        gap = references[0] - log_probs
        terms = xp.expm1(gap) - gap
        if use_bias_correction_kl:
            terms = terms * xp.exp(token_log_ratios)
        kl = masked_mean(terms, mask)
        total = policy_loss + operands.coefficient(beta) * average(terms)
    return GrpoLoss(total, policy_loss, kl, masked_mean(operands.real(clipped), mask))


def dpo_loss(
    chosen: Array,
    rejected: Array,
    ref_chosen: Array,
    ref_rejected: Array,
    *,
    beta: Scalar = 0.1,
    label_smoothing: Scalar = 0.0,
    loss_type: str = "sigmoid",
    lengths: tuple[Array, Array] | None = None,
    mask: Array | None = None,
) -> DpoLoss:
    """Computes the loss of direct preference optimization (DPO), or of its variant IPO.

        h = (chosen - ref_chosen) - (rejected - ref_rejected)
        f(h) = -log(sigmoid(beta * h))      for "sigmoid"
        f(h) = (h - 1 / (2 * beta))**2      for "ipo"
        total = mean((1 - label_smoothing) * f(h) + label_smoothing * f(-h))

    Only `chosen` and `rejected` get a gradient. See Rafailov et al., "Direct Preference Optimization"
    (arXiv:2305.18290), and for IPO, Azar et al. (arXiv:2310.12036).

    Args:
        chosen: The policy's log-probability of each preferred reply, summed over its tokens, `[batch]`.
        rejected: The same for each rejected reply, `[batch]`.
        ref_chosen: The reference model's log-probability of each preferred reply, `[batch]`.
        ref_rejected: The reference model's log-probability of each rejected reply, `[batch]`.
        beta: How strongly the policy is held to the reference. It must be above 0.
        label_smoothing: The assumed probability that a preference is the wrong way round, from 0 to 0.5.
        loss_type: "sigmoid" for DPO, or "ipo".
        lengths: The numbers of tokens in the chosen and in the rejected replies, both `[batch]`. If given, each bracket
            of `h` is divided by its reply's length, as TRL does for IPO. `margin` and `accuracy` are not affected.
        mask: True for the pairs that count, `[batch]`. None counts all.

    Returns:
        A `DpoLoss`. Minimize its `total`.
    """
    if loss_type not in ("sigmoid", "ipo"):
        raise InvalidHyperparameter(f"loss_type must be sigmoid or ipo, got {loss_type!r}.")
    checks.in_range("beta", beta, 0, above=True)
    checks.in_range("label_smoothing", label_smoothing, 0, 0.5)
    operands = Operands(chosen, rejected, ref_chosen, ref_rejected)
    names = () if lengths is None else ("chosen's lengths", "rejected's lengths")
    mask, (chosen, rejected, ref_chosen, ref_rejected, *counts) = checked_entries(
        operands,
        mask,
        chosen=chosen,
        rejected=rejected,
        ref_chosen=operands.constant(ref_chosen),
        ref_rejected=operands.constant(ref_rejected),
        **{name: operands.constant(length) for name, length in zip(names, lengths or (), strict=True)},
    )
    if chosen.ndim != 1:
        raise DimensionMismatch(f"chosen has shape {tuple(chosen.shape)}, but needs [batch]: sum over the tokens.")
    gains, beta = [chosen - ref_chosen, rejected - ref_rejected], operands.coefficient(beta)
    margins = beta * (gains[0] - gains[1])
    if counts:
        gains = [gain / operands.xp.clip(count, 1, None) for gain, count in zip(gains, counts, strict=True)]
    gaps = gains[0] - gains[1]
    right, wrong = (softplus(-beta * h) if loss_type == "sigmoid" else (h - 0.5 / beta) ** 2 for h in (gaps, -gaps))
    smoothing = operands.coefficient(label_smoothing)
    losses = (1 - smoothing) * right + smoothing * wrong
    means = (masked_mean(x, mask) for x in (losses, operands.real(margins > 0), stop_gradient(margins)))
    return DpoLoss(*means)


def _check_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise InvalidHyperparameter(f"{name} must be {' or '.join(map(repr, get_args(choices)))}, got {value!r}.")
