"""Each model-free algorithm's speed, beside what its network passes imply at the rate of PPO or of SAC."""

import time
import warnings
from functools import partial
from typing import NamedTuple

from benchmarks.harness import Figure, print_table, take_turns
from benchmarks.workloads import AS_THE_PEERS, Passes

TURN_SECONDS = 0.3


class Row(NamedTuple):
    reference: str
    env: str
    config: dict[str, object]
    flops_per_step: float


def rollout_rows() -> dict[str, Row]:
    """PPO's training row: 8 envs x 128 steps, 4 epochs, batch 256, 64x64."""
    actor, critic = Passes.of(4, 64, 64, 2), Passes.of(4, 64, 64, 1)
    recurrent = 2 * (4 + 64) * 4 * 64 + Passes.of(64, 64, 2).forward  # An LSTM's four gates, and a layer after it.
    collecting, baseline = actor.forward + 2 * critic.forward, 4 * critic.learning
    # A Fisher product pushes a direction forward, which is two products a layer, and then passes back.
    fisher = 10 * (actor.forward + actor.learning)
    flops = {
        "vpg": collecting + actor.learning + baseline,
        "a2c": collecting + actor.learning + critic.learning,
        "impala": actor.forward + critic.forward + actor.learning + critic.learning,
        "ppo": collecting + 4 * actor.learning + baseline,
        "trpo": collecting + actor.learning + fisher + actor.forward + baseline,
        "recurrent_ppo": (3 + 4 * 2 * 3) * recurrent,
        "pqn": 2 * actor.forward + 4 * actor.learning,
    }
    epochs = {"n_epochs": 4, "batch_size": 256}
    keys = {"a2c": {}, "impala": {}, "trpo": epochs | {"cg_max_steps": 10}}
    keys |= {"pqn": epochs | {"hidden_sizes": (64, 64)}, "recurrent_ppo": epochs | {"sequence_length": 16}}
    shape = {"n_envs": 8, "n_steps": 128}
    return {name: Row("ppo", "CartPole-v1", shape | keys.get(name, epochs), count) for name, count in flops.items()}


def replay_rows() -> dict[str, Row]:
    """SAC's training row: an update on 256 samples for each step, 256x256."""
    actor, critic, quantiles = Passes.of(3, 256, 256, 2), Passes.of(4, 256, 256, 1), Passes.of(4, 256, 256, 25)

    def fitting(critic: Passes, count: int) -> float:
        return actor.forward + count * (critic.forward + critic.learning)

    def climbing(critic: Passes, count: int) -> float:
        return actor.learning + count * critic.to_input

    flops = {
        "dqn": critic.forward + critic.learning,
        "ddpg": fitting(critic, 1) + climbing(critic, 1),
        "td3": fitting(critic, 2) + climbing(critic, 1) / 2,
        "sac": fitting(critic, 2) + climbing(critic, 2),
        "crossq": actor.forward + 4 * critic.learning + climbing(critic, 2) / 3,
        "tqc": fitting(quantiles, 2) + climbing(quantiles, 2),
        "mpo": 2 * actor.forward + (2 + 20) * critic.forward + critic.learning + actor.learning,
        "awr": critic.forward + critic.learning + actor.learning,
    }
    shape = {"n_envs": 1, "train_freq": 1, "learning_starts": 16, "hidden_sizes": (256, 256)}
    keys = {
        "awr": {"batch_size": 16, "n_steps": 16},
        "dqn": AS_THE_PEERS["dqn"],
        "crossq": {"critic_hidden_sizes": None},
    }
    return {
        name: Row(
            "sac",
            "CartPole-v1" if name == "dqn" else "Pendulum-v1",
            shape | {"batch_size": 256} | keys.get(name, {}),
            actor.forward + 256 * count,
        )
        for name, count in flops.items()
    }


def timed_turn(trainer, steps: list[int]) -> dict[str, float]:
    before, start = trainer.num_timesteps, time.perf_counter()
    trainer.train(steps[0])
    speed = (trainer.num_timesteps - before) / (time.perf_counter() - start)
    steps[0] = max(1, int(speed * TURN_SECONDS))
    return {"speed": speed}


def main(rounds: int = 3) -> None:
    from canter import Trainer
    from canter.algorithms.registry import ALGORITHMS

    warnings.filterwarnings("ignore", message=".* is experimental")
    rows, turns = rollout_rows() | replay_rows(), {}
    for name in rows:
        trainer = Trainer(ALGORITHMS[name](**rows[name].config), rows[name].env, progress=False)
        trainer.train(32)
        turns[name] = partial(timed_turn, trainer, [32])
    take_turns(turns, 2)
    table = []
    for name, row in rows.items():
        if name == row.reference:
            continue
        # Each turn is compared with the reference's turn just before it, since the machine's speed drifts.
        found = take_turns({key: turns[key] for key in (row.reference, name)}, 3 * rounds)
        speed, scale = found[name]["speed"], rows[row.reference].flops_per_step / row.flops_per_step
        implied = Figure([scale * value for value in found[row.reference]["speed"].values])
        ratio = Figure([a / b for a, b in zip(implied.values, speed.values, strict=True)]).median
        table.append([f"`{name}`", f"`{row.reference}`", f"{scale / ratio:.2f}x", f"{scale:.2f}x"])
    header = ["Algorithm", "Reference", "Its speed over the reference's", "If only network passes took time"]
    print_table("Model-free algorithms", header, table)
