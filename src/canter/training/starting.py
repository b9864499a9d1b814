"""Making a new run."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import canter
from canter.algorithms import Algorithm
from canter.algorithms.multi_agent.sided import lineup_of
from canter.algorithms.pace import least_timesteps, pace_keys
from canter.algorithms.registry import ALGORITHMS, check_sources
from canter.data.loading import as_dataset
from canter.data.schema import check_fits_an_env
from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource
from canter.errors import EnvError, InvalidHyperparameter
from canter.runs.progress import say
from canter.steps import Spec
from canter.training.checkpoint.file import Header
from canter.training.checkpoint.spec import spec_fields
from canter.training.configuring import configured_for, inferred_keys
from canter.training.device_choice import Work, device_for_new
from canter.training.held_out import SPLIT_SEED
from canter.training.offline_start import offline_spec, spaces_taken
from canter.training.replay.choice import Placement
from canter.training.run import Run, new_learner
from canter.training.simulator_device import device_beside
from canter.training.teaching.teacher import Teacher
from canter.training.trained_on import marks_or_own
from canter.training.value_units import with_gamma_for
from canter.training.warm_start.frozen import FrozenTeams
from canter.training.warm_start.source import WarmStart
from canter.training.warm_start.taking import take_over


@dataclasses.dataclass(frozen=True, kw_only=True)
class Start:
    """A Trainer's arguments, read and checked. `config` is in Canter's keys, and `budget` was its `total_timesteps`."""

    algorithm: Any
    config: Mapping[str, Any]
    preset: bool
    budget: int | None
    source: EnvSource | None
    setup: EnvSetup
    dataset: Any
    seed: int
    warm: WarmStart | None
    teacher: Teacher | None
    device: Any
    loop: str
    n_workers: int
    ray_address: str | None

    def run(self, online: bool) -> Run:
        """The phase that it starts in settles its config and its spaces."""
        device = "cpu" if self.n_workers else self.device
        configured = configured_for(self.algorithm, self.config, self.source, self.preset, device, online)
        run = self._run_of(configured, online)
        run.record.preset &= self.preset
        run.use_workers(self.n_workers, self.ray_address)
        chosen = {*self.config, *(pace_keys(configured) if isinstance(self.algorithm, Algorithm) else ())}
        run.record.budget, run.record.inferred_keys = self.budget, inferred_keys(configured, chosen, self.source)
        if self.source and self.dataset is not None and run.learner.algorithm.data().learns_online:
            run.remake = self.run
        return run

    def _run_of(self, algorithm: Algorithm, online: bool) -> Run:
        source, warm, teacher = self.source, self.warm, self.teacher
        check_sources(algorithm, source is not None, self.dataset is not None)
        device = device_beside(source.device if source else None, self.device)
        dataset: Any = None if self.dataset is None else as_dataset(self.dataset, warm.header.schema if warm else None)
        if dataset and algorithm.frame_stack > 1:
            raise InvalidHyperparameter("frame_stack stacks an env's observations, not a dataset's. Leave it out.")
        if dataset and source and source.config:
            raise EnvError(
                "The env has a normalizing wrapper, and nothing says whether the dataset holds values from before it "
                "or after. Remove the wrapper, and give a dataset of raw values."
            )
        online = online and algorithm.data().learns_online
        if source and online:
            spec = source.spec_for(algorithm.normalize_obs)
        else:
            spec = offline_spec(dataset, algorithm, source, warm.spec if warm else None)
        algorithm = (with_gamma_for(dataset, algorithm) if dataset else algorithm).sized_for(spec)
        spec = warm.spec_for(spec, algorithm) if warm else spec
        if teacher and source:
            teacher.check_env(algorithm, source)
        frozen, loop = (
            FrozenTeams(algorithm, spec, warm),
            _loop_for(algorithm, spec, "host" if self.n_workers else self.loop),
        )
        placement = Placement.of(algorithm, source, loop)
        choose = functools.partial(device_for_new, device, work=Work.of(source, loop, online))
        learner = new_learner(algorithm, spec, choose, placement, warm.origin if warm else None, teacher)
        record = Header(
            canter_version=canter.__version__,
            algorithm=algorithm.name,
            own_algorithm=type(algorithm) not in ALGORITHMS.values(),
            **spec_fields(spec),
            spaces_from_dataset=not (source and online),
            seed=self.seed,
            split_seed=SPLIT_SEED,
            preset=online,
            least_timesteps=least_timesteps(algorithm) if online else 0,
            online=online,
            first_returns=None if dataset or getattr(algorithm, "teacher_share", None) else [],
            teacher=teacher.origin if teacher else None,
            teacher_header=teacher.header if teacher else None,
            opposed=[] if spec.team else None,
            host_replay=learner.store.is_on_host,
            frame_stack=placement.frame_stack if learner.store.is_on_host else 1,
        )
        record.schema = (dataset.schema if dataset else warm.header.schema if warm else None) or record.schema
        if source:
            check_fits_an_env(record.schema)
        run = Run(record, learner)
        run.envs.use(self.setup)
        if source:
            run.attach(source, loop)
        run.envs.name_evaluation_env()
        run.trained_on = warm.trained_on if warm else []
        if warm and dataset:
            run.trained_on = marks_or_own(warm.trained_on, warm.header, warm.algorithm, dataset, dataset.for_env(spec))
        if dataset:
            run.first_scaling = learner.rule.scaling_of(run.hold(dataset), algorithm)
        if source and not online and not warm and (notice := spaces_taken(dataset, spec, source)):
            say(notice)
        if record.online and source:
            run.saver.open_replay()  # What cannot fit is refused now.
        learner.initialize(self.seed, run.first_scaling, ahead=True)
        if warm:
            run.warm, record.init_from = warm, take_over(warm, learner, record)
        run.frozen = frozen
        frozen.put_in(learner)
        return run


def _loop_for(algorithm: Algorithm, spec: Spec, loop: str) -> str:
    lineup = lineup_of(algorithm, spec)
    if lineup and lineup.scripted and loop == "compiled":
        raise InvalidHyperparameter("A random or scripted team is played from Python, so loop cannot be 'compiled'.")
    return "host" if lineup and lineup.scripted else loop
