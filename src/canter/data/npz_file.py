"""NumPy's `.npz`: an array for each field, or the layout of the imitation library."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from canter.data.episodes import checked_ends
from canter.data.fields import Fields, Keys, match_names, side_by_side
from canter.data.rows import as_flags, check_length
from canter.errors import DatasetError


def read_npz(path: Path, keys: Keys) -> Fields:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            is_imitation = {"obs", "acts", "indices", "terminal"} <= set(arrays.files)
            matched = match_names(arrays.files, keys)
            found = {field: side_by_side(field, names, lambda x: _array(arrays, x)) for field, names in matched.items()}
            return _from_imitation(Fields(**found), _array(arrays, "indices")) if is_imitation else Fields(**found)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise DatasetError(f"it is damaged, or is not an .npz file ({error}).") from error


def _array(arrays: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    try:
        return np.asarray(arrays[name])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise DatasetError(f"{name} is damaged ({error}).") from error
        raise DatasetError(
            f"{name} holds Python objects, which are never unpickled. Save it as one array of numbers."
        ) from None


def _from_imitation(fields: Fields, splits: np.ndarray) -> Fields:
    """`obs` also holds each episode's final observation. `terminal` is one flag an episode, set at a time limit too."""
    n_rows = len(np.atleast_1d(fields.actions))
    ends = checked_ends("indices", np.append(splits, n_rows) if splits.size else np.array([n_rows]), n_rows)
    check_length("obs", fields.observations, n_rows + len(ends), "acts, with one more for each episode,")
    finals = ends + np.arange(len(ends))
    fields.episode_ends, fields.final_observations = ends, fields.observations[finals]
    fields.observations = np.delete(fields.observations, finals, axis=0)
    if fields.terminals is not None:
        check_length("terminal", fields.terminals, len(ends), "the list of episodes")
        fields.dones = np.zeros(n_rows, bool)
        fields.dones[ends - 1], fields.terminals = as_flags("terminal", fields.terminals), None
    return fields
