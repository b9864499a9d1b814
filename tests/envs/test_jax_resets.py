"""JAX envs with a costly reset, with state that outlives a reset, and that reset themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from canter import EnvError, Trainer, sweep
from canter.envs import BatchedJaxEnv, JaxEnv
from canter.envs.jax_batch import HostedJaxEnvs, JaxEnvBatch
from canter.envs.jax_env import key_from, seed_words
from canter.envs.source import EnvSource
from canter.envs.start_pool import steps_between_refills
from tests.support import Recorder, assert_same_tensors, last_batch, saved, slow


class Tagged(JaxEnv):
    """It shows a number that was drawn at its start, and the time. An episode lasts `shortest` steps or a few more."""

    observation_space, action_space = spaces.Box(0, 99, (2,)), spaces.Discrete(2)
    costly_reset = True

    def __init__(self, shortest=16):
        self.shortest = shortest

    def reset(self, key):
        return (obs := jnp.array([jax.random.uniform(key), 0])), obs

    def step(self, key, obs, action):
        obs = obs.at[1].add(1)
        return obs, obs, 1.0, (obs[1] >= self.shortest) & jax.random.bernoulli(key), False


class Levels(JaxEnv):
    """Each episode lasts two steps, and is one level above the one before."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)
    max_episode_steps = 2

    def reset(self, key):
        return 1.0, self.shown(1.0)

    def step(self, key, level, action):
        return level, self.shown(level + 0.5), level, False, False

    def carry_over(self, key, last, state, obs):
        return last + state, self.shown(last + self.read(obs))

    def shown(self, x):
        return jnp.full(1, x)

    def read(self, obs):
        return obs[0]


class Ladder(BatchedJaxEnv):
    """Env i's episodes last i + 1 steps. Each begins at 10 times the number that have ended in the whole batch."""

    observation_space, action_space = spaces.Box(0, 999, (1,)), spaces.Discrete(2)

    def reset_all(self, key, n_envs):
        return {"ended": 0, "x": jnp.zeros(n_envs)}, jnp.zeros((n_envs, 1))

    def step_all(self, key, state, actions):
        x = state["x"] + 1
        ends = x % 10 > jnp.arange(len(x))
        ended = state["ended"] + ends.sum()
        after = jnp.where(ends, 10.0 * ended, x)
        final_obs = jnp.where(ends, x, jnp.nan)[:, None]
        return {"ended": ended, "x": after}, after[:, None], x % 10, False, ends, final_obs, {"ended": ended}


def first_tags(trainer):
    steps = last_batch(trainer)
    assert (steps.obs[steps.first][:, 1] == 0).all() and (steps.next_obs[..., 0] == steps.obs[..., 0]).all()
    return steps.obs[steps.first][:, 0].tolist()


def test_no_start_comes_twice_and_a_resume_goes_on_exactly(tmp_path):
    trainer, tags = Trainer(Recorder(n_envs=3, n_steps=160), Tagged()), []
    for _ in range(2):
        trainer.save(tmp_path / "before.safetensors")
        trainer.train(480)
        tags += first_tags(trainer)
    assert len(set(tags)) == len(tags) > 50
    resumed = Trainer.from_checkpoint(tmp_path / "before.safetensors", env=Tagged(), algorithm=Recorder)
    resumed.train(480)
    assert_same_tensors(saved(trainer, tmp_path)[1], saved(resumed, tmp_path)[1])
    assert trainer.evaluate(5).mean_length >= 16


@pytest.mark.extended
def test_short_episodes_get_new_starts_within_a_rollout():
    trainer = Trainer(Recorder(n_envs=2, n_steps=160), Tagged(1))
    trainer.train(320)
    assert len(set(first_tags(trainer))) >= 2 * 160 / 16


def test_a_costly_reset_is_computed_once_for_each_episode_and_no_step_branches():
    class Counted(Tagged):
        def reset(self, key):
            jax.debug.callback(lambda _: resets.append(1), jax.random.key_data(key))
            return super().reset(key)

    resets, envs = [], HostedJaxEnvs(Counted(), 4)
    envs.reset_all(0)
    n_ended = sum(envs.step(np.zeros(4, np.int32)).dones.sum() for _ in range(100))
    jax.effects_barrier()
    assert 20 <= n_ended <= len(resets) <= n_ended + 3 * 4
    batch = JaxEnvBatch(Tagged(), 4)
    program = str(jax.make_jaxpr(batch.step)(batch.reset(key_from(seed_words(0)))[0], np.zeros(4, np.int32)))
    assert "cond[" not in program and "while[" not in program
    assert [steps_between_refills(n) for n in (1, 8, 20, 37, 256, 1000)] == [1, 8, 20, 37, 16, 20]


