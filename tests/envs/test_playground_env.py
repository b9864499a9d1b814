"""Most cases use an env with Playground's interface, since MJX takes long to compile."""

import pickle
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import EnvError, Trainer
from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource
from tests.support import assert_same_tensors, saved

KEPT = "AutoResetWrapper_preserve_info"


class State(NamedTuple):
    data: Any
    obs: Any
    reward: Any
    done: Any
    metrics: dict
    info: dict

    def replace(self, **changes):
        return self._replace(**changes)


class Cart:
    """It starts at a random place below 1, and moves by its model's speed. Like Playground's, it edits its dicts."""

    action_size, unwrapped, mjx_model = 1, property(lambda self: self), property(lambda self: self._mjx_model)

    def __init__(self, episode_length=3, action_repeat=1, wall=99.0, at_wall=0.0):
        self.episode_length, self.action_repeat, self.wall, self.at_wall = episode_length, action_repeat, wall, at_wall
        self._mjx_model = {"mass": jnp.float32(5), "speed": jnp.float32(1)}

    def reset(self, rng):
        x, info = jax.random.uniform(rng), {"rng": rng, KEPT: 0}
        return State(x, self.shown(x, info), 0.0, 0.0, {"reward/half": 0, "success": 0}, info)

    def step(self, state, action):
        x = state.data + self.mjx_model["speed"]
        done = x > self.wall
        state.info[KEPT] += 0.5
        state.metrics.update({"reward/half": 0.5, "success": done})
        error = jnp.where(done, self.at_wall, 0)
        return State(x, self.shown(x + error, state.info), 1 + error, done.astype(float), state.metrics, state.info)

    def shown(self, x, info):
        return {"state": x[None], "privileged_state": jnp.array([x, info[KEPT]])}


def played(env, n_steps, n_envs=1, info_keys=()):
    envs = EnvSource(env, setup=EnvSetup(info_keys=info_keys)).open(n_envs)
    return envs.reset_all(0), [envs.step(np.zeros((n_envs, 1), np.float32)) for _ in range(n_steps)]


def assert_truncates_from_new_starts(env, length):
    first, steps = played(env, 3 * length, n_envs=2)
    ends = steps[length - 1 :: length]
    assert all(x.truncated.all() for x in ends) and sum(x.dones.sum() for x in steps) == 6
    starts = np.array([first["state"], *(x.obs["state"] for x in ends)])
    assert len(np.unique(starts)) == 8 and starts.max() < 1
    return np.array([x.final_obs["state"] for x in ends]) - starts[:-1]


def test_the_time_limit_truncates_with_the_final_observation_and_starts_vary():
    assert assert_truncates_from_new_starts(Cart(), 3) == pytest.approx(3)


def test_a_repeated_action_adds_rewards_and_metrics_and_stops_at_a_termination():
    _, steps = played(Cart(6, 3), 2, info_keys=["reward/half", "sum.reward/half"])
    assert [(x.rewards[0], x.truncated[0]) for x in steps] == [(3, False), (3, True)]
    assert steps[1].reported[0] == {"reward/half": 0.5, "sum.reward/half": 3, "is_success": 0}
    _, steps = played(Cart(6, 3, wall=4), 2)
    assert (steps[1].rewards[0], steps[1].terminated[0], steps[1].reported[0]) == (1, True, {"is_success": 1})
    assert 4 < steps[1].final_obs["state"] < 5


def test_an_episode_whose_physics_diverges_ends_and_is_counted():
    _, (before, last) = played(Cart(wall=2, at_wall=np.nan), 2, info_keys=["diverged"])
    assert last.terminated[0] and last.rewards[0] == 0 and last.reported[0]["diverged"] == 1
    assert last.final_obs["state"] == before.obs["state"]


@pytest.mark.parametrize("speed", [np.nan, 1e12])
def test_diverged_physics_ends_an_episode_whose_task_does_not_look_for_it(speed):
    class Robot(Cart):
        mj_model = None

        def reset(self, rng):
            return super().reset(rng).replace(data={"qpos": 0.0, "qvel": 1.0})

        def step(self, state, action):
            qvel = jnp.where(state.data["qpos"] == 1, speed, 1)
            data = {"qpos": state.data["qpos"] + qvel, "qvel": qvel}
            return state.replace(data=data, obs=self.shown(data["qpos"], state.info), reward=qvel)

    _, steps = played(Robot(), 3, info_keys=["diverged"])
    outcomes = [(x.terminated[0], x.rewards[0], x.final_obs["state"].item()) for x in steps]
    assert outcomes == [(False, 1, 1), (True, 0, 1), (False, 1, 1)] and steps[1].reported[0]["diverged"] == 1


def test_a_success_counts_though_the_task_goes_on_to_another_target():
    class PushCube(Cart):
        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(metrics=state.metrics | {"success": state.data < 2})

    assert played(PushCube(), 3, info_keys=["success"])[1][2].reported[0] == {"success": 0, "is_success": 1}


def test_no_value_is_read_from_an_observation_whose_clock_has_been_wound_back():
    class HandOver(Cart):
        def reset(self, rng):
            state = super().reset(rng)
            return state.replace(info=state.info | {"_steps": 0})

        def step(self, state, action):
            state.info["_steps"] = (state.info["_steps"] + 1) % self.episode_length
            return super().step(state, action)

    assert [x.terminated[0] for x in played(HandOver(), 4)[1]] == [False, False, True, False]


