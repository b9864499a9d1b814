"""What a reader finds in a file, and the names that those fields go by."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium.spaces import Space

from canter.data.naming import find_column, listed
from canter.data.rows import check_length
from canter.errors import DatasetError, InvalidHyperparameter, unknown_name
from canter.steps import Tree

Keys: TypeAlias = Mapping[str, str | Sequence[str] | None]
"""For a field, the user's own name for it, or several to be set side by side, or None to go without."""

USUAL_NAMES = {
    "observations": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "costs": (),  # Only by `keys`: beside rewards, a column of that name may be a constraint's, or part of them.
    "propensities": ("propensities", "propensity", "action_prob", "action_probability"),
    "next_observations": (
        "next_observations",
        "next_observation",
        "next_obs",
        "obs_next",
        "next_states",
        "next_state",
        "new_obs",
    ),
    "terminals": ("terminals", "terminal", "terminations", "terminated", "terminateds", "is_terminal", "is_terminated"),
    "timeouts": (
        "timeouts",
        "timeout",
        "truncations",
        "truncated",
        "truncateds",
        "is_truncated",
        "time_limit_truncated",
    ),
    "dones": ("dones", "done", "is_done"),
    "episode_ids": ("episode_ids", "episode_id", "episode_index", "episode"),
    "episode_starts": ("episode_starts", "episode_start"),
    "is_first": ("is_first",),
    "is_last": ("is_last",),
    "episode_ends": ("episode_ends",),
    "steps": ("steps", "step", "timesteps", "timestep"),
}
VECTORS = ("observations", "actions", "next_observations")
FLAGS = ("terminals", "timeouts", "dones", "episode_starts", "is_first", "is_last")
BOUNDARIES = ("episode_ids", "episode_starts", "episode_ends", "is_first", "is_last")
_COST_WORDS = [("cost",), ("costs",), ("loss",), ("penalty",)]
_FIELD_NAMED = {name: field for field, names in USUAL_NAMES.items() for name in names}
# A name with one of these words may belong to that field.
_HINTS = {
    "observations": re.compile(r"obs|observations?|states?"),
    "actions": re.compile(r"acts?|actions?"),
    "rewards": re.compile(r"rews?|rewards?"),
    "terminals": re.compile(r"terminals?|terminat(ed|ions?)"),
    "timeouts": re.compile(r"timed?_?outs?|trunc(at(ed|ions?))?"),
    "dones": re.compile(r"dones?"),
}
# With one of these, a name more likely tells about a field than holds a part of it, as `action_name` does.
_ABOUT = re.compile(
    r"(log)?prob[a-z]*|logps?|logits|dist|names?|labels?|ids?|masks?|spaces?|dims?|shape|mean|std|date|time(stamp)?|cost"
)


@dataclass
class Fields:
    """Unchecked arrays with a row for each step, but for `episode_ends` and `final_observations`: one an episode.

    `dones` marks an end without saying which kind. `episode_ends` holds the row after each episode's last.
    `schema` is a table's, and is only passed on. `unused` names the columns or arrays that were not read.
    `is_first`, `is_last`, `discounts` and `is_early_d3rlpy` are signs that the rows may be shifted.
    """

    observations: Tree
    actions: Tree
    rewards: Any = None
    next_observations: Tree = None
    terminals: Any = None
    timeouts: Any = None
    dones: Any = None
    episode_ids: Any = None
    episode_starts: Any = None
    episode_ends: Any = None
    steps: Any = None
    final_observations: Tree = None
    spaces: tuple[Space, Space] | None = None
    propensities: Any = None
    schema: Any = None
    unused: tuple[str, ...] = ()
    is_first: Any = None
    is_last: Any = None
    discounts: Any = None
    is_early_d3rlpy: bool = False
    costs: Any = None


def check_keys(keys: Any) -> None:
    if not isinstance(keys, Mapping):
        raise InvalidHyperparameter(f"keys must map fields to names, as in {{'rewards': 'profit'}}; got {keys!r}.")
    for field, names in keys.items():
        if field not in USUAL_NAMES:
            raise unknown_name("field", field, USUAL_NAMES)
        is_list = isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)
        takes_list = field in (*VECTORS, "episode_ids")
        if not (isinstance(names, str) or (is_list and takes_list) or names is None):
            needed = "a name, or a list of names" if takes_list else "a name"
            raise InvalidHyperparameter(f"keys[{field!r}] must be {needed}, got {names!r}.")
        if names is None and field in ("observations", "actions"):
            raise InvalidHyperparameter(f"keys[{field!r}] is None, but a dataset cannot go without {field}.")


