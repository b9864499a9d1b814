import pytest

from canter import Trainer, load_dataset
from canter.inference.collecting import collect


@pytest.mark.convergence
@pytest.mark.parametrize("seed", range(3))
def test_calql_improves_online_on_a_start_that_more_offline_updates_do_not(seed, tmp_path):
    # Two whole episodes of random play would already be enough to solve it offline.
    collect(None, "Pendulum-v1", tmp_path / "few-v0", n_episodes=4, seed=0, max_steps=10)
    dataset, scores = load_dataset(tmp_path / "few-v0"), {}
    for online in (False, True):
        trainer = Trainer("calql", "Pendulum-v1", {"schedule_steps": 20_000}, seed, dataset=dataset)
        trainer.train(1_000)
        scores["start"] = trainer.evaluate(50).mean_reward
        trainer.train(19_000, online=online)
        scores["online" if online else "offline"] = trainer.evaluate(50).mean_reward
    print(scores)
    assert max(scores["start"], scores["offline"]) < -500 < -250 < scores["online"]
