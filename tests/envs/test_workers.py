import contextlib
import functools
import os

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv

from canter import EnvError, Trainer
from canter.envs.source import EnvSource
from tests.envs.suite_envs import Walk
from tests.probe_envs import Counter, FailsInAWorker
from tests.support import TINY_PPO, run_python, weights


def env_processes():
    children = psutil.Process().children(recursive=True)
    return {p.pid for p in children if p.status() != "zombie" and "resource_tracker" not in " ".join(p.cmdline())}


def test_workers_change_no_result_and_end_with_the_trainer():
    before, results = env_processes(), []
    for workers in (0, 2):
        with Trainer("ppo", "Hopper-v5", TINY_PPO | {"n_envs": 5}, env_workers=workers) as trainer:
            metrics = trainer.train(400)
            assert len(env_processes() - before) == 2 * workers  # Each has a supervisor.
            results.append((weights(trainer), metrics["mean_reward"]))
    np.testing.assert_array_equal(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]
    assert env_processes() == before


def test_a_worker_is_a_fresh_process_without_jax():
    def make():
        import sys

        env = gymnasium.make("CartPole-v1")
        print("what an env prints must not reach the replies")
        return gymnasium.wrappers.TransformReward(env, lambda _: float("jax" in sys.modules))

    with Trainer("ppo", make, TINY_PPO, env_workers=1) as trainer:
        trainer.train(400)
        returns = {(total > 0) for total, _ in trainer._run.episodes.recent}
    assert returns == {True, False}


def test_an_id_registered_by_a_script_with_no_main_guard_reaches_workers():
    run_python(f"""
import gymnasium
from canter import Trainer
from tests.probe_envs import Counter
class Mine(Counter): ...
gymnasium.register("Mine-v0", "__main__:Mine", disable_env_checker=True)
assert Trainer("ppo", "Mine-v0", {TINY_PPO!r}, env_workers=1).train(16)["mean_reward"] == 2
""")


def test_an_env_that_raises_here_is_named():
    lengths = iter([None, None, 3])
    trainer = Trainer("ppo", lambda: Counter(fails_at=next(lengths)), TINY_PPO | {"n_envs": 3})
    with pytest.raises(
        EnvError, match=r"Env 2 failed in step: RuntimeError: the gripper jammed .*probe_envs.py"
    ) as info:
        trainer.train(100)
    assert isinstance(info.value.__cause__, RuntimeError)


@pytest.mark.parametrize(
    ("crash", "message"),
    [(False, "Env 2 failed in step: .*gripper jammed"), (True, "envs 2 to 3 died with exit status 9")],
)
def test_an_env_that_fails_in_a_worker_is_named_and_leaves_no_process(crash, message):
    before = env_processes()
    make = functools.partial(FailsInAWorker, os.getpid(), crash)
    with pytest.raises(EnvError, match=message):
        Trainer("ppo", make, TINY_PPO | {"n_envs": 4}, env_workers=1).train(100)
    assert env_processes() == before


@pytest.mark.filterwarnings("ignore:.*ERROR")
def test_an_env_that_raises_in_gymnasiums_worker_is_named_and_leaves_no_process():
    before = env_processes()
    envs = AsyncVectorEnv([Counter, functools.partial(Counter, fails_at=3)], context="spawn")
    with pytest.raises(EnvError, match=r"Env 1 failed in step: .*gripper jammed"):
        Trainer("ppo", envs, TINY_PPO).train(100)
    assert env_processes() == before


def test_a_class_made_inside_a_function_reaches_a_worker_and_its_records_come_back():
    script = {"__name__": "__main__", "gymnasium": gymnasium, "ACTIONS": gymnasium.spaces.Discrete(3), "Walk": Walk}
    code = """
def make():
    class Longer(Walk):
        action_space = ACTIONS
        def action_masks(self):
            return [*super().action_masks(), False]
    return gymnasium.wrappers.ClipReward(gymnasium.wrappers.RecordEpisodeStatistics(Longer()), 0, 1)
"""
    exec(code, script)
    with contextlib.closing(EnvSource(script["make"]).open(3, 1)) as envs:
        envs.reset_all(0)
        steps = [envs.step(np.full(3, action)) for action in (0, 1, 0)]
    assert [step.recorded for step in steps] == [{}, {}, dict.fromkeys(range(3), 7.5)]
