"""A program that steps Python envs from inside its loop keeps the promises of a loop in Python."""

import functools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import equinox as eqx
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import Trainer
from canter.errors import EnvError
from canter.kernels.xla.exchange import Mailbox
from canter.training.backend import device_for_acting, fastest_for
from canter.training.loops import host, players
from tests.support import TINY_PPO, TINY_REPLAY, Recorder, assert_same_tensors, last_batch, saved, slow, weights

# DQN's short iterations are one program. PPO's long rollouts are one, and its updates another.
CONFIGS = {"dqn": TINY_REPLAY | {"n_envs": 1}, "ppo": TINY_PPO | {"n_envs": 1, "n_steps": 40}}
each_way = pytest.mark.parametrize("name", CONFIGS)


class Hooked(gymnasium.Env):
    """It calls `hook` with the count of its steps, and its episodes last 7."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Discrete(3)

    def __init__(self, hook):
        self.hook, self.count = hook, 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.count, self.time = self.count + 1, self.time + 1
        self.hook(self.count)
        return np.float32([action / 2, self.time / 7]), float(action == self.time % 3), self.time == 7, False, {}


def trainer_of(name, hook=lambda count: None, **config):
    return Trainer(name, lambda: Hooked(hook), CONFIGS[name] | config, env_workers=0, progress=False)


def tensors_after(name, folder, calls=(120,)):
    trainer = trainer_of(name, schedule_steps=120)
    for steps in calls:
        trainer.train(steps)
    return saved(trainer, folder)[1]


@each_way
def test_a_program_that_has_to_leave_at_any_step_gives_the_same_run(name, monkeypatch, tmp_path):
    expected, responding, rng = tensors_after(name, tmp_path), Mailbox._responding, np.random.default_rng(0)

    def moving(self, respond, thread):
        inner = responding(self, respond, thread)
        for _ in range(1 + rng.integers(7)):
            yield next(inner)
        next(elsewhere := responding(self, respond, None))
        yield next(elsewhere)

    monkeypatch.setattr(Mailbox, "_responding", moving)
    assert_same_tensors(tensors_after(name, tmp_path), expected)


@each_way
def test_a_call_for_each_step_gives_the_same_run(name, monkeypatch, tmp_path):
    expected = tensors_after(name, tmp_path)
    for module in (host, players):
        monkeypatch.setattr(module, "has_one_thread", lambda device: False)
    for key, found in tensors_after(name, tmp_path).items():
        np.testing.assert_allclose(found, expected[key], atol=1e-5, err_msg=key)


@pytest.mark.parametrize("name", ["dqn", slow("ppo")])
def test_where_calls_end_changes_nothing(name, tmp_path):
    assert_same_tensors(tensors_after(name, tmp_path, (40, 40, 40)), tensors_after(name, tmp_path))


@each_way
@pytest.mark.parametrize("config", [{}, slow({"hidden_sizes": [48] * 12, "normalize_obs": True, "activation": "elu"})])
def test_envs_are_stepped_on_the_thread_that_trains_with_its_own_rounding(name, config):
    found, tiny = set(), np.float32(1e-38)

    def train():
        trainer_of(name, lambda _: found.add((threading.get_ident(), bool(tiny / 100 > 0))), **config).train(80)
        return threading.get_ident()

    with ThreadPoolExecutor(1) as pool:
        assert found == {(pool.submit(train).result(), True)}


@each_way
def test_an_env_can_ask_the_trainer_in_mid_step_and_so_can_its_thread(name):
    found, obs = {}, np.float32([0.5, 0.5])

    def ask(count):
        if count in (41, 80):
            with ThreadPoolExecutor(1) as pool:
                action = pool.submit(asked.predict, obs).result()
            found[count] = asked.num_timesteps, weights(asked), action, float(jnp.ones(3).sum())

    asked, plain = trainer_of(name, ask), trainer_of(name)
    for trainer in (asked, plain):
        trainer.train(40)
    asked.train(40)
    assert found[41][0] == 40 and found[80][0] == 80 - asked._run.learner.rule.data.n_steps
    np.testing.assert_array_equal(found[41][1], weights(plain))
    assert found[41][2:] == (plain.predict(obs), 3)
    plain.train(40)
    np.testing.assert_array_equal(weights(asked), weights(plain))


def test_a_signal_s_handler_can_save_a_whole_checkpoint_in_mid_rollout(tmp_path):
    found = []
    before = signal.signal(signal.SIGUSR1, lambda *_: found.append(saved(trainer, tmp_path)[1]))
    try:
        trainer, plain = (
            trainer_of("dqn", lambda count: count == 42 and signal.raise_signal(signal.SIGUSR1)),
            trainer_of("dqn"),
        )
        for each in (trainer, plain):
            each.train(40)
        trainer.train(400)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_same_tensors(found[0], saved(plain, tmp_path)[1])


@each_way
@pytest.mark.parametrize("raised", [ValueError, KeyboardInterrupt, SystemExit])
def test_what_an_env_raises_comes_out_and_the_run_is_kept(name, raised):
    def fail(count):
        if count == 43:
            raise raised("no more")

    trainer, plain = trainer_of(name, fail), trainer_of(name)
    for each in (trainer, plain):
        each.train(40)
    expected = (
        (EnvError, r"no more \(.*test_calling_out.py, line \d+\).* step 43") if raised is ValueError else (raised, "no")
    )
    with pytest.raises(expected[0], match=expected[1]):
        trainer.train(80)
    assert trainer.num_timesteps == 40
    np.testing.assert_array_equal(weights(trainer), weights(plain))
    trainer.train(40)
    assert trainer.num_timesteps == 80


@each_way
def test_ctrl_c_stops_after_the_step_that_it_came_in(name):
    counts = []

    def interrupt(count):
        counts.append(count)
        if count == 42:
            signal.raise_signal(signal.SIGINT)

    trainer = trainer_of(name, interrupt)
    with pytest.raises(KeyboardInterrupt):
        trainer.train(100_000)
    assert (counts[-1], trainer.num_timesteps) == (42, 40)


def test_large_updates_overlap_with_a_step_and_the_run_still_repeats(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "is_large", lambda _: True)
    events, settle = [], host.HostLearning.settle
    monkeypatch.setattr(host.HostLearning, "settle", lambda self: (events.append("wait"), settle(self)))
    trainer_of("dqn", events.append).train(8)
    assert events[-6:] == [5, "wait", 6, 7, 8, "wait"]
    assert_same_tensors(tensors_after("dqn", tmp_path, (40, 80)), tensors_after("dqn", tmp_path))


def test_a_small_policy_plays_long_rollouts_on_one_core_whatever_learns():
    elsewhere, one_core = object(), fastest_for(jax.devices("cpu")[0], 0)
    assert device_for_acting(elsewhere, 8 * 64 * 64, 128) is one_core
    assert device_for_acting(elsewhere, 8 * 64 * 64, 1) is elsewhere
    assert device_for_acting(elsewhere, 8 * 3136 * 512, 128) is elsewhere


@dataclass(frozen=True, kw_only=True)
class Counting(Recorder):
    """Its carry is a key and the count of its steps, which it checks against `most`, if there is that."""

    most: int | None = None

    def initial_carry(self, spec, n_envs):
        return jax.random.split(jax.random.key(0), n_envs), jnp.zeros(n_envs)

    def act(self, policy, carry, seen, key, deterministic):
        keys, count = jax.vmap(jax.random.fold_in, (0, None))(carry[0], 1), carry[1] + 1
        count = eqx.error_if(count, count[0] > self.most, "too many") if self.most else count
        extras = {"sum": count, "last_reward": jax.vmap(jax.random.uniform)(keys)}
        return jnp.zeros(len(count), jnp.int32), (keys, count), extras


def test_an_error_from_the_algorithm_s_own_check_leaves_the_run_whole():
    trainer = Trainer(Counting(n_envs=1, most=20), lambda: Hooked(int), progress=False)
    with pytest.raises(Exception, match="too many"):
        trainer.train(80)
    assert trainer.num_timesteps == 16
    assert last_batch(trainer).extras["sum"].ravel().tolist() == list(range(9, 17))


def test_memory_with_a_key_goes_to_another_device_and_back(monkeypatch):
    monkeypatch.setattr("canter.training.learner.fastest_for", lambda device, _: device)
    trainer = Trainer(Counting(n_envs=1, n_steps=16), lambda: Hooked(int), progress=False)
    trainer.train(32)
    key = functools.reduce(jax.random.fold_in, [1] * 32, jax.random.split(jax.random.key(0), 1)[0])
    assert last_batch(trainer).extras["sum"][-1] == 32
    assert last_batch(trainer).extras["last_reward"][-1] == np.asarray(jax.random.uniform(key))
