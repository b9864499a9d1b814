from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

from canter.algorithms import PPO, TD3
from canter.envs.jax_env import seed_words
from canter.steps import Seen
from canter.training.acting import Behaviour, Memory
from canter.training.normalization import Scaling
from tests.algorithms.batches import CONTINUOUS, constant, started

EPISODES, LENGTH = 40, 96


@dataclass(frozen=True, kw_only=True)
class Still(TD3):
    def act(self, policy, carry, seen, key, deterministic):
        return jnp.zeros((1, 1)), carry, ()


def played(algorithm):
    """Actions and extras, `[episode, step]`, of a policy whose mean is 0."""
    policy = constant(started(algorithm, CONTINUOUS).policy, [0])
    behaviour = Behaviour(algorithm, policy, Scaling.create(algorithm, CONTINUOUS))

    def step(memory, first):
        memory, *chosen = behaviour.act(memory, Seen(jnp.zeros((1, 1)), first[None], jnp.zeros(1)))
        return memory, chosen

    start = Memory.start(seed_words(0), algorithm, CONTINUOUS, 1)
    chosen = jax.lax.scan(step, start, jnp.arange(EPISODES * LENGTH) % LENGTH == 0)[1]
    return jax.tree.map(lambda x: np.reshape(x, (EPISODES, LENGTH)), chosen)


def correlation(actions):
    return (actions[:, 1:] * actions[:, :-1]).mean() / (actions**2).mean()


def test_with_replay_slow_noise_is_added_in_that_share_of_the_episodes():
    actions, _ = played(Still(hidden_sizes=(), held_noise_share=0.25))
    explores = actions.any(axis=1)
    assert explores.sum() == pytest.approx(10, abs=1) and np.diff(np.flatnonzero(explores)).max() <= 5
    assert correlation(actions[explores]) == pytest.approx(0.92, abs=0.03) and np.abs(actions).max() == 1


def test_a_rollout_holds_its_samples_and_keeps_their_probabilities():
    actions, log_probs = played(PPO(hidden_sizes=(), n_envs=1, held_noise_share=0.5))
    explores = actions[:, 0] == actions[:, 1]
    assert explores.sum() == pytest.approx(20, abs=1)
    assert [correlation(actions[x]) for x in (explores, ~explores)] == pytest.approx([15 / 16, 0], abs=0.05)
    assert actions[explores].std() == pytest.approx(1, abs=0.2)
    np.testing.assert_allclose(log_probs, norm.logpdf(actions), atol=1e-5)
