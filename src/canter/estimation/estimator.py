"""The off-policy estimator: fitted Q evaluation, its intervals, and the checks on it."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from gymnasium import spaces

from canter.data.dataset import Dataset
from canter.errors import DatasetError
from canter.estimation.codes import coder, split
from canter.estimation.doubly_robust import doubly_robust
from canter.estimation.estimate import MIN_EPISODES, MIN_SUPPORT, Estimate, Interval
from canter.estimation.features import Features
from canter.estimation.fitted_q import FittedQ
from canter.estimation.log import Log
from canter.estimation.support import Support
from canter.spaces import leaves
from canter.steps import Tree

MAX_ROWS = 50_000
_MOST_ENTRIES = 1000
_N_DRAWS = 8
_ROUNDING = 1e-5


def dataset_refusal(dataset: Dataset) -> str | None:
    """The reason why no policy can be evaluated on this dataset, or None."""
    if dataset.rewards is None:
        return "The dataset has no rewards, so it cannot say what a policy is worth."
    parts = [leaf for (leaf,) in leaves(dataset.observation_space)]
    if any(isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8 and len(leaf.shape) > 2 for leaf in parts):
        return "A value cannot be estimated from images. Evaluate in an env, or log a few numbers for each state."
    if (size := sum(math.prod(leaf.shape) for leaf in parts)) > _MOST_ENTRIES:
        return (
            f"A value cannot be estimated from observations of {size:,} numbers: {_MOST_ENTRIES:,} is the most. "
            "Evaluate in an env, or log fewer numbers for each state."
        )
    try:
        dataset.with_known_ends()
    except DatasetError as error:
        return str(error)
    return None


class Estimator:
    """Estimates the values of any number of policies on one dataset, with the same features and episodes."""

    def __init__(
        self, dataset: Dataset, gamma: float, horizon: int | None = None, max_rows: int = MAX_ROWS, seed: int = 0
    ) -> None:
        if reason := dataset_refusal(dataset):
            raise DatasetError(reason)
        rng, self._space = np.random.default_rng([seed, 7]), dataset.action_space
        self._log = log = Log(dataset.with_known_ends(), gamma, horizon, max_rows, rng)
        self._code_actions = coder(self._space, log.actions)
        states, actions = coder(dataset.observation_space, log.states)(log.states), self._code_actions(log.actions)
        self._features = Features(log, states, actions, rng)
        self._q = FittedQ(log, self._features, actions)
        self._support = Support(log, self._space, states, actions, rng)

    def estimate(
        self, act: Callable[[Tree], Tree], deterministic: bool = True, is_trained_on: bool = False
    ) -> Estimate:
        """Evaluate `act`, which maps a batch of observations to actions, and is sampled unless `deterministic`.

        `is_trained_on` says that the policy was fitted to these episodes, which biases its estimate upward.
        """
        log, features = self._log, self._features
        draws = [act(log.states) for _ in range(1 if deterministic else _N_DRAWS)]
        fit = self._q.fit(np.mean([features.of_actions(self._code_actions(x)) for x in draws], axis=0))
        seen = float(np.mean([self._support.share(actions, fit.visits) for actions in draws]))
        logged_value, logged_influence = log.value()
        gain, support = fit.value - logged_value, seen * fit.reached
        # A decision that the log has not seen may pay as much more or less as its rewards usually differ.
        bias = math.hypot(fit.bias, (1 - seen) * fit.n_steps * log.rewards.std(), _ROUNDING * fit.value)
        error = self._error(fit.influence, bias)

        low, high = log.bounds()
        interval, second, second_interval = self._interval(fit.value, error), None, None
        if (ratios := self._ratios(draws)) is not None:
            second, influence = doubly_robust(log, ratios, fit.first_values, fit.errors)
            second = min(max(second, low), high)
            second_interval = self._interval(second, max(self._error(influence), error))

        doubt = None
        if is_trained_on:
            doubt = "it was trained on some of these episodes, which biases the estimate. Use new or held-out ones."
        elif log.n_episodes < MIN_EPISODES:
            doubt = f"an estimate needs at least {MIN_EPISODES} episodes."
        elif support < MIN_SUPPORT:
            doubt = "it strays too far from the logged states and actions."
        elif second_interval and (second_interval[1] < interval[0] or interval[1] < second_interval[0]):
            doubt = "the propensities contradict the fitted values. The observations may omit what decided the actions."
        return Estimate(
            value=fit.value,
            interval=interval,
            logged_value=logged_value,
            logged_interval=self._interval(logged_value, self._error(logged_influence)),
            gain=gain,
            gain_interval=self._interval(gain, self._error(fit.influence - logged_influence, bias)),
            support=support,
            doubly_robust=second,
            doubly_robust_interval=second_interval,
            gamma=log.gamma,
            horizon=log.horizon,
            n_episodes=log.n_episodes,
            doubt=doubt,
            score=low - (high - low or 1) * (2 - support) if doubt else max(fit.value - error, low),
        )

    def _ratios(self, draws: list[Tree]) -> np.ndarray | None:
        """Each step's importance ratio, or None without propensities or with continuous actions."""
        log, (choices, reals) = self._log, split(self._space, self._log.actions)
        if log.propensities is None or reals.size:
            return None
        matches = [(split(self._space, actions)[0][: len(log)] == choices).all(axis=1) for actions in draws]
        return np.mean(matches, axis=0) / log.propensities

    def _error(self, influence: np.ndarray, bias: float = 0.0) -> float:
        n = self._log.n_episodes
        return math.hypot(*influence * math.sqrt(n / max(n - 1, 1)), bias)

    def _interval(self, centre: float, error: float) -> Interval:
        z, dof = NormalDist().inv_cdf(0.975), max(self._log.n_episodes - 1, 1)
        terms = (
            z,
            (z**3 + z) / 4,
            (5 * z**5 + 16 * z**3 + 3 * z) / 96,
            (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        )
        t = sum(term / dof**power for power, term in enumerate(terms))  # Student's, by its expansion.
        return centre - t * error, centre + t * error
