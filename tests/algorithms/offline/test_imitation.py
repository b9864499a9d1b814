"""bc, dt, the trees and diffusion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xgboost
from gymnasium import spaces

from canter import Dataset, Trainer
from canter.algorithms import DT, Batch, Diffusion, Hindsight
from canter.algorithms.offline.diffusion import signal_shares
from canter.algorithms.parts.shortfall import shortfalls
from canter.networks.forest import Forest, boosted_quantile
from canter.networks.transformer import Dropout
from canter.networks.unet import FilmUNet
from tests.algorithms.batches import CONTINUOUS, started, steps_of
from tests.algorithms.offline.datasets import CONFIGS, bandit, episodes, trained
from tests.probe_envs import AnySpaces
from tests.support import slow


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
    policy = trainer.policy()
    assert sum(policy.act([0.0]) for _ in range(10)) == 10


def unequal_starts():
    """A start of -1 pays 0 and one of 1 pays 10. The action that equals the start pays 1 more."""
    starts, actions = np.random.default_rng(0).choice([-1.0, 1.0], (2, 400, 1, 1))
    return episodes(starts, actions, (5 + 5 * starts + (starts == actions))[..., 0])


@pytest.mark.parametrize("name", ["rcdtp", slow("dt")])
def test_each_start_has_its_own_target_where_one_for_all_fails(name, tmp_path):
    trainer, starts = trained(name, unequal_starts(), 600), [[-1.0], [1.0]]
    policy = trainer.policy()
    assert policy.act(starts).ravel() == pytest.approx([-1, 1], abs=0.2)
    policy.act(starts)  # It asks for no reward.
    trainer.save(tmp_path / "run.safetensors")
    for wanted in (1.0, 11.0):  # Each start's best.
        fixed = Trainer.from_checkpoint(tmp_path / "run.safetensors", config={"target_return": wanted})
        assert np.abs(fixed.policy().act(starts).ravel() - [-1, 1]).max() > 0.5


def test_a_boosted_quantile_is_that_of_each_group():
    groups, values = np.arange(202) % 2, np.arange(202) // 2
    found = boosted_quantile(groups[:, None], values + 1000 * groups, 0.99, 20)
    assert found == pytest.approx(99 + 1000 * groups, abs=0.01)


def test_shortfalls_are_in_mean_gaps_and_0_near_the_target():
    shortfall, weights = shortfalls(1000 * np.array([-5, 0, 0.1, 1, 3.9]))
    assert shortfall == pytest.approx([0, 0, 0, 0.75, 3.65]) and weights.mean() == pytest.approx(1)
    assert weights[0] == weights[1] > weights[2] > weights[3] > weights[4] > 0
    np.testing.assert_equal(shortfalls(np.zeros(2)), ([0, 0], [1, 1]))


def test_dropout_keeps_the_mean():
    dropped = np.asarray(Dropout(jax.random.key(0), 0.2)(jnp.ones(10_000)))
    assert set(dropped.tolist()) == {0, 1.25} and dropped.mean() == pytest.approx(1, abs=0.02)


@pytest.mark.extended
def test_dt_warms_up_decays_its_matrices_and_drops_out():
    """Every episode has one step, so only decay moves the embeddings of later ones."""
    config = {"learning_rate": 0.1, "warmup_steps": 4, "weight_decay": 0.5, "validation_percent": 0}
    trainers = [
        Trainer("dt", config=CONFIGS["dt"] | config | {"dropout": x}, dataset=unequal_starts()) for x in (0, 0.5)
    ]
    before = np.array(trainers[0].state.network.model.of_timestep[1:])
    plain, dropped = (trainer.train(5)["loss"] for trainer in trainers)
    kept = np.prod(1 - 0.5 * 0.1 * np.array([0.25, 0.5, 0.75, 1, 1]))
    np.testing.assert_allclose(trainers[0].state.network.model.of_timestep[1:], kept * before, rtol=1e-5)
    assert plain != dropped and np.asarray(trainers[0].state.network.model.transformer.input_norm.shift).any()


@pytest.mark.parametrize("name", ["rwdtp", "rcdtp", slow("dt")])
def test_units_of_rewards_and_observations_change_nothing(name):
    obs, actions, rewards = np.random.default_rng(0).uniform(-1, 1, (3, 40, 5, 1))
    rewards, found = (rewards + 3 * obs * actions)[..., 0], []
    for unit in (1, 2**-20):
        policy = trained(name, episodes(obs / unit, actions, rewards * unit), 30).policy()
        found.append(policy.act(obs[:, 0] / unit))
    assert found[0].std() > 0.1
    np.testing.assert_allclose(*found, atol=1e-4)


def test_dt_sees_neither_padding_nor_the_future():
    algorithm = DT(**CONFIGS["dt"] | {"context_length": 4, "learning_rate": 0})
    network = started(algorithm, CONTINUOUS).network.model

    @jax.jit
    def loss_and_gradient(inputs, valid):
        known = Hindsight(inputs, inputs, jnp.arange(4)[:, None], valid[:, None], jnp.array([0.0, 5.0]), 5.0)
        steps = steps_of(np.zeros((4, 1)))._replace(obs=inputs[..., None], action=inputs[..., None])

        def loss(model):
            batch = Batch(steps, None, 0, 0, known)
            distribution, action = algorithm.predicted(model, batch, inputs, jnp.array([False]), Dropout())
            return jnp.where(known.valid, distribution.log_prob(action), 0).sum()

        return jax.value_and_grad(loss)(network)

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


@pytest.mark.parametrize("name", ["rwdtp", "rcdtp"])
def test_trees_take_the_best_discrete_action_that_is_legal(name):
    """Of the actions 5, 6 and 7, the first pays 0.9, the second 0 and the third 1."""
    actions = np.resize([5, 6, 7], 300)
    obs = {"x": np.zeros((300, 1)), "action_mask": np.ones((300, 3), np.int8)}
    data = Dataset.from_arrays(obs, actions, np.array([0.9, 0, 1])[actions - 5], np.ones(300))
    seen = spaces.Dict(x=spaces.Box(-1, 1, (1,)), action_mask=spaces.MultiBinary(3))
    trainer = trained(name, data.for_env(AnySpaces(seen, spaces.Discrete(3, start=5))))
    masks = np.array([[1, 1, 1], [1, 1, 0], [0, 1, 0]], np.int8)
    assert trainer.predict({"x": np.zeros((3, 1)), "action_mask": masks}).tolist() == [7, 5, 6]


def test_rwdtp_gives_discrete_actions_their_weighted_frequencies():
    data = bandit([0] * 200 + [1] * 300 + [2] * 500, [1.0] * 200 + [0.5] * 300 + [0.0] * 500)
    trainer = trained("rwdtp", data, weight_power=1, subsample=1, validation_percent=0)
    drawn = trainer.predict(np.zeros((4000, 1)), deterministic=False)
    assert np.bincount(drawn, minlength=3) / 4000 == pytest.approx([200 / 350, 150 / 350, 0], abs=0.03)


def test_one_windfall_does_not_decide_rwdtps_action():
    actions = np.resize([1.0, -1.0], 2000)
    rewards = np.append(actions[:-1] > 0, 30.0)
    found = trained("rwdtp", bandit(actions, rewards), weight_power="auto", validation_percent=0).predict([0.0])
    assert found > 0.8


@pytest.mark.parametrize("name", ["rwdtp", "rcdtp"])
def test_trees_keep_an_experts_actions_in_states_of_low_return(name):
    obs = np.random.default_rng(0).uniform(-1, 1, (2000, 1))
    trainer = trained(name, Dataset.from_arrays(obs, np.sin(6 * obs), obs[:, 0], np.ones(2000)))
    assert np.abs(trainer.predict(obs) - np.sin(6 * obs)).mean() < 0.05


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


def test_a_unet_takes_a_horizon_that_its_levels_cannot_halve():
    def outputs(key):
        return FilmUNet(key, 2, (4, 4, 4), 3, "silu")(jnp.zeros((5, 7, 2)), jnp.zeros((7, 3)))

    assert jax.eval_shape(outputs, jax.random.key(0)).shape == (5, 7, 2)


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
    # An even chance of two plans 1.6 apart, in units of the data's range, has an energy score of a quarter of that.
    assert 0.3 < trainer.train(1)["validation_action_error"] < 0.7
    averaged, latest = (jax.tree.leaves(x)[0] for x in (trainer.state.policy, trainer.state.network.model))
    assert 0 < np.abs(averaged - latest).max() < 0.1
