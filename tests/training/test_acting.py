from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from canter import DimensionMismatch, EnvError, InvalidHyperparameter, NonFiniteError, Trainer
from canter.algorithms import Algorithm, Feedback, Rollouts
from canter.envs import JaxEnv
from canter.envs.jax_batch import HostedJaxEnvs
from canter.inference.compiled_playing import CompiledGames
from tests.probe_envs import NUMBER, AnySpaces, Spoiling
from tests.support import Recorder

PAIR = spaces.Box(-np.inf, np.inf, (2,))


@dataclass(frozen=True, kw_only=True)
class Divider(Algorithm):
    """Acts with the first number that it sees over the second, times a weight that each update doubles."""

    def data(self):
        return Rollouts(1)

    def init(self, key, spec):
        return Weight(jnp.ones((), jnp.int32 if spec.action_kind == "discrete" else jnp.float32))

    def act(self, policy, carry, seen, key, deterministic):
        action = (jnp.divide(seen.obs[:, 0], seen.obs[:, 1]) * policy).astype(policy.dtype)
        return action if policy.dtype == jnp.int32 else action[:, None], carry, ()

    def update(self, state, batch, key):
        return Weight(state.policy * 2), Feedback(), {}


class Weight(NamedTuple):
    policy: jax.Array


def divider(action_space):
    return Trainer(Divider(), lambda: AnySpaces(PAIR, action_space))


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (spaces.Discrete(9, start=-3), [-3, -2, 1]),
        (spaces.Box(0, 8, (1,)), [[5], [8], [8]]),
        (spaces.Box(0, 8, (1,), np.float64), [[5], [8], [8]]),
    ],
)
def test_every_call_gives_an_action_of_its_own_from_the_current_weights(space, expected):
    trainer = divider(space)
    policy, batch = trainer.policy(), np.array([[1.0, 4], [1, 1], [4, 1]])
    for act in (policy.act, trainer.predict):
        actions = [act(obs) for obs in (*batch, *batch.astype(np.float32), *batch.tolist())]
        assert np.array(actions).tolist() == expected * 3 and act(batch).tolist() == expected
        assert all(x.dtype == space.dtype and (x.ndim == 0 or x.flags.writeable) for x in actions)
    trainer.train(2)
    assert trainer.predict(batch[0]).tolist() == expected[1] and policy.act(batch[0]).tolist() == expected[0]


def test_a_policy_in_use_keeps_its_checks():
    trainer = divider(spaces.Box(-1, 1, (1,)))
    policy, good = trainer.policy(), np.array([1.0, 2])
    for act in (policy.act, trainer.predict):
        assert [act(good).item() for _ in range(3)] == [0.5] * 3
        for bad, message in (([np.nan, 1], "observation"), ([1, np.inf], "observation"), ([1.0, 0], "action")):
            with pytest.raises(NonFiniteError, match=message):
                act(np.array(bad))
        with pytest.raises(NonFiniteError, match="observation"), pytest.warns(RuntimeWarning):
            act(np.array([1, 1e300]))
        with pytest.raises(DimensionMismatch, match="obs has shape"):
            act(np.ones(1))
        with pytest.raises(InvalidHyperparameter, match="gave no mask"):
            act(good, action_mask=[1])
        assert act(good) == 0.5
    with pytest.raises(DimensionMismatch, match="reward has shape"):
        policy.act(good, np.zeros(2))


def test_a_refused_observation_does_not_start_the_episode():
    @dataclass(frozen=True, kw_only=True)
    class TellsFirst(Recorder):
        def act(self, policy, carry, seen, key, deterministic):
            return seen.first.astype(jnp.int32), *super().act(policy, carry, seen, key, deterministic)[1:]

    policy = Trainer(TellsFirst(), Spoiling("reward", 0)).policy()
    with pytest.raises(NonFiniteError):
        policy.act([np.nan])
    assert [policy.act([0.0]), policy.act([0.0])] == [1, 0]


def test_a_remembered_observation_is_not_overwritten_by_the_next():
    @dataclass(frozen=True, kw_only=True)
    class Echo(Divider):
        def initial_carry(self, spec, n_envs):
            return jnp.zeros((n_envs, 2))

        def act(self, policy, carry, seen, key, deterministic):
            return carry, seen.obs, ()

    trainer = Trainer(Echo(), lambda: AnySpaces(PAIR, PAIR))
    first, second = trainer.policy(), trainer.policy()
    actions = [policy.act([x, -x]).tolist() for x, policy in enumerate([first, second] * 2, start=1)]
    assert actions == [[0, 0], [0, 0], [1, -1], [2, -2]]


