"""The same run on the GPU, on the CPU, and on the device that Canter picks, at sizes on both sides of its choice."""

import contextlib
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from benchmarks.gpu.envs import Screen
from benchmarks.gpu.rows import Rows, Values
from benchmarks.gpu.timing import Timed, platform_of
from benchmarks.harness import take_turns
from benchmarks.offline import arrays
from canter import Dataset, Trainer
from canter.training.device_choice import Work, estimated_times


class Case(NamedTuple):
    """The config is over the defaults. With no env it learns from a dataset, and a step is an update."""

    algorithm: str
    env: Any
    config: dict[str, Any]
    loop: str = "auto"

    def trainer(self, device: str | None) -> Trainer:
        dataset = None if self.env else Dataset.from_arrays(**arrays())
        options = {"dataset": dataset, "device": device, "loop": self.loop, "progress": False}
        return Trainer(self.algorithm, self.env, self.config, **options)


def wide(width: int) -> dict[str, Any]:
    return {"hidden_sizes": [width, width]}


CARTPOLE, PENDULUM = "CartPole-v1", "Pendulum-v1"
_FEW_FRAMES = {"buffer_size": 10_000, "learning_starts": 200, "batch_size": 32}
FIRST = {
    "PPO CartPole": Case("ppo", CARTPOLE, {}),
    "SAC Pendulum": Case("sac", PENDULUM, {}),
    "PPO CartPole, 1,024 envs": Case("ppo", CARTPOLE, {"n_envs": 1_024}),
    "SAC Pendulum, 256x256": Case("sac", PENDULUM, wide(256)),
    "SAC, Python Pendulum, 256x256": Case("sac", PENDULUM, wide(256), "host"),
    "DQN CartPole": Case("dqn", CARTPOLE, {}),
    "PPO Pendulum, 256x256": Case("ppo", PENDULUM, wide(256)),
    "PPO, Python CartPoles": Case("ppo", CARTPOLE, {}, "host"),
}
FURTHER = {
    **{f"PPO CartPole, {n:,} envs": Case("ppo", CARTPOLE, {"n_envs": n}) for n in (64, 256, 4_096)},
    **{f"SAC Pendulum, {n}x{n}": Case("sac", PENDULUM, wide(n)) for n in (128, 512)},
    "DQN, 84x84x4 images": Case("dqn", Screen(), _FEW_FRAMES),
    "IQL, a dataset": Case("iql", None, {}),
    **{f"SAC, Python Pendulum, {n}x{n}": Case("sac", PENDULUM, wide(n), "host") for n in (128, 512)},
    "DQN, Python CartPole": Case("dqn", CARTPOLE, {}, "host"),
    **{f"PPO Pendulum, {n}x{n}": Case("ppo", PENDULUM, wide(n)) for n in (128, 512)},
    "PPO, Python Pendulums, 256x256": Case("ppo", PENDULUM, wide(256), "host"),
    "DQN CartPole, 512x512": Case("dqn", CARTPOLE, wide(512)),
    "Recurrent PPO CartPole": Case("recurrent_ppo", CARTPOLE, {}),
    "Dreamer CartPole": Case("dreamer", CARTPOLE, {}),
}


def estimates(trainer: Trainer, case: Case) -> Values:
    """The steps a second that the choice of device expects, which the measured ones are there to correct."""
    run, online = trainer._run, trainer._run.record.online
    work, rule = Work.of(run.source if case.env else None, case.loop, online), run.learner.rule
    cpu, gpu = (1e6 * run.stride / time for time in estimated_times(rule, run.learner.algorithm, work, 1))
    return {"GPU, estimated": gpu, "CPU, estimated": cpu, "Multiplications": rule.multiplications}


def compare(case: Case, rows: Rows) -> Values:
    seconds, rounds = (0.01, 1) if rows.tiny else (0.6, 2)
    with contextlib.ExitStack() as stack:

        def make(device: str | None) -> Trainer:
            return stack.enter_context(case.trainer(device))

        devices = {"GPU": rows.device, "CPU": "cpu", "Picked": None}
        timed = {name: Timed(partial(make, device), seconds) for name, device in devices.items()}
        speeds = {name: figures["speed"].values for name, figures in take_turns(timed, rounds).items()}
        gpu, cpu, picked = map(median, speeds.values())
        return {
            **speeds,
            "Picks": platform_of(timed["Picked"].trainer),
            "GPU over CPU": gpu / cpu,
            "Picked over the faster": picked / max(gpu, cpu),
            **estimates(timed["Picked"].trainer, case),
            **{f"Seconds to start, {name}": timed[name].seconds_to_start for name in ("GPU", "CPU")},
        }


def devices(rows: Rows, cases: dict[str, Case] = FIRST) -> None:
    chosen = list(cases.items())[: 1 if rows.tiny and not rows.pattern else None]
    rows.measure({label: partial(compare, case, rows) for label, case in chosen})


def sizes(rows: Rows) -> None:
    devices(rows, FURTHER)
