import json
import math

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from canter import CheckpointError, DimensionMismatch, EnvError, InvalidHyperparameter, NonFiniteError, Trainer
from canter.algorithms import PPO
from tests.probe_envs import AnySpaces, Counter, OneState
from tests.support import ROOT, TINY_PPO, TINY_REPLAY, Recorder, run_python


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"algorithm": "pop"}, InvalidHyperparameter, "Did you mean 'ppo'"),
        ({"algorithm": 3}, InvalidHyperparameter, "algorithm must be a name"),
        ({"env": "Cartpole-v1"}, EnvError, "Did you mean 'CartPole-v1'"),
        ({"env": "NoSuchWorld-v3"}, EnvError, "Unknown env"),
        ({"env": "Oven"}, EnvError, r"name its file too: FILE\.py:Oven\.$"),
        ({"env": "missing.py:Env"}, EnvError, "does not exist"),
        ({"env": 3}, EnvError, "env must be a Gymnasium id"),
        ({"env": lambda: 1 / 0}, EnvError, "could not be made: ZeroDivisionError"),
        ({"env": AnySpaces(spaces.Text(4))}, EnvError, "not a supported space"),
        ({"env": Counter(), "config": {"n_envs": 4}}, InvalidHyperparameter, "the env object holds 1"),
        ({"env": Counter(), "loop": "compiled"}, InvalidHyperparameter, "needs a JaxEnv"),
        ({"config": {"learning_rte": 1}}, InvalidHyperparameter, "Did you mean 'learning_rate'"),
        ({"config": [1]}, InvalidHyperparameter, "config must map"),
        ({"config": {"n_envs": 1e9}}, InvalidHyperparameter, "rollout of .* would need .* bytes"),
        ({"config": {"hidden_sizes": [1e6, 1e6]}}, InvalidHyperparameter, "hidden_sizes would need"),
        ({"algorithm": "dqn", "config": {"buffer_size": 1e12}}, InvalidHyperparameter, "43,000,000,000,000 bytes"),
        ({"algorithm": "dqn", "config": {"buffer_size": 2}}, InvalidHyperparameter, "buffer_size is 2, but must hold"),
        ({"seed": -1}, InvalidHyperparameter, "seed must be"),
        ({"loop": "fast"}, InvalidHyperparameter, "loop must be 'auto' or"),
        ({"device": "abacus"}, InvalidHyperparameter, "JAX finds only"),
        ({"callbacks": [print]}, InvalidHyperparameter, "canter.Callback"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(arguments, error, message, tmp_path):
    with pytest.raises(error, match=message):
        Trainer(**{"algorithm": "ppo", "env": "CartPole-v1", "log_dir": tmp_path / "run"} | arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("steps", [0, -5, 1.5, True, math.nan, "many"])
def test_a_bad_step_count_is_refused(steps):
    with pytest.raises(InvalidHyperparameter, match="total_timesteps must be a whole number"):
        Trainer(Recorder(), Counter()).train(steps)


def test_predict_refuses_a_recurrent_policy():
    with pytest.raises(InvalidHyperparameter, match=r"trainer\.policy\(\).*policy\.act\(obs\)"):
        Trainer(Recorder(), Counter()).predict([0.0])


@pytest.mark.parametrize("name", ["dt", "rcdtp"])
def test_a_return_conditioned_policy_needs_the_reward_after_its_first_step(name):
    trainer = Trainer.from_checkpoint(ROOT / "tests/samples/v2" / name / "checkpoint.safetensors")
    with pytest.raises(InvalidHyperparameter, match=r"policy\.act\(obs, reward\)"):
        trainer.predict(obs := np.zeros(3))
    policy = trainer.policy()
    first = policy.act(obs)
    with pytest.raises(InvalidHyperparameter, match="Pass that of the step before"):
        policy.act(obs)
    with pytest.raises(NonFiniteError, match="reward"):
        policy.act(obs, np.nan)
    policy.act(obs, 0.0)
    policy.reset()
    assert policy.act(obs) == first


@pytest.mark.parametrize(
    ("space", "good", "bad"),
    [
        (spaces.Box(0, 255, (1,), np.uint8), [255.0], ([300], [-1], [0.5], [[1], [256]])),
        (spaces.Discrete(3), 2.0, (1.5, 3, np.nan, 2**32 + 1)),
        (spaces.MultiBinary(2), [True, 0], ([2, 0], [0.5, 0])),
    ],
)
def test_a_policy_refuses_what_a_cast_would_change(space, good, bad):
    trainer = Trainer("ppo", AnySpaces(space), TINY_PPO | {"n_envs": 1})
    assert trainer.predict(good) == trainer.predict(np.asarray(good, space.dtype))
    for obs in bad:
        with pytest.raises(DimensionMismatch, match="obs holds"):
            trainer.predict(obs)


def test_the_users_keys_lie_over_the_preset_which_lies_over_the_defaults(monkeypatch):
    presets = {"ppo": {"CartPole-v1": {"gamma": 0.9, "gae_lambda": 0.8}}}
    monkeypatch.setattr("canter.algorithms.registry.presets", lambda: presets)
    config = Trainer("PPO", "CartPole-v1", {"gamma": 0.5}).config
    assert (config["gamma"], config["gae_lambda"], config["vf_coef"]) == (0.5, 0.8, 0.5)
    assert Trainer(PPO(gamma=0.5), "CartPole-v1").config["gae_lambda"] == 0.95


def test_one_env_object_keeps_the_rollout_size():
    by_id, by_object = (Trainer("ppo", env).config for env in ("CartPole-v1", gymnasium.make("CartPole-v1")))
    assert (by_object["n_envs"], by_object["n_steps"]) == (1, by_id["n_envs"] * by_id["n_steps"])


@pytest.mark.parametrize(("name", "env", "updates"), [("sac", "Pendulum-v1", 8), ("dqn", "CartPole-v1", 2)])
def test_a_vector_env_keeps_the_updates_for_each_env_step(name, env, updates):
    config = Trainer(name, gymnasium.make_vec(env, 8, "sync")).config
    assert (config["train_freq"], config["gradient_steps"]) == (1, updates)


def test_a_trainer_that_has_fallen_behind_its_folder_does_not_overwrite_it(tmp_path):
    stale = Trainer(Recorder(), Counter(), log_dir=tmp_path)
    stale.train(8)
    Trainer.from_checkpoint(tmp_path, Counter(), Recorder).train(80)
    with pytest.raises(CheckpointError, match="further on"):
        stale.train(8)
    assert Trainer.from_checkpoint(tmp_path, algorithm=Recorder).num_timesteps == 88


def test_train_rounds_up_to_whole_iterations_and_adds_on():
    env = Counter(100)
    trainer = Trainer(Recorder(n_steps=8), env, {"total_timesteps": 1e1})
    assert math.isnan(trainer.train()["mean_reward"])
    assert trainer.num_timesteps == env.steps == 16
    assert trainer.train(100)["mean_reward"] == 100
    assert trainer.num_timesteps == env.steps == 120
    assert trainer.train()["step"] == 136


def test_the_defaults_solve_cartpole():
    code = "import canter; t = canter.Trainer('ppo', 'CartPole-v1'); t.train(); print(t.evaluate(20).mean_reward, t)"
    score, shown = run_python(code, optimized=True).strip().split(" ", 1)
    assert float(score) >= 475
    assert shown == "Trainer(algorithm='ppo', env='CartPole-v1', status='validated')"


def test_predict_takes_one_observation_or_a_batch_and_refuses_the_rest():
    trainer = Trainer("ppo", "Pendulum-v1", TINY_PPO)
    batch = np.random.default_rng(0).normal(size=(5, 3))
    actions = trainer.predict(batch)
    assert (type(actions), actions.shape, actions.dtype) == (np.ndarray, (5, 1), np.float32)
    np.testing.assert_allclose(trainer.predict(batch[2].tolist()), actions[2], atol=1e-6, strict=True)
    assert trainer.predict(batch[0], deterministic=False) != trainer.predict(batch[0], deterministic=False)
    for wrong in (np.zeros(4), np.zeros((3, 1)), np.zeros((2, 2, 3)), np.zeros((0, 3)), (batch[0], {})):
        with pytest.raises(DimensionMismatch, match="obs"):
            trainer.predict(wrong)
    with pytest.raises(NonFiniteError):
        trainer.predict([0, np.nan, 0])


def test_a_policy_keeps_its_memory_until_reset():
    trainer = Trainer(Recorder(), OneState("discrete"))
    policy = trainer.policy()
    assert [policy.act([1.0]) for _ in range(4)] == [0, 0, 1, 1]
    policy.reset()
    assert policy.act([1.0]) == 0


def test_a_policy_outlives_further_training():
    trainer = Trainer("ppo", "Pendulum-v1", TINY_PPO)
    policy, before = trainer.policy(), trainer.predict([1.0, 0, 1])
    trainer.train(64)
    assert policy.act([1.0, 0, 1]) == before != trainer.predict([1.0, 0, 1])


NESTED = spaces.Dict(
    {
        "position": spaces.Box(-5, 5, (2, 2), np.float64),
        "camera": spaces.Box(0, 255, (4, 4, 1), np.uint8),
        "rest": spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary([2, 2])]),
    }
)


