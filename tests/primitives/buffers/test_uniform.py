"""What uniform and prioritized replay have in common, tested on both."""

import copy
import itertools
import pickle
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import scipy.stats
import torch
from gymnasium import spaces

from canter import (
    DimensionMismatch,
    InsufficientTransitions,
    InvalidHyperparameter,
    PrioritizedReplayBuffer,
    RlHandle,
    UniformReplayBuffer,
)
from tests.primitives.buffers.replay_helpers import (
    assert_numbered,
    assert_same_state,
    drawn,
    host,
    numbered,
    push_numbered,
    stored_bytes,
)

CLASSES = [UniformReplayBuffer, PrioritizedReplayBuffer]
NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


@pytest.fixture(params=CLASSES, ids=["uniform", "prioritized"])
def make(request, new_handle):
    def make(capacity, obs=3, action=2, seed=0, **options):
        return request.param(capacity, obs, action, handle=new_handle(seed=seed), **options)

    return make


def test_keeps_the_latest_steps_whole_and_draws_them_evenly(make):
    buffer = push_numbered(make(10), 0, 7)
    assert (len(buffer), buffer.capacity, buffer.is_full) == (7, 10, False)
    assert set(drawn(buffer, times=40)) == set(range(7))
    push_numbered(buffer, 7, 23)
    assert (len(buffer), buffer.is_full) == (10, True)
    steps, counts = np.unique(drawn(buffer), return_counts=True)
    assert steps.tolist() == list(range(13, 23))
    assert scipy.stats.chisquare(counts).pvalue > 1e-4
    for size in (1, 7):
        batch = buffer.sample(size)
        assert len(batch) == size
        assert_numbered(batch)


@pytest.mark.parametrize("cuts", [(0, 4, 4, 9, 17), (0, 1, 17), (0, 17)])
def test_push_batch_wraps_and_overflows_as_single_pushes_do(make, cuts):
    buffer = make(6)
    for start, stop in itertools.pairwise(cuts):
        buffer.push_batch(*numbered(start, stop))
    batch = buffer.sample(6, window=6)
    assert host(batch.reward).T.tolist() == [list(range(11, 17))] * 6
    assert_numbered(batch)


def test_windows_never_cross_the_write_position(make):
    buffer = push_numbered(make(5), 0, 7)
    assert set(map(tuple, drawn(buffer, window=3, times=40).T)) == {(2, 3, 4), (3, 4, 5), (4, 5, 6)}
    assert buffer.sample(4, window=1).obs.shape == (1, 4, 3)
    assert len(buffer.sample(4, window=3)) == 4


@pytest.mark.parametrize("pushed", [9, 21])
def test_a_window_stays_with_one_env_and_keeps_its_end_flags(make, pushed):
    buffer = make(13, n_envs=3)
    for start in range(0, pushed, 3):
        buffer.push_batch(*numbered(start, start + 3))
    assert buffer.capacity == 12
    windows = set(map(tuple, drawn(buffer, window=2, times=50).T))
    assert windows == {(t, t + 3) for t in range(max(0, pushed - 12), pushed - 3)}
    assert_numbered(buffer.sample(8, window=2))


def test_truncate_episodes_flags_a_reset_in_mid_episode(make):
    buffer = make(4, (), (), n_envs=2)
    buffer.truncate_episodes()
    buffer.push_batch([0, 0], [0, 0], [1, 100], [1, 1], [False, True])
    buffer.truncate_episodes()
    buffer.push_batch([0, 0], [0, 0], [1, 100], [1, 1], [False, False])
    batches = [buffer.sample(4, window=2) for _ in range(10)]
    found = {(b.reward[0, i].item(), *b.truncated[:, i].tolist()) for b in batches for i in range(4)}
    assert found == {(1, True, False), (100, False, False)}


