"""Training in the mocks of Isaac Lab, mjlab and ManiSkill."""

import collections
import threading
import types
from dataclasses import dataclass, replace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import EvalCallback, Trainer, sweep, tune
from canter.algorithms import Feedback
from canter.algorithms.base import Entries
from canter.envs.simulators.scratch import on_scratch_copies
from canter.envs.source import EnvSource
from canter.errors import EnvError, InvalidHyperparameter, NonFiniteError
from canter.steps import Steps
from canter.training import backend
from canter.training.simulator_device import device_beside
from tests.envs import simulator_mocks as mocks
from tests.envs.simulator_mocks import SIMULATORS, isaac_direct, isaac_managers, mani_skill, mani_skill_vector, mjlab
from tests.kernels.cuda.devices import NEEDS_GPU
from tests.support import ROOT, Recorder, Recording, last_batch, slow, weights

BOUNDED = spaces.Box(-1, 1, (1,))
PPO = {"n_steps": 10, "batch_size": 40, "n_epochs": 4, "hidden_sizes": [16], "gamma": 0.5, "learning_rate": 1e-2}
REPLAY = {"hidden_sizes": [16], "gamma": 0.5, "batch_size": 32, "buffer_size": 2000, "learning_starts": 40}
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


@pytest.fixture(autouse=True)
def no_simulator_is_running():
    mocks.IsaacEnv.running = lambda: None


@dataclass(frozen=True, kw_only=True)
class Watcher(Recorder):
    """Keeps the last batch. Its action is the count of its steps in the episode, or else NaN."""

    diverges: bool = False
    storage: str = "auto"
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None

    def data(self):
        return super().data() if self.window is None else replace(super().data(), storage=self.storage)

    def init(self, key, spec):
        shape = (self.n_steps, self.n_envs) if self.window is None else (self.window, self.batch_size)
        obs, number, flag = spec.blank_observation(*shape), jnp.zeros(shape), jnp.zeros(shape, bool)
        return Recording((), Steps(obs, number[..., None], number, flag, flag, obs, flag, ()))

    def act(self, policy, carry, seen, key, deterministic):
        carry = jnp.where(seen.first, 0, carry) + 1
        return carry[:, None] / 8 * (jnp.nan if self.diverges else 1), carry, ()

    def update(self, state, batch, key):
        return Recording((), batch.steps), Feedback(), {}


def states(obs):
    """`[..., frames]`, from the one-hot frames that the actor sees."""
    seen = obs.get("policy", obs.get("actor")) if isinstance(obs, dict) else obs
    frames = seen.reshape(*seen.shape[:2], -1, 3)
    assert (frames.sum(axis=-1) == 1).all()
    return frames.argmax(axis=-1)


def one_hots(env):
    base, eye = env.unwrapped, np.eye(3, dtype=np.float32)
    return {base.actor: eye, "critic": np.pad(eye, [(0, 0), (0, 1)])} if hasattr(base, "actor") else eye


def values_if_the_limit_leads_to(state):
    """Of the 5 steps in an episode, two leave state 1: the one for state 2, and the one that the limit falls on."""
    moves = np.array([[0, 1, 0], [0, 0, 0.5], [1, 0, 0]])
    moves[1, state] += 0.5
    return np.linalg.solve(np.eye(3) - 0.5 * moves, [0, 0, mocks.PRIZE])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", SIMULATORS)