def match_names(names: Sequence[str], keys: Keys, has_episodes: bool = False) -> dict[str, list[str]]:
    """For each field that the file has, its names there. Letter case, spaces and punctuation do not count.

    A name that is left over, but looks like part of a field that `keys` does not settle, is refused or warned of.
    """
    matched = {field: _given(field, given, names) for field, given in keys.items() if given is not None}
    settled = {*keys, *["is_first"] * ("episode_starts" in keys)}
    taken = {name for given in matched.values() for name in given}
    parts = defaultdict(list)
    for name in names:
        if name not in taken and (part := _as_part(name)):
            parts[part.field].append(part)
    for field in USUAL_NAMES:
        if field in parts and field not in settled:
            found = _following(matched.get("observations", []), parts[field]) if field == "next_observations" else []
            if found := found or _whole(field, parts[field]):
                matched[field] = found
    has_episodes = has_episodes or bool(matched.keys() & {*BOUNDARIES})
    needed = ["observations", "actions"]
    if not matched.keys() & {"episode_ends", "costs"}:  # The first is Diffusion Policy's, and for demonstrations.
        needed.append("rewards")
    if not (has_episodes or "dones" in matched or "episode_ids" in keys):
        needed.append("terminals")
    left = unused_names(names, matched)
    alike = {field: [name for name in left if _hints_at(field, name)] for field in _HINTS if field not in keys}
    if missing := [field for field in needed if field not in matched and field not in keys]:
        raise _missing(missing, names, alike[missing[0]])
    if "next_observations" not in matched and "next_observations" not in keys:
        observed = {_words(name) for name in matched["observations"]}
        alike["next_observations"] = [name for name in left if _without_next(_words(name)) in observed]
    _tell_of_left_out(alike, matched, has_episodes)
    if "rewards" in matched and _words(name := matched["rewards"][0])[-1:] in _COST_WORDS:
        advice = f"To keep it low, give keys={{'costs': {name!r}}} in place of rewards."
        warnings.warn(f"{name!r} is read as a reward, so training makes it as high as it can. {advice}", stacklevel=4)
    return matched


def unused_names(names: Sequence[str], matched: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    used = {name for found in matched.values() for name in found}
    return tuple(name for name in names if name not in used)


def read_arrays(names: Sequence[str], keys: Keys, read: Callable[[str], Tree], has_episodes: bool = False) -> Fields:
    """For formats that hold an array for each name."""
    matched = match_names(names, keys, has_episodes)
    found = {field: side_by_side(field, parts, read) for field, parts in matched.items()}
    fields = Fields(**found, unused=unused_names(names, matched))
    if "discount" in fields.unused and isinstance(fields.rewards, np.ndarray):
        discounts = read("discount")
        if isinstance(discounts, np.ndarray) and discounts.size == fields.rewards.size:
            fields.discounts = discounts.reshape(-1)
    return fields


def side_by_side(field: str, names: Sequence[str], read: Callable[[str], Tree]) -> Tree:
    if len(names) == 1:
        return read(names[0])
    parts = [read(name) for name in names]
    for name, part in zip(names, parts, strict=True):
        if not isinstance(part, np.ndarray):
            raise DatasetError(f"{name!r} is a group, so it cannot be set beside the other parts of {field}.")
        check_length(name, part, len(np.atleast_1d(parts[0])), names[0])
    return np.concatenate([part.reshape(len(part), math.prod(part.shape[1:])) for part in parts], axis=1)


def _missing(fields: Sequence[str], names: Sequence[str], alike: Sequence[str]) -> DatasetError:
    """The error explains the first of `fields`, and names the rest so that one more try can give them all."""
    field, *rest = fields
    otherwise = ", or several names" if field in VECTORS else ", or None to go without"
    hint = f" {_listed(alike)} may belong to it." if alike else ""
    if field == "terminals":
        hint += " Or name what tells episodes apart, as keys={'episode_ids': NAME}."
        hint += " For one long series, or a separate decision in each row, give keys={'episode_ids': None}."
    if field == "rewards":
        hint += " For an amount to keep low, give keys={'costs': NAME}."
    if rest:
        hint += f" Also missing: {', '.join(rest).replace('terminals', 'terminals or episode_ids')}."
    return DatasetError(
        f"{field} is missing: none of {_listed(names)} has one of its usual names ({', '.join(USUAL_NAMES[field])}). "
        f"Give its name as keys={{{field!r}: NAME}}{otherwise}.{hint}"
    )


def _listed(names: Sequence[str]) -> str:
    return f"[{listed(names)}]"


def _given(field: str, given: str | Sequence[str], names: Sequence[str]) -> list[str]:
    found = [find_column(wanted, names) for wanted in ([given] if isinstance(given, str) else given)]
    if len(set(found)) < len(found):
        raise DatasetError(f"keys[{field!r}] names a column twice, in {_listed(found)}.")
    return found


class _Part(NamedTuple):
    """A name that starts with a field's, its `stem`. `rest` has the words and numbers after that."""

    field: str
    stem: str
    rest: tuple[str, ...]
    name: str


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W\d_]+|\d{1,9}", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _without_next(words: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(word for word in words if word != "next")