@pytest.mark.parametrize("form", [np.array, list])
def test_threads_predict_at_once(form):
    trainer = divider(spaces.Box(-np.inf, np.inf, (1,)))
    with ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(lambda i: trainer.predict(form([i, 1.0])), range(1000)))
    assert np.ravel(actions).tolist() == list(range(1000))


class Lottery(JaxEnv):
    """Episodes of random lengths, whose rewards depend on the action, and would lose digits in a float32 sum."""

    observation_space, action_space = NUMBER, spaces.Discrete(2, start=3)

    def reset(self, key):
        return jax.random.randint(key, (), 2, 80), jnp.zeros(1)

    def step(self, key, left, action):
        reward = jnp.where(left % 2 == 0, 2.0**20, jax.random.uniform(key)) * (action - 2)
        return left - 1, jnp.full(1, 0.25), reward, left == 1, False


@pytest.mark.parametrize("max_steps", [None, 40])
@pytest.mark.filterwarnings("ignore:Evaluation cut off")
def test_a_jax_env_is_evaluated_compiled_as_a_plain_loop_would(max_steps, monkeypatch):
    trainer, envs = Trainer(Recorder(), Lottery()), HostedJaxEnvs(Lottery(), 16)
    returns, lengths, n_cut_off = [], [], 0
    for seed, n in ((7, 16), (23, 3)):
        envs.reset_all(seed)
        steps = [envs.step(np.full(16, 3 if t <= 10 else 4)) for t in range(max_steps or 80)]
        for i in range(n):
            ends = [t + 1 for t, step in enumerate(steps) if step.dones[i]]
            lengths.append(min(ends, default=max_steps))
            returns.append(np.cumsum([float(step.rewards[i]) for step in steps[: lengths[-1]]])[-1])
            n_cut_off += not ends
    monkeypatch.delattr(HostedJaxEnvs, "step")
    expected = [np.mean(returns), np.std(returns), min(returns), max(returns), np.mean(lengths), 19, n_cut_off]
    assert list(trainer.evaluate(19, 7, max_steps=max_steps).values()) == expected


def test_sampled_episodes_are_those_played_from_the_host_and_compile_once(monkeypatch):
    trainer = Trainer(Recorder(), Lottery())
    with monkeypatch.context() as patch:
        patch.setattr(CompiledGames, "player", lambda *_: None)
        expected = trainer.evaluate(35, deterministic=False)
    monkeypatch.delattr(HostedJaxEnvs, "step")
    assert trainer.evaluate(35, deterministic=False) == expected
    monkeypatch.delattr(jax.stages.Lowered, "compile")
    for env in (None, Lottery()):
        assert trainer.evaluate(35, deterministic=False, env=env) == expected


class BadFlag(Spoiling):
    def step(self, key, count, action):
        return count + 1, jnp.zeros(1), 0.0, jnp.where(count + 1 == self.at, 2, 0), False


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (Spoiling("reward", 40), NonFiniteError, "A reward was NaN or infinite at step 40 of"),
        (Spoiling("observation", 40), NonFiniteError, "observation given to the policy"),
        (BadFlag("", 40), EnvError, "Env 0 failed in step: terminated must be .* got 2. This was at step 40 of"),
    ],
)
def test_a_bad_value_in_a_compiled_evaluation_is_named(env, error, message):
    with pytest.raises(error, match=message):
        Trainer(Recorder(), env).evaluate(2, max_steps=50)


def test_a_compiled_evaluation_reports_between_its_calls(monkeypatch, capsys):
    monkeypatch.setattr("canter.inference.evaluation.MAX_STEPS", 3000)
    monkeypatch.setattr("canter.runs.progress._SECONDS_BETWEEN_LINES", 0)
    monkeypatch.delattr(HostedJaxEnvs, "step")
    with pytest.warns(UserWarning, match="max_steps=3,000"):
        result = Trainer(Recorder(), Spoiling("observation", 0), progress=True).evaluate(20)
    assert (result.mean_reward, result.n_episodes, result.n_cut_off) == (3000, 16, 16)
    assert capsys.readouterr().err.count("Evaluating episode 1 of 20") >= 3


def test_an_env_that_calls_python_takes_each_step_once():
    class Calling(Spoiling):
        def step(self, key, count, action):
            jax.debug.callback(lambda x: calls.append(int(x)), count)
            return super().step(key, count, action)

    calls = []
    with pytest.raises(NonFiniteError):
        Trainer(Recorder(), Calling("reward", 3)).evaluate(1)
    jax.effects_barrier()
    assert calls == [0, 1, 2]


def test_a_deterministic_policy_is_found_to_read_only_its_observation():
    trainer = Trainer("ppo", "CartPole-v1", progress=False)
    step = trainer.policy()._inference.step(True, 1)
    assert step.reads_only_obs and not step.reads_reward
