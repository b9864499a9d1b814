"""The `canter` command. It only parses and prints, and loads the library once a command needs it."""

import gc
import sys
import warnings

import typer

from canter.cli import (
    datasets,
    inspection,
    language,
    predicting,
    results,
    resuming,
    sweep,
    training,
    tune,
    validation,
    values,
)
from canter.errors import RlError
from canter.runs.progress import say

app = typer.Typer(
    help="Train, resume and evaluate reinforcement-learning agents.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(training.train)
app.command()(resuming.resume)
app.command()(sweep.sweep)
app.command()(tune.tune)
app.command("eval")(training.evaluate)
app.command()(datasets.collect)
app.command()(results.report)
app.command()(results.play)
app.command()(results.export)
app.command()(values.values)
app.command()(predicting.predict)
app.command()(language.sft)
app.command()(language.dpo)
app.command()(language.grpo)
app.command()(language.complete)
app.command()(validation.validate)
app.command("list")(inspection.list_algorithms)
app.command()(inspection.info)


def run_as_process() -> None:
    # Importing and tracing make objects that live on, and searching them for garbage took a tenth of a short run.
    gc.set_threshold(100_000)
    try:
        main()
    finally:
        # This spares the last search at exit. But ALE lists every emulator that is not collected as a leak.
        if "ale_py" not in sys.modules:
            gc.freeze()


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="canter")
    except (RlError, OSError) as error:
        say("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
        sys.exit(2)
