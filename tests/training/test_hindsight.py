"""Hindsight replay, judged by the batches that an algorithm is given."""

import json
from dataclasses import dataclass, replace

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from canter import Dataset, EnvError, InvalidHyperparameter, Trainer, sweep
from canter.algorithms import Feedback, OffPolicy
from canter.algorithms.registry import ALGORITHMS
from canter.envs.source import EnvSource
from canter.training.configuring import configured_for
from canter.training.replay.futures import steps_left
from tests.goal_envs import PRIZE, REAL_GOAL, JaxTrail, Line, Showing, Trail, goal_space
from tests.support import TINY_REPLAY, assert_same_tensors, saved, slow, weights


def batch_of(trainer):
    return jax.device_get(trainer.state.steps)


def check_trail(steps):
    """Each step of each window by the env's rules. Returns how far ahead each window's new goal was, or else -1."""
    distances = []
    for column in range(steps.reward.shape[1]):
        ended, goal_before, next_before = True, None, None
        for time in range(len(steps.reward)):
            step = jax.tree.map(lambda x, at=(time, column): x[at].tolist(), steps)
            (tag, now, length), goal = step.next_obs["observation"], tuple(step.obs["desired_goal"])
            assert tuple(step.next_obs["desired_goal"]) == goal
            assert ended or (goal, step.obs["observation"], step.first) == (goal_before, next_before, False)
            is_met = goal == (tag, now)
            assert (step.reward, step.terminated) == (PRIZE * is_met, is_met or now == length == 3)
            assert step.terminated or step.truncated or now < length
            if goal != REAL_GOAL:
                assert goal[0] == tag and now <= goal[1] <= length and (step.first or not ended)
            if time == 0:
                distances.append(-1 if goal == REAL_GOAL else goal[1] - now)
            ended, goal_before, next_before = step.terminated or step.truncated, goal, step.next_obs["observation"]
    return np.array(distances)


def check_shares(distances):
    assert (distances >= 0).mean() == pytest.approx(0.8, abs=0.08) and distances.max() >= 2


@pytest.mark.parametrize(
    ("env", "keys"),
    [
        (JaxTrail, {"prioritized": True}),
        (Trail, {"storage": "host"}),
        slow(Trail, {}),
        slow(Trail, {"storage": "host", "prioritized": True, "window": 1}),
    ],
)
def test_goals_are_from_later_in_the_same_episode_as_the_ring_wraps_and_after_a_resume(env, keys, tmp_path):
    trainer = Trainer(Showing(**keys), env)
    for steps in (18, 42, 6, 126):
        share = trainer.train(steps)["hindsight_share"]
        distances = check_trail(batch := batch_of(trainer))
        assert share == pytest.approx((batch.obs["desired_goal"] != REAL_GOAL).all(axis=-1).mean())
    check_shares(distances)
    trainer.save(tmp_path / "run.safetensors")
    resumed = Trainer.from_checkpoint(tmp_path / "run.safetensors", env, Showing)
    for each in (resumed, trainer):
        each.train(24)  # A Python env has been reset in mid-episode.
        check_shares(check_trail(batch_of(each)))
    if env is JaxTrail:
        assert_same_tensors(saved(resumed, tmp_path)[1], saved(trainer, tmp_path)[1])


@pytest.mark.parametrize("storage", ["device", slow("host")])
def test_every_later_step_is_as_likely_and_an_unfinished_episode_gives_only_those_played(storage):
    class Endless(Trail):
        def outcome(self, state):
            return super().outcome(state)[0], 0.0, False, False

    trainer, pairs = Trainer(Showing(n_envs=1, capacity=4, window=1, storage=storage), Endless), []
    trainer.train(8)
    for latest in range(10, 30, 2):
        trainer.train(2)
        steps = batch_of(trainer)
        pairs += zip(latest - steps.next_obs["achieved_goal"][0, :, 1], latest - steps.obs["desired_goal"][0, :, 1])  # noqa: B905
    for age in range(4):
        goal_ages = np.array([goal for own, goal in pairs if own == age and goal < 10], int)
        assert np.bincount(goal_ages) / len(goal_ages) == pytest.approx([1 / (age + 1)] * (age + 1), abs=0.06)


