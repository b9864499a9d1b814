import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from gymnasium import spaces
from jumanji import specs, wrappers
from jumanji.environments import Minesweeper, Snake

from canter import EnvError, Trainer
from canter.envs.jax_batch import JaxEnvBatch
from canter.envs.jax_env import key_from, seed_words
from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource
from canter.spaces import map_space
from tests.envs.collecting import collect
from tests.support import assert_same_tensors, saved

KEY = jax.random.key(0)


def test_a_time_limit_truncates_with_the_final_observation_under_jumanjis_wrappers():
    steps, episodes = collect(wrappers.VmapAutoResetWrapper(Snake(time_limit=2)), 12)
    assert {length for _, length in episodes} == {2}
    assert steps.truncated[:, 0].tolist() == [False, True] * 6 and not steps.terminated.any()
    assert steps.next_obs["step_count"][:, 0].ravel().tolist() == [1, 2] * 6
    assert len({grid.tobytes() for grid in steps.obs["grid"][steps.first]}) == 12


def test_an_episode_that_fails_in_its_last_step_has_terminated():
    env = EnvSource(Snake(num_rows=1, num_cols=5, time_limit=1)).jax_env
    state, obs = jax.jit(env.reset)(KEY)
    terminated, truncated = jax.jit(jax.vmap(env.step, (None, None, 0)))(KEY, state, jnp.arange(4))[3:5]
    assert 0 < obs["action_mask"].sum() < 4
    assert truncated.tolist() == obs["action_mask"].tolist() == (~terminated).tolist()


def test_a_joint_mask_makes_one_choice_of_all_combinations():
    generator = jumanji.environments.logic.minesweeper.generator.UniformSamplingGenerator(3, 5, 0)
    env = EnvSource(Minesweeper(generator)).jax_env
    assert env.action_space == spaces.Discrete(15)
    state, obs, *_ = jax.jit(lambda: env.step(KEY, env.reset(KEY)[0], jnp.int32(7)))()
    assert np.argwhere(state.board >= 0).tolist() == [[1, 2]] and np.flatnonzero(~obs["action_mask"]).tolist() == [7]


@pytest.mark.extended
def test_each_agent_has_its_own_mask_and_their_rewards_add_up():
    bare = jumanji.make("Connector-v3")
    env, action = EnvSource(bare).jax_env, jnp.zeros(10, int)
    state, _ = jax.jit(env.reset)(KEY)
    _, obs, reward, *_ = jax.jit(env.step)(KEY, state, action)
    timestep = jax.jit(bare.step)(state, action)[1]
    assert env.action_space == spaces.MultiDiscrete([5] * 10) and reward == pytest.approx(np.sum(timestep.reward))
    assert reward != 0 and obs["action_mask"].tolist() == timestep.observation.action_mask.ravel().tolist()


def test_a_trapped_agent_can_still_act():
    env = EnvSource(Snake(num_rows=1, num_cols=1)).jax_env
    assert jax.jit(env.reset)(KEY)[1]["action_mask"].tolist() == [True, False, False, False]


def test_arguments_make_a_variant_unless_they_are_the_ids_own():
    def variant(name, **kwargs):
        return EnvSource(f"jumanji/{name}", setup=EnvSetup(env_kwargs=kwargs)).variant

    assert variant("Snake-v1") == variant("Snake-v1", num_rows=12) == ""
    assert variant("RubiksCube-partly-scrambled-v0", time_limit=20) == ""
    assert variant("Snake-v1", num_rows=6) == EnvSource(wrappers.AutoResetWrapper(Snake(6))).variant == "num_rows=6"


def test_what_cannot_be_read_for_certain_is_refused():
    class Outer(wrappers.Wrapper): ...

    class Rivals(Snake):
        reward_spec = specs.Array((2,), float)

    class Pairs(Snake):
        action_spec = specs.MultiDiscreteArray(jnp.array([2, 2]))

    for env, message in [
        ("jumanji/Snake-v0", "Snake-v1"),
        (Outer(wrappers.AutoResetWrapper(Snake())), "AutoResetWrapper, which Canter cannot take off"),
        (Rivals(), "MultiToSingleWrapper"),
        (Pairs(), "cannot tell which entry"),
    ]:
        with pytest.raises(EnvError, match=message):
            EnvSource(env)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["MultiCVRP-v0", "Sudoku-very-easy-v0", "SearchAndRescue-v0", "TSP-v1", "MMST-v0"])
def test_envs_with_unusual_specs_fit_their_spaces(name):
    source = EnvSource(f"jumanji/{name}")
    batch = JaxEnvBatch(source.jax_env, 2)
    actions = map_space(lambda leaf: np.stack([leaf.sample()] * 2), source.spec.action_space)
    outcome = jax.eval_shape(lambda: batch.step(batch.reset(key_from(seed_words(0)))[0], actions)[1])
    expected = map_space(lambda leaf: (2, *leaf.shape), source.spec.observation_space)
    assert jax.tree.map(jnp.shape, outcome.final_obs) == expected


@pytest.mark.extended
def test_an_id_trains_reports_its_extras_resumes_and_is_filmed(tmp_path, monkeypatch):
    from canter.inference.video import filming

    monkeypatch.delenv("DISPLAY", raising=False)
    config = {"n_envs": 2, "n_steps": 16, "batch_size": 32, "n_epochs": 1, "hidden_sizes": [8], "schedule_steps": 99}
    trainer = Trainer("ppo", "jumanji/Game2048-v1", config, env_kwargs={"board_size": 2}, info_keys=["highest_tile"])
    assert 4 <= trainer.train(64)["info/highest_tile"] <= 32
    trainer.save(path := tmp_path / "run.safetensors")
    resumed = Trainer.from_checkpoint(path)
    for each in (trainer, resumed):
        each.train(32)
    assert_same_tensors(saved(trainer, tmp_path)[1], saved(resumed, tmp_path)[1])
    with filming(path, None, EnvSetup(), 0, True, None) as film:
        first, second = film.frames(1, 1)
    assert first.shape == second.shape and first.shape[2] == 3 and (first != second).any()
