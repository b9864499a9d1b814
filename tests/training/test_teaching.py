"""The teacher's side: its labels are what it would do in the env, and one that does not fit is refused."""

import json
import shutil

import jax
import numpy as np
import optax
import pytest
from gymnasium import spaces

from canter import CheckpointError, Dataset, DimensionMismatch, InvalidHyperparameter, Trainer, sweep, tune
from canter.algorithms import PPO
from canter.algorithms.registry import ALGORITHMS
from canter.training.checkpoint.file import CHECKPOINT_FILE
from tests.algorithms.profiles import PROFILES
from tests.algorithms.test_own_parts import small_mlp
from tests.probe_envs import ACTIONS, NUMBER, AnySpaces, Picky
from tests.support import FADING, TINY_PPO, assert_same_tensors, saved, slow
from tests.teachers import Hidden, linear_teacher
from tests.training.test_export import shaken, stacked

STUDENT = TINY_PPO | {"actor_obs": "sensors", "lstm_hidden_size": 0}
WIDE = spaces.Box(-10, 30, (1,))


def labels(student, obs):
    """For a batch of observations, both in the env's own form."""
    spec = student._run.learner.spec
    found = jax.jit(lambda teacher, x: teacher(x))(student.state.teacher, spec.encode_observation(obs))
    return spec.decode_action(jax.device_get(found))


def hidden_observations(n=50):
    return jax.device_get(jax.vmap(Hidden().reset)(jax.random.split(jax.random.key(1), n))[1])


def sampled(space, n=30):
    space.seed(0)
    return stacked([space.sample() for _ in range(n)])


@pytest.mark.parametrize("name", ["sac", *map(slow, ["dqn", "ddpg", "xqc", "mpo"])])
def test_labels_are_the_teachers_own_actions(name):
    """One algorithm for each kind of policy but PPO's, which the other tests have."""
    env = Hidden(WIDE if "continuous" in ALGORITHMS[name].action_kinds else spaces.Discrete(5, start=3))
    teacher = Trainer(
        name,
        env,
        PROFILES[name].tiny
        | {"actor_obs": "state", "normalize_obs": True, "hidden_sizes": [4] if env.action_space is WIDE else [32]},
    )
    # Shaken biases would decide every discrete action.
    learner, obs = (shaken(teacher) if env.action_space is WIDE else teacher)._run.learner, hidden_observations()
    statistics = learner.state.learning.scaling.with_obs(learner.rule.step_shapes._replace(obs=obs))
    learner.state = learner.state.with_learning(scaling=jax.device_put(statistics, learner.device, may_alias=False))
    wanted = teacher.predict(obs)
    assert np.ptp(wanted) > 0
    np.testing.assert_allclose(labels(Trainer("distill", env, STUDENT, teacher=teacher), obs), wanted, atol=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["bc", "rwdtp"])
def test_a_policy_from_a_dataset_teaches_in_an_env_of_other_bounds(name):
    obs = hidden_observations()
    data = Dataset.from_arrays(obs["state"], obs["state"][:, 1:2], np.ones(50), np.arange(50) % 5 == 4)
    teacher = Trainer(name, config=PROFILES[name].offline, dataset=data)
    teacher.train() if name == "rwdtp" else shaken(teacher)
    student = Trainer("distill", Hidden(WIDE), STUDENT | {"teacher_obs": "state"}, teacher=teacher)
    np.testing.assert_allclose(labels(student, obs), teacher.predict(obs["state"]), atol=1e-4)


def test_a_label_from_another_env_keeps_its_units_and_the_teachers_bounds(capsys):
    teacher = linear_teacher(AnySpaces(NUMBER, spaces.Box(0, 4, (1,))), [[1]], n_envs=1)
    student = Trainer("distill", Hidden(WIDE), STUDENT | {"teacher_obs": "sensors"}, teacher=teacher)
    obs = {"sensors": np.float32([[-5], [0.25], [5]]), "state": np.zeros((3, 3))}
    assert labels(student, obs).ravel() == pytest.approx([0, 2.5, 4], abs=1e-5)
    assert "The teacher learned in AnySpaces" in capsys.readouterr().err


@pytest.mark.extended
def test_a_fine_tuned_teacher_squashes_as_it_did():
    first = shaken(Trainer("td3", Hidden(), PROFILES["td3"].tiny | {"normalize_obs": False}))
    teacher, obs = Trainer("ppo", Hidden(), init_from=first), jax.tree.map(np.tanh, hidden_observations())
    student = Trainer("distill", Hidden(), STUDENT, teacher=teacher)
    np.testing.assert_allclose(labels(student, obs), first.predict(obs), atol=1e-5)


