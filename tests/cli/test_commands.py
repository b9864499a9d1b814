import json
import os
import pty
import signal
import subprocess
import sys
import time

import pytest

from canter import Trainer
from canter.cli import main
from canter.training.checkpoint import read_checkpoint
from tests.support import TINY_PPO, assert_same_tensors, saved

TINY = [word for key, value in TINY_PPO.items() for word in ("--set", f"{key}={value}")]
COMMAND = [sys.executable, "-m", "canter"]


@pytest.fixture
def canter(in_tmp_path, monkeypatch, capsys):
    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["canter", *words])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output.err if status else output.out

    return run


def test_train_resume_and_eval(canter, in_tmp_path):
    (in_tmp_path / "config.yaml").write_text("gamma: 0.5\nent_coef: 1e-2\ntotal_timesteps: 1e2\n")
    output = canter("train", "ppo", "CartPole-v1", "--config", "config.yaml", "--set", "gamma=0.7", *TINY)
    (folder,) = (in_tmp_path / "runs").iterdir()
    assert "112 steps" in output and "Evaluated return" in output
    assert all(f"runs/{folder.name}/{file}" in output for file in ("checkpoint.safetensors", "curve.png"))
    config = json.loads((folder / "config.json").read_text())
    assert (config["gamma"], config["ent_coef"]) == (0.7, 0.01)

    assert "finished at step 112" in canter("resume", str(folder))
    assert "best.safetensors" in canter("resume", str(folder), "--steps", "1_60", "--eval-every", "1e2")
    result = json.loads(canter("eval", str(folder), "--episodes", "3", "--json"))
    trainer = Trainer.from_checkpoint(folder)
    assert (trainer.num_timesteps, result) == (272, dict(trainer.evaluate(3)))

    canter("train", "ppo", "CartPole-v1", "--config", str(folder / "config.json"), "--out", "again")
    assert_same_tensors(
        *(read_checkpoint(path / "checkpoint.safetensors")[1] for path in (folder, in_tmp_path / "again"))
    )


def test_an_env_from_a_file_is_asked_for_again(canter, in_tmp_path):
    (in_tmp_path / "world.py").write_text(
        "from tests.probe_envs import Counter\nclass World(Counter): ...\none = World()\n"
    )
    assert "return: 2.0" in canter("train", "ppo", "world.py:World", "--steps", "16", "--out", "run", *TINY)
    assert "--env" in canter("eval", "run", status=2)
    assert "return: 2.0" in canter("train", "ppo", "world.py:one", "--steps", "16", "--set", "n_steps=8")
    assert "return: 2.0" in canter("resume", "run", "--steps", "16", "--env", "world.py:World")
    assert "Did you mean 'World'" in canter("eval", "run", "--env", "world.py:Wrold", status=2)
    (in_tmp_path / "broken.py").write_text("import no_such_package\n")
    assert "broken.py, line 1" in canter("train", "ppo", "broken.py:World", status=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train ppp CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo CartPol-v1", "Unknown env"),
        ("train sac CartPole-v1", "sac needs continuous actions"),
        ("train ppo CartPole-v1 --steps 1.5", "--steps must be a whole number"),
        ("train ppo CartPole-v1 --set gamma=1.5", "gamma must be"),
        ("train ppo CartPole-v1 --config nothing.yaml", "nothing.yaml"),
        ("train dqn CartPole-v1 --set buffer_size=1e12", "bytes"),
        ("train ppo", "Missing argument"),
        ("resume nowhere", "no checkpoint"),
        ("eval nowhere", "no checkpoint"),
        ("list ppp", "Did you mean 'ppo'"),
    ],
)
def test_a_mistake_exits_with_status_2_and_writes_nothing(canter, words, message, in_tmp_path):
    assert message in canter(*words.split(), status=2)
    assert not list(in_tmp_path.iterdir())


def test_list_and_info(canter):
    assert any(line.startswith("sac ") and "Pendulum-v1" in line for line in canter("list").splitlines())
    assert any(line.split()[:2] == ["clip_range", "0.2"] for line in canter("list", "ppo").splitlines())
    assert "device" in canter("info")


def test_a_terminal_gets_a_bar(tmp_path):
    reader, writer = pty.openpty()
    words = ["train", "ppo", "CartPole-v1", "--steps", "32", "--episodes", "0", *TINY]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen([*COMMAND, *words], cwd=tmp_path, stderr=writer, env=environment)
    os.close(writer)
    shown = b""
    while b"32/32" not in shown:
        shown += os.read(reader, 4096)
    assert process.wait(60) == 0
    os.close(reader)
    assert "━".encode() in shown


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_signalled_run_resumes_to_the_same_weights(number, status, tmp_path):
    """It saves without pause, so that a kill is likely to land inside a save."""
    words = ["train", "ppo", "CartPole-v1", "--steps", "1e9", "--out", "my run", "--checkpoint-seconds", "0", *TINY]
    # A shell makes its background jobs ignore Ctrl-C, and a child would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([*COMMAND, *words], cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, inherited)
    while not (tmp_path / "my run" / "checkpoint.safetensors").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)
    process.send_signal(number)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == status and "Traceback" not in errors and "\x1b" not in errors
    assert ("canter resume 'my run'" in errors) == (number != signal.SIGKILL)

    resumed = Trainer.from_checkpoint(tmp_path / "my run")
    resumed.train(32)
    whole = Trainer("ppo", "CartPole-v1", TINY_PPO | {"schedule_steps": 1e9})
    whole.train(resumed.num_timesteps)
    assert_same_tensors(saved(resumed, tmp_path)[1], saved(whole, tmp_path)[1])
    assert not list((tmp_path / "my run").glob("*partial*"))
