import argparse
import dataclasses
import functools
import shutil
import subprocess
import sys
import uuid

import envpool
import gymnasium
import gymnax
import h5py
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.classic_control import AcrobotEnv, CartPoleEnv
from gymnasium.envs.registration import WrapperSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from mpe2 import simple_spread_v4

from canter import LinearQuadraticEnv, Trainer, VecEnv
from canter.envs.builtin.classic_control import Pendulum
from canter.envs.by_name import env_named, is_maker
from canter.envs.identity.variant import variant_of
from canter.envs.source import EnvSource
from canter.reports.comparison import sort_into_tasks
from canter.reports.reading import read_runs
from tests.support import Recorder

make = gymnasium.make
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered", "ignore:.*Overriding", "ignore:.*out of date")


def variant(given):
    env = env_named(given) if isinstance(given, str) else given
    made = env() if is_maker(env) else env
    try:
        return variant_of(given, made)
    finally:
        if isinstance(made, AsyncVectorEnv):
            made.close()


class Flat(gymnasium.Env):
    wind = 0

    def __init__(self, pay=1.0, high=1.0, size=2, cash=10, goal=None, seen=None, seed=None, **options):
        self.reward, self.cash, self.seen, self.options = pay, cash, seen, options
        self.gravity = 9.8
        self.steps = 0
        self.grid = np.zeros(size)
        self.goal = np.random.rand() if goal is None else goal
        self.observation_space = spaces.Box(0, high, (2,))
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps += 1
        self.cash -= 1
        self.grid[0] = self.reward
        if self.seen is not None:
            self.seen.append(action)
        return np.zeros(2, np.float32), self.reward, False, False, {}


