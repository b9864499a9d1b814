"""What Optuna makes of the trials so far: the values to try next, and each key's importance."""

import contextlib
import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from canter.errors import InvalidHyperparameter
from canter.tuning.space import Choice, Space
from canter.tuning.study import Trial

RANDOM_TRIALS = 8
_BEST_SHARE = 0.25


def check_optuna() -> None:
    if importlib.util.find_spec("optuna") is None:
        raise InvalidHyperparameter('Tuning needs Optuna: pip install ".[tune]"')


def merit(trial: Trial, sign: int) -> tuple[float, ...]:
    """Higher for a better trial: one that got further, then by its last score, and then by the ones before."""
    return () if trial.state == "failed" else (len(trial.scores), *(sign * x for x in reversed(trial.scores)))


def suggest(space: Space, trials: Sequence[Trial], sign: int, seed: int, n: int) -> list[dict[str, float]]:
    """The values of `n` further trials. They depend on the arguments alone, so a killed study goes on alike."""
    with _optuna() as optuna:
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS - 1,
            multivariate=True,
            constant_liar=True,  # It keeps the trials of a batch apart.
            seed=int(np.random.SeedSequence([seed, len(trials)]).generate_state(1)[0]),
        )
        study = _study(optuna, space, trials, sign, sampler)
        points = [study.ask(_distributions(optuna, space)).params for _ in range(n)]
    return [{k: x[k] if isinstance(each, Choice) else each.at(x[k]) for k, each in space.items()} for x in points]


def importances(space: Space, trials: Sequence[Trial], sign: int) -> dict[str, float]:
    """Shares of 1, by PED-ANOVA: how much the values in the best quarter of the trials differ from those in all."""
    merits = sorted(merit(trial, sign) for trial in trials if trial.values)
    if len(merits) < RANDOM_TRIALS - 1 or merits[0] == merits[int(len(merits) * (1 - _BEST_SHARE))]:
        return {}
    with _optuna() as optuna:
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=_BEST_SHARE)
        found = optuna.importance.get_param_importances(_study(optuna, space, trials, sign), evaluator=evaluator)
    return {key: float(share) for key, share in found.items()}


def _study(optuna: Any, space: Space, trials: Sequence[Trial], sign: int, sampler: Any = None) -> Any:
    """It is told ranks, so that pruned and failed trials count too, and no outlier outweighs the rest."""
    study = optuna.create_study(direction="maximize", sampler=sampler)
    known = [trial for trial in trials if trial.values and trial.state != "running"]
    ranks = {each: rank for rank, each in enumerate(sorted({merit(trial, sign) for trial in known}))}
    for trial in known:
        point = {k: x if isinstance(each := space[k], Choice) else each.position(x) for k, x in trial.values.items()}
        told = {"params": point, "distributions": _distributions(optuna, space), "value": ranks[merit(trial, sign)]}
        study.add_trial(optuna.trial.create_trial(**told))
    return study


def _distributions(optuna: Any, space: Space) -> dict[str, Any]:
    kinds = optuna.distributions
    return {
        key: kinds.CategoricalDistribution(range(len(x.values)))
        if isinstance(x, Choice)
        else kinds.FloatDistribution(*x.ends)
        for key, x in space.items()
    }


@contextlib.contextmanager
def _optuna() -> Iterator[Any]:
    """The module, kept quiet."""
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            yield optuna
    finally:
        optuna.logging.set_verbosity(verbosity)
