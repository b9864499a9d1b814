"""A Trainer's checkpoint file, and its header."""

from pathlib import Path
from typing import Any

import msgspec

from canter.config.paths import user_path
from canter.data.schema import Schema
from canter.errors import CheckpointError
from canter.runs.folder import CHECKPOINT
from canter.runs.tensor_file import TensorFile
from canter.training.checkpoint.migrations import MIGRATIONS
from canter.training.checkpoint.origin import Origin
from canter.training.checkpoint.replay import SavedRing


class Kept(msgspec.Struct, frozen=True):
    """The `step` of a clone's best weights, their held-out `error`, and the `least` of any that were checked."""

    step: int
    error: float
    least: float
    latest_is_worse: bool


class Header(msgspec.Struct, kw_only=True):
    """All that is recorded of a run but its arrays. A field's default also stands for files that are older than it.

    `env_id` is set only for an env that its id alone makes again. `score` is an evaluated mean return.
    `env_variant` says how the env differs from the one that its name stands for; older runs do not say.
    `env_bare_variant` is what the env object shows of that.
    `env_code` is a fingerprint of the user's own classes in it.
    `iterations` counts those in an env, and `updates` those on a dataset. `online` is the kind of the last.
    `horizon` is the steps that schedules span, and `first_horizon` those that they were planned to.
    `inferred_keys` are the config's keys that followed from the number of envs, and `least_timesteps` the length.
    `first_step` is where the run took over another's weights, or 0. `score_env` is where `score` was measured.
    `split_seed` chose the dataset's held-out episodes. `kept` describes the weights that were best on them.
    `on_cluster` says that the Ray actors were at an address, which is not stored: no file chooses where to connect.
    `origins` are subtracted from each observation leaf, in float64. A discrete one above `max_one_hot` is embedded.
    With `env_as_given`, the env's normalizing wrappers keep running, and only masks in `info` are read.
    `teacher_header` describes the `teacher`'s policy, whose arrays are in the student's state.
    `on_accelerator` says where it trained, or is None if it has never had the choice.
    `preset` says whether the env's preset applies.
    `first_returns` are of the earliest episodes, if those were untrained.
    `schema` says how the dataset was read, and so what a table's columns mean to the policy.
    Unless it `asked_ends`, the run took its dataset's ends as they were read, whatever was in doubt.
    `opposed` has two agents of one team whose rewards are opposed. It is empty while such are still looked for.
    `env_setup` is a stored `EnvSetup`. `evaluated_in` names the evaluation env, if that differs from the training one.
    """

    canter_version: str
    algorithm: str
    own_algorithm: bool
    schema: Schema = msgspec.field(default_factory=Schema)
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    mask_in_info: bool
    team: dict[str, Any] | None
    seed: int
    split_seed: int
    config: dict[str, Any] = {}
    preset: bool = True
    env_name: str = ""
    env_id: str | None = None
    env_variant: str | None = None
    env_bare_variant: str | None = None
    env_code: str | None = None
    loop: str = "host"
    dataset: str | None = None
    data_fingerprint: str | None = None
    spaces_from_dataset: bool = False
    online: bool = True
    iterations: int = 0
    updates: int = 0
    target_timesteps: int = 0
    budget: int | None = None
    least_timesteps: int = 0
    horizon: int | None = None
    first_horizon: int | None = None
    inferred_keys: list[str] = []
    first_step: int = 0
    init_from: Origin | None = None
    teacher: Origin | None = None
    teacher_header: "Header | None" = None
    seconds: float = 0.0
    episodes: int = 0
    recent_episodes: list[tuple[float, int]] = []
    first_returns: list[float] | None = None
    score: float | None = None
    score_env: str | None = None
    host_replay: bool = False
    frame_stack: int = 1
    replay_rings: dict[str, SavedRing] = {}
    n_workers: int = 0
    on_cluster: bool = False
    origins: list[list[float] | None] = []
    max_one_hot: int | None = None
    env_as_given: bool = True
    env_setup: dict[str, Any] = {}
    evaluated_in: str | None = None
    recent_infos: list[dict[str, float]] = []
    on_accelerator: bool | None = None
    kept: Kept | None = None
    opposed: list[str] | None = None
    asked_ends: bool = False


CHECKPOINT_FILE = TensorFile("canter_format", Header, MIGRATIONS, mapped="host_replay")


def stored_schema(path: Path) -> Schema | None:
    """The dataset schema in a run's checkpoint.

    None for what has no checkpoint: a sweep's folder, or a run that was killed before its first.
    """
    file = user_path(path) / CHECKPOINT if user_path(path).is_dir() else user_path(path)
    return CHECKPOINT_FILE.read_header(file).schema if file.is_file() else None


def checkpoint_path(path: str | Path) -> Path:
    """The file itself, or a run folder's."""
    path = user_path(path)
    file = path / CHECKPOINT if path.is_dir() else path
    if not file.is_file():
        raise CheckpointError(f"There is no checkpoint at {file}.")
    return file
