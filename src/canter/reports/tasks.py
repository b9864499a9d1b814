"""What a run was trained on, which decides the runs that it may be compared with."""

import contextlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from canter.errors import CheckpointError
from canter.runs.folder import CHECKPOINT, Facts, RunFolder
from canter.runs.tensor_file import TensorFile


class TaskKey(NamedTuple):
    """What identifies a task.

    Runs are pooled only if these are equal. A `variant` of None is an env whose arguments were not recorded.

    `estimated_on` tells apart the gammas and the held-out episodes of runs that have only a dataset.
    `sides` names the teams that learn, and their opponents.
    """

    env: str
    variant: str | None
    dataset: str | None
    data_fingerprint: str | None
    code: str | None = None
    evaluated_in: str | None = None
    estimated_on: str | None = None
    sides: str | None = None

    @classmethod
    def of(cls, facts: Facts) -> "TaskKey":
        if facts.model is not None:  # The language trainers learn from different data, and share no score.
            return cls(f"{facts.algorithm} of {facts.model or 'a model'}", "", None, facts.data_fingerprint)
        is_plain = facts.env_variant is None and (facts.env_id or not facts.env)
        variant = "" if is_plain else facts.env_variant
        return cls(facts.env or "", variant, facts.dataset, facts.data_fingerprint, facts.env_code, facts.evaluated_in)


def task_names(keys: Iterable[TaskKey]) -> dict[TaskKey, str]:
    """What is not known of a task, and its fingerprints, are named only where that tells it from another."""
    keys = list(dict.fromkeys(keys))
    variants = Counter(env for env, _ in {(key.env, key.variant) for key in keys})
    data = Counter(key._replace(data_fingerprint=None) for key in keys)
    codes = Counter(key._replace(code=None) for key in keys)
    bases = Counter(key._replace(estimated_on=None) for key in keys)

    def name(key: TaskKey) -> str:
        variant = "arguments not recorded" if key.variant is None and variants[key.env] > 1 else key.variant
        parts = [f"{key.env} ({variant})" if variant else key.env, key.dataset and f"dataset {key.dataset}"]
        parts.append(key.sides)
        parts.append(key.evaluated_in and f"evaluated in {key.evaluated_in}")
        parts.append((key.estimated_on or "not estimated") * (bases[key._replace(estimated_on=None)] > 1))
        which = f" (data {key.data_fingerprint or 'unknown'})" * (data[key._replace(data_fingerprint=None)] > 1)
        which += f" (code {key.code or 'unknown'})" * (codes[key._replace(code=None)] > 1)
        return ", ".join(filter(None, parts)) + which

    return {key: name(key) for key in keys}


class _Version1Header(msgspec.Struct):
    env_id: str | None
    data_fingerprint: str | None = None
    online: bool = True


def completed(facts: Facts, folder: RunFolder) -> Facts:
    """Beside a checkpoint of version 1, `run.json` says less of the env and the data than that does."""
    if facts.env_variant is None:
        with contextlib.suppress(CheckpointError):
            header = TensorFile("canter_format", _Version1Header).read_header(folder.path / CHECKPOINT)
            return msgspec.structs.replace(facts, **msgspec.structs.asdict(header))
    return facts