@pytest.mark.parametrize(("name", "config"), [("ppo", TINY_PPO), ("dqn", TINY_REPLAY | {"n_steps": 2})])
def test_nested_observations_train_and_load_in_any_key_order(name, config, tmp_path):
    trainer = Trainer(name, lambda: AnySpaces(NESTED, spaces.Discrete(9)), config | {"normalize_obs": True})
    trainer.train(64)
    trainer.save(tmp_path / "run.safetensors")
    reordered = spaces.Dict(list(NESTED.spaces.items())[::-1])
    loaded = Trainer.from_checkpoint(tmp_path / "run.safetensors", lambda: AnySpaces(reordered, spaces.Discrete(9)))
    for obs in (NESTED.sample() for _ in range(20)):
        assert loaded.predict(dict(reversed(obs.items()))) == trainer.predict(obs)
    with pytest.raises(DimensionMismatch, match="needs the keys"):
        loaded.predict({"camera": obs["camera"]})


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-2, 0]]),
        spaces.MultiBinary([2, 3]),
        spaces.Dict({"gear": spaces.Discrete(3, start=1), "pedals": spaces.Tuple([spaces.Box(0, 1, (2, 1))] * 2)}),
    ],
)
def test_ppo_acts_in_composite_spaces(space):
    trainer = Trainer("ppo", lambda: AnySpaces(action_space=space), TINY_PPO)
    trainer.train(32)
    assert space.contains(trainer.predict([0.0])) and space.contains(trainer.predict([0.0], deterministic=False))


