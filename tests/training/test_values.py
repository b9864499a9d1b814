"""`value`, `q_values` and `action_probabilities`. The conformance tests check each algorithm's `value`."""

import json
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from canter import DimensionMismatch, InvalidHyperparameter, NonFiniteError, Trainer
from canter.algorithms import BC
from tests.algorithms.multi_agent.team_envs import ComeAndGo, HiddenBit
from tests.algorithms.offline.datasets import bandit, trained
from tests.algorithms.profiles import PROFILES
from tests.probe_envs import AnySpaces, FollowTheCue, Picky
from tests.support import TINY_PPO, TINY_REPLAY, slow

CUES = np.array([[4990.0], [5010.0]])


class InOtherUnits(FollowTheCue):
    """The cue is 4,990 or 5,010, and an action `d` from the best one costs `1000 * d ** 2`."""

    def reset(self, key):
        cue, obs = super().reset(key)
        return cue, 5000 + 10 * obs

    def step(self, key, cue, action):
        _, obs, reward, *flags = super().step(key, cue, action)
        return cue, 5000 + 10 * obs, 1000 * reward, *flags


@pytest.mark.parametrize("normalization", ["unit-free", slow("clipped")])
def test_discrete_q_values_are_in_the_envs_units_from_python_and_the_command_line(normalization, canter, in_tmp_path):
    config = PROFILES["dqn"].learning | {"normalization": normalization, "exploration_final_eps": 0.3}
    trainer = Trainer("dqn", InOtherUnits("discrete"), config)
    trainer.train(8000)
    truth = np.array([[0, -1000, -4000], [-4000, -1000, 0]])
    assert trainer.q_values(CUES) == pytest.approx(truth, abs=30)
    assert trainer.q_values(CUES, [7, 6]) == pytest.approx([-4000, -1000], abs=30)
    assert trainer.q_values(CUES[0], [7, 6, 5]) == pytest.approx([-4000, -1000, 0], abs=30)
    assert trainer.q_values(CUES, 5) == pytest.approx([0, -4000], abs=30)
    assert np.shape(value := trainer.value(CUES[1])) == () and value == pytest.approx(0, abs=30)
    assert trainer.action_probabilities(CUES[0]) == pytest.approx([0.8, 0.1, 0.1])
    for action, message in [(4, "outside its space"), (5.5, "whole numbers"), ([5, 6, 7], "one batch size")]:
        with pytest.raises(DimensionMismatch, match=message):
            trainer.q_values(CUES, action)
    with pytest.raises(NonFiniteError):
        trainer.q_values([np.nan])

    trainer.save("dqn.safetensors")
    (in_tmp_path / "obs.json").write_text("[[4990], [5010]]", encoding="utf-16")
    printed = json.loads(canter("values", "dqn.safetensors", "obs.json"))
    assert printed["action"] == [5, 7] and printed["q_values"] == pytest.approx(truth, abs=30)
    assert json.loads(canter("values", "dqn.safetensors", "[4990]", "--action=6"))["q_values"] < -950
    assert "obs does not fit its space" in canter("values", "dqn.safetensors", '[["n/a"], []]', status=2)
    assert "OBS must be JSON" in canter("values", "dqn.safetensors", "4990,", status=2)


@pytest.mark.extended
def test_a_continuous_action_is_taken_in_the_envs_units():
    trainer = Trainer("td3", InOtherUnits("continuous"), PROFILES["td3"].learning | {"noise_std": 1.0})
    trainer.train(12_000)
    assert trainer.q_values(CUES[0], [[1], [2], [3]]) == pytest.approx([0, -1000, -4000], abs=150)
    assert trainer.q_values(CUES) == pytest.approx([0, 0], abs=150)
    with pytest.raises(DimensionMismatch, match="action must lie in"):
        trainer.q_values(CUES, [-1])
    with pytest.raises(InvalidHyperparameter, match=r"actions are continuous\. It has: value, q_values, predict"):
        trainer.action_probabilities(CUES)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["iql", "cql"])
