"""RL Zoo's blocks as configs. The blocks are made up; what they must mean is read from Stable-Baselines3."""

import contextlib
import inspect
import json
import math
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest

from canter import InvalidHyperparameter, Trainer, VecEnv
from canter.algorithms import PPO
from canter.algorithms.registry import ALGORITHMS, presets
from canter.algorithms.zoo.block import Block
from canter.algorithms.zoo.defaults import SB3_DEFAULTS
from canter.algorithms.zoo.finding import block_for
from canter.config.kinds import as_plain, field_kinds
from canter.config.literals import read_literal
from canter.envs.source import EnvSource
from canter.steps import Spec
from canter.sweeps import sweep
from canter.training.configuring import configured_for, given_keys, translated

MLP = {"policy": "MlpPolicy"}
FILE = """
default:
  policy: 'MlpPolicy'
  n_timesteps: 64
Acrobot-v1: &small
  policy: 'MlpPolicy'
  n_timesteps: !!float 1e6
  n_envs: 2
  n_steps: 8
  learning_rate: lin_2e-3
  policy_kwargs: "dict(net_arch=[8],
                       ortho_init=False,
                  )"
CartPole-v1:
  <<: *small
  gamma: 0.9
  frame_stack: 2
"""


def resolved(name, config, env=None):
    """As `trainer.config` would be, with nothing compiled."""
    env = env or ("CartPole-v1" if name in ("dqn", "ppo") else "Pendulum-v1")
    with contextlib.closing(EnvSource(env)) as source:
        keys = translated(name, given_keys(name, config, env), source)
        budget = keys.pop("total_timesteps", None)
        return as_plain(configured_for(name, keys, source, True, None).sized_for(source.spec)) | {
            "total_timesteps": budget
        }


def causes(name, keys, env=None):
    with pytest.raises(InvalidHyperparameter) as refused:
        resolved(name, MLP | keys, env)
    return str(refused.value).split("\n- ")[1:]


def linear(start):
    return {"start": start, "end": 0, "fraction": 1, "shape": "linear"}


@pytest.mark.extended
@pytest.mark.parametrize("name", ["a2c", "ppo", "dqn", "ddpg", "td3", "sac"])
def test_keys_that_a_block_omits_are_those_of_a_model_that_sb3_builds(name):
    sb3, torch = pytest.importorskip("stable_baselines3"), pytest.importorskip("torch")
    env, cls = "CartPole-v1" if name == "dqn" else "MountainCarContinuous-v0", getattr(sb3, name.upper())
    ours, model = resolved(name, MLP, env), cls("MlpPolicy", env, device="cpu")
    shared = {key: x.default for key, x in inspect.signature(cls).parameters.items() if key in ours}
    assert len(shared) >= 8 and {key: ours[key] for key in shared} == shared
    policy = model.policy
    layers = policy.net_arch["pi"] if isinstance(policy.net_arch, dict) else policy.net_arch
    assert (ours["hidden_sizes"], ours["activation"]) == (layers, policy.activation_fn.__name__.lower())
    assert ours["optimizer"] == policy.optimizer_class.__name__.lower() and ours["n_envs"] == model.n_envs
    if name == "sac":
        assert ours["ent_coef_init"] == torch.exp(model.log_ent_coef).item()
    if name in ("a2c", "ppo"):
        assert (ours["log_std_init"], ours["ortho_init"]) == (policy.log_std.item(), policy.ortho_init)


@pytest.mark.extended
def test_ornstein_uhlenbeck_noise_takes_the_steps_that_sb3s_does(monkeypatch):
    noise = pytest.importorskip("stable_baselines3.common.noise")
    ours = resolved("td3", MLP | {"noise_type": "ornstein-uhlenbeck", "noise_std": 0.3})
    theirs, expected = noise.OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.3)), 0.0
    monkeypatch.setattr(np.random, "normal", lambda size: np.ones(size))
    for _ in range(300):
        expected = (1 - ours["noise_theta"]) * expected + ours["noise_std"]
        assert theirs().item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", SB3_DEFAULTS)
