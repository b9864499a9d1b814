"""The student's side: what it learns, and that it does what every algorithm must."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from canter import InvalidHyperparameter, Trainer
from canter.algorithms import Distill
from canter.algorithms.on_policy.distill import Lessons
from canter.envs import JaxEnv
from canter.steps import Spec
from tests.algorithms.profiles import PROFILES, teacher_for
from tests.algorithms.test_conformance import assert_comes_back_whole, assert_resumes_bit_for_bit, tiny_config
from tests.probe_envs import NUMBER, Picky
from tests.support import FADING, slow
from tests.teachers import Hidden, linear_teacher

QUICK = {"n_envs": 16, "n_steps": 12, "batch_size": 48, "n_epochs": 2, "hidden_sizes": [16], "learning_rate": FADING}


class Detour(JaxEnv):
    """Pays 1 for each of 12 steps on the road. The first has a hole on one side, which only "state" shows.

    Action 0 or 1 passes it, and 0 then stays on the road. In the ditch it takes action 2 to get out.
    """

    observation_space = spaces.Dict(sensors=spaces.Box(0, 1, (3,)), state=spaces.Box(0, 1, (4,)))
    action_space, max_episode_steps = spaces.Discrete(3), 12
    BEST = (0, 1, 0, 2)

    def shown(self, place):
        return place, {"sensors": jax.nn.one_hot(jnp.maximum(place - 1, 0), 3), "state": jax.nn.one_hot(place, 4)}

    def reset(self, key):
        return self.shown(jax.random.randint(key, (), 0, 2))

    def step(self, key, place, action):
        is_right = action == jnp.array(self.BEST)[place]
        return *self.shown(jnp.where(is_right, 2, 3)), is_right.astype(jnp.float32), False, False


def test_it_recovers_from_its_own_mistakes_where_a_clone_of_the_teachers_play_does_not():
    teacher = linear_teacher(Detour(), np.eye(3)[:, Detour.BEST], actor_obs="state")
    assert teacher.evaluate(20).mean_reward == 12
    returns = {}
    for share in (0.0, 1.0):
        config = QUICK | {"actor_obs": "sensors", "lstm_hidden_size": 0, "teacher_share": share}
        student = Trainer("distill", Detour(), config, teacher=teacher)
        played = student.train(4000)["mean_reward"]
        returns[share] = set(student.evaluate(40).returns)
        assert (played == 12) == (share == 1)
    # Neither can see the hole. The teacher never shows the way out of the ditch, since it is never there.
    assert returns == {0.0: {11, 12}, 1.0: {0, 12}}


class Cue(JaxEnv):
    """A cue of -1 or 1 shows in the sensors at the first of 4 steps, and in "state" at all of them."""

    observation_space = spaces.Dict(sensors=NUMBER, state=NUMBER)
    action_space, max_episode_steps = spaces.Box(0, 4, (1,)), 4

    def reset(self, key):
        cue = jax.random.rademacher(key, (1,), jnp.float32)
        return cue, {"sensors": cue, "state": cue}

    def step(self, key, cue, action):
        return cue, {"sensors": jnp.zeros(1), "state": cue}, -jnp.abs(action - 2 - cue).sum(), False, False


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        # Sequences of 3 start inside episodes too, from the memory that was stored there.
        ({"lstm_hidden_size": 8, "sequence_length": 3}, [3, 3, 3, 3]),
        slow({"frame_stack": 4}, [3, 3, 3, 3]),
        slow({"lstm_hidden_size": 0}, [3, 2, 2, 2]),
    ],
)
def test_a_student_infers_what_is_hidden_from_its_history_and_acts_on_its_sensors_alone(config, expected):
    teacher = linear_teacher(Cue(), [[0.5]], actor_obs="state")
    student = Trainer("distill", Cue(), QUICK | {"actor_obs": "sensors"} | config, teacher=teacher)
    student.train(12_000)
    policy = student.policy()
    found = [policy.act({"sensors": [[x], [-x]]}).ravel() for x in (1, 0, 0, 0)]
    np.testing.assert_allclose(found, [[x, 4 - x] for x in expected], atol=0.15)


def test_by_default_it_is_recurrent_only_if_entries_are_hidden_and_it_has_no_other_history():
    spec = Spec(Cue.observation_space, Cue.action_space)
    configs = [{"actor_obs": "sensors"}, {}, {"actor_obs": "sensors", "frame_stack": 2}]
    assert [Distill(**config).sized_for(spec).lstm_hidden_size for config in configs] == [64, 0, 0]


def test_the_loss_is_cross_entropy_among_legal_options_plus_half_the_squared_error():
    action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])
    spec = Spec(spaces.Dict(action_mask=spaces.MultiBinary(3)), action_space)
    shapes = jax.eval_shape(lambda: Distill().init(jax.random.key(0), spec).policy)
    student = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    obs, label = (
        {"action_mask": np.uint8([[1, 1, 1], [0, 1, 1]])},
        (np.int32([[2], [1]]), np.float32([[1, 0], [0.5, 0.5]])),
    )
    loss, _ = jax.jit(Distill.loss)(Distill(), student, Lessons(obs, label, np.ones(2, bool)), ())
    assert loss == pytest.approx((math.log(3) + 0.5 + math.log(2) + 0.25) / 2)


@pytest.mark.optimized
def test_a_run_is_traced_once_and_resumes_bit_for_bit_with_its_teacher_gone(tmp_path, monkeypatch):
    traces, update = [], Distill.update
    monkeypatch.setattr(Distill, "update", lambda *given: traces.append(1) or update(*given))
    linear_teacher(Hidden(), [[1, -2, 3]], actor_obs="state").save(tmp_path / "teacher")
    trainer = Trainer(
        "distill", Hidden(), tiny_config("distill") | {"actor_obs": "sensors"}, teacher=tmp_path / "teacher"
    )
    (tmp_path / "teacher").unlink()
    before = trainer.state
    trainer.train(240)
    _, resumed = assert_resumes_bit_for_bit("distill", trainer, 240, traces, tmp_path, env=Hidden())
    for part, is_frozen in (("teacher", True), ("policy", False)):
        pairs = zip(*(jax.tree.leaves(getattr(x, part)) for x in (before, resumed.state)), strict=True)
        assert all(np.array_equal(*pair) for pair in pairs) == is_frozen


@pytest.mark.parametrize("kind", ["discrete", "composite"])
@pytest.mark.extended
def test_a_host_run_keeps_to_awkward_spaces_and_masks_and_comes_back_whole(kind, tmp_path):
    env, config = Picky(kind), PROFILES["distill"].tiny | {"n_envs": 1, "actor_obs": "position", "frame_stack": 2}
    trainer = Trainer("distill", env, config, teacher=teacher_for("distill", lambda: Picky(kind)))
    assert np.isfinite(list(trainer.train(64).values())).all() and len(env.actions) == 64
    policy = assert_comes_back_whole(trainer, tmp_path).policy()
    action = policy.act({"position": [1, 2]}, **({"action_mask": [0, 1, 0]} if env.is_masked else {}))
    assert action == 6 if env.is_masked else env.action_space.contains(action)


@pytest.mark.extended
@pytest.mark.parametrize(("size", "fitting", "other"), [(4, "recurrent_ppo", "ppo"), (0, "ppo", "recurrent_ppo")])
@pytest.mark.extended
def test_reinforcement_learning_starts_from_a_student(size, fitting, other):
    config = QUICK | {"actor_obs": "sensors", "lstm_hidden_size": size}
    student = Trainer("distill", Cue(), config, teacher=linear_teacher(Cue(), [[0.5]], actor_obs="state"))
    student.train(400)
    tuned = Trainer(fitting, Cue(), {"n_steps": 8, "n_epochs": 1}, init_from=student)
    assert (tuned.config["actor_obs"], tuned.config["log_std_init"]) == (["sensors"], -1.6)
    before, after = ([p.act({"sensors": [x]}) for x in (1, 0, -1)] for p in (student.policy(), tuned.policy()))
    np.testing.assert_allclose(after, before, atol=1e-6)
    assert np.ptp(before) > 0.1
    with pytest.raises(InvalidHyperparameter, match=f"a student with .* LSTM. Use {fitting}"):
        Trainer(other, Cue(), init_from=student)
