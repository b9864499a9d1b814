import re
import tracemalloc
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation

from canter import Schedule, Trainer
from canter.algorithms import Algorithm, Feedback, Replay
from canter.algorithms.data import Storage
from canter.errors import CheckpointError, DimensionMismatch, InvalidHyperparameter, NonFiniteError
from canter.steps import Steps
from canter.training.checkpoint.file import CHECKPOINT_FILE
from canter.training.replay import host as host_replay
from tests.probe_envs import AnySpaces, Counter, OneState
from tests.support import ROOT, TINY_REPLAY, assert_same_tensors, last_batch, saved


class Film(gymnasium.Env):
    """Each frame is filled with its number in the episode, and the step that shows it pays that number."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=5, side=2):
        self.length, self.observation_space = length, spaces.Box(0, 255, (side, side), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(self.observation_space.shape, np.uint8), {}

    def step(self, action):
        self.time += 1
        frame = np.full(self.observation_space.shape, self.time, np.uint8)
        return frame, float(self.time), self.time == self.length, False, {}


def stacked(length=5, side=2):
    return lambda: FrameStackObservation(Film(length, side), 4)


class Tally(NamedTuple):
    updates: jax.Array
    new_steps: jax.Array
    progress: jax.Array
    weights: jax.Array


class Kept(NamedTuple):
    policy: tuple
    batch: Steps
    tally: Tally


@dataclass(frozen=True, kw_only=True)
class Keeper(Algorithm):
    """Keeps its last batch. Its extras repeat its observation and action, and a step's TD error is its reward."""

    traces: ClassVar[list] = []

    capacity: int = 64
    window: int = 3
    batch_size: int = 256
    gradient_steps: int = 1
    learning_starts: int = 0
    prioritized: bool = False
    alpha: float = 1.0
    beta: float = 1.0
    error_scale: float = 1.0
    replay_storage: Storage = "auto"

    def data(self):
        names = ("capacity", "window", "batch_size", "gradient_steps", "learning_starts", "prioritized", "alpha")
        keys = {name: getattr(self, name) for name in names}
        return Replay(n_steps=4, beta=self.beta, storage=self.replay_storage, **keys)

    def init(self, key, spec):
        shape = (self.window, self.batch_size)
        obs, number, flag = spec.blank_observation(*shape), jnp.zeros(shape), jnp.zeros(shape, bool)
        action = jnp.zeros(shape, jnp.int32)
        if spec.action_kind == "composite":
            action = jnp.zeros((*shape, len(spec.action_choices)), jnp.int32), jnp.zeros((*shape, spec.action_size))
        steps = Steps(obs, action, number, flag, flag, obs, flag, self.extras(obs, action, number))
        blank_action = jax.tree.map(lambda x: x[0, 0], action)
        return Kept(blank_action, steps, Tally(0, 0, 0.0, jnp.zeros(self.batch_size)))

    def extras(self, obs, action, reward):
        return {"seen": [obs, action], "reward": reward.astype(jnp.bfloat16), "paid": reward > 0}

    def act(self, policy, carry, seen, key, deterministic):
        def draw(blank):
            return (2 * jax.random.uniform(key, (len(seen.first), *blank.shape))).astype(blank.dtype)

        action = jax.tree.map(draw, policy)
        return action, carry, self.extras(seen.obs, action, seen.reward)

    def update(self, state, batch, key):
        self.traces.append(self.gradient_steps)
        weights = state.tally.weights if batch.weights is None else batch.weights
        tally = Tally(state.tally.updates + 1, state.tally.new_steps + batch.new_steps, batch.progress, weights)
        errors = batch.steps.reward[0] * self.error_scale
        return Kept(state.policy, batch.steps, tally), Feedback(errors), {"one": 1.0, "largest": errors.max()}


def is_on_host(trainer, folder):
    header, tensors = saved(trainer, folder)
    assert header.host_replay == ("host_replay.rows" in tensors) != ("replay.length" in tensors)
    return header.host_replay


def assert_stacks_are_the_films(batch):
    def stack_at(time):
        frames = np.maximum(time[..., None] + np.arange(-3, 1), 0)
        return np.broadcast_to(frames[..., None, None], batch.obs.shape).astype(np.uint8)

    np.testing.assert_array_equal(batch.obs, stack_at(batch.reward - 1), strict=True)
    np.testing.assert_array_equal(batch.next_obs, stack_at(batch.reward), strict=True)
    np.testing.assert_array_equal(batch.first, batch.reward == 1)
    np.testing.assert_array_equal(batch.reward[1:], np.where(batch.ended[:-1], 1, batch.reward[:-1] + 1))


@pytest.fixture(scope="module")
def trainer():
    """Its ring has wrapped, and its envs are two steps into an episode."""
    trainer = Trainer(Keeper(n_envs=2, prioritized=True, alpha=0.0), stacked())
    trainer.train(2 * 52)
    return trainer


@pytest.fixture
def file(trainer, tmp_path):
    trainer.save(tmp_path / "run.safetensors")
    return tmp_path / "run.safetensors"


