"""Minari's datasets, read and written through Minari."""

import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Space

from canter.config.paths import user_path
from canter.data.by_episode import Episode, end_to_end
from canter.data.extra import need
from canter.data.fields import Fields, Keys
from canter.errors import DatasetError, InvalidHyperparameter, RlError
from canter.spaces import leaves, text_entries, without_text
from canter.steps import Spec, Tree

_DATA, _METADATA = "data", "metadata.json"
_PROPENSITY = "propensity"
# Episodes read for each opening of the file. Until it is closed, HDF5 caches tens of kilobytes for each.
_GROUP = 64


def _root() -> Path:
    """Where Minari keeps datasets by id. Its own function for this makes the folder."""
    return user_path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets"))


def find_minari(source: Path) -> Path:
    """The folder that holds the metadata, from that, the dataset's folder or its id."""
    for folder in (source / _DATA, source, _root() / source / _DATA):
        if (folder / _METADATA).is_file():
            return folder
    if source.is_dir():
        below = [
            str(file.parents[1]) for depth in (1, 2, 3) for file in source.glob("*/" * depth + "data/" + _METADATA)
        ]
        hint = f" Did you mean {min(below)}?" if below else ""
        raise DatasetError(f"the folder is not a Minari dataset: it has no {_DATA}/{_METADATA}.{hint}")
    is_id = not source.is_absolute() and re.search(r"-v\d+$", source.name)
    hint = f", and no Minari dataset of that id in {_root()}. To fetch one: minari download {source}" if is_id else "."
    raise DatasetError(f"there is no such file or folder{hint}")


def read_minari(folder: Path, keys: Keys | None = None) -> Fields:
    keys = keys or {}
    if keys.keys() - {"observations", "propensities"}:
        raise InvalidHyperparameter("A Minari dataset has fixed names: keys can give observations and propensities.")
    storages = need("minari.dataset.minari_storage").MinariStorage
    try:
        metadata = storages.read_raw_metadata(folder)
        # Without the spaces, Minari would import and run the env that the file names.
        for key in ("observation_space", "action_space", "data_format", "total_episodes", "total_steps"):
            if key not in metadata:
                raise DatasetError(f"{key} is missing from {_METADATA}.")
        need("h5py" if metadata["data_format"] == "hdf5" else "pyarrow")
        storage = storages.read(folder)
        entries = keys.get("observations")
        observed, unused = _observed_space(storage.observation_space, entries)
        spaces = observed, storage.action_space
        for space in spaces:
            leaves(space)
        ids = range(metadata["total_episodes"])
        groups = (storage.get_episodes(ids[start : start + _GROUP]) for start in ids[::_GROUP])
        episodes = (_episode(stored, observed, keys) for group in groups for stored in group)
        fields = end_to_end(episodes, has_finals=True)
    except RlError as error:
        raise DatasetError(str(error)) from error
    except (ValueError, TypeError, LookupError, AssertionError, NotImplementedError) as error:
        raise DatasetError(f"Minari cannot read it ({type(error).__name__}: {error}).") from error
    if len(fields.rewards) != metadata["total_steps"]:
        raise DatasetError(f"it has {len(fields.rewards):,} steps, but {_METADATA} says {metadata['total_steps']}.")
    if keys.get("propensities") and fields.propensities is None:
        raise DatasetError(f"keys['propensities'] names {keys['propensities']!r}, which not every episode's infos has.")
    if unused and entries is None:
        warnings.warn(f"A policy reads no text, so the observation's {list(unused)} is left out.", stacklevel=4)
    fields.spaces, fields.unused = spaces, unused
    return fields


