import numpy as np
import optax
import pytest

from canter import InvalidHyperparameter, Trainer
from canter.envs.builtin.classic_control import Pendulum
from tests.algorithms.multi_agent.team_envs import Twice
from tests.support import assert_same_tensors, saved, slow

CONFIG = {"n_envs": 4, "n_steps": 32, "batch_size": 32, "n_epochs": 2, "hidden_sizes": [8], "adaptive_kl": 0.002}


def updates(trainer, count):
    rows = [trainer.train(1) for _ in range(count)]
    return (np.array([row[key] for row in rows]) for key in ("learning_rate", "approx_kl"))


@pytest.mark.parametrize("name", ["ppo", slow("recurrent_ppo"), slow("mappo")])
def test_the_rate_finds_the_divergence_from_either_side(name):
    env, keys = (Twice(Pendulum()), {"n_epochs": 4}) if name == "mappo" else ("Pendulum-v1", {})
    for start in (1e-5, 1e-2):
        config = CONFIG | keys | {"learning_rate": start, "adaptive_kl": 1e-4}
        rates, kls = updates(Trainer(name, env, config), 40)
        assert rates[0] == pytest.approx(start)
        assert not 1e-5 < kls[0] < 1e-3 and 0.5e-4 < np.median(kls[20:]) < 2e-4
        np.testing.assert_allclose(rates[1:], rates[:-1] * np.sqrt(1e-4 / kls[:-1].clip(1e-12)).clip(0.5, 1.5), 1e-4)


def test_a_resume_goes_on_at_the_rate_that_was_found(tmp_path):
    whole = Trainer("ppo", "Pendulum-v1", CONFIG | {"total_timesteps": 1024})
    whole.train(512)
    whole.save(path := tmp_path / "half.safetensors")
    resumed = Trainer.from_checkpoint(path)
    assert resumed.train(512)["learning_rate"] == whole.train(512)["learning_rate"] != pytest.approx(1e-3)
    assert_same_tensors(saved(resumed, tmp_path)[1], saved(whole, tmp_path)[1])
    for change, cause in ({"adaptive_kl": None}, "turned on or off"), ({"learning_rate": 0.1}, "only a start"):
        with pytest.raises(InvalidHyperparameter, match=cause):
            Trainer.from_checkpoint(path, config=change)


@pytest.mark.extended
def test_the_rate_does_not_climb_while_a_warm_start_holds_the_policy():
    source = Trainer("ppo", "Pendulum-v1", CONFIG | {"adaptive_kl": None})
    rates, kls = updates(Trainer("ppo", "Pendulum-v1", CONFIG | {"total_timesteps": 12_800}, init_from=source), 8)
    assert kls[0] < 1e-8 and rates.max() == pytest.approx(1e-3)


def test_an_optimizer_with_a_rate_of_its_own_is_refused():
    with pytest.raises(InvalidHyperparameter, match="this optimizer has its own"):
        Trainer("ppo", "Pendulum-v1", CONFIG | {"optimizer": optax.adam(1e-3)})
