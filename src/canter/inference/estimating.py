"""Off-policy evaluation of a Trainer or a function."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.config.kinds import Count, Fraction, LargeCount, Seed, parse
from canter.data.dataset import Dataset
from canter.data.fitting import fit
from canter.data.loading import as_dataset
from canter.data.rows import check_numbers, map_rows, named_rows
from canter.errors import DatasetError, DimensionMismatch, InvalidHyperparameter
from canter.estimation.estimate import MIN_EPISODES, Estimate
from canter.estimation.estimator import MAX_ROWS, Estimator, dataset_refusal
from canter.estimation.marks import trained_on
from canter.inference.names import Names, Observed
from canter.inference.policy import Inference, Policy
from canter.spaces import map_space
from canter.steps import Spec, Tree
from canter.training.trained_on import marks_or_own

if TYPE_CHECKING:
    from canter.trainer import Trainer

_BATCH = 1024


def estimate_value(
    policy: "Trainer | Callable[[Tree], Tree]",
    dataset: Any,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    deterministic: bool = True,
    max_rows: int = MAX_ROWS,
    seed: int = 0,
) -> Estimate:
    """Estimate a policy's value from another policy's logged episodes (off-policy evaluation).

    The method is fitted Q evaluation (arXiv:1903.08738), and needs no env. If the actions are discrete and
    the log has propensities, a weighted doubly robust estimate (arXiv:1604.00923) is added.

    Args:
        policy: A `Trainer`, or a function from a batch of observations to a batch of actions. For a dataset that came
            from a table, the function takes a dict of columns, and returns values as the action column has them.
        dataset: A `Dataset` with rewards, or a source that `load_dataset` accepts. Episodes that a Trainer was trained
            on are left out. With a function, pass only episodes that it was not fitted to.
        gamma: The discount factor. None means the Trainer's, or 0.99 for a function.
        horizon: The number of steps that a return is summed over. None means the log's own time limit, or ten times its
            longest episode if all of its episodes terminate.
        deterministic: Whether to evaluate a Trainer's deterministic actions. If false, the policy is sampled 8 times in
            each state; so is a function, which may then be random.
        max_rows: The most steps to use. From a larger log, episodes are drawn at random.
        seed: The seed of that draw, of the features and of sampled actions.

    Returns:
        An `Estimate`, with confidence intervals and a comparison with the policy that made the log.

    Raises:
        DatasetError: If the log has no rewards, has ambiguous episode ends, does not fit the policy's spaces, or has
            observations that are images or over 1,000 numbers.
        InvalidHyperparameter: If the policy is a team's or depends on the episode's history, or if `horizon` is beyond
            the log's time limit.
        DimensionMismatch: If a function does not return one valid action for each observation.
    """
    gamma, horizon = parse("gamma", gamma, Fraction | None), parse("horizon", horizon, Count | None)
    max_rows, seed = parse("max_rows", max_rows, LargeCount), parse("seed", seed, Seed)
    deterministic = parse("deterministic", deterministic, bool)
    if callable(policy):
        dataset = as_dataset(dataset)
        estimator = Estimator(dataset, 0.99 if gamma is None else gamma, horizon, max_rows, seed)
        return estimator.estimate(functools.partial(_actions_of, policy, dataset), deterministic)
    if isinstance(policy, Policy) or not isinstance(getattr(policy, "_inference", None), Inference):
        raise InvalidHyperparameter(
            f"policy must be a Trainer or a function of a batch of observations, got a {type(policy).__name__}. "
            "Trainer.from_checkpoint(path) loads a run."
        )
    inference, record, learner = policy._inference, policy._run.record, policy._run.learner
    given = as_dataset(dataset, record.schema)
    if reason := refusal(inference, given):
        raise (DatasetError if dataset_refusal(given) else InvalidHyperparameter)(reason)
    dataset = _in_policys_spaces(given, learner.spec)
    marks = marks_or_own(policy._run.trained_on, record, learner.algorithm, given, dataset)
    is_known = trained_on(marks if policy.num_timesteps or record.init_from else [], dataset)
    n_left_out = int(is_known.sum()) if (~is_known).sum() >= MIN_EPISODES else 0
    gamma = float(learner.algorithm.at(1.0).gamma) if gamma is None else gamma
    estimator = Estimator(dataset.take(~is_known) if n_left_out else dataset, gamma, horizon, max_rows, seed)
    is_trained_on = bool(is_known.any()) and not n_left_out
    estimate = estimator.estimate(acting(inference, deterministic, seed), deterministic, is_trained_on)
    return dataclasses.replace(estimate, n_left_out=n_left_out)


def _in_policys_spaces(dataset: Dataset, spec: Spec) -> Dataset:
    """The dataset in the policy's spaces. A later log's continuous actions may exceed the policy's bounds."""
    try:
        return dataset.for_env(spec)
    except DatasetError:
        with contextlib.suppress(DatasetError):
            return dataset.for_env(Spec(spec.observation_space, _unbounded(spec.action_space)))
        raise


def refusal(inference: Inference, dataset: Dataset) -> str | None:
    """The reason why this policy's value cannot be estimated from this dataset, or None."""
    algorithm = inference.learner.algorithm
    if reason := dataset_refusal(dataset):
        return reason
    if inference.spec.team:
        return "A team's value cannot be estimated from a dataset. Evaluate it in an env."
    remembers = dataset.episode_lengths.max() > 1 and (inference.is_recurrent or inference.reads_reward)
    if remembers or algorithm.frame_stack > 1:
        return (
            f"This {algorithm.name} policy acts on the episode so far, and a log holds only the episodes of another "
            "policy, so its value cannot be estimated. Evaluate it in an env."
        )
    return None


def acting(inference: Inference, deterministic: bool = True, seed: int = 0) -> Callable[[Tree], Tree]:
    """A function from states to the current policy's actions. Batches have one size, so it is compiled once."""
    calls = itertools.count()

    def act_on(states: Tree, rows: np.ndarray) -> Tree:
        policy = Policy(inference, deterministic, (seed, 7, next(calls)), copy=False)
        return policy.act_on_whole(map_rows(lambda x: x[rows], states), 0.0)

    def act(states: Tree) -> Tree:
        n = _n_rows(states)
        batches = [act_on(states, np.arange(start, start + _BATCH) % n) for start in range(0, n, _BATCH)]
        return map_rows(lambda *parts: np.concatenate(parts)[:n], *batches)

    return act


def _actions_of(function: Callable[[Tree], Tree], dataset: Dataset, states: Tree) -> Tree:
    """Call a user's policy on a copy of the states. A table's observations and actions are passed by name."""
    space, states = dataset.action_space, map_rows(np.copy, states)
    if dataset.schema and dataset.schema.observations:
        names = Names(dataset.schema, Spec(dataset.observation_space, space), has_env=False)
        actions = names.coded(function(names.observations.decoded(states)), Observed(states, by_name=True))
    else:
        actions = function(states)
    actions = map_space(lambda _, x: np.asarray(x), space, actions)
    try:
        check_numbers("its result", actions, _n_rows(states), "its argument")
        return fit("its result", space, actions)
    except DatasetError as error:
        raise DimensionMismatch(f"policy must give an action for each of a batch of observations: {error}") from None


def _unbounded(space: Space) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _unbounded(part) for key, part in space.spaces.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_unbounded, space.spaces))
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, space.shape, space.low.dtype.type)
    return space


def _n_rows(states: Tree) -> int:
    return len(next(named_rows("states", states))[1])
