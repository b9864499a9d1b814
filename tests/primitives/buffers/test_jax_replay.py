import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import DimensionMismatch, InsufficientTransitions, InvalidHyperparameter, JaxReplay, NonFiniteError
from canter.primitives.buffers import jax_sum_tree as sum_tree
from canter.primitives.estimators import n_step_return

KEY = jax.random.key(0)
either_kind = pytest.mark.parametrize("prioritized", [False, True])


def holding(replay, values, chunk=1):
    """The state after adding `values`, `[time, env]`, under jit."""
    values, state, add = np.float32(values), replay.init(np.float32(0)), jax.jit(replay.add)
    for start in range(0, len(values), chunk):
        state = add(state, values[start : start + chunk])
    return state


def sample(replay, state, size, **options):
    return jax.jit(functools.partial(replay.sample, batch_size=size, **options))(state, KEY)


def masses(state, n):
    return np.asarray(state.tree[0]).ravel()[:n]


@either_kind
@pytest.mark.parametrize("chunk", [1, 5])
def test_windows_never_cross_the_write_position(prioritized, chunk):
    replay = JaxReplay(5, window=3, prioritized=prioritized)
    state = holding(replay, np.arange(7)[:, None], chunk)
    assert replay.size(state) == 5
    assert set(map(tuple, sample(replay, state, 100).steps.T.tolist())) == {(2, 3, 4), (3, 4, 5), (4, 5, 6)}


@either_kind
@pytest.mark.parametrize("added", [3, 7])
def test_sums_never_mix_envs(prioritized, added):
    replay = JaxReplay(9, n_envs=2, window=2, prioritized=prioritized)
    rewards = sample(replay, holding(replay, [[1, 100]] * added), 100).steps
    assert set(n_step_return(rewards, rewards < 0, 1.0)[0].tolist()) == {2, 200}


def test_sums_stop_at_an_episodes_end():
    replay = JaxReplay(3, window=3)
    for ended, expected in (([0, 0, 0], (3, 0.125, 2)), ([0, 1, 0], (2, 0.25, 1))):
        steps = np.float32([[1], [2], [4]]), np.bool_(ended)[:, None]
        state = jax.jit(replay.add)(replay.init((np.float32(0), False)), steps)
        assert tuple(x.item() for x in n_step_return(*sample(replay, state, 1).steps, 0.5)) == expected


def test_any_pytree_comes_back_bit_for_bit():
    rng = np.random.default_rng(0)
    steps = {
        "index": np.arange(6, dtype=np.int32),
        "image": rng.integers(256, size=(6, 2, 3), dtype=np.uint8),
        "parts": (np.float16(rng.normal(size=(6, 2))), rng.random(6) < 0.5, np.float32([np.nan, np.inf, 0, 1, 2, 3])),
    }
    replay = JaxReplay(8)
    state = replay.init(jax.tree.map(lambda x: x[0], steps))
    found = sample(replay, jax.jit(replay.add)(state, jax.tree.map(lambda x: x[:, None], steps)), 50)
    assert set(found.indices.tolist()) == set(range(6)) and (found.weights == 1).all()
    for x, y in zip(jax.tree.leaves(found.steps), jax.tree.leaves(steps), strict=True):
        np.testing.assert_array_equal(np.asarray(x), y[np.asarray(found.steps["index"])], strict=True)


def test_frequencies_follow_priorities_and_weights_undo_them():
    replay = JaxReplay(4, prioritized=True, alpha=1, eps=0)
    state = jax.jit(replay.update_priorities)(
        holding(replay, np.arange(4)[:, None]), jnp.arange(4), jnp.array([0, 1, -3, 0])
    )
    found = sample(replay, state, 400, beta=1)
    np.testing.assert_allclose(np.bincount(found.indices, minlength=4) / 400, [0, 0.25, 0.75, 0], atol=0.003)
    np.testing.assert_allclose(found.weights, np.where(found.steps == 1, 1, 1 / 3), rtol=1e-6)


def test_a_new_step_gets_the_largest_priority_and_nan_is_refused():
    replay = JaxReplay(4, prioritized=True, alpha=0.5, eps=0)
    state, errors = holding(replay, [[0], [1]]), jnp.array([2.5, jnp.nan])
    if jax.default_backend() == "cpu":
        with pytest.raises(NonFiniteError):
            replay.update_priorities(state, jnp.arange(2), errors)
    state = jax.jit(replay.update_priorities)(state, jnp.arange(2), errors)
    np.testing.assert_allclose(
        masses(jax.jit(replay.add)(state, jnp.zeros((1, 1))), 4), [1.5811, 1, 1.5811, 0], atol=1e-4
    )


