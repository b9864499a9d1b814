import functools
import os

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from canter import DimensionMismatch, EnvError, InvalidDistribution, InvalidHyperparameter, Trainer, VecEnv
from canter.envs import JaxEnv
from canter.envs.source import EnvSource
from tests.envs.collecting import WAYS, collect, collect_by
from tests.envs.host_envs import Masked, MaskedByMethod, MaskedInObservation, Scripted, mask_at
from tests.support import TINY_PPO, Recorder, slow

IN_PLACE = functools.partial(Masked, 3, in_place=True)


def assert_masks_match(steps, lengths):
    for obs in (steps.obs, steps.next_obs):
        np.testing.assert_array_equal(obs["action_mask"], mask_at(obs["observation"]))
    counts = np.arange(len(steps.reward))[:, None] % np.array(lengths)
    np.testing.assert_array_equal(steps.obs["observation"], counts)
    np.testing.assert_array_equal(steps.next_obs["observation"], counts + 1)


@pytest.mark.parametrize(
    ("make", "workers", "lengths"),
    [
        (IN_PLACE, 0, [3]),
        (lambda: IN_PLACE, 0, [3, 3]),
        (lambda: IN_PLACE, 1, [3, 3]),
        (lambda: VecEnv([IN_PLACE(), Masked(5)]), 0, [3, 5]),
    ],
    ids=["object", "maker", "workers", "VecEnv"],
)
def test_each_observation_gets_its_own_mask(make, workers, lengths):
    assert_masks_match(collect(make(), 11, workers=workers)[0], lengths)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "wrapped", "async", "async without shared memory"])
def test_masks_are_right_in_every_autoreset_mode(kind, mode):
    makers = [functools.partial(Masked, length, in_place=kind == "sync") for length in (2, 5)]
    if kind.startswith("async"):
        envs = AsyncVectorEnv(makers, autoreset_mode=mode, context="spawn", shared_memory=kind == "async")
    else:
        envs = SyncVectorEnv(makers, autoreset_mode=mode)
    assert_masks_match(collect(VectorWrapper(envs) if kind == "wrapped" else envs, 11)[0], [2, 5])
    envs.close()


def test_taxis_masks_are_those_of_its_states():
    steps, _ = collect("Taxi-v4", 201)
    taxi = gymnasium.make("Taxi-v4").unwrapped
    assert steps.truncated[199].all()
    for obs in (steps.obs, steps.next_obs):
        expected = [taxi.action_mask(state) for state in obs["observation"].ravel().tolist()]
        np.testing.assert_array_equal(obs["action_mask"].reshape(-1, 6), expected)


def batches(**options):
    makers = [Masked, functools.partial(Masked, **options)]
    yield VecEnv([make() for make in makers])
    yield from (VectorWrapper(SyncVectorEnv(makers, autoreset_mode=mode)) for mode in AutoresetMode)


@pytest.mark.parametrize(("info", "expected"), [({}, [1, 1, 1]), ({"action_mask": np.zeros(3, np.int8)}, [0, 0, 0])])
def test_a_last_step_may_give_no_mask_or_an_empty_one(info, expected):
    for envs in batches(infos={2: info}):
        steps, _ = collect(envs, 4)
        assert steps.next_obs["action_mask"][1::2].tolist() == [[[1, 1, 0], expected]] * 2
        assert steps.obs["action_mask"][2].tolist() == [[1, 0, 0]] * 2


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "is missing from info"),
        (np.zeros(3, np.int8), "leaves no legal action"),
        (np.array([0, 1, 2], np.int8), "must hold only 0 and 1"),
    ],
)
def test_a_faulty_mask_is_refused_with_its_env(count, mask, message):
    for envs in batches(infos={count: {} if mask is None else {"action_mask": mask}}):
        with pytest.raises(EnvError, match=f"action mask from env 1 {message}"):
            collect(envs, 4)


@pytest.mark.parametrize(
    ("mask", "message"), [([1, 1], "has 2 entries, but needs 3"), (1, "has 1 entries"), ("all", "only 0 and 1")]
)
def test_a_mask_of_the_wrong_form_is_refused(mask, message):
    with pytest.raises(EnvError, match=message):
        collect(Masked(infos={1: {"action_mask": mask}}), 4)