def test_steps_are_those_that_the_simulator_took(make, device):
    env = make(falls_at=3, device=device)
    trainer = Trainer(Watcher(n_steps=6), env, info_keys=["age"])
    metrics = trainer.train(48)
    steps = last_batch(trainer)  # Steps 7 to 12. Even envs meet the limit at step 10, and odd ones fall at 9 and 12.
    for columns, obs, next_obs, terminated, truncated, ages in [
        ([0, 2], [1, 2, 0, 1, 0, 1], [2, 0, 1, 2, 1, 2], [0] * 6, [0, 0, 0, 1, 0, 0], [2, 3, 4, 5, 1, 2]),
        ([1, 3], [0, 1, 2, 0, 1, 2], [1, 2, 0, 1, 2, 0], [0, 0, 1, 0, 0, 1], [0] * 6, [1, 2, 3, 1, 2, 3]),
    ]:
        for index in columns:
            assert states(steps.obs)[:, index, 0].tolist() == obs
            assert states(steps.next_obs)[:, index, 0].tolist() == next_obs
            assert steps.reward[:, index].tolist() == [7 * (state == 2) for state in obs]
            assert (steps.terminated[:, index].tolist(), steps.truncated[:, index].tolist()) == (terminated, truncated)
            assert steps.first[:, index].tolist() == [age == 1 for age in ages]
            assert (8 * steps.action[:, index, 0]).tolist() == ages
            assert [8 * x[index].item() for x in env.unwrapped.physics.actions[6:]] == ages
    assert (metrics["episodes"], metrics["mean_reward"]) == (12, 7)
    assert metrics["mean_length"] == metrics["info/age"] == pytest.approx((4 * 5 + 8 * 3) / 12)
    if make in (mani_skill, mani_skill_vector):
        assert metrics["success_rate"] == pytest.approx(8 / 12)
    else:
        assert "success_rate" not in metrics
    assert trainer._run.learner.device.platform == {"cpu": "cpu", "cuda": "gpu"}[device]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", [isaac_managers, *map(slow, SIMULATORS[1:])])
def test_the_value_at_a_time_limit_is_the_true_one(make, device):
    true, from_the_step_before, from_the_next_start = map(values_if_the_limit_leads_to, (2, 1, 0))
    assert true == pytest.approx([2, 4, 8])
    assert min(true[1] - from_the_step_before[1], true[1] - from_the_next_start[1]) > 1
    trainer = Trainer("ppo", env := make(device=device), PPO | {"gae_lambda": 0.0})
    trainer.train(2400)
    assert trainer.value(one_hots(env)) == pytest.approx(true, abs=0.15)


@pytest.mark.parametrize("storage", [slow("auto"), slow("host")])
def test_no_window_of_replay_runs_on_through_a_reset_or_an_evaluation(storage):
    trainer = Trainer(Watcher(n_steps=6, window=2, storage=storage), isaac_managers(falls_at=3))
    for _ in range(3):
        metrics = trainer.train(24)
        trainer.evaluate(1)
    steps = last_batch(trainer)
    assert trainer._run.learner.store.is_on_host == (storage == "host")
    assert (states(steps.next_obs) == (states(steps.obs) + 1) % 3).all()
    assert (steps.ended[0] == steps.first[1]).all() and 0 < steps.ended.mean() < 1
    assert (steps.truncated[0] & (states(steps.obs)[0, :, 0] != 1)).any()  # Where an evaluation cut in.
    assert metrics["mean_reward"] == 7


@pytest.mark.extended
def test_n_step_replay_learns_the_true_value():
    config = REPLAY | {"n_steps": 2, "learning_rate": 3e-3, "tau": 0.1}
    trainer = Trainer("td3", env := isaac_direct(action_space=BOUNDED), config)
    trainer.train(2000)
    assert trainer.q_values(one_hots(env)) == pytest.approx([2, 4, 8], abs=0.3)


@pytest.mark.extended
def test_a_recurrent_critic_learns_the_true_value():
    """It can tell the fifth step from the second, so it is asked only about the mean of 2, 4, 8, 2 and 4."""
    trainer = Trainer("recurrent_ppo", mjlab(), PPO | {"normalize_reward": False, "lstm_hidden_size": 8})
    # No episode goes on from the final observation, whose value rests on what the network makes of state 2.
    assert trainer.train(4000)["mean_value"] == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize(
    "make", [isaac_managers, isaac_direct, mjlab, lambda **cfg: isaac_managers(compute_final_obs=True, **cfg)]
)
def test_a_history_in_the_final_observation_is_whole_and_no_other_envs_moves(make):
    trainer = Trainer(Watcher(n_steps=6), make(history=3, falls_at=2))
    trainer.train(24)
    steps = last_batch(trainer)
    assert states(steps.obs)[:, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 0], [2, 0, 1], [0, 0, 0]]
    assert states(steps.next_obs)[4, 0].tolist() == [0, 1, 2]
    assert states(steps.next_obs)[:2, 1].tolist() == [[0, 0, 1], [0, 1, 2]]