def test_no_default_or_preset_of_canters_reaches_a_block(name):
    """A new key needs the value at which it is as in Stable-Baselines3, unless it then has no effect."""
    idle = {"schedule_steps", "replay_storage", "priority_alpha", "priority_beta", "dataset_percent", "noise_theta"}
    idle |= {"actor_obs", "critic_obs"}  # Unset but for a suite's privileged entries, which a block must not reveal.
    given = {*SB3_DEFAULTS[name], "encoder"}
    assert field_kinds(ALGORITHMS[name]).keys() - given <= idle
    assert all(preset.keys() <= {*given, "total_timesteps"} for preset in presets().get(name, {}).values())
    ours = resolved(name, MLP | {"n_envs": 3})
    assert not (ours["normalize_obs"] or ours["normalize_reward"] or ours.get("held_noise_share"))
    assert ours.get("gradient_steps", 1) == 1 and ours["n_steps"] == {"ppo": 2048, "a2c": 5}.get(name, 1)


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("ppo", {"n_timesteps": 1e5, "frame_stack": 3}, {"total_timesteps": 100_000, "frame_stack": 3}),
        ("ppo", {"n_timesteps": 1e5, "total_timesteps": 7}, {"total_timesteps": 7}),
        ("ppo", {"clip_range": "lin_0.3"}, {"clip_range": linear(0.3), "advantage_scope": "minibatch"}),
        ("ppo", {"normalize": True}, {"normalize_obs": True, "normalize_reward": True, "normalization": "clipped"}),
        ("ppo", {"normalize": "{'norm_obs': False}"}, {"normalize_obs": False, "normalize_reward": True}),
        ("ppo", {"normalize": "dict(norm_reward=False)"}, {"normalize_obs": True, "normalize_reward": False}),
        ("ppo", {"normalize": {"clip_obs": 10.0}}, {"normalize_obs": True}),
        ("ppo", {"normalize": True, "normalize_obs": False}, {"normalize_obs": False, "normalize_reward": True}),
        ("ppo", {"use_sde": False, "sde_sample_freq": 4, "env_wrapper": None}, {"held_noise_share": None}),
        (
            "ppo",
            {"policy_kwargs": "dict(activation_fn=th.nn.ELU, net_arch=[dict(pi=[5], vf=[6, 7])])"},
            {"activation": "elu", "hidden_sizes": [5], "critic_hidden_sizes": [6, 7]},
        ),
        ("ppo", {"policy_kwargs": {"net_arch": {"pi": [5]}}}, {"hidden_sizes": [5], "critic_hidden_sizes": []}),
        ("ppo", {"policy_kwargs": {"activation_fn": type("ReLU", (), {})}}, {"activation": "relu"}),
        # Pendulum's actions go from -2 to 2.
        ("a2c", {"policy_kwargs": "dict(log_std_init=-1)"}, {"log_std_init": math.log(math.exp(-1) / 2)}),
        ("a2c", {"use_rms_prop": False}, {"optimizer": "adam", "ent_coef": 0}),
        ("dqn", {"gradient_steps": -1, "n_envs": 3}, {"train_freq": 4, "gradient_steps": 12}),
        ("dqn", {"n_envs": 3}, {"target_update_interval": 9_999, "double": False, "huber_delta": 1}),
        ("sac", {"train_freq": [8, "step"], "gradient_steps": -1}, {"train_freq": 8, "gradient_steps": 8}),
        ("sac", {"ent_coef": "auto_0.1"}, {"ent_coef": "auto", "ent_coef_init": 0.1}),
        ("sac", {"ent_coef": 0.2, "policy_kwargs": "dict(log_std_init=-3)"}, {"ent_coef": 0.2}),
        ("tqc", {"policy_kwargs": "dict(n_critics=5, net_arch=dict(pi=[3], qf=[4]))"}, {"n_critics": 5}),
        ("td3", {}, {"noise_std": 0, "hindsight_goals": 0}),
        ("td3", {"noise_type": "normal", "noise_std": 0.3}, {"noise_std": 0.3}),
    ],
)
def test_a_key_is_translated(name, keys, expected):
    ours = resolved(name, MLP | keys)
    for key, value in expected.items():
        assert ours[key] == (pytest.approx(value) if isinstance(value, float) else value)


