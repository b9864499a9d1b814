"""A priority update may arrive after other steps have been pushed, and other batches drawn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import InvalidHyperparameter, JaxReplay, NStepBuffer, PrioritizedReplayBuffer
from canter.primitives.buffers import prioritized
from tests.primitives.buffers.replay_helpers import host, numbered, push_numbered

PLAIN = {"alpha": 1, "eps": 0}


def masses(buffer):
    return host(buffer.state_dict()["masses"]).tolist()


@pytest.mark.parametrize("readable", [True, False])
@pytest.mark.parametrize("options", [{}, {"n_envs": 2}, {"frame_stack": 3}])
def test_only_steps_that_are_still_held_take_their_priority(new_handle, monkeypatch, options, readable):
    """Against a dict from each step's number to its priority, with batches answered late and out of order."""
    if not readable:
        monkeypatch.setattr(prioritized, "is_readable", lambda _: False)
    buffer, rng = PrioritizedReplayBuffer(8, 3, 2, handle=new_handle(), **PLAIN, **options), np.random.default_rng(0)
    truth, largest, waiting, n_late = {}, 1, [], 0
    for pushed in range(4, 100, 4):
        buffer.push_batch(*numbered(pushed - 4, pushed))
        truth = {step: truth.get(step, largest) for step in range(max(0, pushed - 8), pushed)}
        waiting += [buffer.sample(4), buffer.sample(4, window=2)]
        while len(waiting) > 2:
            batch = waiting.pop(rng.integers(len(waiting)))
            steps = host(batch.reward).reshape(-1, 4)[0].astype(int).tolist()
            # A replaced step's error would raise the largest priority too.
            errors = [pushed + step % 3 if step in truth else 1e6 for step in steps]
            buffer.update_priorities(host(batch.indices).tolist(), errors)
            truth |= {step: error for step, error in zip(steps, errors, strict=True) if step in truth}
            largest, n_late = max(largest, *truth.values()), n_late + errors.count(1e6)
        assert masses(buffer) == [truth[step] for step in sorted(truth, key=lambda step: step % 8)]
    assert n_late > 20


@pytest.mark.parametrize("readable", [True, False])
def test_a_step_and_its_replacement_in_one_update(new_handle, monkeypatch, readable):
    buffer = push_numbered(PrioritizedReplayBuffer(1, 3, 2, handle=new_handle(), **PLAIN), 0, 1)
    old, new = buffer.sample(1).indices.item(), push_numbered(buffer, 1, 2).sample(1).indices.item()
    if not readable:
        monkeypatch.setattr(prioritized, "is_readable", lambda _: False)
    buffer.update_priorities([old, new, old], [9, 5, 9])
    assert masses(buffer) == [5]


def test_n_step_transitions_are_not_given_the_errors_of_those_they_replaced():
    buffer, n_step = PrioritizedReplayBuffer(4, 3, 2, **PLAIN), NStepBuffer(2)
    for t, step in enumerate(zip(*numbered(0, 6)[:4], strict=True)):
        for transition in n_step.push(*step, False):
            buffer.push_transition(transition)
        if t == 4:
            batch = buffer.sample(4)
    buffer.update_priorities(batch.indices, [0.5] * 4)
    assert masses(buffer) == [1, 0.5, 0.5, 0.5]


def test_indices_outlast_a_save_but_not_a_clear(new_handle):
    buffer, loaded = (PrioritizedReplayBuffer(4, 3, 2, handle=new_handle(), **PLAIN) for _ in range(2))
    before = push_numbered(buffer, 0, 3).sample(3).indices
    buffer.clear()
    after = push_numbered(buffer, 0, 2).sample(2).indices
    loaded.load_state_dict(buffer.state_dict())
    for one in (buffer, loaded):
        one.update_priorities(after, [2, 3])
        one.update_priorities(before, [9, 9, 9])
        assert masses(one) == [2, 3]
    with pytest.raises(InvalidHyperparameter, match="cleared"):
        loaded.load_state_dict(buffer.state_dict() | {"cleared": 3})


@pytest.mark.parametrize("laps", [0, 5, 2**30 // 6 - 1], ids=["first", "later", "where indices start again"])
@pytest.mark.parametrize("compiled", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_jax_replay_leaves_a_replacement_alone(laps, compiled):
    replay = JaxReplay(6, n_envs=2, prioritized=True, **PLAIN)
    add, sample = jax.jit(replay.add), jax.jit(replay.sample, static_argnums=2)
    update = jax.jit(replay.update_priorities) if compiled else replay.update_priorities
    state = replay.init(0.0)._replace(cursor=jnp.int32(3 * laps))
    state = add(state, np.float32([[1, 2], [3, 4], [5, 6]]))
    early = sample(state, jax.random.key(0), 6)
    state = add(state, np.float32([[7, 8]]))
    late = sample(state, jax.random.key(0), 6)
    assert (early.indices % 6).tolist() == (late.indices % 6).tolist() == [0, 1, 2, 3, 4, 5]
    state = update(state, late.indices, late.steps / 8)
    state = update(state, early.indices, jnp.float32([9, 9, 2, 2, 2, 2]))
    assert state.tree[0][0, :6].tolist() == [7 / 8, 1, 2, 2, 2, 2]
    assert state.max_priority == 2