def test_bisection_finds_each_episodes_end():
    marks = np.uint32([4, 4, 5, 7, 8, 8, 10, 10, 10])
    rows = np.arange(9)
    assert steps_left(lambda n: marks[rows + n], 8 - rows, 9).tolist() == [2, 1, 0, 0, 1, 0, 2, 1, 0]


@dataclass(frozen=True, kw_only=True)
class Remembering(Showing):
    """Like Dreamer, it writes back what it made of each step: here, 1 for a real goal and 2 for another."""

    def data(self):
        return replace(super().data(), rewrites_extras=True)

    def act(self, policy, carry, seen, key, deterministic):
        return *super().act(policy, carry, seen, key, deterministic)[:2], 0 * seen.reward

    def update(self, state, batch, key):
        state, _, _ = super().update(state, batch._replace(steps=batch.steps._replace(extras=())), key)
        made = 1.0 + (batch.steps.obs["desired_goal"][..., 0] >= 0)
        return state, Feedback(extras=made), {"highest": batch.steps.extras.max()}


@pytest.mark.parametrize("storage", [slow("device"), slow("host")])
def test_a_memory_of_a_relabelled_goal_is_not_written_back(storage):
    trainer = Trainer(Remembering(storage=storage), JaxTrail)
    assert trainer.train(120)["highest"] == 1
    check_shares(check_trail(batch_of(trainer)))


def trail_dataset(with_finals=True, reward=0.0):
    env, rows = Trail(), []
    for seed in range(12):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            next_obs, _, terminated, truncated, _ = env.step(0)
            rows.append((obs, 0, reward, bool(terminated), bool(truncated), next_obs))
            obs, ended = next_obs, terminated or truncated
    names = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"
    arrays = dict(zip(names, jax.tree.map(lambda *x: np.array(x), *rows), strict=True))
    return Dataset.from_arrays(**{name: x for name, x in arrays.items() if with_finals or name != "next_observations"})


@pytest.mark.parametrize(("env", "storage"), [(JaxTrail, "device"), slow(Trail, "host")])
def test_a_dataset_is_relabelled_alone_and_beside_replay(env, storage):
    trainer = Trainer(Showing(storage=storage), env, dataset=trail_dataset())
    for online in (True, False):
        trainer.train(60, online=online)
        distances = check_trail(steps := batch_of(trainer))
        check_shares(distances[:200]), check_shares(distances[200:])
        is_new = (steps.obs["desired_goal"][:, :200] != REAL_GOAL).all(axis=-1)
        assert np.array_equal(trainer.state.values, np.where(is_new, -np.inf, 0))


@pytest.mark.extended
def test_an_outcome_that_a_dataset_lacks_is_no_goal():
    trainer = Trainer(Showing(window=1), JaxTrail, dataset=trail_dataset(with_finals=False))
    trainer.train(1, online=False)
    steps = batch_of(trainer)
    (_, now, length), goal = steps.obs["observation"][0].T, steps.obs["desired_goal"][0, :, 1]
    assert ((goal == -1) | ((now < goal) & (goal < length))).all() and (goal > 0).any() and (now == length - 1).any()


@pytest.mark.extended
def test_members_of_a_stacked_sweep_each_relabel_their_own_steps():
    members = sweep(Showing(), JaxTrail, seeds=[0, 1], total_timesteps=120, progress=False)
    first, second = (batch_of(member.trainer) for member in members)
    check_shares(check_trail(first)), check_shares(check_trail(second))
    assert not set(first.obs["observation"][..., 0].ravel()) & set(second.obs["observation"][..., 0].ravel())


@pytest.mark.extended
def test_steps_from_ray_actors_are_relabelled():
    with Trainer(Showing(), Trail, n_workers=1) as trainer:
        trainer.train(240)
        check_shares(check_trail(batch_of(trainer)))


