"""For each algorithm, what a simplified version of it gets wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from canter import Callback, Trainer
from canter.algorithms import DQN, Batch
from canter.algorithms.off_policy.shared import n_step_transitions
from canter.envs import JaxEnv
from canter.steps import Spec, Steps
from tests.probe_envs import NUMBER, Counter, OneState
from tests.support import TINY_PPO, weights

FADING = {"start": 1e-2, "end": 0}


@pytest.mark.parametrize("loop", ["compiled", "host"])
def test_ppo_first_ratio_is_one_with_normalisation_and_clipped_actions(loop):
    config = {
        "n_envs": 2,
        "n_steps": 32,
        "n_epochs": 1,
        "normalize_obs": True,
        "log_std_init": 1,
        "learning_rate": 0.01,
    }
    trainer = Trainer("ppo", "Pendulum-v1", config, loop=loop)
    for _ in range(3):
        metrics = trainer.train(64)
        assert metrics["clip_fraction"] == 0
        assert abs(metrics["approx_kl"]) < 1e-9


def test_ppo_stops_an_update_at_its_kl_limit():
    def steps_taken(target_kl):
        trainer = Trainer(
            "ppo", "CartPole-v1", TINY_PPO | {"n_epochs": 20, "learning_rate": 0.05, "target_kl": target_kl}
        )
        trainer.train(16)
        return int(trainer.state.networks.optimizer[0].count)

    assert steps_taken(1e-6) == 1
    assert steps_taken(1e6) == 40


class Chain(JaxEnv):
    """Five states in a row. Walking off the right end pays 1, and off the left 0.5."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(2)

    def reset(self, key):
        state = jax.random.randint(key, (), 0, 5)
        return state, state

    def step(self, key, state, action):
        state = state + 2 * action - 1
        reward = jnp.where(state > 4, 1.0, jnp.where(state < 0, 0.5, 0.0))
        return state, jnp.clip(state, 0, 4), reward, reward > 0, False


@pytest.mark.parametrize("variant", [{}, {"double": True, "dueling": True, "prioritized": True}])
def test_dqn_from_random_play_equals_value_iteration(variant):
    expected = np.zeros((5, 2))
    for _ in range(100):
        values = 0.8 * expected.max(axis=1)
        expected = np.stack([np.r_[0.5, values[:-1]], np.r_[values[1:], 1.0]], axis=1)
    config = {"gamma": 0.8, "exploration_final_eps": 1, "learning_rate": FADING, "target_update_interval": 200}
    trainer = Trainer("dqn", Chain(), config | variant)
    trainer.train(20_000)
    np.testing.assert_allclose(trainer.state.q.model(jnp.arange(5)), expected, atol=0.01)


@pytest.mark.parametrize("loop", ["compiled", "host"])
def test_target_syncs_count_env_steps(loop):
    class Watch(Callback):
        every = 4

        def on_step(self, trainer, metrics):
            targets.append(np.array(trainer.state.target.network.mlp.layers[-1].bias))

    env = OneState("discrete") if loop == "compiled" else Counter()
    config = {"train_freq": 4, "target_update_interval": 5, "learning_starts": 0, "hidden_sizes": [8]}
    trainer = Trainer("dqn", env, config, callbacks=[Watch()])
    targets = [np.array(trainer.state.target.network.mlp.layers[-1].bias)]
    trainer.train(40)
    assert np.diff(targets, axis=0).any(axis=1).sum() == 8
    assert trainer.num_timesteps == getattr(env, "steps", 40) == 40


def window(rewards, terminated, truncated):
    column = lambda x, dtype: jnp.array(x, dtype)[:, None]  # noqa: E731
    times = jnp.arange(len(rewards), dtype=jnp.float32)[:, None, None]
    action, flags = column([0] * len(rewards), jnp.int32), (column(terminated, bool), column(truncated, bool))
    return Steps(times, action, column(rewards, jnp.float32), *flags, times + 1, jnp.zeros_like(flags[0]), ())


@pytest.mark.parametrize(
    ("terminated", "truncated", "target", "discount", "next_obs"),
    [([0, 0, 0], [0, 0, 0], 5, 0.125, 3), ([0, 1, 0], [0, 0, 0], 2, 0.25, 2), ([0, 0, 1], [0, 1, 0], 6, 0.25, 2)],
)
def test_n_step_targets_stop_at_an_episode_end(terminated, truncated, target, discount, next_obs):
    data = n_step_transitions(window([1, 2, 4], terminated, truncated), 0.5)
    assert (data.reward + data.discount * 16 * ~data.terminated).item() == target
    assert (data.discount.item(), data.obs.item(), data.next_obs.item()) == (discount, 0, next_obs)


