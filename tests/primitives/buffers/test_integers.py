"""An integer is stored exactly or refused, by every way into every buffer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import InvalidHyperparameter, JaxReplay, RlHandle, RolloutBuffer, UniformReplayBuffer
from canter.primitives.buffers import fields
from tests.kernels.cuda.devices import KERNEL_DEVICES, kernel_device
from tests.primitives.buffers.replay_helpers import host

# The storage, an integer at its edge, and one past that.
EDGES = [
    (np.uint8, 255, 256),
    (np.uint8, 0, -1),
    (np.int32, 2**31 - 1, 2**31),
    (np.uint64, 0, -1),
    (np.float32, 2**24, 2**24 + 1),
    (np.float64, 2**53, 2**53 + 1),
    (np.float16, 2048, 70_000),
    (np.bool_, 1, 2),
]


def push(space, handle, x):
    buffer = UniformReplayBuffer(2, 1, space, handle=handle)
    buffer.push(np.float32([0]), x[0], 0.0, np.float32([0]), False)
    return buffer.sample(1).action


def push_batch(space, handle, x):
    buffer = UniformReplayBuffer(2, space, (), handle=handle)
    buffer.push_batch(x, [0], [0], x, [False])
    return buffer.sample(1).next_obs


def append(space, handle, x):
    rollout = RolloutBuffer(1, 1, space, (), handle=handle)
    rollout.append(obs=x, **dict.fromkeys(("action", "reward", "value", "next_value", "log_prob", "terminated"), (0,)))
    return rollout.batch.obs


@pytest.mark.parametrize("store", [push, push_batch, append])
@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_an_integer_is_kept_exactly_or_refused(new_handle, store, container):
    for dtype, edge, past in EDGES:
        space = spaces.Box(0, 1, (), dtype)
        assert host(store(space, new_handle(), container([edge]))).item() == edge
        if new_handle().device == "cpu" or np.dtype(dtype).kind != "f":
            with pytest.raises(InvalidHyperparameter, match=f"cannot hold {past}"):
                store(space, new_handle(), container([past]))


def test_floats_and_rewards_are_rounded_as_ever():
    buffer = UniformReplayBuffer(1, 1, ())
    buffer.push([0.1], 2.0**24 + 1, 2**24 + 1, [0.1], False)
    batch = buffer.sample(1)
    assert (batch.obs.item(), batch.action.item(), batch.reward.item()) == (np.float32(0.1), 2**24, 2**24)


def test_wider_integers_are_read_back_from_a_device(monkeypatch):
    monkeypatch.setattr(fields, "is_readable", lambda _: False)
    space, handle = spaces.Box(0, 255, (), np.uint8), RlHandle(backend="torch")
    assert push_batch(space, handle, torch.tensor([255])).item() == 255
    with pytest.raises(InvalidHyperparameter, match="cannot hold 256"):
        push_batch(space, handle, torch.tensor([256]))


@pytest.mark.parametrize("kind", KERNEL_DEVICES)
def test_the_rollouts_kernel_wraps_no_integer(kind):
    with kernel_device(kind) as device:
        rollout = RolloutBuffer(
            2, 1, spaces.Box(0, 255, (), np.uint8), (), handle=RlHandle(device.name, backend="torch")
        )
        step = dict.fromkeys(
            ("action", "reward", "value", "next_value", "log_prob", "terminated"), device.tensor([0.0])
        )
        rollout.append(obs=device.tensor([255]), **step)
        with pytest.raises(InvalidHyperparameter, match="cannot hold 256"):
            rollout.append(obs=device.tensor([256]), **step)
        assert device.launches == ["rollout_append"]
    assert rollout.batch.obs.tolist() == [[255], [0]]


def test_jax_replay_refuses_what_it_would_wrap_or_cannot_check():
    replay = JaxReplay(1, prioritized=True)
    for dtype, edge, past in (EDGES[0], EDGES[2], EDGES[4]):
        state = replay.init(dtype(0))
        assert replay.sample(replay.add(state, np.array([[edge]])), jax.random.key(0), 1).steps.item() == edge
        with pytest.raises(InvalidHyperparameter, match=f"cannot hold {past}"):
            replay.add(state, np.array([[past]]))
    with pytest.raises(InvalidHyperparameter, match="Cast it to uint8"):
        jax.jit(replay.add)(replay.init(np.uint8(0)), jnp.int32([[256]]))
    state = jax.jit(replay.add)(replay.init(0), jnp.uint8([[255]]))
    with pytest.raises(InvalidHyperparameter, match=f"cannot hold {2**32}"):
        replay.update_priorities(state, np.array([2**32]), np.ones(1))
