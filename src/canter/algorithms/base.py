"""The `Algorithm` interface: a frozen dataclass of config keys, with pure methods."""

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

    A subclass may also set these class attributes, which are not config keys:

    - `name` is its name in runs and checkpoints. By default it is the class's name in lower case.
    - `action_kinds` is a tuple of the kinds of action that it supports. By default it has all of "discrete",
      "continuous" and "composite".
    - `needs_bounded_actions = True` rejects continuous actions that lack finite bounds.
    - `needs_dataset = True` rejects a run that has no dataset.
    - `starts_offline = True` makes a run with a dataset learn from the dataset alone, until it is told to go online.
    - `multi_agent = True` declares that its env has several agents that act at once.
    - `usual_steps` is the length of a run for which neither the config nor a preset gives one.
    - `carries_only_noise = True` declares that its carry is only exploration noise, so that `predict` works.
    - `episode_fields` names the state's fields that belong to the current episodes. `init_from` never copies them.
    - `reward_fields` names the state's fields that are statistics of rewards. `init_from` copies them only for the
      same env.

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
    """The algorithm's name in runs and checkpoints. By default it is the class's name in lower case."""
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("discrete", "continuous", "composite")
    """The kinds of action space that it supports."""
    needs_bounded_actions: ClassVar[bool] = False
    """Whether continuous actions must have finite bounds."""
    multi_agent: ClassVar[bool] = False
    """Whether its env has several agents that act at once."""
    plays_games: ClassVar[bool] = False
    """Whether its env is a turn-based game, in the form of `canter.game`."""
    needs_dataset: ClassVar[bool] = False
    """Whether a run must be given a dataset."""
    starts_offline: ClassVar[bool] = False
    """Whether, given a dataset, `train` learns from that alone until it is told to go online."""
    most_steps: ClassVar[int | None] = None
    """The most steps in one `train` call, if further ones would change nothing."""
    usual_steps: ClassVar[int] = 100_000
    """The length of a run for which neither the config nor a preset gives one."""
    carries_only_noise: ClassVar[bool] = False
    """Whether any carry is just exploration noise, so that the policy is not recurrent and `predict` may drop it."""
    takes_anchor: ClassVar[bool] = False
    """Whether its actor's loss goes through `anchored`, so that `init_from` must keep a copy of the first actor."""
    episode_fields: ClassVar[tuple[str, ...]] = ()
    """The state's fields that belong to each env's current episode. `init_from` never copies them."""
    reward_fields: ClassVar[tuple[str, ...]] = ()
    """The state's fields that are statistics of rewards. `init_from` copies them only for the same env."""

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
        """Return the specs that the actor and the critic read, as selected by the keys `actor_obs` and `critic_obs`.

        An algorithm that declares neither key reads the whole observation. One that declares only `actor_obs` gives its
        critic the same entries. `act` is shown only the actor's entries.

        Args:
            spec: The env's spaces.

        Returns:
            A `Roles`, with a `Spec` to build the actor for and one to build the critic for.
        """
        actor = spec.reading(entries := getattr(self, "actor_obs", None), "actor_obs")
        return Roles(actor, spec.reading(getattr(self, "critic_obs", entries), "critic_obs"))

    def sized_for(self, spec: Spec) -> Self:
        """Return this algorithm with the `"auto"` values resolved that depend on the env's spaces.

        The Trainer calls it before `init`, and stores the result as the run's config.

        Args:
            spec: The env's spaces.
        """
        return self

    @abstractmethod
    def data(self) -> Rollouts | Replay | Recorded:
        """Declare what `update` learns from: fresh `Rollouts`, a `Replay` buffer, or a `Recorded` dataset."""

    @abstractmethod
    def init(self, key: jax.Array, spec: Spec) -> Any:
        """Create the initial training state, with the networks and their optimizers.

        Args:
            key: A JAX random key.
            spec: The env's spaces.

        Returns:
            A pytree of arrays, whose `policy` attribute holds everything that `act` needs.
        """

    def initial_carry(self, spec: Spec, n_envs: int) -> Tree:
        """Create the first carry, which is the state that `act` keeps between steps, such as an LSTM's.

        By default there is none. `act` must itself reset the carry wherever `seen.first` is true.

        Args:
            spec: The env's spaces.
            n_envs: The number of envs.

        Returns:
            A pytree of arrays, `[n_envs, ...]`.
        """
        return ()

    def collecting_carry(self, spec: Spec, n_envs: int) -> Tree:
        """Create the first carry for training, if `act` keeps more there than for a trained policy.

        By default it is `initial_carry`.

        Args:
            spec: The env's spaces.
            n_envs: The number of envs.
        """
        return self.initial_carry(spec, n_envs)

    @abstractmethod
    def act(self, policy: Any, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        """Choose an action for each env of a batch.

        Args:
            policy: The `policy` attribute of the training state.
            carry: The carry from the previous step, `[n_envs, ...]`.
            seen: The normalized observations, and which of them start an episode.
            key: A JAX random key.
            deterministic: Whether to take the best action, without exploration.

        Returns:
            A tuple `(action, carry, extras)`. `extras` is any pytree of arrays, `[n_envs, ...]`, such as
            log-probabilities, and comes back to `update` in `Steps.extras`.
        """

    @abstractmethod
    def update(self, state: Any, batch: Batch, key: jax.Array) -> tuple[Any, Feedback, Metrics]:
        """Learn from one batch.

        Args:
            state: The training state.
            batch: The data that `data` declared, already normalized.
            key: A JAX random key.

        Returns:
            A tuple of the new state, a `Feedback` for the replay buffer, and a dict of at most 32 scalar metrics. A
            metric that is not finite stops training with `NonFiniteError`.
        """

    def relabel(self, steps: Steps, key: jax.Array) -> Steps:
        """Change a batch's steps before they are clipped and normalized for `update`. By default they stay as they are.

        Args:
            steps: The batch's steps, in the env's own units.
            key: A JAX random key.
        """
        return steps

    def validate(self, state: Any, batch: Batch, key: jax.Array) -> Metrics:
        """Compute metrics on a batch of held-out episodes, which are logged with the prefix `validation_`.

        It is called only when training on a dataset, and only if `data` sets a `validation_percent`.

        Args:
            state: The training state.
            batch: Held-out steps, in the form that `update` gets.
            key: A JAX random key.
        """
        return {}

    def state_values(self, state: Any, obs: Tree) -> jax.Array:
        """Optional: compute state values V(s), for `Trainer.value`.

        Without this method, `Trainer.value` gives the `action_values` of the policy's deterministic action.

        Args:
            state: The training state.
            obs: Observations, `[batch, ...]`, normalized as in `update`.

        Returns:
            The values, `[batch]`, in the units of the rewards that `update` sees.
        """
        raise NotImplementedError

    def action_values(self, state: Any, obs: Tree, action: Tree) -> jax.Array:
        """Optional: compute action values Q(s, a), for `Trainer.q_values`.

        Args:
            state: The training state.
            obs: Observations, `[batch, ...]`, normalized as in `update`.
            action: Actions, `[batch, ...]`, or None for a Discrete space.

        Returns:
            The values, `[batch]`, or for a Discrete space those of all its actions, `[batch, n]`.
        """
        raise NotImplementedError

    def action_probabilities(self, policy: Any, obs: Tree) -> jax.Array:
        """Optional: compute the probability with which `act` samples each discrete action.

        Args:
            policy: The `policy` attribute of the training state.
            obs: Observations, `[batch, ...]`, normalized as in `act`.

        Returns:
            The probabilities, `[batch, sum(spec.action_choices)]`.
        """
        raise NotImplementedError

    def at(self, progress: Scalar) -> Self:
        """Return this algorithm with each `Schedule` replaced by its current value.

        Args:
            progress: The fraction of `schedule_steps` that is done.
        """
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
    """The base class of algorithms that are fitted to a whole dataset at once, on the host, such as boosted trees.

    A subclass implements `init`, `act` and `fit`. It has no gradient updates, and its run takes one step.
    """

    needs_dataset = starts_offline = True
    most_steps = 1

    def data(self) -> Recorded:
        return Recorded(validation_percent=getattr(self, "validation_percent", 0))

    @abstractmethod
    def fit(self, state: Any, batch: Batch, seed: int) -> tuple[Any, dict[str, float]]:
        """Fit the policy to the dataset, in NumPy.

        Args:
            state: The state from `init`, as NumPy arrays.
            batch: Every training step of the dataset, along one axis, as NumPy arrays.
            seed: The run's seed.

        Returns:
            A tuple of a state with the same shapes, and a dict of metrics.
        """

    def update(self, state: Any, batch: Batch, key: jax.Array) -> tuple[Any, Feedback, Metrics]:
        raise TypeError(f"{self.name} is fitted, and has no update.")
