"""`canter validate`."""

import functools
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from canter.cli.training import Workers


def validate(
    algorithm: Annotated[str, Argument(help="A name from `canter list`.")],
    work: Annotated[Path, Option(metavar="DIR", help="Where finished seeds are kept.")] = Path("runs/validation"),
    data: Annotated[Path | None, Option(metavar="DIR", help="Where the public datasets lie, if it needs any.")] = None,
    env_workers: Workers = None,
) -> None:
    """Rerun an algorithm's evidence, and write its record into the package. Exits with 1 unless that validates it."""
    from canter.runs.status import LANGUAGE_ALGORITHMS, status_of

    warnings.filterwarnings("ignore", message=".* is experimental")
    report = functools.partial(print, flush=True)
    if algorithm.lower() in LANGUAGE_ALGORITHMS:
        from canter.validation.language import validate_language

        record = validate_language(algorithm.lower(), work, report, data)
    else:
        from canter.validation import runner

        record = runner.validate(algorithm, work, report, env_workers, data)
    for task in record:
        low, high = task.interval
        title = f"{task.env} ({task.dataset.partition(':')[0]})" if task.dataset else task.env
        scores = f"mean {task.mean:.4g}, IQM {task.iqm:.4g} ({low:.4g} to {high:.4g})"
        controls = "".join(f"; {label} {score:.4g}" for label, score in (task.controls | task.ablations).items())
        print(f"{'raw ' * task.raw}{title}: {scores}, to reach {task.score_to_reach:g}{controls}")
    print(f"Status: {status_of(record)}")
    raise Exit(0 if status_of(record) == "validated" else 1)