def test_a_mask_that_appears_is_refused():
    late = functools.partial(Masked, infos={0: {}})
    for env in (late, VectorWrapper(SyncVectorEnv([late]))):
        with pytest.raises(EnvError, match="env 0 appeared in info"):
            collect(env, 4)


def test_a_fault_in_a_worker_names_its_env():
    parent = os.getpid()
    with pytest.raises(EnvError, match="env 1 is missing"):
        collect(lambda: Masked(infos={} if os.getpid() == parent else {1: {}}), 4, workers=1)


PARTS = spaces.Dict({"b": spaces.Discrete(3), "a": spaces.Discrete(2)})


def choose_pairs(seen):
    return np.zeros((len(seen.first), 2), np.int32), np.zeros((len(seen.first), 0), np.float32)


@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (spaces.MultiDiscrete([2, 3]), [False, True, True, False, True]),
        (spaces.MultiDiscrete([2, 3]), (np.array([0, 1], np.int8), np.array([1, 0, 1], np.int8))),
        (PARTS, {"b": np.array([1, 0, 1], np.int8), "a": np.array([0, 1], np.int8)}),
    ],
)
def test_a_mask_may_come_in_a_part_for_each_choice(space, mask):
    make = functools.partial(Scripted, spaces.Discrete(2), [0, 1], space, {"action_mask": mask})
    for env in (make, VectorWrapper(SyncVectorEnv([make] * 2, autoreset_mode=AutoresetMode.SAME_STEP))):
        steps, _ = collect(env, 2, choose=choose_pairs)
        for obs in (steps.obs, steps.next_obs):
            assert obs["action_mask"].reshape(4, 5).tolist() == [[0, 1, 1, 0, 1]] * 4


def test_every_choice_needs_a_legal_option():
    env = Scripted(spaces.Discrete(2), [0, 1], PARTS, {"action_mask": [0, 0, 1, 1, 1]})
    with pytest.raises(EnvError, match="leaves no legal action"):
        collect(env, 2, choose=choose_pairs)


def test_a_mask_in_the_observation_wins_and_is_checked_too():
    space = spaces.Dict({"action_mask": spaces.MultiBinary(3)})
    some, none = ({"action_mask": np.array(mask, np.int8)} for mask in ([0, 1, 0], [0, 0, 0]))
    steps, _ = collect(Scripted(space, [some, none], info={"action_mask": [1, 0, 0]}), 3)
    assert steps.action.ravel().tolist() == [1, 1, 1]
    with pytest.raises(EnvError, match="leaves no legal action"):
        collect(Scripted(space, [some, none, some]), 3)


def test_continuous_actions_take_no_mask():
    env = Scripted(spaces.Discrete(2), [0, 1], spaces.Box(-1, 1), {"action_mask": [1]})
    assert EnvSource(env).spec.observation_space == spaces.Discrete(2)


def test_a_policy_takes_the_envs_own_observation_and_mask_also_after_loading(tmp_path):
    make = functools.partial(Masked, 5, infos={5: {"action_mask": [0, 0, 0]}})
    trainer = Trainer("ppo", make, TINY_PPO)
    trainer.train(64)
    trainer.save(tmp_path / "run.safetensors")
    loaded = Trainer.from_checkpoint(tmp_path / "run.safetensors")
    assert loaded.predict([0, 0, 0], action_mask=np.eye(3)).tolist() == [5, 6, 7]
    assert [loaded.policy().act(0, 1.0, action_mask=mask) for mask in np.eye(3, dtype=bool)] == [5, 6, 7]
    idling = VectorWrapper(SyncVectorEnv([make, functools.partial(Masked, 2, infos={2: {"action_mask": [0, 0, 0]}})]))
    assert trainer.evaluate(2).mean_reward == 5 and loaded.evaluate(2, env=idling).mean_reward == 3.5

    for obs, mask, error, message in [
        (0, None, InvalidHyperparameter, r"pass action_mask=info\['action_mask'\]"),
        (0, [1, 1], DimensionMismatch, "has 2 entries, but needs 3"),
        ([0, 0], [1, 1, 1], DimensionMismatch, "a row for each"),
        (0, [0, 0, 0], InvalidDistribution, "no legal action"),
    ]:
        with pytest.raises(error, match=message):
            loaded.predict(obs, action_mask=mask)
    with pytest.raises(EnvError, match="is missing from info"):
        loaded.evaluate(1, env=Masked(infos={0: {}}))
    with pytest.raises(InvalidHyperparameter, match="gave no mask in its info"):
        Trainer(Recorder(), Masked(infos={0: {}})).policy().act(0, action_mask=[1, 1, 1])