def test_playgrounds_preserved_info_outlives_a_reset():
    assert [x.final_obs["privileged_state"][0, 1] for x in played(Cart(2), 5)[1]] == [0.5, 1, 1.5, 2, 2.5]


@pytest.mark.extended
def test_the_critic_reads_the_privileged_state_and_a_run_resumes_exactly(tmp_path):
    config = {"n_envs": 2, "n_steps": 4, "batch_size": 8, "n_epochs": 1, "hidden_sizes": [8], "schedule_steps": 99}
    source = EnvSource(Cart())
    assert source.is_simulator and source.roles == {"actor_obs": ("state",), "critic_obs": ("privileged_state",)}
    assert pickle.loads(pickle.dumps(source.recipe())).max_episode_steps == 3
    trainer = Trainer("ppo", Cart(), config)
    trainer.train(8)
    trainer.save(tmp_path / "run.safetensors")
    resumed = Trainer.from_checkpoint(tmp_path / "run.safetensors", env=Cart())
    for each in (trainer, resumed):
        each.train(16)
    assert_same_tensors(saved(trainer, tmp_path)[1], saved(resumed, tmp_path)[1])
    assert trainer.evaluate(2).mean_reward == 3


@pytest.mark.parametrize(("env", "message"), [(Cart(None), "has no time limit"), (Cart(5, 0), "above 0")])
def test_a_missing_or_bad_time_limit_is_refused(env, message):
    with pytest.raises(EnvError, match=message):
        EnvSource(env)


@pytest.mark.extended
def test_the_librarys_training_wrappers_come_off_and_their_settings_stay():
    from mujoco_playground import wrapper

    def randomize(model):
        return model | {"speed": jnp.array([2.0, 10.0])}, {"mass": None, "speed": 0}

    assert assert_truncates_from_new_starts(wrapper.wrap_for_brax_training(Cart(), 4, 2), 2) == pytest.approx(4)
    moved = assert_truncates_from_new_starts(wrapper.wrap_for_brax_training(cart := Cart(), 2, 1, randomize), 2)
    assert set(moved.round(3).flat) == {4, 20} and cart.mjx_model["speed"] == 1
    with pytest.raises(EnvError, match="BraxAutoResetWrapper, which Canter cannot take off"):
        EnvSource(wrapper.Wrapper(wrapper.wrap_for_brax_training(Cart())))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("CartPoleBalance", {}, "CartpoleBalance"),
        ("CartpoleBalance", {"episode_lenght": 5}, "episode_length"),
        ("CartpoleBalance", {"impl": "warp"}, "not on Warp"),
        ("CartpoleBalance", {"domain_randomization": True}, "no randomizer"),
    ],
)
def test_a_wrong_id_or_override_is_refused(name, kwargs, message):
    with pytest.raises(EnvError, match=message):
        EnvSource(f"playground/{name}", setup=EnvSetup(env_kwargs=kwargs))


def test_only_the_arrays_that_a_later_step_reads_are_kept():
    class Relay(Cart):
        mj_model = None

        def reset(self, rng):
            return super().reset(rng).replace(data={"a": 1.0, "b": 2.0, "c": 3.0, "scratch": 4.0})

        def step(self, state, action):
            data = {"a": state.data["b"], "b": state.data["c"], "c": 9.0, "scratch": state.data["a"]}
            return state.replace(data=data, reward=state.data["a"])

    assert set(EnvSource(Relay()).jax_env.reset(jax.random.key(0))[0][0].data) == {"a", "b", "c"}
    assert [step.rewards[0] for step in played(Relay(4), 5)[1]] == [1, 2, 3, 9, 1]


@pytest.mark.extended
def test_an_id_steps_as_mujoco_does_in_each_episodes_own_physics(monkeypatch):
    import mujoco
    from mujoco_playground import registry

    def randomize(model, rng):
        gear = jax.vmap(lambda key: model.actuator_gear * jax.random.uniform(key, minval=2, maxval=3))(rng)
        return model.replace(actuator_gear=gear), jax.tree.map(lambda _: None, model).replace(actuator_gear=0)

    monkeypatch.setattr(registry, "get_domain_randomizer", lambda name: randomize)
    kwargs = {"episode_length": 1, "ctrl_dt": 0.01, "domain_randomization": True}
    source = EnvSource("playground/CartpoleBalance", setup=EnvSetup(env_kwargs=kwargs))
    assert source.variant == "episode_length=1, Randomized(randomize=randomize)"
    env, key = source.jax_env, jax.random.key(0)
    state, _ = env.reset(key)
    obs = env.step(key, state, jnp.ones(1))[1]
    model, (gear,) = env.env.mj_model, state[0].info["randomized_model"].values()
    assert 2 < gear[0, 0] / model.actuator_gear[0, 0] < 3
    model.actuator_gear, data = gear, mujoco.MjData(model)
    data.qpos, data.qvel, data.ctrl = state[0].data["qpos"], state[0].data["qvel"], 1
    mujoco.mj_step(model, data)
    assert np.asarray(obs[3:]) == pytest.approx(data.qvel, rel=1e-3)