def test_offline_q_values_of_every_discrete_action(name):
    actions = np.arange(300) % 3
    trainer = trained(name, bandit(actions, 2.0 * actions - 1), 500, **PROFILES[name].unpenalised)
    assert trainer.q_values([[0], [0]]) == pytest.approx(np.array([[-1, 1, 3]] * 2), abs=0.1)
    assert trainer.action_probabilities([0]).argmax() == 2


def test_a_clones_probabilities_are_the_datas_and_it_has_no_value():
    trainer = trained("bc", bandit(np.repeat([0, 1, 2], [100, 200, 700]), np.zeros(1000)), 500, validation_percent=0)
    assert trainer.action_probabilities([0]) == pytest.approx([0.1, 0.2, 0.7], abs=0.03)
    with pytest.raises(InvalidHyperparameter, match=r"bc has no value\. It has: action_probabilities, predict\.$"):
        trainer.value([0])


def test_a_mask_rules_actions_out():
    trainer, obs = Trainer("dqn", env := Picky("discrete"), TINY_REPLAY | {"n_envs": 1}), env.reset(seed=0)[0]
    for mask in ~np.eye(3, dtype=bool):
        q = trainer.q_values(obs, action_mask=mask)
        assert np.isneginf(q).tolist() == (~mask).tolist() and trainer.value(obs, action_mask=mask) == q.max()
        assert trainer.action_probabilities(obs, action_mask=mask) == pytest.approx(mask / 2)
    with pytest.raises(InvalidHyperparameter, match="pass action_mask"):
        trainer.q_values(obs)


def test_each_of_several_choices_has_its_probabilities():
    trainer = Trainer("ppo", lambda: AnySpaces(action_space=spaces.MultiDiscrete([2, 4])), TINY_PPO)
    assert trainer.action_probabilities([0.0]) == pytest.approx([1 / 2] * 2 + [1 / 4] * 4)
    with pytest.raises(InvalidHyperparameter, match=r"ppo has no q_values\. It has: value, action_probabilities"):
        trainer.q_values([0.0])


@pytest.mark.extended
def test_a_team_has_them_by_agent_and_its_critic_reads_the_state():
    trainer, obs = Trainer("mappo", HiddenBit(), PROFILES["mappo"].learning), dict.fromkeys("ab", np.ones((2, 1)))
    trainer.train(4000)
    assert trainer.value(obs, state=[[0], [1]])["b"] == pytest.approx([0, 1], abs=0.05)
    with pytest.raises(InvalidHyperparameter, match="pass state="):
        trainer.value(obs)
    found = Trainer("mappo", env := ComeAndGo(), {"n_envs": 1}).action_probabilities(env.reset()[0])
    assert found == {"steady": pytest.approx([1, 0, 0]), "early": pytest.approx([0.5, 0.5], abs=0.02)}


def test_a_recurrent_policy_is_refused():
    with pytest.raises(InvalidHyperparameter, match="acts on the episode so far"):
        Trainer("recurrent_ppo", FollowTheCue("discrete"), PROFILES["recurrent_ppo"].tiny).value([1])


def test_an_algorithm_of_your_own_may_add_them():
    @dataclass(frozen=True, kw_only=True)
    class Judging(BC):
        def state_values(self, state, obs):
            return 3 * obs[:, 0]

        def action_values(self, state, obs, action):
            return jnp.zeros(len(jax.tree.leaves(obs)[0]))

    trainer = Trainer(Judging(normalize_obs=False, hidden_sizes=[2]), dataset=bandit([0, 1], [0, 0]))
    assert trainer.value([[1], [2]]).tolist() == [3, 6]
    with pytest.raises(DimensionMismatch, match=r"action_values gave \(1,\), but must give \(1, 2\)"):
        trainer.q_values([1])
