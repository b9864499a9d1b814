"""Whether each episode terminated or was truncated, and where the data leaves that ambiguous."""

import enum
from typing import Literal, TypeAlias

import numpy as np

from canter.data.fields import Fields
from canter.errors import DatasetError

Ends: TypeAlias = Literal["terminated", "truncated"]

_SAMPLED_ROWS = 100_000


class Note(enum.IntEnum):
    """Bit flags on an episode's end. All but the last are ambiguities, which only the user can settle."""

    UNMARKED = 1
    LONGEST = 2
    GAP = 4
    ODD_PAYMENT = 8
    SKIP = 16
    ONLY_PAYMENT = 32


def read_ends(
    fields: Fields,
    last: np.ndarray,
    is_stated: np.ndarray,
    at_gap: np.ndarray,
    time_limit: int | None,
    ends: Ends | None,
) -> tuple[np.ndarray, np.ndarray]:
    """For each episode, whether it terminated, and its note. A termination on the step of a timeout is still one.

    `is_stated` marks the episodes that an id or an index ends, and `at_gap` those that only a jump in the data does.
    """
    lengths, notes = np.diff(last, prepend=-1), np.zeros(len(last), np.uint8)
    is_cut = lengths == time_limit if fields.timeouts is None else fields.timeouts[last]
    terminated, is_open = np.zeros((2, len(last)), bool)
    is_longest = (lengths == lengths.max()) & (lengths > 1)
    if fields.terminals is not None:
        terminated = fields.terminals[last]
    elif fields.dones is None:
        is_open = is_stated & ~is_cut & (lengths != time_limit)
        if fields.timeouts is None and not is_stated.any() and ends == "terminated":  # Only time_limit ends any.
            is_open = is_cut
        notes[is_open] = Note.UNMARKED
    else:
        terminated = fields.dones[last] & ~is_cut
        if fields.timeouts is None and time_limit is None:
            is_open = terminated.copy()
            if (is_longest & is_open).sum() > 1:
                terminated &= ~is_longest
                notes[is_longest & is_open] = Note.LONGEST
    # Jumps that all come after the same number of steps, which no episode exceeds, are a time limit.
    if is_stated.any() or at_gap.sum() < 2 or not is_longest[at_gap].all():
        notes[at_gap] = Note.GAP
    if ends is not None:
        terminated[is_open], notes[is_open] = ends == "terminated", 0
    if fields.rewards is not None and fields.next_observations is None and fields.final_observations is None:
        notes[~terminated] |= int(_payment_note(fields.rewards, last, lengths, terminated))
    if ends == "truncated":
        notes &= Note.ONLY_PAYMENT.value
    elif ends == "terminated":
        is_paid = notes >= Note.ODD_PAYMENT
        terminated[is_paid], notes[is_paid] = True, 0
        if not (is_open.any() or is_paid.any() or terminated.all()):
            raise DatasetError(
                f"ends='terminated' was given, but the data says that {(~terminated).sum():,} of its episodes were "
                "cut off. ends is only for those that it leaves in doubt."
            )
    return terminated, notes if fields.rewards is not None else np.zeros_like(notes)


def _payment_note(rewards: np.ndarray, last: np.ndarray, lengths: np.ndarray, terminated: np.ndarray) -> int:
    """The note for truncated episodes that end on a terminal reward, which bootstrapping would count many times."""
    paid, is_inner = rewards[last[~terminated]].astype(np.float64), np.ones(len(rewards), bool)
    is_inner[last] = False
    if not paid.any() or not is_inner.any():
        return 0
    first = rewards[is_inner.argmax()]
    low, high = (float(extreme(rewards, where=is_inner, initial=first)) for extreme in (np.min, np.max))
    if low == high == 0:
        # If true ends pay far more often than cuts do, the few cuts that pay may be true ends that lack their flag.
        usual = np.count_nonzero(rewards[last[terminated]]) / max(1, terminated.sum())
        return Note.ONLY_PAYMENT if np.count_nonzero(paid) / len(paid) >= usual / 2 else Note.ODD_PAYMENT
    if len(rewards) - len(last) < 10:  # Too few to say what an ordinary reward is.
        return 0
    if paid.min() < low - 2 * (high - low) or paid.max() > high + 2 * (high - low):
        return Note.ODD_PAYMENT
    rows = last[~terminated & (lengths > 1)]
    if len(rows) < 5:
        return 0
    sample = np.random.default_rng(0).integers(len(rewards), size=_SAMPLED_ROWS)
    inner = np.append(rewards[sample[is_inner[sample]]], first).astype(np.float64)
    before = last[~terminated & (lengths > 2)] - 1
    jumps, earlier = (np.abs(rewards[x].astype(np.float64) - rewards[x - 1]) for x in (rows, before))
    # Two independent rewards differ by at most 1.42 standard deviations on average. A trend shows a step earlier too.
    usual_jump = max(inner.std(), earlier.sum() / max(1, len(earlier)))
    return Note.ODD_PAYMENT if jumps.mean() - 3 * jumps.std() / np.sqrt(len(rows)) > 2 * usual_jump else 0


def doubts(notes: np.ndarray, lengths: np.ndarray) -> str:
    """A message that says which episode ends are ambiguous and how to settle them, or an empty string."""
    found = []
    for note, question in _QUESTIONS.items():
        if (has := (notes & note.value) > 0).any():
            index = has.argmax()
            facts = {"count": f"{has.sum():,}", "row": lengths[: index + 1].sum() - 1, "length": lengths[index]}
            found.append(question.format(**facts))
    return " ".join(found)


_QUESTIONS = {
    Note.UNMARKED: (
        "The data does not say how {count} of its episodes end. Give ends='terminated' if nothing can follow their "
        "last rows, or ends='truncated' if the recording stopped while they went on. If some do each, mark the true "
        "ends in a column named terminated."
    ),
    Note.LONGEST: (
        "The data does not tell terminations from time limits, and its {count} longest episodes all have {length} "
        "steps. Give time_limit={length} if they were cut off there, or ends='terminated' if every end is a true one."
    ),
    Note.GAP: (
        "next_observations differs from the next row's observation in {count} rows that end no episode, first in row "
        "{row}, so returns would stop there. Put the rows in time order, or give ends='truncated' if each transition "
        "is right as it stands, or keys={{'next_observations': None}} if that field is something else."
    ),
    Note.SKIP: (
        "Steps are missing inside {count} episodes, as in the one that ends in row {row}: the step or time rises by "
        "more than its usual interval. Give missing_steps='cut' if rows were left out, so that no transition spans "
        "them, or missing_steps='ignore' if each row does lead to the next."
    ),
    Note.ODD_PAYMENT: (
        "{count} episodes are cut off with no final observation, the first in row {row}, and their last rewards are "
        "unlike the other rows'. Give ends='terminated' if those are terminal rewards, or ends='truncated' if such "
        "rewards would have continued."
    ),
}
