"""`canter sft`, `dpo`, `grpo` and `complete`."""

import inspect
import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from canter.cli.training import (
    Assignments,
    CheckpointSeconds,
    ConfigFile,
    Out,
    Overwrite,
    Seed,
    Track,
    config_keys,
    tracker_names,
)
from canter.config.paths import user_path
from canter.config.python_files import names_in
from canter.errors import EnvError, InvalidHyperparameter, RlError, unknown_name

Model = Annotated[str, Argument(help="A causal language model's hub name, or a model, adapter or run folder.")]
Reference = Annotated[str | None, Option(metavar="MODEL", help="The reference model. By default the starting model.")]
EvalData = Annotated[
    Path | None, Option(metavar="FILE", help="Held-out rows to evaluate on. The best weights on them are kept.")
]
Columns = Annotated[
    list[str] | None,
    Option(metavar="NAME=YOURS", help="Read NAME from your column YOURS, as in `prompt=question`. Repeatable."),
]
Steps = Annotated[
    str | None,
    Option(metavar="N", help="The length of the whole run, in batches. By default `n_epochs` passes over the data."),
]
Device = Annotated[str | None, Option(help="`cuda`, `cuda:N`, `mps` or `cpu`. By default the first that is available.")]
Resume = Annotated[bool, Option("--resume", help="Resume from the checkpoint in `--out`.")]
Rewards = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="A reward: `exact_match`, `numeric_answer`, a function as `FILE.py:NAME`, or `model:NAME`. Repeatable.",
    ),
]
Tools = Annotated[
    list[str] | None, Option(metavar="FILE.py:NAME", help="A function that the model may call as a tool. Repeatable.")
]
TextEnv = Annotated[
    str | None, Option(metavar="FILE.py:NAME", help="A text env's class, or a function that returns a new env.")
]


def _shared(
    eval_data: EvalData = None,
    column: Columns = None,
    steps: Steps = None,
    seed: Seed = 0,
    config: ConfigFile = None,
    assignments: Assignments = None,
    out: Out = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    track: Track = None,
    device: Device = None,
    checkpoint_seconds: CheckpointSeconds = 600,
) -> dict[str, Any]:
    """The flags of all three commands, as a trainer's arguments."""
    if resume and out is None:
        raise InvalidHyperparameter("--resume needs the run's folder, as --out DIR.")
    return {
        "config": _keys(config, assignments, steps),
        "seed": seed,
        "eval_dataset": eval_data,
        "columns": _columns(column or []),
        "log_dir": out and user_path(out),
        "resume": resume,
        "overwrite": overwrite,
        "trackers": tracker_names(track),
        "device": device,
        "checkpoint_seconds": checkpoint_seconds,
    }


def _with_shared_flags(command: Any) -> Any:
    """Typer reads flags from a signature, so `**flags` is replaced there by the parameters of `_shared`."""
    *own, _ = inspect.signature(command).parameters.values()
    command.__signature__ = inspect.Signature([*own, *inspect.signature(_shared).parameters.values()])
    return command


@_with_shared_flags
def sft(
    model: Model,
    data: Annotated[Path, Argument(help="A data file with messages, or prompt and completion, or text.")],
    **flags: Any,
) -> None:
    """Fine-tune a language model on example replies (supervised fine-tuning)."""
    _train("sft", model, data, **_shared(**flags))


@_with_shared_flags
def dpo(
    model: Model,
    data: Annotated[Path, Argument(help="A data file with the columns prompt, chosen and rejected.")],
    reference_model: Reference = None,
    **flags: Any,
) -> None:
    """Fine-tune a language model on pairs of chosen and rejected replies (DPO)."""
    _train("dpo", model, data, **_shared(**flags), reference_model=reference_model)


@_with_shared_flags
def grpo(
    model: Model,
    data: Annotated[Path, Argument(help="A data file with a prompt column, and any columns that the rewards read.")],
    reward: Rewards = None,
    tool: Tools = None,
    env: TextEnv = None,
    reference_model: Reference = None,
    **flags: Any,
) -> None:
    """Fine-tune a language model against rewards (GRPO), optionally with tools or a text env."""
    options = {**_shared(**flags), "reward_fn": _reward_functions(reward or []), **_world(tool, env)}
    _train("grpo", model, data, **options, reference_model=reference_model)


