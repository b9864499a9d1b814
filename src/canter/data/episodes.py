"""Checking a file's fields, and dividing their rows into episodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from canter.config.kinds import parse
from canter.data.ends import Ends, Note, read_ends
from canter.data.fields import BOUNDARIES, FLAGS, Fields
from canter.data.fitting import fit, infer_actions, infer_observations
from canter.data.missing_steps import MissingSteps, rows_before_skips
from canter.data.rows import as_column, as_flags, blocks, check_length, check_numbers, map_rows, named_rows, show
from canter.data.shifted import Layout, find_layout, may_be_shifted, unshift
from canter.errors import DatasetError
from canter.spaces import leaves
from canter.steps import Tree


@dataclass(frozen=True, eq=False)
class Episodes:
    """Inside an episode a step leads to the next row, so only the final observations are stored apart.

    Unless `has_final`, an episode's final observation repeats its last row's. `has_declared_spaces` is false if the
    spaces were inferred from the data. `notes` has the bits of `Note` for each episode's end.
    """

    observation_space: Space
    action_space: Space
    has_declared_spaces: bool
    observations: Tree
    actions: Tree
    rewards: np.ndarray | None
    lengths: np.ndarray
    terminated: np.ndarray
    final_observations: Tree
    has_final: np.ndarray
    notes: np.ndarray
    propensities: np.ndarray | None = None
    schema: Any = None
    unused: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.propensities is not None:
            _check_propensities(self.propensities, self.action_space)


PER_STEP = ("observations", "actions", "rewards", "propensities")
PER_EPISODE = ("lengths", "terminated", "final_observations", "has_final", "notes")


def assemble(
    fields: Fields,
    time_limit: int | None = None,
    ends: Ends | None = None,
    layout: Layout | None = None,
    missing_steps: MissingSteps | None = None,
) -> Episodes:
    ends, layout = parse("ends", ends, Ends | None), parse("layout", layout, Layout | None)
    missing_steps = parse("missing_steps", missing_steps, MissingSteps | None)
    n_rows = _check(fields)
    if layout != "transitions" and (layout or may_be_shifted(fields)):
        last = _last_rows(fields, n_rows, None if layout else time_limit, ends)[0]
        if (layout := layout or find_layout(fields, last)) != "transitions":
            unshift(fields, last, layout)
            n_rows = fields.episode_ends[-1]
    last, is_stated, at_gap = _last_rows(fields, n_rows, time_limit, ends)
    lengths = np.diff(last, prepend=-1)
    if time_limit and lengths.max() > time_limit:
        row = (last - lengths + 1)[(lengths > time_limit).argmax()]
        raise DatasetError(f"The episode that starts in row {row} is longer than time_limit={time_limit}.")
    terminated, notes = read_ends(fields, last, is_stated, at_gap, time_limit, ends)
    has_next = fields.next_observations is not None or fields.final_observations is not None
    if fields.steps is not None and not has_next and missing_steps != "ignore":
        skips = rows_before_skips(fields.steps, last)
        if missing_steps == "cut":
            places = np.searchsorted(last, skips)
            last, terminated, notes = (
                np.insert(x, places, new) for x, new in ((last, skips), (terminated, False), (notes, 0))
            )
            lengths = np.diff(last, prepend=-1)
        elif fields.rewards is not None:
            notes[np.searchsorted(last, skips)] |= Note.SKIP.value

    observations, finals = fields.observations, fields.final_observations
    has_final = np.full(len(last), has_next)
    if finals is None:
        following = observations if fields.next_observations is None else fields.next_observations
        finals = map_rows(lambda x, like: x[last].astype(like.dtype, copy=False), following, observations)
    observation_space, action_space = fields.spaces or (
        infer_observations(observations, finals),
        infer_actions(fields.actions),
    )
    return Episodes(
        observation_space,
        action_space,
        fields.spaces is not None,
        fit("observations", observation_space, observations),
        fit("actions", action_space, fields.actions, bounds="clip"),
        _as_floats(fields.rewards),
        lengths,
        terminated,
        fit("final_observations", observation_space, finals),
        has_final,
        notes,
        _as_floats(fields.propensities),
        fields.schema,
        fields.unused,
    )


def _as_floats(column: np.ndarray | None) -> np.ndarray | None:
    return None if column is None else column.astype(np.result_type(column, np.float32), copy=False)


def _check_propensities(propensities: np.ndarray, action_space: Space) -> None:
    is_density = any(isinstance(leaf, Box) for (leaf,) in leaves(action_space))
    largest = np.inf if is_density else 1 + 1e-6  # A softmax in float32 can round up.
    if (bad := (propensities <= 0) | (propensities > largest)).any():
        needed = (
            "density of the logged action, above 0" if is_density else "probability of the logged action, in (0, 1]"
        )
        raise DatasetError(
            f"propensities is {propensities[bad.argmax()]} in row {bad.argmax()}, but must be the logging policy's "
            f"{needed}. If a file's column is something else, give keys={{'propensities': None}}."
        )


def _check(fields: Fields) -> int:
    """Validate the fields and return the number of rows. Flags become bool, and scalar fields `[n]`."""
    n_rows = max((len(np.atleast_1d(array)) for _, array in named_rows("actions", fields.actions)), default=0)
    if not n_rows:
        raise DatasetError("actions has no rows.")
    for name in ("actions", "observations", "next_observations", "rewards", "costs", "propensities", "steps", *FLAGS):
        if getattr(fields, name) is not None:
            check_numbers(name, getattr(fields, name), n_rows)
    for name in ("rewards", "costs", "propensities", "steps", "episode_ids", *FLAGS):
        if getattr(fields, name) is not None:
            setattr(fields, name, (as_flags if name in FLAGS else as_column)(name, getattr(fields, name)))
    if (costs := _as_floats(fields.costs)) is not None:
        fields.rewards, fields.costs = (0 if fields.rewards is None else fields.rewards) - costs, None
    if fields.episode_ids is not None:
        check_length("episode_ids", fields.episode_ids, n_rows)
        if fields.episode_ids.dtype.kind == "f":
            check_numbers("episode_ids", fields.episode_ids, n_rows)
    if fields.episode_ends is not None:
        fields.episode_ends = checked_ends("episode_ends", fields.episode_ends, n_rows)
        if fields.final_observations is not None:
            check_numbers("final_observations", fields.final_observations, len(fields.episode_ends), "episode_ends")
    if fields.next_observations is not None:
        now, then = (
            {label: array.shape[1:] for label, array in named_rows("rows", tree)}
            for tree in (fields.observations, fields.next_observations)
        )
        if now != then:
            raise DatasetError(f"next_observations has the shapes {then}, but observations has {now}.")
    return n_rows


def checked_ends(name: str, ends: np.ndarray, n_rows: int) -> np.ndarray:
    ends = as_column(name, ends)
    if ends.dtype.kind not in "iu" or not len(ends):
        raise DatasetError(f"{name} must list the row after each episode's last, got {ends.dtype} {show(ends)}.")
    ends = ends.astype(np.int64)
    if (empty := np.diff(ends, prepend=0) < 1).any():
        raise DatasetError(f"{name} is {ends[empty.argmax()]} in row {empty.argmax()}, which leaves an episode empty.")
    if ends[-1] != n_rows:
        raise DatasetError(f"{name} is {ends[-1]} in row {len(ends) - 1}, its last, but actions has {n_rows:,} rows.")
    return ends


def _last_rows(
    fields: Fields, n_rows: int, time_limit: int | None, ends: Ends | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each episode's last row, whether an id or an index says so, and whether only a jump in the data does."""
    ended = _stated_ends(fields, n_rows)
    is_stated = ended is not None
    ended = np.zeros(n_rows, bool) if ended is None else ended
    for name in ("terminals", "timeouts", "dones"):
        if (flags := getattr(fields, name)) is None:
            continue
        if (
            is_stated
            and len(inside := np.flatnonzero(flags & ~ended))
            and not _are_lives(fields, inside, flags | ended)
        ):
            raise DatasetError(
                f"{name} is set in row {inside[0]}, but that row's episode goes on after it. Set it only on an "
                "episode's last row, and drop any rows that follow a true end."
            )
        ended |= flags
    if time_limit and not is_stated and fields.timeouts is None:
        _cut_at_limit(ended, time_limit)
    if fields.steps is not None and (back := (fields.steps[1:] <= fields.steps[:-1]) & ~ended[:-1]).any():
        row = back.argmax() + 1
        raise DatasetError(
            f"steps goes from {fields.steps[row - 1]} to {fields.steps[row]} in row {row}, inside an episode. Sort the "
            "rows by episode and then by step, and mark each episode's end."
        )
    gaps = np.zeros(n_rows, bool) if fields.next_observations is None else _gaps(fields, n_rows) & ~ended
    ended |= gaps
    if not ended.any() and ends != "truncated":
        raise DatasetError(
            f"No episode ends: terminals and timeouts are unset in every row from 0 to {n_rows - 1}. Mark each "
            "episode's last row, or give time_limit= if episodes are cut after a fixed number of steps. For one long "
            "series, give ends='truncated'; for a separate decision in each row, ends='terminated' and time_limit=1."
        )
    ended[-1] = True
    last = np.flatnonzero(ended)
    return last, is_stated & ~gaps[last], gaps[last]


