"""What every algorithm for one agent in an env must do. Compiling is the cost, so a test checks all that it can."""

import json

import jax
import numpy as np
import pytest
from gymnasium import spaces

from canter import InvalidHyperparameter, Trainer
from canter.algorithms import Replay
from canter.algorithms.registry import ALGORITHMS, presets
from canter.training.checkpoint.file import read_checkpoint
from tests.algorithms.profiles import LEARNING_STEPS, PROFILES, assert_lowers_for_cuda
from tests.probe_envs import AnySpaces, FollowTheCue, Picky, Values
from tests.support import FADING, assert_same_tensors, run_python, saved, slow, weights

EVERYTHING_ON = {"normalize_obs": True, "normalize_reward": True, "learning_rate": FADING, "schedule_steps": 480}
PORTS = {"discrete": "CartPole-v1", "continuous": "Pendulum-v1"}
PAIRS = [(name, kind) for name in PROFILES for kind in ALGORITHMS[name].action_kinds]
# The composite space has the continuous one as a part.
AWKWARD = [
    (name, kind) for name, kind in PAIRS if kind != "continuous" or name == "ppo" or (name, "composite") not in PAIRS
]

each_algorithm = pytest.mark.parametrize("name", PROFILES)
each_loop = pytest.mark.parametrize("loop", ["compiled", "host"])


def first_kind(name):
    return ALGORITHMS[name].action_kinds[0]


def tiny_config(name):
    return PROFILES[name].tiny | EVERYTHING_ON


def tiny(name, seed=0, **options):
    return Trainer(name, PORTS[first_kind(name)], tiny_config(name), seed, **options)


def assert_trains(trainer, steps):
    before, start = weights(trainer), trainer.num_timesteps
    metrics = trainer.train(steps)
    assert trainer.num_timesteps == metrics["step"] >= start + steps
    assert np.isfinite(list(metrics.values())).all()
    assert (weights(trainer) != before).mean() > 0.5


def test_every_algorithm_has_a_profile():
    assert PROFILES.keys() == {name for name, cls in ALGORITHMS.items() if not (cls.needs_dataset or cls.multi_agent)}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_presets_are_valid_configs(name):
    for preset in presets()[name].values():
        keys = {key: value for key, value in preset.items() if key != "total_timesteps"}
        assert ALGORITHMS[name](**keys).data().n_steps <= preset["total_timesteps"]


@pytest.mark.parametrize("name", ["ppo", "dqn", slow("sac")])
def test_a_new_process_repeats_a_seed_and_resumes_bit_for_bit(name, tmp_path):
    wholes = {loop: tiny(name, loop=loop) for loop in ("compiled", "host")}
    wholes["compiled"].train(240)
    wholes["compiled"].save(tmp_path / "half.safetensors")
    run_python(f"""
from canter import Trainer
resumed = Trainer.from_checkpoint({str(tmp_path / "half.safetensors")!r})
resumed.train(240)
resumed.save({str(tmp_path / "resumed.safetensors")!r})
for loop in ("compiled", "host"):
    repeated = Trainer({name!r}, {PORTS[first_kind(name)]!r}, {tiny_config(name)!r}, loop=loop)
    repeated.train(480)
    repeated.save({str(tmp_path)!r} + f"/{{loop}}.safetensors")
""")
    for loop, files in {"compiled": ["compiled", "resumed"], "host": ["host"]}.items():
        wholes[loop].train(480 - wholes[loop].num_timesteps)
        header, tensors = saved(wholes[loop], tmp_path)
        for file in files:
            other_header, other_tensors = read_checkpoint(tmp_path / f"{file}.safetensors")
            assert_same_tensors(other_tensors, tensors)
            assert other_header.recent_episodes == header.recent_episodes != []
    other_seed = tiny(name, seed=1, loop="host")
    other_seed.train(480)
    assert (weights(other_seed) != weights(wholes["host"])).mean() > 0.5


@pytest.mark.parametrize(("name", "kind"), AWKWARD)
def test_a_host_run_keeps_to_awkward_spaces_and_comes_back_whole(name, kind, traces, tmp_path):
    env = Picky(kind)
    trainer = Trainer(name, env, tiny_config(name) | {"n_envs": 1})
    assert_trains(trainer, 60)
    trainer.train(16)
    assert len(env.actions) == trainer.num_timesteps and len(traces) == 1

    header, tensors = saved(trainer, tmp_path)
    loaded = Trainer.from_checkpoint(tmp_path / "compared.safetensors", Picky(kind))
    loaded_header, loaded_tensors = saved(loaded, tmp_path)
    assert loaded_header == header and json.dumps(loaded.config) == json.dumps(trainer.config)
    assert_same_tensors(loaded_tensors, tensors)
    assert {"agent", "scaling", "key", "iterations"} <= {tensor.split(".")[0] for tensor in tensors}

    mask = {"action_mask": [1, 0, 1]} if env.is_masked else {}
    for position in np.linspace(-1e4, 1e4, 21):
        obs = env.observation_space.sample() | {"position": [position, -position]}
        best, drawn = loaded.predict(obs, **mask), loaded.predict(obs, deterministic=False, **mask)
        assert env.action_space.contains(best) and env.action_space.contains(drawn)
        assert not mask or 6 not in (best, drawn)
        np.testing.assert_equal(loaded.predict(dict(reversed(obs.items())), **mask), best)


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU")
@each_algorithm
@each_loop
def test_learns_on_a_gpu(name, loop, tmp_path):
    env = FollowTheCue(first_kind(name))
    trainer = Trainer(name, env, PROFILES[name].learning, loop=loop, device="cuda")
    trainer.train(LEARNING_STEPS)
    assert {device.platform for device in jax.tree.leaves(trainer.state)[0].devices()} == {"gpu"}
    trainer.save(tmp_path / "gpu.safetensors")
    assert Trainer.from_checkpoint(tmp_path / "gpu.safetensors", env, device="cpu").evaluate().mean_reward > -0.1


