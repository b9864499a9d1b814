import subprocess
import sys

import numpy as np
import pytest
import torch

from canter import GaussianPolicy, InvalidHyperparameter, RlHandle


def noise(handle):
    return GaussianPolicy(np.zeros(4), 0).sample(handle).tolist()


def test_the_default_is_numpy_on_the_cpu():
    handle = RlHandle()
    assert (handle.device, handle.backend, handle.sm_version) == ("cpu", "numpy", None)
    assert isinstance(handle.rng, np.random.Generator) and handle.device_name
    assert isinstance(RlHandle(torch.device("cpu"), backend="torch").rng, torch.Generator)


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_the_seed_and_the_state_decide_the_stream(backend):
    a, b, c = (RlHandle(seed=seed, backend=backend) for seed in (0, 0, 1))
    assert noise(a) == noise(b) != noise(c)
    c.load_state_dict(a.state_dict())
    assert noise(a) == noise(c) != noise(a)


@pytest.mark.parametrize(
    "options",
    [
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"seed": -1},
        {"seed": 0.5},
        {"backend": "jax"},
        {"backend": "numpy", "device": "cuda"},
    ],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(InvalidHyperparameter, match=next(iter(options))):
        RlHandle(**options)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cuda_handle_describes_its_card():
    handle, (major, minor) = RlHandle("cuda"), torch.cuda.get_device_capability()
    assert (handle.backend, handle.sm_version, handle.rng.device.type) == ("torch", 10 * major + minor, "cuda")


_OWN_LOOP = """
import sys
import canter

backend = sys.argv[1]
handle = canter.RlHandle(backend=backend)
array = sys.modules["torch"].tensor if backend == "torch" else lambda x: x
envs = canter.VecEnv([canter.LinearQuadraticEnv(2, 3) for _ in range(2)])
obs, n_step = array(envs.reset_all(0)), canter.NStepBuffer(1, n_envs=2)
action = canter.GaussianPolicy(canter.ObservationNormalizer(2)(obs), 0).sample(handle)
action = canter.DeterministicPolicy(action + canter.OrnsteinUhlenbeck((2, 2)).sample(handle)).explore(handle, 0.1)
canter.CategoricalPolicy(obs).sample(handle)
step = envs.step(action)
rewards = canter.RewardNormalizer(2)(array(step.rewards), step.dones)
for cls in (canter.UniformReplayBuffer, canter.PrioritizedReplayBuffer):
    buffer = cls(8, 2, 2, frame_stack=2, handle=handle)
    for transition in n_step.push(obs, action, rewards, step.final_obs, step.terminated, step.truncated):
        buffer.push_transition(transition)
    batch = buffer.sample(2)
buffer.update_priorities(batch.indices, batch.reward)
print(*sorted({"jax", "torch"} & sys.modules.keys()))
"""


@pytest.mark.parametrize(("backend", "loaded"), [("numpy", ""), ("torch", "torch")])
def test_a_loop_of_primitives_loads_no_other_framework(backend, loaded):
    result = subprocess.run([sys.executable, "-c", _OWN_LOOP, backend], capture_output=True, text=True)
    assert (result.returncode, result.stdout.strip()) == (0, loaded), result.stderr
