import contextlib
import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from canter import LinearQuadraticEnv, VecEnv
from canter.envs.source import EnvSource
from canter.spaces import space_from_json, space_to_json
from tests.envs.collecting import collect
from tests.envs.host_envs import Masked, Scripted
from tests.support import run_python


def stacked(size=3, **options):
    return wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), size, **options)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (stacked, 3),
        (lambda: wrappers.RecordEpisodeStatistics(wrappers.ClipReward(wrappers.TimeLimit(stacked(), 9), 0, 1)), 3),
        (lambda: VecEnv([stacked(), stacked()]), 3),
        (lambda: SyncVectorEnv([stacked]), 3),
        (
            lambda: AsyncVectorEnv([lambda: wrappers.FrameStackObservation(Masked(infos={0: {}}), 3)], context="spawn"),
            3,
        ),
        (lambda: stacked(padding_type="zero"), 1),
        (lambda: VecEnv([stacked(), stacked(padding_type="zero")]), 1),
        (lambda: wrappers.NormalizeObservation(stacked()), 1),
        (lambda: wrappers.MaxAndSkipObservation(stacked()), 1),
        (lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([stacked])), 1),
        (lambda: wrappers.FrameStackObservation(Masked(), 3), 1),
        (lambda: gymnasium.make("CartPole-v1"), 1),
    ],
)
def test_only_an_untouched_stack_counts_as_one(make, expected):
    with contextlib.closing(EnvSource(make)) as source:
        assert source.frame_stack == expected


# Each space, two of its values, and what they are inside Canter.
LEAVES = {
    "bool": (spaces.Box(0, 1, (1,), bool), [[True], [False]], [[1], [0]]),
    "int8": (spaces.Box(-128, 127, (1,), np.int8), [[-128], [127]], [[-128], [127]]),
    "uint8": (spaces.Box(0, 255, (1,), np.uint8), [[255], [1]], [[255], [1]]),
    "uint16": (spaces.Box(0, 65535, (1,), np.uint16), [[65535], [256]], [[65535], [256]]),
    "int64": (spaces.Box(-np.inf, np.inf, (1,), np.int64), [[2**40], [-1]], [[2**40], [-1]]),
    "float16": (spaces.Box(-1, 1, (1,), np.float16), [[0.5], [-1]], [[0.5], [-1]]),
    "scalar": (spaces.Box(-np.inf, np.inf, (), np.float64), [0.25, 3], [0.25, 3]),
    "discrete": (spaces.Discrete(3, start=-1), [-1, 1], [0, 2]),
    "grid": (spaces.MultiDiscrete([[2, 3]], np.uint8, start=[[1, 4]]), [[[1, 6]], [[2, 4]]], [[[0, 2]], [[1, 0]]]),
    "bits": (spaces.MultiBinary([1, 2]), [[[0, 1]], [[1, 1]]], [[[0, 1]], [[1, 1]]]),
}


@pytest.mark.parametrize("kind", ["one process", "workers", "same step", "async"])
def test_every_observation_space_arrives_intact(kind):
    def nested(parts, dict_type=dict, tuple_type=tuple):
        return dict_type({"all": dict_type(parts), "pair": tuple_type([parts["discrete"], parts["scalar"]])})

    space = nested({name: leaf[0] for name, leaf in LEAVES.items()}, spaces.Dict, spaces.Tuple)
    script = [nested({name: np.array(leaf[1][i], leaf[0].dtype)[()] for name, leaf in LEAVES.items()}) for i in (0, 1)]
    make = functools.partial(Scripted, space, script)
    env = {
        "same step": lambda: VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP)),
        "async": lambda: AsyncVectorEnv([make] * 2, context="spawn"),
    }.get(kind, make)
    steps, _ = collect(env, 2, workers=int(kind == "workers"))
    for i, obs in enumerate((steps.obs, steps.next_obs)):
        expected = nested({name: leaf[2][i] for name, leaf in LEAVES.items()})
        assert jax.tree.map(lambda x: x[1, 1].tolist(), obs) == expected
    assert space_to_json(space_from_json(space_to_json(space))) == space_to_json(space)


def test_a_maker_that_forks_is_not_called_again_for_evaluation():
    run_python("""
from gymnasium.vector import AsyncVectorEnv
from canter.envs.source import EnvSource
from tests.envs.host_envs import Masked
made = []
source = EnvSource(lambda: made.append(AsyncVectorEnv([Masked], context="fork")) or made[-1])
with source.for_evaluation(1, None) as envs:
    assert envs.envs == made == made[:1]
assert not made[0].closed
source.close()
assert made[0].closed
""")


def test_the_linear_quadratic_env_has_its_port_unless_it_is_changed():
    env = LinearQuadraticEnv(2, 7)
    for source in (EnvSource(env), EnvSource(lambda: LinearQuadraticEnv(2, 7))):
        assert (source.name, source.jax_env.max_episode_steps, source.fixed_n_envs) == ("LinearQuadraticEnv", 7, None)
        with source.for_evaluation(3, None) as envs:
            assert [type(member) for member in envs.envs] == [LinearQuadraticEnv] * 3
    for changed in (wrappers.TimeLimit(env, 3), type("Windy", (LinearQuadraticEnv,), {})(2, 7)):
        assert EnvSource(changed).jax_env is None