def _as_part(name: str) -> _Part | None:
    words = _words(name)
    if (whole := "_".join(words)) in _FIELD_NAMED:
        return _Part(_FIELD_NAMED[whole], _without_next(words)[0], (), name)
    stem, *rest = _without_next(words) or ("",)
    field = _FIELD_NAMED.get(stem)
    if "next" in words:
        field = "next_observations" if field == "observations" else None
    return _Part(field, stem, tuple(rest), name) if field in VECTORS else None


def _following(observed: Sequence[str], parts: Sequence[_Part]) -> list[str]:
    """The next observation's name for each of `observed`, in their order, if each has exactly one."""
    by_rest, found = defaultdict(list), []
    for part in parts:
        by_rest[part.rest].append(part.name)
    for own in map(_as_part, observed):
        if own is None or own.field != "observations" or len(by_rest[own.rest]) != 1:
            return []
        found += by_rest.pop(own.rest)
    return found


def _whole(field: str, parts: Sequence[_Part]) -> list[str]:
    """The names that surely make up the field: one, or all the numbered ones, or all those such as `obs_x`."""
    numbered = [part for part in parts if all(map(str.isdecimal, part.rest))]
    named = [x for x in parts if not all(map(str.isdecimal, x.rest)) and not any(map(_ABOUT.fullmatch, x.rest))]
    advice = f"Say which to take as keys={{{field!r}: ...}}."
    if not numbered:
        # state_tax or action_code can be anything. Next observations that do not pair off cannot be put in order.
        named = [part for part in named if part.stem.startswith("obs") and field == "observations"]
        names = [part.name for part in named]
        if len({part.stem for part in named}) > 1 or len({part.rest for part in named}) < len(named):
            raise DatasetError(f"{field} is given more than once, in {_listed(names)}. {advice}")
        return names
    numbers, names = map(list, zip(*sorted((tuple(map(int, x.rest)), x.name) for x in numbered), strict=True))
    if len({(part.stem, len(part.rest)) for part in numbered}) > 1 or len(set(numbers)) < len(numbers):
        raise DatasetError(f"{field} is given more than once, in {_listed(names)}. {advice}")
    axes = list(zip(*numbers, strict=True))
    if any(min(axis) > 1 for axis in axes) or math.prod(max(axis) - min(axis) + 1 for axis in axes) > len(numbers):
        raise DatasetError(f"{field} lacks a part: the numbers in {_listed(names)} have a gap. {advice}")
    if others := [part.name for part in named if part.stem == numbered[0].stem]:
        raise DatasetError(f"{field} is in {_listed(names)}, but {_listed(others)} may be part of it too. {advice}")
    return names


def _hints_at(field: str, name: str) -> bool:
    return bool(re.search(rf"(^|_)({_HINTS[field].pattern})(_|$)", "_".join(_words(name))))


def _tell_of_left_out(alike: Mapping[str, list[str]], matched: Mapping[str, list[str]], has_episodes: bool) -> None:
    for field, names in alike.items():
        if not names:
            continue
        used = matched.get(field, [])
        said = f"{_listed(names)} may belong to {field}"
        said += f", which is read from {_listed(used)}." if used else "."
        advice = f"Say what to read as keys={{{field!r}: ...}}{'' if used else ', or None for nothing'}."
        is_repeat = any(re.sub(r"\.+\d+$", "", name) in used for name in names)  # pandas and R rename a repeat so.
        if is_repeat or (field in FLAGS and not used and not has_episodes):  # Missed ends would join episodes.
            raise DatasetError(f"{said} {advice}")
        warnings.warn(f"Left out of the dataset: {said} {advice}", stacklevel=5)
