from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from matplotlib.image import imread

from canter import InvalidHyperparameter, Trainer
from canter.algorithms.dreamer import Dreamer
from canter.envs import JaxEnv
from tests.probe_envs import AnySpaces
from tests.support import FADING

QUICK = {"size": "tiny", "n_envs": 8, "train_freq": 4, "learning_starts": 200, "warmup_updates": 10, "batch_size": 8}


class Recall(JaxEnv):
    """Shows one of two cues at the start, and pays 1 for naming it two steps later. The second cue also costs 1."""

    observation_space, action_space = spaces.Box(-30, 30, (2,)), spaces.Discrete(2)

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return (cue, 0), jnp.array([60.0 * cue - 30, 0])

    def step(self, key, state, action):
        cue, time = state
        reward = (time == 2) * (1.0 * (action == cue) - cue)
        return (cue, time + 1), jnp.array([0.0, time == 1]), reward, time == 2, False


@dataclass(frozen=True, kw_only=True)
class Paid(Dreamer):
    """Is shown the env's rewards times `pay`. As a real-valued key, that lets both sizes share a compiled program."""

    pay: float = 1.0

    def update(self, state, batch, key):
        return super().update(
            state, batch._replace(steps=batch.steps._replace(reward=self.pay * batch.steps.reward)), key
        )


@pytest.mark.extended
def test_one_config_recalls_a_cue_whatever_the_size_of_the_reward():
    # At a constant rate the score dips now and then, at moments that depend on the processor's rounding.
    fading = {"start": 3e-3, "end": 0}
    config = QUICK | {"size": "small", "n_steps": 12, "horizon": 1, "learning_rate": fading, "ent_coef": 0.1}
    config["replay_critic_coef"] = 1.0  # The critic's gradient has the model keep the cue sooner, on most seeds.
    for pay in (1, 1000):
        trainer = Trainer(Paid, Recall(), config | {"learning_starts": 1000, "pay": pay})
        trainer.train(30_000)
        policy, cues = trainer.policy(deterministic=False), np.arange(200) % 2
        for obs in ([60.0 * cues - 30, 0 * cues], [0 * cues, 0 * cues], [0 * cues, 1 + 0 * cues]):
            answers = policy.act(np.transpose(obs))
        assert np.mean(answers == cues) > 0.9


class Rolling(JaxEnv):
    """A 2x2 ball on a 6x6 board with joined edges. It rolls to the right by itself, and up or down as it is told."""

    observation_space = spaces.Dict(board=spaces.Box(0, 255, (6, 6, 1), np.uint8), time=spaces.Box(0, 200, (1,)))
    action_space, max_episode_steps = spaces.Discrete(2), 10

    def reset(self, key):
        state = jnp.append(jax.random.randint(key, (2,), 0, 6), 0)
        return state, self._shown(state)

    def step(self, key, state, action):
        state = state + jnp.array([2 * action - 1, 1, 1])
        return state, self._shown(state), 0.0, False, False

    def _shown(self, state):
        rows, columns = (jnp.arange(6)[None] - state[:2, None]) % 6 < 2
        return {"board": jnp.uint8(255) * jnp.outer(rows, columns)[..., None], "time": 100.0 + 10 * state[2:]}


@pytest.mark.extended
def test_open_loop_prediction_beats_repeating_the_last_frame(tmp_path):
    config = QUICK | {"n_steps": 8, "horizon": 1, "learning_rate": FADING, "free_nats": 0.1, "normalize_obs": False}
    env, trainer = Rolling(), Trainer(Dreamer, Rolling(), config)
    trainer.train(24_000)
    actions = np.int32([1, 1, 0, 1, 0, 0, 0, 1, 1, 1])
    states = np.cumsum([[2, 4, 0], *([2 * action - 1, 1, 1] for action in actions)], axis=0)
    real = jax.jit(jax.vmap(env._shown))(states)

    # Any one draw of the latents may derail, so the prediction is the mean of many.
    predict = jax.jit(jax.vmap(Dreamer(**config).open_loop, (None, None, None, 0)))
    keys = jax.random.split(jax.random.key(0, impl="philox4x32"), 32)
    drawn = predict(trainer.state.policy, jax.tree.map(lambda x: x[:3], real), actions, keys)
    for name in real:
        frames, predicted = np.asarray(real[name], float), np.mean(np.asarray(drawn[name]), axis=0)
        error, repeating, average = (
            np.square(guess - frames[3:]).mean() for guess in (predicted[3:], frames[2], frames[3:].mean())
        )
        # A blank board would also beat the last frame, which is wrong twice over.
        assert error < 0.25 * repeating and error < 0.5 * average

    shown, reconstructed, context = trainer.write_predictions(tmp_path / "rolling.png", context=3, horizon=20)
    assert context == 3 and shown["time"].ravel().tolist() == list(range(100, 201, 10))
    assert reconstructed["board"].shape == shown["board"].shape and imread(tmp_path / "rolling.png").std() > 0.1


def test_predictions_need_a_world_model(tmp_path):
    with pytest.raises(InvalidHyperparameter, match="dqn has no world model"):
        Trainer("dqn", Recall()).write_predictions(tmp_path / "none.png")


def test_a_discrete_observation_too_large_to_predict_is_refused():
    with pytest.raises(InvalidHyperparameter, match="up to 10,000; this one has 1,000,000"):
        Trainer("dreamer", AnySpaces(spaces.Dict(cell=spaces.Discrete(10**6))))
