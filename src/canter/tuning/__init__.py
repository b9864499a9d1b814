"""`tune`: a search for hyperparameters, whose result is checked against the defaults on fresh seeds."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from canter.algorithms import Algorithm
from canter.config.kinds import Count, Positive, parse
from canter.data.dataset import Dataset
from canter.envs.setup import EnvSetup
from canter.errors import CheckpointError
from canter.runs import signals
from canter.runs.folder import shown, unused_folder
from canter.runs.progress import say
from canter.runs.trackers.tracking import Trackers
from canter.sweeps.planner import Planner
from canter.sweeps.running import sweep_settings
from canter.trainer import Trainer
from canter.tuning.problem import RETURN, Problem, info_keys_for
from canter.tuning.report import write_results
from canter.tuning.result import Tuned, result_of
from canter.tuning.sampling import check_optuna
from canter.tuning.scoring import Runner
from canter.tuning.search import Budget, Search
from canter.tuning.study import FINAL, TRIALS, Study, opened

_DEFAULT_TRIALS = 32
_Trials = Annotated[int, Meta(ge=2, description="a whole number of at least 2, since the first is the defaults")]
_FinalSeeds = Annotated[int, Meta(ge=3, le=1000, description="a whole number from 3 to 1,000")]


def tune(
    algorithm: str | Algorithm | type[Algorithm],
    env: Any = None,
    config: Mapping[str, Any] | None = None,
    *,
    space: Mapping[str, Any] | None = None,
    trials: int | None = None,
    seconds: float | None = None,
    total_timesteps: int | None = None,
    metric: str = RETURN,
    minimize: bool = False,
    episodes: int = 10,
    prune: bool = True,
    final_seeds: int = 8,
    trials_at_once: int | None = None,
    seed: int = 0,
    dataset: Dataset | str | Path | None = None,
    init_from: str | Path | Trainer | None = None,
    teacher: str | Path | Trainer | None = None,
    preset: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    reset_options: Mapping[str, Any] | None = None,
    info_keys: Sequence[str] = (),
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    eval_options: Mapping[str, Any] | None = None,
    trackers: Trackers = (),
    log_dir: str | Path | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    device: Any = None,
    checkpoint_seconds: float = 60.0,
    n_workers: int = 0,
    ray_address: str | None = None,
) -> Tuned:
    """Search for hyperparameters that beat the defaults, and test the best ones on seeds that the search never used.

    Each trial trains one config on one seed. The first trial is the defaults, with any preset and your `config`, and
    Optuna chooses the others, so the `tune` extra is needed. The best config is then compared with the defaults by a
    paired t-test. Repeating the call with the same `log_dir` resumes the study, however it was stopped.

    Args:
        algorithm: The algorithm's name, class or object, as for `Trainer`.
        env: The env to train and score in. With a `dataset` and no env, runs are scored by their estimated value.
        config: Hyperparameters that are fixed in every trial, and so are not searched.
        space: The keys to search. Each maps to a range `(low, high)`, to `(low, high, "log")` or
            `(low, high, "linear")`, or to a list of choices. None searches the algorithm's main float hyperparameters.
        trials: The total number of trials, at least 2. If `seconds` is None too, there are 32.
        seconds: A time budget for the whole study. The search stops early enough for the final runs, judging by its
            pace so far. The first trials and the final runs always finish, even past the budget.
        total_timesteps: The number of steps in each run. None is as for `Trainer.train`.
        metric: What an evaluation is scored by: "mean_reward", "mean_length", "success_rate", or "info/KEY" for a key
            of each episode's last `info`. A missing flag counts as 0, and a missing number fails the run.
        minimize: Whether a lower `metric` is better.
        episodes: The number of evaluation episodes behind each score.
        prune: Whether to stop trials that score below the median after a quarter or half of their steps.
        final_seeds: The number of new seeds on which the best config is compared with the defaults, at least 3.
        trials_at_once: The number of trials in a batch. On a JAX env or a dataset, a batch is in memory all at once.
            None chooses a number that suits the env and the workers.
        seed: The seed of the sampler, from which the seeds of all runs follow too.
        dataset: Logged episodes to learn from.
        init_from: A run folder, a checkpoint file or a Trainer whose weights every run starts from.
        teacher: A run folder, a checkpoint file or a Trainer whose policy "distill" imitates.
        preset: Whether the defaults include the env's preset hyperparameters.
        env_kwargs: Keyword arguments for making the env.
        wrappers: Wrappers to put around each env, innermost first.
        reset_options: The `options` to pass to every `reset` of the env.
        info_keys: Keys of the `info` of each episode's last step to log.
        eval_env: The env in which runs are scored. By default it is `env`.
        eval_env_kwargs: Overrides of `env_kwargs` for scoring.
        eval_options: Overrides of `reset_options` for scoring.
        trackers: Where else to send each run's metrics: "mlflow", "wandb", a `Sink`, or a list of those.
        log_dir: The study's folder, which gets the chosen config, a report and the runs. By default it is a new folder
            in `runs/`.
        overwrite: Whether to delete a study that is already in `log_dir`, and start again.
        progress: Whether to print progress. False prints neither the trials nor the summary.
        device: Where to train, as for `Trainer`. It cannot be combined with `n_workers`.
        checkpoint_seconds: The time between each run's checkpoints.
        n_workers: The number of Ray tasks that train at a time; 0 trains in this process.
        ray_address: The `HOST:PORT` of a Ray cluster, all of whose nodes must see `log_dir`.

    Returns:
        A `Tuned`, with the verdict and the config to train with.

    Raises:
        InvalidHyperparameter: Optuna is not installed, or the space, the metric or another argument is invalid.
        CheckpointError: `log_dir` holds a study with other settings, and `overwrite` is false.
    """
    setup = EnvSetup.of(locals())
    check_optuna()
    trials = _DEFAULT_TRIALS if trials is None and seconds is None else parse("trials", trials, _Trials | None)
    budget = Budget(trials, parse("seconds", seconds, Positive | None), parse("final_seeds", final_seeds, _FinalSeeds))
    at_once = parse("trials_at_once", trials_at_once, Count | None)
    setup = dataclasses.replace(setup, info_keys=[*setup.info_keys, *info_keys_for(metric)])
    # Lines of progress for every rung would bury those of the trials, so runs show only a bar.
    bars = False if parse("progress", progress, bool | None) is False else None
    settings = sweep_settings(log_dir, False, False, bars, device, checkpoint_seconds, n_workers, ray_address, trackers)
    planner = Planner(
        algorithm, env, dataset, config, total_timesteps, preset, setup, init_from, settings.members_device, teacher
    )
    problem = Problem(planner, space, metric, minimize, episodes, prune, seed)
    folder = settings.folder or unused_folder("tune", planner.cls.name).absolute()
    for name, given in (("init_from", planner.warm), ("teacher", planner.teacher)):
        source = given and given.folder
        if source and any(source.resolve().is_relative_to((folder / x).resolve()) for x in (TRIALS, FINAL)):
            raise CheckpointError(f"{shown(folder)} holds the run that {name} names. Choose another folder.")
    settings = dataclasses.replace(
        settings, folder=folder, common=planner.common(problem.base, bool(settings.n_workers))
    )
    tell = say if progress is not False else lambda text: None
    new = Study(subject=dict(problem.subject()), next_seed=problem.first_seed)
    with signals.held(), opened(folder, new, parse("overwrite", overwrite, bool)) as study:
        tell(f"{'Going on with' if study.trials else 'Starting'} the study in {shown(folder)}.")
        try:
            with contextlib.closing(Runner(settings, problem.base, at_once)) as runner:
                best = Search(problem, study, folder, runner, tell).run(budget)
        except (KeyboardInterrupt, SystemExit):
            say(f"Saved the study. To go on, repeat this with its folder (--out, or log_dir=): {shown(folder)}")
            raise
        write_results(problem, study, best, found := result_of(problem, study, best, folder))
    tell(found.summary)
    return found
