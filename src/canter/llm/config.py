"""The config keys of SFT, DPO and GRPO."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from msgspec import Meta

from canter.config.kinds import (
    Count,
    CountOrZero,
    NonNegative,
    Positive,
    PositiveFraction,
    check_keys,
    parse_fields,
)
from canter.config.schedule import Schedule, falling
from canter.errors import InvalidHyperparameter

GroupSize = Annotated[int, Meta(ge=2, le=2**16, description="a whole number from 2 to 65,536")]
Smoothing = Annotated[float, Meta(ge=0, le=0.5, description="a number from 0 to 0.5")]
Names = Annotated[tuple[str, ...], Meta(min_length=1, description="a list of module names, such as [q_proj, v_proj]")]
Weights = Annotated[tuple[float, ...], Meta(description="a list of numbers, one for each reward function")]

FIXED_ON_RESUME = ("lora_rank", "lora_alpha", "lora_modules", "batch_size", "group_by_prompt", "chat")
"""These set what the stored weights mean, or which rows a step holds."""
_LORA_RATE_FACTOR = 10  # As "LoRA Without Regret" (Schulman et al., 2025) found, for SFT and for RL.
_WARM_UP_PERCENT, _LONGEST_WARM_UP = 5, 20


@dataclass(frozen=True, kw_only=True)
class LanguageConfig:
    """The config keys that SFT, DPO and GRPO share.

    Args:
        learning_rate: AdamW's learning rate: a constant or a schedule. `auto` decays linearly to a twentieth of its
            starting value. With LoRA, that value is 2e-4 for SFT, and `1e-4 * min(1, 768 / hidden_size)` for DPO and
            GRPO. For full fine-tuning it is a tenth as large.
        warmup_steps: The steps of linear learning-rate warm-up. `auto` is 5% of the run, and at most 20.
        weight_decay: AdamW's weight decay. Biases and the scales of normalization layers are not decayed.
        max_grad_norm: The limit to which the gradient's global norm is clipped. `null` turns clipping off.
        n_epochs: The length of the run, in passes over the dataset. Ignored if `total_steps` is set.
        total_steps: The length of the run, in batches. `null` leaves the length to `n_epochs`.
        batch_size: The examples (SFT), pairs (DPO) or prompts (GRPO) in one step, over all processes together.
        micro_batch_size: The examples, pairs or completions in one forward and backward pass. Gradients are accumulated
            over the batch, so this changes only memory and speed. Lower it to save memory; raise it for short texts.
        group_by_prompt: Whether shuffling keeps rows with the same prompt next to each other, so that the prompt goes
            through the model once for all of them.
        eval_every: The steps between evaluations on `eval_dataset`. `auto` evaluates about 20 times in a run, or less
            often if evaluating would take more than about a fifth as long as training. `null` evaluates only when a
            `train` call ends.
        lora_rank: The rank of the LoRA adapter. `null` fine-tunes all weights.
        lora_alpha: LoRA's scale: the adapter's output is multiplied by `lora_alpha / lora_rank`.
        lora_modules: The names of the linear layers that get LoRA, such as `[q_proj, v_proj]`. `null` means every
            linear layer except the output layer and the routers of a mixture of experts.
        gradient_checkpointing: Whether to recompute each layer's activations in the backward pass, which saves memory
            and costs time.
        bf16: Whether to compute in bfloat16. The trained weights stay in float32. `null` turns it on if the device is a
            CUDA GPU that supports it.
        max_prompt_length: The most tokens in a prompt. `null` allows the model's context length minus
            `max_completion_length`.
        max_completion_length: The most tokens in a reply, counting the token that ends it.
        truncate: Whether to truncate rows that exceed a length limit, with a warning, instead of raising
            `DatasetError`. Truncation keeps the end of a prompt and the start of a reply.
        chat: How to read a prompt that is plain text. `true` makes it a user message and applies the chat template.
            `false` has the model continue the text as it is. `null` acts as `false`, but raises `DatasetError` if the
            prompt comes from a column of another name and the model has a chat template.
    """

    name: ClassVar[str]
    implied: ClassVar[dict[str, Any]] = {
        "chat": None,
        "warmup_steps": 0,
    }
    """For each key, the value that runs trained with before the key existed. A subclass's dict extends this one."""

    learning_rate: NonNegative | Literal["auto"] = "auto"
    warmup_steps: CountOrZero | Literal["auto"] = "auto"
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = 1.0
    n_epochs: Count = 1
    total_steps: Count | None = None
    batch_size: Count = 8
    micro_batch_size: Count = 8
    group_by_prompt: bool = False
    eval_every: Count | Literal["auto"] | None = "auto"
    lora_rank: Count | None = 16
    lora_alpha: Count = 32
    lora_modules: Names | None = None
    gradient_checkpointing: bool = False
    bf16: bool | None = None
    max_prompt_length: Count | None = None
    max_completion_length: Count = 512
    truncate: bool = False
    chat: bool | None = None

    def __post_init__(self) -> None:
        parse_fields(self)

    @classmethod
    def of(cls, keys: Mapping[str, Any], stored: Mapping[str, Any]) -> Self:
        """`keys` override the `stored` config of a run that is resumed, which is empty for a new one."""
        for given in (keys, stored):
            check_keys(given, [field.name for field in dataclasses.fields(cls)], cls.name)
        return cls(**{**(cls.all_implied() if stored else {}), **stored, **keys})

    @classmethod
    def all_implied(cls) -> dict[str, Any]:
        return LanguageConfig.implied | cls.implied

    @property
    def rows_evaluated_in_a_step(self) -> int:
        """About how many held-out rows can be scored in the time that one step takes."""
        return 2 * self.batch_size

    def settled(self, n_steps: int, width: int) -> Self:
        """Replaces `auto` by the learning rate and warm-up for a run of `n_steps` and a hidden size of `width`."""
        rate = self.lora_rate(width) / (1 if self.lora_rank else _LORA_RATE_FACTOR)
        suits: dict[str, Any] = {
            "learning_rate": falling(float(f"{rate:.2g}")),
            "warmup_steps": min(n_steps * _WARM_UP_PERCENT // 100, _LONGEST_WARM_UP),
        }
        return dataclasses.replace(self, **{key: value for key, value in suits.items() if getattr(self, key) == "auto"})

    def lora_rate(self, width: int) -> float:
        """Interpolates from the validated rate, at a hidden size of 768, to about the published rates at 4,096."""
        return 1e-4 * min(1, 768 / width)

    def at(self, step: int, horizon: int) -> Self:
        """With each schedule replaced by its value after `step` steps of `horizon`, and the learning rate warmed up."""
        values, progress = vars(self), np.asarray(step / horizon)
        now: dict[str, Any] = {name: float(v.at(progress)) for name, v in values.items() if isinstance(v, Schedule)}
        if step < int(self.warmup_steps):
            now["learning_rate"] = (values | now)["learning_rate"] * (step + 1) / (int(self.warmup_steps) + 1)
        return dataclasses.replace(self, **now) if now else self


@dataclass(frozen=True, kw_only=True)
class SFTConfig(LanguageConfig):
    """The config keys and metrics of supervised fine-tuning (`SFTTrainer`).

    Args:
        max_completion_length: The most tokens in an example after its prompt. In a conversation, that is everything
            from the first assistant message on. `null` allows whatever fits in the model's context.

    Metrics:
        loss: The mean negative log-probability of the batch's trained tokens.
        trained_tokens: The number of tokens in the batch that count in the loss.
        accuracy: The fraction of trained tokens that were the model's most likely token. It is measured only on the
            held-out rows, as `eval_accuracy`.
    """

    name = "sft"

    max_completion_length: Count | None = None  # type: ignore[assignment]

    def lora_rate(self, width: int) -> float:
        """The published rate for wide models suits narrow ones too."""
        return 2e-4


@dataclass(frozen=True, kw_only=True)
class DPOConfig(LanguageConfig):
    """The config keys and metrics of Direct Preference Optimization (`DPOTrainer`).

    Below, a reply's log-ratio is its log-probability under the model minus that under the reference model, and `h` is
    the chosen reply's log-ratio minus the rejected reply's.

    Args:
        beta: The strength of the implicit KL penalty. A higher value keeps the model closer to the reference model.
        loss_type: `sigmoid` is DPO's loss, `-log(sigmoid(beta * h))`. `ipo` is IPO's (arXiv:2310.12036),
            `(h - 1 / (2 * beta)) ** 2`, with each log-ratio divided by its reply's length in tokens.
        label_smoothing: The assumed probability that a pair is labeled the wrong way round, at most 0.5.
        sft_weight: The weight of an added SFT loss on the chosen replies. It matches TRL's
            `loss_type=["sigmoid", "sft"]` with `loss_weights=[1, sft_weight]`.
        allow_empty_replies: Whether to train on an empty reply instead of raising `DatasetError`.

    Metrics:
        loss: The batch's mean preference loss, plus the SFT term. The `sigmoid` loss starts at ln 2 if the starting
            model is the reference.
        margin: The mean of `beta * h`: how far the chosen reply's implicit reward is above the rejected reply's.
        accuracy: The fraction of pairs whose margin is above 0. A tie counts as wrong, so this starts at 0.
    """

    name = "dpo"
    implied: ClassVar[dict[str, Any]] = {"loss_type": "sigmoid", "sft_weight": 0.0}

    beta: Positive = 0.1
    loss_type: Literal["sigmoid", "ipo"] = "sigmoid"
    label_smoothing: Smoothing = 0.0
    sft_weight: NonNegative = 0.0
    allow_empty_replies: bool = False


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(LanguageConfig):
    """The config keys and metrics of Group Relative Policy Optimization (`GRPOTrainer`).

    A group is the completions sampled for one prompt. With tools or a text env, a completion is a multi-turn episode.

    Args:
        max_completion_length: The most tokens after the prompt, including tool results and an env's observations.
        num_generations: The group size: how many completions are sampled for each prompt.
        generation_batch_size: How many completions are generated together. It changes only memory and speed.
        temperature: The sampling temperature. The log-probabilities in the loss use it too.
        top_p: The threshold of nucleus sampling. As in TRL, the loss ignores it.
        beta: The weight of the KL penalty against the reference model. At 0, which is TRL's default, no reference model
            is kept, and groups whose rewards are all equal skip the backward pass.
        clip_range: TRL's `epsilon`: the probability ratio is clipped to `[1 - clip_range, 1 + epsilon_high]`. With
            `gradient_steps=1` the ratio is always 1, so clipping has no effect.
        epsilon_high: The upper clipping range. `null` uses `clip_range`.
        loss_type: How the tokens' losses are averaged. `dapo` takes the mean over all tokens of the batch. `grpo` takes
            the mean of each completion's mean. `dr_grpo` divides each completion's sum by `max_completion_length`.
        scale_rewards: What a reward is divided by, after its group's mean is subtracted, to give the advantage. `group`
            and `batch` use the sample standard deviation of the group or the batch, plus 1e-4. `population` uses the
            group's population standard deviation, plus 1e-8. `none` does not divide.
        importance_sampling_level: `token` gives each token its own probability ratio. `sequence` gives each token the
            geometric mean of its completion's ratios, as GSPO does.
        use_bias_correction_kl: Whether to multiply each token's KL term by its probability ratio, so that the gradient
            is that of KL(policy, reference).
        mask_truncated_completions: Whether to leave completions that ran out of tokens out of the loss. Their rewards
            still count in their group's mean.
        gradient_steps: The optimizer updates on each sampled batch: TRL's `num_iterations`.
        reward_weights: A weight for each reward function, in order. `null` weights them all by 1. A text env's reward
            always has weight 1.
        allow_missing_values: Whether a column that a reward function reads may be missing in some rows. The function
            then gets None for those rows. Otherwise such a row raises `DatasetError`.
        max_turns: The most turns that the model takes in an episode. `null` sets no limit.
        tool_timeout: The time limit, in seconds, for one call of a tool or of an env's method. `null` sets no limit.

    Metrics:
        mean_reward: The mean total reward of the batch's scored completions. `eval_mean_reward` is for one greedy
            completion of each held-out prompt.
        rewards/NAME: The mean reward from the reward function of that name, before weighting. A text env's reward is
            `rewards/environment`.
        mean_length: The mean number of tokens that the model generated in a completion.
        unfinished_fraction: The fraction of completions that ran out of tokens (`max_completion_length`).
        unscored_fraction: The fraction of completions for which every reward was None.
        tied_fraction: The fraction of groups in which all rewards were equal. Such a group has zero advantages, so a
            value near 1 means that the rewards teach nothing.
        loss: The clipped policy loss plus `beta` times the KL term, averaged over the step's updates. It does not show
            progress: read `mean_reward` for that.
        kl: The estimated KL divergence from the reference model, per token. Not logged if `beta` is 0.
        clip_fraction: The fraction of tokens whose probability ratio was clipped.
        mean_turns: With tools or an env, the mean number of the model's turns in an episode.
        out_of_turns_fraction: With tools or an env, the fraction of episodes that `max_turns` ended.
        invalid_call_fraction: With tools or an env, the fraction of episodes ended by a malformed call, an unknown tool
            or an unknown argument.
        raised_fraction: With tools or an env, the fraction of episodes in which one of them raised an exception.
        timed_out_fraction: With tools or an env, the fraction of episodes in which a call exceeded `tool_timeout`.
    """

    name = "grpo"
    implied: ClassVar[dict[str, Any]] = {
        "allow_missing_values": True,
        "top_p": 1.0,
        "epsilon_high": None,
        "loss_type": "dapo",
        "scale_rewards": "population",
        "importance_sampling_level": "token",
        "use_bias_correction_kl": False,
        "mask_truncated_completions": False,
        "max_turns": None,
        "tool_timeout": 30.0,
    }

    max_completion_length: Count = 256
    num_generations: GroupSize = 8
    generation_batch_size: Count = 64
    temperature: Positive = 1.0
    top_p: PositiveFraction = 1.0
    beta: NonNegative = 0.04
    clip_range: NonNegative = 0.2
    epsilon_high: NonNegative | None = None
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none", "population"] = "group"
    importance_sampling_level: Literal["token", "sequence"] = "token"
    use_bias_correction_kl: bool = True
    mask_truncated_completions: bool = False
    gradient_steps: Count = 1
    reward_weights: Weights | None = None
    allow_missing_values: bool = False
    max_turns: Count | None = None
    tool_timeout: Positive | None = 30.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(map(math.isfinite, self.reward_weights or ())):
            raise InvalidHyperparameter(f"reward_weights must be finite, got {self.reward_weights}.")
        if isinstance(self.tool_timeout, Schedule):
            raise InvalidHyperparameter("tool_timeout must be a number of seconds or null, not a schedule.")

    @property
    def rows_evaluated_in_a_step(self) -> int:
        return self.batch_size * self.num_generations


CONFIGS: dict[str, type[LanguageConfig]] = {"sft": SFTConfig, "dpo": DPOConfig, "grpo": GRPOConfig}
