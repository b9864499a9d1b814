import functools
import resource
import signal
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from canter import Callback, CheckpointError, DimensionMismatch, EnvError, InvalidHyperparameter, Trainer
from canter.training.checkpoint.file import CHECKPOINT_FILE
from canter.training.checkpoint.saver import Saver
from tests.probe_envs import Counter
from tests.support import TINY_PPO, TINY_REPLAY, Recorder, assert_same_tensors, saved, weights


@pytest.fixture(scope="module")
def trainer():
    trainer = Trainer("dqn", "CartPole-v1", TINY_REPLAY | {"prioritized": True})
    trainer.train(96)
    return trainer


@pytest.fixture
def file(trainer, tmp_path):
    trainer.save(tmp_path / "run.safetensors")
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("keep", [0, 4, 100, -1])
def test_a_cut_file_is_refused(file, keep):
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(CheckpointError, match="damaged, cut short"):
        Trainer.from_checkpoint(file)


def test_any_changed_byte_is_noticed(file):
    whole = file.read_bytes()
    header, tensors = CHECKPOINT_FILE.read(file)
    refused = 0
    for place in np.random.default_rng(0).integers(len(whole), size=300).tolist():
        file.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            found = CHECKPOINT_FILE.read(file)
        except CheckpointError:
            refused += 1
        else:
            assert found[0] == header
            assert_same_tensors(found[1], tensors)
    assert refused > 290


def test_foreign_missing_and_newer_files_are_refused(file, tmp_path):
    with safe_open(file, "numpy") as opened:
        metadata = opened.metadata()
    save_file(
        CHECKPOINT_FILE.read(file)[1],
        tmp_path / "newer",
        metadata | {"canter_format": str(CHECKPOINT_FILE.version + 1)},
    )
    save_file({"weight": np.zeros(3)}, tmp_path / "foreign")
    (tmp_path / "model.zip").write_bytes(b"PK\x03\x04" + bytes(100))
    cases = {"newer": "Upgrade", "foreign": "not a Canter", "model.zip": "not a Canter", "nothing": "no checkpoint"}
    for name, message in {**cases, "": "no checkpoint"}.items():
        with pytest.raises(CheckpointError, match=message):
            Trainer.from_checkpoint(tmp_path / name)


def test_a_missing_or_misshapen_tensor_is_named(file):
    header, tensors = CHECKPOINT_FILE.read(file)
    CHECKPOINT_FILE.write(file, header, tensors | {"agent.epsilon": np.zeros(2, np.float32)})
    with pytest.raises(CheckpointError, match=r"agent.epsilon must be float32\[\], but it holds float32\[2\]"):
        Trainer.from_checkpoint(file)


def test_a_checkpoint_never_imports_what_it_names(file, tmp_path, monkeypatch):
    (tmp_path / "planted_module.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    header, tensors = CHECKPOINT_FILE.read(file)
    header.env_id = "planted_module:CartPole-v1"
    CHECKPOINT_FILE.write(file, header, tensors)
    with pytest.raises(EnvError, match="Pass it again"):
        Trainer.from_checkpoint(file).evaluate(1)
    assert "planted_module" not in sys.modules


def test_transposed_arrays_are_stored_right(file):
    matrix = np.arange(6.0).reshape(2, 3).T
    CHECKPOINT_FILE.write(file, CHECKPOINT_FILE.read(file)[0], {"matrix": matrix})
    np.testing.assert_array_equal(CHECKPOINT_FILE.read(file)[1]["matrix"], matrix)


def test_a_full_disk_leaves_the_earlier_file_whole(trainer, file):
    before, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(CheckpointError, match="earlier file there is unchanged"):
            trainer.save(file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


def test_only_the_filled_part_of_replay_is_written(file):
    assert len(CHECKPOINT_FILE.read(file)[1]["replay.blocks.uint32"]) == 96


def test_without_replay_a_resume_warns_and_refills_before_it_learns(trainer, tmp_path):
    trainer.save(tmp_path / "small.safetensors", replay=False)
    resumed = Trainer.from_checkpoint(tmp_path / "small.safetensors")
    with pytest.warns(UserWarning, match="no replay"):
        resumed.train(8)
    np.testing.assert_array_equal(weights(resumed), weights(trainer))
    assert np.isfinite(resumed.train(16)["loss"])


def test_a_resume_may_retune_real_valued_keys_only(tmp_path):
    trainer = Trainer("ppo", "CartPole-v1", TINY_PPO | {"learning_rate": {"start": 1e-3, "end": 0}}, log_dir=tmp_path)
    trainer.train(16)
    assert Trainer.from_checkpoint(tmp_path, config={"learning_rate": 0.5}).train(16)["learning_rate"] == 0.5
    with pytest.raises(InvalidHyperparameter, match="n_steps cannot change"):
        Trainer.from_checkpoint(tmp_path, config={"n_steps": 16})
    with pytest.raises(InvalidHyperparameter, match="log_std_init cannot change"):
        Trainer.from_checkpoint(tmp_path, config={"log_std_init": -1.0})
    Trainer.from_checkpoint(tmp_path, config={"held_noise_share": None}).train(16)
    with pytest.raises(InvalidHyperparameter, match="held_noise_share cannot be turned on"):
        Trainer.from_checkpoint(tmp_path, config={"held_noise_share": 0.2})


def test_what_was_the_users_own_must_be_passed_again(tmp_path):
    path = tmp_path / "own.safetensors"
    Trainer(Recorder(n_steps=3), Counter()).save(path)
    with pytest.raises(CheckpointError, match="your own algorithm"):
        Trainer.from_checkpoint(path)
    with pytest.raises(CheckpointError, match="made by recorder, not ppo"):
        Trainer.from_checkpoint(path, algorithm="ppo")
    loaded = Trainer.from_checkpoint(path, algorithm=Recorder())
    assert (loaded.policy().act([3.0]), loaded.config["n_steps"]) == (1, 3)
    with pytest.raises(EnvError, match=r"your own env \(Counter\)"):
        loaded.train(3)
    with pytest.raises(DimensionMismatch, match="observation_space"):
        Trainer.from_checkpoint(path, "CartPole-v1", Recorder)


@pytest.mark.parametrize("loop", ["compiled", "host"])
@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_even_with_no_run_folder(number, raised, loop, in_tmp_path, capsys, request, monkeypatch):
    class Signal(Callback):
        every = 32

        def on_step(self, trainer, metrics):
            signal.raise_signal(number)

    def write_despite_a_second_signal(*arguments):
        monkeypatch.setattr(Saver, "write_in", write)
        signal.raise_signal(number)
        write(*arguments)

    write = Saver.write_in
    monkeypatch.setattr(Saver, "write_in", write_despite_a_second_signal)
    handler = signal.default_int_handler
    request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, handler)))
    trainer = Trainer("ppo", "CartPole-v1", TINY_PPO, callbacks=[Signal()], loop=loop)
    with pytest.raises(raised):
        trainer.train(160)
    assert signal.getsignal(number) is handler
    (folder,) = (in_tmp_path / "runs").iterdir()
    assert f"canter resume runs/{folder.name}" in capsys.readouterr().err
    assert_same_tensors(CHECKPOINT_FILE.read(folder / "checkpoint.safetensors")[1], saved(trainer, in_tmp_path)[1])
    assert Trainer.from_checkpoint(folder).train()["step"] == 160
