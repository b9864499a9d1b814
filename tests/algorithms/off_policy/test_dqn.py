import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from canter import Callback, Trainer
from canter.algorithms import DQN, n_step_transitions
from canter.envs import JaxEnv
from tests.algorithms.batches import MASKED, constant, masked_step, started, steps_of, updated
from tests.probe_envs import Counter, OneState
from tests.support import FADING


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


@pytest.mark.parametrize("variant", [{"double": False, "dueling": False}, {"prioritized": True}])
def test_dqn_from_random_play_equals_value_iteration(variant):
    expected = np.zeros((5, 2))
    for _ in range(100):
        values = 0.8 * expected.max(axis=1)
        expected = np.stack([np.r_[0.5, values[:-1]], np.r_[values[1:], 1.0]], axis=1)
    config = {"gamma": 0.8, "exploration_final_eps": 1, "learning_rate": FADING, "target_update_interval": 200}
    trainer = Trainer("dqn", Chain(), config | variant | {"n_steps": 1, "hidden_sizes": [64, 64]})
    trainer.train(20_000)
    np.testing.assert_allclose(trainer.reward_scale * trainer.state.q.model(jnp.arange(5)), expected, atol=0.01)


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


@pytest.mark.parametrize(
    ("terminated", "truncated", "target", "discount", "next_obs"),
    [([0, 0, 0], [0, 0, 0], 5, 0.125, 3), ([0, 1, 0], [0, 0, 0], 2, 0.25, 2), ([0, 0, 1], [0, 1, 0], 6, 0.25, 2)],
)
def test_n_step_targets_stop_at_an_episode_end(terminated, truncated, target, discount, next_obs):
    times = np.arange(3.0)[:, None]
    data = n_step_transitions(
        steps_of(
            [[1], [2], [4]], obs=times, next_obs=times + 1, terminated=np.c_[terminated], truncated=np.c_[truncated]
        ),
        0.5,
    )
    assert data.target(jnp.full(1, 16.0)).item() == target
    assert (data.discount.item(), data.obs.item(), data.next_obs.item()) == (discount, 0, next_obs)


@pytest.mark.parametrize(("double", "td_error"), [(False, 0.5 * 20 - 2), (True, 0.5 * 10 - 2)])
def test_double_dqn_lets_the_online_network_choose(double, td_error):
    algorithm = DQN(gamma=0.5, double=double, dueling=False, hidden_sizes=())
    state = started(algorithm)
    state = state._replace(q=constant(state.q, [2, 1]), target=constant(state.target, [10, 20]))
    assert updated(algorithm, state, steps_of([[0]]))[1].td_errors.item() == td_error


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(("next_mask", "target"), [([1, 0], 0.9), ([0, 0], 90)])
def test_the_target_ignores_masked_actions_unless_a_time_limit_has_masked_them_all(double, next_mask, target):
    algorithm = DQN(gamma=0.9, double=double, dueling=False, hidden_sizes=())
    state = started(algorithm, MASKED)
    state = state._replace(q=constant(state.q, [0, 100]), target=constant(state.target, [1, 100]))
    assert updated(algorithm, state, masked_step(next_mask))[1].td_errors.item() == pytest.approx(target)


def test_each_soft_sync_that_is_due_moves_the_target():
    algorithm = DQN(tau=0.5, target_update_interval=2, hidden_sizes=())
    state = started(algorithm)
    state = state._replace(target=jax.tree.map(jnp.zeros_like, state.target))
    moved = updated(algorithm, state, steps_of([[0]]), new_steps=7)[0]
    jax.tree.map(lambda new, online: np.testing.assert_allclose(new, 0.875 * online, 1e-6), moved.target, state.q.model)


def test_dqn_exploration_follows_its_schedule_and_then_holds():
    config = {"exploration_fraction": 0.5, "exploration_final_eps": 0.2, "learning_starts": 0, "schedule_steps": 400}
    trainer = Trainer("dqn", OneState("discrete"), config)
    rates = [trainer.train(steps)["exploration_rate"] for steps in (104, 100, 400)]
    assert rates == pytest.approx([0.6, 0.2, 0.2])
    greedy = trainer.predict([1.0])
    assert (trainer.predict(np.ones((4000, 1)), deterministic=False) != greedy).mean() == pytest.approx(0.1, abs=0.02)
