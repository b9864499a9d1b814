"""Loading a saved run onto a device, with its env and dataset."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from canter.algorithms import Algorithm
from canter.algorithms.registry import check_sources
from canter.data.loading import as_dataset
from canter.envs.setup import EnvSetup
from canter.training.checkpoint.file import Header
from canter.training.checkpoint.spec import stored_spec
from canter.training.device_choice import device_for_loaded
from canter.training.learner import Learner
from canter.training.replay.choice import Placement
from canter.training.run import Run, new_learner
from canter.training.teaching.teacher import Teacher


def load_run(
    path: Path,
    env: Any = None,
    *,
    algorithm: Any = None,
    config: Mapping[str, Any] = {},
    device: Any = None,
    dataset: Any = None,
    setup: EnvSetup | None = None,
) -> Run:
    def learner_for(record: Header, configured: Algorithm) -> Learner:
        placement = Placement(0 if record.host_replay else math.inf, record.frame_stack)
        spec, teacher = stored_spec(record, path), Teacher.held_by(record)
        choose = functools.partial(device_for_loaded, device, record=record)
        return new_learner(configured, spec, choose, placement, record.init_from, teacher)

    run = Run.restore(path, algorithm, config, learner_for)
    if dataset is not None:
        check_sources(run.learner.algorithm, True, True)
        run.hold(as_dataset(dataset, run.record.schema))
    if source := run.envs.changed(env, setup := setup or EnvSetup()):
        run.attach(source, "host" if run.record.loop == "host" else "auto")
    if setup.evaluates_elsewhere or (source and not run.envs.setup.missing()):
        run.envs.name_evaluation_env()
    return run
