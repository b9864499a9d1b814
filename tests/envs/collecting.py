"""Collecting from an env as training does, with a plain function in place of an algorithm."""

import contextlib
import functools

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

from canter.envs.source import EnvSource
from canter.training.episodes import EpisodeLog
from canter.training.loops.collector import HostCollector
from canter.training.loops.record import Record, assign
from tests.support import slow

_BATCHES = {
    "next step": lambda makers: VectorWrapper(SyncVectorEnv(makers)),
    "same step": lambda makers: VectorWrapper(SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)),
    "listed": lambda makers: DictInfoToList(SyncVectorEnv(makers)),
    "listed same step": lambda makers: DictInfoToList(SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)),
    "async": functools.partial(AsyncVectorEnv, context="spawn"),
}
WAYS = ["maker", "next step", "same step", "listed", "listed same step", slow("workers"), slow("async")]


def passed(way, make):
    """What a user would pass for two of `make`'s envs."""
    return functools.partial(_BATCHES[way], [make, make]) if way in _BATCHES else make


def collect_by(way, make, n_steps, **options):
    return collect(passed(way, make), n_steps, workers=int(way == "workers"), **options)


def collect(env, n_steps, n_envs=2, workers=0, choose=None, seed=0):
    """`(steps, episodes)`. By default it takes the first legal action."""
    with contextlib.closing(EnvSource(env, seed)) as source:

        def act(seen):
            if choose:
                return choose(seen), ()
            mask = source.spec.action_mask(seen.obs)
            return (np.zeros(len(seen.first)) if mask is None else mask.argmax(axis=1)).astype(np.int32), ()

        envs, log = source.open(n_envs, workers, seed), EpisodeLog()
        try:
            collector = HostCollector(envs, source.spec, log, seed)
            collector.begin(n_steps, 0, lambda: False)
            while collector.wants_more():
                decision = Record(chosen := act(collector.seen))
                assign(decision.tree, chosen)
                collector.step(decision)
            return collector.finish(), log.recent
        finally:
            source.release(envs)