@pytest.mark.extended
def test_starts_stay_new_in_a_rollout_whose_length_is_prime():
    trainer = Trainer(Recorder(n_envs=5, n_steps=409), Tagged())
    trainer.train(2045)
    tags = first_tags(trainer)
    assert len(set(tags)) == len(tags) > 100


@pytest.mark.extended
def test_a_sweeps_members_meet_the_starts_that_they_would_alone(tmp_path):
    algorithm = Recorder(n_envs=3, n_steps=64)
    members = sweep(algorithm, Tagged(), seeds=[0, 1, 2], total_timesteps=384, log_dir=tmp_path)
    alone = Trainer(algorithm, Tagged(), seed=2)
    alone.train(384)
    assert first_tags(members[2].trainer) == first_tags(alone) != first_tags(members[1].trainer)


@pytest.mark.parametrize("costly", [False, True])
def test_state_outlives_a_reset_but_not_into_an_evaluation(costly):
    trainer = Trainer(Recorder(n_envs=2, n_steps=6), type("Levels", (Levels,), {"costly_reset": costly})())
    trainer.train(12)
    steps = last_batch(trainer)
    assert steps.obs[:, 1, 0].tolist() == [1, 1.5, 2, 2.5, 3, 3.5]
    assert steps.next_obs[:, 1, 0].tolist() == [1.5, 1.5, 2.5, 2.5, 3.5, 3.5]
    assert trainer.evaluate(3).mean_reward == 2


def test_state_outlives_a_reset_under_a_frame_stack_and_an_undeclared_mask():
    class Masked(Levels):
        def shown(self, x):
            return {"level": jnp.full(1, x), "action_mask": jnp.ones(2, bool)}

        def read(self, obs):
            return obs["level"][0]

    envs = EnvSource(Masked(), n_frames=2).open(1)
    envs.reset_all(0)
    stacks = [envs.step(np.zeros(1, np.int32)).obs["observation"].ravel().tolist() for _ in range(4)]
    assert stacks == [[1, 1.5], [2, 2], [2, 2.5], [3, 3]]


def test_an_env_may_batch_and_reset_itself(tmp_path):
    trainer = Trainer(Recorder(n_envs=2, n_steps=4), Ladder(), info_keys=["ended"])
    metrics = trainer.train(8)
    steps = last_batch(trainer)
    assert steps.obs[..., 0].T.tolist() == [[0, 10, 30, 40], [0, 1, 30, 31]]
    assert steps.next_obs[..., 0].T.tolist() == [[1, 11, 31, 41], [1, 2, 31, 32]]
    assert steps.truncated.T.tolist() == [[True] * 4, [False, True] * 2] and not steps.terminated.any()
    assert metrics["mean_reward"] == pytest.approx(10 / 6) and metrics["info/ended"] == pytest.approx(23 / 6)
    assert trainer.evaluate(3).mean_reward == pytest.approx((1 + 3 + 6) / 3)
    trainer.save(tmp_path / "run.safetensors")
    resumed = Trainer.from_checkpoint(tmp_path / "run.safetensors", env=Ladder(), algorithm=Recorder)
    resumed.train(8)
    assert last_batch(resumed).obs[0, :, 0].tolist() == [60, 60]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"max_episode_steps": 5}, {}, "max_episode_steps has no effect"),
        ({}, {"config": {"frame_stack": 2}}, "must stack its own frames"),
        ({}, {"reset_options": {"level": 2}}, "gets no reset options"),
        ({}, {"info_keys": ["profit"]}, r"'profit' was asked for, but the env's info has only \['ended'\]"),
        ({"reset_all": lambda *_: ((), jnp.zeros((1, 1)))}, {}, r"observations must be \[n_envs, ...\]"),
        slow({"step_all": lambda *given: Ladder.step_all(*given)[:5]}, {}, "must return 6 values"),
    ],
)
def test_what_cannot_work_with_an_env_that_resets_itself_is_refused(changes, options, message):
    with pytest.raises(EnvError, match=message):
        Trainer("ppo", type("Ladder", (Ladder,), changes)(), **options).train(1)
