"""The memories that Dreamer stores with its steps, and the latents that it acts on."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import Trainer
from canter.algorithms import Dreamer, Feedback
from canter.algorithms.dreamer.algorithm import Acted, _refreshed
from canter.algorithms.dreamer.rssm import RSSM
from canter.steps import Seen
from tests.algorithms.batches import CONTINUOUS, started
from tests.probe_envs import OneState
from tests.support import Recorder, last_batch


@pytest.mark.parametrize(
    ("repeated", "ended", "expected"),
    [
        ([0, 0, 0, 0], [0, 0, 0, 0], [0, 1, 2, 3]),
        ([0, 0, 0, 0], [1, 1, 0, 0], [0, 2, 4, -1]),  # A final observation has a frame, and the last step none.
        ([1, 0, 1, 0, 1, 0], [1, 0], [-1, 0, -1, 2, -1, -1]),
    ],
)
def test_each_decision_gets_the_memory_of_its_own_frame(repeated, ended, expected):
    stored = Acted(jnp.full((len(repeated), 1, 1), -1, jnp.float16), jnp.bool(repeated)[:, None])
    by_frame = jnp.arange(len(ended) + 1.0)[None, :, None]
    assert _refreshed(stored, jnp.bool(ended)[:, None], by_frame).memory.ravel().tolist() == expected


@dataclass(frozen=True, kw_only=True)
class Negating(Recorder):
    """Makes the sums that it draws negative."""

    storage: str = "device"
    prioritized: bool = False

    def data(self):
        needs = {"storage": self.storage, "prioritized": self.prioritized}
        return replace(super().data(), capacity=12, gradient_steps=2, rewrites_extras=True, **needs)

    def update(self, state, batch, key):
        extras = batch.steps.extras | {"sum": -jnp.abs(batch.steps.extras["sum"])}
        return super().update(state, batch, key)[0], Feedback(jnp.ones(self.batch_size), extras), {}


@pytest.mark.parametrize(("storage", "prioritized"), [("device", False), ("device", True), ("host", True)])
def test_extras_are_written_back_to_their_own_steps(storage, prioritized):
    algorithm = Negating(n_envs=2, n_steps=2, window=3, storage=storage, prioritized=prioritized)
    trainer = Trainer(algorithm, OneState("discrete"))
    trainer.train(2 * 10)
    batch = last_batch(trainer)
    sums = batch.extras["sum"]
    # Steps 5 to 10 are held. The host draws a round's batches together, and so has not yet seen the last two.
    assert set(sums.ravel()) == {-5, -6, -7, -8, *((9, 10) if storage == "host" else (-9, -10))}
    assert (np.diff(np.abs(sums), axis=0) == 1).all() and (batch.extras["last_reward"] == 1).all()
    assert (batch.obs == 1).all() and (batch.reward == 1).all()


@pytest.mark.parametrize(("sample_latents", "expected"), [(True, {0, 1}), (False, {0.25})])
def test_the_deterministic_policy_draws_its_latents(sample_latents, expected, monkeypatch):
    algorithm, seen = Dreamer(size="tiny", sample_latents=sample_latents), []
    monkeypatch.setattr(RSSM, "posterior", lambda *_: jnp.full((4, 8, 1), 0.25))
    monkeypatch.setattr(RSSM, "next_memory", lambda _, features, action: seen.append(features[32:]) or features[:32])
    given = Seen(jnp.zeros((1, 1)), jnp.ones(1, bool), jnp.zeros(1))
    policy, carry = started(algorithm, CONTINUOUS).policy, algorithm.initial_carry(CONTINUOUS, 1)
    algorithm.act(policy, carry, given, jax.random.key(0), True)
    assert set(seen[0].ravel().tolist()) == expected and seen[0].reshape(4, 8).sum(axis=1).tolist() == [2] * 4
