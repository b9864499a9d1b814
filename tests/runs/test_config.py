import math

import numpy as np
import pytest

from canter import InvalidHyperparameter, Schedule, Trainer
from canter.algorithms import DQN, PPO, SAC
from canter.config.files import parse_assignments, read_config
from canter.config.kinds import as_plain

LINES = {
    "yaml": lambda pairs: "".join(f"{key}: {value}\n" for key, value in pairs.items()),
    "toml": lambda pairs: "".join(f"{key} = {value}\n" for key, value in pairs.items()),
    "json": lambda pairs: "{\n" + ",\n".join(f'"{key}": {value}' for key, value in pairs.items()) + "\n}",
}


@pytest.fixture(params=[*LINES, "--set"])
def written(request, tmp_path):
    def read(**pairs):
        if request.param == "--set":
            return parse_assignments([f"{key}={value}" for key, value in pairs.items()])
        path = tmp_path / f"config.{request.param}"
        path.write_text(LINES[request.param](pairs))
        return read_config(path)

    return read


def test_numbers_are_read_as_people_write_them(written):
    config = written(learning_rate="3e-4", buffer_size="1e6", gamma="1", double="true", hidden_sizes="[32, 16]")
    assert isinstance(config["learning_rate"], float)
    dqn = DQN(**config)
    assert [repr(x) for x in (dqn.learning_rate, dqn.buffer_size, dqn.gamma)] == ["0.0003", "1000000", "1.0"]
    assert (dqn.double, dqn.hidden_sizes) == (True, (32, 16))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ({"n_steps": "1.5"}, "n_steps must be a whole number .* got 1.5"),
        ({"total_timesteps": "1.5"}, "total_timesteps must be a whole number"),
        ({"gamma": "1.5"}, "gamma must be a number from 0 to 1, got 1.5"),
        ({"gama": "0.9"}, "Unknown ppo key 'gama'. Did you mean 'gamma'"),
        ({"Learning_Rate": "0.1"}, "Did you mean 'learning_rate'"),
    ],
)
def test_mistakes_are_refused_by_name(written, pairs, message):
    with pytest.raises(InvalidHyperparameter, match=message):
        Trainer("ppo", "CartPole-v1", written(**pairs))


@pytest.mark.parametrize(
    "keys",
    [
        {"gamma": math.nan},
        {"learning_rate": math.inf},
        {"learning_rate": True},
        {"n_epochs": True},
        {"n_epochs": 0},
        {"hidden_sizes": 64},
        {"hidden_sizes": [64, 0]},
        {"activation": "sigmoid"},
        {"gamma": {"start": 0.9, "end": 2}},
        {"gamma": {"start": 0.9}},
        {"gamma": {"start": 0.9, "end": 1, "fraction": 0}},
        {"gamma": {"start": 0.9, "ned": 1}},
        {"n_steps": Schedule(1, 2)},
    ],
)
def test_an_algorithm_object_is_checked_too(keys):
    with pytest.raises(InvalidHyperparameter, match=next(iter(keys))):
        PPO(**keys)


def test_a_resolved_config_reads_back_as_itself():
    sac = SAC(ent_coef={"start": 1, "end": 0.1, "shape": "cosine"}, batch_size=np.int64(7), tau=np.float32(0.5))
    assert sac.ent_coef == Schedule(1.0, 0.1, shape="cosine")
    assert SAC(**as_plain(sac)) == sac


