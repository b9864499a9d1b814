"""The steps from each version of the checkpoint to the next. Once released, a step is never changed.

A step renames tensors and config keys as the code has. A new config key needs none: `config/implied.py` gives the
value with which older runs trained.
"""

from typing import Any

from canter.runs.tensor_file import Migration, Tensors
from canter.training.checkpoint.names import without_chain_positions


def _from_version_1(header: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """Optax's chain positions leave the names, and all that a header could leave out is written down."""
    optional = {"score": None, "mask_in_info": False, "host_replay": False, "frame_stack": 1, "team": None}
    optional |= {"updates": 0, "online": True, "dataset": None, "spaces_from_dataset": False, "n_workers": 0}
    header = optional | {"on_cluster": False, "data_fingerprint": None, "replay_rings": {}} | header
    if header.get("split_seed") is None:
        header["split_seed"] = header["seed"]
    return header, {name: tensors[old] for old, name in without_chain_positions(tensors).items()}


MIGRATIONS: list[Migration] = [_from_version_1]
