"""What every registered algorithm must do. A new one joins by adding its line to PROFILES."""

import dataclasses
import json
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from canter import InvalidHyperparameter, Trainer
from canter.algorithms.registry import ALGORITHMS, presets
from canter.training.checkpoint import read_checkpoint
from tests.probe_envs import AnySpaces, Corridor, FollowTheCue, OneState
from tests.support import TINY_PPO, TINY_REPLAY, assert_same_tensors, run_python, saved, weights


class Profile(NamedTuple):
    tiny: dict
    """Runs in a moment, with as many options on as can be."""
    learning: dict
    """Learns the probe envs in LEARNING_STEPS."""
    unpenalised: dict
    """Turns off whatever is added to the value."""
    value: object
    """(state, obs) -> what the critic thinks obs is worth."""
    lengths: list
    """Other rollout or n-step lengths, which must not change a value."""
    more_updates: dict


FADING = {"start": 1e-2, "end": 0}
REPLAY_TINY = TINY_REPLAY | {"n_steps": 3, "prioritized": True, "gradient_steps": 2}
REPLAY_LEARNING = {"n_envs": 4, "train_freq": 1, "batch_size": 32, "hidden_sizes": [32], "learning_rate": FADING}
REPLAY_LENGTHS = [{"n_steps": 1}, {"n_steps": 4, "prioritized": True}]
LEARNING_STEPS = 16_000

PROFILES = {
    "ppo": Profile(
        TINY_PPO | {"target_kl": 0.1, "clip_range_vf": 1.0},
        {"n_envs": 4, "n_steps": 16, "batch_size": 32, "n_epochs": 4, "hidden_sizes": [32], "learning_rate": FADING},
        {},
        lambda state, obs: state.networks.model.critic(obs),
        [{"n_steps": 7}, {"n_steps": 20, "gae_lambda": 1.0}],
        {"n_epochs": 50},
    ),
    "dqn": Profile(
        REPLAY_TINY | {"double": True, "dueling": True, "target_update_interval": 20},
        REPLAY_LEARNING | {"target_update_interval": 100},
        {},
        lambda state, obs: state.q.model(obs).max(axis=-1),
        REPLAY_LENGTHS,
        {"gradient_steps": 50},
    ),
    "sac": Profile(
        REPLAY_TINY,
        REPLAY_LEARNING | {"tau": 0.05},
        {"ent_coef": 0},
        lambda state, obs: state.critic.model(obs, state.policy(obs).mode()).mean(axis=0),
        REPLAY_LENGTHS,
        {"gradient_steps": 50},
    ),
}
EVERYTHING_ON = {"normalize_obs": True, "normalize_reward": True, "learning_rate": FADING, "schedule_steps": 480}
TWINS = {"discrete": "CartPole-v1", "continuous": "Pendulum-v1"}

each_algorithm = pytest.mark.parametrize("name", ALGORITHMS)
each_action_kind = pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name, cls in ALGORITHMS.items() for kind in TWINS if kind in cls.action_kinds]
)
each_loop = pytest.mark.parametrize("loop", ["compiled", "host"])


def first_kind(name):
    return ALGORITHMS[name].action_kinds[0]


def tiny_config(name):
    return PROFILES[name].tiny | EVERYTHING_ON


def tiny(name, seed=0, **options):
    return Trainer(name, TWINS[first_kind(name)], tiny_config(name), seed, **options)


def test_every_algorithm_has_a_profile():
    assert PROFILES.keys() == ALGORITHMS.keys()


@each_algorithm
def test_presets_are_valid_configs(name):
    for preset in presets()[name].values():
        keys = {key: value for key, value in preset.items() if key != "total_timesteps"}
        assert ALGORITHMS[name](**keys).data().n_steps <= preset["total_timesteps"]


@each_action_kind
@each_loop
def test_trains_with_no_silent_broadcast(name, kind, loop):
    with jax.numpy_rank_promotion("raise"):
        trainer = Trainer(name, TWINS[kind], tiny_config(name), loop=loop)
        before = weights(trainer)
        metrics = trainer.train(470)
    assert trainer.num_timesteps == metrics["step"] >= 470
    assert np.isfinite(list(metrics.values())).all()
    assert (weights(trainer) != before).mean() > 0.5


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
def test_compiled_loop_exports_for_cuda_with_no_host_callback(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # Takes the branches meant for an accelerator.
    trainer = tiny(name)
    assert np.isfinite(trainer.train(480)["mean_reward"])
    loop = trainer._run.loop(None)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), loop.program.args_info[0])
    text = jax.export.export(jax.jit(loop._iterate), platforms=["cuda"])(*shapes).mlir_module()
    assert "stablehlo.while" in text
    assert not re.findall(r"custom_call @\w*(?:callback|lapack)\w*|stablehlo\.(?:send|outfeed)", text)


