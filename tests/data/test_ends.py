"""How episodes end, where the data says so and where it does not."""

import numpy as np
import pytest

from canter import Dataset, DatasetError, InvalidHyperparameter, load_dataset

pytestmark = pytest.mark.usefixtures("in_tmp_path")

LOG = {"obs": [0.0, 1, 2, 3, 4], "action": [0, 1, 0, 1, 0], "reward": [1, 2, 4, 8, 16]}
IDS = {"episode": [7, 7, 8, 8, 8]}


def loaded(marks, **options):
    np.savez("log.npz", **LOG | marks)
    return load_dataset("log.npz", **options)


def cut(rewards, **options):
    """From rewards `[episode, time]`. Each episode is marked as truncated."""
    rows = np.arange(np.size(rewards))
    timeouts = (rows + 1) % np.shape(rewards)[1] == 0
    return Dataset.from_arrays(1.0 * rows, rows % 2, np.ravel(rewards), None, timeouts, **options)


@pytest.mark.parametrize(
    "marks",
    [IDS, {"episode_starts": [1, 0, 1, 0, 0]}, {"episode_ends": [2, 5]}, IDS | {"next_obs": [1.0, 9, 3, 4, 9]}],
)
def test_unmarked_ends_load_but_are_asked_about_before_any_bootstrap(marks):
    dataset = loaded(marks)
    assert dataset.episode_returns.tolist() == [3, 28] and "in doubt" in repr(dataset)
    for part in (dataset, dataset.split(0.5)[1], loaded(marks, ends="terminated").join(dataset)):
        for use in (part.with_known_ends, lambda part=part: part.values(gamma=0.5)):
            with pytest.raises(DatasetError, match=r"does not say how.*ends='terminated'.*--dataset-option"):
                use()
    assert loaded(marks, ends="terminated").values(gamma=0.5).tolist() == [2, 2, 12, 16, 16]
    # The tails are 2 and 12 a step, and so worth 4 and 24.
    assert loaded(marks, ends="truncated").values(gamma=0.5).tolist() == [3, 4, 15, 22, 28]


@pytest.mark.parametrize(
    ("marks", "options", "terminated"),
    [
        (IDS | {"terminated": [0] * 5}, {}, [0, 0, 0, 0, 0]),
        (IDS | {"done": [0, 1, 0, 0, 0]}, {}, [0, 1, 0, 0, 0]),
        (IDS | {"timeouts": [0, 1, 0, 0, 1]}, {}, [0, 0, 0, 0, 0]),
        (IDS | {"timeouts": [0, 1, 0, 0, 0]}, {"ends": "terminated"}, [0, 0, 0, 0, 1]),
        (IDS, {"ends": "terminated", "time_limit": 3}, [0, 1, 0, 0, 0]),
        ({"done": [0, 1, 1, 0, 1]}, {"ends": "terminated"}, [0, 1, 1, 0, 1]),
        ({"terminals": [0, 0, 0, 0, 1], "next_obs": [1.0, 9, 3, 9, 9]}, {}, [0, 0, 0, 0, 1]),  # Jumps at a time limit.
    ],
)
def test_an_answer_settles_only_what_the_file_leaves_open(marks, options, terminated):
    assert loaded(marks, **options).with_known_ends().terminated.tolist() == terminated


def test_an_id_may_have_several_lives_but_no_flag_that_lingers_or_is_a_row_off():
    one_id = {"episode": [7] * 5, "step": range(5)}
    lives = loaded(one_id | {"terminated": [0, 1, 0, 0, 0]})
    assert (lives.episode_returns.tolist(), lives.truncated.tolist()) == ([3, 28], [0, 0, 0, 0, 1])
    for flags in ([0, 0, 1, 1, 1], [1] * 5, [1, 0, 0, 0, 0], [0, 0, 0, 1, 0]):
        with pytest.raises(DatasetError, match="goes on after it"):
            loaded(one_id | {"terminated": flags})


def test_a_log_with_no_episodes_is_one_series_or_separate_decisions():
    keys = {"episode_ids": None}
    assert loaded({}, keys=keys, ends="truncated").truncated.tolist() == [0, 0, 0, 0, 1]
    assert loaded({}, keys=keys, ends="terminated", time_limit=1).values(gamma=0.5).tolist() == LOG["reward"]
    with pytest.raises(DatasetError, match="terminals is missing"):  # Its id may have been forgotten.
        loaded({}, ends="truncated")
    with pytest.raises(DatasetError, match="time_limit=1"):
        loaded({}, keys=keys, ends="terminated")


