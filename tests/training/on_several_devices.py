"""Run in a process of its own, since the number of devices is fixed once JAX has started."""

from unittest import mock

import jax
import numpy as np

from canter import Dataset, InvalidHyperparameter, Trainer
from tests.algorithms.internals import lowered
from tests.support import saved, weights

WIDE = {"hidden_sizes": [64, 64], "batch_size": 128, "normalize_obs": True}
RANDOM = np.random.default_rng(0)
DATASET = Dataset.from_arrays(
    RANDOM.normal(size=(200, 3)), RANDOM.uniform(-1, 1, (200, 1)), RANDOM.normal(size=200), np.arange(200) % 10 == 9
)
CASES = {
    "ppo": ({"env": "Pendulum-v1"}, WIDE | {"n_envs": 6, "n_steps": 64, "n_epochs": 2, "batch_size": 384}, 768),
    "bc": ({"dataset": DATASET}, WIDE, 10),
}


def check(name, folder):
    source, config, steps = CASES[name]
    one, four = (Trainer(name, config=config, device=device, **source) for device in ("cpu:1", "all"))
    before = weights(one)
    expected, found = one.train(steps), four.train(steps)
    assert (weights(one) != before).mean() > 0.5
    np.testing.assert_allclose(weights(four), weights(one), rtol=1e-3, atol=1e-5)
    for metric in expected.keys() - {"seconds", "steps_per_second"}:
        np.testing.assert_allclose(found[metric], expected[metric], rtol=1e-3, atol=1e-5, err_msg=metric)

    with mock.patch("canter.training.backend.has_one_thread", return_value=False):  # XLA counts nothing in a kernel.
        plain = Trainer(name, config=config, device="cpu:1", **source)
        work_of_one, work_of_each = (lowered(trainer).compile().cost_analysis()["flops"] for trainer in (plain, four))
    assert work_of_each < 0.4 * work_of_one, (work_of_each, work_of_one)
    assert all(len(leaf.devices()) == 4 for leaf in jax.tree.leaves(four._run.learner.state))

    saved(four, folder)
    loaded = Trainer.from_checkpoint(folder / "compared.safetensors", device="cpu:2,cpu:3")
    np.testing.assert_array_equal(weights(loaded), weights(four))
    obs = np.ones(3)
    np.testing.assert_allclose(loaded.predict(obs), one.predict(obs), atol=1e-4)
    for unfit in (["cpu:0", "cpu:0"], [], "cpu:0,cpu:9"):
        with np.testing.assert_raises(InvalidHyperparameter):
            Trainer(name, config=config, device=unfit, **source)
