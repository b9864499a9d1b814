"""The public parts, called as a user's algorithm calls them: with numbers and arrays alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import algorithms, networks
from canter.algorithms import (
    CriticLoss,
    Delay,
    Fitted,
    NeuralAlgorithm,
    OffPolicy,
    Optimizer,
    SoftActor,
    advantage_weights,
    fit_actor,
    fit_critic,
    fit_multiplier,
    fit_soft_actor,
    noisy_action,
    return_to_go,
    scaled_advantages,
    shift_in,
    squared_errors,
)
from canter.algorithms.multi_agent.sided import Sided
from canter.algorithms.registry import ALGORITHMS
from canter.networks import Architecture, SquashedActor
from tests.algorithms.batches import CONTINUOUS
from tests.support import ROOT

SGD = Optimizer("sgd")


@pytest.mark.parametrize(("name", "module"), [("algorithms", algorithms), ("networks", networks)])
def test_the_reference_has_an_entry_for_every_public_part(name, module):
    page = (ROOT / "docs" / "reference" / "api" / f"{name}.md").read_text(encoding="utf-8")
    parts = set(module.__all__) - {cls.__name__ for cls in ALGORITHMS.values()}
    assert [part for part in parts if f"\n## `{part}`" not in page] == []


@pytest.mark.parametrize("cls", ALGORITHMS.values())
def test_an_algorithm_has_its_methods_in_a_file_of_its_own(cls):
    base, *others = cls.__bases__
    assert base in (NeuralAlgorithm, OffPolicy, Fitted) and others == [Sided] * (cls.name in ("mappo", "qmix"))
    assert {"init", "act", "fit" if issubclass(cls, Fitted) else "update"} <= vars(cls).keys()
    assert sum(other.__module__ == cls.__module__ for other in ALGORITHMS.values()) == 1


def test_a_critics_step_weighs_its_errors_and_returns_them_as_priorities():
    targets, weights = jnp.array([1.0, -3.0]), jnp.array([1.0, 0.5])
    critic, feedback, metrics, aux = fit_critic(
        SGD.start(jnp.zeros(2)), lambda q: CriticLoss(q, squared_errors(q, targets, weights), 7), 0.1
    )
    np.testing.assert_allclose(critic.model, [0.1, -0.15])
    assert (feedback.td_errors.tolist(), metrics["critic_loss"], aux) == ([1, 3], (1 + 4.5) / 2, 7)


def test_a_delayed_step_is_taken_once_in_a_period_and_keeps_its_metrics():
    actor, delay, seen = SGD.start(jnp.float32(1)), Delay.start(algorithms.ACTOR_METRICS), []
    for _ in range(4):
        actor, delay = delay.step(2, lambda actor: fit_actor(actor, jnp.square, 0.25), actor)
        seen.append((actor.model.item(), delay.metrics["actor_loss"].item()))
    assert seen == [(1, 0), (0.5, 1), (0.5, 1), (0.25, 0.25)]


@pytest.mark.parametrize(
    ("ent_coef", "target_entropy", "change"), [("auto", "auto", -0.1), ("auto", 0.5, 0.1), (0.3, 0.5, 0)]
)
def test_a_learned_temperature_rises_while_entropy_is_under_its_target(ent_coef, target_entropy, change):
    actor = SoftActor.start(SGD.start(SquashedActor(jax.random.key(0), CONTINUOUS, Architecture((), "relu"))))
    actor, metrics = fit_soft_actor(actor, lambda _: (0.0, jnp.zeros(3)), 0.1, ent_coef, target_entropy)
    assert actor.log_alpha.model == pytest.approx(change, abs=1e-5)
    assert metrics["ent_coef"] == pytest.approx(1 if ent_coef == "auto" else ent_coef)


@pytest.mark.parametrize(("value", "limit", "log"), [(3, 1, 1), (0, 1, -0.5), (1e3, 1, np.log(1e6)), (3, None, 0)])
def test_a_multiplier_follows_the_excess_within_its_bounds(value, limit, log):
    assert fit_multiplier(SGD.start(jnp.float32(0)), value, limit, 0.5).model == pytest.approx(log)


def test_advantages_are_standardised_unless_alone_and_their_weights_are_capped():
    found = scaled_advantages(jnp.array([1.0, 5.0]), True)
    np.testing.assert_allclose(found / found[1], [-1, 1])
    np.testing.assert_allclose(scaled_advantages(jnp.array([10.0, 50.0]), True), found, rtol=1e-5)
    assert scaled_advantages(jnp.array([5.0]), True) == scaled_advantages(jnp.array([1.0, 5.0]), False)[1] == 5
    np.testing.assert_allclose(advantage_weights(jnp.array([0, 1, 1e9]), 20), [1, np.e, 20], rtol=1e-6)


def test_carried_noise_decays_restarts_with_an_episode_and_stays_in_bounds():
    action, first = jnp.array([[0.0], [0.9], [0.2]]), jnp.array([False, False, True])
    noisy, noise = noisy_action(action, jnp.ones((3, 1)), first, jax.random.key(0), "ornstein-uhlenbeck", 0.0, 0.5)
    np.testing.assert_allclose(np.hstack([noisy, noise]), [[0.5, 0.5], [1, 0.5], [0.2, 0]])


def test_a_history_and_a_return_to_go_start_afresh_with_an_episode():
    first = jnp.array([False, True])
    assert shift_in(jnp.array([[1, 2], [3, 4]]), jnp.array([5, 6]), first).tolist() == [[2, 5], [6, 6]]
    assert return_to_go(jnp.full(2, 4.0), first, jnp.ones(2), "auto", 9.0).tolist() == [3, 9]
    assert return_to_go(jnp.full(2, 4.0), first, jnp.ones(2), 7.0, 9.0).tolist() == [3, 7]
