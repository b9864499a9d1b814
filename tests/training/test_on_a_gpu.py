"""The Trainer on a GPU. Each test also runs on the CPU, so that it is known to work before a card is paid for."""

import jax
import numpy as np
import pytest
from gymnasium import spaces

from benchmarks.gpu import checks
from canter import Dataset, NonFiniteError, Trainer, sweep
from tests.probe_envs import AnySpaces, Counter, FollowTheCue, Spoiling
from tests.support import FADING, TINY_PPO, TINY_REPLAY, assert_same_tensors, saved, slow

ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU")]
pytestmark = pytest.mark.parametrize("device", [slow("cpu"), pytest.param("cuda", marks=ON_A_GPU)])
SMALL = {"n_envs": 4, "batch_size": 32, "hidden_sizes": [32], "learning_rate": FADING, "gamma": 0.9}
ROLLOUTS = SMALL | {"n_steps": 16, "n_epochs": 4}
REPLAY = SMALL | {"train_freq": 1, "target_update_interval": 100, "buffer_size": 2000, "learning_starts": 100}


def test_ppo_learns_true_values_beside_a_second_process_that_does(device):
    assert checks.shares_the_card(device)["Found"].startswith("both learn")


def test_ppo_learns_cartpole_and_goes_on_with_the_cpu_and_back(device):
    assert checks.learns_and_moves(device)["Found"].startswith("returns of")


@pytest.mark.parametrize(("name", "config"), [("ppo", ROLLOUTS), ("dqn", REPLAY)], ids=["ppo", "dqn"])
def test_a_python_env_gives_true_values(device, name, config):
    with Trainer(name, Counter, config, device=device) as trainer:
        trainer.train(4000)
        checks.expect_on(device, trainer)
        assert trainer.value([[0], [1]]) == pytest.approx([1.9, 1], abs=0.05)


def test_replay_that_is_part_full_goes_to_the_cpu_and_back_bit_for_bit(device, tmp_path):
    trainer = Trainer("dqn", "CartPole-v1", TINY_REPLAY | {"prioritized": True}, device=device)
    trainer.train(120)
    _, tensors = saved(trainer, tmp_path)
    assert any("replay" in name for name in tensors)
    for next_device in ("cpu", device):
        trainer = Trainer.from_checkpoint(tmp_path / "compared.safetensors", device=next_device)
        assert_same_tensors(saved(trainer, tmp_path)[1], tensors)
    assert np.isfinite(trainer.train(120)["loss"]) and trainer.num_timesteps == 240


def test_each_member_of_a_sweep_has_its_own_seed_and_learning_rate(device):
    config, grid = {key: x for key, x in ROLLOUTS.items() if key != "learning_rate"}, {"learning_rate": [0.0, 3e-3]}
    members = sweep(
        "ppo", FollowTheCue("discrete"), config, seeds=[0, 1], grid=grid, total_timesteps=4000, device=device
    )
    for member in members:
        checks.expect_on(device, member.trainer)
        chances = member.trainer.action_probabilities([[-1], [1]])[[0, 1], [0, 2]]
        assert chances == pytest.approx([1 if member.config["learning_rate"] else 1 / 3] * 2, abs=0.1)
    assert len({float(member.trainer.value([1])) for member in members}) == 4


def test_a_dataset_is_cloned(device):
    obs = np.random.default_rng(0).uniform(-1, 1, (1000, 1)).astype(np.float32)
    dataset = Dataset.from_arrays(obs, -obs / 2, np.zeros(1000), np.ones(1000, bool))
    trainer = Trainer("bc", config={"hidden_sizes": [32], "learning_rate": FADING}, dataset=dataset, device=device)
    trainer.train(1000)
    checks.expect_on(device, trainer)
    assert trainer.predict([[-0.5], [0.5]]).ravel() == pytest.approx([0.25, -0.25], abs=0.03)


def test_convolutions_train_from_replay_on_the_host_and_give_the_cpus_values(device, tmp_path):
    screen = spaces.Box(0, 255, (36, 36, 3), np.uint8, seed=0)
    config = TINY_REPLAY | {"replay_storage": "host"}
    with Trainer("dqn", lambda: AnySpaces(screen), config, device=device) as trainer:
        before = trainer.q_values(obs := screen.sample())
        trainer.train(80)
        trainer.save(tmp_path / "run.safetensors")
        found = trainer.q_values(obs)
    assert (found != before).all()
    on_cpu = Trainer.from_checkpoint(tmp_path / "run.safetensors", device="cpu")
    assert found == pytest.approx(on_cpu.q_values(obs), rel=0.02, abs=0.01)  # A GPU multiplies in TF32.


def test_a_reward_that_is_not_finite_is_refused_and_not_learned_from(device):
    trainer = Trainer("ppo", Spoiling("reward", 20), TINY_PPO, device=device)
    with pytest.raises(NonFiniteError, match=r"reward.* step 40\b"):
        trainer.train(160)
    assert trainer.num_timesteps == 32 and np.isfinite(trainer.value([0]))
