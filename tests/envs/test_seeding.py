"""Envs that draw from `np.random` and `random`."""

import random

import numpy as np
import pytest

from canter import Trainer
from tests.envs.collecting import collect_by
from tests.envs.host_envs import Drawing
from tests.support import Recorder, last_batch, slow


@pytest.mark.parametrize("way", ["maker", "next step", slow("workers"), slow("async")])
def test_the_seed_repeats_them_and_no_two_envs_draw_alike(way):
    first, again, other = (collect_by(way, Drawing, 5, seed=seed)[0].obs for seed in (1, 1, 2))
    drawn = slice(1, None) if way == "async" else slice(None)  # A vector env makes its own members.
    np.testing.assert_array_equal(first[..., drawn], again[..., drawn])
    assert (first != other).all() and (first[:, 0] != first[:, 1]).all() and (first[..., 1] != first[..., 2]).all()


def test_training_evaluation_and_the_program_each_keep_their_own_draws():
    def run(meddles):
        np.random.seed(int(meddles)), random.seed(int(meddles))
        trainer = Trainer(Recorder(n_envs=2), Drawing, seed=1)
        trainer.train(16)
        before = last_batch(trainer).obs
        if meddles:
            assert trainer.evaluate(3) == trainer.evaluate(3) != trainer.evaluate(3, seed=5)
        assert np.random.rand() == np.random.RandomState(int(meddles)).rand()
        assert random.random() == random.Random(int(meddles)).random()
        trainer.train(16)
        assert (last_batch(trainer).obs != before)[..., 1:].all()
        return last_batch(trainer).obs

    np.testing.assert_array_equal(run(meddles=False), run(meddles=True))
