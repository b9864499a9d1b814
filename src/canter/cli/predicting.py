"""`canter predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from canter.cli.reading import dataset_arguments
from canter.cli.results import Stored


def predict(
    path: Stored,
    rows: Annotated[Path, Argument(metavar="ROWS", help="A CSV or Parquet file with the policy's observations.")],
    out: Annotated[
        Path,
        Argument(metavar="FILE", help="The CSV file to write: the same rows, with the policy's action added to each."),
    ],
    dataset_options: Annotated[
        list[str] | None,
        Option(
            "--dataset-option",
            "-d",
            metavar="KEY=VALUE",
            help="How to read a CSV file: its `delimiter` or its `decimal` mark. Repeatable.",
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is already there.")] = False,
) -> None:
    """Write a policy's action for each row of a table.

    The policy must have been trained on a table with the same observation columns.
    """
    from canter.config.kinds import check_keys
    from canter.config.paths import user_path
    from canter.inference.tables import write_actions
    from canter.trainer import Trainer

    check_keys(written := dataset_arguments(dataset_options or []), ("delimiter", "decimal"), "--dataset-option")
    with Trainer.from_checkpoint(path, device="cpu") as trainer:
        n_rows = write_actions(trainer._inference, user_path(rows), user_path(out), overwrite, **written)
    print(f"Actions for {n_rows:,} row{'s' * (n_rows != 1)}: {out}")
