"""A run: a learner, its env or dataset, and its counters. What a checkpoint holds, not how it is driven."""

import copy
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax

import canter
from canter.algorithms import Algorithm, Fitted, Recorded
from canter.algorithms.registry import ALGORITHMS, check_fit, check_sources, preset_timesteps
from canter.config.kinds import as_plain
from canter.data.dataset import Dataset, fingerprint
from canter.data.fitting import holds
from canter.data.loading import as_dataset
from canter.envs.by_name import names_code
from canter.envs.jax_env import JaxEnv
from canter.envs.source import EnvSource
from canter.errors import CheckpointError, DatasetError, DimensionMismatch, EnvError, InvalidHyperparameter
from canter.spaces import space_from_json, space_to_json
from canter.steps import Spec
from canter.team import Team
from canter.training.backend import find_device, use_persistent_cache
from canter.training.checkpoint.algorithm import retuned, stored_algorithm
from canter.training.checkpoint.file import Header, Tensors, open_checkpoint, write_checkpoint
from canter.training.checkpoint.state import learner_tensors, restore_learner
from canter.training.episodes import EpisodeLog
from canter.training.learner import Learner
from canter.training.loops.compiled import CompiledLoop
from canter.training.loops.host import HostLoop
from canter.training.loops.offline import FitLoop, OfflineLoop
from canter.training.normalization import Scaling
from canter.training.ray.cluster import check_ray
from canter.training.ray.loop import Plan, RayLoop
from canter.training.replay.dataset import DatasetStore
from canter.training.replay.host import HostReplay, device_replay_limit

