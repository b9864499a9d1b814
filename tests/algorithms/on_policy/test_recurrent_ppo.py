import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from canter import InvalidHyperparameter, Trainer
from canter.algorithms import RecurrentPPO
from canter.algorithms.on_policy.recurrent_ppo import Acted
from canter.algorithms.registry import configure
from canter.envs import JaxEnv
from tests.algorithms.batches import started, steps_of, updated


class Recall(JaxEnv):
    """Shows a cue of -1 or 1 at the start, and pays 1 for naming it ten steps later."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return (cue, 0), jnp.array([2.0 * cue - 1, 0])

    def step(self, key, state, action):
        cue, time = state
        return (cue, time + 1), jnp.array([0.0, time == 9]), (time == 10) & (action == cue), time == 10, False


@pytest.mark.parametrize(("name", "score"), [("recurrent_ppo", 1), ("ppo", 0.5)])
def test_only_memory_recalls_a_cue(name, score):
    config = {"n_envs": 16, "n_steps": 32, "batch_size": 256, "n_epochs": 2, "hidden_sizes": [], "learning_rate": 0.02}
    memory = {"lstm_hidden_size": 8, "sequence_length": 32} if name == "recurrent_ppo" else {}
    trainer = Trainer(name, Recall(), config | memory)
    trainer.train(30_000)
    assert trainer.evaluate(400).mean_reward == pytest.approx(score, abs=0.08 if name == "ppo" else 0)


@pytest.mark.parametrize("loop", ["compiled", "host"])
def test_training_replays_the_memory_that_acting_had(loop):
    """Sequences overlap, start in mid-episode and hold resets. The first ratio is 1, and the first values are GAE's."""
    config = {"n_envs": 3, "n_steps": 23, "sequence_length": 7, "batch_size": 84, "n_epochs": 1, "learning_rate": 0.3}
    config |= {"lstm_hidden_size": 8, "hidden_sizes": [], "normalize_advantage": False, "normalize_obs": True}
    trainer = Trainer("recurrent_ppo", Recall(), config, loop=loop)
    for _ in range(5):
        metrics = trainer.train(69)
        assert metrics["clip_fraction"] == 0 and abs(metrics["approx_kl"]) < 1e-9
    assert metrics["entropy"] < 0.65


def test_a_final_observation_is_valued_with_its_own_episodes_memory():
    algorithm = RecurrentPPO(
        gamma=0.5, gae_lambda=0, n_envs=1, n_steps=3, sequence_length=3, n_epochs=1, lstm_hidden_size=4
    )
    state = started(algorithm)
    first, obs = jnp.array([[True], [False], [True]]), np.c_[[1.0, 2, 5]]
    extras = Acted(jnp.zeros((3, 1)), jax.tree.map(lambda x: jnp.stack([x] * 3), state.critic_memory))
    steps = steps_of(np.zeros((3, 1)), obs=obs, next_obs=obs + 1, truncated=np.c_[[0, 1, 0]], extras=extras)

    def values(*episode):
        seen = jnp.array(episode, jnp.float32)[:, None, None]
        return state.networks.model.critic(state.critic_memory, seen, jnp.zeros((len(episode), 1), bool))[0].ravel()

    errors = np.concatenate([0.5 * v[1:] - v[:-1] for v in (values(1, 2, 3), values(5, 6))])
    metrics = updated(algorithm, state, steps._replace(first=first))[2]
    assert metrics["value_loss"] == pytest.approx(np.mean(errors**2), rel=1e-4)


def test_a_sequence_is_never_cut_short_unasked():
    assert configure("recurrent_ppo", {"sequence_length": 64}, "", fixed_n_envs=128).n_steps == 128
    with pytest.raises(InvalidHyperparameter, match=r"sequence_length \(256\) must be at most n_steps \(128\)"):
        RecurrentPPO(sequence_length=256)