def _observed_space(space: Space, entries: str | Sequence[str] | None) -> tuple[Space, tuple[str, ...]]:
    """And the entries that are left out. A list of entries gives a Dict of them, and one name that entry alone."""
    if entries is None:
        return without_text(space), tuple(text_entries(space))
    names, stored = [entries] if isinstance(entries, str) else entries, space.spaces if isinstance(space, Dict) else {}
    readable = [name for name in stored if name not in text_entries(space)]
    if unknown := [name for name in names if name not in readable]:
        raise DatasetError(f"keys['observations'] names {unknown}, but the entries that hold numbers are {readable}.")
    chosen = stored[entries] if isinstance(entries, str) else Dict({name: stored[name] for name in names})
    return without_text(chosen), (*(name for name in sorted(stored) if name not in names), *text_entries(chosen))


def _episode(stored: dict[str, Any], observed: Space, keys: Keys) -> Episode:
    entry, rewards = keys.get("observations"), stored["rewards"]
    observations = stored["observations"][entry] if isinstance(entry, str) else stored["observations"]
    propensities = (stored.get("infos") or {}).get(keys.get("propensities", _PROPENSITY))
    if propensities is not None and len(propensities) == len(rewards) + 1:  # The first info is the reset's.
        propensities = propensities[1:]
    terminated = any(stored["terminations"][-1:])
    return Episode(_entries(observed, observations), stored["actions"], rewards, terminated, propensities)


def _entries(space: Space, rows: Tree) -> Tree:
    return {key: _entries(part, rows[key]) for key, part in space.spaces.items()} if isinstance(space, Dict) else rows


def check_destination(path: Path, overwrite: bool) -> None:
    for module in ("minari", "h5py"):
        need(module)
    if (path / _DATA / _METADATA).is_file():
        if not overwrite:
            raise DatasetError(f"{path} already holds a dataset. Choose another path, or give --overwrite.")
    elif path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise DatasetError(f"{path} exists and is not a Minari dataset, so it is never replaced. Choose another path.")


def write_minari(
    path: Path, episodes: Iterable[Episode], spec: Spec, env_spec: EnvSpec | None, algorithm: str, overwrite: bool
) -> None:
    """Each episode holds its final observation. A failure leaves `path` as it was."""
    try:
        check_destination(path, overwrite)
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".canter-partial-", dir=path.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            storage = need("minari.dataset.minari_storage").MinariStorage.new(
                new, spec.observation_space, spec.action_space, _if_storable(env_spec), "hdf5", jpeg_encoding=False
            )
            storage.update_episodes(map(_as_buffer, episodes))
            version = need("minari").__version__
            storage.update_metadata(
                {"dataset_id": _id_of(path), "minari_version": version, "algorithm_name": algorithm}
            )
            check_destination(path, overwrite)  # Another process may have written there meanwhile.
            path.mkdir(exist_ok=True)
            try:
                if (path / _DATA).exists():
                    (path / _DATA).rename(old)
                new.rename(path / _DATA)
            finally:
                if old.exists() and new.exists():
                    old.rename(path / _DATA)
    except OSError as error:
        raise DatasetError(f"Cannot write {path}: {error}. Any earlier dataset there is unchanged.") from error


def _as_buffer(episode: Episode) -> Any:
    terminations, truncations = np.zeros((2, len(episode.rewards)), bool)
    terminations[-1], truncations[-1] = episode.terminated, not episode.terminated
    return need("minari.data_collector").EpisodeBuffer(
        observations=episode.observations,
        actions=episode.actions,
        rewards=episode.rewards,
        terminations=terminations,
        truncations=truncations,
        infos=None if episode.propensities is None else {_PROPENSITY: np.append(np.nan, episode.propensities)},
    )


def _if_storable(env_spec: EnvSpec | None) -> EnvSpec | None:
    try:
        return env_spec if env_spec and env_spec.to_json() else None
    except (TypeError, ValueError):  # It holds a function or an object.
        return None


def _id_of(path: Path) -> str:
    """Minari needs an id to end in a version, and to be the dataset's path under its root."""
    root = _root().resolve()
    name = path.relative_to(root).as_posix() if path.is_relative_to(root) else path.name
    name = re.sub(r"[^-\w/]", "_", name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