def test_rewards_are_relabelled_raw_and_the_scales_cover_the_new_goals_and_rewards():
    """Every real reward is 0 and every real goal the same, so neither has a spread of its own."""
    trainer = Trainer(Showing(normalize_obs=True, normalize_reward=True), JaxTrail)
    trainer.train(120)
    steps = batch_of(trainer)
    assert trainer.reward_scale == PRIZE and set(steps.reward.ravel()) == {0, 1}
    assert np.array_equal(steps.reward == 1, (steps.next_obs["achieved_goal"] == steps.obs["desired_goal"]).all(-1))


@pytest.mark.extended
def test_a_datasets_statistics_of_goals_are_pooled_too():
    trainer = Trainer(Showing(normalize_obs=True, clip_reward=True), JaxTrail, dataset=trail_dataset())
    trainer.train(1, online=False)
    steps = batch_of(trainer)
    is_met = (steps.next_obs["achieved_goal"] == steps.obs["desired_goal"]).all(-1)
    assert is_met.any() and np.array_equal(steps.reward, is_met)


def line_batch(env, steps=120, **keys):
    trainer = Trainer(Showing(**{"window": 1, "capacity": 300} | keys), env)
    trainer.train(steps)
    found = jax.tree.map(lambda x: x[0].squeeze(), batch_of(trainer))
    return found, np.abs(found.next_obs["achieved_goal"] - found.obs["desired_goal"])


class Costly(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        """It takes one step at a time."""
        return -float(abs(achieved_goal.item() - desired_goal.item()) > 0.1) - info["effort"]


class JaxCostly(JaxTrail):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info["time"]

    def step(self, key, state, action):
        state, obs, reward, *flags = super().step(key, state, action)
        return state, obs, reward - state[1], *flags, {"time": state[1]}


@pytest.mark.extended
def test_a_jax_envs_info_may_add_a_term_too():
    trainer = Trainer(Showing(), JaxCostly)
    trainer.train(60)
    steps = batch_of(trainer)
    assert check_trail(steps._replace(reward=steps.reward + steps.next_obs["observation"][..., 1])).max() >= 2


def test_a_term_from_info_stays_with_its_step():
    steps, distance = line_batch(Costly)
    assert steps.reward == pytest.approx(-1.0 * (distance > 0.1) - steps.action**2, abs=1e-6)
    assert (distance == 0).any() and not steps.terminated.any()


class Parking(Line):
    """As in highway-env, success and a crash both end it, and `compute_reward` knows nothing of a crash."""

    goal = 0.8

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal)[..., 0]

    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        crashed = self.place[0] < -1
        return obs, reward - 5 * crashed, bool(crashed or reward > -0.25), truncated, info


def test_real_steps_show_that_a_met_goal_ends_the_episode_and_a_crash_keeps_its_penalty():
    steps, distance = line_batch(Parking, 300)
    crashed, is_new = steps.next_obs["achieved_goal"] < -1, steps.obs["desired_goal"] != np.float32(0.8)
    assert steps.reward == pytest.approx(-distance - 5 * crashed, abs=1e-6)
    assert crashed.any() and steps.terminated[crashed | (distance < 0.2)].all() and (is_new & (distance < 0.2)).any()
    assert not steps.terminated[~crashed & (distance > 0.25)].any()


@pytest.mark.extended
def test_a_goal_that_real_steps_meet_and_go_on_from_ends_nothing():
    steps, distance = line_batch(type("Near", (Line,), {"goal": 0.3}))
    assert (distance == 0).any() and not steps.terminated.any()


@pytest.mark.extended
def test_goals_far_from_zero_keep_their_digits():
    far = type("Far", (Line,), {"start": 1e9, "goal": 1e9 + 50})
    steps, distance = line_batch(far, normalize_obs=True)
    assert (steps.reward[distance < 1e-5] == 0).all() and (steps.reward[distance > 0.01] == -1).all()
    assert 0.2 < (steps.reward == 0).mean() < 0.6


