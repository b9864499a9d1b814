"""`canter validate`."""

import functools
import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from canter.cli.training import Workers


def validate(
    algorithm: Annotated[str, Argument(help="The algorithm's name, as in `canter list`.")],
    work: Annotated[
        Path,
        Option(
            metavar="DIR", help="The folder that keeps finished seeds, so that an interrupted validation can resume."
        ),
    ] = Path("runs/validation"),
    data: Annotated[
        Path | None,
        Option(metavar="DIR", help="The folder of public datasets, for an algorithm whose tasks need them."),
    ] = None,
    env_workers: Workers = None,
) -> None:
    """Rerun an algorithm's convergence tests (for maintainers).

    This trains the algorithm's defaults on each of its validation tasks, and writes the scores into the package as
    its convergence record. The exit status is 1 unless the new record makes the algorithm `validated`.
    """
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
