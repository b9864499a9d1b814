import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.utils._python_dispatch import TorchDispatchMode

from canter import (
    DimensionMismatch,
    InsufficientTransitions,
    InvalidHyperparameter,
    NonFiniteError,
    PrioritizedReplayBuffer,
    RlHandle,
    UniformReplayBuffer,
)
from canter.primitives.buffers import prioritized
from canter.primitives.buffers.fields import Backend
from canter.primitives.buffers.sum_tree import sum_tree_for
from tests.primitives.buffers.replay_helpers import assert_same_state, drawn, host, numbered, push_numbered


def with_priorities(handle, priorities, capacity=None, **options):
    options = {"alpha": 1, "beta": 1, "eps": 0} | options
    buffer = PrioritizedReplayBuffer(capacity or len(priorities), 3, 2, handle=handle, **options)
    buffer.push_batch(*numbered(0, len(priorities)))
    buffer.update_priorities(np.arange(len(priorities)), priorities)
    return buffer


def masses(buffer):
    return host(buffer.state_dict()["masses"])


def test_frequencies_follow_priorities_and_weights_undo_them(new_handle):
    buffer = with_priorities(new_handle(), [0, 1, -3, 0])
    for _ in range(20):
        batch = buffer.sample(4)
        assert batch.indices.tolist() == batch.reward.tolist() == [1, 2, 2, 2]
        np.testing.assert_allclose(host(batch.weights), np.float32([1, 1 / 3, 1 / 3, 1 / 3]), rtol=1e-6, strict=True)
    buffer.beta = 0.5
    np.testing.assert_allclose(host(buffer.sample(4).weights)[1], 3**-0.5, rtol=1e-6)
    alone = np.mean([buffer.sample(1).indices.item() == 2 for _ in range(1000)])
    assert alone == pytest.approx(0.75, abs=0.06)


def test_a_large_buffer_is_drawn_by_strata_with_the_textbook_weights(new_handle):
    errors = np.random.default_rng(0).normal(size=20_001) ** 3
    buffer = with_priorities(new_handle(), errors, 30_000, alpha=0.6, beta=0.4, eps=0.01)
    probabilities = (abs(errors) + 0.01) ** 0.6 / ((abs(errors) + 0.01) ** 0.6).sum()
    batch, ends = buffer.sample(500), probabilities.cumsum()
    indices, strata = host(batch.indices), np.arange(500) / 500
    assert (ends[indices] > strata - 1e-6).all()
    assert (ends[indices] - probabilities[indices] < strata + 1 / 500 + 1e-6).all()
    weights = (len(errors) * probabilities[indices]) ** -0.4
    np.testing.assert_allclose(host(batch.weights), weights / weights.max(), rtol=1e-5)


def test_a_new_step_gets_the_largest_priority_so_far(new_handle):
    buffer = with_priorities(new_handle(), [2.5, 0.25], 3, alpha=0.5)
    buffer.update_priorities([0], [0.04])
    np.testing.assert_allclose(masses(push_numbered(buffer, 2, 3)), [0.2, 0.5, 1.5811], atol=1e-4)
    push_numbered(buffer, 3, 4).update_priorities([1], [9])
    np.testing.assert_allclose(masses(buffer), [1.5811, 3, 1.5811], atol=1e-4)
    buffer.clear()
    assert masses(push_numbered(buffer, 0, 1)).tolist() == [1]


def test_a_window_has_its_first_steps_priority_and_leaves_the_others_alone(new_handle):
    buffer = with_priorities(new_handle(), [1, 0, 3, 50])
    batch = buffer.sample(4, window=2)
    assert batch.reward.tolist() == [[0, 2, 2, 2], [1, 3, 3, 3]]
    assert batch.indices.tolist() == [0, 2, 2, 2]
    assert masses(buffer).tolist() == [1, 0, 3, 50]


@pytest.mark.parametrize("backend", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("indices", "errors", "error"),
    [
        ([0, 1], [5, np.nan], NonFiniteError),
        ([0, 1], [5, -np.inf], NonFiniteError),
        ([0, 1], [5, 1e200], NonFiniteError),
        ([0, 3], [5, 5], InvalidHyperparameter),
        ([0, -1], [5, 5], InvalidHyperparameter),
        ([0, 0.5], [5, 5], InvalidHyperparameter),
        ([0, 1], [[5], [5]], DimensionMismatch),
        ([0, 1], [5], DimensionMismatch),
        ([[0, 1]], [[5, 5]], DimensionMismatch),
    ],
)
def test_a_bad_update_is_refused_whole(backend, indices, errors, error):
    buffer = with_priorities(RlHandle(backend=backend), [1, 2, 3], 8)
    before = buffer.state_dict()
    with pytest.raises(error):
        buffer.update_priorities(indices, errors)
    assert_same_state(buffer.state_dict(), before)


