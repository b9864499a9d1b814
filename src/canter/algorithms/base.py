"""What an algorithm is: a config with pure methods."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

import jax
from msgspec import Meta

from canter.algorithms.data import Batch, Feedback, Recorded, Replay, Rollouts
from canter.arrays import Scalar
from canter.config.kinds import Count, Fraction, LargeCount, field_kinds, parse_fields
from canter.config.schedule import Schedule
from canter.steps import ActionKind, Roles, Seen, Spec, Steps, Tree

Metrics: TypeAlias = dict[str, jax.Array]
Decision: TypeAlias = tuple[Tree, Tree, Tree]
"""`(action, carry, extras)`."""
Entries: TypeAlias = Annotated[
    tuple[str, ...], Meta(min_length=1, description="a list of a Dict observation's entries, such as [position, speed]")
]
ROLE_KEYS = ("actor_obs", "critic_obs")
VALUE_METRICS = ("mean_q", "mean_value")
"""Metrics that estimate a return. They are reported in the env's units."""

jax.tree_util.register_dataclass(Schedule, data_fields=["start", "end", "fraction"], meta_fields=["shape"])


@dataclass(frozen=True, kw_only=True)
class Algorithm(ABC):
    """The base class of every algorithm: a frozen dataclass whose fields are its config keys.

    A subclass implements `data`, `init`, `act` and `update`. JAX traces the last three, so they must be pure functions.
    An algorithm never touches an env, a replay buffer or a logger: the Trainer does that for it.

    An algorithm is a pytree whose leaves are its float hyperparameters. Inside the traced methods those are arrays, and
    each `Schedule` has been replaced by its current value. The other fields are constants, which may decide shapes and
    branches.

    Args:
        gamma: The discount factor. A policy looks about `1 / (1 - gamma)` steps ahead.
        n_envs: The number of envs that are stepped together. Some other defaults adapt to it.
        normalize_obs: Whether to standardize float observations by their running mean and standard deviation.
        normalize_reward: Whether to divide the rewards that updates see by the scale of the discounted return. Reported
            returns stay in the env's units.
        normalization: How the two normalizers scale. `"unit-free"` makes training independent of the env's units and
            never clips a reward. `"clipped"` follows Stable-Baselines3's `VecNormalize`, which clips both at ±10.
        clip_reward: Whether to clip the rewards that updates see to ±1, before `normalize_reward` applies. Reported
            returns are not clipped.
        frame_stack: The number of latest observations that the policy sees at once.
        schedule_steps: The number of steps that schedules span. `null` is the length of the run.
    """

    name: ClassVar[str]
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("discrete", "continuous", "composite")
    needs_bounded_actions: ClassVar[bool] = False
    multi_agent: ClassVar[bool] = False
    plays_games: ClassVar[bool] = False
    """Whether its env is a turn-based game, in the form of `canter.game`."""
    needs_dataset: ClassVar[bool] = False
    starts_offline: ClassVar[bool] = False
    """Whether, given a dataset, `train` learns from that alone until it is told to go online."""
    most_steps: ClassVar[int | None] = None
    """The most steps in one `train` call, if further ones would change nothing."""
    usual_steps: ClassVar[int] = 100_000
    """The length of a run that names none."""
    carries_only_noise: ClassVar[bool] = False
    """Whether any carry is just exploration noise, so that the policy is not recurrent and `predict` may drop it."""
    takes_anchor: ClassVar[bool] = False
    """Whether its actor's loss goes through `anchored`, so that `init_from` must keep a copy of the first actor."""
    episode_fields: ClassVar[tuple[str, ...]] = ()
    """The state's fields that hold something of each env's episode. `init_from` never takes them."""
    reward_fields: ClassVar[tuple[str, ...]] = ()
    """The state's fields that are statistics of rewards. `init_from` takes them only for the same env."""

    gamma: Fraction = 0.99
    n_envs: Count = 1
    normalize_obs: bool = False
    normalize_reward: bool = False
    normalization: Literal["unit-free", "clipped"] = "unit-free"
    clip_reward: bool = False
    frame_stack: Count = 1
    schedule_steps: LargeCount | None = None

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()
        jax.tree_util.register_pytree_node(cls, _flatten, _unflatten)

    def __post_init__(self) -> None:
        vars(self).update({key: (x,) for key in ROLE_KEYS if isinstance(x := getattr(self, key, None), str)})
        parse_fields(self)

    def roles(self, spec: Spec) -> Roles:
        """The specs to make networks for, by the keys `actor_obs` and `critic_obs`, if the algorithm declares them.

        `act` is shown only the actor's entries. With no key `critic_obs`, the values are the policy's own.
        """
        actor = spec.reading(entries := getattr(self, "actor_obs", None), "actor_obs")
        return Roles(actor, spec.reading(getattr(self, "critic_obs", entries), "critic_obs"))

    def sized_for(self, spec: Spec) -> Self:
        """This algorithm with the keys settled that follow from the env's spaces. A run stores the result."""
        return self

    @abstractmethod
    def data(self) -> Rollouts | Replay | Recorded:
        """What `update` is to be given."""

    @abstractmethod
    def init(self, key: jax.Array, spec: Spec) -> Any:
        """The state: a pytree of arrays whose `policy` attribute holds all that `act` needs."""

    def initial_carry(self, spec: Spec, n_envs: int) -> Tree:
        """A recurrent policy's first state, `[n_envs, ...]`. `act` clears it wherever `seen.first`."""
        return ()

    def collecting_carry(self, spec: Spec, n_envs: int) -> Tree:
        """The first state in training, if `act` then keeps more than it does for a policy in use."""
        return self.initial_carry(spec, n_envs)

    @abstractmethod
    def act(self, policy: Any, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        """Return `(action, carry, extras)` for a batch of envs. `extras` comes back in `Steps.extras`."""

    @abstractmethod
    def update(self, state: Any, batch: Batch, key: jax.Array) -> tuple[Any, Feedback, Metrics]:
        """Return the new state, feedback for replay, and scalar metrics. A metric that is not finite stops training."""

    def relabel(self, steps: Steps, key: jax.Array) -> Steps:
        """A batch as `update` is to see it. It comes in the env's own units, before any clipping or normalization."""
        return steps

    def validate(self, state: Any, batch: Batch, key: jax.Array) -> Metrics:
        """Metrics on a batch of held-out episodes, if `data` asks for any."""
        return {}

    def state_values(self, state: Any, obs: Tree) -> jax.Array:
        """Optional: V, `[batch]`, for `Trainer.value`. Observations and rewards are scaled as in `update`.

        Without it, that gives the `action_values` of the policy's deterministic action.
        """
        raise NotImplementedError

    def action_values(self, state: Any, obs: Tree, action: Tree) -> jax.Array:
        """Optional: Q, `[batch]`, for `Trainer.q_values`. For a Discrete space `action` is None: give `[batch, n]`."""
        raise NotImplementedError

    def action_probabilities(self, policy: Any, obs: Tree) -> jax.Array:
        """Optional: the chance that `act` samples each option, `[batch, sum(spec.action_choices)]`."""
        raise NotImplementedError

    def at(self, progress: Scalar) -> Self:
        """This algorithm with each schedule replaced by its value at `progress`."""
        current = copy.copy(self)
        vars(current).update({k: value.at(progress) for k, value in vars(self).items() if isinstance(value, Schedule)})
        return current


def _flatten(algorithm: Algorithm) -> tuple[list[Any], tuple[Any, ...]]:
    fields = {name: getattr(algorithm, name) for name in field_kinds(type(algorithm))}
    # Once rebuilt from leaves, which may be anything, it remembers which fields they were.
    reals = vars(algorithm).get("_reals") or tuple(k for k, v in fields.items() if isinstance(v, float | Schedule))
    return [fields.pop(name) for name in reals], (type(algorithm), reals, tuple(fields.items()))


def _unflatten(structure: tuple[Any, ...], values: Any) -> Algorithm:
    cls, reals, constants = structure
    algorithm = object.__new__(cls)
    vars(algorithm).update(constants, **dict(zip(reals, values, strict=True)), _reals=reals)
    return algorithm


@dataclass(frozen=True, kw_only=True)
class Fitted(Algorithm):
    """An algorithm that has no updates, but is fitted to a whole dataset at once, on the host."""

    needs_dataset = starts_offline = True
    most_steps = 1

    def data(self) -> Recorded:
        return Recorded(validation_percent=getattr(self, "validation_percent", 0))

    @abstractmethod
    def fit(self, state: Any, batch: Batch, seed: int) -> tuple[Any, dict[str, float]]:
        """A state of the same shapes, and metrics. All are NumPy, and `batch` has one axis, with every step."""

    def update(self, state: Any, batch: Batch, key: jax.Array) -> tuple[Any, Feedback, Metrics]:
        raise TypeError(f"{self.name} is fitted, and has no update.")