def test_discount_defaults_to_gamma(make):
    buffer = make(8, (), (), gamma=0.5)
    buffer.push(0, 0, 0, 0, False)
    buffer.push(0, 0, 0, 0, False, discount=0.25)
    buffer.push_batch(*[[0, 0]] * 5, discount=[0.125, 1])
    buffer.push_batch(*[[0, 0]] * 5, discount=np.array(0.75))
    buffer.push_batch(*[[0]] * 5)
    assert buffer.sample(1, window=7).discount[:, 0].tolist() == [0.5, 0.25, 0.125, 1, 0.75, 0.75, 0.5]


def test_spaces_keep_their_nesting_and_dtypes(make):
    parts = spaces.Tuple([spaces.Discrete(4, start=-2), spaces.MultiBinary(3), spaces.Box(0, 1, (1,), np.float16)])
    space = spaces.Dict(
        z=spaces.Box(0, 255, (3, 3), np.uint8), a=spaces.Box(-1, 1, (2,), np.float64), parts=parts, seed=0
    )
    buffer, observations = make(9, space, spaces.MultiDiscrete([9, 9])), [space.sample() for _ in range(6)]
    for t in range(5):
        buffer.push(dict(reversed(observations[t].items())), [t, 1], t, observations[t + 1], False)
    for size in (1, 5):
        batch = buffer.sample(size)
        assert host(batch.action).dtype == np.int64
        for i, t in enumerate(batch.action[:, 0].tolist()):
            for found, pushed in ((batch.obs, observations[t]), (batch.next_obs, observations[t + 1])):
                pairs = [(found["z"], pushed["z"]), (found["a"], pushed["a"])]
                for x, y in [*pairs, *zip(found["parts"], pushed["parts"], strict=True)]:
                    np.testing.assert_array_equal(host(x)[i], y, strict=True)
    with pytest.raises(DimensionMismatch, match="needs the keys"):
        buffer.push({"a": np.zeros(2)}, [0, 0], 0, observations[0], False)
    with pytest.raises(DimensionMismatch, match=r"next_obs.z has shape \(3,\)"):
        buffer.push(observations[0], [0, 0], 0, observations[0] | {"z": np.zeros(3)}, False)


def read_only(x):
    x = np.array(x)
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.float16),
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.tolist(),
        np.asfortranarray,
        read_only,
        jnp.asarray,
        lambda x: jnp.asarray(x, jnp.bfloat16),
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
        lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True),
        lambda x: torch.tensor(np.stack([x, x], -1))[..., 0],
    ],
)
def test_takes_any_dtype_layout_and_framework(make, convert):
    buffer = make(9)
    buffer.push_batch(*map(convert, numbered(0, 4)))
    buffer.push_batch(*map(convert, numbered(4, 5)))
    for step in zip(*map(convert, numbered(5, 9)), strict=True):
        buffer.push(*step)
    batch = buffer.sample(2, window=9)
    assert batch.reward[:, 0].tolist() == list(range(9))
    assert not getattr(batch.obs, "requires_grad", False)
    assert_numbered(batch)