def test_stacks_come_back_exactly_as_bytes(trainer, tmp_path):
    batch = last_batch(trainer)
    assert is_on_host(trainer, tmp_path) and batch.terminated.any() and not batch.truncated.any()
    assert_stacks_are_the_films(batch)


def test_a_resume_restores_replay_and_no_window_spans_its_reset_unflagged(file, tmp_path):
    resumed = Trainer.from_checkpoint(file, stacked(), Keeper)
    before = CHECKPOINT_FILE.read(file)[1]
    file.unlink()
    assert_same_tensors(saved(resumed, tmp_path)[1], before)
    resumed.train(8)
    batch = last_batch(resumed)
    assert_stacks_are_the_films(batch)
    assert set(batch.reward[batch.truncated]) == {2} and batch.terminated.any()
    assert saved(resumed, tmp_path)[1]["host_replay.pushed"] == 2 * 56


def test_stored_stacks_of_format_1_are_still_read():
    resumed = Trainer.from_checkpoint(ROOT / "tests/samples/v1/dqn-host/stacks.safetensors", stacked(), Keeper)
    resumed.train(8)
    batch = last_batch(resumed)
    assert_stacks_are_the_films(batch)
    assert batch.terminated.any()  # No episode has ended since the resume.


def test_without_replay_a_resume_warns_and_refills_before_it_learns(tmp_path):
    trainer = Trainer(Keeper(learning_starts=16), stacked())
    trainer.train(20)
    trainer.save(tmp_path / "small", replay=False)
    resumed = Trainer.from_checkpoint(tmp_path / "small", stacked(), Keeper)
    with pytest.warns(UserWarning, match="no replay"):
        resumed.train(12)
    assert trainer.state.tally.updates == resumed.state.tally.updates == 2
    resumed.train(4)
    assert resumed.state.tally.updates == 3


def test_a_damaged_replay_stops_training_but_not_predict(file):
    whole, frames = file.read_bytes(), CHECKPOINT_FILE.read(file)[1]["host_replay.frames"].tobytes()
    place = whole.index(frames)
    file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
    resumed = Trainer.from_checkpoint(file, stacked(), Keeper)
    assert resumed.predict(np.zeros((4, 2, 2), np.uint8)) in (0, 1)
    with pytest.raises(CheckpointError, match="checksum"):
        resumed.train(8)
    file.write_bytes(whole[:100])
    with pytest.raises(CheckpointError, match="cut short after it was opened"):
        resumed.train(8)


def test_a_replay_of_another_shape_is_refused(file):
    header, tensors = CHECKPOINT_FILE.read(file)
    CHECKPOINT_FILE.write(file, header, tensors | {"host_replay.rows": tensors["host_replay.rows"][1:]})
    with pytest.raises(CheckpointError, match="replay does not fit: rows has shape"):
        Trainer.from_checkpoint(file, stacked(), Keeper).train(8)


def test_any_spaces_and_extras_come_back_with_their_step():
    observations = spaces.Dict(image=Film().observation_space, gear=spaces.Discrete(4), speed=spaces.Box(-1, 1, (2,)))
    for actions in (spaces.Dict(aim=spaces.Box(-1, 1, (2,)), fire=spaces.Discrete(2)), spaces.MultiDiscrete([2, 2])):
        trainer = Trainer(Keeper(replay_storage="host"), AnySpaces(observations, actions))
        trainer.train(80)
        batch = last_batch(trainer)
        jax.tree.map(np.testing.assert_array_equal, batch.extras["seen"], [batch.obs, batch.action])
        np.testing.assert_array_equal(batch.extras["reward"].astype(float), np.where(batch.first, 0, 0.5))
        np.testing.assert_array_equal(batch.extras["paid"], ~batch.first)
        going_on = ~batch.ended[:-1]
        np.testing.assert_array_equal(batch.obs["speed"][1:][going_on], batch.next_obs["speed"][:-1][going_on])
        assert len(np.unique(batch.obs["speed"][..., 0])) == 64 and len(np.unique(batch.action[0])) == 2


def test_counts_progress_and_normalizers_equal_those_of_replay_on_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr(host_replay, "DRAWN_BYTES", 3 * 256 * 3 * 30)  # Three batches, of steps that take 30 bytes.
    keys = {"gradient_steps": 7, "learning_starts": 10, "normalize_obs": True, "normalize_reward": True}
    found = []
    for storage in ("device", "host"):
        Keeper.traces.clear()
        trainer = Trainer(Keeper(replay_storage=storage, clip_reward=True, **keys), Counter(4, reward=5.0))
        metrics, (updates, new_steps, progress, _) = trainer.train(40), trainer.state.tally
        assert (metrics["one"], metrics["mean_reward"], Keeper.traces) == (pytest.approx(1), 20, [7])
        assert (updates, new_steps, progress) == (8 * 7, 8 * 4, pytest.approx(0.9))
        batch = last_batch(trainer)
        np.testing.assert_allclose(np.unique(batch.obs), (np.arange(4) - 1.5) / np.arange(4).std(), rtol=1e-3)
        np.testing.assert_allclose(np.unique(batch.reward), 1 / np.cumsum(0.99 ** np.arange(4)).std(), rtol=1e-3)
        found.append(is_on_host(trainer, tmp_path))
    assert found == [False, True]