@pytest.mark.parametrize(("double", "td_error"), [(False, 0.5 * 20 - 2), (True, 0.5 * 10 - 2)])
def test_double_dqn_lets_the_online_network_choose(double, td_error):
    algorithm = DQN(gamma=0.5, double=double, hidden_sizes=())
    state = algorithm.init(jax.random.key(0), Spec(NUMBER, spaces.Discrete(2)))

    def constant(values):
        return jax.tree.map(lambda x: jnp.array(values) if x.ndim == 1 else 0 * x, state.target)

    state = state._replace(q=state.q._replace(model=constant([2.0, 1.0])), target=constant([10.0, 20.0]))
    batch = Batch(window([0], [0], [0]), None, jnp.int32(0), jnp.float32(0))
    assert algorithm.update(state, batch, jax.random.key(0))[1].td_errors.item() == td_error


def test_each_soft_sync_that_is_due_moves_the_target():
    algorithm = DQN(tau=0.5, target_update_interval=2, hidden_sizes=())
    state = algorithm.init(jax.random.key(0), Spec(NUMBER, spaces.Discrete(2)))
    state = state._replace(target=jax.tree.map(jnp.zeros_like, state.target))
    moved = algorithm.update(
        state, Batch(window([0], [0], [0]), None, jnp.int32(7), jnp.float32(0)), jax.random.key(0)
    )[0]
    jax.tree.map(lambda new, online: np.testing.assert_allclose(new, 0.875 * online, 1e-6), moved.target, state.q.model)


def test_dqn_exploration_follows_its_schedule_and_then_holds():
    config = {"exploration_fraction": 0.5, "exploration_final_eps": 0.2, "learning_starts": 0, "schedule_steps": 400}
    trainer = Trainer("dqn", OneState("discrete"), config)
    rates = [trainer.train(steps)["exploration_rate"] for steps in (104, 100, 400)]
    assert rates == pytest.approx([0.6, 0.2, 0.2])
    greedy = trainer.predict([1.0])
    assert (trainer.predict(np.ones((4000, 1)), deterministic=False) != greedy).mean() == pytest.approx(0.1, abs=0.02)


def test_nothing_is_learned_before_learning_starts():
    trainer = Trainer("sac", OneState("continuous"), {"learning_starts": 50, "hidden_sizes": [8], "batch_size": 8})
    before = weights(trainer)
    assert "critic_loss" not in trainer.train(49)
    np.testing.assert_array_equal(weights(trainer), before)
    trainer.train(11)
    assert trainer.state.actor.optimizer[0].count == 11


class Parabola(OneState):
    def step(self, key, state, action):
        return (), jnp.ones(1), -50 * action[0] ** 2, True, False


SMALL_SAC = {"hidden_sizes": [32, 32], "batch_size": 128, "learning_rate": FADING}


def test_sac_at_temperature_one_matches_the_boltzmann_policy():
    trainer = Trainer("sac", Parabola("continuous"), SMALL_SAC | {"ent_coef": 1})
    trainer.train(4000)
    actions = trainer.predict(np.ones((4000, 1)), deterministic=False)
    assert (actions.mean(), actions.std()) == pytest.approx((0, 0.1), abs=0.015)


def test_sac_temperature_finds_the_target_entropy():
    trainer = Trainer("sac", Parabola("continuous"), SMALL_SAC | {"target_entropy": -1.5})
    trainer.train(4000)
    spread = trainer.predict(np.ones((4000, 1)), deterministic=False).std()
    assert np.log(spread * np.sqrt(2 * np.pi * np.e)) == pytest.approx(-1.5, abs=0.1)


def test_sac_value_counts_future_entropy():
    """With nothing to choose, the policy is nearly uniform: Q = (1 + gamma * ln 2) / (1 - gamma)."""
    trainer = Trainer("sac", OneState("continuous"), SMALL_SAC | {"ent_coef": 1, "gamma": 0.5, "tau": 0.05})
    assert trainer.train(3000)["mean_q"] == pytest.approx(2 + np.log(2), abs=0.05)
