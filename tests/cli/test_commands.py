import json
import os
import pty
import random
import shlex
import signal
import subprocess
import sys
import time

import pytest

from canter import Trainer
from canter.training.checkpoint.file import CHECKPOINT_FILE
from tests.support import TINY_PPO, assert_same_tensors, saved

TINY = [word for key, value in TINY_PPO.items() for word in ("--set", f"{key}={value}")]
COMMAND = [sys.executable, "-m", "canter"]


def test_train_resume_and_eval(canter, in_tmp_path):
    (in_tmp_path / "config.yaml").write_text("gamma: 0.5\nent_coef: 1e-2\ntotal_timesteps: 1e2\n")
    output = canter("train", "ppo", "CartPole-v1", "--config", "config.yaml", "--set", "gamma=0.7", *TINY)
    (folder,) = (in_tmp_path / "runs").iterdir()
    assert "112 steps" in output and "Evaluated return" in output
    assert all(f"runs/{folder.name}/{file}" in output for file in ("checkpoint.safetensors", "curve.png"))
    config = json.loads((folder / "config.json").read_text())
    assert (config["gamma"], config["ent_coef"]) == (0.7, 0.01)
    canter("train", "ppo", "CartPole-v1", "--config", str(folder / "config.json"), "--out", "again")
    assert_same_tensors(
        *(CHECKPOINT_FILE.read(path / "checkpoint.safetensors")[1] for path in (folder, in_tmp_path / "again"))
    )

    assert "finished at step 112" in canter("resume", str(folder))
    assert "best.safetensors" in canter("resume", str(folder), "--steps", "1_60", "--eval-every", "1e2")
    result = json.loads(canter("eval", str(folder), "--episodes", "3", "--json"))
    trainer = Trainer.from_checkpoint(folder)
    assert (trainer.num_timesteps, result) == (272, dict(trainer.evaluate(3)))
    assert json.loads((folder / "config.json").read_text()) == config | {"total_timesteps": 272}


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


def test_the_advice_after_ctrl_c_is_a_command_that_works(canter, in_tmp_path):
    (in_tmp_path / "my world.py").write_text(
        "import os, signal\n"
        "from tests.probe_envs import Counter\n"
        "class World(Counter):\n"
        "    def step(self, action):\n"
        "        if os.path.exists('press'):\n"
        "            os.remove('press')\n"
        "            signal.raise_signal(signal.SIGINT)\n"
        "        return super().step(action)\n"
    )
    (in_tmp_path / "press").touch()
    errors = canter("train", "ppo", "my world.py:World", "--steps", "64", "--out", "run", *TINY, status=130)
    _, *words = shlex.split(errors.partition("To go on: ")[2].splitlines()[0])
    assert words == ["resume", "run", "--env", "my world.py:World"]
    assert "Trained for 64 steps" in canter(*words)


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
        ("train", "Missing argument"),
        ("train ppo", "needs an env"),
        ("train ppo CartPole-v1 --offline", "--offline needs a --dataset"),
        ("train ppo ./my_env:make", "write ./my_env.py:make"),
        ("train ppo CartPole-v1 --config ~runs/x.yaml", "~runs/x.yaml"),
        ("train bc Pendulum-v1 --online", "learns only from a dataset"),
        ("train iql --eval-every 5", "needs an env"),
        ("train iql Pendulum-v1", "iql learns from a dataset"),
        ("train dpo CartPole-v1", "use `canter dpo`"),
        ("dpo nowhere nothing.jsonl", "Cannot read nothing.jsonl"),
        ("resume nowhere", "no checkpoint"),
        ("eval nowhere", "no checkpoint"),
        ("report nowhere", "nowhere is not a folder"),
        ("report .", "There is no run in"),
        ("play nowhere", "no checkpoint"),
        ("play nowhere --video film.avi", "must end in .gif or .mp4"),
        ("play nowhere --video film.gif", "no checkpoint"),
        ("export nowhere policy.pt", "must end in .onnx"),
        ("export nowhere policy.onnx", "no checkpoint"),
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


@pytest.mark.extended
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
@pytest.mark.extended
def test_a_signalled_run_resumes_to_the_same_weights(number, status, tmp_path):
    """It saves without pause, so that a kill is likely to land inside a save."""
    words = ["train", "ppo", "CartPole-v1", "--steps", "1e9", "--out", "my run", "--checkpoint-seconds", "0", *TINY]
    process = subprocess.Popen([*COMMAND, *words], cwd=tmp_path, stderr=subprocess.PIPE, text=True)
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


@pytest.mark.extended
def test_twenty_kills_each_leave_a_checkpoint_that_resumes_to_the_same_weights(tmp_path):
    """One run, killed again after each resume: half of the time during a save, and otherwise at a random moment."""
    folder, rng, steps, cut_saves = tmp_path / "run", random.Random(0), [], 0
    checkpoint, options = folder / "checkpoint.safetensors", ["--checkpoint-seconds", "0"]
    first = ["train", "ppo", "CartPole-v1", "--steps", "1e9", "--out", str(folder), *TINY]
    for kill in range(20):
        before = checkpoint.stat().st_mtime_ns if kill else None
        words = ["resume", str(folder)] if kill else first
        process = subprocess.Popen([*COMMAND, *words, *options], stderr=subprocess.PIPE, text=True)
        while not checkpoint.exists() or checkpoint.stat().st_mtime_ns == before:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.3))
        while kill % 2 and process.poll() is None and not any(folder.glob(".canter-partial-*")):
            pass
        process.kill()
        process.communicate()
        assert process.returncode == -signal.SIGKILL
        cut_saves += any(folder.glob(".canter-partial-*"))
        steps.append(Trainer.from_checkpoint(checkpoint).num_timesteps)
    assert steps == sorted(set(steps)) and cut_saves

    resumed = Trainer.from_checkpoint(folder)
    resumed.train(32)
    whole = Trainer("ppo", "CartPole-v1", TINY_PPO | {"schedule_steps": 1e9})
    whole.train(resumed.num_timesteps)
    assert_same_tensors(saved(resumed, tmp_path)[1], saved(whole, tmp_path)[1])


@pytest.mark.extended
def test_an_atari_run_ends_with_no_list_of_leaks(tmp_path):
    sizes = ["--steps", "4", "--set", "n_envs=1", "--set", "n_steps=4", "--episodes", "0"]
    words = ["train", "a2c", "ALE/Pong-v5", "--no-preset", *sizes]
    done = subprocess.run([*COMMAND, *words], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "leaked" not in done.stderr