def test_the_policy_and_the_buffer_are_translated():
    spec = Spec(gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8), gymnasium.spaces.Box(-1, 1, (2,)))

    def keys(name, block):
        return Block(ALGORITHMS[name], block_for(name, {"atari": block}, "ALE/Pong-v5", True), spec, None).config()

    assert keys("ppo", MLP)["encoder"] == "flat"
    cnn = {"policy": "CnnPolicy"}
    assert [keys("ppo", cnn)[key] for key in ("encoder", "hidden_sizes", "activation")] == ["auto", (512,), "relu"]
    assert keys("td3", cnn)["hidden_sizes"] == (512, 256, 256)
    her = {"replay_buffer_class": "HerReplayBuffer", "replay_buffer_kwargs": "dict(n_sampled_goal=2)"}
    assert keys("sac", MLP | her)["hindsight_goals"] == 2


def test_the_advice_on_the_atari_wrapper_keeps_its_clipped_rewards():
    (cause,) = causes("ppo", {"env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"]})
    assert "set it to null" in cause and "set clip_reward: true" in cause
    assert resolved("ppo", MLP | {"env_wrapper": None, "clip_reward": True})["clip_reward"] is True


def test_an_env_object_gives_the_number_of_envs():
    ours = resolved("sac", MLP | {"gradient_steps": -1}, VecEnv([gymnasium.make("Pendulum-v1") for _ in range(3)]))
    assert (ours["n_envs"], ours["gradient_steps"]) == (3, 3)


def test_every_cause_is_given_at_once_with_the_nearest_thing():
    keys = {"use_sde": True, "train_freq": [1, "episode"], "env_wrapper": "a.B", "gamma": 2, "batchsize": 3}
    keys |= {"policy_kwargs": "dict(activation_fn=nn.GELU, n_critics=3)", "normalize": "dict(clip_obs=5)"}
    keys |= {"target_update_interval": 2, "learning_rate": "lin_x", "noise_type": "normal", "noise_std": 0.1}
    keys |= {"replay_buffer_class": "HerReplayBuffer", "replay_buffer_kwargs": {"goal_selection_strategy": "final"}}
    found = causes("sac", keys)
    nearest = [
        "Nearest is held_noise_share",
        "counts steps",
        "--wrapper",
        "from 0 to 1",
        "'batch_size'",
        "nn.SiLU",
        "always 2",
    ]
    nearest += ["always 10", "divide tau", "after lin_", "Only ddpg and td3", "always future"]
    assert len(found) == len(nearest) and all(sum(words in cause for cause in found) == 1 for words in nearest)


def test_noise_in_the_envs_units_is_refused_where_no_one_share_gives_it():
    def env():
        return gymnasium.wrappers.TransformAction(
            gymnasium.make("Pendulum-v1"), lambda x: x[:1], gymnasium.spaces.Box(np.float32(0), np.float32([1, 9]))
        )

    assert "unlike ranges" in causes("a2c", {}, env)[0]
    assert resolved("a2c", MLP | {"log_std_init": -1}, env)["log_std_init"] == -1


