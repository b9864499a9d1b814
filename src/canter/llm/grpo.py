"""Group Relative Policy Optimization (arXiv:2402.03300)."""

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from canter.config.kinds import Seed, parse
from canter.llm.base import LanguageTrainer
from canter.llm.config import GRPOConfig
from canter.llm.encoding import Encoder, Prompt
from canter.llm.judging import Completion, Judges, RewardFunction
from canter.llm.learner import in_batches
from canter.llm.packing import Reply
from canter.llm.rows import Data, Row
from canter.primitives.language_losses import group_advantages, grpo_loss
from canter.runs.trackers.tracking import Trackers


class _Rollout(NamedTuple):
    """The completions of all processes. `scores` is `[completions, reward functions]`."""

    replies: list[Reply]
    scores: np.ndarray


@dataclass
class _MicroBatch:
    replies: list[Reply]
    advantages: torch.Tensor
    reference: torch.Tensor | None
    old: torch.Tensor | None = None


class GRPOTrainer(LanguageTrainer[GRPOConfig, Prompt]):
    """Trains `model` to complete each row's `prompt` so that `reward_fn`, a function or a list of them, pays more.

    A reward function takes `prompts`, `completions`, `completion_ids` and the dataset's other columns by keyword, each
    a list, and returns a number or None for each completion. The other arguments are those of `DPOTrainer`.
    """

    _algorithm = "grpo"

    def __init__(
        self,
        model: Any,
        dataset: Data,
        reward_fn: RewardFunction | Sequence[RewardFunction],
        config: Mapping[str, Any] | None = None,
        seed: int = 0,
        *,
        tokenizer: Any = None,
        eval_dataset: Data | None = None,
        trackers: Trackers | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        progress: bool | None = None,
        device: Any = None,
        checkpoint_seconds: float = 600.0,
    ) -> None:
        self._reward_fn = reward_fn
        options: dict[str, Any] = {"tokenizer": tokenizer, "eval_dataset": eval_dataset, "log_dir": log_dir}
        options |= {"resume": resume, "overwrite": overwrite, "progress": progress, "device": device}
        options |= {"trackers": trackers, "checkpoint_seconds": checkpoint_seconds}
        super().__init__(model, dataset, config, seed, **options)

    def evaluate(self, *, seed: int = 0, deterministic: bool = True) -> dict[str, float]:
        """`mean_reward` and more, for one completion of each prompt of `eval_dataset`: greedy, or else sampled."""
        temperature = 0.0 if deterministic else self._now().temperature
        rollout = self._roll_out(self._evaluation_examples(), temperature, [parse("seed", seed, Seed), 2])
        return self._describe_rollout(rollout)

    def _admit(self, rows: Sequence[Row], held_out: Sequence[Row]) -> None:
        self._judges = Judges(self._reward_fn, self._config.reward_weights)
        for row in (*rows, *held_out):
            row.text_or_messages("prompt")
        for part in filter(None, (rows, held_out)):
            self._judges.admit(part)

    def _encode(self, encoder: Encoder, rows: Sequence[Row]) -> list[Prompt]:
        return encoder.prompts(rows)

    def _fix_reference(self, stored: Mapping[str, torch.Tensor]) -> None:
        if self._config.beta != 0:
            self._policy.keep_reference()

    def _learn(self, batch: Sequence[int], config: GRPOConfig) -> dict[str, float]:
        prompts = [self._examples[index] for index in batch for _ in range(config.num_generations)]
        rollout = self._roll_out(prompts, config.temperature, [self._seed, 1, self._steps])
        if np.isnan(rollout.scores).all():
            warnings.warn("Every reward of a batch was None, so it taught nothing.", stacklevel=4)
        advantages = group_advantages(self._judges.total(rollout.scores).reshape(len(batch), -1))
        parts = self._micro_batches(rollout.replies, advantages.ravel(), config)
        n_tokens = sum(len(reply.tokens) for reply in rollout.replies)
        updates = [self._update(parts, n_tokens, config) for _ in range(config.gradient_steps)]
        means = {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
        return self._describe_rollout(rollout) | {"tied_fraction": float(np.mean(~advantages.any(axis=1)))} | means

    def _roll_out(self, prompts: Sequence[Prompt], temperature: float, seed: list[int]) -> _Rollout:
        def complete_and_score() -> list[tuple[Reply, np.ndarray]]:
            own = self._processes.share(range(len(prompts)))
            completions = []
            for part in in_batches(own, self._config.generation_batch_size):
                made = self._policy.generate([prompts[i].prompt for i in part], noise[list(part)], temperature)
                completions += [self._decode(prompts[i], tokens) for i, tokens in zip(part, made, strict=True)]
            replies = [Reply(prompts[i].prompt, made.tokens) for i, made in zip(own, completions, strict=True)]
            return list(zip(replies, self._judges.scores(completions), strict=True))

        noise = np.random.default_rng(seed).random((len(prompts), self._config.max_completion_length), np.float32)
        replies, scores = zip(*self._processes.gather(self._processes.together(complete_and_score)), strict=True)
        return _Rollout(list(replies), np.array(scores))

    def _decode(self, prompt: Prompt, tokens: tuple[int, ...]) -> Completion:
        said = tokens[:-1] if tokens[-1] in self._policy.end_tokens else tokens
        return Completion(prompt.row, self.tokenizer.decode(list(said), skip_special_tokens=True), tokens)

    def _micro_batches(self, replies: list[Reply], advantages: np.ndarray, config: GRPOConfig) -> list[_MicroBatch]:
        # Without the KL term, a completion of no advantage adds nothing to the loss or its gradient.
        useful = [index for index, advantage in enumerate(advantages) if advantage or config.beta]
        parts = []
        for part in in_batches(self._processes.share(sorted(useful, key=replies.__getitem__)), config.micro_batch_size):
            own = [replies[index] for index in part]
            reference = self._policy.reference_log_probs(own, config.temperature) if config.beta else None
            gains = torch.as_tensor(advantages[list(part)], dtype=torch.float32, device=self._policy.device)
            parts.append(_MicroBatch(own, gains, reference))
        return parts

    def _update(self, parts: Sequence[_MicroBatch], n_tokens: int, config: GRPOConfig) -> dict[str, float]:
        totals = torch.zeros(3, device=self._policy.device)
        for part in parts:
            log_probs, mask = self._policy.log_probs(part.replies, config.temperature)
            if part.old is None:  # Before the first update, the policy is still the one that sampled.
                part.old = log_probs.detach()
            options = {"ref_log_probs": part.reference, "clip_range": config.clip_range, "beta": config.beta}
            loss = grpo_loss(log_probs, part.old, part.advantages, mask, **options)
            share = sum(len(reply.tokens) for reply in part.replies) / n_tokens
            (share * loss.total).backward()
            totals += share * torch.stack([loss.total, loss.kl, loss.clip_fraction]).detach()
        self._processes.add_up([totals])
        metrics = dict(zip(("loss", "kl", "clip_fraction"), totals.tolist(), strict=True))
        if not config.beta:
            del metrics["kl"]
        return metrics | {"grad_norm": self._optimizer.update(config, metrics["loss"], self._steps + 1)}

    def _describe_rollout(self, rollout: _Rollout) -> dict[str, float]:
        rewards = self._judges.total(rollout.scores)
        ends = [reply.tokens[-1] in self._policy.end_tokens for reply in rollout.replies]
        return {
            "mean_reward": _mean_of_scored(rewards),
            **{
                f"rewards/{name}": _mean_of_scored(x)
                for name, x in zip(self._judges.names, rollout.scores.T, strict=True)
            },
            "mean_length": float(np.mean([len(reply.tokens) for reply in rollout.replies])),
            "unfinished_fraction": 1 - float(np.mean(ends)),
            "unscored_fraction": float(np.mean(np.isnan(rewards))),
        }


def _mean_of_scored(values: np.ndarray) -> float:
    return math.nan if np.isnan(values).all() else float(np.nanmean(values))
