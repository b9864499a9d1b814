"""GRPO and DPO, from log-probabilities. Differentiable in PyTorch and JAX with respect to the policy's own."""

from canter.arrays import Array, Operands, Scalar, record, softplus, stop_gradient
from canter.errors import DimensionMismatch
from canter.primitives import checks
from canter.primitives.losses import checked_entries, clipped_objective
from canter.primitives.reductions import blank, masked_mean, standardize


@record
class GrpoLoss:
    """Scalars. `total` is `policy_loss + beta * kl`."""

    total: Array
    policy_loss: Array
    kl: Array
    clip_fraction: Array


@record
class DpoLoss:
    """Scalars. `margin` is the chosen reply's mean lead in implicit reward, and `accuracy` how often it leads."""

    total: Array
    accuracy: Array
    margin: Array


def group_advantages(rewards: Array, *, eps: Scalar = 1e-8) -> Array:
    """`rewards`, `[prompts, group]`, brought to zero mean and unit population std within each group.

    A NaN marks an unscored completion, which is left out of its group and gets 0. Equal rewards give exactly 0.
    """
    checks.in_range("eps", eps, 0, above=True)
    operands = Operands(rewards)
    rewards = operands.constant(rewards)
    if rewards.ndim != 2 or 0 in rewards.shape:
        raise DimensionMismatch(f"rewards has shape {tuple(rewards.shape)}, but needs [prompts, group], neither empty.")
    return operands.result(standardize(rewards, ~operands.xp.isnan(rewards), operands.coefficient(eps), axis=1))


def grpo_loss(
    log_probs: Array,
    old_log_probs: Array,
    advantages: Array,
    mask: Array,
    *,
    ref_log_probs: Array | None = None,
    clip_range: Scalar = 0.2,
    beta: Scalar = 0.04,
) -> GrpoLoss:
    """GRPO's loss (arXiv:2402.03300), as a mean over all the unmasked tokens of the batch.

    `advantages` is `[batch]`, and the rest `[batch, length]`. With `d = ref_log_probs - log_probs`, `kl` is the mean of
    `exp(d) - d - 1`; without a reference it is 0.
    """
    checks.in_range("clip_range", clip_range, 0)
    checks.in_range("beta", beta, 0)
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
    (advantages,) = blank(mask, xp.broadcast_to(advantages[:, None], log_probs.shape))
    objective, clipped = clipped_objective(log_probs - old_log_probs, advantages, operands.coefficient(clip_range))
    total = policy_loss = masked_mean(-objective, mask)
    kl = xp.zeros_like(policy_loss)
    if references:
        gap = references[0] - log_probs
        kl = masked_mean(xp.expm1(gap) - gap, mask)
        total = policy_loss + operands.coefficient(beta) * kl
    return GrpoLoss(total, policy_loss, kl, masked_mean(operands.real(clipped), mask))


def dpo_loss(
    chosen: Array,
    rejected: Array,
    ref_chosen: Array,
    ref_rejected: Array,
    *,
    beta: Scalar = 0.1,
    label_smoothing: Scalar = 0.0,
    mask: Array | None = None,
) -> DpoLoss:
    """DPO's loss (arXiv:2305.18290), from each reply's summed log-probability, `[batch]`.

    `label_smoothing`, at most 0.5, is the chance that a preference is the wrong way round.
    """
    checks.in_range("beta", beta, 0, above=True)
    checks.in_range("label_smoothing", label_smoothing, 0, 0.5)
    operands = Operands(chosen, rejected, ref_chosen, ref_rejected)
    mask, (chosen, rejected, ref_chosen, ref_rejected) = checked_entries(
        operands,
        mask,
        chosen=chosen,
        rejected=rejected,
        ref_chosen=operands.constant(ref_chosen),
        ref_rejected=operands.constant(ref_rejected),
    )
    if chosen.ndim != 1:
        raise DimensionMismatch(f"chosen has shape {tuple(chosen.shape)}, but needs [batch]: sum over the tokens.")
    margins = operands.coefficient(beta) * ((chosen - ref_chosen) - (rejected - ref_rejected))
    smoothing = operands.coefficient(label_smoothing)
    losses = (1 - smoothing) * softplus(-margins) + smoothing * softplus(margins)
    means = (masked_mean(x, mask) for x in (losses, operands.real(margins > 0), stop_gradient(margins)))
    return DpoLoss(*means)
