"""Joining the episodes of formats that store each one separately."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from canter.data.fields import Fields
from canter.data.rows import Growing, as_column, as_flags, check_length, map_rows, named_rows
from canter.errors import DatasetError
from canter.steps import Tree


class Episode(NamedTuple):
    """One that has not `terminated` was truncated."""

    observations: Tree
    actions: Tree
    rewards: np.ndarray
    terminated: bool
    propensities: np.ndarray | None = None


def end_to_end(episodes: Iterable[Episode], has_finals: bool) -> Fields:
    """If `has_finals`, each episode has one observation more than it has steps."""
    observations, actions, rewards, finals = map(Growing, ("observations", "actions", "rewards", "final_observations"))
    propensities, n_with_propensities, lengths, terminated = Growing("propensities"), 0, [], []
    for index, episode in enumerate(episodes):
        length = len(as_column(f"rewards of episode {index}", episode.rewards))
        if not length:
            raise DatasetError(f"Episode {index} has no steps.")
        for name, extra in (("actions", 0), ("observations", int(has_finals))):
            counted = "its rewards, with one more for the final observation," if extra else "its rewards"
            for label, array in named_rows(name, getattr(episode, name)):
                check_length(f"{label} of episode {index}", array, length + extra, counted)
        observations.append(map_rows(lambda x, n=length: x[:n], episode.observations))
        if has_finals:
            finals.append(map_rows(lambda x: x[-1:], episode.observations))
        actions.append(episode.actions)
        rewards.append(episode.rewards)
        if episode.propensities is not None:
            check_length(f"propensities of episode {index}", episode.propensities, length, "its rewards")
            propensities.append(episode.propensities)
            n_with_propensities += 1
        lengths.append(length)
        terminated.append(episode.terminated)
    fields = Fields(observations.finish(), actions.finish(), rewards.finish(), episode_ends=np.cumsum(lengths))
    fields.terminals = np.zeros(fields.episode_ends[-1], bool)
    fields.terminals[fields.episode_ends - 1] = as_flags("terminated", np.array(terminated))
    fields.final_observations = finals.finish() if has_finals else None
    fields.propensities = propensities.finish() if n_with_propensities == len(lengths) else None
    return fields
