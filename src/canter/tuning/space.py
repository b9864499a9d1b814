"""The search space: the keys that are tuned, and the values that each may take."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from canter.algorithms import Algorithm
from canter.config.kinds import as_plain, field_kinds
from canter.config.schedule import Schedule
from canter.errors import InvalidHyperparameter
from canter.sweeps.planner import Planner


@dataclass(frozen=True)
class Range:
    """Numbers from `low` to `high`. They are spread evenly, or with an `origin`, in the log of the distance to that."""

    low: float
    high: float
    origin: float | None = None
    is_whole: bool = False

    def position(self, value: float) -> float:
        return value if self.origin is None else math.log(abs(value - self.origin))

    @property
    def ends(self) -> list[float]:
        """As positions. Each whole number has the stretch that rounds to it."""
        return sorted(map(self.position, (self.low - self.is_whole / 2, self.high + self.is_whole / 2)))

    def at(self, position: float) -> float:
        """Rounded, since people read the config."""
        origin = self.origin or 0
        distance = position if self.origin is None else math.copysign(math.exp(position), self.low - origin)
        digits = 2 - math.floor(math.log10(self.high - self.low if self.origin is None else abs(distance)))
        return min(max(round(origin + distance, None if self.is_whole else digits), self.low), self.high)

    def __str__(self) -> str:
        scale = "" if self.origin is None else ", finer near 1" if self.origin == 1 else ", on a log scale"
        return f"{self.low:g} to {self.high:g}{scale}"


@dataclass(frozen=True)
class Choice:
    """One of `values`, which a trial knows by its index. `plain` are the same as a stored config holds them."""

    values: Sequence[Any]
    plain: Sequence[Any]

    def __str__(self) -> str:
        return " or ".join(map(str, self.plain))


Space: TypeAlias = dict[str, Range | Choice]

_POLICY_GRADIENT = "gamma gae_lambda ent_coef log_std_init"
_GREEDY = "gamma exploration_fraction exploration_final_eps"
_SOFT = "gamma tau ent_coef_init"
_KEYS = {
    **dict.fromkeys(("a2c", "impala"), f"{_POLICY_GRADIENT} vf_coef"),
    **dict.fromkeys(("ppo", "recurrent_ppo", "mappo"), f"{_POLICY_GRADIENT} clip_range"),
    **dict.fromkeys(("ddpg", "td3"), "gamma tau noise_std"),
    **dict.fromkeys(("sac", "crossq", "tqc", "xqc"), _SOFT),
    **dict.fromkeys(("cql", "calql"), "tau conservative_weight"),
    **dict.fromkeys(("rwdtp", "rcdtp"), "subsample reg_lambda min_child_weight weight_power"),
    "vpg": f"{_POLICY_GRADIENT} critic_learning_rate",
    "trpo": f"{_POLICY_GRADIENT} target_kl",
    "dqn": _GREEDY,
    "pqn": f"{_GREEDY} q_lambda",
    "qmix": f"{_GREEDY} tau",
    "mpo": "gamma tau epsilon epsilon_mean",
    "awr": "gamma td_lambda beta log_std_init",
    "dreamer": "gamma ent_coef",
    "distill": "log_std_init",
    "td3_bc": "tau trust",
    "iql": "tau expectile beta",
}
"""Beside the learning rate. All are floats, so that the trials share one program."""
_RANGES = {
    "gamma": Range(0.9, 0.9995, origin=1),
    "gae_lambda": Range(0.8, 1),
    "td_lambda": Range(0.8, 1),
    "q_lambda": Range(0.3, 0.95),
    "clip_range": Range(0.1, 0.4),
    "ent_coef": Range(0, 0.05, origin=-1e-4),
    "vf_coef": Range(0.1, 1),
    "log_std_init": Range(-2, 0.5),
    "exploration_fraction": Range(0.05, 0.6),
    "exploration_final_eps": Range(0.005, 0.2, origin=0),
    "noise_std": Range(0.03, 0.6, origin=0),
    "expectile": Range(0.5, 0.95),
    "subsample": Range(0.5, 1),
}
_FACTORS = {"learning_rate": 10, "critic_learning_rate": 10, "ent_coef_init": 30, "conservative_weight": 10}
"""A key with no range goes this far to either side of its default, or else 5 times."""
_FORMS = "(low, high), (low, high, 'log'), (low, high, 'linear') or a list of choices"


def default_space(planner: Planner, base: Algorithm) -> Space:
    """The keys that matter most to `base`, but for those that the user has set. Each range holds its default."""
    family = next((name for cls in type(base).__mro__ if (name := getattr(cls, "name", "")) in _KEYS), "")
    keys = ["learning_rate", "adaptive_kl", *_KEYS.get(family, "gamma").split()]
    fixed = _fixed_keys(planner, base)
    space: Space = {}
    for key in (x for x in keys if x not in fixed):
        value = number_of(getattr(base, key, None))
        if isinstance(value, float) and key in _RANGES:
            known = _RANGES[key]
            origin = None if value == known.origin else known.origin
            space[key] = Range(min(known.low, value), max(known.high, value), origin)
        elif isinstance(value, float) and value > 0:
            factor, most = _FACTORS.get(key, 5), max(value, 1) if key in ("tau", "learning_rate") else math.inf
            space[key] = Range(float(f"{value / factor:.3g}"), min(float(f"{value * factor:.3g}"), most), origin=0)
    if not space:
        raise InvalidHyperparameter(
            f"There is nothing to tune: the config fixes each key of {base.name}'s own space, or it has none. Leave "
            "some out, or give a space (space=, or --space)."
        )
    return space


def given_space(planner: Planner, base: Algorithm, given: Any) -> Space:
    """The user's, with each end and each choice checked as a config value."""
    if not isinstance(given, Mapping) or not given:
        raise InvalidHyperparameter(f"space must map one or more config keys to {_FORMS}; got {given!r}.")
    planner.check_keys(given)
    space: Space = {}
    for key, values in given.items():
        if key == "total_timesteps":
            raise InvalidHyperparameter("total_timesteps cannot be tuned, since all trials are compared at one length.")
        if key in planner.config and (key, planner.config[key]) != ("frame_stack", 1):  # A Zoo block always has that.
            raise InvalidHyperparameter(f"{key} is both fixed by the config and in the space. Leave it out of one.")
        if isinstance(values, list | range) and values:
            plain = [as_plain(planner.member({key: _scheduled(base, key, x)}, {}).algorithm)[key] for x in values]
            space[key] = Choice(
                [*values], [number_of(x) if _is_number(v) else x for x, v in zip(plain, values, strict=True)]
            )
        else:
            space[key] = _range(planner, key, values)
    return space


