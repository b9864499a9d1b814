from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_array_equal

from canter import Dataset, DatasetError, InvalidHyperparameter

GOOD = {"observations": [[0.0], [1.0], [2.0]], "actions": [0, 1, 0], "rewards": [1, 2, 4], "terminals": [0, 0, 1]}
LINE = spaces.Box(-9, 9, (1,))


def made(**changes):
    return Dataset.from_arrays(**GOOD | changes)


def env_of(observation_space=LINE, action_space=None):
    return SimpleNamespace(observation_space=observation_space, action_space=action_space or spaces.Discrete(2))


def test_return_to_go_stops_at_a_time_limit_unless_given_the_tail():
    assert made().returns_to_go(gamma=1).tolist() == [7, 6, 4]
    cut = made(timeouts=[0, 1, 0])
    assert cut.returns_to_go(gamma=1).tolist() == [3, 2, 4]
    assert cut.returns_to_go(gamma=0.5, next_values=[100, 10, 100]).tolist() == [4.5, 7, 4]


def test_a_last_row_never_borrows_the_next_episodes_first_observation():
    dataset = made(timeouts=[0, 1, 0])
    assert dataset.next_observations.tolist() == [[1], [1], [2]]
    assert dataset.has_next.tolist() == [True, False, False]
    assert (dataset.terminated.tolist(), dataset.truncated.tolist()) == ([0, 0, 1], [0, 1, 0])
    known = made(timeouts=[0, 1, 0], next_observations=[[1.0], [7.0], [8.0]])
    assert known.next_observations.tolist() == [[1], [7], [8]] and known.has_next.all()


@pytest.mark.parametrize("seed", range(5))
def test_episodes_agree_with_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    observations, rewards = rng.normal(size=(200, 2)), rng.normal(size=200)
    terminals, limit = rng.random(200) < 0.1, 7
    lengths, returns, truncated, length, total = [], [], [], 0, 0.0
    for row in range(200):
        length, total = length + 1, total + rewards[row]
        ends = terminals[row] or length == limit or row == 199
        truncated.append(ends and not terminals[row])
        if ends:
            lengths.append(length)
            returns.append(total)
            length, total = 0, 0.0
    dataset = Dataset.from_arrays(observations, rewards, rewards, terminals, time_limit=limit)
    assert (len(dataset), dataset.n_episodes, dataset.episode_lengths.tolist()) == (200, len(lengths), lengths)
    assert dataset.episode_returns == pytest.approx(returns)
    assert_array_equal(dataset.truncated, truncated)
    assert_array_equal(dataset.terminated, terminals)


def test_a_termination_on_the_step_of_a_timeout_is_a_termination():
    dataset = made(timeouts=[0, 0, 1])
    assert dataset.terminated[-1] and not dataset.truncated.any()


def test_a_jump_in_the_data_ends_an_episode_and_keeps_its_transition():
    with pytest.raises(DatasetError, match="in 1 rows that end no episode, first in row 1"):
        made(next_observations=[[1.0], [5.0], [3.0]]).with_known_ends()
    dataset = made(next_observations=[[1.0], [5.0], [3.0]], ends="truncated").with_known_ends()
    assert dataset.next_observations.tolist() == [[1], [5], [3]] and dataset.truncated.tolist() == [0, 1, 0]
    thirds = np.arange(4) / 3
    assert made(observations=thirds[:-1], next_observations=np.float32(thirds[1:])).n_episodes == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1, 2]}, "rewards has 2 rows, but actions has 3: row 2"),
        ({"observations": {"x": [0.0] * 4}}, r"observations\['x'\] has 4 rows"),
        ({"observations": [[0, 0], [0, np.nan], [0, 0]]}, "observations is nan in row 1, entry 1"),
        ({"actions": [0, 0, np.inf]}, "actions is inf in row 2"),
        ({"rewards": [0, 1e300, 0]}, r"rewards is 1e\+300 in row 1"),
        ({"next_observations": [[1], [2], [np.nan]]}, "next_observations is nan in row 2"),
        ({"next_observations": np.zeros((3, 2))}, "next_observations has the shapes"),
        ({"observations": [[0], [1, 2], [3]]}, r"observations has shape \(2,\) in row 1"),
        ({"observations": None}, "observations must hold numbers"),
        ({"observations": np.zeros((3, 0))}, "rows are empty"),
        ({"actions": ["left", "right", "left"]}, "actions must hold numbers"),
        ({"actions": []}, "actions has no rows"),
        ({"rewards": 1.0}, "rewards is the one value"),
        ({"rewards": np.ones((3, 2))}, "rewards needs one value in each row"),
        ({"terminals": [0, 2, 1]}, "terminals is 2 in row 1"),
        ({"terminals": [0, 0, 0]}, "No episode ends: terminals and timeouts are unset in every row from 0 to 2"),
        ({"timeouts": [1, 0, 0], "time_limit": 1}, "starts in row 1 is longer than time_limit=1"),
    ],
)
def test_bad_data_is_refused_by_field_and_row(changes, message):
    with pytest.raises(DatasetError, match=message):
        made(**changes)


