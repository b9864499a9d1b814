"""Warning that GRPO has nothing to learn from, because the completions of each prompt all get the same reward."""

import warnings
from collections.abc import Mapping

from canter.errors import LearningWarning

_GROUPS_AT_FIRST, _GROUPS_LATER = 16, 160


class TieWatch:
    """Warns once when every group ties for many steps. A model that `has_learned` ties more often, so it gets more."""

    def __init__(self, groups_per_step: int, has_learned: bool) -> None:
        self._groups_per_step, self._tied_steps = groups_per_step, 0
        self._has_learned, self._has_warned = has_learned, False

    def note(self, metrics: Mapping[str, float], ends_run: bool) -> None:
        if metrics.get("tied_fraction", 0) < 1:
            self._tied_steps, self._has_learned = 0, True
            return
        self._tied_steps += 1
        enough = _GROUPS_LATER if self._has_learned else 1 if ends_run else _GROUPS_AT_FIRST
        if self._tied_steps * self._groups_per_step >= enough and not self._has_warned:
            self._has_warned = True
            warnings.warn(_advice(self._tied_steps, metrics), LearningWarning, stacklevel=2)


def _advice(n_steps: int, metrics: Mapping[str, float]) -> str:
    cut = metrics["unfinished_fraction"]
    return (
        f"In the last {f'{n_steps} steps' if n_steps > 1 else 'step'}, every group was tied: all completions of a "
        f"prompt got the same reward (on average {metrics['mean_reward']:.3g}), so the rewards taught nothing. "
        + f"{cut:.0%} of them were cut off: raise max_completion_length. "
        * (cut >= 0.5)
        + "Read them in samples.jsonl, in the run folder. If none is right, check the reward function on them, reward "
        "the answer's format too, or start with SFT or easier prompts. If all are right, use harder prompts. If they "
        "are all alike, raise temperature."
    )
