"""The Trainer: one interface for every algorithm."""

import contextlib
import copy
import dataclasses
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Self

from canter.algorithms import Algorithm
from canter.algorithms.registry import ALGORITHMS, algorithm_class, algorithm_named
from canter.config.kinds import LargeCount, Seed, as_plain, parse
from canter.config.paths import user_path
from canter.envs.setup import EnvSetup
from canter.errors import CheckpointError, InvalidHyperparameter
from canter.inference.agent import Agent
from canter.inference.evaluation import Evaluation
from canter.runs import signals
from canter.runs.callback import Callback
from canter.runs.driver import Driver
from canter.runs.folder import CHECKPOINT, RunFolder
from canter.runs.member import Steerable
from canter.runs.progress import say
from canter.runs.status import LANGUAGE_ALGORITHMS, Status, read_record, status_of
from canter.runs.trackers.tracking import Trackers, Tracking, as_trackers
from canter.training.backend import check_not_forked
from canter.training.checkpoint.file import checkpoint_path
from canter.training.configuring import given_keys, source_of, translated
from canter.training.loading import load_run
from canter.training.member import RunMember
from canter.training.offline_start import starts_online
from canter.training.options import Options
from canter.training.run import Run
from canter.training.starting import Start
from canter.training.teaching.notice import tell_of_other_env
from canter.training.teaching.teacher import Teacher, check_taught
from canter.training.warm_start.source import WarmStart

__all__ = ["ALGORITHM_STATUS", "Trainer", "algorithm_status"]

ALGORITHM_STATUS: Mapping[str, Status] = MappingProxyType(
    {name: status_of(read_record(name)) for name in (*ALGORITHMS, *LANGUAGE_ALGORITHMS)}
)
"""Each built-in algorithm's status, computed from the records that ship with Canter."""


def algorithm_status(name: str) -> Status:
    """Return whether a built-in algorithm is "validated" or "experimental".

    An algorithm is validated if its convergence records, which ship with Canter, reach every score that was set for it.

    Args:
        name: The algorithm's name, such as "ppo" or "grpo", in any case.

    Returns:
        "validated" or "experimental".

    Raises:
        InvalidHyperparameter: No built-in algorithm has that name.
    """
    return ALGORITHM_STATUS[name.lower() if name.lower() in LANGUAGE_ALGORITHMS else algorithm_named(name).name]


