"""GRPO's rollouts: scored episodes from all processes, their metrics, and warnings about failing tool calls."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from canter.errors import DatasetError, EnvError, InvalidHyperparameter, LearningWarning
from canter.llm.config import GRPOConfig
from canter.llm.encoding import Prompt
from canter.llm.episodes import FAILURES, Ending, Episode, Player, Sampling, World, draws
from canter.llm.judging import Completion, Judges, RewardFunction
from canter.llm.learner import in_batches
from canter.llm.messages import turn
from canter.llm.packing import Reply
from canter.llm.processes import Processes
from canter.llm.rows import Row
from canter.runs.samples import Sample

_FAILURES_IN_A_ROW, _EPISODES_WITHOUT_A_CALL = 16, 128


class Rollout(NamedTuple):
    """One episode. `sample.reward` is NaN if it is unscored. `n_answered` counts the calls and steps that worked."""

    reply: Reply
    sample: Sample
    ending: Ending | None
    n_turns: int
    n_answered: int
    forfeits: bool


def environment(environment_rewards: list[float | None]) -> list[float | None]:
    """The env's own reward, as one more reward function."""
    return environment_rewards


class Rewards:
    """The reward functions and the env's own. With turns, the functions may read more columns than the rows have."""

    def __init__(
        self, reward_fn: RewardFunction | Sequence[RewardFunction] | None, world: World, config: GRPOConfig
    ) -> None:
        self._world, weights = world, config.reward_weights
        if world.envs and world.envs.pays:
            given = [] if reward_fn is None else reward_fn if isinstance(reward_fn, list | tuple) else [reward_fn]
            if weights is not None and len(weights) != len(given):
                raise InvalidHyperparameter(f"reward_weights has {len(weights)} for {len(given)} reward functions.")
            reward_fn, weights = [*given, environment], None if weights is None else (*weights, 1.0)
        elif not reward_fn:
            raise InvalidHyperparameter(
                "GRPO needs a reward. Give reward_fn (--reward), or an env that returns rewards."
            )
        self.judges = Judges(reward_fn, weights, config.chat, config.allow_missing_values)
        self._added = ["errors"] * world.has_turns + ["environments", "environment_rewards"] * bool(world.envs)

    def admit(self, rows: Sequence[Row]) -> None:
        if taken := [name for name in self._added for row in rows if name in row.columns]:
            raise DatasetError(f"Rename the column {taken[0]!r}: reward functions get an argument of that name.")
        stand_ins = dict.fromkeys(self._added, "")
        prompts = [{} if row.has("prompt") else {"prompt": turn("user", "a")} for row in rows]
        self.judges.admit([_with(row, **stand_ins, **prompt) for row, prompt in zip(rows, prompts, strict=True)])

    def score(self, episodes: Sequence[Episode]) -> list[Rollout]:
        """Applies the reward functions. An episode whose env could not be reset stays unscored."""
        begun = np.array([bool(episode.tokens) for episode in episodes])
        scores = np.full((len(episodes), len(self.judges.names)), np.nan)
        scores[begun] = self.judges.scores([self._completion(episode) for episode in episodes if episode.tokens])
        rollouts = []
        for episode, own, total in zip(episodes, scores.tolist(), self.judges.total(scores).tolist(), strict=True):
            sample = episode.sample(self._world.has_turns)
            sample.reward, sample.rewards = total, dict(zip(self.judges.names, own, strict=True))
            n_turns = sum(message["role"] == "assistant" for message in episode.messages)
            rollouts.append(
                Rollout(episode.reply, sample, episode.ending, n_turns, episode.n_answered, episode.forfeits)
            )
        return rollouts

    def charge_forfeits(self, group: Sequence[Rollout]) -> None:
        """Gives forfeited episodes the group's lowest env reward, or a model could learn to fail to avoid penalties."""
        name = self.judges.names[-1]
        least = float(np.fmin.reduce(np.array([rollout.sample.rewards[name] for rollout in group])))
        for sample in (rollout.sample for rollout in group if rollout.forfeits):
            sample.rewards[name] = least
            sample.reward = self.judges.total(np.array([list(sample.rewards.values())])).item()

    def _completion(self, episode: Episode) -> Completion:
        more = {"errors": episode.error, "environments": episode.env, "environment_rewards": episode.env_reward}
        row = _with(episode.prompt.row, **{name: more[name] for name in self._added})
        return Completion(row, episode.text, episode.tokens, episode.messages if self._world.has_turns else None)