@pytest.mark.parametrize("steps", [[0, 1, 3, 4, 5], [10, 20, 50, 60, 70], [0.02, 0.041, 0.08, 0.1, 0.119]])
def test_missing_steps_are_asked_about(steps):
    marks = {"episode": [7] * 5, "step": steps}
    with pytest.raises(DatasetError, match=r"Steps are missing inside 1 episodes.*missing_steps='cut'"):
        loaded(marks, ends="truncated").with_known_ends()
    parts = loaded(marks, ends="terminated", missing_steps="cut").with_known_ends()
    assert (parts.truncated.tolist(), parts.terminated.tolist()) == ([0, 1, 0, 0, 0], [0, 0, 0, 0, 1])
    assert loaded(marks, ends="terminated", missing_steps="ignore").values(gamma=1)[0] == 31


@pytest.mark.parametrize(
    "marks",
    [
        {"step": [202411, 202412, 202501, 202502, 202503]},
        {"step": [20250117, 20250124, 20250131, 20250207, 20250214]},
        {"step": [0, 31, 59, 90, 120]},
        {"step": [0.5, 0.7, 3.1, 4.0, 9.9]},
        {"step": [0, 1, 7, 8, 9], "episode": [7, 7, 8, 8, 8]},
        {"step": [0, 1, 7, 8, 9], "next_obs": [1.0, 2, 3, 4, 5]},
    ],
)
def test_calendars_and_irregular_times_miss_no_steps(marks):
    assert "in doubt" not in repr(loaded({"episode": [7] * 5} | marks, ends="terminated"))


def test_an_answer_that_is_unknown_or_against_the_file_is_refused():
    with pytest.raises(InvalidHyperparameter, match="ends"):
        loaded(IDS, ends="done")
    with pytest.raises(DatasetError, match="says that 2 of its episodes were cut off"):
        loaded(IDS | {"terminated": [0] * 5}, ends="terminated")


@pytest.mark.parametrize("ends", [None, "truncated"])
def test_a_payment_that_comes_only_on_last_rows_is_paid_once(ends):
    dataset = cut([[0, 0, 8], [0, 0, 0], [0, 0, -4]], ends=ends)
    assert dataset.truncated.sum() == 3 and dataset.values(gamma=0.5).tolist() == [2, 4, 8, 0, 0, 0, -1, -2, -4]
    assert dataset.take([1]).with_known_ends().terminated.tolist() == [0, 0, 1]


def test_a_few_paid_cuts_among_paid_terminations_are_asked_about():
    rewards, terminals = [0, 5, 0, 5, 0, 0, 0, 0, 0, 5], [0, 1, 0, 1, 0, 0, 0, 0, 0, 0]
    dataset = Dataset.from_arrays(np.zeros(10), [0] * 10, rewards, terminals, time_limit=2)
    with pytest.raises(DatasetError, match="last rewards are unlike the other rows"):
        dataset.with_known_ends()


@pytest.mark.parametrize(("noise", "payment", "share"), [(0, 2, 1), (1, 100, 0.02), (1, 4, 1), (1, -4, 1)])
def test_a_last_payment_among_running_costs_is_asked_about(noise, payment, share):
    rng = np.random.default_rng(0)
    rewards = noise * rng.normal(size=(200, 5)) - 1
    rewards[: int(200 * share), -1] += payment
    with pytest.raises(DatasetError, match=r"200 episodes are cut off.*row 4.*rewards are unlike"):
        cut(rewards).with_known_ends()
    assert cut(rewards, ends="terminated").with_known_ends().terminated.sum() == 200
    assert cut(rewards, ends="truncated").with_known_ends().truncated.sum() == 200


@pytest.mark.parametrize("shape", [(8, 5), (300, 3), (50, 200)])
def test_ordinary_rewards_are_bootstrapped_unasked(shape):
    rng, ramp = np.random.default_rng(0), np.arange(shape[1]) + np.zeros(shape)
    noise = rng.normal(size=shape)
    for rewards in (np.ones(shape), ramp, noise, noise.cumsum(axis=1), np.exp(noise), 1.0 * (noise > 0.5)):
        assert cut(rewards).with_known_ends().truncated.sum() == shape[0]


def test_a_missing_final_observation_is_what_the_same_step_led_to_elsewhere():
    """In the first episode action 1 leads from 5 to 6, and action 0 from 6 to 7."""
    seen = {"place": [5, 6, 7, 5, 5, 6], "lamp": np.zeros((6, 2, 2), np.uint8)}
    dataset = Dataset.from_arrays(seen, [1, 0, 0, 1, 0, 0], np.ones(6), None, [0, 0, 1, 1, 1, 1])
    known = dataset.with_known_ends()
    assert known.next_observations["place"].tolist() == [6, 7, 7, 6, 5, 7]
    assert known.has_next.tolist() == [1, 1, 0, 0, 0, 0] and not known.terminated.any()