@pytest.mark.parametrize(("n_frames", "weight", "expected"), [(1, [[1]], 0.4), (2, [[1, 0.1]], 0.24)])
def test_a_teacher_reads_the_latest_of_the_students_frames(n_frames, weight, expected):
    teacher = linear_teacher(Hidden(), weight, actor_obs="sensors", frame_stack=n_frames)
    student = Trainer("distill", Hidden(), STUDENT | {"frame_stack": 3}, teacher=teacher)
    obs = {"sensors": np.float32([[[0.1], [0.2], [0.4]]]), "state": np.zeros((1, 3, 3))}
    assert labels(student, obs).item() == pytest.approx(expected)
    if n_frames > 1:
        with pytest.raises(InvalidHyperparameter, match="frame_stack must be at least 2"):
            Trainer("distill", Hidden(), STUDENT, teacher=teacher)


@pytest.mark.extended
def test_large_observations_are_measured_from_the_teachers_origin():
    def env(low):
        return lambda: AnySpaces(spaces.Box(low, low + 1, (1,), np.float64), WIDE)

    teacher = Trainer("ppo", env(1e9), TINY_PPO | {"n_envs": 1})
    teacher.train(16)
    student, obs = Trainer("distill", env(1e9 + 3), teacher=shaken(teacher)), 1e9 + np.linspace(0, 1, 5)[:, None]
    assert student._run.learner.spec.origins[0] - teacher._run.learner.spec.origins[0] > 2
    np.testing.assert_allclose(labels(student, obs), wanted := teacher.predict(obs), atol=1e-3)
    assert np.ptp(wanted) > 0.1