def roll_out(
    player: Player,
    rewards: Rewards,
    processes: Processes,
    prompts: Sequence[Prompt],
    group_size: int,
    sampling: Sampling,
    seed: list[int],
) -> list[Rollout]:
    """A group of episodes for each prompt, in order. They are the same however many processes share the work."""

    def play_own() -> list[Rollout]:
        own, rollouts = processes.share(range(len(prompts) * group_size)), []
        for part in in_batches(own, player.most_at_once or max(len(own), 1)):
            groups = [index // group_size for index in part]
            given = [prompts[group] for group in groups], noise[list(part)], [env_seeds[group] for group in groups]
            rollouts += rewards.score(player.play(*given, sampling))
        return rollouts

    noise, env_seeds = draws(seed, len(prompts), group_size, player.config.max_completion_length)
    rollouts = processes.gather(processes.together(play_own))
    if not any(rollout.reply.tokens for rollout in rollouts):
        raise EnvError(f"No episode of a batch could begin. {rollouts[0].sample.error}")
    for group in in_batches(rollouts, group_size if group_size > 1 else len(rollouts)):  # An evaluation is one group.
        rewards.charge_forfeits(group)
    return rollouts


def describe(rollouts: Sequence[Rollout], has_turns: bool) -> dict[str, float]:
    samples, endings = [rollout.sample for rollout in rollouts], Counter(rollout.ending for rollout in rollouts)
    rewards = np.array([sample.reward for sample in samples])
    metrics = {
        "mean_reward": _mean_of_scored(rewards),
        **{f"rewards/{name}": _mean_of_scored([x.rewards[name] for x in samples]) for name in samples[0].rewards},
        "mean_length": float(np.mean([rollout.reply.n_trained for rollout in rollouts])),
        "unfinished_fraction": endings["out_of_tokens"] / len(rollouts),
        "unscored_fraction": float(np.mean(np.isnan(rewards))),
    }
    if has_turns:
        metrics["mean_turns"] = float(np.mean([rollout.n_turns for rollout in rollouts]))
        metrics |= {f"{ending}_fraction": endings[ending] / len(rollouts) for ending in ("out_of_turns", *FAILURES)}
    return metrics


class CallWatch:
    """Warns, once for each cause, that the model gets nothing from its tools or its env."""

    def __init__(self) -> None:
        self._errors: Counter[str | None] = Counter()
        self._n_idle, self._has_worked = 0, False
        self._said: set[str] = set()

    def note(self, rollouts: Sequence[Rollout], ends_run: bool) -> None:
        if any(rollout.n_answered for rollout in rollouts):
            self._errors, self._has_worked = Counter(), True
            return
        self._errors.update(rollout.sample.error for rollout in rollouts if rollout.ending in FAILURES)
        self._n_idle += len(rollouts)
        if self._errors.total() >= (_FAILURES_IN_A_ROW if self._has_worked else 1):
            ((commonest, _),) = self._errors.most_common(1)
            self._warn(
                "failed",
                f"Every call of a tool or an env has failed{' of late' * self._has_worked}, in "
                f"{self._errors.total():,} episodes. The commonest fault: {commonest!r}. If the calls are malformed, "
                "teach their format by SFT first.",
            )
        elif not (self._has_worked or self._errors) and (ends_run or self._n_idle >= _EPISODES_WITHOUT_A_CALL):
            self._warn(
                "idle",
                f"In {self._n_idle:,} episodes the model has not finished one call of a tool or one move in an env. "
                "Show it some by SFT first, or if its turns are cut off, raise max_completion_length.",
            )

    def _warn(self, cause: str, message: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            warnings.warn(message, LearningWarning, stacklevel=2)


def _with(row: Row, **columns: object) -> Row:
    return row._replace(columns={**row.columns, **columns})


def _mean_of_scored(values: Sequence[float | None] | np.ndarray) -> float:
    numbers = np.array(values, float)
    return math.nan if np.isnan(numbers).all() else float(np.nanmean(numbers))
