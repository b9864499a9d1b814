"""The flags and the printing for turn-based games."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from canter.cli.teams import opponents_by_team
from canter.errors import InvalidHyperparameter

if TYPE_CHECKING:
    from canter.inference.evaluation import Evaluation

Rivals = Annotated[
    list[str] | None,
    Option(
        "--opponent",
        metavar="[TEAM=]WHO",
        help="The opponent in a turn-based game, or the policy that controls a team: `random`, a run folder, or a"
        " function as `FILE.py:NAME`. Repeatable for teams.",
    ),
]
OpeningMoves = Annotated[
    int | None,
    Option(
        min=0,
        metavar="N",
        help="The number of random moves that start each turn-based game. By default 2 between deterministic "
        "trained policies, and otherwise 0.",
    ),
]


def opponent_in(path: Path, words: list[str] | None) -> Any:
    """What `--opponent` names: one player if the run at `path` plays a turn-based game, and otherwise teams."""
    if not words:
        return None
    from canter.game import is_game
    from canter.training.checkpoint.file import CHECKPOINT_FILE, checkpoint_path
    from canter.training.checkpoint.spec import stored_spec

    file = checkpoint_path(path)
    if not is_game(stored_spec(CHECKPOINT_FILE.read_header(file), file).observation_space):
        return opponents_by_team(words)
    if len(words) > 1:
        raise InvalidHyperparameter(f"A game has one opponent, but --opponent was given {len(words)} times.")
    return words[0]


def by_seat(result: "Evaluation") -> dict[str, Any]:
    """A game's results for each seat, for `--json`; empty for any other evaluation."""
    from canter.inference.games import GameEvaluation

    return {"by_seat": list(result.by_seat.values())} if isinstance(result, GameEvaluation) else {}


def game_summary(result: "Evaluation") -> list[str]:
    from canter.inference.games import GameEvaluation

    def rates(found: Mapping[str, float]) -> str:
        return f"won {found['win_rate']:.1%}, drew {found['draw_rate']:.1%}, lost {found['loss_rate']:.1%}"

    if not isinstance(result, GameEvaluation):
        return []
    return [
        f"Of {result.n_episodes:,} games ({result.n_distinct:,} distinct): {rates(result)}",
        *(f"  from seat {seat}: {rates(found)}" for seat, found in result.by_seat.items()),
        f"Rating in training: {result.rating:.0f} +/- {result.rating_margin:.0f}, where random play has 0",
    ]