@pytest.mark.parametrize(
    "text",
    [
        "dict(net_arch=open('made', 'w'))",
        "dict(**x)",
        "{**x}",
        "[8] * 2",
        "{[]: 1}",
        "{'a': 1, 'a': 2}",
        "dict(",
        "\0",
        "-" * 1999 + "1",
        "[" * 900 + "]" * 900,
        "a" + ".a" * 990,
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_text_that_would_have_to_be_run_or_is_broken_is_refused(text, in_tmp_path):
    with pytest.raises(InvalidHyperparameter, match="Cannot read policy_kwargs"):
        read_literal("policy_kwargs", text)
    assert not list(in_tmp_path.iterdir())


def test_only_a_policy_makes_a_block():
    assert resolved("ppo", {"n_steps": 32})["normalize_obs"]
    with pytest.raises(InvalidHyperparameter, match=r"'total_timesteps'.*give its policy"):
        resolved("ppo", {"n_timesteps": 10})
    for algorithm in ("trpo", PPO()):
        with pytest.raises(InvalidHyperparameter, match="read only for"):
            resolved(algorithm, MLP)

    @dataclass(frozen=True, kw_only=True)
    class Own(PPO):
        policy: str = "plain"

    assert resolved(Own, {"policy": "fancy"})["policy"] == "fancy"


def test_a_file_gives_its_envs_block_or_the_default():
    file = {"default": MLP | {"n_timesteps": 5}, "Acrobot-v1": MLP | {"n_timesteps": 6}}
    assert resolved("ppo", file, "Acrobot-v1")["total_timesteps"] == 6
    assert resolved("ppo", file, gymnasium.make("Acrobot-v1"))["total_timesteps"] == 6
    with pytest.raises(InvalidHyperparameter, match="this env shows none"):
        resolved("ppo", file, lambda: gymnasium.make("Acrobot-v1"))
    with pytest.warns(UserWarning, match="no block for CartPole-v1"):
        assert resolved("ppo", file)["total_timesteps"] == 5
    with pytest.raises(InvalidHyperparameter, match="Choose from: Acrobot-v1"):
        resolved("ppo", {"Acrobot-v1": file["Acrobot-v1"]})


@pytest.mark.extended
def test_a_file_trains_under_the_commands_flags_and_its_run_resumes(canter, in_tmp_path):
    (in_tmp_path / "a2c.yml").write_text(FILE)
    flags = "--steps", "32", "--set", "vf_coef={start: 1, end: 0}", "--episodes", "0"
    canter("train", "a2c", "CartPole-v1", "--config", "a2c.yml", "--out", "run", *flags)
    stored = json.loads((in_tmp_path / "run/config.json").read_text())
    expected = {"total_timesteps": 32, "gamma": 0.9, "learning_rate": linear(2e-3), "vf_coef": linear(1)}
    expected |= {"hidden_sizes": [8], "ortho_init": False, "normalize_obs": False}
    assert {key: stored[key] for key in expected} == expected
    trainer = Trainer.from_checkpoint("run")
    assert trainer.train(16)["step"] == 48
    with pytest.raises(InvalidHyperparameter, match="acts on the episode so far"):  # So its frames are stacked.
        trainer.predict(np.zeros(4))


@pytest.mark.extended
def test_a_sweep_reads_the_block_at_each_point_of_its_grid():
    block = MLP | {"n_timesteps": 16, "gradient_steps": -1, "buffer_size": 64, "learning_starts": 8}
    members = sweep("dqn", "CartPole-v1", {"CartPole-v1": block}, seeds=[0], grid={"n_envs": [1, 2]})
    assert [(x.config["gradient_steps"], x.metrics["step"], x.config["double"]) for x in members] == [
        (4, 16, False),
        (8, 16, False),
    ]


@pytest.mark.extended
@pytest.mark.parametrize("name", ["a2c", "ppo"])
def test_without_ortho_init_weights_start_as_pytorchs_do(name):
    import jax

    def biases(ortho_init):
        algorithm = ALGORITHMS[name](ortho_init=ortho_init, hidden_sizes=(8,))
        with contextlib.closing(EnvSource("CartPole-v1")) as source:
            model = algorithm.init(jax.random.key(0), source.spec).networks.model
        return np.abs(np.concatenate([x.ravel() for x in jax.tree.leaves(model) if x.shape in ((8,), (8, 1))]))

    assert 0.25 < biases(False).max() <= 1 / math.sqrt(4)
    assert np.count_nonzero(biases(True)) < np.count_nonzero(biases(False))
