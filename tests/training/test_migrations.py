"""What each release stored must open, act the same and train on. A sample is never rewritten."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from canter import CheckpointError, Dataset, Trainer
from canter.algorithms import DQN
from canter.algorithms.registry import ALGORITHMS
from canter.training.checkpoint.file import CHECKPOINT_FILE
from canter.training.checkpoint.names import without_chain_positions
from tests.support import ROOT, assert_same_tensors, saved, slow, weights

SAMPLES = ROOT / "tests" / "samples"
RUNS = [str(file.parent.relative_to(SAMPLES)) for file in sorted(SAMPLES.glob("v*/*/expected.json"))]
QUICK = ("v1/ppo", "v1/dqn-host", "v1/sac", "v1/iql", "v2/dqn-pieces")


def test_every_format_version_has_samples():
    versions = range(1, CHECKPOINT_FILE.version + 1)
    assert {path.name for path in SAMPLES.iterdir()} == {f"v{n}" for n in versions}
    assert {path.name for path in (SAMPLES / f"v{versions[-1]}").iterdir()} >= ALGORITHMS.keys()


@pytest.mark.parametrize("sample", [name if name.startswith("v1") or name in QUICK else slow(name) for name in RUNS])
@pytest.mark.optimized
def test_stored_runs_still_open_whole(sample, tmp_path):
    folder = shutil.copytree(SAMPLES / sample, tmp_path / "run")
    expected = json.loads((folder / "expected.json").read_text())
    trainer = Trainer.from_checkpoint(folder)
    chosen, wanted = trainer.policy().act(expected["observations"]), expected["actions"]
    np.testing.assert_allclose(np.ravel(jax.tree.leaves(chosen)), jax.tree.leaves(wanted), atol=1e-5)
    (header, stored), found = CHECKPOINT_FILE.read(folder / "checkpoint.safetensors"), saved(trainer, tmp_path)[1]
    assert_same_tensors({name: x for name, x in found.items() if name not in header.replay_rings}, stored)
    raw = load_file(folder / "checkpoint.safetensors")
    assert sorted(x.tobytes() for x in raw.values()) == sorted(x.tobytes() for x in stored.values())


@pytest.mark.parametrize("sample", [name if name in QUICK else slow(name) for name in RUNS])
def test_stored_runs_train_on_with_their_own_settings(sample, tmp_path):
    folder, options = shutil.copytree(SAMPLES / sample, tmp_path / "run"), {}
    header = CHECKPOINT_FILE.read_header(folder / "checkpoint.safetensors")
    if header.dataset:  # Their own data is not kept, and other data needs another folder.
        rng = np.random.default_rng(0)
        arrays = rng.uniform(-1, 1, (48, 3)), rng.uniform(-2, 2, (48, 1)), rng.normal(size=48)
        options = {
            "dataset": Dataset.from_arrays(*arrays, terminals=np.arange(48) % 6 == 5),
            "log_dir": tmp_path / "new",
        }
    with Trainer.from_checkpoint(folder, config={"schedule_steps": 10**6}, **options) as trainer:
        step, before = trainer.num_timesteps, weights(trainer)
        assert trainer.train(4 if header.dataset else 32)["step"] > step
        assert not np.array_equal(weights(trainer), before)
    again = Trainer.from_checkpoint(trainer.log_dir)
    np.testing.assert_array_equal(weights(again), weights(trainer))
    assert again.config.items() >= (header.config | {"schedule_steps": 10**6}).items()


def test_a_stored_sweep_is_finished(canter, in_tmp_path):
    shutil.copytree(SAMPLES / "v2" / "sweep", in_tmp_path / "sweep")
    assert canter("resume", "sweep").count("trained for 64 steps") == 2
    configs = [json.loads(path.read_text()) for path in in_tmp_path.glob("sweep/*/config.json")]
    assert [config["normalization"] for config in configs] == ["clipped"] * 2


def test_a_key_that_an_old_run_lacks_keeps_its_old_value_when_the_default_changes():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(DQN):
        name = "dqn"
        clip_reward: bool = True

    assert "clip_reward" not in CHECKPOINT_FILE.read_header(SAMPLES / "v1/dqn/checkpoint.safetensors").config
    assert (
        Trainer.from_checkpoint(SAMPLES / "v1/dqn/checkpoint.safetensors", algorithm=Later).config["clip_reward"]
        is False
    )


def test_a_key_that_no_migration_gives_is_not_guessed(tmp_path):
    header, tensors = CHECKPOINT_FILE.read(SAMPLES / "v1/dqn/checkpoint.safetensors")
    del header.config["gamma"]
    CHECKPOINT_FILE.write(tmp_path / "file", header, tensors)
    with pytest.raises(CheckpointError, match="its config has no gamma"):
        Trainer.from_checkpoint(tmp_path / "file")


def test_names_do_not_depend_on_where_a_transformation_stands_in_a_chain():
    paths = ["a.optimizer.1.10.count", "a.optimizer.1.2.count", "a.optimizer.0.mu.layers.0.bias", "a.layers.1.bias"]
    names = ["a.optimizer.count#2", "a.optimizer.count", "a.optimizer.mu.layers.0.bias", "a.layers.1.bias"]
    assert without_chain_positions(paths) == dict(zip(paths, names, strict=True))
