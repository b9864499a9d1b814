"""`canter validate`."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from canter.cli.training import Workers


def validate(
    algorithm: Annotated[str, Argument(help="A name from `canter list`.")],
    work: Annotated[Path, Option(metavar="DIR", help="Where finished seeds are kept.")] = Path("runs/validation"),
    env_workers: Workers = None,
) -> None:
    """Rerun an algorithm's evidence, and write its record into the package. Exits with 1 if a score is missed."""
    from canter.runs.status import status_of
    from canter.validation import runner

    warnings.filterwarnings("ignore", message=".* is experimental")
    record = runner.validate(algorithm, work, lambda line: print(line, flush=True), env_workers)
    for task in record:
        low, high = task.interval
        print(f"{task.env}: IQM {task.iqm:.1f} ({low:.1f} to {high:.1f}), to reach {task.score_to_reach:g}")
    print(f"Status: {status_of(record)}")
    raise Exit(0 if status_of(record) == "validated" else 1)
