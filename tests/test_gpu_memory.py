import importlib
import os

import jax
import pytest

import canter
from canter import Trainer
from tests.probe_envs import Counter
from tests.support import TINY_PPO, run_python


@pytest.fixture
def nothing_chosen(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "")  # So that it is put back.
    for name in [name for name in os.environ if name.startswith("XLA_") and "CLIENT" in name]:
        monkeypatch.delenv(name)


@pytest.mark.usefixtures("nothing_chosen")
@pytest.mark.parametrize(
    ("chosen", "preallocate"),
    [
        ({}, False),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, True),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, None),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, None),
    ],
)
def test_jax_grows_on_demand_unless_the_user_chose(chosen, preallocate, monkeypatch):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    for name, value in chosen.items():
        monkeypatch.setenv(name, value)
    importlib.reload(canter)
    assert generate_pjrt_gpu_plugin_options().get("preallocate") is preallocate


def test_an_env_worker_keeps_jax_off_the_card_and_leaves_it_to_pytorch(monkeypatch, tmp_path):
    def make():
        (tmp_path / f"{os.environ['JAX_PLATFORMS']} {os.environ['CUDA_VISIBLE_DEVICES']}").touch()
        return Counter()

    jax.devices()  # It has now started, and reads neither variable again.
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with Trainer("ppo", make, TINY_PPO, env_workers=1) as trainer:
        trainer.train(16)
    assert {path.name for path in tmp_path.iterdir()} == {"cuda 3", "cpu 3"}


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU")
@pytest.mark.usefixtures("nothing_chosen")
def test_a_run_leaves_most_of_a_real_card_free():
    run_python("""
import canter, jax
canter.Trainer("ppo", "CartPole-v1", device="gpu").train(1)
stats = jax.local_devices()[0].memory_stats()
assert stats["pool_bytes"] < stats["bytes_limit"] / 2, stats
""")