class Trainer(Agent, Steerable):
    """Trains an RL algorithm in an env, on a dataset, or both, and holds the resulting policy.

    Create a Trainer, call `train`, and then use the policy through `predict`, `evaluate` or `export`. A Trainer is a
    context manager: leaving a `with` block calls `close`.

    Args:
        algorithm: The name of a built-in algorithm, such as "ppo", or an `Algorithm` class or object. An object is a
            whole config, and takes no preset.
        env: The env to train in: a Gymnasium id, `"file.py:Name"`, an env, a vector env, a `JaxEnv`, or a class or
            function that makes one of those. An offline algorithm uses it for evaluation, and for `train(online=True)`.
        config: Hyperparameters that override the algorithm's defaults and the env's preset. The key `total_timesteps`
            sets the run's budget. A block of RL Zoo's hyperparameters, or a whole file of them, is accepted too.
        seed: The seed of the weights, the exploration and the envs. On a CPU, one seed gives the same result bit for
            bit in any process that has the same library versions and number of cores.
        dataset: Logged episodes to learn from: a `Dataset`, or anything that `load_dataset` takes.
        init_from: A run folder, a checkpoint file or a Trainer to fine-tune. The new run starts from its weights and
            observation statistics, with new counters, optimizers and replay buffer.
        teacher: A run folder, a checkpoint file or a Trainer whose policy the algorithm "distill" imitates.
        preset: Whether to apply the preset, the hyperparameters that Canter ships for some well-known env ids. A run
            that starts offline has no preset.
        env_kwargs: Keyword arguments for the id, class or function that makes the env.
        wrappers: Wrappers to put around each env, innermost first. Each is a function from an env to an env, or a name
            such as `"TimeLimit(50)"` or `"file.py:Name"`.
        reset_options: The `options` to pass to every `reset` of the env.
        info_keys: Keys to read from the `info` of each episode's last step, and to log as `info/KEY`. The key
            `is_success` is always read, and is logged as `success_rate`.
        eval_env: The env in which evaluations run, in any form that `env` takes. By default it is `env`.
        eval_env_kwargs: Overrides of `env_kwargs` for evaluations.
        eval_options: Overrides of `reset_options` for evaluations.
        callbacks: One `Callback` or several, which run during `train`.
        trackers: Where else to send the metrics: "mlflow", "wandb", a `Sink`, or a list of those.
        log_dir: The run folder, which receives the checkpoints, the config, the metrics and a learning curve. Without
            it nothing is written, unless a signal or a late error interrupts training.
        overwrite: Whether to replace a run that is already in `log_dir`. Only files that Canter wrote are deleted.
        progress: Whether to show progress. None shows a bar in terminals and notebooks only, and True also prints plain
            lines elsewhere.
        device: Where to train: "cpu", "gpu", "cuda", "cuda:N" or a `jax.Device`. None chooses the device that should be
            faster for this run. A list of devices, or "all", splits each batch among them.
        loop: How envs are stepped. "compiled" steps a JAX env inside the compiled program, and "host" steps the env
            from Python. "auto" is "compiled" for a JAX env or an id that has a JAX port, and otherwise "host".
        checkpoint_seconds: The time between checkpoints in `log_dir`. A checkpoint is also written when `train` ends.
        env_workers: The number of extra processes that step Python envs. None starts workers only for a slow env that
            is given as one of Gymnasium's, ALE's, PettingZoo's or Shimmy's ids, and 0 never starts any.
        n_workers: The number of Ray actors that step the envs; 0 uses no Ray. It cannot be combined with `env_workers`.
        ray_address: The `HOST:PORT` of a Ray cluster for the actors. By default they run on this machine.

    Raises:
        InvalidHyperparameter: An argument or a config key is unknown or out of range.
        EnvError: The env cannot be made or used.
        CheckpointError: `log_dir` already holds a run and `overwrite` is false.
    """

    def __init__(
        self,
        algorithm: str | Algorithm | type[Algorithm],
        env: Any = None,
        config: Mapping[str, Any] | None = None,
        seed: int = 0,
        *,
        dataset: Any = None,
        init_from: "str | Path | Trainer | None" = None,
        teacher: "str | Path | Trainer | None" = None,
        preset: bool = True,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        reset_options: Mapping[str, Any] | None = None,
        info_keys: Sequence[str] = (),
        eval_env: Any = None,
        eval_env_kwargs: Mapping[str, Any] | None = None,
        eval_options: Mapping[str, Any] | None = None,
        callbacks: Callback | Iterable[Callback] = (),
        trackers: Trackers = (),
        log_dir: str | Path | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
        device: Any = None,
        loop: Literal["auto", "compiled", "host"] = "auto",
        checkpoint_seconds: float = 60.0,
        env_workers: int | None = None,
        n_workers: int = 0,
        ray_address: str | None = None,
    ) -> None:
        setup = EnvSetup.of(locals())
        options = Options.of(callbacks, log_dir, progress, checkpoint_seconds, env_workers)
        options.tracking = Tracking(as_trackers(trackers))
        seed, loop = parse("seed", seed, Seed), parse("loop", loop, Literal["auto", "compiled", "host"])
        n_workers, ray_address = options.ray_workers(n_workers, ray_address)
        if n_workers and loop == "compiled":
            raise InvalidHyperparameter("Ray actors step envs from Python, but loop is 'compiled'. Use 'auto'.")
        cls, config = algorithm_class(algorithm), given_keys(algorithm, config, env)
        if warm := warm_start(init_from, algorithm, config):
            warm.check_outside(options.folder.path if options.folder else None)
            config = config if warm is init_from else warm.config_for(algorithm, config)
        if taught_by := read_teacher(teacher, algorithm):
            taught_by.check_outside(options.folder.path if options.folder else None)
        source = source_of(env, seed, setup, algorithm, config)
        with contextlib.ExitStack() as on_error:
            if source:
                on_error.callback(source.close)
            config = translated(algorithm, config, source)
            start = Start(
                algorithm=algorithm,
                budget=parse("total_timesteps", config.pop("total_timesteps", None), LargeCount | None),
                config=config,
                preset=parse("preset", preset, bool),
                source=source,
                setup=setup,
                dataset=dataset,
                seed=seed,
                warm=warm,
                teacher=taught_by,
                device=device,
                loop=loop,
                n_workers=n_workers,
                ray_address=ray_address,
            )
            self._adopt(run := start.run(starts_online(algorithm, dataset is not None)), options)
            self._claim(overwrite)
            on_error.pop_all()
        if warm and warm is not init_from:
            say(str(run.record.init_from))
        if taught_by is not teacher:
            tell_of_other_env(run.record)
        if not run.record.own_algorithm and self.status != "validated":
            validated = ", ".join(name for name, status in ALGORITHM_STATUS.items() if status == "validated")
            message = (
                f"{cls.name} is experimental: its defaults have not passed convergence tests. Validated: {validated}."
            )
            warnings.warn(message, stacklevel=2)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | Path,
        env: Any = None,
        algorithm: Algorithm | type[Algorithm] | None = None,
        dataset: Any = None,
        *,
        config: Mapping[str, Any] | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        wrappers: Sequence[Any] = (),
        reset_options: Mapping[str, Any] | None = None,
        info_keys: Sequence[str] = (),
        eval_env: Any = None,
        eval_env_kwargs: Mapping[str, Any] | None = None,
        eval_options: Mapping[str, Any] | None = None,
        callbacks: Callback | Iterable[Callback] = (),
        trackers: Trackers | None = None,
        log_dir: str | Path | None = None,
        overwrite: bool = False,
        progress: bool | None = None,
        device: Any = None,
        checkpoint_seconds: float = 60.0,
        env_workers: int | None = None,
        n_workers: int | None = None,
        ray_address: str | None = None,
    ) -> Self:
        """Load a saved run, to use its policy or to resume its training.

        A checkpoint holds no code and no dataset, so pass your own env, wrappers, algorithm and dataset again.
        `predict` needs neither the env nor the dataset. The env's arguments, wrappers and options are restored from the
        checkpoint, and any that you give override them.

        Args:
            path: A run folder or a checkpoint file. Further training writes to a run folder that is given here. With a
                file, it writes only to `log_dir`.
            env: The env, as for `Trainer`. It is needed unless the run's env was a registered Gymnasium or suite id.
            algorithm: Your own `Algorithm` class or object, if the run used one.
            dataset: The run's dataset, to train further on it or to call `estimate`.
            config: Hyperparameters to change. Only float hyperparameters and `schedule_steps` can change. Your own
                encoder or optimizer is passed again here.
            env_kwargs: Overrides of the stored arguments of the env, key by key.
            wrappers: Wrappers to pass again. Each replaces the stored wrapper of the same name, or one that could not
                be stored; any other is added outermost.
            reset_options: Overrides of the stored `options` for `reset`, key by key.
            info_keys: Keys of the env's `info` to log, in place of the stored ones.
            eval_env: The env in which evaluations run, in place of the stored one.
            eval_env_kwargs: Overrides of the stored arguments of the evaluation env, key by key.
            eval_options: Overrides of the stored reset options of the evaluation env, key by key.
            callbacks: One `Callback` or several. A checkpoint does not hold callbacks.
            trackers: Where else to send the metrics. None continues a run folder's MLflow or W&B run, and an empty list
                turns tracking off.
            log_dir: Another folder, in which a new run starts from the loaded state, on any env or dataset that fits
                the weights. Its step count and schedules continue from the checkpoint.
            overwrite: Whether to replace a run that is already in `log_dir`. The file being loaded is never deleted.
            progress: Whether to show progress, as for `Trainer`.
            device: Where to run, as for `Trainer`. None takes the kind of device that the run trained on, if there is
                one.
            checkpoint_seconds: The time between checkpoints in the run folder.
            env_workers: The number of extra processes that step Python envs, as for `Trainer`.
            n_workers: The number of Ray actors. None keeps the number that the run had.
            ray_address: The `HOST:PORT` of a Ray cluster. A checkpoint never holds the address.

        Returns:
            A Trainer in the saved state. Calling `train()` on it finishes the `train` call that was interrupted.

        Raises:
            CheckpointError: The checkpoint is missing, damaged or of a newer version, or it needs your own `algorithm`.
            InvalidHyperparameter: `config` changes a key that cannot change in a resumed run.
        """
        setup, file = EnvSetup.of(locals()), checkpoint_path(path)
        in_place = (
            user_path(path).is_dir()
            if log_dir is None
            else (user_path(log_dir) / CHECKPOINT).resolve() == file.resolve()
        )
        options = Options.of(callbacks, file.parent if in_place else log_dir, progress, checkpoint_seconds, env_workers)
        options.tracking = Tracking.resumed(trackers, options.folder if in_place else None)
        run = load_run(file, env, algorithm=algorithm, config=config or {}, device=device, dataset=dataset, setup=setup)
        workers = options.ray_workers(run.record.n_workers if n_workers is None else n_workers, ray_address)
        if n_workers is not None or ray_address is not None:  # Otherwise Ray is needed only once training goes on.
            run.use_workers(*workers)
        trainer = cls.__new__(cls)
        trainer._adopt(run, options)
        if options.folder and not in_place:
            run.start_anew()
            with signals.held():
                trainer._claim(overwrite, loaded=file)
                with options.folder.recording():
                    RunMember(run, options, trainer).save(options.folder)
        return trainer

    def _adopt(self, run: Run, options: Options) -> None:
        super()._adopt(run, options)
        self._member: RunMember | None = None

    def _claim(self, overwrite: bool, loaded: Path | None = None) -> None:
        if folder := self._options.folder:
            if self._run.frozen:
                self._run.frozen.check_outside(folder.path)
            describe = RunMember(self._run, self._options, self).describe
            self._options.tracking.continue_if_started_again(folder, describe)
            folder.claim(overwrite, describe(), loaded)

    def _clone(self, run: Run, log_dir: Path | None) -> Self:
        """The Trainer of a clone of this one's run. It shares what has been compiled."""
        clone = copy.copy(self)
        clone._run, clone._policies_made = run, itertools.count()
        clone._options = dataclasses.replace(self._options, folder=RunFolder(log_dir) if log_dir else None)
        clone._options.tracking = self._options.tracking.clone()
        clone._inference = copy.copy(self._inference)
        clone._inference.learner = run.learner
        return clone

    @property
    def num_timesteps(self) -> int:
        """The number of steps trained so far: env steps summed over all envs, plus offline updates."""
        return self._run.learner.num_timesteps

    @property
    def remaining_timesteps(self) -> int:
        """The number of steps that the last `train` call had left when it was stopped, or 0 if it finished."""
        return max(0, self._run.record.target_timesteps - self.num_timesteps)

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the resolved config: every hyperparameter of the algorithm, with the value that the run uses."""
        return as_plain(self._run.learner.algorithm)

    @property
    def state(self) -> Any:
        """A copy of the algorithm's state: a JAX pytree of its networks and optimizer states.

        The networks take normalized observations, and critics give values in normalized units. Use `predict` and
        `value` to work in the env's units.
        """
        return self._run.learner.copy_of_agent()

    @property
    def reward_scale(self) -> float:
        """The factor by which `normalize_reward` currently divides rewards, or 1 if it does not.

        The output of a critic in `state`, times `reward_scale`, plus `value_offset`, is a value in the env's units.
        """
        return float(self._run.learner.state.learning.scaling.reward_scale)

    @property
    def value_offset(self) -> float:
        """The constant to add to a critic's output, after multiplying by `reward_scale`, to get the env's units.

        An offline critic learns values relative to the median discounted return of its dataset, and this is that
        median. It is 0 for other critics.
        """
        return float(self._run.learner.state.learning.scaling.value_offset)

    @property
    def status(self) -> Status:
        """Whether the algorithm is "validated" or "experimental". Your own algorithm is always "experimental"."""
        record = self._run.record
        return "experimental" if record.own_algorithm else ALGORITHM_STATUS[record.algorithm]

    @property
    def has_env(self) -> bool:
        """Whether the run has an env, so that `evaluate` can be called without one."""
        return self._run.has_env

    @property
    def log_dir(self) -> Path | None:
        """The absolute path of the run folder, or None if the run has no folder."""
        return self._options.folder.path if self._options.folder else None

    def train(self, total_timesteps: int | None = None, *, online: bool | None = None) -> dict[str, float]:
        """Train for a number of further steps, and return the latest metrics.

        A later call continues the same run, in the middle of its episodes. Schedules, such as the learning rate's, span
        the run's budget, which is the `total_timesteps` of the config or the preset. Within that budget, splitting
        training into several calls does not change the result. A call that goes past the budget stretches the schedules
        to its own end.

        Args:
            total_timesteps: How many more steps to train, rounded up to whole iterations. Online these are env steps
                summed over all envs, and offline they are gradient updates. None finishes a call that was stopped;
                otherwise it trains for the budget, or for the algorithm's usual length (100,000 steps for most).
            online: Whether to train in the env (True) or on the dataset alone (False). None keeps the mode of the
                previous call, and in the first call takes the algorithm's usual mode.

        Returns:
            The latest row of metrics, by name. Online, `mean_reward` is the mean return of the last 100 training
                episodes, and is NaN until one has finished. Offline, it is the mean return of 10 evaluation episodes at
                the end; with no env there are `estimate_value`, `estimate_verdict` and so on instead. A
                behavior-cloning algorithm ends with the weights that did best on its held-out episodes.

        Raises:
            EnvError: The env raised an exception, or returned a value that does not fit its spaces.
            NonFiniteError: The env returned NaN or infinity, or a loss or a gradient was not finite.
            CheckpointError: The run folder cannot be written, or holds a checkpoint that this run must not replace.
        """
        if self._member:
            raise InvalidHyperparameter("train was called from inside a callback of the same Trainer.")
        options, n_iterations = self._options, self._prepare(total_timesteps, online)
        is_estimated = self._run.trained_on and not (self.has_env or self._run.record.online or self.num_timesteps)
        for notice in self._estimates.notices(self._inference) if is_estimated else self._run.notices():
            say(notice)
        self._member = member = RunMember(self._run, options, self)
        try:
            Driver(
                members=[member],
                advance=member.advance,
                n_iterations=n_iterations,
                stride=self._run.stride,
                checkpoint_seconds=options.checkpoint_seconds,
                progress=options.progress,
            ).drive()
        finally:
            self._member = None
        if member.error:
            raise member.error
        if member.no_estimate and options.episodes is None:  # A command prints it.
            say(f"There is no estimate of the policy's value. {member.no_estimate}")
        return member.metrics

    def _prepare(self, total_timesteps: int | None, online: bool | None) -> int:
        """Settle the phase and the schedules of a `train` call, and return its number of iterations."""
        check_not_forked()
        steps = parse("total_timesteps", total_timesteps, LargeCount | None)
        online = self._run.record.online if online is None else parse("online", online, bool)
        if (run := self._run.starting(online)) is not self._run:
            self._adopt(run, self._options)
        learner, record = run.learner, run.record
        finishes = not steps and online == record.online and self.remaining_timesteps
        self._run.enter(online)
        if self._run.learner is not learner:  # It has taken the env's bounds of actions.
            self._adopt(self._run, self._options)
        if not finishes or not (record.horizon or learner.algorithm.schedule_steps):
            steps = finishes or steps or self._run.default_timesteps
            self._run.plan(min(steps, learner.algorithm.most_steps or steps))
        return -(-self.remaining_timesteps // self._run.stride)

    def _final_evaluation(self, n_episodes: int) -> Evaluation:
        """Run the evaluation that ends a command, and log it, since reports rank runs by it."""
        result = self.evaluate(n_episodes)
        row = result.as_metrics("final") | {"final_episodes": result.n_episodes}
        with signals.held():
            RunMember(self._run, self._options, self).append(row)
        return result

    def save(self, path: str | Path, replay: bool = True, *, score: float | None = None) -> None:
        """Write the run to one self-contained checkpoint file, which `from_checkpoint` loads.

        The write is atomic: a file that is already at `path` is replaced only once the new one is complete.

        Args:
            path: The file to write, such as "agent.safetensors".
            replay: Whether to include the replay buffer. Without it the file is smaller, and a resumed run must collect
                `learning_starts` steps before it learns again.
            score: An evaluation score to record in the file's header, as `EvalCallback` does for its best policy.

        Raises:
            CheckpointError: `path` is a folder, or the file cannot be written.
            NonFiniteError: The weights have diverged.
        """
        path = user_path(path)
        if path.is_dir():
            raise CheckpointError(f"{path} is a folder; give a file's path, such as {path / CHECKPOINT}.")
        self._save(path, replay, parse("score", score, float | None), None)

    def _save(self, path: Path, replay: bool, score: float | None, score_env: str | None) -> None:
        with signals.held():
            header, tensors = self._run.snapshot()
            header.score, header.score_env = score, score_env
            self._run.saver.write_file(path, header, tensors, replay)

    def close(self) -> None:
        """Close the envs, worker processes and Ray actors that this Trainer started."""
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        record = self._run.record
        return f"Trainer(algorithm={record.algorithm!r}, env={record.env_name or None!r}, status={self.status!r})"


def read_teacher(teacher: Any, algorithm: Any) -> Teacher | None:
    """Load the run that the `teacher` argument names. A Trainer accepts the result as its `teacher`."""
    check_taught(algorithm, teacher is not None)
    if isinstance(teacher, Trainer):
        return Teacher.of(*teacher._run.snapshot(), None, teacher.log_dir)
    return teacher if teacher is None or isinstance(teacher, Teacher) else Teacher.read(teacher)


def warm_start(init_from: Any, algorithm: Any, config: Mapping[str, Any]) -> WarmStart | None:
    """Load the run that `init_from` names.

    A Trainer accepts the result as its `init_from`, and then neither adjusts its config nor prints what it took.
    """
    if isinstance(init_from, Trainer):
        return WarmStart(*init_from._run.snapshot(), init_from._run.learner.algorithm, None, init_from.log_dir)
    is_read = init_from is None or isinstance(init_from, WarmStart)
    return init_from if is_read else WarmStart.read(init_from, algorithm, config)
