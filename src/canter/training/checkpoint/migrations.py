"""The steps from each version of the checkpoint to the next. Once released, a step is never changed.

A step renames tensors and config keys as the code has. For a new config key it adds to `implied_config` the value with
which older runs trained, so that a default can change and they go on as they were.
"""

from typing import Any

from canter.config.implied import IMPLIED_CONFIG
from canter.runs.tensor_file import Migration, Tensors
from canter.training.checkpoint.names import without_chain_positions


def _from_version_1(header: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """Optax's chain positions leave the names, and all that a header could leave out is written down."""
    optional = {"score": None, "mask_in_info": False, "host_replay": False, "frame_stack": 1, "team": None}
    optional |= {"updates": 0, "online": True, "dataset": None, "spaces_from_dataset": False, "n_workers": 0}
    header = optional | {"on_cluster": False, "data_fingerprint": None, "replay_rings": {}} | header
    if header.get("split_seed") is None:
        header["split_seed"] = header["seed"]
    header["implied_config"] = dict(IMPLIED_CONFIG[2])
    return header, {name: tensors[old] for old, name in without_chain_positions(tensors).items()}


MIGRATIONS: list[Migration] = [_from_version_1]