def test_the_users_env_is_left_as_it_was():
    env = isaac_direct(compute_final_obs=True)
    base, frames = env.unwrapped, env.unwrapped.frames
    Trainer(Watcher(n_steps=6), env).train(24)
    assert base.frames is frames and base.n_observed == 7 and base.cfg.compute_final_obs
    assert "_reset_idx" not in vars(base) and "compute" not in vars(base.curriculum_manager)


class ByMask(mocks.DirectTask):
    """It resets in every step, without `_reset_idx`, and adds its noise itself."""

    def _reset_envs_from_buffer(self):
        type(self)._reset_idx(self, self.reset_buf.nonzero()[:, 0])

    def _compute_observations(self):
        return self._get_observations() | {"critic": -self.physics.secret()}

    def step(self, action):
        self.simulate(action)
        self._reset_envs_from_buffer()
        self.obs_buf = self._compute_observations()
        return self.outcome()


def test_isaacs_other_ways_to_reset_and_to_add_noise_are_followed():
    simulator = EnvSource(env := ByMask(mocks.Cfg())).simulator
    simulator.reset(0)
    last = [simulator.step(torch.zeros(4, 1)) for _ in range(5)][-1]
    assert last.final_obs["critic"][1].tolist() == [0, 0, -1, -1] and last.rewards.isfinite().all()
    env.close()

    simulator = EnvSource(env := isaac_direct(observation_noise_model=True)).simulator
    env.unwrapped._observation_noise_model = types.SimpleNamespace(apply=lambda x: x + 10)
    simulator.reset(0)
    assert [simulator.step(torch.zeros(4, 1)) for _ in range(5)][-1].final_obs["policy"][0].tolist() == [10, 10, 11]


def test_a_time_limit_that_a_direct_task_gives_as_both_flags_is_a_truncation():
    class Factory(mocks.DirectTask):
        def _get_dones(self):
            done = torch.logical_or(*super()._get_dones())
            return done, done

    trainer = Trainer(Watcher(n_steps=5), Factory(mocks.Cfg(falls_at=2)))
    trainer.train(20)
    steps = last_batch(trainer)
    assert steps.truncated[4, 0] and states(steps.next_obs)[4, 0] == 2
    assert steps.terminated[:, :2].T.tolist() == [[False] * 5, [False, True, False, True, False]]


def test_a_sensors_refresh_outlasts_the_scratch_copies():
    sensor, clip = types.SimpleNamespace(cache=torch.zeros(4)), torch.zeros(2**21)
    task = types.SimpleNamespace(sensor=sensor, view=sensor.cache, clip=clip, past=collections.deque([0], 2))
    task.record = [sensor.cache] * 1000
    with on_scratch_copies(task, lambda _: False, 4):
        sensor.cache += 1
        task.view += 5
        task.past.append(1)
        task.added = True
        assert task.clip is clip and task.record.pop() is sensor.cache
    assert task.view.tolist() == [1] * 4 and list(task.past) == [0] and not hasattr(task, "added")
    assert len(task.record) == 1000


def test_an_evaluation_elsewhere_leaves_pytorchs_generator_alone():
    trainer = Trainer(Watcher(n_steps=6), mani_skill, eval_env_kwargs={"falls_at": 2})
    before = torch.get_rng_state()
    assert trainer.evaluate(4, seed=12345).mean_length == 3.5
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.extended
def test_frames_are_stacked_within_episodes():
    trainer = Trainer(Watcher(n_steps=6, frame_stack=2), mani_skill())
    trainer.train(24)
    steps = last_batch(trainer)
    assert states(steps.obs)[:, 0].tolist() == [[0, 0], [0, 1], [1, 2], [2, 0], [0, 1], [0, 0]]
    assert states(steps.next_obs)[4, 0].tolist() == [1, 2]
    assert trainer.evaluate(2).mean_reward == 7


@pytest.mark.parametrize(
    ("make", "terminated", "truncated"),
    [
        (lambda: isaac_managers(is_finite_horizon=True), [4], []),
        (lambda: mjlab(is_finite_horizon=True), [4], []),
        (lambda: mani_skill_vector(ignore_terminations=True, falls_at=3), [], [4]),
        (lambda: mocks.ManiSkillVectorEnv(mani_skill(falls_at=3), auto_reset=False), [2, 5], []),
    ],
)
def test_the_simulators_own_settings_say_what_ends_an_episode(make, terminated, truncated):
    trainer = Trainer(Watcher(n_steps=6), make())
    trainer.train(24)
    steps = last_batch(trainer)
    assert [np.flatnonzero(x[:, 1]).tolist() for x in (steps.terminated, steps.truncated)] == [terminated, truncated]