@each_action_kind
def test_actions_stay_inside_the_space(name, kind):
    low, high = np.array([0, -1, 0.1]), np.array([10, 3, 0.3])
    space = spaces.Discrete(3, start=5) if kind == "discrete" else spaces.Box(low, high, dtype=np.float64)
    env = AnySpaces(action_space=space)
    trainer = Trainer(name, env, PROFILES[name].tiny | {"n_envs": 1})
    trainer.train(64)
    assert len(env.actions) == 64
    extreme = np.linspace(-1e4, 1e4, 101)[:, None]
    for deterministic in (True, False):
        assert all(space.contains(action) for action in trainer.predict(extreme, deterministic))
        assert space.contains(trainer.predict(extreme[0], deterministic))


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


@each_algorithm
def test_a_new_process_repeats_a_seed_and_resumes_bit_for_bit(name, tmp_path):
    half = tiny(name)
    half.train(240)
    half.save(tmp_path / "half.safetensors")
    run_python(f"""
from canter import Trainer
resumed = Trainer.from_checkpoint({str(tmp_path / "half.safetensors")!r})
resumed.train(240)
resumed.save({str(tmp_path / "resumed.safetensors")!r})
for loop in ("compiled", "host"):
    repeated = Trainer({name!r}, {TWINS[first_kind(name)]!r}, {tiny_config(name)!r}, loop=loop)
    repeated.train(480)
    repeated.save({str(tmp_path)!r} + f"/{{loop}}.safetensors")
""")
    for loop, files in {"compiled": ["compiled", "resumed"], "host": ["host"]}.items():
        whole = tiny(name, loop=loop)
        whole.train(480)
        header, tensors = saved(whole, tmp_path)
        for file in files:
            other_header, other_tensors = read_checkpoint(tmp_path / f"{file}.safetensors")
            assert_same_tensors(other_tensors, tensors)
            assert other_header.recent_episodes == header.recent_episodes != []
    other_seed = tiny(name, seed=1, loop="host")
    other_seed.train(480)
    assert (weights(other_seed) != weights(whole)).mean() > 0.5


@each_algorithm
def test_a_host_run_comes_back_whole(name, tmp_path):
    trainer = tiny(name, loop="host")
    trainer.train(240)
    header, tensors = saved(trainer, tmp_path)
    loaded = Trainer.from_checkpoint(tmp_path / "compared.safetensors")
    loaded_header, loaded_tensors = saved(loaded, tmp_path)
    assert loaded_header == header
    assert_same_tensors(loaded_tensors, tensors)
    assert {"agent", "scaling", "key", "iterations"} <= {tensor.split(".")[0] for tensor in tensors}
    assert json.dumps(loaded.config) == json.dumps(trainer.config)
    assert loaded.train(240)["step"] == 480


@each_algorithm
@each_loop
def test_update_is_traced_once(name, loop):
    traces = []

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Counting(ALGORITHMS[name]):
        def update(self, state, batch, key):
            traces.append(key)
            return super().update(state, batch, key)

    trainer = Trainer(Counting(**tiny_config(name)), TWINS[first_kind(name)], loop=loop)
    trainer.train(100)
    trainer.evaluate(1)
    trainer.train(300)
    assert len(traces) == 1


@each_algorithm
def test_program_does_not_grow_with_the_number_of_updates(name):
    def lines(config):
        trainer = Trainer(name, TWINS[first_kind(name)], tiny_config(name) | config)
        return trainer._run.loop(None).program.lower().as_text().count("\n")

    assert lines(PROFILES[name].more_updates) <= 1.05 * lines({})


def learned_values(name, env, observations, config, loop="compiled"):
    profile = PROFILES[name]
    trainer = Trainer(name, env, profile.learning | profile.unpenalised | {"gamma": 0.9} | config, loop=loop)
    trainer.train(LEARNING_STEPS)
    return np.asarray(profile.value(trainer.state, jnp.array(observations, jnp.float32)))


@pytest.mark.parametrize(("name", "length"), [(n, length) for n in ALGORITHMS for length in PROFILES[n].lengths])
def test_a_time_limit_is_not_an_end(name, length):
    assert learned_values(name, OneState(first_kind(name)), [[1]], length) == pytest.approx([10], abs=0.1)


@each_algorithm
@each_loop
def test_termination_ends_the_value(name, loop):
    values = learned_values(name, Corridor(first_kind(name)), [[0], [1]], {}, loop)
    assert values == pytest.approx([0.9, 1], abs=0.03)


@each_action_kind
def test_policy_learns_to_follow_a_cue(name, kind):
    env = FollowTheCue(kind)
    trainer = Trainer(name, env, PROFILES[name].learning)
    trainer.train(LEARNING_STEPS)
    assert trainer.predict([[-1], [1]]).ravel() == pytest.approx([env.centre - 1, env.centre + 1], abs=0.2)
