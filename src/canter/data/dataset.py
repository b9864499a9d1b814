"""`Dataset`: recorded episodes, for offline RL and off-policy evaluation."""

import dataclasses
import operator
import reprlib
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from canter.config.kinds import Fraction, LargeCount, Seed, parse
from canter.data.ends import Ends, Note, doubts
from canter.data.episodes import PER_EPISODE, PER_STEP, Episodes, assemble
from canter.data.fields import Fields
from canter.data.fitting import fit, infer_observations, outline, widest
from canter.data.recoding import aligned, with_all_options
from canter.data.rows import map_rows
from canter.data.schema import is_plain
from canter.data.stand_ins import with_stand_ins
from canter.errors import DatasetError, InvalidHyperparameter
from canter.primitives.estimators import compute_returns
from canter.steps import Tree


class Dataset:
    """Recorded episodes, for offline RL, imitation and off-policy evaluation.

    Make one with `load_dataset` or `Dataset.from_arrays`, not with the constructor. Episodes are stored end to end,
    with a row for each step, and `len(dataset)` is the number of steps. The arrays are read-only and not normalized.
    Observations and actions of a Dict or Tuple space are dicts or tuples of arrays. `print(dataset)` gives a summary.

    Args:
        episodes: The checked episodes, in the internal form that the loaders build.
        name: What logs and messages call the dataset.

    Attributes:
        observations: The observation at each step, `[steps, ...]`.
        actions: The action taken at each step, `[steps, ...]`.
        rewards: The reward for each action, `[steps]`, or None if the data has no rewards.
        terminated: True on the last row of each episode that reached a terminal state, `[steps]`.
        truncated: True on the last row of every other episode, `[steps]`.
        has_next: False on the last row of an episode whose final observation was not recorded, `[steps]`.
        final_observations: The observation after each episode's last step, `[episodes, ...]`. Where it was not
            recorded, this repeats the observation of the last step.
        propensities: The behavior policy's probability of each logged action (its density, for continuous actions),
            `[steps]`, or None if the data has none.
        episode_lengths: The number of steps in each episode, `[episodes]`.
        observation_space: The Gymnasium space of the observations, as the file declares it or inferred from the data.
        action_space: The Gymnasium space of the actions, declared or inferred in the same way.
        schema: How the data was read. For a table, printing it lists each column's role and kind. It may be None for
            other data.
        unused: The names of the file's columns or arrays that were not read.
    """

    def __init__(self, episodes: Episodes, name: str = "arrays") -> None:
        if not isinstance(episodes, Episodes):
            raise DatasetError("Make a Dataset with load_dataset or Dataset.from_arrays.")
        self.name = name
        self._episodes, self._last_rows = episodes, np.cumsum(episodes.lengths) - 1
        self.observation_space, self.action_space = episodes.observation_space, episodes.action_space
        self.observations: Tree = map_rows(_read_only, episodes.observations)
        self.actions: Tree = map_rows(_read_only, episodes.actions)
        self.final_observations: Tree = map_rows(_read_only, episodes.final_observations)
        self.rewards = None if episodes.rewards is None else _read_only(episodes.rewards)
        self.propensities = None if episodes.propensities is None else _read_only(episodes.propensities)
        self.schema, self.unused = episodes.schema, episodes.unused
        self.terminated = self._on_last_rows(episodes.terminated)
        self.truncated = self._on_last_rows(~episodes.terminated)
        self.has_next = _read_only(~self._on_last_rows(~episodes.has_final))
        self.episode_lengths = _read_only(episodes.lengths)

    @classmethod
    def from_arrays(
        cls,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminals: Any,
        timeouts: Any = None,
        next_observations: Any = None,
        *,
        time_limit: int | None = None,
        ends: Ends | None = None,
        propensities: Any = None,
    ) -> "Dataset":
        """Build a dataset from arrays that have a row for each step, in time order.

        The arrays are copied. Integer actions are taken as discrete, and float actions as continuous.

        Args:
            observations: The observation at each step, `[steps, ...]`, or a dict of such arrays.
            actions: The action at each step, `[steps, ...]`, or a dict of such arrays.
            rewards: The reward for each action, `[steps]`, or None for demonstrations without rewards.
            terminals: True where a step reached a terminal state, `[steps]`.
            timeouts: True where an episode was truncated, as by a time limit, `[steps]`.
            next_observations: The observation that each step led to, shaped as `observations`. It supplies each
                episode's final observation.
            time_limit: The env's time limit in steps. Without `timeouts`, episodes are truncated at this length.
            ends: "terminated" or "truncated": how to read episode ends that the arrays leave ambiguous.
            propensities: The behavior policy's probability or density of each action, `[steps]`.

        Returns:
            The dataset, with spaces inferred from the arrays.

        Raises:
            DatasetError: If the arrays differ in length, hold NaN or infinity, or mark no episode's end.
        """
        time_limit = parse("time_limit", time_limit, LargeCount | None)
        optional = {
            "rewards": rewards,
            "terminals": terminals,
            "timeouts": timeouts,
            "next_observations": next_observations,
            "propensities": propensities,
        }
        given = {"observations": observations, "actions": actions}
        given |= {name: rows for name, rows in optional.items() if rows is not None}
        return cls(assemble(Fields(**{name: _copied(name, rows) for name, rows in given.items()}), time_limit, ends))

    def __len__(self) -> int:
        return int(self._last_rows[-1]) + 1

    @property
    def n_episodes(self) -> int:
        """The number of episodes, terminated or truncated."""
        return len(self._last_rows)

    @property
    def next_observations(self) -> Tree:
        """The observation that each step led to, `[steps, ...]`.

        The array is built on every access. Where `has_next` is false, a row repeats the step's own observation.
        """

        def shifted(rows: np.ndarray, finals: np.ndarray) -> np.ndarray:
            following = np.roll(rows, -1, axis=0)
            following[self._last_rows] = finals
            return following

        return map_rows(shifted, self.observations, self.final_observations)

    @property
    def episode_returns(self) -> np.ndarray:
        """The undiscounted return of each episode, `[episodes]`. Without rewards, this raises `DatasetError`."""
        return np.add.reduceat(self._rewards_as_float64(), self._last_rows - self.episode_lengths + 1)

    def returns_to_go(self, *, gamma: float, next_values: Any = None) -> np.ndarray:
        """Compute the discounted return from each step to the end of its episode.

        The sum stops at a truncation, so it leaves out what would have followed. To use the result as a value target,
        bootstrap with `next_values`, or call `values`.

        Args:
            gamma: The discount factor.
            next_values: A value estimate for each of `next_observations`, `[steps]`. Only truncated rows use it.

        Returns:
            The returns-to-go, `[steps]`, as float64.

        Raises:
            DatasetError: If the dataset has no rewards.
        """
        tails = None if next_values is None else np.asarray(next_values, np.float64)
        flags = self.terminated.copy(), self.truncated.copy()  # Numba would compile again for read-only arrays.
        return compute_returns(self._rewards_as_float64(), *flags, gamma=gamma, next_values=tails)

    def values(self, *, gamma: float, clip: bool = False) -> np.ndarray:
        """Compute Monte Carlo values: returns-to-go, with truncated episodes bootstrapped by their recent mean reward.

        The bootstrap value is `mean_reward / (1 - gamma)`. The mean is over the second half of the episode, or over
        its last `1 / (1 - gamma)` steps if those are fewer.

        Args:
            gamma: The discount factor. At 1, nothing is bootstrapped.
            clip: Whether to clip rewards to [-1, 1] first.

        Returns:
            The value of each step under the behavior policy, `[steps]`, as float64.

        Raises:
            DatasetError: If the dataset has no rewards, or its episode ends are ambiguous.
        """
        gamma, rewards, tails = parse("gamma", gamma, Fraction), self._rewards_as_float64(), np.zeros(len(self))
        terminated = self._on_last_rows(self._true_ends()).copy()
        rewards = np.clip(rewards, -1, 1) if clip else rewards
        if gamma < 1:
            spans = np.minimum((self.episode_lengths + 1) // 2, round(1 / (1 - gamma)))
            sums, ends = np.concatenate([[0], np.cumsum(rewards)]), self._last_rows + 1
            tails[self._last_rows] = (sums[ends] - sums[ends - spans]) / spans / (1 - gamma)
        return compute_returns(rewards, terminated, self.truncated & ~terminated, gamma=gamma, next_values=tails)

    def with_known_ends(self) -> "Dataset":
        """Prepare the data for a TD learner of your own, so that every row has a usable target.

        If only the last rows of episodes have rewards, truncated episodes with no final observation become terminated.
        Any other missing final observation is replaced by what the same observation and action led to elsewhere in the
        data, or failing that by the last step's own observation.

        Returns:
            A new dataset of the same steps.

        Raises:
            DatasetError: If the episode ends are ambiguous. The message says which argument of `load_dataset` to give.
        """
        episodes = dataclasses.replace(self._episodes, terminated=self._true_ends())
        return Dataset(dataclasses.replace(episodes, final_observations=with_stand_ins(episodes)), self.name)

    def for_env(self, env: Any) -> "Dataset":
        """Convert the data to an env's observation and action spaces.

        Dtypes are converted, and flat rows are reshaped. The bounds of continuous observations are not checked.

        Args:
            env: A Gymnasium env, or any object with an `observation_space` and an `action_space`.

        Returns:
            A new dataset of the same steps, whose spaces are the env's.

        Raises:
            DatasetError: If a shape differs, an action or a discrete observation lies outside its space, or the
                dataset declares spaces unlike the env's.
        """
        found: list[Any] = [getattr(env, name, None) for name in ("observation_space", "action_space")]
        if not all(isinstance(space, Space) for space in found):
            raise InvalidHyperparameter(f"env needs Gymnasium spaces, as gymnasium.make(id) gives them; got {env!r}.")
        return Dataset(_in_spaces(self._episodes, *found), self.name)

    def take(self, episodes: Any) -> "Dataset":
        """Select some of the episodes.

        Args:
            episodes: The indices of the episodes, in the order wanted, or a boolean mask of shape `[n_episodes]`.

        Returns:
            A new dataset of those episodes, with the same spaces.

        Raises:
            InvalidHyperparameter: If `episodes` selects nothing, or an index is out of range.
        """
        try:
            chosen = np.arange(self.n_episodes)[np.asarray(episodes)]
        except (IndexError, ValueError):
            chosen = np.array([])
        if chosen.ndim != 1 or not len(chosen):
            raise InvalidHyperparameter(
                f"episodes must choose at least one of the {self.n_episodes:,} episodes, by a list of indices or a "
                f"flag for each; got {reprlib.repr(episodes)}."
            )
        lengths = self.episode_lengths[chosen]
        rows = np.repeat(self._last_rows[chosen] + 1 - np.cumsum(lengths), lengths)
        rows += np.arange(len(rows))
        taken = {
            name: map_rows(operator.itemgetter(rows if name in PER_STEP else chosen), tree)
            for name in PER_STEP + PER_EPISODE
            if (tree := getattr(self._episodes, name)) is not None
        }
        return Dataset(dataclasses.replace(self._episodes, **taken), self.name)

    def split(self, share: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Split the episodes at random into a training set and a held-out set.

        Args:
            share: The fraction of the episodes to hold out, above 0 and below 1. The count is rounded down, but is at
                least one.
            seed: The seed of the split.

        Returns:
            `(train, held_out)`. Both keep this dataset's spaces and its order of episodes.

        Raises:
            DatasetError: If the dataset has only one episode.
        """
        share, seed = parse("share", share, Fraction), parse("seed", seed, Seed)
        if share in (0, 1):
            raise InvalidHyperparameter(f"share must be above 0 and below 1, got {share}.")
        if self.n_episodes < 2:
            raise DatasetError("A dataset is split by episode, and this one has only one.")
        held_out = held_out_episodes(self.n_episodes, max(share, 1 / self.n_episodes), seed)
        return self.take(~held_out), self.take(held_out)

    def join(self, *others: "Dataset") -> "Dataset":
        """Concatenate this dataset with others.

        If any of them declares its spaces, the rest must fit those. Otherwise the inferred spaces are widened to hold
        all of the data, and a table's categorical columns get the options of every dataset.

        Args:
            *others: The datasets whose episodes are to follow this one's.

        Returns:
            A new dataset. It has propensities only if all of the datasets do.

        Raises:
            DatasetError: If the spaces are incompatible, or only some of the datasets have rewards.
        """
        for dataset in (self, *others):
            if not isinstance(dataset, Dataset):
                raise InvalidHyperparameter(f"join takes datasets, as in a.join(b, c); got a {type(dataset).__name__}.")
        name = " + ".join(dict.fromkeys(dataset.name for dataset in (self, *others)))
        return Dataset(with_all_options(_joined(aligned([dataset._episodes for dataset in (self, *others)]))), name)

    def __repr__(self) -> str:
        lengths, n_terminated = self.episode_lengths, int(self._episodes.terminated.sum())
        returns = "no rewards"
        if self.rewards is not None:
            sums = self.episode_returns
            returns = f"mean {_rounded(sums.mean())}, from {_rounded(sums.min())} to {_rounded(sums.max())}"
        origin = "" if self._episodes.has_declared_spaces else " (inferred)"
        lines = {
            "observations": f"{self.observation_space}{origin}",
            "actions": f"{self.action_space}{origin}",
            "episodes": f"{n_terminated:,} terminated, {self.n_episodes - n_terminated:,} truncated",
            "lengths": f"mean {lengths.mean():,.1f}, from {lengths.min():,} to {lengths.max():,}",
            "returns": returns,
        }
        if doubt := doubts(self._episodes.notes, lengths):
            lines["in doubt"] = doubt
        elif (self._episodes.notes == Note.ONLY_PAYMENT).any():
            lines["episodes"] += "; only last rows have rewards, so none is bootstrapped"
        if self.unused:
            lines["not used"] = ", ".join(self.unused)
        body = "".join(f"\n  {label:<13} {' '.join(text.split())}" for label, text in lines.items())
        return f"Dataset of {len(self):,} steps in {self.n_episodes:,} episode{'s' * (self.n_episodes > 1)}{body}"

    def _true_ends(self) -> np.ndarray:
        """For each episode, whether a learner should treat it as terminated."""
        if doubt := doubts(self._episodes.notes, self.episode_lengths):
            raise DatasetError(f"{doubt} Pass the answer to load_dataset, or after --dataset-option as KEY=VALUE.")
        return self._episodes.terminated | (self._episodes.notes == Note.ONLY_PAYMENT)

    def _on_last_rows(self, flags: np.ndarray) -> np.ndarray:
        rows = np.zeros(len(self), bool)
        rows[self._last_rows] = flags
        return _read_only(rows)

    def _rewards_as_float64(self) -> np.ndarray:
        if self.rewards is None:
            raise DatasetError("This dataset has no rewards, so it has no returns.")
        return self.rewards.astype(np.float64)


def held_out_episodes(n_episodes: int, share: float, seed: int) -> np.ndarray:
    """A mask of the episodes to hold out. The count is rounded down, though not where 0.29 * 100 gives 28.999."""
    count = min(int(share * n_episodes + 1e-6), n_episodes - 1)
    return np.random.default_rng([seed, 6]).permutation(n_episodes) < count


def fingerprint(dataset: Dataset) -> str:
    """A checksum of the episode lengths and about a thousand evenly spaced rows, to tell datasets apart."""
    parts = [dataset.episode_lengths]
    for rows in (dataset.observations, dataset.actions, *([] if dataset.rewards is None else [dataset.rewards])):
        map_rows(lambda x: parts.append(x[:: 1 + len(dataset) // 1000]), rows)
    return f"{zlib.crc32(b''.join(part.tobytes() for part in parts)):08x}"


def as_first_released(dataset: Dataset) -> Dataset:
    """The dataset as 0.1.0 read it: no end is ambiguous, and a table's all-integer observations stay integers."""
    episodes = dataclasses.replace(dataset._episodes, notes=dataset._episodes.notes & Note.ONLY_PAYMENT.value)
    columns = dataset.schema.observations if dataset.schema else ()
    dtype = np.result_type(bool, *(column.read_from or column.dtype for column in columns))
    if dtype.kind in "iu" and is_plain(columns) and any(column.read_from for column in columns):
        rows, finals = episodes.observations.astype(dtype), episodes.final_observations.astype(dtype)
        space = infer_observations(rows, finals)
        episodes = dataclasses.replace(episodes, observation_space=space, observations=rows, final_observations=finals)
    return Dataset(episodes, dataset.name)


def _rounded(number: float) -> str:
    """Five significant digits, but with no exponent for amounts such as 115,120."""
    return f"{number:,.0f}" if 1e4 <= abs(number) < 1e12 else f"{number:,.5g}"


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _copied(name: str, rows: Any) -> Tree:
    if isinstance(rows, Mapping):
        return {key: _copied(f"{name}[{key!r}]", part) for key, part in rows.items()}
    try:
        return np.asarray(rows).copy()
    except (ValueError, TypeError, RuntimeError) as error:
        if isinstance(rows, list | tuple):
            shapes = [np.asarray(row, object).shape for row in rows] if isinstance(error, ValueError) else []
            for index, shape in enumerate(shapes):
                if shape != shapes[0]:
                    raise DatasetError(f"{name} has shape {shape} in row {index}, but {shapes[0]} in row 0.") from None
        raise DatasetError(f"{name} cannot be read as an array: {error}") from error


def _in_spaces(episodes: Episodes, observation_space: Space, action_space: Space) -> Episodes:
    observations = fit("observations", observation_space, episodes.observations)
    finals = fit("final_observations", observation_space, episodes.final_observations)
    actions = fit("actions", action_space, episodes.actions, bounds="refuse")
    if episodes.has_declared_spaces:
        # The bounds and precision of observations change between an env's releases, and mean nothing to a learner.
        _check_alike("observations", episodes.observation_space, observation_space, exact=False)
        _check_alike("actions", episodes.action_space, action_space, exact=True)
    return dataclasses.replace(
        episodes,
        observation_space=observation_space,
        action_space=action_space,
        has_declared_spaces=True,
        observations=observations,
        actions=actions,
        final_observations=finals,
    )


def _check_alike(name: str, space: Space, other: Space, exact: bool) -> None:
    if outline(space, exact) != outline(other, exact):
        raise DatasetError(f"{name} is in the space {space}, unlike {other}.")


def _joined(parts: list[Episodes]) -> Episodes:
    model = next((part for part in parts if part.has_declared_spaces), parts[0])
    for index, part in enumerate(parts):
        try:
            if (part.rewards is None) != (model.rewards is None):
                raise DatasetError("only some of them have rewards.")
            if model.has_declared_spaces:
                parts[index] = _in_spaces(part, model.observation_space, model.action_space)
            else:
                _check_alike("observations", part.observation_space, model.observation_space, exact=False)
                _check_alike("actions", part.action_space, model.action_space, exact=False)
        except DatasetError as error:
            raise DatasetError(f"Dataset {index} cannot be joined to the others: {error}") from None
    joined: dict[str, Any] = {"unused": tuple(dict.fromkeys(name for part in parts for name in part.unused))}
    for name in PER_STEP + PER_EPISODE:
        trees = [getattr(part, name) for part in parts]
        is_in_all = all(tree is not None for tree in trees)
        joined[name] = map_rows(lambda *arrays: np.concatenate(arrays), *trees) if is_in_all else None
    episodes = dataclasses.replace(model, **joined)
    if model.has_declared_spaces:
        return episodes
    observation_space = widest([part.observation_space for part in parts])
    action_space = widest([part.action_space for part in parts])
    return dataclasses.replace(episodes, observation_space=observation_space, action_space=action_space)
