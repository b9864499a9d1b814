"""Real Ray, on loopback. Each actor takes seconds to start, so a test checks all that it can."""

import contextlib
import functools
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

from canter import Callback, EnvError, InvalidHyperparameter, Trainer, sweep
from canter.algorithms import IMPALA, PPO
from canter.training.checkpoint.file import CHECKPOINT_FILE
from canter.training.ray.local import local_ray
from canter.training.ray.loop import LEAST_REPLAY_STEPS, Plan
from tests.algorithms.offline.datasets import bandit
from tests.envs.shop import Shop
from tests.probe_envs import NUMBER, Counter, FailsInAWorker
from tests.support import Recorder, last_batch, weights


def saved_iterations(folder):
    file = folder / "checkpoint.safetensors"
    return CHECKPOINT_FILE.read_header(file).iterations if file.exists() else 0


@contextlib.contextmanager
def cluster(head_cpus):
    """The address of a cluster of two nodes, and the process of the second, which has one CPU."""
    with local_ray(head_cpus) as address:
        command = [sys.executable, Path(__file__).with_name("second_node.py"), address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
            assert node.stdout.readline() == "ready\n"
            yield address, psutil.Process(node.pid)


@pytest.fixture(scope="module")
def two_nodes():
    with cluster(1) as (address, _):
        yield address


class Cue(gymnasium.Env):
    """One step, which pays for matching the cue, but only once three actors have made such an env.

    Each leaves a file in `folder` that is named after its process, and holds its node.
    """

    observation_space, action_space = NUMBER, spaces.Discrete(3, start=-1)

    def __init__(self, folder, learner):
        self.folder, self.pays = folder, os.getpid() == learner
        if os.getpid() != learner:
            (folder / str(os.getpid())).write_text(sys.modules["ray"].get_runtime_context().get_node_id())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = np.float32([2 * self.np_random.integers(2) - 1])
        return self.cue, {}

    def step(self, action):
        self.pays = self.pays or len(list(self.folder.iterdir())) >= 3
        return self.cue, float(self.pays and action == self.cue[0]), True, False, {}


class Clock(gymnasium.Env):
    """Observes 0, 1, 2 and so on for ever, and pays a number that is its own."""

    observation_space, action_space = NUMBER, spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.own = 0, self.np_random.random()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), self.own, False, False, {}


class EachIteration(Callback):
    every = 1

    def __init__(self, call):
        self.call = call

    def on_step(self, trainer, metrics):
        self.call(trainer, metrics)


@pytest.mark.extended
def test_impala_learns_from_lagging_actors_on_two_nodes_though_one_is_killed(two_nodes, tmp_path):
    config = {"n_envs": 4, "n_steps": 16, "hidden_sizes": [32], "optimizer": "adam", "learning_rate": 1e-2}
    rows, queued = [], []

    def note(trainer, metrics):
        rows.append(metrics)
        queued.extend(len(seat.queue) for seat in trainer._run.loop().collector._seats)

    def wait_for(n_actors):
        for _ in range(3000):
            if len(nodes := [file.read_text() for file in tmp_path.iterdir()]) >= n_actors and all(nodes):
                return nodes
            time.sleep(0.1)
        raise TimeoutError

    env = functools.partial(Cue, tmp_path, os.getpid())
    options = {"callbacks": EachIteration(note), "n_workers": 2, "ray_address": two_nodes}
    with Trainer("impala", env, config, **options) as trainer:
        trainer.train(64)
        assert len(set(wait_for(2))) == 2
        os.kill(int(next(tmp_path.iterdir()).name), signal.SIGKILL)
        with pytest.warns(UserWarning, match="died, and is being replaced"):
            assert any(trainer.train(64)["actor_restarts"] for _ in range(10_000))
        assert trainer.train(64)["mean_reward"] < 0.6
        wait_for(3)
        assert any(trainer.train(64)["policy_lag"] for _ in range(10_000))  # One actor alone has none.
        metrics = trainer.train(6_400)
        assert metrics["mean_reward"] > 0.9 and trainer.evaluate(20).mean_reward == 1
        trainer.save(tmp_path / "saved.safetensors")
    assert metrics["actor_restarts"] == 1 and metrics["episodes"] == metrics["step"]
    assert metrics["actor_steps_per_second"] > 0 and 0 < metrics["learner_waiting"] < 1
    assert max(queued) <= 2
    assert max(row["policy_lag"] for row in rows) >= 1 and min(row["mean_rho"] for row in rows) < 0.999
    with pytest.raises(InvalidHyperparameter, match="2 actors were on a Ray cluster"):
        Trainer.from_checkpoint(tmp_path / "saved.safetensors", env).train()
    assert Trainer.from_checkpoint(tmp_path / "saved.safetensors", env, n_workers=0).train(1)["step"] > metrics["step"]