def complete(
    model: Model,
    data: Annotated[Path, Argument(help="A data file with a prompt column.")],
    tool: Tools = None,
    env: TextEnv = None,
    sample: Annotated[bool, Option("--sample", help="Sample tokens instead of decoding greedily.")] = False,
    seed: Seed = 0,
    config: ConfigFile = None,
    assignments: Assignments = None,
    device: Device = None,
) -> None:
    """Generate a completion for each prompt, optionally with tools or a text env, and print it as a line of JSON."""
    from canter.runs.samples import as_row

    options = {"deterministic": not sample, "device": device, **_world(tool, env)}
    for played in _from_llm("complete")(model, data, config_keys(config, assignments), seed, **options):
        print(json.dumps({name: value for name, value in as_row(played).items() if name != "held_out"}))


def _world(tools: list[str] | None, env: str | None) -> dict[str, Any]:
    factory = None if env is None else _from_file("env", env)
    return {"tools": [_from_file("tool", tool) for tool in tools or []], "environment_factory": factory}


def _keys(config: Path | None, assignments: list[str] | None, steps: str | None) -> dict[str, Any]:
    from canter.config.kinds import Count, parse

    keys = config_keys(config, assignments)
    return keys if steps is None else keys | {"total_steps": parse("--steps", steps.replace("_", ""), Count)}


def _columns(assignments: list[str]) -> dict[str, str]:
    pairs = [given.partition("=")[::2] for given in assignments]
    if not all(map(all, pairs)) or len(dict(pairs)) < len(pairs):
        raise InvalidHyperparameter(f"--column takes NAME=YOURS, once for each NAME; got {', '.join(assignments)}.")
    return dict(pairs)


def _reward_functions(names: list[str]) -> list[Any]:
    from canter.llm import exact_match, numeric_answer

    built_in = {"exact_match": exact_match, "numeric_answer": numeric_answer}
    functions: list[Any] = []
    for given in names:
        if given.startswith("model:"):
            functions.append(given.removeprefix("model:"))
        elif ":" in given or given.endswith(".py"):
            functions.append(_from_file("reward", given))
        elif given in built_in:
            functions.append(built_in[given])
        else:
            raise unknown_name("reward", given, built_in)
    return functions


def _from_file(flag: str, given: str) -> Any:
    """The function or class that the flag names as FILE.py:NAME."""
    file, _, name = given.rpartition(":")
    if not file or name.endswith(".py"):
        example = f"{given}:NAME" if given.endswith(".py") else f"FILE.py:{name}"
        raise InvalidHyperparameter(f"--{flag} needs a file and a name in it, as in {example}.")
    try:
        names = names_in(user_path(file))
    except Exception as error:
        raise EnvError(f"The {flag} file {file} failed to run: {type(error).__name__}: {error}") from error
    defined = {key: value for key, value in names.items() if callable(value) and not key.startswith("__")}
    if name not in defined:
        raise unknown_name(f"{flag} in {file}:", name, defined)
    return defined[name]


def _from_llm(name: str) -> Any:
    from canter import llm

    try:
        return getattr(llm, name)
    except ModuleNotFoundError as error:
        raise RlError(str(error)) from error


def _train(algorithm: str, model: str, data: Path, log_dir: Path | None, **options: Any) -> None:
    from canter.runs.folder import CURVE, RunFolder, unused_folder
    from canter.runs.samples import SAMPLES

    trainer_class = _from_llm(f"{algorithm.upper()}Trainer")
    folder = log_dir or unused_folder(algorithm, Path(model).name)
    trainer = trainer_class(model, data, log_dir=folder, progress=True, **options)
    metrics = trainer.train()
    if os.environ.get("RANK", "0") != "0":
        return
    print(f"Trained for {trainer.num_steps:,} steps.")
    shown = ("mean_reward", "mean_length") if algorithm == "grpo" else ("loss", "accuracy", "margin")
    rows = RunFolder(folder).read_metrics()
    by_step = {row["step"]: row for row in rows if any(name.startswith("eval_") for name in row)}
    best = next((row["best_step"] for row in reversed(rows) if "best_step" in row), None)
    lines = [("Last batch", "", metrics), ("Held out, untrained", "eval_", by_step.get(0, {}))]
    lines.append(("Held out", "eval_", by_step.get(trainer.num_steps, {})))
    if best not in (None, 0, trainer.num_steps):
        lines.append((f"Held out, best (step {best:,})", "eval_", by_step.get(best, {})))
    for label, prefix, row in lines:
        if figures := [f"{name} {row[prefix + name]:.4g}" for name in shown if prefix + name in row]:
            print(f"{label}: {', '.join(figures)}")
    if best == 0:
        print("No later weights did as well on the held-out rows as the untrained model.")
    files = {"Model": "model", "LoRA adapter": "adapter", "Best model": "best/model", "Completions": SAMPLES}
    for label, name in (files | {"Learning curve": CURVE}).items():
        if (folder / name).exists():
            print(f"{label}: {folder / name}")