def _are_lives(fields: Fields, inside: np.ndarray, ended: np.ndarray) -> bool:
    """Whether the flags in these rows part several episodes of one id, as when a machine is replaced.

    A flag that stays set, or that comes a row early or late, would leave an episode of one row beside each.
    """
    if any(getattr(fields, name) is not None for name in BOUNDARIES if name != "episode_ids"):
        return False
    return bool((ended[inside - 1] | ended[inside + 1]).mean() < 0.5)


def _stated_ends(fields: Fields, n_rows: int) -> np.ndarray | None:
    """Each episode's last row, if the file says which rows belong together."""
    if all(getattr(fields, name) is None for name in BOUNDARIES):
        return None
    ended = np.zeros(n_rows, bool)
    ended[-1] = True
    if fields.episode_ends is not None:
        ended[fields.episode_ends - 1] = True
    for starts in (fields.episode_starts, fields.is_first):
        if starts is not None:
            ended[:-1] |= starts[1:]
    if fields.is_last is not None:
        ended |= fields.is_last
    if (ids := fields.episode_ids) is not None:
        starts = np.flatnonzero(np.append(True, ids[1:] != ids[:-1]))
        if len(again := np.delete(starts, np.unique(ids[starts], return_index=True)[1])):
            raise DatasetError(
                f"episode_ids goes back to an earlier episode in row {again[0]}. Sort the rows by episode and then by "
                "step."
            )
        ended[starts - 1] = True
    return ended


def _cut_at_limit(ended: np.ndarray, time_limit: int) -> None:
    """Mark an end in `ended` every `time_limit` steps, counting from the previous end."""
    stops = np.append(np.flatnonzero(ended) + 1, len(ended))
    starts = np.append(0, stops[:-1])
    is_long = stops - starts >= time_limit
    for start, stop in zip(starts[is_long], stops[is_long], strict=True):
        ended[start + time_limit - 1 : stop : time_limit] = True


def _gaps(fields: Fields, n_rows: int) -> np.ndarray:
    gaps = np.zeros(n_rows, bool)

    def compare(observations: np.ndarray, following: np.ndarray) -> None:
        # The two may have been stored at different precisions.
        dtype = min(observations.dtype, following.dtype, key=lambda x: (x.kind != "f", x.itemsize))
        for block in blocks(observations[1:]):
            now, then = observations[1:][block], following[:-1][block]
            if dtype.kind == "f":
                now, then = now.astype(dtype, copy=False), then.astype(dtype, copy=False)
            gaps[:-1][block] |= (now != then).reshape(len(now), -1).any(axis=1)

    map_rows(compare, fields.observations, fields.next_observations)
    return gaps