@pytest.mark.parametrize(("name", "config"), [("ppo", TINY_PPO), ("dqn", TINY_REPLAY)])
def test_masked_actions_are_never_taken(name, config):
    class Masked(AnySpaces):
        def reset(self, **options):
            return {"action_mask": np.array([0, 1, 0, 1], np.int8)}, {}

        def step(self, action):
            assert action in (1, 3)
            return self.reset()[0], 0.0, False, True, {}

    space = spaces.Dict({"action_mask": spaces.MultiBinary(4)})
    trainer = Trainer(name, lambda: Masked(space, spaces.Discrete(4)), config)
    trainer.train(200)
    assert trainer.predict({"action_mask": np.eye(4)}).tolist() == [0, 1, 2, 3]


def test_a_run_folder_is_never_overwritten_unasked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    Trainer("ppo", "CartPole-v1", TINY_PPO, log_dir=tmp_path).train(32)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert {"checkpoint.safetensors", "config.json", "run.json", "metrics.jsonl", "curve.png"} < files.keys()
    assert files["curve.png"].startswith(b"\x89PNG") and any(name.startswith("events.out") for name in files)
    assert json.loads(files["config.json"]).items() >= {"total_timesteps": 32, "schedule_steps": None}.items()
    with pytest.raises(CheckpointError, match="already holds"):
        Trainer("ppo", "CartPole-v1", TINY_PPO, log_dir=tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files
    Trainer("ppo", "CartPole-v1", TINY_PPO, log_dir=tmp_path, overwrite=True)
    assert not (tmp_path / "checkpoint.safetensors").exists() and (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("loop", ["compiled", "host"])
@pytest.mark.extended
def test_memory_is_flat_once_replay_is_full(loop):
    # In a process of its own: one that has run other tests grows and shrinks by megabytes as it reuses their memory.
    readings = json.loads(
        run_python(f"""
import gc, psutil
from canter import Trainer
trainer = Trainer("dqn", "CartPole-v1", {TINY_REPLAY!r}, loop={loop!r})
trainer.train(1000)  # It keeps its first hyperparameters beside those of the latest call.
readings = []
for _ in range(2):
    trainer.train({200_000 if loop == "compiled" else 10_000})
    gc.collect()
    arrays = trainer._run.learner.device.client.live_arrays()  # jax.live_arrays sees only the default client.
    readings.append([len(arrays), psutil.Process().memory_info().rss])
    del arrays
print(readings)
""")
    )
    assert 0 < readings[1][0] <= readings[0][0]
    assert readings[1][1] - readings[0][1] < 4e6


def test_importing_canter_and_asking_for_help_load_no_framework():
    run_python("""
import contextlib, sys
import canter, canter.cli, canter.envs, canter.config.kinds, canter.config.files, canter.runs.folder
sys.argv = ["canter", "train", "--help"]
with contextlib.suppress(SystemExit):
    canter.cli.main()
canter.VecEnv, canter.envs.VecEnv, canter.Schedule
assert not {"jax", "torch", "numba"} & sys.modules.keys()
""")


@pytest.mark.extended
def test_a_second_process_finds_the_compiled_program_in_the_cache(tmp_path):
    code = f"""
import os, sys, jax.monitoring
os.environ["CANTER_CACHE_DIR"] = {str(tmp_path)!r}
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
from canter import Trainer
config = {TINY_PPO!r} | {{"gamma": GAMMA}}
Trainer("ppo", "CartPole-v1", config, STEPS, log_dir={str(tmp_path / "STEPS")!r}).train(STEPS)
assert not {{"torch", "numba"}} & sys.modules.keys()
print(events.count("/jax/compilation_cache/cache_hits"))
"""
    assert int(run_python(code.replace("GAMMA", "0.9").replace("STEPS", "16"))) == 0
    programs = list(tmp_path.glob("*iterate*cache"))
    assert int(run_python(code.replace("GAMMA", "0.8").replace("STEPS", "32"))) >= 2
    assert list(tmp_path.glob("*iterate*cache")) == programs != []
