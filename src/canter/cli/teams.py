"""`--opponent`, and the returns of teams and agents as commands print them."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from canter.errors import InvalidHyperparameter

if TYPE_CHECKING:
    from canter.inference.evaluation import Evaluation

Opponents = Annotated[
    list[str] | None,
    Option(
        "--opponent",
        metavar="TEAM=WHO",
        help="A fixed policy for a team that should not learn: `random`, `frozen` (its initial weights), a run "
        "folder, or a function as `FILE.py:NAME`. Repeatable.",
    ),
]
_MOST_AGENTS_SHOWN = 12


def opponents_by_team(words: list[str] | None) -> dict[str, Any]:
    from canter.envs.by_name import maker_named

    found: dict[str, Any] = {}
    for word in words or ():
        team, _, who = word.partition("=")
        if not who or team in found:
            raise InvalidHyperparameter(f"--opponent needs TEAM=WHO, once for each team; got {word!r}.")
        found[team] = maker_named(who) or who
    return found


def with_opponents(keys: Mapping[str, Any], words: list[str] | None, had: Any = None) -> dict[str, Any]:
    """The config with `--opponent` applied, which overrides the config's opponents or those that the run `had`."""
    own = keys.get("opponents", had)
    return (
        {**keys, "opponents": (own if isinstance(own, dict) else {}) | opponents_by_team(words)} if words else {**keys}
    )


def typed_scripts(words: list[str] | None) -> dict[str, list[str]]:
    """The `--opponent` flags that `canter resume` must be given again, since they name code."""
    return {"opponent": scripts} if (scripts := [word for word in words or () if ".py:" in word]) else {}


def return_lines(result: "Evaluation") -> list[str]:
    """A line for each team's return, and for each agent's if there are few agents."""
    shown = {f"team {name}": x for name, x in result.team_returns.items()}
    shown |= result.agent_returns if len(result.agent_returns) <= _MOST_AGENTS_SHOWN else {}
    return [f"Return of {name}: {x.mean():.1f} +/- {x.std():.1f}" for name, x in shown.items()]


def brief_returns(metrics: Mapping[str, float], total: float) -> str:
    """The returns in one line: each team's, or else the run's `total` if it has one, or else each agent's."""
    from canter.team import AGENT_RETURN, TEAM_RETURN

    def listed(prefix: str) -> str:
        return ", ".join(f"{k.removeprefix(prefix)} {x:.1f}" for k, x in metrics.items() if k.startswith(prefix))

    return listed(TEAM_RETURN) or (f"{total:.1f}" if math.isfinite(total) else listed(AGENT_RETURN))