class Dial(Line):
    """Its goals are choices, counted from 5, and a mask in its info rules out the action that would break it."""

    observation_space, action_space = goal_space(spaces.Discrete(20, start=5)), spaces.Discrete(2)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return np.where(achieved_goal == desired_goal, desired_goal, 0)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {"action_mask": np.int8([1, 0])}

    def step(self, action):
        assert action == 0
        self.time += 1
        return self.observe(), 0.0, False, self.time == 8, {"action_mask": np.int8([1, 0])}

    def observe(self):
        return {"observation": 5, "achieved_goal": 5 + self.time, "desired_goal": 24}


@pytest.mark.extended
def test_goals_may_be_choices_beside_an_action_mask():
    trainer = Trainer(Showing(), Dial)
    trainer.train(60)
    steps = batch_of(trainer)
    achieved, desired = (steps.next_obs["observation"][key] for key in ("achieved_goal", "desired_goal"))
    assert steps.reward.any() and np.array_equal(steps.reward, np.where(achieved == desired, desired + 5, 0))


class Edge(Line):
    """Every other step ends just outside the tolerance, which in float32 is on it."""

    goal = 0.0

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.abs(achieved_goal - desired_goal)[..., 0] > 0.5)

    def step(self, action):
        self.place = np.array([0.5 + 1e-12 if self.time % 2 else 3.0])
        return super().step(0 * action)


@pytest.mark.extended
def test_rounding_at_the_edge_of_the_tolerance_is_no_fault():
    steps, _ = line_batch(Edge)
    assert (steps.reward[steps.obs["desired_goal"] == 0] == -1).all()


def line_with(**attributes):
    return type("Variant", (Line,), attributes)


class Moving(Line):
    def observe(self):
        return super().observe() | {"desired_goal": np.array([50.0 + self.time])}


class Relative(Line):
    def reset(self, *, seed=None, options=None):
        self.goal += 1
        return super().reset(seed=seed)

    def observe(self):
        return super().observe() | {"observation": self.goal - self.place}


def halved(obs):
    return {key: x / 2 for key, x in obs.items()}


UNFIT = {
    "no Dict with the entries": "Pendulum-v1",
    "no method compute_reward": line_with(compute_reward=None, step=lambda x, _: (x.observe(), 0, False, True, {})),
    "reward was -2 where compute_reward gives -1": lambda: wrappers.TransformReward(Line(), lambda r: 2 * r),
    "TransformReward changes the rewards": lambda: wrappers.TransformReward(Line(), lambda r: r or 10),
    "where compute_reward gives": lambda: wrappers.TransformObservation(Parking(), halved, None),
    "frame_stack or a wrapper": lambda: wrappers.FrameStackObservation(Line(), 2),
    "whatever the desired_goal": line_with(compute_reward=lambda env, achieved, *_: -abs(achieved[..., 0] - env.goal)),
    "not just a term": line_with(compute_reward=lambda _, a, b, info: -abs(a - b)[..., 0] * info["effort"]),
    "although compute_terminated says": line_with(compute_terminated=lambda *_: True),
    "failed on one step's goals and info, with ZeroDivisionError": line_with(compute_terminated=lambda *_: 1 / 0),
    "changes in most of its steps": Moving,
    "'observation' holds the desired_goal too": Relative,
    "arrays of one kind": line_with(
        observation_space=spaces.Dict(achieved_goal=spaces.Box(0, 1, (1,)), desired_goal=spaces.Box(0, 1, (2,)))
    ),
}


