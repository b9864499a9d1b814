"""Printing what a dataset says of a policy: at the end of training, and for `canter eval --dataset`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.errors import RlError

if TYPE_CHECKING:
    from canter.trainer import Trainer


def report_estimate(trainer: "Trainer") -> None:
    """Print the estimated value of the run's final policy, after that of an earlier policy if one was better."""
    from numpy.linalg import LinAlgError

    if better := _better_policy(trainer):
        print(f"\n{better}")
    if trainer._run.held_out is None and (logged := _logged_at(trainer, trainer.num_timesteps)):
        print(f"\nThe run's policy, which eval, export and predict use: {estimate_line(logged)}.")
        return
    try:
        estimate = trainer.estimate()
    except (RlError, LinAlgError) as error:
        print(f"\nThere is no estimate of the policy's value. {error}")
        return
    print(f"\nThe run's policy, which eval, export and predict use, on its held-out episodes:\n{estimate}")
    if advice := trainer._estimates.shortfall():
        print(advice)


def report_kept_weights(trainer: "Trainer") -> None:
    if (kept := trainer._run.record.kept) and trainer._run.best.serves:
        print(f"Its policy is that of step {kept.step:,}: later weights did worse on the held-out episodes.")


def estimate_from(path: Path, dataset: Any, device: str | None, stochastic: bool, as_json: bool) -> None:
    from canter.inference.estimating import estimate_value
    from canter.trainer import Trainer

    with Trainer.from_checkpoint(path, device=device) as trainer:
        estimate = estimate_value(trainer, dataset, deterministic=not stochastic)
    print(json.dumps(dataclasses.asdict(estimate) | {"verdict": estimate.verdict}) if as_json else estimate)


def estimate_line(metrics: dict[str, float]) -> str:
    """A one-line summary of the estimate in a row of metrics."""
    from canter.reports.page import rounded

    value, low, high, logged = (rounded(metrics[f"estimate_{x}"]) for x in ("value", "low", "high", "logged_value"))
    if not metrics["estimate_trusted"]:
        return (
            f"no estimate to trust, from {metrics['estimate_episodes']:,.0f} episodes that support {_support(metrics)}"
        )
    return f"estimated value {value} ({low} to {high}), beside the log's {logged}"


def _support(metrics: dict[str, float]) -> str:
    return f"{int(100 * metrics['estimate_support'])}% of its decisions"


def _logged_at(trainer: "Trainer", step: int) -> dict[str, float] | None:
    assert trainer._options.folder
    rows = reversed(trainer._options.folder.read_metrics())
    return next((row for row in rows if row["step"] == step and "estimate_value" in row), None)


def _better_policy(trainer: "Trainer") -> str | None:
    from canter.runs.folder import BEST, shown
    from canter.training.best_estimate import is_by_estimate
    from canter.training.checkpoint.file import CHECKPOINT_FILE

    assert trainer.log_dir
    if not is_by_estimate(path := trainer.log_dir / BEST):
        return None
    step = CHECKPOINT_FILE.read_header(path).updates
    if step == trainer.num_timesteps or not (logged := _logged_at(trainer, step)):
        return None
    return (
        f"The best policy, by its estimate less the standard error, is that of step {step:,}:\n"
        f"  {estimate_line(logged)}; a little high, since these episodes chose it.\n"
        f"To use it, give {shown(path)} in place of the folder."
    )
