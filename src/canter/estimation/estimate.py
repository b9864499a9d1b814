"""The result of off-policy evaluation."""

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

Interval: TypeAlias = tuple[float, float]
MIN_EPISODES = 5
MIN_SUPPORT = 0.9
_VERDICTS = {
    "better": "The policy is better than the one that made the log.",
    "worse": "The policy is worse than the one that made the log.",
    "unclear": "There is no clear difference between the policy and the one that made the log.",
}


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """The result of off-policy evaluation, from `estimate_value` or `Trainer.estimate`.

    Printing it gives the verdict and the main numbers. Every interval is a 95% confidence interval, as `(low, high)`.

    Attributes:
        value: The policy's expected discounted return from the log's initial states, over `horizon` steps. If there is
            a `doubt`, this is only a guess, and is not printed.
        interval: The interval of `value`.
        logged_value: The same return for the behavior policy, which made the log.
        logged_interval: The interval of `logged_value`.
        gain: `value - logged_value`.
        gain_interval: The interval of `gain`. Decide by this one: noise that both values share cancels in it.
        support: The fraction of the policy's decisions that resemble some in the log, from 0 to 1.
        doubly_robust: A second estimate of `value`, or None unless the log has discrete actions and propensities.
        doubly_robust_interval: The interval of `doubly_robust`, or None.
        gamma: The discount factor.
        horizon: The number of steps that returns are summed over.
        n_episodes: The number of episodes that the estimate uses.
        doubt: The reason why the estimate cannot be trusted, or None.
        score: The number to rank policies by: `value` minus one standard error. Estimates with a `doubt` score below
            all others, in order of `support`.
        n_left_out: The number of episodes that were left out because the policy was trained on them.
    """

    value: float
    interval: Interval
    logged_value: float
    logged_interval: Interval
    gain: float
    gain_interval: Interval
    support: float
    doubly_robust: float | None
    doubly_robust_interval: Interval | None
    gamma: float
    horizon: int
    n_episodes: int
    doubt: str | None
    score: float
    n_left_out: int = 0

    @property
    def verdict(self) -> Literal["better", "worse", "unclear", "unknown"]:
        """How the policy compares with the behavior policy: "better", "worse", "unclear" or "unknown".

        It is "unknown" if there is a `doubt`, and otherwise "unclear" if `gain_interval` contains 0.
        """
        if self.doubt:
            return "unknown"
        return "better" if self.gain_interval[0] > 0 else "worse" if self.gain_interval[1] < 0 else "unclear"

    def as_metrics(self, prefix: str = "estimate") -> dict[str, float]:
        """Flatten the estimate into a dict of floats, for logging.

        Args:
            prefix: The start of each name, as in `estimate_value`.

        Returns:
            `value`, `low`, `high`, `logged_value`, `gain`, `gain_low`, `gain_high`, `support`, `score`, `episodes`,
            `gamma`, `horizon`, `trusted` (1 if there is no `doubt`) and any `doubly_robust`, each after the prefix.
        """
        numbers = {
            "value": self.value,
            "low": self.interval[0],
            "high": self.interval[1],
            "logged_value": self.logged_value,
            "gain": self.gain,
            "gain_low": self.gain_interval[0],
            "gain_high": self.gain_interval[1],
            "support": self.support,
            "doubly_robust": self.doubly_robust,
            "score": self.score,
            "trusted": not self.doubt,
            "episodes": self.n_episodes,
            "gamma": self.gamma,
            "horizon": self.horizon,
        }
        return {f"{prefix}_{name}": float(x) for name, x in numbers.items() if x is not None}

    def __str__(self) -> str:
        size = max(map(abs, (*self.interval, *self.logged_interval))) or 1
        digits = max(0, 3 - math.floor(math.log10(size)))

        def shown(value: float, interval: Interval, sign: str = "") -> str:
            return "{} ({} to {})".format(*(f"{x:{sign}z,.{digits}f}" for x in (value, *interval)))

        lines = {"log's value": shown(self.logged_value, self.logged_interval)}
        if not self.doubt:  # A number that means nothing would still be read.
            lines = {"policy's value": shown(self.value, self.interval), **lines}
            lines["gain"] = shown(self.gain, self.gain_interval, "+")
            if self.doubly_robust is not None and self.doubly_robust_interval:
                lines["doubly robust"] = shown(self.doubly_robust, self.doubly_robust_interval)
        lines["support"] = (
            f"{math.floor(100 * self.support + 1e-9)}% of the policy's decisions are like some in the log"
        )
        span = "of one step" if self.horizon == 1 else f"over up to {self.horizon:,} steps at gamma {self.gamma:g}"
        episodes = f"{self.n_episodes:,} episode{'s' * (self.n_episodes > 1)}"
        lines["basis"] = f"{episodes}; returns {span}, with 95% intervals"
        if self.n_left_out:
            lines["left out"] = f"{self.n_left_out:,} more, which the policy was trained on"
        head = f"The log cannot tell what the policy is worth: {self.doubt}" if self.doubt else _VERDICTS[self.verdict]
        return head + "".join(f"\n  {label:<15} {text}" for label, text in lines.items())
