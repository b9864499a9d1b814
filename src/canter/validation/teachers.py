"""For distill's record: envs with entries hidden from the student, and the teachers that see them."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from filelock import FileLock
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from canter.trainer import Trainer
from canter.validation.behaviour import behaviour_of
from canter.validation.raw import RawUnits
from canter.validation.records import digest
from canter.validation.tasks import Task

_SEED = 1000
_behaviour = functools.cache(behaviour_of)


def whole_env(task: Task) -> Callable[[], gymnasium.Env]:
    return functools.partial(RawUnits if task.raw else gymnasium.make, task.env)


def students_env(task: Task) -> Callable[[], gymnasium.Env]:
    """Its "state" is the whole observation, and its "sensors" are the task's part of that."""
    return functools.partial(_split, whole_env(task), task.sensors)


def teacher_of(task: Task, work: Path) -> Path:
    """The checkpoint of `ppo` at its defaults on the whole observation. It is kept in `work`."""
    with whole_env(task)() as env:
        is_discrete = isinstance(env.action_space, spaces.Discrete)
    path = work / f"teacher-{digest(task.title, task.teacher_steps, _behaviour('ppo', is_discrete))}.safetensors"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with Trainer("ppo", whole_env(task), seed=_SEED, preset=False) as trainer:
                trainer.train(task.teacher_steps)
                trainer.save(path)
    return path


def _split(make: Callable[[], gymnasium.Env], sensors: Sequence[int]) -> gymnasium.Env:
    env = make()
    space: Any = spaces.Dict(sensors=spaces.Box(-np.inf, np.inf, (len(sensors),)), state=env.observation_space)
    return TransformObservation(env, lambda obs: {"sensors": obs[[*sensors]], "state": obs}, space)
