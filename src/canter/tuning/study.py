"""A study's trials and scores, and the folder in which `study.json` keeps them through a kill."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from filelock import FileLock, Timeout

from canter.errors import CheckpointError
from canter.runs.folder import CONFIG, shown
from canter.runs.writing import write_json, writing_to

STUDY, STUDY_VERSION = "study.json", 1
TRIALS, FINAL, REPORT, CHALLENGER = "trials", "final", "report.html", "challenger.json"
_RESULTS = (CONFIG, CHALLENGER, REPORT)
_Whole = Annotated[int, msgspec.Meta(ge=0)]


class Trial(msgspec.Struct, kw_only=True):
    """One config, trained on one seed. Trial 0 is the defaults.

    `values` has a number for each range of the space and an index for each choice. `scores` has one for each rung that
    it has reached, and the last rung is the end of training.
    """

    number: _Whole
    seed: _Whole
    values: dict[str, int | float]
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    scores: list[float] = []
    error: str | None = None


class Closing(msgspec.Struct, kw_only=True):
    """The runs on fresh seeds: the `finalists` on `runoff_seeds`, and then the best and the defaults on `final_seeds`.

    `budget` is the one that ended the search. `scores` are by the name of a run's folder; one that failed has None.
    `margins` are how uncertain the log leaves the final runs' estimates.
    """

    budget: list[float | None]
    n_trials: _Whole
    finalists: list[_Whole]
    runoff_seeds: list[_Whole]
    final_seeds: list[_Whole]
    scores: dict[str, float | None] = {}
    errors: dict[str, str] = {}
    margins: dict[str, float] = {}


class Study(msgspec.Struct, kw_only=True):
    """The contents of `study.json`.

    `subject` is all that scores depend on. `next_seed` is the lowest that no run has had.

    `pace` is the seconds and the runs' worth of steps trained, apart from the first call, which compiles.
    `is_number` says that the metric is known to be no flag. Until then, the `unset` runs, which lacked it, score 0.
    """

    version: int = STUDY_VERSION
    subject: dict[str, Any]
    next_seed: _Whole
    seconds: float = 0.0
    pace: tuple[float, float] = (0.0, 0.0)
    has_metric: bool = False
    is_number: bool = False
    unset: list[str] = []
    trials: list[Trial] = []
    closing: Closing | None = None

    def take_seeds(self, n: int) -> list[int]:
        self.next_seed += n
        return list(range(self.next_seed - n, self.next_seed))

    def save(self, folder: Path) -> None:
        write_json(folder / STUDY, msgspec.to_builtins(self))


@contextlib.contextmanager
def opened(folder: Path, new: Study, overwrite: bool) -> Iterator[Study]:
    """The study that is in `folder` if it has the subject of `new`, or else `new`. No other process may open it."""
    lock = FileLock(folder / ".study.lock", timeout=0)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise CheckpointError(f"Another study is writing to {shown(folder)} right now.") from None
    try:
        if not (folder / STUDY).exists():
            if found := [name for name in (*_RESULTS, TRIALS, FINAL) if (folder / name).exists()]:
                raise CheckpointError(
                    f"{shown(folder)} already holds {found[0]}, but no {STUDY} that says it is a study's. Move it, or "
                    "choose another folder."
                )
        elif overwrite:
            clear(folder)
        else:
            new = _same_as(new, folder)
        new.save(folder)
        yield new
    finally:
        lock.release()


def clear(folder: Path) -> None:
    """Delete a study, and nothing else that is in its folder."""
    study = read_study(folder)
    study.trials, study.closing, study.subject = [], None, {}
    study.save(folder)  # One that a kill leaves half deleted is then not taken up again.
    with writing_to(folder):
        for runs in (folder / TRIALS, folder / FINAL):
            if runs.exists():
                shutil.rmtree(runs)
        for name in (*_RESULTS, STUDY):
            (folder / name).unlink(missing_ok=True)


def read_study(folder: Path) -> Study:
    try:
        stored = msgspec.json.decode((folder / STUDY).read_text(encoding="utf-8-sig"), type=dict[str, Any])
        if (version := msgspec.convert(stored["version"], int)) > STUDY_VERSION:
            raise CheckpointError(
                f"{shown(folder)} has version {version}, but this Canter reads up to {STUDY_VERSION}. Upgrade it."
            )
        study = msgspec.convert(stored, Study)
        if any(x.number != i or (x.state == "complete" and not x.scores) for i, x in enumerate(study.trials)):
            raise ValueError("its trials are out of order, or lack their scores")
        keys, finalists = study.subject.get("space", {}), study.closing.finalists if study.closing else ()
        if any(x.values.keys() - keys for x in study.trials) or any(x >= len(study.trials) for x in finalists):
            raise ValueError("it names a key or a trial that it lacks")
        return study
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise CheckpointError(f"{shown(folder / STUDY)} does not describe a study of Canter's: {error}") from error


def _same_as(new: Study, folder: Path) -> Study:
    study, now = read_study(folder), json.loads(json.dumps(new.subject))
    for name in now:
        was, is_now = study.subject.get(name), now[name]
        if isinstance(was, dict) and isinstance(is_now, dict) and was != is_now:
            key = next(key for key in was | is_now if key not in was or was.get(key) != is_now.get(key, ...))
            name, was, is_now = f"{key} in its {name}", was.get(key), is_now.get(key)
        elif was == is_now:
            continue
        raise CheckpointError(
            f"{shown(folder)} holds a study with another {name}: {was}, not {is_now}. To go on with it, repeat the "
            "call that started it. Or choose another folder, or ask to overwrite it (--overwrite, or overwrite=True)."
        )
    return study
