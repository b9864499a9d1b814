"""Which names make up a field."""

import h5py
import pytest

from canter import DatasetError, load_dataset
from canter.data.fields import match_names

pytestmark = pytest.mark.filterwarnings("error")

REST = ["action", "reward", "terminal"]


@pytest.mark.parametrize(
    "form",
    ["obs.{}", "obs/{}", "obs ({})", "obs..{}.", "Obs[{}]", "obs{}", "state-{}", "observation:{}", "('obs', {})"],
)
@pytest.mark.parametrize("start", [0, 1])
def test_numbered_names_go_in_order_however_they_are_written(form, start):
    names = [form.format(number) for number in range(start, 12)]
    assert match_names([*sorted(names), *REST], {})["observations"] == names


@pytest.mark.parametrize(
    "names",
    [["obs_y", "obs_x"], ["observation.state"], ["obsSpeed", "obsAngle"], ["obs_0_0", "obs_0_1", "obs_1_0", "obs_1_1"]],
)
def test_named_parts_and_grids_are_taken_whole(names):
    assert match_names([*names, *REST], {})["observations"] == names


@pytest.mark.parametrize("form", ["next_obs_{}", "obs_next.{}", "obs_{}_next", "next.observation.{}"])
@pytest.mark.parametrize("parts", ["xy", "01"])
def test_next_observations_pair_off_with_observations(form, parts):
    now, then = [f"obs_{part}" for part in parts], [form.format(part) for part in parts]
    assert match_names([*now, *then[::-1], *REST], {})["next_observations"] == then
    assert match_names([*now, *then, *REST], {"observations": now[::-1]})["next_observations"] == then[::-1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["obs", "obs.1"], "observations is given more than once"),
        (["obs_0", "obs_1", "obs_1.1"], "observations is given more than once"),
        (["obs_x", "observation_y"], "observations is given more than once"),
        (["obs.0", "obs.2"], "have a gap"),
        (["obs (2)", "obs (3)"], "have a gap"),
        (["obs_0_0", "obs_0_1", "obs_1_0"], "have a gap"),
        (["obs_0", "obs_1", "obs_x"], r"\['obs_x'\] may be part of it too"),
        (["obs", "action_gripper"], r"\['action_gripper'\] may be part of it too"),
        (["state_x", "X.obs.1."], r"observations is missing.*\['state_x', 'X.obs.1.'\] may belong"),
        (["obs", "reward.1"], r"\['reward.1'\] may belong to rewards"),
        (["obs", "timed_out"], r"\['timed_out'\] may belong to timeouts"),
    ],
)
def test_a_likely_part_that_cannot_be_placed_is_refused(names, message):
    with pytest.raises(DatasetError, match=message):
        match_names([*names, *REST], {})


def test_one_error_names_every_missing_field():
    with pytest.raises(DatasetError, match=r"^observations is.*Also missing: rewards, terminals or episode_ids\.$"):
        match_names(["hours", "action", "profit"], {})


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("goal_obs", {"observations": ["obs_0", "obs_1"]}),
        ("state_x", {"observations": ["obs_0", "obs_1"]}),
        ("obs_time", {"observations": ["obs_0", "obs_1"]}),
        ("action_log_prob", {"actions": "action"}),
        ("reward_ctrl", {"rewards": "reward"}),
    ],
)
def test_a_possible_part_is_named_until_keys_settles_its_field(name, keys):
    names = ["obs_0", "obs_1", name, "contract", *REST]
    with pytest.warns(UserWarning, match=rf"\['{name}'\] may belong"):
        matched = match_names(names, {})
    assert matched == match_names(names, keys) and matched["observations"] == ["obs_0", "obs_1"]


def test_next_values_of_the_users_own_columns_are_pointed_out():
    with pytest.warns(UserWarning, match=r"\['next_x', 'y_next'\] may belong to next_observations"):
        match_names(["x", "y", "next_x", "y_next", *REST], {"observations": ["x", "y"]})


def test_the_summary_lists_what_was_not_read(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update(dict.fromkeys(["obs/arm", "obs/camera", "infos/goal", "action_prob", *REST], (1,)))
    dataset = load_dataset(tmp_path / "data.h5", keys={"observations": "obs/arm"})
    assert repr(dataset).endswith("not used      infos, obs/camera") and dataset.propensities.tolist() == [1]
