"""The flags that say how an env is made, reset, reported on and evaluated."""

import contextlib
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from canter.errors import InvalidHyperparameter

if TYPE_CHECKING:
    from canter.envs.setup import EnvSetup

_PAIR = "KEY=VALUE"
EnvArgs = Annotated[
    list[str] | None,
    Option("--env-arg", metavar=_PAIR, help="A keyword argument for the env's constructor. Repeatable."),
]
Wrappers = Annotated[
    list[str] | None,
    Option(
        "--wrapper",
        metavar="NAME",
        help="An env wrapper: one of Gymnasium's, such as `TimeLimit(50)`, or your own, as `FILE.py:NAME`. Repeatable.",
    ),
]
TrainResetOptions = Annotated[
    list[str] | None,
    Option("--train-reset-option", metavar=_PAIR, help="An entry of `reset(options=...)` in training. Repeatable."),
]
InfoKeys = Annotated[
    list[str] | None,
    Option(
        "--info-key",
        metavar="KEY",
        help="A key of each episode's last `info` to report, as the metric `info/KEY`. Repeatable.",
    ),
]
EvalEnv = Annotated[
    str | None, Option("--eval-env", metavar="ENV", help="The env to evaluate in, if not the training env.")
]
EvalEnvArgs = Annotated[
    list[str] | None,
    Option(
        "--eval-env-arg", metavar=_PAIR, help="A keyword argument for the evaluation env's constructor. Repeatable."
    ),
]
ResetOptions = Annotated[
    list[str] | None,
    Option(
        "--reset-option", metavar=_PAIR, help="An entry of `reset(options=...)` in evaluation episodes. Repeatable."
    ),
]
PlayedOptions = Annotated[
    list[str] | None,
    Option("--reset-option", metavar=_PAIR, help="An entry of `reset(options=...)` in every episode. Repeatable."),
]


def env_setup(
    env_args: list[str] | None = None,
    wrappers: list[str] | None = None,
    train_reset_options: list[str] | None = None,
    info_keys: list[str] | None = None,
    eval_env: str | None = None,
    eval_env_args: list[str] | None = None,
    reset_options: list[str] | None = None,
) -> "EnvSetup":
    from canter.envs.setup import EnvSetup

    return EnvSetup(
        env_kwargs=_pairs(env_args, "--env-arg"),
        wrappers=wrappers or (),
        reset_options=_pairs(train_reset_options, "--train-reset-option"),
        info_keys=info_keys or (),
        eval_env=eval_env,
        eval_env_kwargs=_pairs(eval_env_args, "--eval-env-arg"),
        eval_options=_pairs(reset_options, "--reset-option"),
    )


def typed_setup(setup: "EnvSetup") -> dict[str, list[str]]:
    """The flags that `canter resume` must be given again, since they name code, which no checkpoint stores."""
    from canter.envs.setup import EnvSetup

    missing = EnvSetup.from_stored(setup.stored()).missing()
    words = {
        "wrapper": "wrappers" in missing and [*setup.wrappers],
        "eval-env": "eval_env" in missing and [setup.eval_env],
    }
    return {flag: given for flag, given in words.items() if given}


def in_spaces_of(env: Any, dataset: Any) -> Any:
    """The dataset with the spaces of `env`, for `--dataset-option spaces_of=ENV`; unchanged if `env` is None."""
    if env is None:
        return dataset
    from canter.envs.source import EnvSource

    with contextlib.closing(EnvSource(str(env))) as source:
        return dataset.for_env(source.spec)


def _pairs(assignments: list[str] | None, flag: str) -> dict[str, Any]:
    from canter.config.files import parse_assignments

    try:
        return parse_assignments(assignments or [])
    except InvalidHyperparameter as error:
        raise InvalidHyperparameter(str(error).replace("--set", flag, 1)) from None