class Reads(torch.overrides.TorchFunctionMode):
    """Counts what would make the host wait for a GPU, but for what the simulator itself does."""

    NAMES = frozenset(
        ["item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__", "__array__"]
    )

    def __init__(self, monkeypatch):
        self.counts, array = collections.Counter(), type(jnp.zeros(1))
        for name in ("asarray", "array", "from_dlpack"):
            monkeypatch.setattr(np, name, self.counted(getattr(np, name)))
        monkeypatch.setattr(array, "_value", property(self.counted(array._value.fget)))
        monkeypatch.setattr(array, "block_until_ready", self.counted(array.block_until_ready))

    def counted(self, read):
        def run(x, *args, **kwargs):
            self.counts["jax"] += isinstance(x, jax.Array | torch.Tensor)
            return read(x, *args, **kwargs)

        return run

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in self.NAMES and not mocks.inside[0]:
            self.counts[func.__name__] += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("make", "window", "per_step"),
    [
        (isaac_managers, None, 0),
        (isaac_direct, 2, 0),
        (mani_skill_vector, None, 0),
        (mjlab, None, 1),
        (mani_skill, None, 1),
    ],
)
def test_the_host_reads_once_in_a_slice_however_long(make, window, per_step, device, monkeypatch):
    """Where resets are left to the caller, it must learn which envs have ended, as the simulator otherwise would."""
    monkeypatch.setattr(backend, "own_cpu", lambda *_: None)  # JAX's own client is reached as a GPU is.
    watcher = Watcher(n_steps=6, window=window, batch_size=4)
    trainer = Trainer(watcher, make(falls_at=3, device=device), info_keys=["age"])
    trainer.train(24)
    loop, reads, counts = trainer._run.loop(), Reads(monkeypatch), []
    for n_iterations in (1, 5):
        with reads:
            loop.run(n_iterations)
        counts.append(reads.counts.copy())
        reads.counts.clear()
        assert counts[-1].pop("nonzero", 0) == per_step * 6 * n_iterations
    assert counts[0] == counts[1] and counts[0]["jax"] > 0
    assert counts[0].keys() <= {"jax", "tolist"}
    assert states(last_batch(trainer).obs).shape[-1] == 1


@pytest.mark.parametrize("make", [isaac_managers, mjlab])
def test_the_simulators_log_is_averaged_over_episodes(make):
    trainer = Trainer(Watcher(n_steps=6), make(falls_at=3), info_keys=["log.Episode/length"])
    metrics = trainer.train(24)
    assert metrics["log/Episode/length"] == metrics["info/log.Episode/length"] == pytest.approx((4 * 3 + 2 * 5) / 6)
    assert metrics["log/Curriculum/level"] == 3 and "log/Curriculum/name" not in metrics


@pytest.mark.extended
def test_an_info_key_that_is_missing_or_no_number_is_named():
    with pytest.warns(UserWarning, match=r"ended with \['profit'\] in its info. The last had \['age', 'success'\]"):
        Trainer(Watcher(n_steps=6), mani_skill(), info_keys=["profit"]).train(24)
    with pytest.raises(EnvError, match=r"info\['log'\] must be a real tensor of shape \(4,\)"):
        Trainer(Watcher(n_steps=6), mjlab(), info_keys=["log"]).train(24)


@pytest.mark.parametrize("kind", ["reward", "observation"])
def test_nothing_is_learned_from_a_nan_or_after_it(kind):
    def spoil(physics):
        if physics.n_steps == 8 and kind == "reward":
            physics.reward[2] = torch.nan
        physics.blown[2] = physics.n_steps == 8 and kind == "observation"

    env = isaac_managers()
    env.unwrapped.physics.spoil = spoil
    trainer = Trainer(Watcher(n_steps=6), env)
    with pytest.raises(NonFiniteError, match=f"The {kind} from env 2 was NaN or infinite at step 32"):
        trainer._run.loop().run(4)
    assert trainer.num_timesteps == 24
    assert states(last_batch(trainer).obs)[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 0]