@pytest.mark.parametrize("cls", [Masked, MaskedByMethod])
@pytest.mark.parametrize("way", WAYS)
def test_a_mask_is_found_in_listed_infos_and_through_action_masks(way, cls):
    steps, _ = collect_by(way, lambda: gymnasium.wrappers.TimeLimit(cls(3, in_place=cls is MaskedByMethod), 9), 7)
    np.testing.assert_array_equal(steps.obs["action_mask"], mask_at(steps.obs["observation"]))
    assert steps.action[:, 1].tolist() == [0, 1, 0, 0, 1, 0, 0]


def test_action_masks_need_not_answer_in_an_episodes_last_state():
    class Strict(MaskedByMethod):
        def action_masks(self):
            return [[1, 0, 0], [0, 1, 0]][self.count]

    assert collect(Strict(), 2)[0].next_obs["action_mask"][:, 0].tolist() == [[0, 1, 0], [1, 1, 1]]


class MaskedInDict(MaskedInObservation):
    observation_space = spaces.Dict(observation=Masked.observation_space)


def test_a_mask_that_the_space_leaves_out_is_obeyed_or_refused():
    assert_masks_match(collect(MaskedInObservation(3), 7)[0], [3])
    assert collect(MaskedInDict(3), 4)[0].action.ravel().tolist() == [0, 1, 0, 0]
    with pytest.raises(EnvError, match="the vector env drops it"):
        collect(VectorWrapper(SyncVectorEnv([MaskedInDict])), 1)


def test_a_mask_for_adding_to_logits_is_refused():
    space = spaces.Dict({"action_mask": spaces.Box(-1e9, 1, (3,))})
    with pytest.raises(EnvError, match="must hold only 0 and 1"):
        collect(Scripted(space, [{"action_mask": np.float32([0, -1e9, 0])}] * 2), 1)


class MaskedInJax(JaxEnv):
    """Only action 1 is legal, and pays 1. The third step shows the mask `third`, and may be the last."""

    action_space = spaces.Discrete(3)

    def __init__(self, third, ends=False, declares=True):
        self.third, self.ends = jnp.float32(third), ends
        mask = {"action_mask": spaces.Box(0, 1, (3,))} if declares else {}
        self.observation_space = spaces.Dict({"count": spaces.Discrete(9), **mask})

    def reset(self, key):
        return 0, {"count": 0, "action_mask": jnp.float32([0, 1, 0])}

    def step(self, key, count, action):
        obs = {"count": count + 1, "action_mask": jnp.where(count == 2, self.third, jnp.float32([0, 1, 0]))}
        return count + 1, obs, action == 1, self.ends & (count == 2), False


SMALL_A2C = {"n_envs": 1, "n_steps": 6, "hidden_sizes": [2]}


@pytest.mark.parametrize("loop", ["compiled", slow("host")])
@pytest.mark.parametrize(
    ("third", "message"), [([0, 0, 0], "leaves no legal action"), slow([0, 2, 0], "must hold only")]
)
def test_a_jax_envs_masks_are_checked(third, message, loop):
    with pytest.raises(EnvError, match=f"action mask from env 0 {message}.* at step 3"):
        Trainer("a2c", MaskedInJax(third), SMALL_A2C, loop=loop).train(6)


@pytest.mark.parametrize("loop", ["compiled", slow("host")])
def test_a_jax_envs_undeclared_mask_is_obeyed_and_its_last_may_be_empty(loop):
    trainer = Trainer("a2c", MaskedInJax([0, 0, 0], ends=True, declares=False), SMALL_A2C, loop=loop)
    assert trainer.train(60)["mean_reward"] == 3
    assert trainer.predict({"count": 0, "action_mask": [0, 0, 1]}) == 2


def test_predict_takes_a_mask_that_comes_undeclared_in_the_observation():
    trainer = Trainer("ppo", MaskedInObservation, TINY_PPO)
    assert [trainer.predict({"observation": 0, "action_mask": mask}) for mask in np.eye(3)] == [5, 6, 7]
