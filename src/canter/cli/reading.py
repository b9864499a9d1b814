"""`--dataset` and `--dataset-option`: how the command line says what a file's columns are."""

import inspect
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from canter.cli.options import in_spaces_of
from canter.errors import DatasetError, InvalidHyperparameter

Datasets = Annotated[
    list[str] | None,
    Option(
        "--dataset",
        metavar="D",
        help="An offline dataset: a file, a folder or a Minari id. Repeat it to concatenate several.",
    ),
]
DatasetOptions = Annotated[
    list[str] | None,
    Option(
        "--dataset-option",
        "-d",
        metavar="KEY=VALUE",
        help="How to read the dataset: a field's columns (`obs=hours,load`, `action=decision`, `reward=profit`, "
        "`episode=machine`, `step=date`), a column's kind (`real=price`, `discrete=store`), an env whose "
        "spaces to use (`spaces_of=ENV`), or any argument of `load_dataset`. Repeatable.",
    ),
]
_AS_TYPED = ("delimiter", "decimal", "time_format")


def read_dataset(sources: list[str] | None, assignments: list[str] | None, run: Path | None = None) -> Any:
    """Load and describe the `--dataset`s. With `run`, a run folder or checkpoint, they get that policy's columns."""
    arguments = dataset_arguments(assignments or [])
    if not sources:
        if arguments:
            raise InvalidHyperparameter("--dataset-option was given, but no --dataset.")
        return None
    from canter.data.loading import as_dataset
    from canter.runs.progress import say
    from canter.training.checkpoint.file import stored_schema

    schema, env = stored_schema(run) if run else None, arguments.pop("spaces_of", None)
    try:
        first, *rest = (as_dataset(source, schema, **arguments) for source in sources)
        dataset = in_spaces_of(env, first.join(*rest) if rest else first)
    except DatasetError as error:
        raise DatasetError(_as_flags(str(error))) from error
    say(f"{dataset.name}: {dataset}")
    if dataset.schema and dataset.schema.observations:
        say(f"Columns\n{dataset.schema}")
    return dataset


def dataset_arguments(assignments: list[str]) -> dict[str, Any]:
    """The arguments of `load_dataset` that the `-d` flags give. Column names are separated by commas."""
    if not assignments:
        return {}
    from canter.config.files import parse_assignments
    from canter.config.kinds import check_keys
    from canter.data.fields import USUAL_NAMES
    from canter.data.loading import load_dataset
    from canter.data.survey import KINDS

    fields = {name: field for field, names in USUAL_NAMES.items() for name in (field, *names)} | {"cost": "costs"}
    known = [*fields, *KINDS, "spaces_of", *list(inspect.signature(load_dataset).parameters)[1:]]
    arguments: dict[str, Any] = {}
    named: dict[str, dict[str, Any]] = {"keys": {}, "kinds": {}}
    for assignment in assignments:
        key, _, text = assignment.partition("=")
        check_keys({(key := key.strip()): text}, known, "--dataset-option")
        names = [name.strip() for name in text.split(",")]
        if not text:
            raise InvalidHyperparameter(f"--dataset-option needs KEY=VALUE, got {assignment!r}.")
        if key in KINDS:
            named["kinds"] |= dict.fromkeys(names, key)
        elif key in fields:
            if fields[key] in named["keys"]:
                raise InvalidHyperparameter(f"{fields[key]} is given twice. Put commas between several columns.")
            named["keys"][fields[key]] = None if text in ("None", "null") else names if names[1:] else names[0]
        elif key in _AS_TYPED and text[0] not in "'\"":
            arguments[key] = text
        else:
            arguments |= parse_assignments([assignment])
    for key, given in named.items():
        if given and isinstance(earlier := arguments.get(key, {}), dict):
            arguments[key] = earlier | given
    return arguments


def _as_flags(message: str) -> str:
    """An error message with the `load_dataset` arguments that it suggests rewritten as `-d` flags."""
    message = re.sub(r"kinds=\{'([^']*)': '(\w+)'\}", lambda x: f"-d {shlex.quote(f'{x[2]}={x[1]}')}", message)
    message = re.sub(r"keys=\{'(\w+)': '?([^'}]*)'?\}", lambda x: f"-d {shlex.quote(f'{x[1]}={x[2]}')}", message)
    return re.sub(
        r"(?<!option )\b(?=(decimal|delimiter|time_format|time_limit|ends|missing_steps|layout)=)", "-d ", message
    )
