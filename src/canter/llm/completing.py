"""Generating completions with a trained model, with tools or in a text env, exactly as GRPO does in training."""

import os
import reprlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from canter.config.kinds import Seed, parse
from canter.errors import DatasetError
from canter.llm.config import CONFIGS, GRPOConfig
from canter.llm.encoding import Encoder
from canter.llm.environments import EnvironmentFactory
from canter.llm.episodes import Player, Sampling, World, draws
from canter.llm.learner import in_batches
from canter.llm.loading import load_tokenizer, name_of
from canter.llm.policy import Policy
from canter.llm.processes import Processes
from canter.llm.rows import Data, read_rows
from canter.llm.tools import Tool
from canter.runs.folder import RunFolder
from canter.runs.samples import Sample

_KEYS_OF_EPISODES = ("max_completion_length", "max_turns", "tool_timeout", "temperature", "top_p")


def complete(
    model: Any,
    prompts: Data,
    config: Mapping[str, Any] | None = None,
    seed: int = 0,
    *,
    tools: Sequence[Tool] | None = None,
    environment_factory: EnvironmentFactory | None = None,
    deterministic: bool = True,
    tokenizer: Any = None,
    device: Any = None,
) -> list[Sample]:
    """Generates one completion for each prompt, running tool calls or a text env as `GRPOTrainer` does.

    Args:
        model: A hub name, a model object such as `trainer.model`, or the folder of a model, an adapter or a run.
        prompts: A list of strings, a list of conversations (each a list of messages), or a dataset with a `prompt`
            column in any form that the trainers take.
        config: GRPO's config keys, of which `chat`, the length limits, `max_turns`, `tool_timeout` and the keys for
            sampling matter here. If `model` is a run folder, they override that run's `chat`, and a GRPO run's
            `max_completion_length`, `max_turns`, `tool_timeout`, `temperature` and `top_p`.
        seed: The seed for sampling and for the envs.
        tools: Functions that the model may call, as for `GRPOTrainer`.
        environment_factory: A text env's class, or a function that returns a new env, as for `GRPOTrainer`.
        deterministic: Whether to decode greedily. False samples with `temperature` and `top_p`.
        tokenizer: A tokenizer, or its hub name or folder. None loads the model's own.
        device: "cpu", "cuda", "cuda:N" or "mps". None takes the first available of cuda, mps and cpu.

    Returns:
        A result for each prompt, with the attributes `prompt`, `completion`, `error` and `reward`. `completion` is a
        string, or with tools or an env the list of messages after the prompt, ending with the model's last. `error`
        says what ended the episode early, and `reward` is the env's total reward. Each is None if there is none.
    """
    if isinstance(prompts, str) and not os.path.isfile(prompts):  # noqa: PTH113  # Path raises on a long text.
        raise DatasetError(f"There is no file {reprlib.repr(prompts)}. If it is a prompt, put it in a list.")
    if isinstance(prompts, list | tuple):
        if any(isinstance(x, Mapping) and "role" in x and "prompt" not in x for x in prompts):
            raise DatasetError("prompts holds messages. Put a single conversation in a list of its own.")
        prompts = [x if isinstance(x, Mapping) else {"prompt": x} for x in prompts]
    keys = GRPOConfig.of({} if config is None else config, _keys_of_run(model))
    keys = keys.settled(1, 1).at(0, 1)  # Schedules give their start.
    seed = parse("seed", seed, Seed)
    rows = read_rows(prompts, "prompts")
    world = World(tools, environment_factory, keys.tool_timeout)
    world.admit(rows)
    policy = Policy(model, load_tokenizer(tokenizer, model), keys, Processes(device).device)
    encoder = Encoder(policy.tokenizer, keys, policy.context, datetime.now(), policy.end_tokens)
    policy.stop_at(encoder.end_tokens)
    player = Player(policy, encoder, world, keys)
    encoded, samples = player.prompts(rows), []
    noise, env_seeds = draws([seed, 2], len(rows), 1, keys.max_completion_length)
    for part in in_batches(range(len(rows)), keys.generation_batch_size):
        given = [encoded[index] for index in part], noise[list(part)], [env_seeds[index] for index in part]
        for episode in player.play(*given, Sampling() if deterministic else Sampling(keys.temperature, keys.top_p)):
            samples.append(sample := episode.sample(world.has_turns))
            sample.reward = episode.env_reward if world.envs and world.envs.pays else None
    return samples


def _keys_of_run(model: Any) -> dict[str, Any]:
    """The config keys for generation that a run stored, if `model` is a run folder or a model folder inside one."""
    if not isinstance(model, str | os.PathLike):
        return {}
    path = Path(name_of(model))
    while path.name in ("model", "adapter", "best") and not RunFolder(path).facts():
        path = path.parent
    if not (facts := RunFolder(path).facts()) or facts.algorithm not in CONFIGS:
        return {}
    wanted = ("chat", *_KEYS_OF_EPISODES) if facts.algorithm == "grpo" else ("chat",)
    return {key: value for key, value in RunFolder(path).read_description()[1].items() if key in wanted}
