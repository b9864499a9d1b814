"""A run: a learner, its env and its counters. All that a checkpoint holds, and nothing of how it is driven."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import canter
from canter.algorithms import Algorithm
from canter.algorithms.registry import ALGORITHMS, algorithm_class, algorithm_named, check_fit, preset_timesteps
from canter.envs.by_name import names_code
from canter.envs.source import EnvSource
from canter.errors import CheckpointError, DimensionMismatch, EnvError, InvalidHyperparameter, RlError
from canter.runs.config import as_plain, check_keys, field_kinds, holds_own_code, own_keys
from canter.runs.schedule import Schedule
from canter.spaces import space_from_json, space_to_json
from canter.steps import Spec
from canter.training.checkpoint import Header, Tensors, open_checkpoint, write_checkpoint
from canter.training.compiled_loop import CompiledLoop
from canter.training.compiling import find_device, use_persistent_cache
from canter.training.episodes import EpisodeLog
from canter.training.host_loop import HostLoop
from canter.training.host_replay import HostReplay, device_replay_limit
from canter.training.learner import Learner
from canter.training.saved_state import learner_tensors, restore_learner


class Run:
    def __init__(
        self, algorithm: Algorithm, spec: Spec, seed: int, device: Any, replay_limit: float, frames: int
    ) -> None:
        check_fit(algorithm, spec)
        use_persistent_cache()
        self.learner, self.seed = Learner(algorithm, spec, find_device(device), replay_limit), seed
        self._host_replay = HostReplay(self.learner, frames) if self.learner.replay_is_on_host else None
        self.episodes, self.seconds, self.target_timesteps = EpisodeLog(), 0.0, 0
        self.env_name, self.loop_name = "", "host"
        self.env_id: str | None = None
        self.budget: int | None = None
        self.open_loop: CompiledLoop | HostLoop | None = None
        self._source: EnvSource | None = None
        self._saved_envs: Tensors = {}
        self._lacks_replay = False

    @classmethod
    def start(cls, algorithm: Algorithm, source: EnvSource, seed: int, device: Any, loop: str) -> "Run":
        replay_limit = device_replay_limit(algorithm, source, loop)
        run = cls(algorithm, source.spec, seed, device, replay_limit, source.frame_stack)
        run._attach(source, loop)
        if run._host_replay:
            run._host_replay.open(seed)
        run.learner.initialize(seed)
        return run

    @classmethod
    def load(cls, path: Path, env: Any, algorithm: Any, config: Mapping[str, Any], device: Any) -> "Run":
        header, tensors, read_replay = open_checkpoint(path)
        configured = _retuned(_stored_algorithm(header, algorithm, config), config)
        try:
            spaces = space_from_json(header.observation_space), space_from_json(header.action_space)
            spec = Spec(*spaces, header.mask_in_info)
        except (KeyError, TypeError, ValueError, AssertionError) as error:
            raise CheckpointError(f"{path} holds a space that cannot be read: {error!r}") from error
        run = cls(configured, spec, header.seed, device, 0 if header.host_replay else math.inf, header.frame_stack)
        run._lacks_replay = restore_learner(run.learner, tensors)
        if run._host_replay:
            run._host_replay.saved, run._lacks_replay = read_replay, read_replay is None
        run.learner.iterations, run.episodes = header.iterations, EpisodeLog(header.episodes, header.recent_episodes)
        run.seconds, run.target_timesteps = header.seconds, header.target_timesteps
        run.env_name, run.loop_name, run.budget = header.env_name, header.loop, header.budget
        run.env_id = None if names_code(header.env_id or "") else header.env_id
        if env is not None:
            source = run.source_for(env)
            run._attach(source, "host" if header.loop == "host" else "auto")
        if run.env_name == header.env_name:
            run._saved_envs = {name: tensor for name, tensor in tensors.items() if name.startswith("envs.")}
        return run

    @property
    def default_timesteps(self) -> int:
        return self.budget or preset_timesteps(self.learner.algorithm.name, self.env_name)

    @property
    def has_builtin_algorithm(self) -> bool:
        return type(self.learner.algorithm) in ALGORITHMS.values()

    @property
    def source(self) -> EnvSource:
        """A loaded run makes its env only when it is needed, so that `predict` works without one."""
        if self._source is None:
            if self.env_id is None:
                raise EnvError(
                    f"This run was trained on your own env ({self.env_name}), which a checkpoint does not hold. "
                    "Pass it again: env= in Python, or --env on the command line."
                )
            self._attach(self.source_for(self.env_id), self.loop_name)
        assert self._source
        return self._source

    def source_for(self, env: Any) -> EnvSource:
        source = EnvSource(env, self.learner.spec.mask_in_info)
        for name in ("observation_space", "action_space"):
            found, needed = getattr(source.spec, name), getattr(self.learner.spec, name)
            if space_to_json(found) != space_to_json(needed):
                source.close()
                raise DimensionMismatch(f"The env's {name} is {found}, but the policy was made for {needed}.")
        return source

    def loop(self, env_workers: int | None) -> CompiledLoop | HostLoop:
        if self.open_loop:
            return self.open_loop
        learner, source = self.learner, self.source
        if source.fixed_n_envs not in (None, learner.algorithm.n_envs):
            raise InvalidHyperparameter(
                f"This run trains on n_envs={learner.algorithm.n_envs}, but the env object holds "
                f"{source.fixed_n_envs}. Pass an id, or a function that makes one env."
            )
        if self._lacks_replay:
            warnings.warn("The checkpoint holds no replay, so training goes on with an empty one.", stacklevel=4)
            self._lacks_replay = False
        if self._host_replay:
            self._host_replay.open(self.seed)
        if self.loop_name == "compiled":
            assert source.jax_env
            self.open_loop = CompiledLoop(learner, source.jax_env, self.episodes, self.seed, self._saved_envs)
        else:
            self.open_loop = HostLoop(learner, source, self.episodes, self.seed, env_workers, self._host_replay)
        self._saved_envs = {}
        return self.open_loop

    def close_loop(self) -> None:
        loop, self.open_loop = self.open_loop, None
        if loop:
            self._saved_envs = loop.tensors()
            loop.close()

    def close(self) -> None:
        self.close_loop()
        if self._source:
            self._source.close()

    def save(self, path: Path, max_replay_bytes: float, score: float | None = None) -> None:
        learner, algorithm = self.learner, self.learner.algorithm
        header = Header(
            canter_version=canter.__version__,
            algorithm=algorithm.name,
            own_algorithm=not self.has_builtin_algorithm,
            config=as_plain(algorithm),
            env_name=self.env_name,
            env_id=self.env_id,
            loop=self.loop_name,
            observation_space=space_to_json(learner.spec.observation_space),
            action_space=space_to_json(learner.spec.action_space),
            mask_in_info=learner.spec.mask_in_info,
            seed=self.seed,
            iterations=learner.iterations,
            target_timesteps=self.target_timesteps,
            budget=self.budget,
            seconds=self.seconds,
            episodes=self.episodes.count,
            recent_episodes=list(self.episodes.recent),
            score=score,
            host_replay=self._host_replay is not None,
            frame_stack=self._host_replay.frame_stack if self._host_replay else 1,
        )
        envs = self.open_loop.tensors() if self.open_loop else self._saved_envs
        replay = self._host_replay.tensors(max_replay_bytes) if self._host_replay else {}
        write_checkpoint(path, header, learner_tensors(learner, max_replay_bytes) | envs | replay)

    def _attach(self, source: EnvSource, loop: str) -> None:
        if loop == "compiled" and source.jax_env is None:
            raise InvalidHyperparameter(
                f"loop='compiled' needs a JaxEnv, or an id with a JAX twin; {source.name} is neither. Use loop='auto'."
            )
        self._source, self.env_name, self.env_id = source, source.name, source.id
        self.loop_name = "compiled" if source.jax_env and loop != "host" and not self._host_replay else "host"


def _retuned(algorithm: Algorithm, config: Mapping[str, Any]) -> Algorithm:
    """Other keys decide shapes or how steps are counted, and so must stay as they were."""
    check_keys(config, field_kinds(type(algorithm)), algorithm.name)
    retuned = dataclasses.replace(algorithm, **config)
    for key in config:
        before, after = getattr(algorithm, key), getattr(retuned, key)
        if (
            before != after
            and key != "schedule_steps"
            and not any(isinstance(x, float | Schedule) for x in (before, after))
        ):
            raise InvalidHyperparameter(f"{key} cannot change on a resume; real-valued keys and schedule_steps can.")
    return retuned


def _stored_algorithm(header: Header, given: Any, config: Mapping[str, Any]) -> Algorithm:
    """The stored config, on the built-in class of the stored name or on the user's own."""
    if given is None and header.own_algorithm:
        raise CheckpointError(f"This run used your own algorithm ({header.algorithm}). Pass it again as algorithm=.")
    try:
        cls = algorithm_named(header.algorithm) if given is None else algorithm_class(given)
        if cls.name != header.algorithm:
            raise InvalidHyperparameter(f"it was made by {header.algorithm}, not {cls.name}.")
        check_keys(header.config, field_kinds(cls), cls.name)
        own = own_keys(header.config)
        keys = {key: value for key, value in header.config.items() if key not in own}
        keys |= {key: config[key] for key in own if key in config}
        rebuilt = dataclasses.replace(given, **keys) if isinstance(given, Algorithm) else cls(**keys)
        for key in (key for key in own if not holds_own_code(rebuilt, key)):
            raise InvalidHyperparameter(
                f"its {key} was your own ({header.config[key]['own']}), which a checkpoint does not hold. "
                f"Pass it again: config={{{key!r}: ...}}."
            )
        return rebuilt
    except RlError as error:
        raise CheckpointError(f"The checkpoint's algorithm cannot be rebuilt: {error}") from error