def test_where_values_cannot_be_read_bad_entries_are_skipped(new_handle, monkeypatch):
    buffer = with_priorities(new_handle(), [1, 2, 3, 4], 8)
    monkeypatch.setattr(prioritized, "is_readable", lambda _: False)
    buffer.update_priorities([1, 2, 3, 5, 99, -1], [np.nan, 7, np.inf, 9, 9, 9])
    assert masses(buffer).tolist() == [1, 2, 7, 4]
    assert set(drawn(buffer, "indices", times=50)) == {0, 1, 2, 3}
    assert masses(push_numbered(buffer, 4, 5))[-1] == 7


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_nothing_is_drawn_without_priority(backend):
    buffer = with_priorities(RlHandle(backend=backend), [0, 0, 1])
    with pytest.raises(InsufficientTransitions, match="priority 0"):
        buffer.sample(1, window=2)
    assert buffer.sample(2).indices.tolist() == [2, 2]


@pytest.mark.parametrize(
    "options", [{"alpha": -1}, {"beta": 1.5}, {"eps": -1e-6}, {"alpha": np.nan}, {"handle": "cpu"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InvalidHyperparameter, match=next(iter(options))):
        PrioritizedReplayBuffer(4, 3, 2, **options)


def test_state_carries_priorities_and_beta(new_handle):
    state = with_priorities(new_handle(), [0, 1, 3, 0], 5, beta=0.5).state_dict()
    buffer = with_priorities(new_handle(), [9] * 5)
    with pytest.raises(InvalidHyperparameter, match="masses"):
        buffer.load_state_dict(state | {"masses": [0, np.nan, 3, 0]})
    buffer.load_state_dict(state)
    assert buffer.beta == 0.5
    assert buffer.sample(4).indices.tolist() == [1, 2, 2, 2]
    assert masses(push_numbered(buffer, 4, 5)).tolist() == [0, 1, 3, 0, 3]


def tree_of(handle, n_leaves):
    backend = Backend(handle)
    tree = sum_tree_for(backend, n_leaves)
    put = (lambda x: torch.as_tensor(x, device=handle.device)) if backend.is_torch else np.asarray
    return tree, put


def test_a_huge_mass_leaves_no_trace_in_the_tree(new_handle):
    tree, put = tree_of(new_handle(), 2)
    for first in (1, 1e8, 1e30, 1):
        tree.set(put(np.int64([0, 1])), put(np.float32([first, 1])))
    assert float(tree.total) == 2


def test_the_tree_does_not_drift_under_repeated_indices(new_handle):
    (tree, put), rng = tree_of(new_handle(), 20_000), np.random.default_rng(0)
    for _ in range(1000):
        tree.set(put(rng.integers(50, size=100) * 399), put(np.float32(10 ** rng.uniform(-6, 8, 100))))
    assert float(tree.total) == pytest.approx(host(tree.masses).sum(dtype=np.float64), rel=1e-12)
    tree.set(put(np.arange(50) * 399), put(np.ones(50, np.float32)))
    assert float(tree.total) == 50
    assert tree.find(put(np.array([0.0, 0.51, 1.0]))).tolist() == [0, 25 * 399, 49 * 399]


@pytest.fixture
def meta_handle():
    """Tensors on the meta device hold no values, so any read-back raises."""
    handle = RlHandle(backend="torch")
    handle.device = "meta"
    return handle


def meta_steps(n, obs_shape):
    obs, flags = torch.empty((n, *obs_shape), device="meta"), torch.empty(n, dtype=torch.bool, device="meta")
    return obs, torch.empty(n, dtype=torch.int64, device="meta"), torch.empty(n, device="meta"), obs, flags, flags


@pytest.mark.parametrize("cls", [UniformReplayBuffer, PrioritizedReplayBuffer])
def test_on_a_device_nothing_is_read_back(meta_handle, cls):
    buffer, steps = cls(20_000, 3, spaces.Discrete(2), handle=meta_handle), meta_steps(15_000, (3,))
    buffer.push_batch(*steps)
    buffer.push_batch(*steps, discount=steps[2])
    buffer.push(*(x[0] for x in steps), discount=steps[2][0])
    buffer.truncate_episodes()
    assert buffer.sample(8, window=4).obs.shape == (4, 8, 3)
    batch = buffer.sample(8)
    if cls is PrioritizedReplayBuffer:
        buffer.update_priorities(batch.indices, batch.reward * batch.weights)
    assert all(x.is_meta for x in vars(batch).values())


def test_frame_stacks_read_back_one_counter_now_and_then(meta_handle):
    class Counter(TorchDispatchMode):
        reads = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._local_scalar_dense.default:
                self.reads += 1
                return 100
            return function(*args, **kwargs or {})

    buffer = PrioritizedReplayBuffer(10_000, (4, 2), spaces.Discrete(2), frame_stack=4, handle=meta_handle)
    with Counter() as counter:
        for _ in range(10):
            buffer.push_batch(*meta_steps(2, (4, 2)))
        assert buffer.sample(4, window=2).next_obs.shape == (2, 4, 4, 2)
    assert counter.reads == 1