def test_an_index_that_starts_no_window_gets_no_mass():
    replay = JaxReplay(8, window=2, prioritized=True, alpha=1, eps=0)
    state = holding(replay, np.arange(3)[:, None])
    state = jax.jit(replay.update_priorities)(state, jnp.array([0, 2, 5, 8, 9, -8]), jnp.array([3.0, 9, 9, 9, 9, 9]))
    assert masses(state, 16).tolist() == [3, 1] + [0] * 14
    assert state.max_priority == 3


def test_a_huge_mass_leaves_no_trace_in_the_tree():
    tree = sum_tree.empty_tree(2)
    for first in (1.0, 1e8, 1.0):
        tree = sum_tree.set_masses(tree, jnp.arange(2), jnp.array([first, 1.0]))
    assert sum_tree.total_mass(tree) == 2


def test_the_tree_does_not_drift_in_float32():
    rng = np.random.default_rng(0)
    updates = np.int32(rng.integers(50, size=(100_000, 4)) * 99), np.float32(10 ** rng.uniform(-6, 8, (100_000, 4)))
    tree, _ = jax.lax.scan(lambda tree, x: (sum_tree.set_masses(tree, *x), None), sum_tree.empty_tree(5000), updates)
    assert float(sum_tree.total_mass(tree)) == pytest.approx(np.asarray(tree[0], np.float64).sum(), rel=1e-6)
    tree = jax.jit(sum_tree.set_masses)(tree, jnp.arange(50) * 99, jnp.ones(50))
    assert sum_tree.total_mass(tree) == 50
    assert jax.jit(sum_tree.find_leaves)(tree, jnp.array([0, 25.5, 50]))[0].tolist() == [0, 25 * 99, 49 * 99]


@either_kind
def test_adding_to_a_donated_state_is_in_place(prioritized):
    replay = JaxReplay(1e6, prioritized=prioritized)
    state = jax.eval_shape(replay.init, np.zeros(4, np.float32))
    memory = jax.jit(replay.add, donate_argnums=0).lower(state, jnp.zeros((1, 1, 4))).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 16e6 and memory.temp_size_in_bytes < 1e5


def test_misuse_is_refused():
    replay = JaxReplay(8, n_envs=2, window=2, prioritized=True)
    state = replay.init(np.zeros(3, np.float32))
    assert not replay.can_sample(state)
    if jax.default_backend() == "cpu":
        with pytest.raises(InsufficientTransitions):
            replay.sample(state, KEY, 1)
    for steps in (
        np.zeros((1, 2, 1)),
        np.zeros((1, 1, 3)),
        np.zeros((5, 2, 3)),
        np.zeros(3),
        {"x": np.zeros((1, 2, 3))},
    ):
        with pytest.raises(DimensionMismatch):
            replay.add(state, steps)
    for indices, errors in (((2,), (2, 1)), ((2, 1), (2, 1))):
        with pytest.raises(DimensionMismatch):
            replay.update_priorities(state, np.zeros(indices, int), np.zeros(errors))
    with pytest.raises(InvalidHyperparameter, match="16,000,000,000,000 bytes"):
        JaxReplay(1e12).init(np.zeros(4, np.float32))
    with pytest.raises(InvalidHyperparameter, match="capacity"):
        JaxReplay(3, n_envs=2, window=2)


@pytest.mark.parametrize("index", [-1, -100, 100, 200, 2**31 - 1])
def test_an_index_out_of_range_stays_out_of_the_tree(index):
    replay = JaxReplay(100, prioritized=True, alpha=1, eps=0)
    state, indices = holding(replay, np.zeros((100, 1)), 100), jnp.array([0, 99, index])
    with jax.numpy_rank_promotion("raise"):
        updated = jax.jit(replay.update_priorities)(state, indices, jnp.array([2.0, 2, 9]))
    assert [level.sum() for level in updated.tree] == [102, 102] and updated.max_priority == 2
    if jax.default_backend() == "cpu":
        with pytest.raises(InvalidHyperparameter, match=r"\[0, 100\)"):
            replay.update_priorities(state, indices, jnp.ones(3))


def test_floats_are_not_truncated():
    replay = JaxReplay(4, prioritized=True)
    state = replay.init({"r": 0})
    for add in (replay.add, jax.jit(replay.add)):
        with pytest.raises(InvalidHyperparameter, match=r"steps\['r'\] is stored as int32"):
            add(state, {"r": jnp.full((1, 1), 0.7)})
    state = replay.add(state, {"r": np.full((1, 1), 2.0)})
    assert replay.sample(state, KEY, 1).steps["r"] == 2
    with pytest.raises(InvalidHyperparameter, match="indices"):
        replay.update_priorities(state, jnp.array([0.7]), jnp.ones(1))
