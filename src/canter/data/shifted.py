"""Layouts with a row for each observation, the final one included, and their conversion to transitions."""

import operator
from typing import Literal, TypeAlias

import numpy as np

from canter.data.fields import Fields
from canter.data.rows import blocks, first_row, map_rows, named_rows
from canter.errors import DatasetError
from canter.steps import Tree

Layout: TypeAlias = Literal["transitions", "rlds", "dreamer", "late_rewards"]

_CHOICES = (
    "Give layout='transitions' if every row is a step with its own action and reward; 'rlds' if so, but an episode's "
    "last row holds only its final observation; 'late_rewards' if rewards also come a row late, as in DreamerV3 and "
    "d3rlpy before 1.1; or 'dreamer' if actions do too, as in earlier Dreamers."
)


def may_be_shifted(fields: Fields) -> bool:
    if fields.next_observations is not None or fields.final_observations is not None:
        return False
    return fields.is_early_d3rlpy or any(x is not None for x in (fields.is_first, fields.is_last, fields.discounts))


def find_layout(fields: Fields, last: np.ndarray) -> Layout:
    """Detect the layout from where its zero padding lies. A zero can also be real, so only a clear pattern counts."""
    first, rewards = np.append(0, last[:-1] + 1), fields.rewards
    if fields.is_last is not None and fields.is_last.any():
        last = last[fields.is_last[last]]
    starts_unpaid, ends_unpaid = (rewards is None or not rewards[rows].any() for rows in (first, last))
    if fields.is_early_d3rlpy:
        if starts_unpaid:
            return "late_rewards"
        if rewards[first].all():  # A reset pays nothing, so these were given to d3rlpy unshifted.
            return "transitions"
        raise DatasetError(f"it is from d3rlpy before 1.1, but some of its episodes start with a reward. {_CHOICES}")
    is_zero = _zero_rows(fields.actions)
    pads_start = starts_unpaid and is_zero[first].all()
    pads_end = (starts_unpaid or ends_unpaid) and is_zero[last].all()
    is_real = all(rows.dtype.kind == "f" for _, rows in named_rows("actions", fields.actions))
    if pads_start and not pads_end and is_real and is_zero.sum() == len(first):
        return "dreamer"
    if pads_end and not pads_start and fields.is_last is not None:
        if not starts_unpaid or rewards is None or not rewards.any():
            return "rlds"
        if not ends_unpaid and is_real and is_zero.sum() == len(last):
            return "late_rewards"
    if not (pads_start or pads_end) and fields.is_last is None:
        return "transitions"
    raise DatasetError(
        f"Writers that use is_first, is_last or discount shift their rows, and this data does not show how. {_CHOICES}"
    )


def unshift(fields: Fields, last: np.ndarray, layout: Layout) -> None:
    """Makes a transition of each row but an episode's last. Arrays are replaced one by one, to save memory."""
    if fields.next_observations is not None or fields.final_observations is not None:
        raise DatasetError(f"layout={layout!r} was given, but the data has its next observations, so is not shifted.")
    first = np.append(0, last[:-1] + 1)
    _check_nothing_is_lost(fields, first, last, layout)
    early, late = np.ones((2, last[-1] + 1), bool)
    early[last], late[first] = False, False
    lengths, last = (last - first)[last > first], last[last > first]
    if not len(last):
        raise DatasetError(f"Every episode has one row, which in layout={layout!r} is no step.")
    flags = {name: x[last] for name in ("terminals", "timeouts", "dones") if (x := getattr(fields, name)) is not None}
    if "terminals" not in flags and fields.discounts is not None:
        flags["terminals"] = fields.discounts[last - (layout == "rlds")] == 0
        fields.unused = tuple(name for name in fields.unused if name != "discount")
    fields.episode_ids = fields.episode_starts = fields.is_first = fields.is_last = fields.steps = None
    fields.discounts, fields.episode_ends = None, np.cumsum(lengths)
    for name, values in flags.items():
        setattr(fields, name, np.zeros(fields.episode_ends[-1], bool))
        getattr(fields, name)[fields.episode_ends - 1] = values
    fields.final_observations = map_rows(operator.itemgetter(last), fields.observations)
    acted = late if layout == "dreamer" else early
    kept = {
        "observations": early,
        "actions": acted,
        "propensities": acted,
        "rewards": early if layout == "rlds" else late,
    }
    for name, is_kept in kept.items():
        if getattr(fields, name) is not None:
            setattr(fields, name, map_rows(lambda x, is_kept=is_kept: _compressed(x, is_kept), getattr(fields, name)))
    if layout != "rlds" and fields.schema is None and _is_one_hot(fields.actions):  # As Dreamer stores a choice.
        fields.actions = fields.actions.argmax(axis=1)


def _check_nothing_is_lost(fields: Fields, first: np.ndarray, last: np.ndarray, layout: Layout) -> None:
    if fields.is_first is not None and not (is_start := fields.is_first[first]).all():
        raise DatasetError(
            f"is_first is unset in row {first[is_start.argmin()]}, so the data takes up an episode midway, as a chunk "
            "of a replay buffer does. Save whole episodes."
        )
    padding = last if layout == "rlds" else first
    if fields.rewards is not None and len(paid := padding[fields.rewards[padding] != 0]):
        raise DatasetError(
            f"rewards is {fields.rewards[paid[0]]} in row {paid[0]}, where layout={layout!r} has only padding, so it "
            f"would be lost. If it means nothing, set it to 0. Otherwise the layout is another. {_CHOICES}"
        )


def _compressed(array: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """In blocks, since indexing by a mask first makes eight bytes of index for each row."""
    kept, start = np.empty((np.count_nonzero(is_kept), *array.shape[1:]), array.dtype), 0
    for block in blocks(array):
        rows = array[block][is_kept[block]]
        kept[start : start + len(rows)] = rows
        start += len(rows)
    return kept


def _zero_rows(actions: Tree) -> np.ndarray:
    parts = [~rows.reshape(len(rows), -1).any(axis=1) for _, rows in named_rows("actions", actions)]
    return np.logical_and.reduce(parts)


def _is_one_hot(actions: Tree) -> bool:
    if not isinstance(actions, np.ndarray) or actions.dtype.kind != "f" or actions.ndim != 2 or actions.shape[1] < 2:
        return False
    return first_row(lambda x: ((x != 0).sum(axis=1) != 1) | (x.sum(axis=1) != 1), actions) is None