@pytest.mark.extended
@pytest.mark.parametrize(("algorithm", "head_cpus"), [("ppo", 2), ("impala", 1)])
def test_a_run_finishes_though_a_node_is_killed(algorithm, head_cpus, tmp_path):
    """With one CPU left, no actor can take the dead one's place."""
    killed = []

    def kill_the_node_once_it_plays(trainer, metrics):
        processes = [] if killed else [node, *node.children(recursive=True)]
        if {str(x.pid) for x in processes} & {file.name for file in actors.iterdir()}:
            killed.append(metrics["step"])
            for process in processes:
                process.kill()

    (actors := tmp_path / "actors").mkdir()
    env, config = functools.partial(Cue, actors, os.getpid()), {"n_envs": 2, "n_steps": 32, "hidden_sizes": [8]}
    with cluster(head_cpus) as (address, node), pytest.warns(UserWarning, match="died, and is being replaced"):
        options = {"callbacks": EachIteration(kill_the_node_once_it_plays), "n_workers": 2, "ray_address": address}
        with Trainer(
            algorithm, env, config | {"schedule_steps": 10**9}, log_dir=tmp_path / "run", **options
        ) as trainer:
            assert any(trainer.train(6_400)["actor_restarts"] for _ in range(200))
            before = trainer.num_timesteps
            metrics = trainer.train(640)
    assert killed[0] < before and metrics["step"] == before + 640 == 64 * saved_iterations(tmp_path / "run")
    assert metrics["actor_restarts"] == 1 and len(list(actors.iterdir())) == 1 + head_cpus


@pytest.mark.extended
def test_on_policy_actors_play_the_current_policy_with_the_learners_statistics(two_nodes):
    batches = []
    note = EachIteration(lambda trainer, metrics: batches.append((last_batch(trainer), metrics["policy_lag"])))
    algorithm = Recorder(n_envs=3, n_steps=4, normalize_obs=True)
    with Trainer(algorithm, Clock, callbacks=note, n_workers=2, ray_address=two_nodes) as trainer:
        assert trainer.train(48)["step"] == 48
    assert [lag for _, lag in batches] == [0] * 4
    for index, (batch, _) in enumerate(batches[1:], start=1):
        before, times = np.arange(4 * index), np.arange(4 * index, 4 * index + 4)
        expected = np.tile((times - before.mean()) / before.std(), (3, 1)).T
        shown = np.diff(batch.extras["sum"], axis=0, prepend=batches[index - 1][0].extras["sum"][-1:])
        np.testing.assert_allclose(shown, expected, rtol=1e-3)
        np.testing.assert_allclose(batch.obs[..., 0], expected, rtol=1e-3)
    assert len(set(batch.reward[0])) == 3 and (batch.reward == batches[0][0].reward).all()


def test_actors_fill_replay_ahead_of_the_learner_and_keep_each_envs_steps_in_order(two_nodes):
    lags = []
    note = EachIteration(lambda trainer, metrics: lags.append(metrics["policy_lag"]))
    algorithm = Recorder(n_envs=2, n_steps=4, window=3, batch_size=2048)
    with Trainer(algorithm, Clock, callbacks=note, n_workers=2, ray_address=two_nodes) as trainer:
        assert trainer.train(200)["step"] == 200
    batch = last_batch(trainer)
    assert (np.diff(batch.obs[..., 0], axis=0) == 1).all() and set(batch.obs.ravel()) == set(range(100))
    assert (batch.reward == batch.reward[0]).all() and len(set(batch.reward[0])) == 2
    per_rollout = LEAST_REPLAY_STEPS // 4
    assert lags[:per_rollout] == list(range(per_rollout)) and max(lags) == 2 * per_rollout - 1