OnlineLoop: TypeAlias = CompiledLoop | HostLoop | RayLoop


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
        self.open_loop: OnlineLoop | None = None
        self.n_workers, self._on_cluster = 0, False
        self.ray_address: str | None = None
        self._source: EnvSource | None = None
        self.saved_envs: Tensors = {}
        self._offline_loop: OfflineLoop | FitLoop | None = None
        self.dataset_name: str | None = None
        self.data_fingerprint: str | None = None
        self._split_seed = seed
        self._first_scaling: Scaling | None = None
        self.online, self._lacks_replay, self._spaces_from_dataset = True, False, False

    @classmethod
    def start(
        cls, algorithm: Algorithm, source: EnvSource | None, dataset: Any, seed: int, device: Any, loop: str
    ) -> "Run":
        check_sources(algorithm, source is not None, dataset is not None)
        dataset = None if dataset is None else as_dataset(dataset)
        spec = source.spec if source else Spec(dataset.observation_space, dataset.action_space)
        replay_limit = device_replay_limit(algorithm, source, loop)
        run = cls(algorithm, spec, seed, device, replay_limit, source.frame_stack if source else 1)
        offline_first = algorithm.starts_offline or isinstance(run.learner.data, Recorded)
        run.online, run._spaces_from_dataset = not (dataset and offline_first), source is None
        if source:
            run._attach(source, loop)
        if dataset:
            run._first_scaling = run.learner.shapes.learning.scaling.of_dataset(run._hold(dataset), algorithm)
        if run._host_replay and run.online and source:
            run._host_replay.open(seed)
        run.learner.initialize(seed, run._first_scaling)
        return run

    def twin(self, algorithm: Algorithm, seed: int) -> "Run":
        """A run like this new one but for its seed and real-valued keys, at no cost in tracing.

        The two share their env's source, and their dataset with its held-out episodes.
        """
        run = copy.copy(self)
        run.learner, run.seed, run.episodes = self.learner.twin(algorithm), seed, EpisodeLog()
        run._host_replay = self._host_replay and HostReplay(run.learner, self._host_replay.frame_stack)
        run.learner.initialize(seed, self._first_scaling)
        return run

    @classmethod
    def load(
        cls, path: Path, env: Any, algorithm: Any, config: Mapping[str, Any], device: Any, dataset: Any = None
    ) -> "Run":
        header, tensors, read_replay = open_checkpoint(path)
        configured = retuned(stored_algorithm(header, algorithm, config), config)
        try:
            spaces = space_from_json(header.observation_space), space_from_json(header.action_space)
            spec = Spec(*spaces, header.mask_in_info, Team.from_json(header.team) if header.team else None)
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
        run.online, run.dataset_name, run.learner.updates = header.online, header.dataset, header.updates
        run._spaces_from_dataset, run._lacks_replay = (
            header.spaces_from_dataset,
            run._lacks_replay and header.iterations > 0,
        )
        run._split_seed = header.seed if header.split_seed is None else header.split_seed
        run.n_workers, run._on_cluster = header.n_workers, header.on_cluster
        run.learner.configure(configured)
        if dataset is not None:
            check_sources(configured, True, True)
            run._hold(as_dataset(dataset))
        if env is not None:
            source = run.source_for(env)
            run._attach(source, "host" if header.loop == "host" else "auto")
        if run.env_name == header.env_name:
            run.saved_envs = {name: tensor for name, tensor in tensors.items() if name.startswith("envs.")}
        return run

    @property
    def default_timesteps(self) -> int:
        return self.budget or preset_timesteps(self.learner.algorithm.name, self.env_name)

    @property
    def stride(self) -> int:
        """The steps in one iteration of the current phase."""
        return self.learner.steps_per_iteration if self.online else 1

    @property
    def subject(self) -> str:
        return self.env_name or self.dataset_name or ""

    @property
    def title(self) -> str:
        return f"{self.learner.algorithm.name} on {self.subject}"

    @property
    def can_be_stacked(self) -> bool:
        """Whether all of its training is one program, on one device."""
        compiled = self.loop_name == "compiled" if self.online else not isinstance(self.learner.algorithm, Fitted)
        return compiled and isinstance(self.learner.device, jax.Device)

    @property
    def jax_env(self) -> JaxEnv:
        assert self.source.jax_env
        return self.source.jax_env

    @property
    def has_env(self) -> bool:
        return bool(self._source or self.env_id)

    def enter(self, online: bool) -> None:
        """Take up a phase, or say what it lacks."""
        learner = self.learner
        if online:
            check_learns_online(learner.algorithm)
        if learner.dataset is None and self.dataset_name:
            raise DatasetError(
                f"This run was trained on a dataset ({self.dataset_name}), which a checkpoint does not hold. "
                "Pass it again: dataset= in Python, or --dataset on the command line."
            )
        if not online and learner.dataset is None:
            raise InvalidHyperparameter("online is false, but this run has no dataset.")
        if online and self._on_cluster and self.ray_address is None:
            raise InvalidHyperparameter(
                f"This run's {self.n_workers} actors were on a Ray cluster, whose address a checkpoint does not hold. "
                "Pass ray_address again, or n_workers to go on without it."
            )
        if online:
            self.source  # noqa: B018
        self.online = online

    def use_workers(self, n_workers: int, ray_address: str | None) -> None:
        """Have Ray actors step the envs. What stands in their way is found now, before anything starts."""
        if n_workers or ray_address is not None:
            check_ray(n_workers, ray_address)
            Plan.of(self.learner.algorithm, n_workers)
            if self._source:
                self._source.recipe()
            self.loop_name, self.saved_envs = "host", {}
        self.n_workers, self.ray_address, self._on_cluster = n_workers, ray_address, ray_address is not None

    @property
    def has_builtin_algorithm(self) -> bool:
        return type(self.learner.algorithm) in ALGORITHMS.values()

    @property
    def source(self) -> EnvSource:
        """A loaded run makes its env only when it is needed, so that `predict` works without one."""
        if self._source is None:
            if not self.env_name:
                raise EnvError(
                    "This run has a dataset and no env. Give one: env= in Python, or --env on the command line."
                )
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
            if not self._accepts(name, found, needed):
                source.close()
                raise DimensionMismatch(f"The env's {name} is {found}, but the policy was made for {needed}.")
        if (found := _team_json(source.spec)) != (needed := _team_json(self.learner.spec)):
            source.close()
            raise DimensionMismatch(f"The env's agents are {found}, but the policy was made for {needed}.")
        return source

    def loop(self, env_workers: int | None) -> OnlineLoop | OfflineLoop | FitLoop:
        if self.online:
            return self._online_loop(env_workers)
        if self._offline_loop is None:
            is_fitted = isinstance(self.learner.algorithm, Fitted)
            self._offline_loop = FitLoop(self.learner, self.seed) if is_fitted else OfflineLoop(self.learner)
        return self._offline_loop

    def _online_loop(self, env_workers: int | None) -> OnlineLoop:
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
            self.open_loop = CompiledLoop(learner, self.jax_env, self.episodes, self.seed, self.saved_envs)
        elif self.n_workers:
            workers = self.n_workers, self.ray_address
            self.open_loop = RayLoop(learner, source, self.episodes, self.seed, *workers, self._host_replay)
        else:
            self.open_loop = HostLoop(learner, source, self.episodes, self.seed, env_workers, self._host_replay)
        self.saved_envs = {}
        return self.open_loop

    def close_loop(self) -> None:
        loop, self.open_loop = self.open_loop, None
        if loop:
            self.saved_envs = loop.tensors()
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
            team=_team_json(learner.spec),
            updates=learner.updates,
            online=self.online,
            dataset=self.dataset_name,
            spaces_from_dataset=self._spaces_from_dataset,
            split_seed=None if self._split_seed == self.seed else self._split_seed,
            n_workers=self.n_workers,
            on_cluster=self._on_cluster,
        )
        envs = self.open_loop.tensors() if self.open_loop else self.saved_envs
        replay = self._host_replay.tensors(max_replay_bytes) if self._host_replay else {}
        write_checkpoint(path, header, learner_tensors(learner, max_replay_bytes) | envs | replay)

    def _accepts(self, name: str, found: Any, own: Any) -> bool:
        """A dataset shows only part of its env's spaces."""
        if not self._spaces_from_dataset:
            return space_to_json(found) == space_to_json(own)
        return holds(found, own, real_bounds=True) if name == "action_space" else holds(own, found, real_bounds=False)

    def _hold(self, dataset: Dataset) -> DatasetStore:
        learner = self.learner
        if jax.tree.leaves(learner.step_shapes.extras):
            raise InvalidHyperparameter(
                f"{learner.algorithm.name} learns from what its policy noted as it acted, which no dataset holds."
            )
        store = DatasetStore.of(dataset.for_env(learner.spec), learner.algorithm, learner.spec, self._split_seed)
        learner.hold(store)
        self.dataset_name, self.data_fingerprint = dataset.name, fingerprint(dataset)
        return store

    def _attach(self, source: EnvSource, loop: str) -> None:
        if loop == "compiled" and source.jax_env is None:
            raise InvalidHyperparameter(
                f"loop='compiled' needs a JaxEnv, or an id with a JAX twin; {source.name} is neither. Use loop='auto'."
            )
        self._source, self.env_name, self.env_id = source, source.name, source.id
        self.loop_name = "compiled" if source.jax_env and loop != "host" and not self._host_replay else "host"


def check_learns_online(algorithm: Algorithm) -> None:
    if isinstance(algorithm.data(), Recorded):
        raise InvalidHyperparameter(f"{algorithm.name} learns only from a dataset. Online, use iql or calql.")


def _team_json(spec: Spec) -> dict[str, Any] | None:
    return spec.team.to_json() if spec.team else None
