"""The horizon: the number of steps that a run's schedules span."""

import math
from collections.abc import Mapping
from typing import Any

from canter.config.schedule import Schedule


def horizon_for(call: range, horizon: int, planned: int, learning_rate: Any, is_fixed: bool = False) -> int:
    """`horizon`, or a later one if the `call`, whose entries are the steps at which iterations start, goes past it.

    `planned` is the run's first horizon. One that `is_fixed` moves only to keep the learning rate above 0.
    Within `planned`, a rate of 0 is what was asked for.
    """
    rate_ends = isinstance(learning_rate, Schedule) and learning_rate.end == 0
    # Short calls push it ever further, or each would run at the schedules' very end.
    later = max(call.stop, 2 * call.start - planned)
    if rate_ends and call.start >= learning_rate.fraction * horizon and call[-1] >= planned:
        return math.ceil(later / learning_rate.fraction)
    return later if call[-1] >= horizon and (rate_ends or not is_fixed) else horizon


def outgrows(config: Mapping[str, Any], steps: Any) -> bool:
    """Whether `schedule_steps` only repeats the config's `total_timesteps`, and a run of `steps` is longer.

    Canter 0.1.0 wrote both into every `config.json`, with the length rounded up to whole iterations.
    """
    try:
        horizon, length = float(config["schedule_steps"]), float(config["total_timesteps"])
        iteration = config.get("n_envs", 1) * config.get("train_freq", config.get("n_steps", 1))
        return horizon <= length < min(horizon + iteration, float(steps))
    except (KeyError, TypeError, ValueError):  # A bad value is refused where the config is parsed.
        return False
