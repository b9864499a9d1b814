"""Group Relative Policy Optimization (arXiv:2402.03300)."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from canter.config.kinds import Seed, parse
from canter.errors import LearningWarning
from canter.llm.base import LanguageTrainer
from canter.llm.config import GRPOConfig
from canter.llm.encoding import Encoder, Prompt
from canter.llm.environments import EnvironmentFactory
from canter.llm.episodes import Player, Sampling, World
from canter.llm.judging import RewardFunction
from canter.llm.learner import in_batches
from canter.llm.packing import Reply
from canter.llm.rollouts import CallWatch, Rewards, Rollout, describe, roll_out
from canter.llm.rows import Data, Row
from canter.llm.tools import Tool
from canter.primitives.language_losses import group_advantages, grpo_loss

_LOSS_KEYS = (
    "clip_range",
    "epsilon_high",
    "beta",
    "use_bias_correction_kl",
    "importance_sampling_level",
    "loss_type",
    "max_completion_length",
)


@dataclass
class _MicroBatch:
    replies: list[Reply]
    advantages: torch.Tensor
    reference: torch.Tensor | None
    share_of_tokens: float
    share_of_loss: float
    old: torch.Tensor | None = None


class GRPOTrainer(LanguageTrainer[GRPOConfig, Prompt]):
    """Group Relative Policy Optimization (GRPO) of a causal language model against reward functions.

    Each step samples a group of completions for each prompt, and makes those that score above their group's mean more
    likely. With `tools` or a text env, a completion is a multi-turn episode, and only the model's own tokens are
    trained on. The paper is Shao et al., 2024 (arXiv:2402.03300).

    Args:
        model: A causal language model: a hub name, a model object, or the folder of a model, a LoRA adapter or an
            earlier run. An adapter is trained further. A model object is trained in place.
        dataset: Rows with a `prompt`, and any columns that the rewards or the env read. Pass a JSONL, JSON, Parquet,
            CSV or TSV file, a list of dicts, a pandas, Polars or Arrow table, or one split of a `datasets.Dataset`.
        reward_fn: A reward function, a reward model (a hub name, a folder or an object), or a list of these, whose
            rewards are summed. A function, plain or `async`, takes any of `prompts`, `completions`, `completion_ids`
            and the dataset's other columns by keyword, each as a list. It returns a number or None for each
            completion. `reward_fn` may be None if the env gives rewards.
        config: Config keys that override the defaults, as a dict.
        seed: The seed for the order of the rows, a new adapter's weights, sampling and the envs.
        tools: Functions that the model may call, plain or `async`. Each needs type hints, and a docstring that
            describes its arguments.
        environment_factory: A text env's class, or a function without arguments that returns a new env. The env has
            `reset`, and either `step` or public methods that serve as tools.
        **options: The keyword-only arguments of `DPOTrainer`, such as `eval_dataset`, `log_dir` and `reference_model`.
    """

    _algorithm = "grpo"
    _offers_samples = True

    def __init__(
        self,
        model: Any,
        dataset: Data,
        reward_fn: RewardFunction | Sequence[RewardFunction] | None = None,
        config: Mapping[str, Any] | None = None,
        seed: int = 0,
        *,
        tools: Sequence[Tool] | None = None,
        environment_factory: EnvironmentFactory | None = None,
        **options: Any,
    ) -> None:
        self._reward_fn, self._tools, self._environment_factory = reward_fn, tools, environment_factory
        self._calls = CallWatch()
        super().__init__(model, dataset, config, seed, **options)

    def evaluate(self, *, seed: int = 0, deterministic: bool = True) -> dict[str, float]:
        """Generates and scores one completion for each row of `eval_dataset`, with the trainer's tools and env.

        Args:
            seed: The seed for sampling and for the envs.
            deterministic: Whether to decode greedily. False samples with the config's `temperature` and `top_p`.

        Returns:
            `mean_reward`, `rewards/NAME` for each reward function, `mean_length`, `unfinished_fraction` and
            `unscored_fraction`. With tools or an env, also `mean_turns` and the fraction of episodes that ended in each
            other way, under the names that training logs.

        Raises:
            InvalidHyperparameter: If the trainer has no `eval_dataset`.
        """
        sampling = Sampling() if deterministic else Sampling(self._now().temperature, self._now().top_p)
        rollouts = self._roll_out(self._evaluation_examples(), 1, sampling, [parse("seed", seed, Seed), 2])
        return describe(rollouts, self._world.has_turns)

    def _admit(self, rows: Sequence[Row], held_out: Sequence[Row]) -> None:
        self._world = World(self._tools, self._environment_factory, self._config.tool_timeout)
        self._rewards = Rewards(self._reward_fn, self._world, self._config)
        for part in filter(None, (rows, held_out)):
            self._world.admit(part)
            self._rewards.admit(part)

    def _encode(self, encoder: Encoder, rows: Sequence[Row]) -> list[Prompt]:
        self._rewards.judges.to(self._policy.device)
        self._player = Player(self._policy, encoder, self._world, self._config)
        return self._player.prompts(rows)

    def _fix_reference(self, stored: Mapping[str, torch.Tensor]) -> None:
        if self._config.beta != 0:
            self._policy.keep_reference()

    def _learn(self, batch: Sequence[int], config: GRPOConfig) -> dict[str, float]:
        prompts, sampling = [self._examples[index] for index in batch], Sampling(config.temperature, config.top_p)
        rollouts = self._roll_out(prompts, config.num_generations, sampling, [self._seed, 1, self._steps])
        rewards = np.array([rollout.sample.reward for rollout in rollouts]).reshape(len(batch), -1)
        if np.isnan(rewards).all():
            warnings.warn("Every reward of a batch was None, so it taught nothing.", stacklevel=4)
        if self._world.has_turns and self._processes.is_main:
            self._calls.note(rollouts, ends_run=self._steps + 1 == self._total_steps)
        eps = 1e-8 if config.scale_rewards == "population" else 1e-4  # The others are TRL's.
        advantages = group_advantages(rewards, scale_rewards=config.scale_rewards, eps=eps)
        for rollout, advantage in zip(rollouts, advantages.ravel().tolist(), strict=True):
            rollout.sample.advantage = advantage
        parts = self._micro_batches(rollouts, advantages.ravel(), config)
        updates = [self._update(parts, config) for _ in range(config.gradient_steps)]
        means = {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
        tied = {"tied_fraction": float(np.mean(~advantages.any(axis=1)))}
        return describe(rollouts, self._world.has_turns) | tied | means

    def _roll_out(self, prompts: Sequence[Prompt], group: int, sampling: Sampling, seed: list[int]) -> list[Rollout]:
        rollouts = roll_out(self._player, self._rewards, self._processes, prompts, group, sampling, seed)
        self._offer([rollout.sample for rollout in rollouts])
        return rollouts

    def _micro_batches(self, rollouts: list[Rollout], advantages: np.ndarray, config: GRPOConfig) -> list[_MicroBatch]:
        replies = [rollout.reply for rollout in rollouts]
        masked = [config.mask_truncated_completions and rollout.ending == "out_of_tokens" for rollout in rollouts]
        counted = [index for index, reply in enumerate(replies) if reply.tokens and not masked[index]]
        if not counted:
            warnings.warn(
                "Every completion of a batch was cut off and masked, so it taught nothing. "
                "Raise max_completion_length, or set mask_truncated_completions=false.",
                LearningWarning,
                stacklevel=2,
            )
        n_tokens = sum(replies[index].n_trained for index in counted)
        # Without the KL term, a completion of no advantage adds nothing to the loss or its gradient.
        useful = sorted((i for i in counted if advantages[i] or config.beta), key=lambda i: replies[i][:2])
        parts = []
        for part in in_batches(self._processes.share(useful), config.micro_batch_size):
            own = [replies[index] for index in part]
            reference = self._policy.reference_log_probs(own, config.temperature) if config.beta else None
            gains = torch.as_tensor(advantages[list(part)], dtype=torch.float32, device=self._policy.device)
            of_tokens = sum(reply.n_trained for reply in own) / n_tokens
            of_loss = of_tokens if config.loss_type == "dapo" else len(own) / len(replies)
            parts.append(_MicroBatch(own, gains, reference, of_tokens, of_loss))
        return parts

    def _update(self, parts: Sequence[_MicroBatch], config: GRPOConfig) -> dict[str, float]:
        totals = torch.zeros(3, device=self._policy.device)
        options = {key: getattr(config, key) for key in _LOSS_KEYS}
        for part in parts:
            log_probs, mask = self._policy.log_probs(part.replies, config.temperature)
            if part.old is None:  # Before the first update, the policy is still the one that sampled.
                part.old = log_probs.detach()
            loss = grpo_loss(log_probs, part.old, part.advantages, mask, ref_log_probs=part.reference, **options)
            total = part.share_of_loss * loss.total
            total.backward()
            totals[0] += total.detach()
            totals[1:] += part.share_of_tokens * torch.stack([loss.kl, loss.clip_fraction]).detach()
        self._processes.add_up([totals])
        metrics = dict(zip(("loss", "kl", "clip_fraction"), totals.tolist(), strict=True))
        if not config.beta:
            del metrics["kl"]
        return metrics | {"grad_norm": self._optimizer.update(config, metrics["loss"], self._steps + 1)}
