"""A run: its record, which is the checkpoint's header, and the live things that go with it."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import msgspec

import canter
from canter.algorithms import Algorithm
from canter.algorithms.registry import check_fit, preset_for
from canter.config.kinds import as_plain
from canter.data.dataset import Dataset, as_first_released, fingerprint
from canter.envs.by_name import trusted_id
from canter.envs.source import EnvSource
from canter.errors import DatasetError, InvalidHyperparameter
from canter.estimation.estimator import dataset_refusal
from canter.estimation.marks import Marks
from canter.runs.horizon import horizon_for, outgrows
from canter.runs.progress import say
from canter.runs.tensor_file import Tensors
from canter.steps import Spec
from canter.training.backend import find_device, first_of, offers_accelerator, use_persistent_cache
from canter.training.best_weights import BestWeights
from canter.training.checkpoint.algorithm import retuned, stored_algorithm
from canter.training.checkpoint.earlier import EarlierPolicy
from canter.training.checkpoint.file import CHECKPOINT_FILE, Header
from canter.training.checkpoint.origin import Origin
from canter.training.checkpoint.replay import SavedReplay
from canter.training.checkpoint.saver import Saver
from canter.training.checkpoint.state import learner_tensors, restore_learner
from canter.training.diagnosis import Diagnosis
from canter.training.episodes import EpisodeLog
from canter.training.executables import make_room
from canter.training.held_out import HeldOut
from canter.training.learner import Learner, rule_for
from canter.training.loops.choice import choose_loop
from canter.training.loops.loop import Loop
from canter.training.normalization import Scaling
from canter.training.offline_start import ENVS_SPACES, lacking_actions
from canter.training.opposition import Opposition
from canter.training.ray.cluster import check_ray
from canter.training.ray.loop import Plan
from canter.training.replay.choice import Placement
from canter.training.replay.dataset import DatasetArrays
from canter.training.run_envs import RunEnvs, env_label, is_same_env
from canter.training.teaching.teacher import Teacher
from canter.training.trained_on import marks_as_tensors, marks_in
from canter.training.warm_start.frozen import FrozenTeams
from canter.training.warm_start.source import WarmStart
from canter.training.warm_start.taking import take_over
from canter.training.widening import can_widen, widened


class Run:
    """A run's stored record, together with its learner, envs and loops.

    The config, the counters and the episodes in `record` are brought up to date only in a `snapshot`.
    """

    def __init__(self, record: Header, learner: Learner, saved_replay: SavedReplay | None = None) -> None:
        self.record, self.learner = record, learner
        if offers_accelerator(None):
            record.on_accelerator = offers_accelerator(first_of(learner.device))
        self.envs = RunEnvs(record, learner)
        self.episodes = EpisodeLog(record.episodes, record.recent_episodes, record.first_returns, record.recent_infos)
        self.diagnosis, self.opposition = Diagnosis(), Opposition()
        self.frozen: FrozenTeams | None = None
        self.saver, self.earlier = Saver(learner, record.seed, saved_replay), EarlierPolicy()
        self.best = BestWeights(learner, record)
        self.held_out: HeldOut | None = None
        self.trained_on: list[Marks] = []
        self.saved_envs: Callable[[], Tensors] = dict
        self.ray_address: str | None = None
        self.loops: dict[bool, Loop] = {}
        """Those that are open, by whether they are online."""
        self.first_scaling: Scaling | None = None
        self.warm: WarmStart | None = None
        self.remake: Callable[[bool], Run] | None = None
        """Until it first trains, a run that may start in either phase can be made anew for the other."""
        self._dropped_replay = ""
        self._to_widen: Dataset | None = None

    def clone(self, algorithm: Algorithm, seed: int, checkpoint: Path | None = None) -> "Run":
        """A run like this one but for its seed and float hyperparameters, at no cost in tracing.

        It is new, as this one must then be, or else that of `checkpoint`. The two share their env's source and dataset.
        """
        if checkpoint:
            run = self.restore(checkpoint, algorithm, {}, lambda _, configured: self.learner.clone(configured))
        else:
            run = Run(msgspec.structs.replace(self.record, seed=seed), self.learner.clone(algorithm))
            run.learner.initialize(seed, self.first_scaling, ahead=False)
            if self.warm:
                run.record.init_from = take_over(self.warm, run.learner, run.record)
            if self.frozen:
                self.frozen.put_in(run.learner)
        run.envs, run.held_out = self.envs, self.held_out
        run.trained_on, run._to_widen = self.trained_on, self._to_widen
        return run

    def starting(self, online: bool) -> "Run":
        """The run to train in that phase: this one, unless it is new and was made for the other."""
        run = self.remake(online) if self.remake and online != self.record.online else self
        run.remake = None
        return run

    @classmethod
    def restore(
        cls, path: Path, algorithm: Any, config: Mapping[str, Any], make: Callable[[Header, Algorithm], Learner]
    ) -> "Run":
        """The reverse of `snapshot`, into the learner that `make` gives."""
        record, tensors, check = CHECKPOINT_FILE.open(path)
        learner = make(record, configured := retuned(stored_algorithm(record, algorithm, config), config))
        restore_learner(learner, tensors)
        learner.iterations, learner.updates = record.iterations, record.updates
        if "schedule_steps" in config:
            record.horizon = record.first_horizon = None
        learner.configure(configured, record.horizon)
        replay, envs = (
            {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}
            for prefixes in (("replay.", "host_replay."), "envs.")
        )
        saved = SavedReplay(replay, check, record.replay_rings, path.absolute().parent) if replay else None
        record.env_id = trusted_id(record.env_id)
        record = msgspec.structs.replace(record, score=None, score_env=None, replay_rings={})
        run = cls(record, learner, saved)
        run.saved_envs = envs.copy
        run.best.restore(tensors)
        run.trained_on = marks_in(tensors)
        if {"schedule_steps", "learning_rate"} & {*config} and record.target_timesteps > learner.num_timesteps:
            run.plan(record.target_timesteps - learner.num_timesteps)
        return run

    def snapshot(self) -> tuple[Header, Tensors]:
        """The header and tensors of a checkpoint without replay, as views that are valid until the run next trains.

        Raises if the state has diverged.
        """
        learner, header = self.learner, copy.copy(self.record)
        header.canter_version, header.config = canter.__version__, as_plain(learner.algorithm)
        header.iterations, header.updates = learner.iterations, learner.updates
        header.episodes, header.recent_episodes = self.episodes.count, list(self.episodes.recent)
        header.recent_infos = list(self.episodes.infos) if any(self.episodes.infos) else []
        header.first_returns = copy.copy(self.episodes.first)
        envs = self.loops[True].tensors() if True in self.loops else self.saved_envs()
        return header, learner_tensors(learner) | self.best.tensors() | marks_as_tensors(self.trained_on) | envs

    @property
    def budget(self) -> int | None:
        """The config's `total_timesteps`, or the preset's if that suits the number of envs."""
        record = self.record
        preset = {} if record.env_variant or not record.preset else preset_for(record.algorithm, record.env_name)
        steps = preset.get("total_timesteps")
        return record.budget or (steps if steps and steps >= record.least_timesteps else None)

    @property
    def default_timesteps(self) -> int:
        return self.budget or max(self.learner.algorithm.usual_steps, self.record.least_timesteps)

    @property
    def stride(self) -> int:
        """The steps in one iteration of the current phase."""
        return self.learner.rule.steps_per_iteration if self.record.online else 1

    @property
    def has_env(self) -> bool:
        return bool(self.envs.training or self.record.env_id or self.envs.setup.eval_env is not None)

    @property
    def source(self) -> EnvSource:
        """A loaded run makes its env only when it is needed, so that `predict` works without one."""
        if self.envs.training is None:
            self.attach(self.envs.as_stored(), "host" if self.record.loop == "host" else "auto")
        assert self.envs.training
        return self.envs.training

    def enter(self, online: bool) -> None:
        """Switch to online or offline training, or raise if the run lacks what that needs."""
        record, dataset = self.record, self.learner.dataset
        if online:
            check_learns_online(self.learner.algorithm)
        if dataset is None and record.dataset:
            raise DatasetError(
                f"This run was trained on a dataset ({record.dataset}), which a checkpoint does not hold. "
                "Pass it again: dataset= in Python, or --dataset on the command line."
            )
        if not online and dataset is None:
            raise InvalidHyperparameter("online is false, but this run has no dataset.")
        if online and record.on_cluster and self.ray_address is None:
            raise InvalidHyperparameter(
                f"This run's {record.n_workers} actors were on a Ray cluster, whose address a checkpoint does not "
                "hold. Pass ray_address again, or n_workers to go on without it."
            )
        source = self.source if online else None
        goes_online = source and record.spaces_from_dataset and not self.learner.iterations
        if source and goes_online and (lacking := lacking_actions(self.learner.spec, source)):
            if self._to_widen is None or not can_widen(self.learner, self._to_widen, source):
                raise InvalidHyperparameter(
                    f"{lacking} Online it could never try the others. Train it in the env's spaces: {ENVS_SPACES}."
                )
            self.learner = learner = widened(self.learner, self._to_widen, source, record)
            self.saver, self.best, self.loops = Saver(learner, record.seed), BestWeights(learner, record), {}
            say(f"{lacking} It goes on from the same policy, with all of those.")
        self._to_widen = None if online else self._to_widen
        record.online = online

    def notices(self) -> list[str]:
        """What to say as a run with an env begins offline, while it costs nothing to start again."""
        learner, source = self.learner, self.envs.training
        if learner.num_timesteps or self.record.online or not source or not self.held_out:
            return []
        lacking = learner.algorithm.data().learns_online and lacking_actions(learner.spec, source)
        lacking = not (lacking and self._to_widen and can_widen(learner, self._to_widen, source)) and lacking
        found = [self.held_out.percent and self.held_out.absence, lacking and f"{lacking} To go online: {ENVS_SPACES}."]
        return [notice for notice in found if notice]

    def plan(self, steps: int) -> None:
        """Aim at that many more steps, and settle the horizon of schedules."""
        record, algorithm, start = self.record, self.learner.algorithm, self.learner.num_timesteps
        if not start and outgrows(as_plain(algorithm) | {"total_timesteps": record.budget}, steps):
            algorithm = dataclasses.replace(algorithm, schedule_steps=None)
        call, fixed = range(start, start + steps, self.stride), algorithm.schedule_steps
        planned = record.first_horizon = record.first_horizon or fixed or max(self.default_timesteps, call.stop)
        rate = getattr(algorithm, "learning_rate", None)
        if record.horizon and start and call.stop <= record.target_timesteps:  # The rest of a stopped call.
            record.horizon = horizon_for(call, record.horizon, planned, rate, is_fixed=True)
        elif start or fixed or self.budget:
            record.horizon = horizon_for(call, max(record.horizon or 0, planned), planned, rate, fixed is not None)
        else:  # With no budget, this call is the whole run until another shows that it was a part.
            record.horizon = steps
        record.target_timesteps = start + len(call) * self.stride
        self.learner.configure(algorithm, record.horizon)

    def start_anew(self) -> None:
        """Become a new run from these weights. Only an id shows that the env's own state still holds."""
        self.record.first_step, self.episodes = self.learner.num_timesteps, EpisodeLog()
        self.best.forget()
        if source := self.envs.training:
            self.record.env_variant, self.record.env_bare_variant = source.variant, source.bare_variant
        if self.record.env_id is None:
            self.saved_envs = dict

    def use_workers(self, n_workers: int, ray_address: str | None) -> None:
        """Have Ray actors step the envs. What stands in their way is found now, before anything starts."""
        if n_workers or ray_address is not None:
            check_ray(n_workers, ray_address)
            Plan.of(self.learner.algorithm, n_workers)
            if self.envs.training:
                self.envs.training.recipe()
            self.record.loop, self.saved_envs = "host", dict
        self.record.n_workers, self.record.on_cluster = n_workers, ray_address is not None
        self.ray_address = ray_address

    def loop(self, env_workers: int | None = None) -> Loop:
        """The training loop of the current phase, online or offline."""
        if (online := self.record.online) not in self.loops:
            if online and self._dropped_replay:
                say(self._dropped_replay)
                self._dropped_replay = ""
            make_room()
            self.episodes.info_keys = self.envs.setup.info_keys
            self.loops[online] = choose_loop(self, env_workers)
        return self.loops[online]

    def close_loop(self) -> None:
        if loop := self.loops.pop(True, None):
            try:
                self.saved_envs = loop.tensors().copy
            finally:
                loop.close()

    def close(self) -> None:
        self.close_loop()
        self.envs.close()

    def hold(self, dataset: Dataset) -> DatasetArrays:
        learner, record = self.learner, self.record
        if jax.tree.leaves(learner.rule.step_shapes.extras):
            raise InvalidHyperparameter(
                f"{record.algorithm} learns from what its policy noted as it acted, which no dataset holds."
            )
        record.asked_ends |= record.dataset != dataset.name  # All that 0.1.0's checkpoints have of it is its name.
        dataset = dataset if record.asked_ends else as_first_released(dataset)
        fitted = dataset.for_env(learner.spec)
        arrays = DatasetArrays.of(fitted, learner.algorithm, learner.spec, record.split_seed)
        self.held_out = HeldOut.of(fitted, arrays, learner.algorithm, self.trained_on)
        learner.hold(arrays)
        if not dataset_refusal(fitted):
            marks = Marks.of(fitted, self.held_out.percent, record.split_seed)
            self.trained_on = [*(x for x in self.trained_on if (x.split != marks.split).any()), marks]
        if record.spaces_from_dataset and learner.spec.action_size and not (learner.iterations or record.own_algorithm):
            self._to_widen = dataset
        before, record.dataset, record.data_fingerprint = record.data_fingerprint, dataset.name, fingerprint(dataset)
        if record.data_fingerprint != before:
            self.best.forget()
        return arrays

    def attach(self, source: EnvSource, loop: str) -> None:
        if loop == "compiled" and source.jax_env is None:
            raise InvalidHyperparameter(
                f"loop='compiled' needs a JaxEnv, or an id with a JAX port; {source.name} is neither. Use loop='auto'."
            )
        record = self.record
        # An object shows less than the function that makes it, and either may be given.
        is_same = any(is_same_env(record, source.name, variant) for variant in (source.variant, source.bare_variant))
        if not is_same and (record.env_name, record.env_bare_variant) != (source.name, source.variant):
            # Another env's state, returns and steps say nothing of this one.
            if self.saver.forget_replay():
                was, now = env_label(record.env_name, record.env_variant), env_label(source.name, source.variant)
                self._dropped_replay = f"Replay starts empty, since its steps are from {was}, and the env is now {now}."
            if record.env_name and not record.dataset:
                self.learner.forget_rewards()
            record.env_variant, record.env_bare_variant = source.variant, source.bare_variant
            self.saved_envs, self.episodes = dict, EpisodeLog(first=None if record.env_name else self.episodes.first)
        if record.env_code not in (None, source.code):  # It may be a mere repair, so the run goes on.
            self.episodes = EpisodeLog(self.episodes.count)
        if record.opposed and (not is_same or record.env_code != source.code):
            record.opposed, self.opposition = [], Opposition()
        record.env_code = source.code
        self.envs.training, record.env_name, record.env_id = source, source.name, source.id
        record.loop = "compiled" if source.jax_env and loop != "host" and not record.host_replay else "host"


def check_learns_online(algorithm: Algorithm) -> None:
    if not algorithm.data().learns_online:
        raise InvalidHyperparameter(f"{algorithm.name} learns only from a dataset. Online, use iql or calql.")


def new_learner(
    algorithm: Algorithm, spec: Spec, choose: Any, placement: Placement, origin: Origin | None, teacher: Teacher | None
) -> Learner:
    """A learner for that algorithm and those spaces.

    `choose` settles the `device` argument.
    """
    check_fit(algorithm, spec)
    use_persistent_cache()
    device = choose(algorithm, functools.partial(rule_for, algorithm, spec, placement, origin, teacher))
    return Learner(algorithm, spec, find_device(device), placement, origin, teacher)
