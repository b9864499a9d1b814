import pytest

from canter import Trainer
from tests.support import TINY_PPO


@pytest.mark.parametrize("loop", ["compiled", "host"])
def test_ppo_first_ratio_is_one_with_normalisation_and_clipped_actions(loop):
    config = {
        "n_envs": 2,
        "n_steps": 32,
        "n_epochs": 1,
        "normalize_obs": True,
        "log_std_init": 1,
        "learning_rate": 0.01,
    }
    trainer = Trainer("ppo", "Pendulum-v1", config, loop=loop)
    for _ in range(3):
        metrics = trainer.train(64)
        assert metrics["clip_fraction"] == 0
        assert abs(metrics["approx_kl"]) < 1e-9


def test_ppo_stops_an_update_at_its_kl_limit():
    def steps_taken(target_kl):
        trainer = Trainer(
            "ppo", "CartPole-v1", TINY_PPO | {"n_epochs": 20, "learning_rate": 0.05, "target_kl": target_kl}
        )
        trainer.train(16)
        return int(trainer.state.networks.optimizer[0].count)

    assert steps_taken(1e-6) == 1
    assert steps_taken(1e6) == 40