def test_neither_inputs_nor_samples_share_memory_with_the_buffer(make):
    buffer, fields = make(4), numbered(0, 4)
    buffer.push_batch(*fields)
    fields[0][:] = -1
    batch = buffer.sample(4)
    assert host(batch.obs).flags.c_contiguous and host(batch.obs).flags.aligned
    batch.obs[:] = -1
    assert_numbered(buffer.sample(4, window=4))


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", [*NAMES, "discount"])
def test_a_stray_axis_is_refused_and_changes_nothing(make, name, batched):
    buffer = push_numbered(make(4), 0, 6)
    before = buffer.state_dict()
    fields = dict(zip(NAMES, numbered(7, 10), strict=True), discount=np.full(3, 0.5))
    fields = fields if batched else {key: x[0] for key, x in fields.items()}
    with pytest.raises(DimensionMismatch, match=f"^{name} has shape"):
        (buffer.push_batch if batched else buffer.push)(**fields | {name: fields[name][..., None]})
    assert_same_state(buffer.state_dict(), before)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"obs": [0.5, 0.25]}, "obs is stored as uint8, which cannot hold 0.5"),
        ({"next_obs": [0, 256]}, "cannot hold 256"),
        ({"action": 1.5}, "action is stored as int64"),
        ({"action": torch.tensor(1.5)}, "action is stored as int64"),
        ({"reward": None}, "reward must hold real numbers"),
        ({"truncated": {}}, "truncated must hold real numbers"),
        ({"discount": 1.5}, r"discount must be in \[0, 1\]"),
        ({"discount": np.array(np.nan)}, r"discount must be in \[0, 1\]"),
    ],
)
def test_values_that_cannot_be_stored_are_refused(make, bad, message):
    buffer = make(1, spaces.Box(0, 255, (2,), np.uint8), spaces.Discrete(3))
    good = {"obs": [1, 2], "action": 1, "reward": 1, "next_obs": [3, 4], "terminated": False}
    buffer.push(**good)
    before = buffer.state_dict()
    with pytest.raises(InvalidHyperparameter, match=message):
        buffer.push(**good | bad)
    assert_same_state(buffer.state_dict(), before)


def test_several_envs_take_only_whole_steps(make):
    buffer = make(8, n_envs=2)
    with pytest.raises(DimensionMismatch, match="whole steps of n_envs=2"):
        buffer.push_batch(*numbered(0, 3))
    with pytest.raises(DimensionMismatch, match="use push_batch"):
        push_numbered(buffer, 0, 1)
    assert len(buffer) == 0


def test_too_few_steps_give_their_own_error(make):
    buffer = make(8, n_envs=2)
    with pytest.raises(InsufficientTransitions, match="holds 0"):
        buffer.sample(1)
    buffer.push_batch(*numbered(0, 4))
    before = buffer.state_dict()
    with pytest.raises(InsufficientTransitions, match="batch_size is 5, but the buffer holds 4"):
        buffer.sample(5)
    with pytest.raises(InsufficientTransitions, match="window is 3, but the buffer holds 2"):
        buffer.sample(1, window=3)
    for size, window in ((0, None), (1.5, None), (1, 0)):
        with pytest.raises(InvalidHyperparameter):
            buffer.sample(size, window=window)
    assert_same_state(buffer.state_dict(), before)


def test_clear_forgets_everything(make):
    buffer = push_numbered(make(8), 0, 11)
    buffer.sample(2)
    buffer.clear()
    assert len(buffer) == 0
    assert set(drawn(push_numbered(buffer, 20, 22), times=30)) == {20, 21}


@pytest.mark.parametrize(
    "options",
    [
        {"capacity": 0},
        {"capacity": 2.5},
        {"n_envs": 9},
        {"gamma": 1.1},
        {"frame_stack": 0},
        {"obs": (2, -1)},
        {"obs": spaces.Text(3)},
    ],
)
def test_bad_options_are_refused(make, options):
    with pytest.raises(InvalidHyperparameter):
        make(**{"capacity": 8} | options)


def test_a_huge_capacity_is_refused_with_its_bytes(make):
    with pytest.raises(InvalidHyperparameter, match=r"1,000,000,000,000 steps would need 4\d,\d00,000,000,000 bytes"):
        make(1e12)


def test_memory_is_close_to_that_of_the_data(make):
    data_bytes = 100_000 * (2 * 16 + 8 + 4 + 4 + 2)
    assert data_bytes <= stored_bytes(make(100_000, 4, spaces.Discrete(2))) <= 1.12 * data_bytes


