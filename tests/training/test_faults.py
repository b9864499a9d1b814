import numpy as np
import pytest

from canter import Callback, EnvError, NonFiniteError, Trainer
from canter.training.checkpoint.file import CHECKPOINT_FILE
from tests.probe_envs import Counter, Spoiling
from tests.support import TINY_PPO, TINY_REPLAY, assert_same_tensors, weights

each_loop = pytest.mark.parametrize("loop", ["compiled", "host"])
CONFIGS = {"ppo": TINY_PPO, "dqn": TINY_REPLAY | {"train_freq": 8, "prioritized": True}}


@each_loop
@pytest.mark.parametrize(("name", "what"), [("ppo", "observation"), ("dqn", "observation"), ("dqn", "reward")])
def test_nan_from_the_env_is_named_and_nothing_is_lost(name, what, loop, tmp_path):
    config = CONFIGS[name] | {"normalize_obs": True, "normalize_reward": True, "schedule_steps": 1000}
    trainer = Trainer(name, Spoiling(what, at=27), config, loop=loop, log_dir=tmp_path)
    with pytest.raises(NonFiniteError, match=f"The {what} from env 0 was NaN or infinite at step 54") as info:
        trainer.train(1000)
    assert "canter resume" in info.value.__notes__[0]

    healthy = Trainer(name, Spoiling(what, at=27), config, loop=loop)
    healthy.train(48)
    resumed = Trainer.from_checkpoint(tmp_path / "checkpoint.safetensors", Spoiling(what, at=27))
    assert trainer.num_timesteps == resumed.num_timesteps == 48
    np.testing.assert_array_equal(weights(resumed), weights(healthy))
    assert resumed.train(32)["step"] == trainer.train(32)["step"] == 80


def test_an_infinite_reward_is_caught():
    with pytest.raises(NonFiniteError, match="reward from env 0 was NaN or infinite at step 1"):
        Trainer("dqn", Counter(reward=np.inf)).train(10)


@each_loop
def test_a_diverged_loss_is_named_and_the_last_good_checkpoint_stays(loop, tmp_path):
    class Exploding(Spoiling):
        def step(self, key, count, action):
            return count + 1, np.zeros(1), 3e38 * (count >= 20), False, False

    trainer = Trainer("ppo", Exploding("reward", 0), TINY_PPO, loop=loop, log_dir=tmp_path, checkpoint_seconds=0)
    trainer.train(32)
    good = CHECKPOINT_FILE.read(tmp_path / "checkpoint.safetensors")[1]
    with pytest.raises(NonFiniteError, match=r"loss .* not finite in the update at step 48 .*value_loss = (inf|nan)"):
        trainer.train(1000)
    with pytest.raises(NonFiniteError, match="not saved"):
        trainer.save(tmp_path / "checkpoint.safetensors")
    assert_same_tensors(CHECKPOINT_FILE.read(tmp_path / "checkpoint.safetensors")[1], good)


def test_an_env_error_saves_what_was_learned(tmp_path):
    with pytest.raises(EnvError):
        Trainer("ppo", lambda: Counter(fails_at=20), TINY_PPO, log_dir=tmp_path).train(1000)
    resumed = Trainer.from_checkpoint(tmp_path, Counter)
    assert (resumed.num_timesteps, resumed.remaining_timesteps) == (32, 976)


def test_a_callback_that_raises_saves_what_was_learned(tmp_path):
    class Broken(Callback):
        every = 32

        def on_step(self, trainer, metrics):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        Trainer("ppo", "CartPole-v1", TINY_PPO, log_dir=tmp_path, callbacks=Broken()).train(1000)
    assert Trainer.from_checkpoint(tmp_path).num_timesteps == 32