class Scaled(gymnasium.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self._factor = factor


class Breezy(Pendulum):
    def __init__(self, wind=0.0):
        self.wind = wind


@dataclasses.dataclass(frozen=True)
class Frozen(Pendulum):
    wind: float = 0.0


class Configured(Flat):
    def __init__(self, config):
        super().__init__(config.pay)
        self.config = config


class Motor:
    def __init__(self, power=1):
        self.power = power


class Track(Flat):
    def __init__(self, config=None, level="easy", motor=None, start=None, env_id=0):
        config = config or {}
        self.length = int(config.get("length", 5))
        if level == "hard":
            self.bends = 9
        else:
            self.bends = 2
        self.motor = motor
        self.start = self.pick() if start is None else start
        self.env_id = env_id

    def pick(self):
        return np.random.rand()


@dataclasses.dataclass
class Options:
    pay: float = 1.0
    drag: float = 0.0
    resume: bool = False


def drag_in(options):
    return options.drag


class Defaulted(Flat):
    def __init__(self, options=None):
        super().__init__()
        self.options = options or Options()

    def step(self, action):
        return np.zeros(2, np.float32), self.options.pay - drag_in(self.options), False, False, {}


def patched(env, **attributes):
    vars(getattr(env, "unwrapped", env)).update(attributes)
    return env


def paying(pay):
    class Local(Flat):
        def step(self, action):
            return np.zeros(2, np.float32), pay, False, False, {}

    return Local()


def pool(name="CartPole-v1", **options):
    return envpool.make_gymnasium(name, num_threads=1, **options)


def pendulums(**params):
    env, defaults = gymnax.make("Pendulum-v1")
    return env, defaults.replace(**params)


SIZE = 5
PLAIN = {
    "id": "CartPole-v1",
    "id with arguments": "FrozenLake8x8-v1",
    "MuJoCo": "Hopper-v5",
    "older MuJoCo": "Hopper-v4",
    "Canter's id": "canter/CartPoleNoVelocity-v1",
    "gymnax id with filled defaults": "gymnax/FourRooms-misc",
    "gymnax id": "gymnax/Breakout-MinAtar",
    "MPE id": "mpe2/simple_spread_v4",
    "MPE object": lambda: simple_spread_v4.parallel_env(N=3, render_mode="rgb_array"),
    "defaults spelt out": lambda: make("Pendulum-v1", g=10, max_episode_steps=200, disable_env_checker=True),
    "shown and counted": lambda: wrappers.RecordEpisodeStatistics(make("CartPole-v1", render_mode="rgb_array_list")),
    "a longer limit on top": lambda: wrappers.TimeLimit(make("CartPole-v1"), 900),
    "sync": lambda: wrappers.vector.RecordEpisodeStatistics(gymnasium.make_vec("CartPole-v1", 3, "sync")),
    "native": lambda: gymnasium.make_vec("CartPole-v1", 3),
    "class": Flat,
    "seed": lambda: Flat(1, seed=4),
    "bounds": lambda: Flat(high=2.0),
    "drawn argument": lambda: Flat(np.random.rand()),
    "a default that is drawn, and a place in a batch": lambda: Track(env_id=3),
    "JAX": Breezy,
    "gymnax": pendulums,
}
CHANGED = [
    (lambda: Flat(100.0), "pay=100"),
    (functools.partial(Flat, 0.5, size=3), "pay=0.5, size=3"),
    (lambda: Scaled(Flat(size=SIZE + 1), 0.1), "size=6, Scaled(factor=0.1)"),
    (lambda: Flat(goal=0.5, cash=3), "cash=3, goal=0.5"),
    (lambda: patched(Flat(), gravity=3.7, wind=2), "gravity=3.7, wind=2"),
    (lambda: Track({"length": 9}, "hard", start=0.5), "bends=9, config={length=9}, level='hard', start=0.5"),
    (Track({"length": 9}, "hard"), "bends=9, length=9"),
    (lambda: Track(motor=Motor(3)), "motor={power=3, type=Motor}"),
    (lambda: Track(env_id="MiniGrid-DoorKey-8x8-v0"), "env_id='MiniGrid-DoorKey-8x8-v0'"),
    (Defaulted(Options(2, 3, resume=True)), "options={drag=3, pay=2}"),
    (lambda: Defaulted({"pay": 2, "total_steps": 1000}), "options={pay=2}"),
    (Flat(port_capacity=3, port=80, results_dir="a", job_id=7), "options={port_capacity=3}"),
    (lambda: paying(3), "pay=3"),
    (lambda: Configured(argparse.Namespace(pay=2, total_steps=1000)), "config={pay=2}"),
    (lambda: make("Pendulum-v1", g=3.7), "g=3.7"),
    (lambda: make("CartPole-v1", max_episode_steps=100), "max_episode_steps=100"),
    (lambda: make("CartPole-v1").unwrapped, "max_episode_steps=None"),
    (lambda: patched(make("CartPole-v1"), length=2.0), "length=2"),
    (lambda: patched(make("Acrobot-v1"), book_or_nips="nips"), "book_or_nips='nips'"),
    (lambda: make("FrozenLake-v1", is_slippery=False), "is_slippery=False"),
    (lambda: make("Hopper-v5", healthy_z_range=(0.5, 9)), "healthy_z_range=[0.5, 9]"),
    (lambda: wrappers.FrameStackObservation(make("CartPole-v1"), 3), "FrameStackObservation(stack_size=3)"),
    (lambda: gymnasium.make_vec("Pendulum-v1", 2, "sync", g=3.7), "g=3.7"),
    (lambda: gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=9), "max_episode_steps=9"),
    (lambda: wrappers.vector.ClipReward(SyncVectorEnv([Flat]), -1, 1), "ClipReward(max_reward=1, min_reward=-1)"),
    (lambda: VecEnv([Flat(3), Flat(2), Flat(3)]), "pay=2 | pay=3"),
    (lambda: Breezy(2.0), "wind=2"),
    (lambda: Frozen(2.0), "wind=2"),
    (lambda: patched(Pendulum(), max_episode_steps=9), "max_episode_steps=9"),
    (lambda: pendulums(g=3.7), "g=3.7"),
    (lambda: gymnax.make("Catch-bsuite", rows=7), "rows=7"),
    (lambda: LinearQuadraticEnv(2, 7, max_action=3), "dim=2, max_action=3, max_steps=7"),
    (lambda: simple_spread_v4.parallel_env(max_cycles=50), "max_cycles=50"),
]


@pytest.mark.parametrize("given", PLAIN.values(), ids=PLAIN)
def test_what_changes_nothing_for_learning_is_no_variant(given):
    assert variant(given) == ""


@pytest.mark.parametrize(("given", "expected"), CHANGED, ids=[text for _, text in CHANGED])
def test_a_variant_says_what_was_changed(given, expected):
    assert variant(given) == expected


def test_a_pool_is_known_by_its_config_without_its_size_and_seed():
    assert variant(pool(num_envs=2, seed=1)) == variant(pool(num_envs=3, seed=[4, 5, 6]))
    assert variant(pool(max_episode_steps=9)) == "max_episode_steps=9"


