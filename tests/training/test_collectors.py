import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from canter import Trainer, VecEnv
from canter.envs.builtin.classic_control import CartPole
from canter.training.episodes import EpisodeLog, Finished
from tests.algorithms.internals import lowered
from tests.probe_envs import Corridor, Counter, OneState
from tests.support import Recorder, last_batch

START = np.array([0.01, 0.0, 0.02, 0.0], np.float32)


class FixedStartTwin(CartPole):
    max_episode_steps = 20

    def reset(self, key):
        return jnp.array(START), jnp.array(START)


class FixedStart(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=20))

    def reset(self, **options):
        super().reset(**options)
        self.unwrapped.state = START.astype(float)
        return START, {}


def collected(env, algorithm, iterations=2, **options):
    trainer = Trainer(algorithm, env, **options)
    metrics = trainer.train(iterations * trainer.config["n_steps"] * trainer.config["n_envs"])
    return last_batch(trainer), metrics


def test_both_collectors_give_the_same_steps():
    algorithm = Recorder(n_envs=3, n_steps=70)
    compiled, compiled_metrics = collected(FixedStartTwin(), algorithm)
    assert compiled.terminated.any() and (compiled.truncated & ~compiled.terminated).any()
    for env, loop in ((FixedStart, "auto"), (FixedStartTwin(), "host")):
        host, host_metrics = collected(env, algorithm, loop=loop)
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5, strict=True), host, compiled)
        for name in ("mean_reward", "mean_length", "episodes"):
            assert host_metrics[name] == compiled_metrics[name]


class Unaliased(Counter):
    """Gymnasium's same-step mode keeps no copy of a final observation."""

    def step(self, action):
        obs, *rest = super().step(action)
        return obs.copy(), *rest


def counters(kind, mode, lengths=(2, 2)):
    makers = [functools.partial(Counter if kind == "sync" else Unaliased, length) for length in lengths]
    if kind in ("sync", "wrapped"):
        envs = SyncVectorEnv(makers, autoreset_mode=mode)
        return VectorWrapper(envs) if kind == "wrapped" else envs
    return AsyncVectorEnv(makers, autoreset_mode=mode, context="spawn", shared_memory=kind == "async")


def pairs(steps):
    return set(zip(steps.obs.ravel().tolist(), steps.next_obs.ravel().tolist(), strict=True))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "wrapped", "async", "async without shared memory"])
def test_no_autoreset_mode_leaks_a_step_across_episodes(kind, mode):
    envs = counters(kind, mode)
    trainer = Trainer(Recorder(n_steps=7), envs, {"n_steps": 7})
    metrics = trainer.train(28)
    steps = last_batch(trainer)
    assert pairs(steps) == {(0, 1), (1, 2)}
    np.testing.assert_array_equal(steps.first, steps.obs[..., 0] == 0)
    np.testing.assert_array_equal(steps.terminated, steps.next_obs[..., 0] == 2)
    assert (metrics["mean_length"], metrics["mean_reward"], metrics["episodes"]) == (2, 2, 14)
    assert trainer.evaluate(5).mean_length == 2
    trainer.train(14)
    assert pairs(last_batch(trainer)) == {(0, 1), (1, 2)}
    envs.close()


def test_next_step_envs_out_of_phase_give_whole_sequences():
    trainer = Trainer(Recorder(n_steps=5, window=3), counters("wrapped", AutoresetMode.NEXT_STEP, (2, 7)))
    trainer.train(400)
    steps = last_batch(trainer)
    np.testing.assert_array_equal(steps.next_obs, steps.obs + 1)
    assert ((steps.obs[1:] == steps.next_obs[:-1])[..., 0] | steps.ended[:-1]).all()
    assert set(trainer._run.episodes.recent) == {(2, 2), (7, 7)}


def test_gymnasiums_own_vectorised_cartpole_trains():
    steps, metrics = collected(gymnasium.make_vec("CartPole-v1", num_envs=4), Recorder(n_steps=100))
    assert steps.reward.shape == (100, 4) and (steps.reward == 1).all()
    assert metrics["mean_reward"] == metrics["mean_length"] > 8


@pytest.mark.parametrize("loop", ["compiled", "host"])
def test_a_jax_env_gives_true_final_observations(loop):
    steps, metrics = collected(Corridor("discrete"), Recorder(n_envs=2, n_steps=7), loop=loop)
    assert pairs(steps) == {(0, 1), (1, 2)}
    assert (metrics["mean_length"], metrics["mean_reward"]) == (2, 1)


@pytest.mark.parametrize("loop", ["compiled", "host"])
def test_memory_and_last_reward_carry_across_rollouts_and_clear_at_resets(loop):
    steps, metrics = collected(OneState("discrete"), Recorder(n_steps=6), loop=loop)
    assert steps.extras["sum"].ravel().tolist() == [7, 8, 9, 10, 1, 2]
    assert steps.extras["last_reward"].ravel().tolist() == [1, 1, 1, 1, 0, 1]
    assert metrics["mean_reward"] == 10


def test_windows_never_mix_envs():
    envs = VecEnv([Counter(1000, reward=1.0), Counter(1000, reward=100.0)])
    steps, _ = collected(envs, Recorder(window=2))
    assert set(steps.reward.sum(axis=0).tolist()) == {2, 200}


def test_a_resume_flags_the_reset_and_a_second_train_call_makes_none(tmp_path):
    env = Counter(1000)
    trainer = Trainer(Recorder(n_steps=4, window=2), env)
    assert env.resets == 1  # To look for an action mask.
    trainer.train(4)
    trainer.train(4)
    assert env.resets == 2 and not last_batch(trainer).ended.any()
    trainer.save(tmp_path / "run.safetensors")

    resumed = Trainer.from_checkpoint(tmp_path / "run.safetensors", Counter(1000), Recorder)
    resumed.train(4)
    steps = last_batch(resumed)
    spans_reset = steps.obs[0, :, 0] == 7
    assert spans_reset.any() and (steps.obs[1, spans_reset] == 0).all()
    np.testing.assert_array_equal(steps.truncated[0], spans_reset)


@pytest.mark.parametrize(("shape", "rate"), [((4, 1), 0.5), ((16, 8), 0.1), ((32, 64), 0.7), ((3, 2), 0.0)])
def test_compiled_episode_log_keeps_the_last_hundred_in_order(shape, rate):
    rng, finished, expected = np.random.default_rng(0), Finished.none(), []
    add = jax.jit(lambda *given: Finished.add(*given, {}))
    for _ in range(70):
        ended, lengths = rng.random(shape) < rate, rng.integers(1, 1000, shape, np.int32)
        finished = add(finished, ended, -lengths.astype(np.float32), lengths)
        expected += [(-length, length) for length in lengths[ended].tolist()]
    log = EpisodeLog()
    finished.move_to(log)
    assert (list(log.recent), log.count) == (expected[-100:], len(expected))


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("train_freq", [1, 4])
@pytest.mark.extended
def test_the_compiled_loop_never_copies_its_replay(prioritized, train_freq):
    config = {"buffer_size": 1_000_000, "prioritized": prioritized, "train_freq": train_freq, "hidden_sizes": [8]}
    memory = lowered(Trainer("dqn", "CartPole-v1", config)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1e6 and memory.output_size_in_bytes - memory.alias_size_in_bytes < 1e4
    assert 43e6 < memory.argument_size_in_bytes < 1.2 * 43e6
