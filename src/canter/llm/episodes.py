"""Playing episodes: the model's turns, and between them the results of its tool calls or an env's observations."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from canter.errors import DatasetError, EnvError
from canter.llm import environments
from canter.llm.calling import Failure, call_all
from canter.llm.config import GRPOConfig
from canter.llm.encoding import Encoder, Prompt
from canter.llm.environments import EnvironmentFactory, Environments
from canter.llm.learner import in_batches
from canter.llm.messages import Messages, is_blank, turn
from canter.llm.packing import Reply, Tokens
from canter.llm.policy import Policy
from canter.llm.rows import Row
from canter.llm.sampling import Prefixes
from canter.llm.tool_format import TRIAL, TRIAL_CALL, TRIAL_RESULT, CallReader
from canter.llm.tools import Tool, by_name, prepare, schema_of
from canter.runs.samples import Sample

Ending: TypeAlias = Literal["finished", "out_of_tokens", "out_of_turns", "invalid_call", "raised", "timed_out"]
FAILURES: tuple[Ending, ...] = ("invalid_call", "raised", "timed_out")


class Sampling(NamedTuple):
    """The sampling settings of one step, when schedules have been applied. The defaults decode greedily."""

    temperature: float = 0.0
    top_p: float = 1.0


@dataclass(eq=False)
class Episode:
    """All that follows a prompt. `trained` marks the model's own tokens, which are kept just as they were sampled.

    `messages` end with the model's last turn. `results` answer that turn, and join them once the model reads them.
    An episode `forfeits` if it failed or stalled, and so avoided any penalties that its env had still to give.
    """

    prompt: Prompt
    noise: np.ndarray
    tokens: Tokens = ()
    trained: tuple[bool, ...] = ()
    messages: Messages = field(default_factory=list)
    results: Messages = field(default_factory=list)
    ending: Ending | None = None
    error: str | None = None
    n_answered: int = 0
    env: Any = None
    env_reward: float = 0.0
    forfeits: bool = False
    has_broken_env: bool = False

    @property
    def reply(self) -> Reply:
        return Reply(self.prompt.prompt, self.tokens, None if all(self.trained) else self.trained)

    @property
    def text(self) -> str:
        return self.messages[-1]["content"] if self.messages else ""

    @property
    def calls(self) -> list[dict[str, Any]]:
        """Those of the last turn."""
        return self.messages[-1].get("tool_calls", [])

    def sample(self, has_turns: bool) -> Sample:
        row = self.prompt.row
        prompt = row.text_or_messages("prompt") if row.has("prompt") else ""
        return Sample(prompt=prompt, completion=self.messages if has_turns else self.text, error=self.error)

    def add(self, tokens: Tokens, are_own: bool) -> None:
        self.tokens += tokens
        self.trained += (are_own,) * len(tokens)

    def end(self, ending: Ending, error: str | None = None) -> None:
        if self.error is None:  # The first fault is the cause.
            self.ending, self.error = ending, error and _encodable(error)


class World:
    """The tools and the envs that a model acts on, checked before it is loaded. With neither, it has one turn."""

    def __init__(self, tools: Sequence[Tool] | None, factory: EnvironmentFactory | None, seconds: float | None) -> None:
        self._tools = list(by_name(() if tools is None else tools).values())
        self.envs = None if factory is None else Environments(factory, seconds)
        self.schemas = [schema_of(tool) for tool in self.tools_with(self.envs and self.envs.take(1)[0]).values()]
        self.has_turns = bool(self.schemas or self.envs)

    def tools_with(self, env: Any) -> dict[str, Tool]:
        return by_name(self._tools + (self.envs.tools_of(env) if self.envs else []))

    def admit(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if self.envs:
                environments.resetting(self.envs.take(1)[0], row, 0)
            if not self.envs or row.has("prompt"):
                row.text_or_messages("prompt")


class Player:
    """Runs a batch of episodes together, turn by turn. `most_at_once` caps the number of envs at what a step needs."""

    def __init__(self, policy: Policy, encoder: Encoder, world: World, config: GRPOConfig) -> None:
        self._policy, self._encoder, self._world, self.config = policy, encoder, world, config
        self.most_at_once = config.batch_size * config.num_generations if world.envs else None
        self._reader = CallReader(policy.tokenizer, world.schemas) if world.schemas else None
        if world.has_turns:  # A template that cannot take the next turn is refused now.
            trial = Prompt((), TRIAL if self._reader else Row({}, "a trial conversation"), turn("user", "a"))
            said, new = ([TRIAL_CALL], [TRIAL_RESULT]) if self._reader else (turn("assistant", "b"), turn("user", "c"))
            encoder.between(trial, said, new, policy.tokenizer.eos_token_id)
            self._longest_token = max(map(len, policy.tokenizer.get_vocab()))

    def prompts(self, rows: Sequence[Row]) -> list[Prompt]:
        """A row has no tokens yet if it leaves the user's turn to the env."""
        has_own = [not self._world.envs or not is_blank(_opening(row, "")[-1:]) for row in rows]
        own = list(itertools.compress(rows, has_own))
        encoded = iter(self._encoder.prompts(own, self._world.schemas or None, self._world.has_turns))
        return [next(encoded) if has else Prompt((), row) for row, has in zip(rows, has_own, strict=True)]

    def play(
        self, prompts: Sequence[Prompt], noise: np.ndarray, env_seeds: Sequence[int], sampling: Sampling
    ) -> list[Episode]:
        """`noise` is `[prompts, most tokens]`. The episodes' envs are left as they ended, until the next call."""
        episodes = [Episode(prompt, draws) for prompt, draws in zip(prompts, noise, strict=True)]
        if envs := self._world.envs:
            self._reset(episodes, envs.take(len(episodes)), env_seeds)
        for batch in in_batches(episodes, self.config.generation_batch_size):
            prefixes: Prefixes | None = {} if self._world.has_turns else None
            n_turns = 0
            while live := _live(batch):
                self._take_turns(live, sampling, prefixes)
                n_turns += 1
                self._answer(_live(live), is_last=n_turns == self.config.max_turns)
        if envs:
            self._conclude(episodes, envs)
        return episodes

    def _reset(self, episodes: Sequence[Episode], envs: Sequence[Any], seeds: Sequence[int]) -> None:
        calls = []
        for episode, env, seed in zip(episodes, envs, seeds, strict=True):
            episode.env = env
            calls.append((episode, "The env's reset", environments.resetting(env, episode.prompt.row, seed)))
        for episode, result in self._call(calls):
            row, observation = episode.prompt.row, _encodable(environments.first_observation(result))
            if observation:
                messages = _opening(row, observation)
                row = row._replace(columns={**row.columns, "prompt": messages})
                episode.prompt = self._encoder.observed(row, messages, self._world.schemas or None)
            elif not episode.prompt.prompt:
                raise EnvError(f"The env's reset returned no text, and {row.place} has no prompt. One of them must.")

    def _take_turns(self, episodes: Sequence[Episode], sampling: Sampling, prefixes: Prefixes | None) -> None:
        read = [episode.prompt.prompt + episode.tokens for episode in episodes]
        noise = [episode.noise[len(episode.tokens) :] for episode in episodes]
        written = self._policy.generate(read, noise, sampling.temperature, sampling.top_p, prefixes)
        for episode, before, tokens in zip(episodes, read, written, strict=True):
            episode.add(tokens, are_own=True)
            is_whole = tokens[-1] in self._policy.end_tokens
            text = self._policy.tokenizer.decode(list(tokens[:-1] if is_whole else tokens), skip_special_tokens=True)
            episode.messages += turn("assistant", text)
            if not is_whole:
                episode.end("out_of_tokens")
            elif self._reader:
                try:
                    episode.messages[-1] = self._reader.read(before, tokens)
                except ValueError as error:
                    episode.end("invalid_call", f"The tool call is malformed: {error}")
                for place, call in enumerate(episode.calls, start=episode.n_answered):
                    call.setdefault("id", f"call{place:05}")  # Mistral's templates want nine characters.

    def _answer(self, episodes: Sequence[Episode], is_last: bool) -> None:
        steps = self._world.envs and self._world.envs.steps
        for episode in episodes:
            if not (episode.calls or steps):
                episode.end("finished")
            elif episode.calls and is_last:
                episode.end("out_of_turns")
        self._use_tools([episode for episode in _live(episodes) if episode.calls])
        self._step([episode for episode in _live(episodes) if not episode.calls])
        for episode in _live(episodes):
            if is_last:
                episode.end("out_of_turns")
            else:
                self._read_results(episode)

    def _use_tools(self, episodes: Sequence[Episode]) -> None:
        """An episode's calls are made in their order, since one may change what the next finds."""
        while waiting := [episode for episode in _live(episodes) if len(episode.results) < len(episode.calls)]:
            calls = []
            for episode in waiting:
                function = episode.calls[len(episode.results)]["function"]
                try:
                    call = prepare(self._world.tools_with(episode.env), function["name"], function["arguments"])
                    calls.append((episode, f"The tool {function['name']}", call))
                except ValueError as error:
                    episode.end("invalid_call", str(error))
            for episode, text in self._call(calls):
                asked = episode.calls[len(episode.results)]
                about = {"name": asked["function"]["name"], "tool_call_id": asked["id"]}
                episode.results.append({"role": "tool", **about, "content": text})
                episode.n_answered += 1

    def _step(self, episodes: Sequence[Episode]) -> None:
        calls = [(episode, "The env's step", functools.partial(episode.env.step, episode.text)) for episode in episodes]
        for episode, result in self._call(calls):
            step = environments.as_step(result)
            episode.results = turn("user", step.observation)
            episode.env_reward += step.reward
            episode.n_answered += 1
            if step.is_last:
                episode.end("finished")

    def _read_results(self, episode: Episode) -> None:
        """They are read whole or not at all, and must leave room for a token of the model's."""
        room = len(episode.noise) - len(episode.tokens) - 1
        n_characters = sum(len(result["content"]) for result in episode.results)
        if n_characters <= room * self._longest_token:  # Tokenizing a huge result would take long.
            results = [result | {"content": _encodable(result["content"])} for result in episode.results]
            try:
                tokens = self._encoder.between(episode.prompt, episode.messages, results, episode.tokens[-1])
            except DatasetError as error:
                episode.end("invalid_call", f"The conversation cannot go on from this turn, in {error}")
                return
            if len(tokens) <= room:
                episode.messages, episode.results = episode.messages + results, []
                episode.add(tokens, are_own=False)
                return
        episode.end("out_of_tokens", f"max_completion_length has no room for a result of {n_characters:,} characters.")

    def _conclude(self, episodes: Sequence[Episode], envs: Environments) -> None:
        """An episode is left unscored if `get_reward` gives None."""
        asked = [episode for episode in episodes if episode.tokens and envs.has_final_reward]
        answers = dict(self._call([(episode, "The env's get_reward", episode.env.get_reward) for episode in asked]))
        for episode in asked:
            reward = answers.get(episode)
            episode.env_reward += math.nan if reward is None else environments.as_reward("get_reward", reward)
            episode.forfeits = episode not in answers
        for episode in episodes:
            if envs.steps and episode.tokens and not math.isnan(episode.env_reward):
                has_stalled = episode.ending == "out_of_tokens" and episode.env_reward <= 0
                episode.forfeits = has_stalled or episode.ending in FAILURES
            if episode.has_broken_env:
                envs.discard(episode.env)

    def _call(self, calls: Sequence[tuple[Episode, str, Callable[[], Any]]]) -> list[tuple[Episode, Any]]:
        """The results of the calls that worked. Each call comes with its name, and one that fails ends its episode."""
        results, worked = call_all([call for *_, call in calls], self.config.tool_timeout), []
        for (episode, name, _), result in zip(calls, results, strict=True):
            if isinstance(result, Failure):
                episode.end(result.kind, f"{name} {result.problem}")
                episode.has_broken_env = True
            else:
                worked.append((episode, result))
        return worked


def draws(seed: list[int], n_groups: int, group_size: int, length: int) -> tuple[np.ndarray, list[int]]:
    """Each episode's noise, and each group's seed for its envs, so that a group's episodes have the same task."""
    noise = np.random.default_rng(seed).random((n_groups * group_size, length), np.float32)
    return noise, np.random.default_rng([*seed, 1]).integers(2**31, size=n_groups).tolist()


def _live(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.ending is None]


def _opening(row: Row, observation: str) -> Messages:
    """As in TRL, the first observation is added to the end of the user's turn."""
    prompt = row.text_or_messages("prompt") if row.has("prompt") else ""
    messages = turn("user", prompt) if isinstance(prompt, str) else prompt
    if messages[-1]["role"] != "user":
        return messages + turn("user", observation)
    return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + observation}]


def _encodable(text: str) -> str:
    """Tokenizers refuse half of a surrogate pair, which JSON can spell."""
    return text.encode(errors="replace").decode()
