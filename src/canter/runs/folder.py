"""A run's folder: whose it is, and what it holds."""

import contextlib
import json
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from filelock import FileLock, Timeout

from canter.config.files import read_config
from canter.errors import CheckpointError, InvalidHyperparameter
from canter.runs import signals
from canter.runs.tensor_file import is_canters
from canter.runs.writing import SCRATCH, write_json, writing_to

CHECKPOINT, BEST, EARLIER = WEIGHTS = "checkpoint.safetensors", "best.safetensors", "earlier.safetensors"
CONFIG, RUN, METRICS, CURVE = "config.json", "run.json", "metrics.jsonl", "curve.png"
REPLAY, PIECE = "replay", r"[0-9a-f]{32}\.piece"
SWEEP = "sweep.json"
FOLDER_VERSION = 1
_EVENTS = r"events\.out\.tfevents\..*\.\d{19}"
_NAMED_BEST = r"best_eval_[\w-]+\.safetensors"
_SUBJECT = ("algorithm", "seed", "env", "data_fingerprint", "model")


def unused_folder(*words: object) -> Path:
    """A new path under `runs/`, named after the words and the time. Jobs are often started and stopped together."""
    parts = [*map(str, words), time.strftime("%Y%m%d-%H%M%S"), uuid.uuid4().hex[:6]]
    return Path("runs", re.sub(r"[^\w.-]+", "_", "-".join(parts)))


def best_file(name: str) -> str:
    """Where the evaluation of that name keeps its best policy."""
    return f"best_eval_{name}.safetensors" if name else BEST


def shown(path: Path) -> Path:
    """As the user would type it from the working directory."""
    with contextlib.suppress(OSError, ValueError):
        return path.relative_to(Path.cwd())
    return path


class Facts(msgspec.Struct, kw_only=True):
    """What `run.json` says of a run. A language model's has a `model`, and no `env` or `loop`.

    `env_variant` says how the env differs from the one that its name stands for; older runs do not say.
    `env_setup` has its arguments, wrappers and so on, and `evaluated_in` names any other env that scores the run.
    `evaluation` holds the arguments of its `EvalCallback`, and `episodes` those played at the end of a command.
    With `evaluates_in_given_env`, `eval_mean_reward` may be of another env.
    `planned_steps` is where the last call was to end, if that is short of the config's `total_timesteps`.
    `init_from` says whose weights it started from, and what it took. `teacher` says whom it learns from.
    `inferred` holds the values that Canter worked out for config keys. They suit this run alone.
    `opposed` has two agents of one team whose rewards are opposed, so that its mean return is no score.
    `trackers` names the built-in ones that it writes to, which know it by `tracking_id`.
    """

    version: int
    algorithm: str
    seed: int
    id: str | None = None
    env: str | None = None
    env_id: str | None = None
    env_variant: str | None = None
    env_code: str | None = None
    env_setup: dict[str, Any] = {}
    evaluated_in: str | None = None
    dataset: str | None = None
    data_fingerprint: str | None = None
    init_from: dict[str, Any] | None = None
    teacher: dict[str, Any] | None = None
    model: str | None = None
    loop: str | None = None
    online: bool | None = None
    evaluation: dict[str, Any] | None = None
    further_evaluations: list[dict[str, Any]] = []
    evaluates_in_given_env: bool = False
    episodes: int | None = None
    planned_steps: int | None = None
    inferred: dict[str, Any] = {}
    trackers: list[str] = []
    tracking_id: str | None = None
    opposed: list[str] = []


class Description(NamedTuple):
    """The contents of `run.json` and `config.json`.

    The config has a file to itself, so that it can be given to `--config` as it is.
    """

    facts: Mapping[str, Any]
    config: Mapping[str, Any]