def test_functions_are_told_apart_by_what_they_compute():
    def scaled(factor):
        return lambda reward: reward * factor

    functions = [lambda r: r * 2, lambda r: r * 3, lambda r: r + 2, scaled(4), scaled(5), np.sign, np.tanh]
    found = [variant(wrappers.TransformReward(Flat(), function)) for function in [*functions, lambda r: r * 2]]
    assert len(set(found)) == len(functions) and found[0] == found[-1]


def test_data_is_told_apart_by_its_content_and_a_file_by_its_name():
    found = [variant(Flat(np.arange(100) * scale)) for scale in (1, 2, 1)]
    assert found[0] == found[2] != found[1] and found[0].startswith("pay=array[100]#")
    assert variant(Flat("/one/train.csv")) == variant(Flat("other/train.csv")) == "pay='train.csv'"
    assert variant(Flat("BTC/USD")) != variant(Flat("ETH/USD"))
    assert len(variant(Flat(list(range(1000))))) <= 50


def test_data_on_disk_is_not_read_and_long_data_is_sampled(tmp_path):
    np.savez(tmp_path / "prices.npz", low=np.zeros(3))
    with h5py.File(tmp_path / "big.h5", "w") as file, np.load(tmp_path / "prices.npz") as archive:
        found = [variant(Flat(x)) for x in (file.create_dataset("x", (2**40,), "f8", chunks=(8,)), file, archive)]
    assert found == ["pay=/x in 'big.h5'", "pay='big.h5'", "pay='prices.npz'"]
    long = (range(10**12), range(10**12 + 1), "a" * 10**6, "b" * 10**6)
    assert len({variant(Flat(x)) for x in long}) == len(long)


def test_an_env_whose_settings_cannot_be_read_trains_as_a_variant():
    class Touchy:
        def __array__(self, *arguments, **options):
            raise OSError

    assert EnvSource(Flat(1, touchy=Touchy())).variant == "unreadable settings"


def test_a_maker_may_name_what_is_not_set_yet():
    def maker():
        return Flat(2) if SIZE else later

    assert variant(maker) == "pay=2"
    later = None


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_goes_on_in_an_object_or_in_the_function_that_makes_it(order, tmp_path, capsys):
    first, second = [Flat(2, size=3), lambda: Flat(2, size=3)][::order]
    Trainer(Recorder(n_steps=1, n_envs=1, window=1, batch_size=1), first, log_dir=tmp_path).train(2)
    assert Trainer.from_checkpoint(tmp_path, second, Recorder).train(1)["step"] == 3
    assert "Replay starts empty" not in capsys.readouterr().err
    Trainer.from_checkpoint(tmp_path / "checkpoint.safetensors", Flat(3), Recorder).train(1)
    assert "the env is now Flat (pay=3)" in capsys.readouterr().err


def test_playing_changes_no_variant():
    for env in (Flat(2, seen=[]), make("Pendulum-v1", g=3), wrappers.NormalizeObservation(make("CartPole-v1"))):
        before = variant(env)
        env.reset(seed=1)
        env.step(env.action_space.sample())
        assert variant(env) == before != ""


def test_an_array_that_the_env_edits_is_its_state():
    class Board(Flat):
        def __init__(self, cells):
            self.cells = cells

        def step(self, action):
            self.cells[action] += 1

    assert variant(Board(np.zeros(2))) == ""


def test_no_secret_is_shown():
    secrets = {"api_key": "one", "apiToken": "two", "db_password": 3, "account": "sk-four", "feed": "https://a:five@b"}
    found = variant(Flat(**secrets, broker={"secret": "six", "fee": 0.5}))
    assert found.startswith("options={account='...', broker={fe")
    assert {variant(Flat(text)) for text in ("a1B2" * 8, str(uuid.UUID(int=7)), "me@mail.example")} == {"pay='...'"}
    assert variant(Flat({"max_tokens": 3, "feed": secrets["feed"]})) == "pay={feed='...', max_tokens=3}"
    assert variant(Flat({"pay": 2} | dict(list(secrets.items())[:3]))) == "pay={pay=2}"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"max_episode_steps": 50}, "max_episode_steps=50"),
        ({"kwargs": {"sutton_barto_reward": True}}, "sutton_barto_reward=True"),
        ({"entry_point": type("Mine", (CartPoleEnv,), {})}, "Mine, max_episode_steps=500"),
        ({"entry_point": "gymnasium.envs.classic_control.acrobot:AcrobotEnv"}, "AcrobotEnv, max_episode_steps=500"),
        (
            {"additional_wrappers": (WrapperSpec("ClipReward", "gymnasium.wrappers:ClipReward", {"max_reward": 0}),)},
            "ClipReward(max_reward=0)",
        ),
    ],
)
def test_an_id_that_is_registered_anew_is_a_variant_and_has_no_port(changes, expected, monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "CartPole-v1", dataclasses.replace(gymnasium.spec("CartPole-v1"), **changes)
    )
    source = EnvSource("CartPole-v1")
    assert (source.variant, source.jax_env) == (expected, None)