def test_a_fault_is_placed_in_a_large_array():
    rewards = np.zeros(400_000)
    rewards[300_001] = np.nan
    with pytest.raises(DatasetError, match="rewards is nan in row 300001"):
        Dataset.from_arrays(np.zeros(400_000), np.zeros(400_000), rewards, np.ones(400_000))


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ([0, 3, 1], spaces.Discrete(4)),
        ([[-1], [0], [1]], spaces.Discrete(3, start=-1)),
        ([True, False, True], spaces.Discrete(2)),
        ([[0, 1], [2, 0], [1, 1]], spaces.MultiDiscrete([3, 2])),
        (np.float32([[0, -1], [10, 3], [5, 1]]), spaces.Box(np.float32([0, -1]), np.float32([10, 3]))),
        (np.float32([0, 1, 0]), spaces.Box(0, 1, (1,))),
    ],
)
def test_the_action_space_is_inferred_from_the_datas_range(actions, space):
    dataset = made(actions=actions)
    assert dataset.action_space == space and all(map(space.contains, dataset.actions))


def test_observations_may_be_nested_pixels_or_choices():
    parts = {"pixels": np.zeros((3, 2, 2), np.uint8), "cell": [0, 1, 2]}
    dataset = made(observations=parts, next_observations=parts | {"cell": [1, 2, 5]})
    assert dataset.observation_space == spaces.Dict(
        pixels=spaces.Box(0, 255, (2, 2), np.uint8), cell=spaces.Discrete(6)
    )
    assert dataset.next_observations["cell"].tolist() == [1, 2, 5]


def test_a_dataset_is_apart_from_the_arrays_that_it_was_made_of():
    rewards = np.array([1.0, 2.0, 4.0])
    dataset = made(rewards=rewards)
    rewards[0] = np.nan
    assert dataset.episode_returns.tolist() == [7]
    with pytest.raises(ValueError, match="read-only"):
        dataset.observations[0] = 1


def test_for_env_takes_the_envs_spaces():
    env = gymnasium.make("Pendulum-v1")
    dataset = made(observations=np.ones((3, 3)), actions=[0, 2.000001, -1]).for_env(env)
    assert (dataset.observation_space, dataset.action_space) == (env.observation_space, env.action_space)
    assert dataset.actions.tolist() == [[0], [2], [-1]] and dataset.next_observations.dtype == np.float32
    assert made(actions=[5.0, 7.0, 6.0]).for_env(env_of(LINE, spaces.Discrete(3, start=5))).actions.tolist() == [
        5,
        7,
        6,
    ]
    with pytest.raises(InvalidHyperparameter, match=r"gymnasium\.make"):
        dataset.for_env("Pendulum-v1")


@pytest.mark.parametrize(
    ("changes", "env", "message"),
    [
        ({}, env_of(spaces.Box(0, 1, (4,))), r"observations has rows of shape \(1,\), unlike Box"),
        ({}, env_of(spaces.Dict(x=LINE)), "observations has rows of shape"),
        ({}, env_of(spaces.Discrete(2)), r"observations is 2\. in row 2"),
        ({"observations": np.zeros((3, 2, 4))}, env_of(spaces.Box(0, 1, (4, 2))), "observations has rows of shape"),
        ({"observations": np.uint8([[0], [99], [0]])}, env_of(), "observations is 99 in row 1"),
        ({"actions": [0, 2, 0]}, env_of(), r"actions is 2 in row 1, which is outside Discrete\(2\)"),
        ({"actions": [0, 0, 0.5]}, env_of(), "actions is 0.5 in row 2"),
        ({"actions": [0, -9.1, 0]}, env_of(LINE, LINE), "actions is -9.1 in row 1"),
    ],
)
def test_data_unlike_an_envs_spaces_is_refused(changes, env, message):
    with pytest.raises(DatasetError, match=message):
        made(**changes).for_env(env)


def test_declared_spaces_must_be_the_envs_own():
    dataset = made().for_env(env_of())
    assert dataset.for_env(env_of(spaces.Box(-1, 1, (1,), np.float64))).observations.dtype == np.float64
    with pytest.raises(DatasetError, match=r"actions is in the space Discrete\(2\), unlike Discrete\(3\)"):
        dataset.for_env(env_of(LINE, spaces.Discrete(3)))


