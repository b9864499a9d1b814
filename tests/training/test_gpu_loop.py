"""The loop as it is traced for a GPU, where the host waits at each branch. A CPU runs the same code here."""

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from canter import NonFiniteError, Trainer
from tests.probe_envs import Spoiling
from tests.support import TINY_REPLAY, assert_same_tensors, saved, slow

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU")]
# Replay has wrapped by the fault, so a step that was stored by mistake would overwrite one that is held.
SMALL_RING = TINY_REPLAY | {"buffer_size": 28, "schedule_steps": 1000}
CASES = [
    ("dqn", SMALL_RING),
    slow("dqn", SMALL_RING | {"gradient_steps": 3, "prioritized": True}),
    slow("a2c", {"n_envs": 2, "n_steps": 4, "hidden_sizes": [8], "schedule_steps": 1000}),
]


def waits(jaxpr, depth=0):
    """For each branch, and each loop with no fixed length, the number of those that it lies in."""
    for equation in jaxpr.eqns:
        does_wait = equation.primitive.name in ("while", "cond")
        yield from [depth] * does_wait
        for inner in jaxprs_in_params(equation.params):
            yield from waits(inner, depth + does_wait)


@pytest.mark.parametrize(
    ("algorithm", "env", "config", "depths"),
    [
        ("sac", "Pendulum-v1", {}, [0]),
        slow("dqn", "CartPole-v1", {}, [0]),
        slow("a2c", "CartPole-v1", {}, [0]),
        slow("ppo", "CartPole-v1", {}, [0, 1]),
        slow("sac", "Pendulum-v1", {"train_freq": 8, "gradient_steps": 8}, [0, 1, 2]),
    ],
)
def test_the_host_waits_only_around_whole_iterations(algorithm, env, config, depths, monkeypatch):
    program = Trainer(algorithm, env, config, preset=False, device="cpu")._run.loop().program
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert list(waits(jax.make_jaxpr(program.flat)(*program.shapes).jaxpr)) == depths


def spoiled(algorithm, config, folder, device):
    """What it holds after the env has given NaN, and after the same sound steps with no fault."""
    env, tensors = Spoiling("observation", at=27), []
    faulty, sound = (Trainer(algorithm, env, config, device=device) for _ in range(2))
    with pytest.raises(NonFiniteError, match="The observation from env 0 was NaN or infinite at step 54"):
        faulty.train(1000)
    sound.train(48)
    assert faulty.num_timesteps == 48
    for trainer in (faulty, sound):
        tensors.append(
            {name: x for name, x in saved(trainer, folder)[1].items() if not name.startswith(("env", "mem"))}
        )
    return tensors


@pytest.mark.parametrize(("algorithm", "config"), CASES)
def test_it_learns_what_the_branching_loop_does_and_nothing_from_a_fault(algorithm, config, tmp_path, monkeypatch):
    usual = Trainer(algorithm, Spoiling("observation", at=27), config, device="cpu")
    usual.train(48)
    expected = saved(usual, tmp_path)[1]
    for module in ("rule", "replay.updates"):
        monkeypatch.setattr(f"canter.training.{module}.targets_cpu", lambda: False)
    faulty, sound = spoiled(algorithm, config, tmp_path, "cpu")
    assert_same_tensors(faulty, sound)
    for name, tensor in sound.items():
        if name.startswith("replay.blocks.uint32"):  # Floats, as their bits.
            tensor, expected[name] = tensor.view(np.float32), expected[name].view(np.float32)
        np.testing.assert_allclose(
            tensor, expected[name], rtol=1e-4 * (tensor.dtype.kind == "f"), atol=1e-6, err_msg=name
        )


@pytest.mark.parametrize("algorithm", [pytest.param("dqn", marks=NEEDS_GPU)])
def test_a_real_gpu_learns_nothing_from_a_fault(algorithm, tmp_path):
    faulty, sound = spoiled(algorithm, SMALL_RING, tmp_path, "gpu")
    for name, tensor in sound.items():
        np.testing.assert_allclose(faulty[name], tensor, rtol=1e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [pytest.param("sac", "Pendulum-v1", marks=NEEDS_GPU), pytest.param("dqn", "CartPole-v1", marks=NEEDS_GPU)],
)
def test_a_real_gpu_writes_replay_in_place(algorithm, env):
    program = Trainer(algorithm, env, {"buffer_size": 10**7}, preset=False, device="gpu")._run.loop().program
    # The smaller block alone has 30 MB.
    assert program.jitted.lower(*program.shapes).compile().memory_analysis().temp_size_in_bytes < 25e6
