"""What reaches `update`, whichever store it comes from."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import pytest

from canter import Trainer
from canter.algorithms import Feedback, Replay
from tests.probe_envs import OneState
from tests.support import Recorder, Recording, last_batch


@dataclass(frozen=True, kw_only=True)
class Relabelling(Recorder):
    storage: str = "auto"

    def data(self):
        return replace(super().data(), storage=self.storage) if self.window else super().data()

    def relabel(self, steps, key):
        return steps._replace(reward=steps.reward * jnp.where(steps.obs[..., 0] == 1, -3.0, 0.5))


@pytest.mark.parametrize("keys", [{}, {"window": 1}, {"window": 1, "storage": "host"}])
def test_relabel_gets_raw_steps_and_its_result_is_then_clipped(keys):
    trainer = Trainer(Relabelling(normalize_obs=True, clip_reward=True, batch_size=4, **keys), OneState("discrete"))
    trainer.train(32)
    batch = last_batch(trainer)
    assert (batch.reward == -1).all() and np.abs(batch.obs).max() < 0.1


@dataclass(frozen=True, kw_only=True)
class Steady:
    """Always plays 0.25."""

    def data(self):
        return Replay(n_steps=8, capacity=64, batch_size=64, learning_starts=16, random_warmup=True)

    def init(self, key, spec):
        return Recording((), jnp.zeros((1, 64, 1)))

    def initial_carry(self, spec, n_envs):
        return jnp.zeros((n_envs, 1)) if self.records == "carry" else ()

    def act(self, policy, carry, seen, key, deterministic):
        action = jnp.full((len(seen.first), 1), 0.25)
        return action, action if self.records == "carry" else (), action if self.records == "extras" else ()

    def update(self, state, batch, key):
        return Recording((), batch.steps.action), Feedback(), {}


@dataclass(frozen=True, kw_only=True)
class Warming(Steady, Recorder):
    records: str = ""


@pytest.mark.parametrize("records", ["", "extras", "carry"])
def test_random_warm_up_leaves_an_action_that_act_has_recorded(records):
    trainer = Trainer(Warming(records=records), OneState("continuous"))
    trainer.train(16)
    assert (last_batch(trainer) == 0.25).all() == bool(records)
