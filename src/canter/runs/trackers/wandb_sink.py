"""Weights & Biases as a sink."""

from collections.abc import Mapping
from typing import Any

from canter.runs.trackers.parameters import parameters_of

_LONGEST_NAME = 128


class WeightsAndBiases:
    """A sink that logs to Weights & Biases. The project, the team and the mode are W&B's own settings."""

    def __init__(self, wandb: Any) -> None:
        self._wandb = wandb

    def start(self, facts: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self._run = self._wandb.init(
            id=facts["id"],
            resume="allow",
            reinit="create_new",  # Leaves other runs, and the global `wandb.run`, alone.
            name=facts["name"][:_LONGEST_NAME],
            group=facts["group"] and facts["group"][:_LONGEST_NAME],
            settings={"console": "off"},  # Several runs share the process, and a progress bar is no log.
        )
        # Given to `init`, a changed key would lose to the value that the resumed run had.
        self._run.config.update(parameters_of(facts, config), allow_val_change=True)
        # W&B drops a row whose own step goes back, as after a kill, so ours is a metric that the others are drawn over.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")

    def write(self, row: Mapping[str, float]) -> None:
        self._run.log(dict(row))

    def close(self, error: BaseException | None) -> None:
        self._run.finish(exit_code=0 if error is None else 1)
