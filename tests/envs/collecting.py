"""Collecting from an env as training does, with a plain function in place of an algorithm."""

import contextlib

import numpy as np

from canter.envs.source import EnvSource
from canter.training.episodes import EpisodeLog
from canter.training.loops.collector import HostCollector


def collect(env, n_steps, n_envs=2, workers=0, choose=None):
    """`(steps, episodes)`. By default it takes the first legal action."""
    with contextlib.closing(EnvSource(env)) as source:

        def act(seen):
            if choose:
                return choose(seen), ()
            mask = source.spec.action_mask(seen.obs)
            return (np.zeros(len(seen.first)) if mask is None else mask.argmax(axis=1)).astype(np.int32), ()

        envs, log = source.open(n_envs, workers), EpisodeLog()
        try:
            return HostCollector(envs, source.spec, log, seed=0).collect(act, n_steps, 0, lambda: False), log.recent
        finally:
            source.release(envs)