def test_a_nan_action_never_reaches_the_physics():
    env = mjlab()
    with pytest.raises(NonFiniteError, match="action for env 0 was NaN or infinite at step 4"):
        Trainer(Watcher(n_steps=6, diverges=True), env).train(24)
    assert torch.stack(env.physics.actions).isfinite().all()


def test_an_episode_that_ends_because_it_blew_up_does_not_stop_training():
    env = mjlab(falls_at=3)
    env.physics.spoil = lambda physics: physics.blown.copy_(physics.fallen)
    assert Trainer(Watcher(n_steps=6), env).train(24)["episodes"] == 6


@pytest.mark.extended
def test_an_error_in_the_simulator_says_when_and_keeps_what_was_learned():
    env = mjlab()
    env.physics.spoil = lambda physics: 1 / (physics.n_steps - 8)
    trainer = Trainer(Watcher(n_steps=6), env)
    with pytest.raises(EnvError, match=r"ManagerBasedRlEnv failed in step: ZeroDivisionError.*at step 32"):
        trainer._run.loop().run(4)
    assert trainer.num_timesteps == 24


def test_a_wrong_shape_is_named():
    env = isaac_direct()
    env.unwrapped.single_observation_space["policy"] = mocks.unbounded(5)
    with pytest.raises(EnvError, match=r"its observation has shape \(4, 3\), but needs \(4, 5\)"):
        Trainer(Watcher(n_steps=6), env).train(24)


def test_a_task_that_resets_out_of_sight_is_refused():
    class Hidden(mocks.DirectTask):
        def step(self, action):
            type(self)._reset_idx(self, self.simulate(action))
            self.obs_buf = self.observe(True)
            return self.outcome()

    trainer = Trainer(Watcher(n_steps=6), Hidden(mocks.Cfg()))
    with pytest.raises(EnvError, match="Hidden reached a time limit without calling its _reset_idx"):
        trainer.train(24)
    assert trainer.num_timesteps == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", SIMULATORS)
def test_evaluation_counts_one_episode_of_each_env_that_it_picks(make, device):
    """Odd envs end twice in the time of one even episode. Isaac's tasks may start a new batch partway through."""
    trainer = Trainer(Watcher(n_steps=6), make, env_kwargs={"falls_at": 2, "staggers": True, "device": device})
    result = trainer.evaluate(8)
    assert sorted(zip(result.lengths, result.returns, strict=True)) == [(2, 0)] * 4 + [(5, 7)] * 4
    assert result.success_rate == (0.5 if make in (mani_skill, mani_skill_vector) else None)
    assert {trainer.evaluate(1, seed).mean_length for seed in range(6)} == {2, 5}
    trainer.close()
    assert trainer._run.source.simulator.base.is_closed


def test_frequent_evaluation_spoils_neither_training_nor_the_curriculum():
    batches = []

    class Noting(EvalCallback):
        def on_step(self, trainer, metrics):
            batches.append(last_batch(trainer))
            super().on_step(trainer, metrics)

    env, callback = isaac_managers(), Noting(every=8, n_episodes=2)
    metrics = Trainer(Watcher(n_steps=2), env, callbacks=[callback]).train(40)
    steps = jax.tree.map(lambda *x: np.concatenate(x), *batches)
    assert states(steps.obs)[:, 0, 0].tolist() == [0, 1, 2, 0, 1] * 2
    assert np.flatnonzero(steps.first[:, 0]).tolist() == [0, 2, 4, 5, 6, 8]
    assert (metrics["episodes"], metrics["mean_reward"], metrics["mean_length"]) == (8, 7, 5)
    assert [result.mean_reward for _, result in callback.history] == [7] * 5
    assert (env.unwrapped.common_step_counter, env.unwrapped.curriculum_manager.n_judged) == (10, 8)


@pytest.mark.parametrize("make", [isaac_direct, mjlab, mani_skill])
@pytest.mark.extended
def test_training_goes_on_where_it_was_unless_the_user_has_played(make):
    trainer = Trainer(Watcher(n_steps=6), env := make())
    trainer.train(24)
    trainer.train(24)
    assert not last_batch(trainer).first[0].any() and env.unwrapped.physics.n_steps == 12
    env.step(torch.zeros(4, 1))
    trainer.train(24)
    steps = last_batch(trainer)
    assert steps.first[0].all()
    assert (states(steps.next_obs) == (states(steps.obs) + 1) % 3).all()


