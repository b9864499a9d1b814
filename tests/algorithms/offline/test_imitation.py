"""bc, dt, the trees and diffusion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xgboost

from canter import Dataset, Trainer
from canter.algorithms import DT, Batch, Diffusion, Hindsight
from canter.algorithms.offline.diffusion import signal_shares
from canter.networks.forest import Forest
from tests.algorithms.batches import CONTINUOUS, started, steps_of
from tests.algorithms.offline.datasets import CONFIGS, bandit, episodes, trained


def test_bc_gives_actions_their_frequencies():
    trainer = trained("bc", bandit([0] * 700 + [1] * 300, np.zeros(1000)), validation_percent=0)
    assert trainer.state.policy(jnp.zeros(1)).probs == pytest.approx(np.array([0.7, 0.3]), abs=0.01)


def test_bc_holds_out_whole_episodes_and_keeps_the_normalisation_of_the_rest():
    """Each episode has an observation and an action of its own, which can be memorised and not inferred."""
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(5, 3, (10, 1, 8)).repeat(20, axis=1), rng.uniform(-1, 1, (10, 1, 1)).repeat(20, axis=1)
    trainer = trained("bc", episodes(obs, actions, np.zeros((10, 20))), validation_percent=30)
    metrics, store = trainer.train(1), trainer._run.learner.dataset
    held_out, training = ({*(np.asarray(rows) // 20).tolist()} for rows in (store.held_out, store.training))
    assert (len(held_out), len(store.held_out), held_out | training) == (3, 60, set(range(10)))
    assert metrics["action_error"] < 1e-3 < 0.03 < metrics["validation_action_error"]
    (moments,) = trainer._run.learner.state.learning.scaling.obs
    np.testing.assert_allclose(moments.mean, obs[sorted(training)].mean(axis=(0, 1)), rtol=1e-5)
    np.testing.assert_allclose(moments.var, obs[sorted(training)].var(axis=(0, 1)), rtol=1e-5)


@pytest.mark.extended
def test_dt_earns_the_return_that_it_is_asked_for(tmp_path):
    rng = np.random.default_rng(0)
    choices = (rng.random((1000, 10)) < rng.random((1000, 1))).astype(int)
    trainer = trained("dt", episodes(np.zeros((1000, 10, 1)), choices, choices), 1500)
    trainer.save(tmp_path / "dt.safetensors")
    for wanted in (0, 3, 7, 10):
        policy = Trainer.from_checkpoint(tmp_path / "dt.safetensors", config={"target_return": wanted}).policy()
        rewards = [0]
        for _ in range(10):
            rewards.append(policy.act([0.0], reward=rewards[-1]))
        assert sum(rewards) == wanted


def test_dt_sees_neither_padding_nor_the_future():
    algorithm = DT(**CONFIGS["dt"] | {"context_length": 4, "learning_rate": 0})
    network = started(algorithm, CONTINUOUS).network.model

    @jax.jit
    def loss_and_gradient(inputs, valid):
        known = Hindsight(inputs, inputs, jnp.arange(4)[:, None], valid[:, None], jnp.array([0.0, 5.0]), 5.0)
        steps = steps_of(np.zeros((4, 1)))._replace(obs=inputs[..., None], action=inputs[..., None])
        return jax.value_and_grad(lambda x: algorithm.loss(x, Batch(steps, None, 0, 0, known))[0])(network)

    def at(inputs, valid):
        return jax.tree.leaves(loss_and_gradient(jnp.array(inputs, jnp.float32)[:, None], jnp.array(valid) == 1))

    clean = at([0, 0, 0.2, 0.4], [0, 0, 1, 1])
    np.testing.assert_equal(jax.device_get(at([np.nan, 1e9, 0.2, 0.4], [0, 0, 1, 1])), jax.device_get(clean))
    assert at([0, 0, 0.2, 0.4], [0, 1, 1, 1])[0] != clean[0]
    assert at([0, 0, 0.2, 0.4], [0, 1, 1, 0])[0] == at([0, 0, 0.2, 0.9], [0, 1, 1, 0])[0]


def late_reward():
    """The first action is +1 or -1, and only +1 is paid, four steps later."""
    signs = np.resize([1.0, -1.0], 200)[:, None]
    obs = np.stack([np.broadcast_to(np.arange(5.0), (200, 5)), signs * (np.arange(5) > 0)], axis=-1)
    return episodes(obs, (signs * (np.arange(5) == 0))[..., None], (signs > 0) * (np.arange(5) == 4))


def test_rwdtp_takes_the_action_that_pays_later():
    assert trained("rwdtp", late_reward(), weight_power=1).predict([0.0, 0.0]) == pytest.approx([1], abs=0.01)
    assert trained("rwdtp", late_reward(), weight_power=0).predict([0.0, 0.0]) == pytest.approx([0], abs=0.1)


@pytest.mark.parametrize(("wanted", "action"), [(1, 1), (0, -1), ("auto", 1)])
def test_rcdtp_takes_either_as_asked(wanted, action):
    assert trained("rcdtp", late_reward(), target_return=wanted).policy().act([0.0, 0.0]) == pytest.approx(
        [action], abs=0.01
    )


def test_rwdtp_does_not_favour_steps_for_being_near_a_time_limit():
    """Every step costs 1, so all are worth the same, but the plain sum is highest on the last."""
    late = np.resize(np.arange(50) >= 40, 1000)
    ends = np.resize(np.arange(50) == 49, 1000)
    data = Dataset.from_arrays(np.zeros((1000, 1)), np.where(late, 1.0, -1.0), -np.ones(1000), 0 * ends, ends)
    assert trained("rwdtp", data, subsample=1).predict([0.0]) == pytest.approx([-0.6], abs=0.01)


def test_a_forest_gives_what_xgboost_does():
    rng = np.random.default_rng(0)
    inputs = rng.integers(5, size=(300, 3)).astype(np.float32)  # Whole numbers land on the thresholds.
    targets = np.stack([np.sin(inputs.sum(axis=1)), inputs[:, 0] > 2], axis=1)
    booster = xgboost.train({"max_depth": 5, "base_score": 0}, xgboost.DMatrix(inputs, targets), 7)
    forest = jax.tree.map(jnp.asarray, Forest.blank(2, 7, 5).of_booster(booster))
    np.testing.assert_allclose(jax.jit(Forest.__call__)(forest, inputs), booster.inplace_predict(inputs), atol=1e-6)


@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
def test_with_the_true_noise_a_sampler_gives_the_datas_distribution(sampler):
    algorithm = Diffusion(sampler=sampler, n_sampling_steps=100, horizon=2, n_action_steps=1)

    class Exact:
        """For actions from N(0.3, 0.2 squared)."""

        encoder = type("Encoder", (), {"spec": CONTINUOUS})

        def __call__(self, features, x, level):
            share = jnp.asarray(signal_shares(100))[jnp.round(100 * level[0]).astype(int)]
            return jnp.sqrt(1 - share) * (x - 0.3 * jnp.sqrt(share)) / (0.04 * share + 1 - share)

    drawn = jax.jit(lambda key: algorithm.sample(Exact(), jnp.zeros((2000, 0)), key))(jax.random.key(0))
    assert (drawn.mean(), drawn.std()) == pytest.approx((0.3, 0.2), abs=0.02)


@pytest.mark.extended
def test_diffusion_passes_an_obstacle_on_either_side_where_bc_hits_it():
    sides = np.resize([0.8, -0.8], 200)[:, None, None] + np.random.default_rng(0).normal(0, 0.03, (200, 4, 1))
    obs = np.broadcast_to(np.arange(4.0)[:, None], (200, 4, 1))  # Nothing shows which side has been taken.
    data, start = episodes(obs, sides, np.zeros((200, 4))), np.zeros((200, 1))
    assert abs(trained("bc", data, 300).predict([0.0])[0]) < 0.2

    trainer = trained("diffusion", data, 1500, channels=[8, 16], horizon=4, n_obs_steps=2)
    policy = trainer.policy(deterministic=False)
    first, second, third = (policy.act(start + time)[:, 0] for time in range(3))
    assert (np.abs(first) > 0.4).mean() > 0.95 and 0.35 < (first > 0).mean() < 0.65
    # Two steps come from one plan, and the third from the next.
    assert (first * second > 0).mean() > 0.95 and 0.35 < (second * third > 0).mean() < 0.65
    assert abs(trainer.policy().act([0.0])[0]) > 0.4
    averaged, latest = (jax.tree.leaves(x)[0] for x in (trainer.state.policy, trainer.state.network.model))
    assert 0 < np.abs(averaged - latest).max() < 0.1