@pytest.mark.parametrize("kind", ["discrete", slow("composite")])
def test_labels_in_awkward_spaces_keep_to_the_mask(kind):
    teacher = shaken(Trainer("ppo", lambda: Picky(kind), TINY_PPO | {"actor_obs": ["parts", "pixels"]}))
    student = Trainer("distill", lambda: Picky(kind), {"actor_obs": "position"}, teacher=teacher)
    obs = whole = sampled(Picky(kind).observation_space)
    mask = np.eye(3)[np.arange(30) % 3] == 0 if kind == "discrete" else None
    if mask is not None:
        whole = {"observation": obs, "action_mask": mask}
    pairs = (jax.tree.leaves(x) for x in (labels(student, whole), teacher.predict(obs, action_mask=mask)))
    for found, wanted in zip(*pairs, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_teacher_that_does_not_fit_is_refused_by_cause():
    plain = Trainer("ppo", lambda: AnySpaces(spaces.Box(-1, 1, (3,)), ACTIONS["continuous"]), TINY_PPO)
    for env, config, error, cause in [
        (Hidden(), {}, DimensionMismatch, r"shape \[3\] as the whole observation.* 'sensors', 'state'.* teacher_obs"),
        (Hidden(), {"teacher_obs": "sensors"}, DimensionMismatch, r"has real numbers of shape \[1\]"),
        (Hidden(), {"teacher_obs": "stat"}, InvalidHyperparameter, "Did you mean 'state'"),
        (Hidden(ACTIONS["discrete"]), {}, DimensionMismatch, r"action_space is Discrete\(2\), but the teacher"),
        ("Pendulum-v1", {"teacher_obs": "state"}, InvalidHyperparameter, "teacher_obs names an entry of a Dict"),
    ]:
        with pytest.raises(error, match=cause):
            Trainer("distill", env, config, teacher=plain)
    unmasked = Trainer("ppo", lambda: AnySpaces(Picky("discrete").observation_space, spaces.Discrete(3, start=5)))
    with pytest.raises(DimensionMismatch, match="gives an action mask, but the teacher was trained without"):
        Trainer("distill", lambda: Picky("discrete"), teacher=unmasked)
    counted = Trainer("ppo", lambda: AnySpaces(spaces.Discrete(3)), TINY_PPO)
    with pytest.raises(DimensionMismatch, match=r"among \[3\] values from \[0\].* among \[3\] values from \[1\]"):
        Trainer("distill", lambda: AnySpaces(spaces.Discrete(3, start=1)), teacher=counted)


def test_what_cannot_teach_or_be_taught_is_refused_by_cause(tmp_path):
    class Own(PPO):
        pass

    teacher = Trainer("ppo", Hidden(), TINY_PPO | {"optimizer": optax.lion}, log_dir=tmp_path)
    for algorithm, given, cause in [
        ("distill", None, "distill learns from a trained policy: pass teacher="),
        ("ppo", teacher, "ppo learns from no teacher"),
        ("distill", np.tanh, "teacher must be a run folder, a checkpoint or a Trainer"),
        ("distill", Trainer("recurrent_ppo", Hidden(), TINY_PPO), "is a recurrent recurrent_ppo policy"),
        ("distill", Trainer(Own, Hidden(), TINY_PPO), "The algorithm of the teacher is your own code"),
        ("distill", Trainer("ppo", "Pendulum-v1", {"encoder": small_mlp}), "The encoder of the teacher is your own"),
    ]:
        with pytest.raises(InvalidHyperparameter, match=cause):
            Trainer(algorithm, Hidden(), teacher=given)
    with pytest.raises(CheckpointError, match="holds the teacher, which would be lost"):
        Trainer("distill", Hidden(), teacher=teacher, log_dir=tmp_path, overwrite=True)
    (member := tmp_path / "sweep" / "seed=0").mkdir(parents=True)
    teacher.save(kept := member / "checkpoint.safetensors")
    with pytest.raises(CheckpointError, match="holds the teacher, which would be lost"):
        sweep("distill", Hidden(), seeds=[0], teacher=member, log_dir=member.parent, overwrite=True)
    assert kept.exists()
    Trainer("distill", Hidden(), STUDENT, teacher=teacher).save(tmp_path / "student")
    header, tensors = CHECKPOINT_FILE.read(tmp_path / "student")
    header.teacher_header.config["encoder"] = {"own": "os.system"}
    CHECKPOINT_FILE.write(tmp_path / "edited", header, tensors)
    with pytest.raises(InvalidHyperparameter, match="your own code"):
        Trainer.from_checkpoint(tmp_path / "edited")


@pytest.mark.extended
def test_the_command_line_trains_starts_again_and_needs_the_teacher_only_until_a_checkpoint(canter, in_tmp_path):
    (in_tmp_path / "teacher").mkdir()
    linear_teacher("CartPole-v1", [[0, 0, 0, 0], [0, 0, 1, 1]]).save(in_tmp_path / "teacher/checkpoint.safetensors")
    keys = [word for key, value in TINY_PPO.items() for word in ("--set", f"{key}={value}")]
    canter(
        "train",
        "distill",
        "CartPole-v1",
        "--teacher",
        "teacher",
        "--steps",
        "32",
        "--episodes",
        "0",
        "--out",
        "run",
        *keys,
    )
    assert json.loads((in_tmp_path / "run/run.json").read_text())["teacher"]["algorithm"] == "ppo"
    checkpoint = in_tmp_path / "run/checkpoint.safetensors"
    first = CHECKPOINT_FILE.read(checkpoint)[1]
    for file in (in_tmp_path / "run").glob("*.safetensors"):
        file.unlink()
    canter("resume", "run")
    assert_same_tensors(CHECKPOINT_FILE.read(checkpoint)[1], first)
    shutil.rmtree(in_tmp_path / "teacher")
    assert "Trained for 64 steps" in canter("resume", "run", "--steps", "32")


@pytest.mark.extended
def test_a_sweeps_members_are_the_runs_of_their_seeds_and_resume_only_with_their_teacher(tmp_path):
    teacher, other = (linear_teacher(Hidden(), [[0, x, 0]], actor_obs="state") for x in (0.2, -0.2))
    options = {"seeds": [0, 1], "total_timesteps": 64, "log_dir": tmp_path / "sweep"}
    _, second = sweep("distill", Hidden(), STUDENT, teacher=teacher, **options)
    alone = Trainer("distill", Hidden(), STUDENT | {"total_timesteps": 64}, 1, teacher=teacher)
    alone.train()
    ours, theirs = (saved(x, tmp_path)[1] for x in (alone, second.trainer))
    for name in (name for name in ours if name.startswith("agent.")):
        np.testing.assert_allclose(theirs[name], ours[name], atol=1e-4)
    with pytest.raises(CheckpointError, match="started with another teacher"):
        sweep("distill", Hidden(), STUDENT, teacher=other, resume=True, **options)


@pytest.mark.extended
def test_a_student_learns_in_a_tensor_simulator_from_the_entries_that_the_suite_hides():
    from tests.envs import simulator_mocks

    env = simulator_mocks.mjlab()
    teacher = linear_teacher(env, [[0.5, -0.5, 0.25, 0]], actor_obs="critic")
    config = {"n_steps": 10, "hidden_sizes": [16], "lstm_hidden_size": 0, "learning_rate": FADING}
    student = Trainer("distill", env, config, teacher=teacher)
    student.train(800)
    (entry,) = student.config["actor_obs"]
    assert student.predict({entry: np.eye(3)}).ravel() == pytest.approx([0.5, -0.5, 0.25], abs=0.03)


@pytest.mark.extended
def test_a_study_tunes_a_student(tmp_path):
    teacher = linear_teacher(Hidden(), [[0, 0.2, 0]], actor_obs="state")
    options = {"trials": 2, "total_timesteps": 32, "final_seeds": 3, "episodes": 1, "log_dir": tmp_path}
    found = tune("distill", Hidden(), STUDENT, teacher=teacher, progress=False, **options)
    assert found.config["actor_obs"] == ["sensors"] and found.score == 5


@pytest.mark.extended
def test_a_student_goes_on_from_another_with_a_new_teacher():
    first, second = (linear_teacher(Hidden(), [[0, x, 0]], actor_obs="state") for x in (0.2, -0.2))
    earlier, obs = Trainer("distill", Hidden(), STUDENT, teacher=first), hidden_observations()
    earlier.train(32)
    later = Trainer("distill", Hidden(), TINY_PPO, teacher=second, init_from=earlier)
    np.testing.assert_allclose(later.predict(obs), earlier.predict(obs), atol=1e-6)
    later.train(32)
    np.testing.assert_allclose(labels(later, obs), second.predict(obs), atol=1e-6)