@pytest.mark.filterwarnings("ignore:.* is being replaced")
@pytest.mark.parametrize(("crash", "message"), [(False, "Env 0 .* the gripper jammed"), (True, "died 2 times")])
@pytest.mark.extended
def test_an_env_that_always_fails_ends_the_run_which_is_saved(crash, message, two_nodes, tmp_path, monkeypatch):
    monkeypatch.setattr("canter.training.ray.collector.DEATHS_IN_A_ROW", 2)
    env = functools.partial(FailsInAWorker, os.getpid(), crash)
    trainer = Trainer(Recorder(), env, log_dir=tmp_path, n_workers=1, ray_address=two_nodes)
    with pytest.raises(EnvError, match=message) as caught:
        trainer.train(100)
    assert f"--ray-address {two_nodes}" in caught.value.__notes__[0]
    assert CHECKPOINT_FILE.read(tmp_path / "checkpoint.safetensors")[0].n_workers == 1
    assert not sys.modules["ray"].is_initialized()


def test_a_cluster_that_is_too_small_is_refused(two_nodes):
    with pytest.raises(InvalidHyperparameter, match="n_workers is 3, but the Ray cluster has 2 CPUs"):
        Trainer(Recorder(n_envs=3), Clock, n_workers=3, ray_address=two_nodes).train(1)


@pytest.mark.extended
def test_a_sweep_runs_as_tasks_and_gives_what_it_gives_here(two_nodes, tmp_path):
    options = {"seeds": [0, 1], "total_timesteps": 32}
    there = sweep(Recorder(), Clock, log_dir=tmp_path, n_workers=1, ray_address=two_nodes, **options)
    alone = Trainer(Recorder(), Clock, seed=1)
    alone.train(32)
    assert [(member.error, member.metrics["step"]) for member in there] == [(None, 32)] * 2
    np.testing.assert_array_equal(weights(there[1].trainer), weights(alone))
    assert (weights(there[0].trainer) != weights(alone)).any()


class Interrupting(Clock):
    """It logs its steps. At the 40th of all it sends Ctrl-C to `parent`, and is slow from then on."""

    def __init__(self, log, parent):
        self.log, self.parent, self.pause = log, parent, 0

    def step(self, action):
        with self.log.open("a") as file:
            file.write(".")
        if self.log.stat().st_size == 40:
            os.kill(self.parent, signal.SIGINT)
            self.pause = 1
        time.sleep(self.pause)
        return super().step(action)


@pytest.mark.extended
def test_ctrl_c_saves_a_sweeps_tasks_and_a_resume_repeats_nothing(tmp_path, capsys):
    others, log = set(psutil.Process().children(recursive=True)), tmp_path / "steps"
    env = functools.partial(Interrupting, log, os.getpid())
    options = {"seeds": range(3), "total_timesteps": 32, "log_dir": tmp_path / "sweep", "n_workers": 1}
    with pytest.raises(KeyboardInterrupt):
        sweep(Recorder(n_steps=1), env, **options)
    assert "--n-workers 1" in capsys.readouterr().err
    assert alive(set(psutil.Process().children(recursive=True)) - others) == []
    steps = [saved_iterations(tmp_path / "sweep" / f"seed={seed}") for seed in range(3)]
    assert steps[0] == 32 and 8 <= steps[1] < 32 and sum(steps) == log.stat().st_size
    members = sweep(Recorder(n_steps=1), env, resume=True, **options)
    assert [(x.error, x.trainer.num_timesteps) for x in members] == [(None, 32)] * 3 and log.stat().st_size == 96


class Picky(Exception):
    """It cannot be unpickled."""

    def __init__(self, what, why):
        super().__init__(f"{what} is {why}")


class Fussy(Recorder):
    def update(self, state, batch, key):
        if self.n_steps == 4:
            raise Picky("4", "unlucky")
        return super().update(state, batch, key)


@pytest.mark.extended
def test_any_error_of_a_task_ends_its_member_alone(two_nodes, tmp_path):
    options = {"seeds": [0], "grid": {"n_steps": [4, 8]}, "total_timesteps": 8, "log_dir": tmp_path}
    with pytest.warns(UserWarning, match="n_steps=4,seed=0 failed: Picky: 4 is unlucky"):
        members = sweep(Fussy, Clock, n_workers=1, ray_address=two_nodes, **options)
    assert members[1].trainer.num_timesteps == 8