@pytest.mark.parametrize("cls", CLASSES)
def test_a_step_touches_no_memory_in_proportion_to_the_capacity(cls):
    buffer = push_numbered(cls(1_000_000, 3, 2), 0, 4)
    buffer.push_batch(*numbered(0, 4))
    buffer.sample(2)
    tracemalloc.start()
    push_numbered(buffer, 0, 4).push_batch(*numbered(0, 4))
    buffer.sample(2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000


def test_the_seed_decides_the_samples(make):
    a, b, c = (drawn(push_numbered(make(64, seed=seed), 0, 50), window=2, times=3) for seed in (0, 0, 1))
    assert (a == b).all() and (a != c).any()


@pytest.mark.parametrize("pushed", [0, 5, 13])
def test_a_loaded_buffer_goes_on_as_the_saved_one_does(make, pushed):
    saved, loaded = push_numbered(make(8), 0, pushed), push_numbered(make(8, seed=1), 50, 57)
    state = saved.state_dict()
    expected = drawn(push_numbered(saved, pushed, pushed + 3), window=2, times=5)
    loaded.load_state_dict(safetensors.numpy.load(safetensors.numpy.save({k: host(x) for k, x in state.items()})))
    np.testing.assert_array_equal(drawn(push_numbered(loaded, pushed, pushed + 3), window=2, times=5), expected)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_state_moves_between_backends(make, backend):
    saved = push_numbered(make(8), 0, 13)
    loaded = type(saved)(8, 3, 2, handle=RlHandle(backend=backend))
    loaded.load_state_dict(saved.state_dict())
    assert loaded.sample(1, window=8).reward[:, 0].tolist() == list(range(5, 13))


def test_a_foreign_or_damaged_state_is_refused(make):
    buffer, state = push_numbered(make(8), 0, 3), push_numbered(make(8), 9, 14).state_dict()
    before, (rng_key,) = buffer.state_dict(), (key for key in state if key.startswith("rng"))
    foreign = [{}, make(9).state_dict(), make(8, (1, 3)).state_dict(), make(8, n_envs=2).state_dict()]
    damaged = [{"rows": state["rows"][1:]}, {"pushed": -1}, {"pushed": 7}, {rng_key: state[rng_key][:5]}]
    for bad in [*foreign, *(state | change for change in damaged)]:
        with pytest.raises((DimensionMismatch, InvalidHyperparameter)):
            buffer.load_state_dict(bad)
        assert_same_state(buffer.state_dict(), before)


def test_copies_are_independent(make):
    buffer = push_numbered(make(4), 0, 4)
    for twin in (copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))):
        assert set(drawn(push_numbered(twin, 4, 6), times=20)) == {2, 3, 4, 5}
    assert set(drawn(buffer, times=20)) == {0, 1, 2, 3}


def test_a_repeated_batch_is_still_read_in_its_own_layout_and_checked():
    buffer, obs = UniformReplayBuffer(2, 3, 1, gamma=0.5), np.arange(6, dtype=np.float32).reshape(2, 3)
    action, reward, flags = np.zeros((2, 1), np.float32), np.array([0, 1], np.float32), np.zeros(2, bool)
    for given in (obs + 10, obs + 20, np.asfortranarray(obs)):
        buffer.push_batch(given, action, reward, given, flags, flags)
    with pytest.raises(DimensionMismatch):
        buffer.push_batch(obs, action, reward[:, None], obs, flags, flags)
    for batch in (buffer.sample(2) for _ in range(10)):
        np.testing.assert_array_equal(batch.next_obs, obs[batch.reward.astype(int)])
        assert batch.discount.tolist() == [0.5, 0.5]


def test_floats_that_cannot_be_read_are_refused_for_integer_storage():
    buffer = UniformReplayBuffer(4, 1, spaces.Discrete(2), handle=RlHandle(backend="torch"))
    with pytest.raises(InvalidHyperparameter, match="action is stored as int64"):
        buffer.push([0], torch.zeros((), device="meta"), 0.0, [0], False)


def test_push_with_several_envs_says_what_n_step_transitions_need(make):
    with pytest.raises(DimensionMismatch, match=r"NStepBuffer .* n_envs=1"):
        make(4, 1, (), n_envs=2).push([0], 0, 0.0, [0], False)
