import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

from canter import DatasetError, load_dataset

CLEAN = """episode,step,obs_0,obs_1,action,reward,terminated,note
a,0,0.5,1,0,1.5,0,start
a,1,0.25,2,1,2,0,
b,0,-1,3,2,4,1,fell
"""


@pytest.fixture
def load(tmp_path):
    def run(text, encoding="utf-8", name="log.csv", **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return load_dataset(tmp_path / name, **options)

    return run


def assert_is_the_log(dataset):
    assert dataset.observations.tolist() == [[0.5, 1], [0.25, 2], [-1, 3]]
    assert (dataset.actions.tolist(), dataset.action_space) == ([0, 1, 2], spaces.Discrete(3))
    assert dataset.episode_returns.tolist() == [3.5, 4]
    assert (dataset.terminated.tolist(), dataset.truncated.tolist()) == ([0, 0, 1], [0, 1, 0])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        (CLEAN.replace("\n", "\r\n"), {"encoding": "utf-8-sig"}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace(",", " , "), {}),
        (CLEAN.replace("\n", ",,\n") + ",,,,,,,,,\n\n", {}),
        (CLEAN.replace("\nb", "\n,,,,,,,\n  \nb"), {}),
        (CLEAN.replace("obs_", "Obs ").replace("reward", '"REWARD"'), {}),
        (CLEAN.replace("0,start", 'FALSE,"two,\nlines"').replace("1,fell", "TRUE,"), {}),
        (CLEAN.replace(",2,4,", ",2.0,4.00E+00,"), {}),
        (CLEAN.replace(",", "\t"), {"name": "log.TSV"}),
        (CLEAN.replace(",", ";").replace(".", ","), {"delimiter": ";", "decimal": ","}),
        (
            CLEAN.replace("obs_0,obs_1", "x,speed").replace("reward", "profit"),
            {"keys": {"observations": ["x", "speed"], "rewards": "profit"}},
        ),
    ],
)
def test_a_csv_as_spreadsheets_save_it_reads_as_a_clean_one(load, text, options):
    assert_is_the_log(load(text, **options))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace(",", ";"), {}, "give delimiter="),
        (CLEAN.replace(",", ";").replace(".", ","), {}, "give delimiter="),
        (CLEAN.replace("1.5", '"1,5"'), {}, "'reward' is '1,5' in row 0.*give decimal=','"),
        (CLEAN.replace(",", ";"), {"delimiter": ";", "decimal": ","}, "'obs_0' is '0.5' in row 0"),
        (CLEAN, {"encoding": "utf-16"}, "must be UTF-8"),
        (CLEAN.replace("fell", "tombé"), {"encoding": "cp1252"}, "must be UTF-8"),
        ("Run 7,,,,,,,\n" + CLEAN, {}, "header on its first line"),
        (CLEAN.replace("fell", "x" * 600_000), {}, "lines of at most 262,144 bytes"),
        (CLEAN.replace(",2,4,", ",2,#N/A,"), {}, "'reward' is '#N/A' in row 2"),
        (CLEAN.replace(",2,4,", ",2,,"), {}, "'reward' is empty in row 2"),
        (CLEAN.replace(",2,4,", ",2,NaN,"), {}, "rewards is nan in row 2"),
        (CLEAN.replace("1,fell", "2,fell"), {}, r"'terminated' is 2\. in row 2"),
        (CLEAN.replace(",fell", ""), {}, "Expected 8 columns, got 7"),
        (CLEAN.replace("note", "reward"), {}, "rewards is given more than once"),
        (CLEAN.replace("obs_1", "obs_2"), {}, "observations lacks a part"),
        (CLEAN + "a,2,0,0,0,0,0,\n", {}, "goes back to an earlier episode in row 3"),
        (CLEAN.replace("a,0", "a,2"), {}, "steps goes from 2.0 to 1.0 in row 1"),
        (CLEAN.splitlines(keepends=True)[0], {}, "has no rows"),
        (CLEAN, {"keys": {"rewards": "profit"}}, "names 'profit'"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_csv_that_cannot_be_read_for_sure_is_refused_by_cause(load, text, options, message):
    with pytest.raises(DatasetError, match=message):
        load(text, **options)


def test_numbered_columns_go_in_the_order_of_their_numbers(load):
    numbers = sorted(map(str, range(12)))
    text = f"{','.join(f'obs[{n}]' for n in numbers)},action,action_prob,reward,done\n{','.join(numbers)},0.5,1,0,1\n"
    dataset = load(text)
    assert (dataset.observations.tolist(), dataset.actions.tolist()) == ([list(range(12))], [[0.5]])


def test_a_long_csv_is_read_across_its_batches(load):
    rows = [f"run{row // 7000},{row},{0.5 * (row == 39_999)},1\n" for row in range(40_000)]
    dataset = load("episode,obs,action,reward\n" + "".join(rows))
    assert dataset.episode_lengths.tolist() == [7000] * 5 + [5000] and dataset.actions[-1] == 0.5
    assert dataset.observations.ravel().tolist() == list(range(40_000))
    with pytest.raises(DatasetError, match="'obs' is 'x' in row 40000"):
        load("episode,obs,action,reward\n" + "".join(rows) + "last,x,0,1\n")


@pytest.fixture
def load_parquet(tmp_path):
    def run(**changes):
        columns = {"episode": ["a", "a", "b"], "obs": [[0.5, 1], [0.25, 2], [-1, 3]], "action": [0, 1, 2]}
        columns |= {"reward": [1.5, 2, 4], "terminated": [False, False, True], "note": [None, "", "fell"]} | changes
        pq.write_table(pa.table({k: v for k, v in columns.items() if v is not None}), tmp_path / "log.parquet")
        return load_dataset(tmp_path / "log.parquet")

    return run


def test_parquet_has_lists_or_numbered_columns(load_parquet):
    assert_is_the_log(load_parquet())
    assert_is_the_log(load_parquet(episode=pa.array(["a", "a", "b"]).dictionary_encode()))
    assert_is_the_log(load_parquet(obs=None, obs_1=[1, 2, 3], obs_0=np.float32([0.5, 0.25, -1])))
    grids = np.arange(12.0).reshape(3, 2, 2).tolist()
    assert load_parquet(obs=pa.array(grids, pa.list_(pa.list_(pa.float32(), 2)))).observations.tolist() == grids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"obs": [[0, 1], [2], [3, 4]]}, "'obs' has a list of 1 in row 1"),
        ({"obs": [[0, 1], [2, 3], [4, None]]}, "observations is nan in row 2, entry 1"),
        ({"action": [0, None, 1]}, "'action' is empty in row 1"),
        ({"action": ["up", "up", "down"]}, "'action' must hold numbers, got string"),
        ({"episode": [[0], [0], [1]]}, "cannot be read as Parquet"),
    ],
)
def test_bad_parquet_is_refused_by_column_and_row(load_parquet, changes, message):
    with pytest.raises(DatasetError, match=message):
        load_parquet(**changes)