@pytest.mark.parametrize(("name", "value"), [("LINK_MASS_1", 3.0), ("step", lambda self, action: None)])
def test_a_patched_class_is_a_variant_and_has_no_port(name, value, monkeypatch):
    monkeypatch.setattr(AcrobotEnv, name, value)
    source = EnvSource("Acrobot-v1")
    assert source.variant.startswith(f"{name}=") and source.jax_env is None


def test_a_class_that_takes_a_known_name_is_a_variant():
    spread = type("Mine", (type(simple_spread_v4.raw_env()),), {})
    breakout = type("Mine", (type(gymnax.make("Breakout-MinAtar")[0]),), {})
    assert variant(spread) == variant(breakout) == "Mine"
    assert variant(type("simple_spread_v4", (Flat,), {})) == "simple_spread_v4"


FILE = """
from tests.envs.test_identity import Flat, wrappers
def Easy(): return Flat(100.0)
def Hard(): return Flat(size=9)
def Shaped():
    env = Flat({"b", "a", "c"})
    env.bonus = 2
    return wrappers.TransformReward(env, lambda r: r / 10)
"""


def test_the_functions_of_a_file_differ_wherever_it_is(tmp_path):
    (tmp_path / "envs.py").write_text(FILE)
    shutil.copy(tmp_path / "envs.py", tmp_path / "moved.py")
    here, there = (
        [variant(f"{tmp_path / file}.py:{n}") for n in ("Easy", "Hard", "Shaped")] for file in ("envs", "moved")
    )
    assert here == there and here[:2] == ["pay=100", "size=9"]
    assert here[2].startswith("bonus=2, pay=['a', 'b', 'c'], TransformReward(func=lambda#")


@pytest.mark.extended
def test_another_process_finds_the_same_variant(tmp_path):
    (tmp_path / "envs.py").write_text(FILE)
    name = f"{tmp_path}/envs.py:Shaped"
    code = f"from tests.envs.test_identity import variant; print(variant({name!r}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == variant(name)


@pytest.mark.extended
def test_the_members_in_a_vector_envs_workers_are_read_there():
    members = [functools.partial(make, "Pendulum-v1", g=g) for g in (3, 4)]
    assert variant(lambda: AsyncVectorEnv(members, context="spawn")) == "g=3 | g=4"


MAZE = """
import gymnasium
PRIZE = {prize}
class Maze(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        {remark}
        return 0, {{}}
    def step(self, action):
        return 0, {scale} * PRIZE, True, False, {{}}
"""


def test_classes_of_one_name_are_not_pooled_unless_their_code_is_the_same(tmp_path):
    versions = [(1, 1, ""), (1, 1, '"""A docstring."""  # And a comment.'), (1, 2, ""), (2, 1, "")]
    for seed, (prize, scale, remark) in enumerate(versions):
        (file := tmp_path / f"maze_{seed}.py").write_text(MAZE.format(prize=prize, scale=scale, remark=remark))
        trainer = Trainer(Recorder(n_steps=1), f"{file}:Maze", seed=seed, log_dir=tmp_path / "runs" / str(seed))
        trainer.train(1)
    tasks = sort_into_tasks(read_runs([tmp_path / "runs"]))
    assert [[run.seed for run in task.runs] for task in tasks] == [[0, 1], [2], [3]]
    assert len({task.name for task in tasks}) == 3

    edited = Trainer.from_checkpoint(tmp_path / "runs" / "0", f"{file}:Maze", Recorder)
    assert edited.train(1)["mean_reward"] == 2