def test_many_gradient_steps_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(host_replay, "DRAWN_BYTES", 2**20)
    trainer = Trainer(Keeper(gradient_steps=200, batch_size=8, window=1), stacked(side=50))
    trainer.train(4)
    tracemalloc.start()
    trainer.train(4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert trainer.state.tally.updates == 400 and peak < 4 * 2**20  # All 200 batches would take 48 MB.


def test_feedback_decides_the_draws_and_an_annealed_beta_the_weights():
    keys = {"prioritized": True, "alpha": 2.0, "beta": Schedule(0.0, 1.0), "error_scale": 0.5, "gradient_steps": 9}
    trainer = Trainer(Keeper(window=1, batch_size=4096, schedule_steps=24, **keys), stacked(length=2))
    trainer.train(16)
    rewards, weights = last_batch(trainer).reward[0], np.asarray(trainer.state.tally.weights)
    # The masses are 0.25 and 1, and beta was 0.5 as the last iteration began.
    assert (rewards == 2).mean() == pytest.approx(0.8, abs=0.01)
    np.testing.assert_allclose(weights, np.where(rewards == 2, 0.5, 1), rtol=1e-4)


def test_a_loss_that_is_not_finite_is_named():
    trainer = Trainer(Keeper(prioritized=True, error_scale=3e38), stacked())
    with pytest.raises(NonFiniteError, match=r"at step 4 \(largest = inf\)"):
        trainer.train(8)


@pytest.mark.parametrize("storage", ["device", "host"])
def test_priorities_need_feedback(storage):
    class Silent(Keeper):
        def update(self, state, batch, key):
            return state, Feedback(), {}

    with pytest.raises(DimensionMismatch, match=r"needs Feedback with td_errors of shape \(256,\), got None"):
        Trainer(Silent(prioritized=True, replay_storage=storage), Counter()).train(4)


def test_the_seed_decides_every_bit(tmp_path):
    def run(algorithm, config, seed, *calls):
        trainer = Trainer(algorithm, stacked(side=6), config, seed)
        for steps in calls:
            trainer.train(steps)
        return saved(trainer, tmp_path)[1]

    config = TINY_REPLAY | {"prioritized": True, "schedule_steps": 64}
    assert_same_tensors(run("dqn", config, 0, 64), run("dqn", config, 0, 24, 40))
    first, other = (run(Keeper, {}, seed, 16)["agent.batch.reward"] for seed in (0, 1))
    assert (first != other).any()


def test_each_frame_is_stored_once_and_neither_saving_nor_predicting_copies_it(tmp_path):
    trainer = Trainer(Keeper(n_envs=2, capacity=10_000, batch_size=1, learning_starts=10**6), stacked(200, side=84))
    trainer.train(2_000)
    tracemalloc.start()
    trainer.save(tmp_path / "run")
    Trainer.from_checkpoint(tmp_path / "run", algorithm=Keeper).predict(np.zeros((4, 84, 84), np.uint8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    frames = CHECKPOINT_FILE.read(tmp_path / "run")[1]["host_replay.frames"]
    assert 2_000 * 84 * 84 < frames.nbytes < 2_060 * 84 * 84 and peak < frames.nbytes / 3


def test_a_capacity_that_cannot_fit_is_refused_at_once_with_its_bytes():
    with pytest.raises(InvalidHyperparameter, match="capacity of 1,000,000,000,000 steps would need") as refusal:
        Trainer("dqn", stacked(side=84), {"buffer_size": 1e12})
    assert 7.0e9 < int(re.search(r"([\d,]+) bytes", str(refusal.value))[1].replace(",", "")) / 1e6 < 7.4e9
    with pytest.raises(InvalidHyperparameter, match="must hold at least 8 steps"):
        Trainer(Keeper(n_envs=2, capacity=7), stacked())


@pytest.mark.parametrize(
    ("env", "keys", "loop", "expected"),
    [
        (Counter, {"capacity": 33}, "auto", False),
        (Counter, {"capacity": 34}, "auto", True),
        (stacked(), {"replay_storage": "device"}, "auto", False),
        (OneState("discrete"), {"capacity": 34}, "auto", False),
        (OneState("discrete"), {"capacity": 34}, "host", True),
        (OneState("discrete"), {"replay_storage": "host"}, "auto", True),
    ],
)
def test_where_replay_is_kept(env, keys, loop, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("canter.training.replay.choice.LARGE_BYTES", 33 * 30)
    trainer = Trainer(Keeper(**keys), env, loop=loop)
    assert is_on_host(trainer, tmp_path) == expected
    assert saved(trainer, tmp_path)[0].loop == ("compiled" if isinstance(env, OneState) and not expected else "host")


def test_the_compiled_loop_cannot_have_replay_on_the_host():
    with pytest.raises(InvalidHyperparameter, match="replay_storage='host' needs the host loop"):
        Trainer(Keeper(replay_storage="host"), OneState("discrete"), loop="compiled")