class RunFolder:
    """A run folder, with the checks that keep one run from overwriting another.

    It stands for the run that is there when it is made, until `claim` makes it a new one's.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._id = facts.id if (facts := self.facts()) else None

    def check_free(self, overwrite: bool, new: Description | None = None) -> None:
        """Refuse a folder that a new run cannot have. A run that saved no weights may be started again as it was."""
        found = self._own_files()
        if found and not overwrite and not (new and self.starts_again(new)):
            choice = "Resume that run, choose" if found[0].name == CHECKPOINT else "Choose"
            raise CheckpointError(
                f"{shown(self.path)} already holds {found[0].name}. {choice} another folder, or ask to "
                "overwrite it (--overwrite, or overwrite=True)."
            )

    def starts_again(self, new: Description) -> bool:
        """Whether `new` is the run that is here, which saved no weights."""
        return self.has_no_weights() and self._describes(new)

    def has_no_weights(self) -> bool:
        return not any((self.path / name).exists() for name in (*WEIGHTS, *self.named_bests(), "model", "adapter"))

    def named_bests(self) -> list[str]:
        return [file.name for file in matching(self.path, _NAMED_BEST)]

    def claim(self, overwrite: bool, new: Description | None = None, loaded: Path | None = None) -> None:
        """Make the folder a new run's. `loaded` is the checkpoint that it starts from, which stays."""
        with signals.held(), self._locked():
            self.check_free(overwrite, new)
            for file in self._own_files():
                if not (loaded and (file.resolve() == loaded.resolve() or file.parent.name == REPLAY)):
                    file.unlink()
            self._id = None
            if new:
                self.describe(new)

    def describe(self, run: Description) -> None:
        self._id = self._id or uuid.uuid4().hex
        write_json(self.path / RUN, {"version": FOLDER_VERSION, "id": self._id, **run.facts})
        write_json(self.path / CONFIG, run.config)

    def facts(self) -> Facts | None:
        """None unless a run of Canter's is here."""
        with contextlib.suppress(InvalidHyperparameter, msgspec.ValidationError):
            return msgspec.convert(read_config(self.path / RUN), Facts)
        return None

    def read_description(self) -> tuple[Facts, dict[str, Any]]:
        """What `describe` wrote."""
        try:
            stored = read_config(self.path / RUN)
            if (version := msgspec.convert(stored.get("version", 0), int)) > FOLDER_VERSION:
                raise CheckpointError(
                    f"{self.path} has version {version}, but this Canter reads up to {FOLDER_VERSION}. Upgrade it."
                )
            return msgspec.convert(stored, Facts), read_config(self.path / CONFIG)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{self.path} is not a Canter run folder, by its {RUN}: {error}") from error
        except InvalidHyperparameter as error:
            raise CheckpointError(str(error)) from error

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Hold the folder for one writer."""
        with self._locked():
            self._own_files()
            if (facts := self.facts()) and facts.id != self._id:
                raise CheckpointError(
                    f"Another run has taken {shown(self.path)} since this one was made. To keep this one, save it "
                    "elsewhere and load it with a new log_dir."
                )
            for left_by_a_kill in (*self.path.glob(f"{SCRATCH}*"), *self.path.glob(f"{REPLAY}/{SCRATCH}*")):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            yield

    def read_metrics(self) -> list[dict[str, float]]:
        """Every whole row. A crash may have cut the last one short."""
        path, rows = self.path / METRICS, []
        try:
            lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error}") from error
        for number, line in enumerate(lines, start=1):
            try:
                if line.strip():
                    row = msgspec.convert(json.loads(line), dict[str, int | float], strict=False)
                    rows.append({**row, "step": int(row["step"])})
            except (ValueError, KeyError, OverflowError, RecursionError, msgspec.ValidationError) as error:
                if line.endswith(b"\n"):
                    raise CheckpointError(f"Line {number} of {path} is not a row of metrics: {error!r}") from error
        return rows

    def _own_files(self) -> list[Path]:
        """What Canter wrote here, weights first and `run.json` last. Another's file of such a name is refused."""
        names = (*WEIGHTS, *self.named_bests(), CONFIG, METRICS, CURVE, RUN)
        named = [file for name in names if (file := self.path / name).exists()]
        is_a_run = self.facts() is not None
        if not is_a_run and (foreign := [file.name for file in named if not is_canters(file)]):
            raise CheckpointError(
                f"{shown(self.path)} already holds {', '.join(foreign)}, but no {RUN} that says Canter wrote them. "
                "They would be lost: move them, or choose another folder."
            )
        others = matching(self.path, _EVENTS) + matching(self.path / REPLAY, PIECE)
        return named[:-1] + others + named[-1:] if is_a_run else named + others

    def _describes(self, run: Description) -> bool:
        """Schedules and the run's length are settled only as it trains."""
        if (facts := self.facts()) is None:
            return False
        new = {**run.config, **run.facts.get("inferred", {})}
        config = self.read_description()[1] | facts.inferred if (self.path / CONFIG).exists() else new
        keys = new.keys() - {"schedule_steps", "total_timesteps"}
        same_facts = all(getattr(facts, key) == run.facts.get(key) for key in _SUBJECT)
        same_facts &= facts.env_variant in (None, run.facts.get("env_variant"))
        return same_facts and all(config.get(key) == json.loads(json.dumps(new[key])) for key in keys)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock", timeout=0)
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise CheckpointError(f"Another run is writing to {self.path} right now.") from None
        try:
            yield
        finally:
            lock.release()


def matching(folder: Path, pattern: str) -> list[Path]:
    return sorted(file for file in folder.glob("*") if re.fullmatch(pattern, file.name))
