"""Runs beside a stand-in GPU. It is JAX's default device, and nothing can be put on it."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import canter
from canter import InvalidHyperparameter, Trainer
from canter.arrays import targets_cpu
from canter.envs.builtin.classic_control import Pendulum
from canter.envs.source import EnvSource
from canter.primitives.buffers.jax_replay import JaxReplay
from canter.training import configuring, device_choice, run
from canter.training.jax_internals import counts_in
from tests.algorithms.internals import lowered
from tests.algorithms.offline.datasets import cue_dataset
from tests.probe_envs import Counter
from tests.support import TINY_PPO, TINY_REPLAY, saved, slow

WIDE = {"hidden_sizes": [256, 256], "batch_size": 256}


@contextlib.contextmanager
def stand_in_gpu(memory=80e9):
    gpu = mock.Mock(platform="gpu", device_kind="Stand-in card", memory_stats=lambda: {"bytes_limit": memory})
    real = jax.local_devices
    device_choice._say_once.cache_clear()
    with (
        mock.patch.object(jax, "local_devices", lambda backend=None: real(backend="cpu") if backend else [gpu]),
        mock.patch.object(jax, "default_backend", lambda: "gpu"),
    ):
        yield


class Chosen(BaseException):
    pass


def platform_of(make, *arguments, **keywords):
    """That of the first learner that the call would make."""

    def stop(algorithm, spec, device, *_):
        raise Chosen(device.platform)

    with stand_in_gpu(), mock.patch.object(run, "Learner", stop), pytest.raises(Chosen) as chosen:
        make(*arguments, **keywords)
    return chosen.value.args[0]


class Costly(Pendulum):
    def step(self, key, state, action):
        return super().step(key, state, action + 0 * jnp.sin(action * jnp.arange(100_000.0)).sum())


@pytest.mark.parametrize(
    ("algorithm", "env", "config", "platform"),
    [
        ("ppo", "CartPole-v1", {}, "cpu"),
        ("ppo", "CartPole-v1", {"n_envs": 1024}, "gpu"),
        ("ppo", Costly(), {}, "gpu"),
        slow("sac", "Pendulum-v1", {}, "cpu"),
        slow("sac", "Pendulum-v1", WIDE, "gpu"),
        slow("dqn", "CartPole-v1", {}, "cpu"),
        ("dqn", "CartPole-v1", {"hidden_sizes": [128, 128], "batch_size": 400}, "gpu"),
        ("dqn", Counter, {"hidden_sizes": [128, 128], "batch_size": 400}, "cpu"),  # Round trips outweigh the gain.
        slow("dqn", Counter, {"hidden_sizes": [512, 512]}, "gpu"),
    ],
)
def test_the_default_device_follows_the_size_of_the_work(algorithm, env, config, platform, capsys):
    assert platform_of(Trainer, algorithm, env, config, preset=False) == platform
    said = capsys.readouterr().err.splitlines()
    assert len(said) == (platform == "cpu")
    assert all('For the Stand-in card, pass --device gpu, or device="gpu"' in line for line in said)


@pytest.mark.extended
def test_a_dataset_is_weighed_by_its_updates():
    dataset = cue_dataset("continuous", True)
    assert platform_of(Trainer, "iql", config={"hidden_sizes": [32, 32]}, dataset=dataset) == "cpu"
    assert platform_of(Trainer, "iql", config=WIDE, dataset=dataset) == "gpu"


@pytest.mark.extended
@pytest.mark.parametrize("name", ["dt", "cql"])
def test_an_update_counts_for_more_than_its_largest_product(name):
    assert platform_of(Trainer, name, dataset=cue_dataset("continuous", True)) == "gpu"


@pytest.mark.extended
def test_a_small_world_model_is_worth_a_gpu():
    assert platform_of(Trainer, "dreamer", "CartPole-v1") == "gpu"


def test_work_is_counted_over_every_turn_of_a_loop():
    def layers(x, weights):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]

    traced = jax.make_jaxpr(layers)(np.ones((5, 3), np.float32), np.ones((7, 3, 3), np.float32))
    assert counts_in(traced.jaxpr) == (7 * 2, 7 * 2 * 15, 7 * 45)


def test_many_members_of_a_sweep_are_worth_a_gpu(monkeypatch):
    monkeypatch.setattr(device_choice, "usable_cores", lambda: 8)
    assert platform_of(canter.sweep, "ppo", "CartPole-v1", seeds=range(8)) == "cpu"
    assert platform_of(canter.sweep, "ppo", "CartPole-v1", seeds=range(256)) == "gpu"


@pytest.mark.extended
def test_a_loaded_run_chooses_as_it_did_or_as_a_new_one_would(tmp_path):
    trainer, path = Trainer("ppo", "CartPole-v1", TINY_PPO), tmp_path / "compared.safetensors"
    for before, platform in [(None, "cpu"), (True, "gpu"), (False, "cpu")]:
        trainer._run.record.on_accelerator = before
        trainer.save(path)
        assert platform_of(Trainer.from_checkpoint, path) == platform
    with stand_in_gpu():
        assert Trainer("ppo", "CartPole-v1", TINY_PPO | WIDE, device="cpu")._run.record.on_accelerator is False


@pytest.mark.parametrize(
    ("algorithm", "config"), [("ppo", TINY_PPO | {"activation": "silu"}), slow("sac", TINY_REPLAY)]
)
def test_a_run_on_the_cpu_has_the_program_that_it_has_with_no_gpu_present(algorithm, config):
    alone = lowered(Trainer(algorithm, "Pendulum-v1", config)).as_text()
    with stand_in_gpu(memory=100):
        assert lowered(Trainer(algorithm, "Pendulum-v1", config, device="cpu")).as_text() == alone


@pytest.mark.parametrize("make", [Trainer, canter.sweep, canter.tune])
def test_a_simulator_that_ray_steps_gets_the_batch_of_a_cpu(make, monkeypatch):
    def stop(algorithm, on_accelerator):
        raise Chosen("gpu" if on_accelerator else "cpu")

    pytest.importorskip("ray")
    pytest.importorskip("optuna")
    monkeypatch.setattr(EnvSource, "is_simulator", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr(configuring, "simulator_envs", stop)
    assert [platform_of(make, "ppo", "Pendulum-v1", n_workers=n) for n in (0, 2)] == ["gpu", "cpu"]


def test_memory_is_that_of_the_device_in_use():
    with stand_in_gpu(memory=100):
        with pytest.raises(InvalidHyperparameter, match="would need"):
            JaxReplay(100).init(np.float32(0))
        with jax.default_device("cpu"):
            assert JaxReplay(100).init(np.float32(0)).blocks["uint32"].shape == (100, 1)


@pytest.mark.extended
def test_a_jax_env_that_the_host_steps_is_on_the_device_of_the_run(tmp_path):
    class Telling(Pendulum):
        def step(self, key, state, action):
            for_cpu.append(targets_cpu())
            return super().step(key, state, action)

    for_cpu = []
    with stand_in_gpu():
        trainer = Trainer("ppo", Telling(), TINY_PPO, device="cpu", loop="host")
        for_cpu.clear()
        trainer.train(16)
        trainer.evaluate(1)
        assert saved(trainer, tmp_path)[0].on_accelerator is False
    assert len(for_cpu) >= 2 and all(for_cpu)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU")
@pytest.mark.parametrize(("config", "platform"), [({}, "cpu"), (WIDE, "gpu")])
def test_beside_a_real_gpu_a_run_and_its_checkpoint_choose_alike(config, platform, tmp_path):
    trainer = Trainer("sac", "Pendulum-v1", config | {"learning_starts": 10}, preset=False, log_dir=tmp_path)
    trainer.train(20)
    loaded = Trainer.from_checkpoint(tmp_path)
    assert loaded.train(20)["step"] == 40
    for each in (trainer, loaded):
        assert {device.platform for device in jax.tree.leaves(each.state)[0].devices()} == {platform}
    assert np.isfinite(loaded.evaluate(1).mean_reward)
