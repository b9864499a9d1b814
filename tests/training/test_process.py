"""Many Trainers, forks and JAX's internals, in one process."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import RlError, Trainer, sweep
from canter.training import executables, jax_internals
from tests.support import TINY_PPO, weights
from tests.test_sweeps import Fragile, Grower


def executable_of(trainer):
    return trainer._run.loop().program._compiled()


def test_like_trainers_share_their_compiled_program():
    first, second = (Trainer("ppo", "CartPole-v1", TINY_PPO | {"gamma": 0.9 + seed / 20}, seed) for seed in (0, 1))
    assert executable_of(first) is executable_of(second)


def test_envs_that_differ_only_in_a_table_or_a_callback_share_nothing():
    class Table(Fragile):
        def __init__(self, table):
            self.table = table

        def step(self, key, state, action):
            return (), jnp.zeros(1), jnp.asarray(self.table)[(action[0] * 5_000).astype(int)], True, False

    class Asking(Table):
        def step(self, key, state, action):
            shape = jax.ShapeDtypeStruct((), jnp.float32)
            reward = jax.pure_callback(lambda _: self.table[5_000], shape, action, vmap_method="sequential")
            return (), jnp.zeros(1), reward, True, False

    for env in (Table, Asking):
        trainers = [Trainer(Grower, env(np.float32(np.arange(10_000) == 5_000) * pay)) for pay in (2, 3)]
        assert [trainer.train(2)["mean_reward"] for trainer in trainers] == [2, 3]


def test_programs_are_dropped_before_the_process_runs_out_of_mappings(tmp_path, monkeypatch):
    trainer = Trainer(Grower(growth=2.0), Fragile())
    trainer.train(2)
    before = executable_of(trainer)
    for name, text in (("_MAPPINGS", "\n" * 6), ("_MOST_MAPPINGS", "10")):
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(executables, name, tmp_path / name)
    executables.make_room()
    assert trainer.train(2)["level"] == 4 and executable_of(trainer) is not before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_after_training_is_refused():
    trainer = Trainer(Grower, Fragile())
    trainer.train(2)
    if not (child := os.fork()):
        refused = 0
        try:
            for work in (lambda: Trainer(Grower, Fragile()), trainer.train, lambda: trainer.predict([0.0])):
                with pytest.raises(RlError, match="spawn"):
                    work()
                refused += 1
        finally:
            os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_the_ordinary_cpu_serves_if_jax_has_no_client_to_give(monkeypatch):
    usual = Trainer("ppo", "CartPole-v1", TINY_PPO | {"total_timesteps": 32})
    usual.train()
    monkeypatch.delattr("jaxlib.xla_client.make_cpu_client")
    monkeypatch.setattr("canter.training.backend.own_cpu", jax_internals.own_cpu.__wrapped__)
    members = sweep("ppo", "CartPole-v1", TINY_PPO, seeds=[0, 1], total_timesteps=32, device="cpu")
    assert members[0].trainer._run.learner.device == jax.devices("cpu")[0]
    np.testing.assert_allclose(weights(members[0].trainer), weights(usual), atol=1e-5)


@pytest.mark.parametrize("seeds", [[0], [0, 1]])
def test_an_exception_from_inside_a_compiled_call_costs_no_earlier_step(seeds, tmp_path):
    def pay(action):
        if action[0] < 0.1:
            raise RuntimeError("the simulator is gone")
        return np.float32(1)

    class Asking(Fragile):
        def step(self, key, state, action):
            shape = jax.ShapeDtypeStruct((), jnp.float32)
            return (), jnp.zeros(1), jax.pure_callback(pay, shape, action, vmap_method="sequential"), True, False

    with pytest.raises(Exception, match="the simulator is gone"):
        sweep(Grower(growth=0.5), Asking(), seeds=seeds, total_timesteps=20, log_dir=tmp_path)
    for seed in seeds:
        stopped = Trainer.from_checkpoint(tmp_path / f"seed={seed}", algorithm=Grower)
        assert (stopped.num_timesteps, stopped.state.policy) == (8, 0.0625)


def test_programs_that_differ_only_in_the_arguments_that_they_ignore_are_not_shared():
    def compiled(place, *arguments):
        return executables.Executable(lambda: jax.jit(lambda *given: given[place] + 1).lower(*arguments), None)

    cases = [(0, 1.0, 5.0), (1, 1.0, 5.0), (0, 1.0, np.zeros(3))]
    programs = [compiled(*case) for case in cases]
    assert [program.get()(*case[1:]) for program, case in zip(programs, cases, strict=True)] == [2, 6, 2]