def changes_for(space: Space, base: Algorithm, values: Mapping[str, float]) -> dict[str, Any]:
    """A trial's config keys, from its number in each range and its index in each choice."""
    found = {key: x.values[int(values[key])] if isinstance(x := space[key], Choice) else values[key] for key in values}
    return {key: _scheduled(base, key, value) for key, value in found.items()}


def values_of(space: Space, base: Algorithm) -> dict[str, float] | None:
    """The point of the space that gives `base`, or None if `base` lies outside the space."""
    plain, values = as_plain(base), dict[str, float]()
    for key, each in space.items():
        value = number_of(plain[key])
        if isinstance(each, Choice) and value in each.plain:
            values[key] = each.plain.index(value)
        elif isinstance(each, Range) and _is_number(value) and each.low <= value <= each.high:
            values[key] = value
    return values if len(values) == len(space) else None


def number_of(value: Any) -> Any:
    """A falling schedule is tuned by its start."""
    parts = dataclasses.asdict(value) if isinstance(value, Schedule) else value
    is_schedule = isinstance(parts, dict) and parts.keys() == field_kinds(Schedule).keys()
    return parts["start"] if is_schedule and 0 <= parts["end"] < parts["start"] else value


def _scheduled(base: Algorithm, key: str, value: Any) -> Any:
    """Where the default falls, a number is the start of a schedule of the same shape."""
    default = getattr(base, key)
    if not (_is_number(value) and isinstance(default, Schedule) and _is_number(number_of(default))):
        return value
    return dataclasses.asdict(default) | {"start": value, "end": float(f"{value * default.end / default.start:.6g}")}


def _range(planner: Planner, key: str, given: Any) -> Range:
    ends, scale = (given[:2], given[2:]) if isinstance(given, tuple) else ((), ())
    if len(ends) != 2 or not all(map(_is_number, ends)) or scale not in ((), ("log",), ("linear",)):
        raise InvalidHyperparameter(f"The space's {key} must be {_FORMS}; got {given!r}.")
    try:
        low, high = (number_of(getattr(planner.member({key: x}, {}).algorithm, key)) for x in ends)
    except InvalidHyperparameter as error:
        raise InvalidHyperparameter(f"The space's {key} is a range from {ends[0]} to {ends[1]}, but {error}") from None
    if not low < high or (scale == ("log",) and low <= 0):
        raise InvalidHyperparameter(f"The space's {key} needs low < high, and on a log scale 0 < low; got {given!r}.")
    if key == "gamma" and high < 1 and scale != ("linear",):
        return Range(low, high, origin=1)
    is_log = scale == ("log",) or (not scale and 0 < 10 * low <= high * (1 + 1e-9))
    return Range(low, high, 0 if is_log else None, is_whole=isinstance(low, int))


def _fixed_keys(planner: Planner, base: Algorithm) -> Collection[str]:
    """Those that the user chose, that follow the run in `init_from`, or that would do nothing."""
    fixed, source = {*planner.config}, planner.source({}, {})
    if isinstance(given := planner.algorithm, Algorithm):
        fixed |= {x.name for x in dataclasses.fields(given) if getattr(given, x.name) != x.default}
    if planner.warm:
        fixed |= {*planner.warm.config_for(planner.algorithm, {}), "ent_coef_init"}
    if planner.dataset is not None:  # Each gamma would take a program, and a copy of the dataset, of its own.
        fixed.add("gamma")
    if getattr(base, "adaptive_kl", None) is not None:  # It soon forgets where the rate started.
        fixed.add("learning_rate")
    if source and (source.spec.team or source.spec).action_kind == "discrete":
        fixed.add("log_std_init")
    return fixed | ({"ent_coef_init"} if getattr(base, "ent_coef", None) != "auto" else set())


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