@pytest.mark.parametrize("kind", LINES)
def test_a_byte_order_mark_and_crlf_change_nothing(kind, tmp_path):
    path = tmp_path / f"config.{kind.upper()}"
    path.write_text(LINES[kind]({"gamma": 0.5, "n_envs": 2}), encoding="utf-8-sig", newline="\r\n")
    assert read_config(path) == {"gamma": 0.5, "n_envs": 2}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.ini", b"", "must end in one of"),
        ("c.toml", b"", "holds nothing"),
        ("c.yaml", b"- 1", "must map keys to values"),
        ("c.yaml", b"a: [1", "line 1"),
        ("c.yaml", b"a: 1\na: 2", "duplicate key"),
        ("c.json", b'{"a": 1, "a": 2}', "given twice"),
        ("c.toml", b"a = ", "Cannot read"),
        ("c.yaml", "a: 1".encode("utf-16"), "save it as UTF-8"),
        ("c.yaml", b"a: !!python/name:os.getcwd", "could not determine a constructor"),
        ("c.yaml", b"#" * 100_000, "larger than the limit"),
        ("c.yaml", b"a: " + b"[" * 30_000, "nested too deeply"),
        ("c.toml", b"a." * 30_000 + b"a = 1", "nested too deeply"),
        ("c.yaml", b"[[1]]: 2", "YAML cannot build"),
        ("c.yaml", b"a: !!bool maybe", "YAML cannot build.*maybe"),
        ("c.yaml", b"a: !!int ''", "YAML cannot build"),
        ("c.yaml", b"a: !!omap [b: 1, b: 2]", "YAML cannot build"),
        ("c.json", b"[" * 30_000, "nested too deeply"),
        ("c.toml", b"a = " + b"[" * 30_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_by_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidHyperparameter, match=message):
        read_config(tmp_path / name)


@pytest.mark.parametrize("assignment", ["gamma", "gamma=", "=1", "hidden_sizes=[1", "gamma=" + "[" * 50])
def test_a_malformed_assignment_is_refused(assignment):
    with pytest.raises(InvalidHyperparameter):
        parse_assignments([assignment])


def test_a_file_without_an_end_is_too_large(tmp_path):
    (tmp_path / "c.yaml").symlink_to("/dev/zero")
    with pytest.raises(InvalidHyperparameter, match="larger than the limit"):
        read_config(tmp_path / "c.yaml")


def chain(first, link, length, width=9):
    """A YAML map in which each entry names the one before it `width` times."""
    rest = (f"a{n}: &a{n} " + link % ", ".join([f"*a{n - 1}"] * width) for n in range(1, length))
    return "{" + ", ".join([f"a0: &a0 {first}", *rest]) + "}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (chain("{k: 1}", "{<<: [%s]}", 11), "expand to more than"),
        (chain("{k: 1}", "{<<: [%s]}", 28, width=2), "expand to more than"),
        (chain("{}", "{<<: [%s]}", 11), "expand to more than"),
        (chain("1", "[%s]", 12), "expand to more than"),
        (chain("1", "{? [%s] : 1}", 12), "expand to more than"),
        (chain("x" * 10_000, "[%s]", 2, width=1000), "expand to more than"),
        (chain("1", "[%s]", 200, width=1), "nested too deeply"),
        ("{a: &a [*a]}", "nested too deeply"),
        ("&a {<<: *a}", "nested too deeply"),
    ],
    ids=["merges", "pairs", "empty", "lists", "keys", "long text", "deep", "cycle", "merges itself"],
)
def test_aliases_that_expand_without_bound_are_refused(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InvalidHyperparameter, match=message):
        read_config(tmp_path / "c.yaml")
    with pytest.raises(InvalidHyperparameter, match=message) as error:
        parse_assignments([f"hidden_sizes={text}"])
    assert len(str(error.value)) < 500


def test_ordinary_anchors_and_merges_are_read(tmp_path):
    (tmp_path / "c.yaml").write_text("""
learning_rate: &fading {start: &rate 3e-4, end: 0}
clip_range: &clip {<<: *fading, start: 0.2}
ent_coef: {<<: [{shape: cosine}, *clip], end: *rate}
""")
    assert read_config(tmp_path / "c.yaml") == {
        "learning_rate": {"start": 3e-4, "end": 0},
        "clip_range": {"start": 0.2, "end": 0},
        "ent_coef": {"start": 0.2, "end": 3e-4, "shape": "cosine"},
    }
    assert parse_assignments(["x=" + chain("{k: 1}", "{<<: %s}", 20, width=1)])["x"]["a19"] == {"k": 1}


def test_a_huge_value_gets_a_short_message():
    value = 1
    for _ in range(12):
        value = [value] * 9
    with pytest.raises(InvalidHyperparameter, match="hidden_sizes must be") as error:
        PPO(hidden_sizes=value)
    assert len(str(error.value)) < 500
