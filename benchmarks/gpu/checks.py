"""Whether training on the card is right. These come before any timing."""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np

from benchmarks.gpu.envs import TwoRooms
from benchmarks.gpu.machine import ask_driver
from benchmarks.gpu.rows import Rows, Values
from benchmarks.gpu.timing import platform_of
from canter import Trainer

_SMALL = {"n_envs": 4, "batch_size": 32, "hidden_sizes": [32], "learning_rate": {"start": 1e-2, "end": 0}}
_OF_ROOMS = {"ppo": {"n_steps": 16, "n_epochs": 4}, "dqn": {"train_freq": 1, "target_update_interval": 100}}
_IN_ANOTHER_PROCESS = """
import json, sys
from benchmarks.gpu.checks import memory_in_use, true_values
true_values("ppo", sys.argv[1])
print(json.dumps(memory_in_use()))
"""


def expect(holds: object, found: str) -> Values:
    if not holds:
        raise AssertionError(found)
    return {"Found": found}


def expect_on(device: str, trainer: Trainer) -> None:
    expect(platform_of(trainer) == device, f"it trains on {platform_of(trainer)}, and was to on {device}")


def true_values(name: str, device: str) -> Values:
    trainer = Trainer(name, TwoRooms(), _SMALL | _OF_ROOMS[name] | {"gamma": 0.9}, device=device, progress=False)
    trainer.train(16_000)
    expect_on(device, trainer)
    ends, goes_on = trainer.value(np.eye(2, dtype=np.float32))
    return expect(abs(ends - 1) < 0.05 and abs(goes_on - 10) < 0.15, f"{ends:.3f} for 1, and {goes_on:.3f} for 10")


def learns_and_moves(device: str) -> Values:
    """At the defaults. Each copy is tried as it is loaded, and then trained a little for the next."""
    trainer, scores = Trainer("ppo", "CartPole-v1", device=device, progress=False), []
    trainer.train()
    obs = np.random.default_rng(0).uniform(-0.1, 0.1, (64, 4)).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        for next_device in ("cpu", device):
            scores.append(trainer.evaluate().mean_reward)
            values, steps = trainer.value(obs), trainer.num_timesteps
            trainer.save(file := Path(folder, "run.safetensors"))
            trainer = Trainer.from_checkpoint(file, device=next_device, progress=False)
            # A GPU multiplies in TF32, which keeps three digits.
            np.testing.assert_allclose(trainer.value(obs), values, rtol=1e-2, err_msg=f"values on {next_device}")
            expect(trainer.train(1)["step"] > steps, f"on {next_device} it did not go on from step {steps}")
            expect_on(next_device, trainer)
    scores.append(trainer.evaluate().mean_reward)
    return expect(min(scores) >= 475, "returns of " + ", ".join(f"{score:.0f}" for score in scores) + ", of 500")


def same_update(device: str) -> Values:
    """From one checkpoint, an iteration on each. Random draws are alike, so only rounding may differ."""
    config = {"n_envs": 16, "n_steps": 16, "n_epochs": 2, "batch_size": 128, "learning_rate": 3e-4}
    trainer, changes = Trainer("ppo", "Pendulum-v1", config, device=device, progress=False), []
    trainer.train(5_120)  # Adam's first steps are the gradient's sign, which rounding can flip.
    with tempfile.TemporaryDirectory() as folder:
        trainer.save(file := Path(folder, "run.safetensors"))
        for run in (trainer, Trainer.from_checkpoint(file, device="cpu", progress=False)):
            before = _weights(run)
            run.train(1)
            changes.append(_weights(run) - before)
    error = np.linalg.norm(changes[0] - changes[1]) / np.linalg.norm(changes[1])
    return expect(error < 0.1, f"the weights' changes differ by {error:.1e} of their size")


def _weights(trainer: Trainer) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(trainer.state.networks.model)])


def memory_in_use() -> float | None:
    """The largest share of any card's memory that is taken, by the driver's count."""
    cards = [line.split(",") for line in ask_driver("memory.used,memory.total")]
    return max((int(used) / int(total) for used, total in cards if used.isdigit()), default=None)


def shares_the_card(device: str) -> Values:
    """JAX, left to itself, would have the first process take three quarters of the card."""
    true_values("ppo", device)
    second = subprocess.run([sys.executable, "-c", _IN_ANOTHER_PROCESS, device], capture_output=True, text=True)
    expect(second.returncode == 0, f"the second process failed: {second.stderr[-300:]}")
    if device == "cpu" or (share := json.loads(second.stdout.splitlines()[-1])) is None:
        return {"Found": "both learn; nvidia-smi gave no count of the card's memory"}
    return expect(share < 0.5, f"both learn, and together hold {share:.0%} of the card")


def checks(rows: Rows) -> None:
    found = {
        "PPO's values at a termination and at a time limit": partial(true_values, "ppo"),
        "PPO learns CartPole, and goes on with the CPU and back": learns_and_moves,
        "A second process trains on the same card": shares_the_card,
        "DQN's values, through replay": partial(true_values, "dqn"),
        "An iteration of PPO changes the weights as on the CPU": same_update,
    }
    rows.measure({label: partial(check, rows.device) for label, check in found.items()})