@pytest.mark.extended
def test_it_is_stepped_on_the_thread_that_trains():
    found = []
    thread = threading.Thread(target=lambda: found.append(Trainer(Watcher(n_steps=6), mjlab).train(48)["episodes"]))
    thread.start()
    thread.join()
    assert found == [8]


@pytest.mark.extended
def test_discrete_actions_reach_isaac_lab_as_a_column():
    env = isaac_direct(action_space=spaces.Discrete(2, start=3))
    trainer = Trainer("ppo", env, PPO)
    trainer.train(40)
    trainer.evaluate(1)
    actions = torch.stack(env.unwrapped.physics.actions)
    assert actions.dtype == torch.int64 and actions.unique().tolist() == [3, 4]


@pytest.mark.parametrize(("clip", "largest"), [(None, 0.625), (100.0, 0.625), (0.5, 0.3125)])
@pytest.mark.extended
def test_rsl_rls_wrapper_clips_and_a_wide_clip_does_not_stretch(clip, largest):
    env = isaac_managers()
    Trainer(Watcher(n_steps=6), mocks.RslRlVecEnvWrapper(env, clip)).train(24)
    assert torch.stack(env.unwrapped.physics.actions).max() == largest
    simulator = EnvSource(mocks.RslRlVecEnvWrapper(env, 3.0)).simulator
    simulator.step(torch.full((4, 1), -5.0))
    assert env.unwrapped.physics.actions[-1].min() == -3


def test_groups_give_the_roles():
    assert EnvSource(isaac_managers()).roles == {"actor_obs": ("policy",), "critic_obs": ("critic",)}
    env = mjlab()
    assert EnvSource(env).roles == {"actor_obs": ("actor",), "critic_obs": ("critic",)}
    groups = env.single_observation_space.spaces
    groups["teacher"] = groups.pop("critic")
    assert EnvSource(env).roles == {"actor_obs": ("actor",), "critic_obs": ("actor",)}
    assert EnvSource(mani_skill()).roles == {} and EnvSource(mani_skill()).is_simulator


class Doubled(gymnasium.ObservationWrapper):
    def observation(self, obs):
        return 2 * obs


@pytest.mark.extended
def test_a_wrapper_inside_the_resets_reaches_the_final_observation():
    trainer = Trainer(Watcher(n_steps=6), mani_skill, wrappers=[Doubled])
    trainer.train(24)
    assert last_batch(trainer).next_obs[4, 0].tolist() == [0, 0, 2]


class Sb3VecEnvWrapper(mocks.RslRlVecEnvWrapper):
    pass


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (isaac_managers, {"wrappers": [Doubled]}, "Doubled may change observations, and would miss the final one"),
        (isaac_managers, {"wrappers": ["TimeLimit(3)"]}, "TimeLimit is not written for batches of tensors"),
        (mani_skill, {"wrappers": ["TimeLimit(3)"]}, "TimeLimit is not written for batches of tensors"),
        (mani_skill, {"wrappers": ["NormalizeReward"]}, "NormalizeReward is not written for batches of tensors"),
        (isaac_direct, {"wrappers": [Sb3VecEnvWrapper]}, "Sb3VecEnvWrapper is for another library's trainer"),
        (mani_skill, {"reset_options": {"a": 1}}, "is a simulator, which takes none"),
        (mjlab, {"n_workers": 2}, "is a simulator, which steps all of its envs here"),
        (mjlab, {"env_workers": 2}, "is a simulator, and steps all its envs here"),
        (mjlab, {"config": {"n_envs": 16}}, "n_envs is 16, but the simulator holds 4"),
        (mjlab, {"loop": "compiled"}, "needs a JaxEnv"),
        (isaac_direct, {"eval_env_kwargs": {"falls_at": 2}}, "simulation context exists already"),
        (mocks.part_of("isaaclab")(type("DirectMARLEnv", (), {})), {}, "DirectMARLEnv is not supported"),
    ],
)
def test_what_cannot_work_is_refused_by_cause(make, arguments, message):
    with pytest.raises((EnvError, InvalidHyperparameter), match=message):
        Trainer(Watcher(n_steps=6), make, **arguments).train(24)