@pytest.mark.parametrize("listens", [False, True])
def test_a_closed_or_silent_port_is_refused_before_anything_is_written(listens, tmp_path, monkeypatch):
    monkeypatch.setattr("canter.training.ray.cluster._CONNECT_SECONDS", 0.1)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listens:
            held.listen()
        address = f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(InvalidHyperparameter, match=f"No Ray cluster answers at ray_address {address}"):
            Trainer(Recorder(), Clock, log_dir=tmp_path / "run", n_workers=1, ray_address=address)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_workers": -1}, "n_workers must be a whole number"),
        ({"n_workers": 2}, "Set n_envs to at least 2"),
        ({"ray_address": "127.0.0.1:1"}, "no n_workers"),
        ({"n_workers": 1, "ray_address": "127.0.0.1"}, "HOST:PORT"),
        ({"n_workers": 1, "loop": "compiled"}, "loop is 'compiled'"),
        ({"n_workers": 1, "env_workers": 1}, "Give one of them"),
        ({"n_workers": 1, "env": Counter()}, "cannot share this Counter object"),
        ({"n_workers": 1, "algorithm": "bc", "env": None, "dataset": bandit([[0.0], [1.0]], [0, 1])}, "a dataset"),
    ],
)
def test_what_actors_cannot_do_is_refused_at_once(options, message):
    with pytest.raises((InvalidHyperparameter, EnvError), match=message):
        Trainer(**{"algorithm": Recorder(), "env": Clock} | options)


@pytest.mark.parametrize(("n_workers", "size"), [(1, 12), (2, 6), (5, 2), (40, 1)])
def test_any_number_of_actors_fills_impalas_batch_exactly(n_workers, size):
    plan = Plan.of(IMPALA(n_envs=12), n_workers)
    assert [len(share) for share in plan.shares] == [size] * n_workers and plan.first_come * size == 12
    assert Plan.of(IMPALA(n_envs=40, queue_size=0), n_workers) == Plan.of(PPO(n_envs=40), n_workers)


@contextlib.contextmanager
def training_past(iterations, folder, *words):
    """A `canter` command and all the processes under it, once its checkpoint is past `iterations`."""
    command = [sys.executable, "-m", "canter", *words, "--checkpoint-seconds", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as learner:
        try:
            while saved_iterations(folder) <= iterations:
                assert learner.poll() is None, learner.stderr.read()
                time.sleep(0.1)
            yield learner, psutil.Process(learner.pid).children(recursive=True)
        finally:
            learner.kill()


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process.cmdline()] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


@pytest.mark.extended
def test_a_local_ray_keeps_to_loopback_and_ends_with_a_learner_that_is_killed_or_interrupted(tmp_path):
    tiny = ["--set", "n_envs=2", "--set", "hidden_sizes=[8]", "--steps", "1e9", "--out", str(tmp_path)]
    with training_past(2, tmp_path, "train", "impala", "Pendulum-v1", "--n-workers", "1", *tiny) as (learner, children):
        sockets = [x for process in (psutil.Process(learner.pid), *children) for x in process.net_connections("inet")]
        hosts = {ipaddress.ip_address(end.ip) for x in sockets for end in (x.laddr, x.raddr) if end}
        assert hosts and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)
        (dashboard,) = (x for x in children if any(word.endswith("dashboard.py") for word in x.cmdline()))
        assert Path(dashboard.environ()["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}\n"
        assert dashboard.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        learner.kill()
        learner.communicate(timeout=120)
    psutil.wait_procs(children, timeout=60)
    assert alive(children) == []

    killed_at = saved_iterations(tmp_path)
    with training_past(killed_at, tmp_path, "resume", str(tmp_path)) as (learner, children):
        assert any(process.name().startswith("ray::RayActor") for process in children)
        os.killpg(learner.pid, signal.SIGINT)
        errors = learner.communicate(timeout=120)[1]
    assert learner.returncode == 130 and "Traceback" not in errors and alive(children) == []
    steps = Trainer.from_checkpoint(tmp_path).num_timesteps
    assert f"Saved at step {steps:,}. To go on: canter resume" in errors
    assert json.loads((tmp_path / "config.json").read_text())["total_timesteps"] == 1e9


@pytest.mark.extended
def test_actors_make_envs_with_the_runs_arguments_and_report_their_infos(two_nodes):
    setup = {"env_kwargs": {"price": 2.0}, "reset_options": {"split": "test"}, "wrappers": ["TimeLimit(3)"]}
    config = {"n_envs": 2, "n_steps": 12, "hidden_sizes": [8], "frame_stack": 2}
    with Trainer("a2c", Shop, config, info_keys="profit", n_workers=2, ray_address=two_nodes, **setup) as trainer:
        metrics = trainer.train(48)
    assert (metrics["mean_reward"], metrics["info/profit"], metrics["success_rate"]) == (60, 120, 0.25)
