"""In a turn-based game: keeping the best policy by its rating.

A rating soon levels off, and its highest value is then a lucky one, of a policy that later training improved on. So the
best policy is the latest whose rating is not clearly under an earlier one.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

from canter.algorithms.multi_agent.league import Standings
from canter.runs.folder import BEST
from canter.training.checkpoint.file import CHECKPOINT_FILE
from canter.training.learner import Learner

if TYPE_CHECKING:
    from canter.trainer import Trainer

_LOOKS = 20
_STANDARD_ERRORS = 1.5


class Score(NamedTuple):
    """A policy's score, whose true value is taken to lie within `margin` of `value`."""

    value: float
    margin: float = 0.0

    def raised(self, bar: float) -> float:
        """The bar is the most that any policy so far has surely reached."""
        return max(bar, self.value - self.margin)

    def clears(self, bar: float) -> bool:
        return self.value + self.margin > bar


def rating_of(learner: Learner) -> Score:
    """The policy's Elo rating and its margin. The rating is NaN for an algorithm that keeps no `standings`."""
    standings = getattr(learner.state.learning.agent, "standings", None)
    if not isinstance(standings, Standings):
        return Score(math.nan, math.nan)
    return Score(float(standings.rating), _STANDARD_ERRORS * standings.standard_error())


class BestRating:
    """Saves a game's best policy by rating during one `train` call. The score in the file is the one to beat."""

    def __init__(self, trainer: "Trainer") -> None:
        assert trainer.log_dir
        self._trainer, self._path = trainer, trainer.log_dir / BEST

    def next_stop(self, step: int) -> int:
        """They follow from the call's last step, which is one of them, so a call that is resumed has the same."""
        target = self._trainer._run.record.target_timesteps
        gap = -(-target // _LOOKS)
        return min((step // gap + 1) * gap, target)

    def look(self) -> dict[str, float]:
        """Keep the policy as it is now if it is the best, and return the metric that says so."""
        trainer, bar = self._trainer, -math.inf
        if self._path.exists():
            best = CHECKPOINT_FILE.read_header(self._path)
            if best.score is None:  # The user saved it there.
                return {}
            bar = best.score if best.first_step == trainer._run.record.first_step else bar
        if not (rating := rating_of(trainer._run.learner)).clears(bar):
            return {}
        trainer._save(self._path, False, rating.raised(bar), None)
        return {"best_step": trainer.num_timesteps}