@pytest.mark.parametrize("cause", UNFIT)
def test_what_cannot_be_relabelled_rightly_is_refused_before_a_folder_is_made(cause, tmp_path):
    with pytest.raises(EnvError, match=f"{cause}.*set hindsight_goals=0"):
        Trainer("sac", UNFIT[cause], {"hindsight_goals": 4}, log_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_it_is_on_by_default_in_goal_envs_only():
    def goals(env, name="sac", **config):
        source = EnvSource(env)
        return configured_for(name, config, source, True, None).sized_for(source.spec).hindsight_goals

    vector = gymnasium.vector.SyncVectorEnv([Line] * 2)
    assert [goals(Line), goals(vector), goals(JaxTrail, "dqn"), goals(Line, "dreamer")] == [4] * 4
    assert goals("Pendulum-v1") == goals("Pendulum-v1", "dreamer") == goals(Line, hindsight_goals=0) == 0
    with pytest.warns(UserWarning, match="real goals alone.*changes in most of its steps"):
        assert goals(Moving) == 0
    with pytest.warns(UserWarning, match="real goals alone.*action_repeat=1"):
        assert goals(Line, "dreamer", action_repeat=2) == 0
    for env in (Line, Steered):
        with pytest.raises(EnvError, match="frame_stack or a wrapper"):
            Trainer("sac", env, {"frame_stack": 2, "hindsight_goals": 4})
    with pytest.raises(InvalidHyperparameter, match="Give the dataset's env too"):
        Trainer("dqn", config={"hindsight_goals": 4}, dataset=trail_dataset())


class Late(Line):
    """It goes wrong only after more episodes than are played to check it."""

    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return super().reset(seed=seed)

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + (self.episodes > 25), *rest


class Raising(Line):
    def compute_reward(self, achieved_goal, desired_goal, info):
        if len(achieved_goal) == 800:
            raise RuntimeError("too many")
        return super().compute_reward(achieved_goal, desired_goal, info)


@pytest.mark.parametrize(("env", "cause"), [slow(Late, "do not explain"), (Raising, "RuntimeError: too many")])
def test_a_fault_in_training_stops_the_run_which_is_saved(env, cause, tmp_path):
    trainer = Trainer(Showing(n_envs=1, window=1), env, log_dir=tmp_path)
    with pytest.raises(EnvError, match=cause):
        trainer.train(400)
    assert Trainer.from_checkpoint(tmp_path, env, Showing).num_timesteps == trainer.num_timesteps < 220


@pytest.mark.extended
def test_a_dataset_with_other_rewards_is_refused():
    with pytest.raises(EnvError, match="from the env or the dataset"):
        Trainer(Showing(), JaxTrail, dataset=trail_dataset(reward=-1.0)).train(5, online=False)


class Steered(JaxTrail):
    action_space = spaces.Box(-1, 1, (1,))


REPLAY_ALGORITHMS = [name for name, cls in ALGORITHMS.items() if issubclass(cls, OffPolicy) and not cls.multi_agent]


@pytest.mark.parametrize(
    "name", [slow(x) if x == "calql" else pytest.param(x, marks=pytest.mark.convergence) for x in REPLAY_ALGORITHMS]
)
def test_every_replay_algorithm_learns_from_relabelled_goals(name):
    config = TINY_REPLAY | {"n_steps": 2} | ({"size": "tiny", "horizon": 2} if name == "dreamer" else {})
    data = None
    if ALGORITHMS[name].needs_dataset:
        plain, config = trail_dataset(), config | {"hindsight_goals": 4}
        flags = {"terminals": plain.terminated, "timeouts": plain.truncated, "rewards": plain.rewards}
        data = Dataset.from_arrays(observations=plain.observations, actions=np.zeros((len(plain), 1)), **flags)
    trainer = Trainer(name, JaxTrail if name == "dqn" else Steered, config, dataset=data)
    assert trainer.train(80)["hindsight_share"] > 0 and np.isfinite(weights(trainer)).all()


@pytest.mark.extended
def test_the_command_line_records_it_and_resumes(canter, in_tmp_path):
    (in_tmp_path / "line.py").write_text("from tests.goal_envs import Line")
    canter("train", "sac", "line.py:Line", "--steps", "24", "--set", "learning_starts=8", "--out", "run")
    canter("resume", "run", "--env", "line.py:Line", "--steps", "8")
    last = [json.loads(row) for row in (in_tmp_path / "run/metrics.jsonl").read_text().splitlines() if "share" in row][
        -1
    ]
    assert last["step"] == 32 and last["hindsight_share"] == pytest.approx(0.8, abs=0.15)
