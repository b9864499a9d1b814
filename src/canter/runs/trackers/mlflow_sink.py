"""MLflow as a sink."""

import functools
import json
import math
import os
import re
import time
import zlib
from collections.abc import Mapping
from typing import Any

from canter.runs.trackers.parameters import parameters_of

_EXPERIMENT, _ID_TAG = "canter", "canter.id"
_LONGEST_NAME, _LONGEST_VALUE = 240, 6000
_SECONDS_BETWEEN_BATCHES = 2.0


class MLflow:
    """A sink that logs to MLflow.

    The store and the experiment are MLflow's own settings. It uses a client, and so leaves the active run alone.
    """

    def __init__(self, mlflow: Any) -> None:
        self._mlflow, self._uri = mlflow, mlflow.get_tracking_uri()
        self._experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")  # `mlflow.set_experiment` sets it too.
        self._experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _EXPERIMENT
        self._metrics: list[Any] = []
        self._sent_at = -math.inf

    def start(self, facts: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self._client = client = self._mlflow.MlflowClient(self._uri)
        experiment = self._experiment_id or self._named_experiment()
        if found := client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{facts['id']}'", max_results=1):
            run = found[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags = {_ID_TAG: facts["id"]} | ({"canter.sweep": facts["group"]} if facts["group"] else {})
            run = client.create_run(experiment, tags=tags, run_name=facts["name"][:_LONGEST_NAME])
        self._id, entities, logged = run.info.run_id, self._mlflow.entities, run.data.params
        params, changes = [], []
        for key, text in _texts(parameters_of(facts, config)).items():
            if key not in logged:
                params.append(entities.Param(key, text))
            elif text != run.data.tags.get(f"changed.{key}", logged[key]):  # MLflow never changes a parameter.
                changes.append(entities.RunTag(f"changed.{key}", text))
        client.log_batch(self._id, params=params, tags=changes, synchronous=True)

    def write(self, row: Mapping[str, float]) -> None:
        metric, now, step = self._mlflow.entities.Metric, time.time_ns() // 1_000_000, int(row["step"])
        self._metrics += [metric(_allowed(name), float(x), now, step) for name, x in row.items() if name != "step"]
        if time.monotonic() - self._sent_at >= _SECONDS_BETWEEN_BATCHES:
            self._send()

    def close(self, error: BaseException | None) -> None:
        status = "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"
        try:
            self._send()
        finally:
            self._client.set_terminated(self._id, status)

    def _send(self) -> None:
        metrics, self._metrics = self._metrics, []
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._sent_at = time.monotonic()

    def _named_experiment(self) -> str:
        if found := self._client.get_experiment_by_name(self._experiment_name):
            return str(found.experiment_id)
        try:
            return str(self._client.create_experiment(self._experiment_name))
        except self._mlflow.MlflowException:
            if found := self._client.get_experiment_by_name(self._experiment_name):  # Another process was first.
                return str(found.experiment_id)
            raise


def _texts(parameters: Mapping[str, Any]) -> dict[str, str]:
    """The env's arguments are each a parameter, so that runs can be sorted by them."""
    flat = {key: value for key, value in parameters.items() if key != "env_kwargs"}
    flat |= {f"env_kwargs.{key}": value for key, value in parameters.get("env_kwargs", {}).items()}
    texts = {key: x if isinstance(x, str) else json.dumps(x, default=str) for key, x in flat.items()}
    return {_allowed(key): text[:_LONGEST_VALUE] for key, text in texts.items()}


@functools.lru_cache(4096)
def _allowed(name: str) -> str:
    """One name that MLflow refuses would lose the whole batch. A checksum keeps rewritten names apart."""
    parts = [re.sub(r"[^\w.\- ]", "_", part).strip(". ") or "_" for part in name[:_LONGEST_NAME].split("/")]
    if (allowed := "/".join(parts)) == name:
        return name
    return f"{allowed[: _LONGEST_NAME - 9]}-{zlib.crc32(name.encode(errors='replace')):08x}"
