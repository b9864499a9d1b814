import numpy as np
import pytest

from canter import EnvError, Trainer, VecEnv
from canter.envs.adapters import table
from canter.envs.adapters.base import Adapted
from tests.probe_envs import Counter
from tests.support import Recorder


def test_another_kind_of_env_needs_only_an_entry_in_the_table(monkeypatch):
    with pytest.raises(EnvError, match=r"env must be a Gymnasium id.*got range"):
        Trainer(Recorder(), range(2, 5))

    def adapter(env):
        return Adapted("counters", VecEnv([Counter(length) for length in env])) if isinstance(env, range) else None

    monkeypatch.setattr(table, "ADAPTERS", (adapter, *table.ADAPTERS))
    for env in (range(2, 5), lambda: range(2, 5)):
        trainer = Trainer(Recorder(n_steps=4), env)
        trainer.train(12)
        assert np.argmax(trainer.state.batch.ended, axis=0).tolist() == [1, 2, 3]
        assert trainer.evaluate(3).mean_length == 3 and "counters" in repr(trainer)