@each_algorithm
def test_the_program_lowers_for_cuda_with_no_host_callback_and_does_not_grow_with_its_updates(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # Takes the branches meant for an accelerator.

    def lowered(config):
        return assert_lowers_for_cuda(Trainer(name, PORTS[first_kind(name)], tiny_config(name) | config))

    text = lowered({})
    if PROFILES[name].more_updates:
        assert lowered(PROFILES[name].more_updates).count("\n") <= 1.05 * text.count("\n")


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_the_branches_for_an_accelerator_train_and_export(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    trainer = tiny(name)
    assert_trains(trainer, 480)
    loop = trainer._run.loop(None)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), loop.program.args_info[0])
    assert jax.export.export(jax.jit(loop._iterate), platforms=["cuda"])(*shapes).platforms == ("cuda",)


@each_algorithm
def test_unfit_action_spaces_are_refused_with_the_algorithms_that_fit(name):
    cls = ALGORITHMS[name]
    cases = {
        "discrete": spaces.Discrete(2),
        "continuous": spaces.Box(-1, 1, (2,)),
        "composite": spaces.MultiDiscrete([2, 3]),
    }
    unfit = [space for kind, space in cases.items() if kind not in cls.action_kinds]
    unbounded = spaces.Box(-np.inf, np.inf, (2,))
    if cls.needs_bounded_actions or "continuous" not in cls.action_kinds:
        unfit.append(unbounded)
    else:
        trainer = Trainer(name, lambda: AnySpaces(action_space=unbounded), PROFILES[name].tiny)
        assert np.isfinite(trainer.predict([0.0], deterministic=False)).all()
    for space in unfit:
        with pytest.raises(InvalidHyperparameter, match=rf"{name} needs .* These can: .*ppo"):
            Trainer(name, AnySpaces(action_space=space))


@pytest.mark.parametrize("name", [name for name in PROFILES if isinstance(ALGORITHMS[name]().data(), Replay)])
def test_a_replay_that_cannot_fit_is_refused_with_its_bytes(name):
    with pytest.raises(InvalidHyperparameter, match=r"\d\d,000,000,000,000 bytes"):
        Trainer(name, PORTS[first_kind(name)], {"buffer_size": 1e12})


def value_learner(name, loop):
    profile = PROFILES[name]
    config = profile.learning | profile.unpenalised | profile.lengths[loop == "host"]
    return Trainer(name, Values(first_kind(name)), config | {"gamma": 0.9, "schedule_steps": LEARNING_STEPS}, loop=loop)


def assert_a_time_limit_is_not_an_end_and_termination_is(name, trainer):
    endless, *corridor = np.asarray(jax.jit(PROFILES[name].value)(trainer.state, np.eye(3, dtype=np.float32)))
    assert endless == pytest.approx(10, abs=0.1)
    assert corridor == pytest.approx([0.9, 1], abs=0.03)


@each_algorithm
def test_a_compiled_run_is_traced_once_learns_true_values_and_resumes_bit_for_bit(name, traces, tmp_path):
    trainer = value_learner(name, "compiled")
    assert_trains(trainer, LEARNING_STEPS - 1000)
    trainer.save(tmp_path / "nearly.safetensors")
    trainer.train(1000)
    assert len(traces) == 1
    assert_a_time_limit_is_not_an_end_and_termination_is(name, trainer)

    resumed = Trainer.from_checkpoint(tmp_path / "nearly.safetensors", Values(first_kind(name)))
    resumed.train(1000)
    (header, tensors), (resumed_header, resumed_tensors) = saved(trainer, tmp_path), saved(resumed, tmp_path)
    assert_same_tensors(resumed_tensors, tensors)
    assert resumed_header.recent_episodes == header.recent_episodes != []


# Both loops feed one update, so `make test` takes one algorithm of each kind, and `make test-extended` the rest.
ON_THE_HOST = ("ppo", "recurrent_ppo", "dqn", "sac")


@pytest.mark.parametrize("name", [name if name in ON_THE_HOST else slow(name) for name in PROFILES])
def test_a_host_run_learns_true_values(name):
    trainer = value_learner(name, "host")
    trainer.train(LEARNING_STEPS)
    assert_a_time_limit_is_not_an_end_and_termination_is(name, trainer)


def cue_case(name, kind):
    """Algorithms that take both kinds share their heads with PPO, but for Dreamer, whose recall test is discrete."""
    quick = {"ppo": kind, "dreamer": "continuous"}.get(name, first_kind(name))
    return (name, kind) if kind == quick else slow(name, kind)


@pytest.mark.parametrize(("name", "kind"), [cue_case(*pair) for pair in PAIRS if pair[1] != "composite"])
def test_policy_learns_to_follow_a_cue(name, kind):
    env = FollowTheCue(kind)
    trainer = Trainer(name, env, PROFILES[name].learning)
    trainer.train(LEARNING_STEPS)
    assert trainer.predict([[-1], [1]]).ravel() == pytest.approx([env.centre - 1, env.centre + 1], abs=0.2)
