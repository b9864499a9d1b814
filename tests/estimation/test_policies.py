"""What `estimate_value` takes, and what it refuses."""

import numpy as np
import pytest

from canter import (
    Dataset,
    DatasetError,
    DimensionMismatch,
    Estimate,
    InvalidHyperparameter,
    Trainer,
    estimate_value,
    load_dataset,
)
from tests.estimation.chains import BEST, HABIT, REWARDS, counted, logged, play, solved

SMALL = {"hidden_sizes": [8], "gamma": 0.8, "validation_percent": 0}


@pytest.mark.extended
def test_a_trainer_is_estimated_at_its_own_gamma_in_both_ways_of_acting():
    rows = play(300, 5)
    data = Dataset.from_arrays(**rows)
    trainer = Trainer("bc", config=SMALL, dataset=data)
    chosen, chances = trainer.predict(np.arange(4)), trainer.action_probabilities(np.arange(4))
    assert estimate_value(trainer, data).value == pytest.approx(solved(chosen, 0.8, 5, *counted(rows)), abs=2e-3)
    sampled = estimate_value(trainer, data, deterministic=False)
    assert sampled.value == pytest.approx(solved(chances, 0.8, 5, *counted(rows)), abs=0.1)
    assert sampled == estimate_value(trainer, data, deterministic=False)


def test_a_table_is_read_as_the_policys_own_was_and_a_function_goes_by_its_names(tmp_path):
    def written(name, rows, cities):
        lines = [f"{i},{cities[s]},{'ABC'[a]},{r},1" for i, (s, a, r) in enumerate(zip(*rows, strict=True))]
        (file := tmp_path / name).write_text("\n".join(["episode,city,action,reward,terminated", *lines]))
        return file

    rows, cities = play(300, 1), np.array(["Oslo", "Bern", "Rome", "Cork"])
    rows = [rows[name] for name in ("observations", "actions", "rewards")]
    data = load_dataset(written("log.csv", rows, cities), keys={"observations": ["city"]})
    choice = dict(zip(cities, np.array(list("ABC"))[BEST], strict=True))
    estimate = estimate_value(lambda table: [choice[city] for city in table["city"]], data)
    assert estimate.value == pytest.approx(REWARDS.max(axis=1)[rows[0]].mean(), abs=2e-3)
    with pytest.raises(DimensionMismatch, match="not among its options"):
        estimate_value(lambda table: ["D"] * len(table["city"]), data)

    trainer = Trainer("bc", config=SMALL, dataset=data)
    trainer.train(1)
    assert "trained on some of these episodes" in estimate_value(trainer, tmp_path / "log.csv").doubt
    rows = [play(300, 1, seed=1)[name] for name in ("observations", "actions", "rewards")]
    later = [x[rows[0] != 1] for x in rows]  # Without Bern, each other city would get another code.
    chosen = ["ABC".index(name) for name in trainer.predict({"city": cities[later[0]]})]
    estimate = estimate_value(trainer, written("later.csv", later, cities))
    assert estimate.doubt is None
    assert estimate.value == pytest.approx(REWARDS[later[0], chosen].mean(), abs=2e-3)


@pytest.mark.extended
def test_a_later_log_may_have_a_wider_range_of_real_actions():
    obs, actions = np.random.default_rng(0).uniform(-1, 1, (2, 500, 1))
    trainer = Trainer("bc", config=SMALL, dataset=Dataset.from_arrays(obs, actions, actions, np.ones(500)))
    estimate = estimate_value(trainer, Dataset.from_arrays(obs, 2 * actions, 2 * actions, np.ones(500)))
    assert estimate.value == pytest.approx(trainer.predict(obs).mean(), abs=0.02)


@pytest.mark.extended
def test_a_policy_keeps_to_the_masks_of_the_log():
    rows = play(100, 5, habit=np.where(np.eye(3)[BEST] > 0, 0, 0.5))
    for name in ("observations", "next_observations"):
        rows[name] = {"state": rows[name], "action_mask": np.eye(3)[BEST[rows[name]]] == 0}
    data = Dataset.from_arrays(**rows)
    assert estimate_value(Trainer("bc", config=SMALL, dataset=data), data).support == 1


@pytest.mark.extended
def test_a_policy_with_memory_is_refused_unless_episodes_have_one_step():
    config = {"embedding_size": 4, "n_layers": 1, "context_length": 2}
    trainer = Trainer("dt", config=config, dataset=logged(20, 5))
    with pytest.raises(InvalidHyperparameter, match="dt policy acts on the episode so far"):
        estimate_value(trainer, logged(20, 5))
    rows, chosen = play(300, 1), trainer.policy().act(np.arange(4))
    truth = solved(chosen, 1, 1, *counted(rows))
    assert estimate_value(trainer, Dataset.from_arrays(**rows)).value == pytest.approx(truth, abs=2e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": None}, "no rewards"),
        ({"observations": np.zeros((20, 8, 8, 3), np.uint8)}, "from images"),
        ({"observations": np.zeros((20, 1001))}, "1,001 numbers"),
    ],
)
def test_data_that_cannot_give_a_value_is_refused(change, message):
    data = Dataset.from_arrays(**play(10, 2) | {"next_observations": None} | change)
    with pytest.raises(DatasetError, match=message):
        estimate_value(BEST.take, data)


@pytest.mark.parametrize(
    ("policy", "options", "error", "message"),
    [
        ("runs/iql", {}, InvalidHyperparameter, "Trainer or a function"),
        (BEST.take, {"gamma": 1.5}, InvalidHyperparameter, "gamma"),
        (BEST.take, {"horizon": 0}, InvalidHyperparameter, "horizon"),
        (lambda obs: 1, {}, DimensionMismatch, "an action for each"),
        (lambda obs: obs + 3, {}, DimensionMismatch, "outside Discrete"),
        (lambda obs: obs * np.nan, {}, DimensionMismatch, "nan"),
        (HABIT.__getitem__, {}, DimensionMismatch, "shape"),
    ],
)
def test_bad_arguments_are_named(policy, options, error, message):
    with pytest.raises(error, match=message):
        estimate_value(policy, logged(10, 5), **options)


def test_it_prints_as_a_verdict():
    estimate = Estimate(
        value=25_300.4,
        interval=(24_000, 26_600.8),
        logged_value=20_000,
        logged_interval=(19_000, 21_000),
        gain=5300.4,
        gain_interval=(4000, 6600.8),
        support=0.987,
        doubly_robust=None,
        doubly_robust_interval=None,
        gamma=0.99,
        horizon=52,
        n_episodes=200,
        doubt=None,
        score=24_640,
    )
    assert str(estimate).splitlines() == [
        "The policy is better than the one that made the log.",
        "  policy's value  25,300 (24,000 to 26,601)",
        "  log's value     20,000 (19,000 to 21,000)",
        "  gain            +5,300 (+4,000 to +6,601)",
        "  support         98% of the policy's decisions are like some in the log",
        "  basis           200 episodes; returns over up to 52 steps at gamma 0.99, with 95% intervals",
    ]
    assert estimate.as_metrics()["estimate_gain_low"] == 4000
