"""Helpers for tests of the Trainer."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter.algorithms import Algorithm, Feedback, Replay, Rollouts
from canter.steps import Steps
from canter.training.checkpoint.file import CHECKPOINT_FILE

ROOT = Path(__file__).resolve().parent.parent
FADING = {"start": 1e-2, "end": 0}
TINY_PPO = {"n_envs": 2, "n_steps": 8, "batch_size": 8, "n_epochs": 1, "hidden_sizes": [8]}
TINY_REPLAY = {
    "n_envs": 2,
    "train_freq": 4,
    "batch_size": 8,
    "buffer_size": 200,
    "learning_starts": 16,
    "hidden_sizes": [8],
}


def slow(*values):
    """A case that adds little to the others, for its time. `make test-extended` runs it."""
    return pytest.param(*values, marks=pytest.mark.extended)


def saved(trainer, folder):
    """A trainer's checkpoint, as its header and tensors."""
    trainer.save(folder / "compared.safetensors")
    return CHECKPOINT_FILE.read(folder / "compared.safetensors")


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert first[name].tobytes() == second[name].tobytes(), name


def weights(trainer):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(trainer.state)])


def run_python(code, optimized=False):
    options = {"cwd": ROOT, "env": os.environ | ({"XLA_FLAGS": ""} if optimized else {}), "timeout": 300}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Recording(NamedTuple):
    policy: tuple
    batch: object


@dataclass(frozen=True, kw_only=True)
class Recorder(Algorithm):
    """Acts at random on a two-way choice, and keeps the last batch that it was given as its state.

    Its carry sums its observations within an episode, and goes into the extras.
    """

    n_steps: int = 8
    window: int | None = None
    batch_size: int = 512

    def data(self):
        if self.window is None:
            return Rollouts(self.n_steps)
        return Replay(n_steps=self.n_steps, capacity=10_000, batch_size=self.batch_size, window=self.window)

    def init(self, key, spec):
        shape = (self.n_steps, self.n_envs) if self.window is None else (self.window, self.batch_size)
        obs, number, flag = spec.blank_observation(*shape), jnp.zeros(shape), jnp.zeros(shape, bool)
        extras = {"sum": number, "last_reward": number}
        return Recording((), Steps(obs, jnp.zeros(shape, jnp.int32), number, flag, flag, obs, flag, extras))

    def initial_carry(self, spec, n_envs):
        return jnp.zeros(n_envs)

    def act(self, policy, carry, seen, key, deterministic):
        carry = jnp.where(seen.first, 0, carry) + seen.obs.sum(axis=-1)
        action = (carry > 2.5).astype(jnp.int32) if deterministic else jax.random.randint(key, carry.shape, 0, 2)
        return action, carry, {"sum": carry, "last_reward": seen.reward}

    def update(self, state, batch, key):
        return Recording((), batch.steps), Feedback(), {}


def last_batch(trainer):
    return jax.tree.map(np.array, trainer.state.batch)