def test_an_older_mjlab_is_refused():
    env = mjlab()
    env.observation_manager.compute = lambda update_history=False: None
    with pytest.raises(EnvError, match=r"mjlab>=1\.6"):
        EnvSource(env)


def test_sweeps_and_studies_are_refused():
    with pytest.raises(InvalidHyperparameter, match="is a simulator"):
        sweep("ppo", mjlab, seeds=[0, 1], total_timesteps=40)
    with pytest.raises(InvalidHyperparameter, match="is a simulator"):
        tune("ppo", mjlab, trials=2, total_timesteps=40)


def test_the_learner_goes_where_the_simulator_is():
    assert device_beside("cpu", None).platform == "cpu"
    assert device_beside(None, None) is None and device_beside("cuda:63", "cpu") == "cpu"
    with pytest.raises(InvalidHyperparameter, match=r"on cuda:63, which JAX cannot use.*device='cpu'"):
        device_beside("cuda:63", None)


@pytest.mark.parametrize(
    ("theirs", "ours"), [pytest.param(*x, marks=NEEDS_GPU) for x in [("cuda", "cpu"), ("cpu", "cuda")]]
)
def test_another_device_gets_copies(theirs, ours):
    with pytest.warns(UserWarning, match="every step is copied"):
        metrics = Trainer(Watcher(n_steps=6), isaac_direct(device=theirs), device=ours).train(48)
    assert (metrics["episodes"], metrics["mean_reward"]) == (8, 7)


@pytest.mark.parametrize("_", [pytest.param(None, marks=NEEDS_GPU)])
def test_neither_stream_runs_ahead_of_the_other(_):
    """The simulator's work waits behind a long kernel, on a stream that is not the default one."""
    with torch.cuda.stream(torch.cuda.Stream()):
        env = mani_skill_vector(device="cuda", num_envs=4096)
        env.unwrapped.physics.spoil = lambda _: torch.cuda._sleep(20_000_000)
        trainer = Trainer(Watcher(n_steps=6), env)
        trainer.train(6 * 4096)
        sent = torch.stack(env.unwrapped.physics.actions).cpu().numpy()
    steps = last_batch(trainer)
    assert (states(steps.next_obs)[..., 0].T == [1, 2, 0, 1, 2, 1]).all() and (sent == steps.action).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.extended
def test_a_run_learns_resumes_predicts_and_exports(device, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    making = {"env_kwargs": {"effort": 5.0, "device": device}}
    with Trainer("ppo", isaac_managers, PPO | {"gae_lambda": 0.0}, log_dir=tmp_path / "run", **making) as first:
        first.train(3200)
    trainer = Trainer.from_checkpoint(tmp_path / "run", isaac_managers)
    assert (weights(trainer) == weights(first)).all()
    trainer.train(40)
    env = trainer._run.source.simulator.env
    assert env.unwrapped.common_step_counter == trainer.num_timesteps / 4 == 810

    obs = env.reset()[0]
    action = trainer.predict(obs)
    assert action == pytest.approx(np.full((4, 1), 0.5), abs=0.15)
    assert (trainer.policy().act({"policy": obs["policy"]}) == action).all()
    assert trainer.value(obs).shape == (4,)
    trainer.export(tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (name,) = [x.name for x in session.get_inputs()]
    assert session.run(None, {name: obs["policy"].float().numpy(force=True)})[0] == pytest.approx(action, abs=1e-2)


@pytest.mark.extended
def test_the_command_line_trains_resumes_and_evaluates(canter, in_tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    (in_tmp_path / "task.py").write_text("from tests.envs.simulator_mocks import isaac_managers as make")
    keys = [word for key, value in (PPO | {"gae_lambda": 0.0}).items() for word in ("--set", f"{key}={value}")]
    canter("train", "ppo", "task.py:make", "--steps", "80", "--eval-every", "40", "--out", "run", *keys)
    canter("resume", "run", "--env", "task.py:make", "--steps", "40")
    assert "7.0" in canter("eval", "run", "--env", "task.py:make")
    assert Trainer.from_checkpoint("run").num_timesteps == 120
