import re

import numpy as np
import pytest
from gymnasium import spaces

from canter import DimensionMismatch, InvalidHyperparameter, PrioritizedReplayBuffer, UniformReplayBuffer
from tests.primitives.buffers.replay_helpers import host, stored_bytes

DEPTH = 3
STACKS = spaces.Box(0, 255, (DEPTH, 2, 4), np.uint8)


def play(rng, n_steps, n_envs, end_rate, start, shape=STACKS.shape):
    """Arguments of `push_batch`, with the row's number as its reward. `start` says how an episode's stack begins."""

    def reset():
        stack = rng.integers(1, 256, shape, np.uint8)
        stack[:-1] = {"repeat": stack[-1], "zeros": 0, "any": stack[:-1]}[start]
        return stack

    current, rows = [reset() for _ in range(n_envs)], []
    for row in range(n_steps * n_envs):
        obs, ended = current[row % n_envs], rng.random() < end_rate
        next_obs = np.concatenate([obs[1:], rng.integers(1, 256, (1, *shape[1:]), np.uint8)])
        rows.append((obs, 0, row, next_obs, ended))
        current[row % n_envs] = reset() if ended else next_obs
    return [np.array(column) for column in zip(*rows, strict=True)]


def assert_exact(buffer, fields, n_envs):
    batch = buffer.sample(min(len(buffer), 8), window=len(buffer) // n_envs)
    rows = host(batch.reward).astype(int)
    np.testing.assert_array_equal(host(batch.obs), fields[0][rows], strict=True)
    np.testing.assert_array_equal(host(batch.next_obs), fields[3][rows], strict=True)


@pytest.mark.parametrize("cls", [UniformReplayBuffer, PrioritizedReplayBuffer])
@pytest.mark.parametrize(("end_rate", "start"), [(0, "any"), (0.1, "repeat"), (0.4, "zeros"), (1, "any")])
@pytest.mark.parametrize(("n_envs", "steps_held"), [(1, 1), (1, 40), (3, 11)])
def test_every_stack_comes_back_exactly(new_handle, cls, end_rate, start, n_envs, steps_held):
    rng = np.random.default_rng(0)
    fields, pushed = play(rng, 150, n_envs, end_rate, start), 0
    buffer = cls(steps_held * n_envs, STACKS, (), n_envs=n_envs, frame_stack=DEPTH, handle=new_handle())
    while pushed < 150 * n_envs:
        n = n_envs * rng.choice([1, 2, 5, 45], p=[0.6, 0.2, 0.17, 0.03])
        buffer.push_batch(*(x[pushed : pushed + n] for x in fields))
        pushed += n
        assert_exact(buffer, fields, n_envs)


def test_unflagged_resets_and_stacks_that_jump_come_back_exactly(new_handle):
    fields = play(np.random.default_rng(0), 60, 1, 0.2, "repeat")
    fields[4][:], fields[3][30:] = False, np.roll(fields[3], -2, axis=0)[30:]
    buffer = UniformReplayBuffer(20, STACKS, (), frame_stack=DEPTH, handle=new_handle())
    for step in zip(*fields, strict=True):
        buffer.push(*step)
        assert_exact(buffer, fields, 1)


@pytest.mark.parametrize("saved_at", [0, 5, 70])
def test_state_survives_growth_wrapping_and_clearing(new_handle, saved_at):
    fields = play(np.random.default_rng(0), 100, 2, 0.3, "zeros")
    saved, loaded = (UniformReplayBuffer(24, STACKS, (), n_envs=2, frame_stack=3, handle=new_handle()) for _ in "ab")
    loaded.push_batch(*play(np.random.default_rng(1), 50, 2, 1, "any"))
    for t in range(100):
        if t == saved_at:
            loaded.load_state_dict(saved.state_dict())
        if t == 90:
            loaded.clear()
        buffer = saved if t < saved_at else loaded
        buffer.push_batch(*(x[2 * t : 2 * t + 2] for x in fields))
        assert_exact(buffer, fields, 2)


def test_each_part_of_a_dict_is_stacked(new_handle):
    obs, action, reward, next_obs, ended = play(np.random.default_rng(0), 30, 1, 0.2, "repeat")
    space = spaces.Dict(image=STACKS, speed=spaces.Box(0, 1, (DEPTH,), np.float64))
    buffer = UniformReplayBuffer(10, space, (), frame_stack=DEPTH, handle=new_handle())
    both = [{"image": x, "speed": x[:, :, 0, 0] / 255} for x in (obs, next_obs)]
    buffer.push_batch(both[0], action, reward, both[1], ended)
    batch = buffer.sample(10)
    for found, pushed in zip((batch.obs, batch.next_obs), both, strict=True):
        for key in pushed:
            np.testing.assert_array_equal(host(found[key]), pushed[key][host(batch.reward).astype(int)], strict=True)


def test_each_frame_is_stored_once(new_handle):
    space = spaces.Box(0, 255, (4, 32, 32), np.uint8)
    fields = play(np.random.default_rng(0), 4000, 1, 0.01, "repeat", space.shape)
    buffer = UniformReplayBuffer(1000, space, (), frame_stack=4, handle=new_handle())
    for start in range(0, 4000, 10):
        buffer.push_batch(*(x[start : start + 10] for x in fields))
    assert stored_bytes(buffer) < 1.2 * 1000 * 32 * 32
    assert_exact(buffer, fields, 1)


def test_a_million_atari_stacks_take_about_seven_gigabytes():
    with pytest.raises(InvalidHyperparameter) as refusal:
        UniformReplayBuffer(1e12, spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(6), frame_stack=4)
    n_bytes = int(re.search(r"([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    assert 7.0e9 < n_bytes / 1e6 < 7.4e9


def test_frames_must_lie_on_the_first_axis():
    with pytest.raises(DimensionMismatch, match=r"needs 4 frames on axis 0, got shape \(84, 84, 4\)"):
        UniformReplayBuffer(10, (84, 84, 4), (), frame_stack=4)
