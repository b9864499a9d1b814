"""`canter values`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from canter.cli.results import Stored
from canter.errors import InvalidHyperparameter


def values(
    path: Stored,
    obs: Annotated[
        str,
        Argument(metavar="OBS", help="One unnormalized observation, or a list of them, as JSON or as a `.json` file."),
    ],
    action: Annotated[str | None, Option(metavar="JSON", help="The action to give the Q-value of.")] = None,
    action_mask: Annotated[
        str | None, Option(metavar="JSON", help="The action mask, for an env that gives its mask in `info`.")
    ] = None,
    state: Annotated[
        str | None, Option(metavar="JSON", help="The global state, for a team's centralized critic.")
    ] = None,
) -> None:
    """Print an agent's action and values for an observation.

    The output is JSON. It has the action, and the state value, Q-values and action probabilities if the algorithm
    learns them.
    """
    given = {"OBS": obs, "--action": action, "--action-mask": action_mask, "--state": state}
    seen, chosen, mask, whole = (None if text is None else _read(name, text) for name, text in given.items())
    from canter.inference.values import offered
    from canter.trainer import Trainer

    with Trainer.from_checkpoint(path, device="cpu") as trainer:
        calls = {
            "value": lambda: trainer.value(seen, action_mask=mask, state=whole),
            "q_values": lambda: trainer.q_values(seen, chosen, action_mask=mask),
            "action_probabilities": lambda: trainer.action_probabilities(seen, action_mask=mask),
        }
        # What was asked for and does not exist is refused by its own call.
        wanted = [*(offered(trainer._inference) or ["value"]), *(["q_values"] if action is not None else [])]
        found = {name: call() for name, call in calls.items() if name in wanted}
        found = {"action": trainer._inference.predict_by_name(seen, True, (0,), mask)} | found
    import msgspec

    print(msgspec.json.encode(found, enc_hook=lambda array: array.tolist()).decode())  # Minus infinity becomes null.


def _read(name: str, text: str) -> Any:
    from canter.config.paths import user_path

    try:
        return json.loads(user_path(Path(text)).read_bytes() if text.lower().endswith(".json") else text)
    except (ValueError, RecursionError) as error:
        raise InvalidHyperparameter(f"{name} must be JSON, such as [0.1, -2], or a .json file: {error}") from None
