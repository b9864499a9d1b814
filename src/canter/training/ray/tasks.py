"""Independent jobs as Ray tasks, so many at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from canter.errors import EnvError, RlError
from canter.runs import signals
from canter.training.ray.cluster import POLL_SECONDS, Cluster, Parcel

_SAVING_SECONDS = 30.0


def run_as_tasks(
    work: Callable[[Any, Any], Any], jobs: Sequence[Any], shared: Any, n_workers: int, address: str | None
) -> list[Any]:
    """`work(job, shared)` for each job, or the `RlError` that it ended with. Ctrl-C is passed on to those under way."""
    results: dict[int, Any] = {}
    running: dict[Any, int] = {}
    with signals.held(), Cluster(address, n_workers) as cluster:
        ray, task = cluster.ray, cluster.remote(_run, max_retries=0)
        common = ray.put(cluster.parcel((work, shared)))
        try:
            while len(results) < len(jobs) and not signals.received():
                while len(running) < n_workers and (index := len(results) + len(running)) < len(jobs):
                    running[task.remote(common, cluster.parcel(jobs[index]))] = index
                for done in ray.wait(list(running), timeout=POLL_SECONDS)[0]:
                    results[running.pop(done)] = _result(ray, done)
        finally:
            for result in running:
                ray.cancel(result)
            ray.wait(list(running), num_returns=len(running) or 1, timeout=_SAVING_SECONDS)
    signals.raise_if_received()
    return [results[index] for index in range(len(jobs))]


def _run(common: Parcel, job: Parcel) -> Any:
    try:
        work, shared = common.open()
        return work(job.open(), shared)
    except RlError as error:
        return error


def _result(ray: Any, done: Any) -> Any:
    errors = ray.exceptions
    try:
        return ray.get(done)
    except (errors.WorkerCrashedError, errors.NodeDiedError, errors.OutOfMemoryError, errors.ObjectLostError) as error:
        return EnvError(f"Its Ray task died. {error}")
