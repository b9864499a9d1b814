import jax.numpy as jnp
import numpy as np
import pytest
import torch

from canter import DimensionMismatch, InvalidHyperparameter, NStepBuffer, UniformReplayBuffer

frameworks = pytest.mark.parametrize("array", [np.asarray, torch.as_tensor, jnp.asarray], ids=["numpy", "torch", "jax"])


@frameworks
@pytest.mark.parametrize(
    ("ending", "target", "discount", "next_obs"),
    [(None, 5, 0.125, 3), ("terminated", 2, 0.25, 2), ("truncated", 6, 0.25, 2)],
)
def test_targets_at_episode_ends(new_handle, array, ending, target, discount, next_obs):
    steps, complete = NStepBuffer(3, gamma=0.5), []
    for t, reward in enumerate([1.0, 2.0, 4.0]):
        flags = {name: array(t == 1 and name == ending) for name in ("terminated", "truncated")}
        complete += steps.push(array([t]), array(t), array(reward), array([t + 1]), **flags)
    assert type(complete[0].obs) is type(array([0]))
    buffer = UniformReplayBuffer(1, 1, (), handle=new_handle())
    buffer.push_transition(complete[0])
    batch = buffer.sample(1)
    assert (batch.reward + batch.discount * 16 * ~batch.terminated).item() == target
    assert (batch.obs.item(), batch.next_obs.item(), batch.discount.item()) == (0, next_obs, discount)
    assert batch.truncated.item() == (ending == "truncated")


@frameworks
def test_envs_are_never_mixed(array):
    steps, obs = NStepBuffer(2, gamma=1, n_envs=2), array([[0], [1]])
    complete = [t for _ in range(5) for t in steps.push(obs, obs, array([1, 100]), obs, array([0, 0]))]
    assert [(int(t.obs[0]), float(t.reward)) for t in complete] == [(0, 2), (1, 200)] * 4


@pytest.mark.parametrize("n", [1, 2, 5])
def test_every_step_comes_out_once_as_a_plain_loop_sums_it(n):
    rng = np.random.default_rng(n)
    rewards, (terminated, truncated) = rng.normal(size=(40, 3)), rng.random((2, 40, 3)) < 0.12
    steps, complete = NStepBuffer(n, gamma=0.9, n_envs=3), []
    for t in range(40):
        obs, next_obs = ({"time": np.full(3, time), "env": (np.arange(3),)} for time in (t, t + 1))
        complete += steps.push(obs, np.zeros(3), rewards[t], next_obs, terminated[t], truncated[t])
    complete += steps.flush()
    assert len(steps) == 0 and steps.flush() == []
    assert sorted((t.obs["time"], t.obs["env"][0]) for t in complete) == list(np.ndindex(40, 3))
    for found in complete:
        start, (env,), total = found.obs["time"], found.obs["env"], 0.0
        for last in range(start, min(start + n, 40)):
            total += 0.9 ** (last - start) * rewards[last, env]
            if terminated[last, env] or truncated[last, env]:
                break
        assert (found.reward, found.discount) == pytest.approx((total, 0.9 ** (last + 1 - start)))
        ends = (last + 1, terminated[last, env], truncated[last, env])
        assert (found.next_obs["time"], found.terminated, found.truncated) == ends


@pytest.mark.parametrize("array", [np.asarray, torch.as_tensor])
def test_an_array_edited_in_place_is_copied(array):
    steps, obs = NStepBuffer(2), array([0.0])
    steps.push(obs, 0, 1, obs + 1, False)
    obs += 1
    assert steps.push(obs, 0, 1, obs + 1, False)[0].obs.tolist() == [0]


@pytest.mark.parametrize("name", ["obs", "action", "reward", "next_obs", "terminated", "truncated"])
def test_a_wrong_shape_is_refused_and_changes_nothing(name):
    steps = NStepBuffer(3, n_envs=2)
    fields = dict.fromkeys(["obs", "action", "reward", "next_obs", "terminated", "truncated"], np.zeros(2))
    with pytest.raises(DimensionMismatch, match=f"^{name} has shape"):
        steps.push(**fields | {name: np.zeros(3) if name in ("obs", "action") else np.zeros((2, 1))})
    assert len(steps) == 0


def test_state_holds_the_pending_steps():
    saved, loaded = NStepBuffer(3, gamma=0.5), NStepBuffer(3, gamma=0.5)
    saved.push([0], 0, 1, [1], False)
    saved.push([1], 0, 2, [2], False)
    state = saved.state_dict()
    saved.flush()
    loaded.load_state_dict(state)
    assert [t.reward for t in loaded.push([2], 0, 4, [3], False)] == [3]
    for other in (NStepBuffer(2), NStepBuffer(3, n_envs=2)):
        with pytest.raises(DimensionMismatch, match="pending steps"):
            other.load_state_dict(state)


@pytest.mark.parametrize("options", [{"n": 0}, {"gamma": 2}, {"n_envs": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(InvalidHyperparameter, match=next(iter(options))):
        NStepBuffer(**{"n": 3} | options)


@pytest.mark.parametrize(
    "bad", [{"reward": "x"}, {"reward": None}, {"reward": jnp.ones(())}, {"terminated": None}, {"truncated": {}}]
)
def test_a_refused_push_changes_nothing(bad):
    buffer = NStepBuffer(2, gamma=0.5)
    step = {"obs": [0], "action": 0, "reward": torch.ones(()), "next_obs": [1], "terminated": False}
    buffer.push(**step)
    with pytest.raises(InvalidHyperparameter):
        buffer.push(**step | bad)
    assert len(buffer) == 1 and [t.reward for t in buffer.push(**step)] == [1.5]


def test_rewards_and_flags_may_be_tuples():
    obs = np.zeros((2, 3))
    (done,) = NStepBuffer(2, n_envs=2).push(obs, [0, 1], (1.0, 2.0), obs, (False, True), (False, False))
    assert done.reward == 2 and done.terminated