def test_joining_keeps_episodes_apart_and_widens_inferred_spaces():
    unfinished, known = made(terminals=[1, 0, 0]), made(actions=[2, 0, 0], next_observations=[[1.0], [2.0], [9.0]])
    joined = unfinished.join(known)
    assert (joined.episode_returns.tolist(), joined.action_space) == ([1, 6, 7], spaces.Discrete(3))
    assert joined.next_observations.ravel().tolist() == [0, 2, 2, 1, 2, 9]
    assert (joined.has_next.tolist(), joined.truncated.tolist()) == ([0, 1, 0, 1, 1, 1], [0, 0, 1, 0, 0, 0])
    real = made(actions=np.float32([0, 1, 2])).join(made(actions=[-1.0, 0, 0]))
    assert real.action_space == spaces.Box(-1, 2, (1,), np.float64)
    assert unfinished.join(made().for_env(env_of(LINE, spaces.Discrete(5)))).action_space == spaces.Discrete(5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": [0.5, 0, 0]}, "actions"),
        ({"observations": np.ones((3, 2))}, "observations"),
        ({"rewards": None}, ""),
    ],
)
def test_unlike_datasets_are_not_joined(changes, message):
    with pytest.raises(DatasetError, match=f"Dataset 2 cannot be joined to the others: {message}"):
        made().join(made(), made(**changes))


def test_printing_shows_spaces_episodes_and_returns():
    assert repr(made(timeouts=[0, 1, 0])).splitlines() == [
        "Dataset of 3 steps in 2 episodes",
        "  observations  Box(-inf, inf, (1,), float64) (inferred)",
        "  actions       Discrete(2) (inferred)",
        "  episodes      1 terminated, 1 truncated",
        "  lengths       mean 1.5, from 1 to 2",
        "  returns       mean 3.5, from 3 to 4",
    ]
    demonstrations = made(rewards=None)
    assert "no rewards" in repr(demonstrations)
    with pytest.raises(DatasetError, match="no rewards"):
        demonstrations.returns_to_go(gamma=1)


def test_large_returns_are_printed_with_no_exponent():
    assert "mean 52,231, from -10,658 to 115,120" in repr(made(rewards=[-10658, 0, 115120], timeouts=[0, 1, 0]))


def three_episodes():
    """Of 2, 1 and 3 steps. Only the last has action 2."""
    rows = np.arange(6.0)
    flags = [0, 1, 0, 0, 0, 1], [0, 0, 1, 0, 0, 0]
    following = [1, 20, 30, 4, 5, 60]
    return Dataset.from_arrays(rows, [0, 1, 0, 1, 2, 0], 2**rows, *flags, following, propensities=(rows + 1) / 8)


def test_take_gives_whole_episodes_in_the_order_asked():
    taken = three_episodes().take([2, 1, 2])
    assert taken.observations.ravel().tolist() == [3, 4, 5, 2, 3, 4, 5]
    assert taken.next_observations.ravel().tolist() == [4, 5, 60, 30, 4, 5, 60]
    assert (taken.episode_returns.tolist(), taken.truncated.tolist()) == ([56, 4, 56], [0, 0, 0, 1, 0, 0, 0])
    assert (8 * taken.propensities).tolist() == [4, 5, 6, 3, 4, 5, 6]
    first = three_episodes().take([True, False, False])
    assert (first.actions.tolist(), first.action_space) == ([0, 1], spaces.Discrete(3))
    for bad in ([], [3], [0.5], [True], [False] * 3, 1, [[0]], "0"):
        with pytest.raises(InvalidHyperparameter, match="at least one of the 3 episodes"):
            three_episodes().take(bad)


def test_split_deals_out_episodes_by_seed():
    dataset = Dataset.from_arrays(np.zeros(40), np.arange(40), np.arange(40) // 2, np.arange(40) % 2)
    train, held_out = dataset.split(0.2)
    assert (train.n_episodes, held_out.n_episodes, held_out.action_space) == (16, 4, spaces.Discrete(40))
    assert sorted([*train.episode_returns, *held_out.episode_returns]) == list(range(0, 40, 2))
    assert dataset.split(0.2, seed=0)[1].actions.tolist() == held_out.actions.tolist()
    assert dataset.split(0.2, seed=1)[1].actions.tolist() != held_out.actions.tolist()
    assert [dataset.split(share)[1].n_episodes for share in (0.001, 0.999)] == [1, 19]
    for share in (0, 1, 20):
        with pytest.raises(InvalidHyperparameter, match="share"):
            dataset.split(share)
    with pytest.raises(DatasetError, match="has only one"):
        made().split(0.5)


def test_propensities_are_checked_and_kept():
    logged = made(propensities=[0.5, 0.25, 1])
    assert logged.join(logged).for_env(env_of()).propensities.tolist() == [0.5, 0.25, 1] * 2
    assert logged.join(made()).propensities is None
    densities = made(actions=[0.0, 1.0, 0.0], propensities=[0.5, 3, 1])
    with pytest.raises(DatasetError, match=r"propensities is 3\.0 in row 1.*probability"):
        densities.for_env(env_of())
    for bad in (0, -0.7, 1.5, np.nan):
        with pytest.raises(DatasetError, match=r"propensities is .* in row 2"):
            made(propensities=[1, 1, bad])
