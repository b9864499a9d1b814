"""Small envs for teams, in JAX and as PettingZoo's."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.envs import JaxEnv
from canter.team import Team
from tests.probe_envs import NUMBER

try:
    from pettingzoo import ParallelEnv
except ModuleNotFoundError:  # The GPU tests need only the JAX envs here, and run without extras.
    ParallelEnv = object


class JaxTeam(JaxEnv):
    def __init__(self, own_space, action_space, state_space=None):
        self.team = Team(("a", "b"), (own_space,) * 2, (action_space,) * 2, state_space)
        self.observation_space, self.action_space = self.team.observation_space, self.team.action_space

    def joint(self, rows, reward=0.0, state=None):
        present = np.ones(2, np.int8)
        obs = {"agents": rows, "rewards": jnp.full(2, reward), "active": present, "alive": present}
        obs |= {"action_mask": np.ones(sum(map(sum, self.team.choices)), np.int8)} if any(self.team.choices) else {}
        return obs | ({} if state is None else {"state": state})


class Twice(JaxTeam):
    """Two agents that see one probe env alike. It moves as the first acts, and pays the mean of what each would get."""

    def __init__(self, env):
        super().__init__(env.observation_space, env.action_space)
        self.env, self.max_episode_steps = env, env.max_episode_steps

    def reset(self, key):
        state, obs = self.env.reset(key)
        return state, self.joint(jnp.stack([obs, obs]))

    def step(self, key, state, action):
        (after, obs, first, *flags), (_, _, second, *_) = (self.env.step(key, state, own) for own in action)
        reward = (first + second) / 2
        return after, self.joint(jnp.stack([obs, obs]), reward), reward, *flags


class HiddenBit(JaxTeam):
    """One step, which pays a bit that only the global state shows."""

    def __init__(self):
        super().__init__(NUMBER, spaces.Discrete(2), NUMBER)

    def reset(self, key):
        bit = jax.random.bernoulli(key).astype(jnp.float32)
        return bit, self.joint(jnp.ones((2, 1)), state=bit[None])

    def step(self, key, bit, action):
        return bit, self.joint(jnp.ones((2, 1)), bit, bit[None]), bit, True, False


class TwoStepGame(JaxTeam):
    """The first agent's first action picks a game: one that pays 7, or one that pays [[0, 1], [1, 8]]."""

    def __init__(self):
        super().__init__(spaces.Box(0, 1, (3,)), spaces.Discrete(2), spaces.Box(0, 1, (3,)))

    def reset(self, key):
        return 0, self._shown(0, 0.0)

    def step(self, key, stage, action):
        reward = jnp.array([0.0, 7.0, 0.0]).at[2].set(jnp.array([[0.0, 1], [1, 8]])[action])[stage]
        return 1 + action[0], self._shown(1 + action[0], reward), reward, stage > 0, False

    def _shown(self, stage, reward):
        state = jax.nn.one_hot(stage, 3)
        return self.joint(jnp.stack([state, state]), reward, state)


UNLIKE_ACTIONS = {
    "discrete": [spaces.Discrete(3, start=5), spaces.Discrete(2), spaces.Discrete(4)],
    "mixed": [
        spaces.Discrete(3, start=5),
        spaces.Box(1, 4, (2,)),
        spaces.Dict(a=spaces.MultiDiscrete([2, 4]), b=NUMBER),
    ],
}


class ComeAndGo(ParallelEnv):
    """Four steps. "early" terminates after the second, and "late" joins then; the rest are cut off at the end.

    Each observes the time in a space of its own, and is paid its place in the list. It raises on any wrong action.
    """

    metadata = {"name": "come_and_go"}  # noqa: RUF012
    possible_agents = ("steady", "early", "late")

    def __init__(self, kind="discrete", mask_in_info=False):
        self.mask_in_info, self.steps = mask_in_info, 0
        masked = spaces.Dict(observation=spaces.Box(0, 9, (2,), np.float64), action_mask=spaces.MultiBinary(3))
        seen = [masked["observation"] if mask_in_info else masked, spaces.Box(0, 9, (1,)), spaces.Discrete(5)]
        self.observation_spaces = dict(zip(self.possible_agents, seen, strict=True))
        self.action_spaces = dict(zip(self.possible_agents, UNLIKE_ACTIONS[kind], strict=True))

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["steady", "early"]
        return self._shown(self.agents)

    def step(self, actions):
        assert list(actions) == self.agents and self.mask[actions["steady"] - 5], actions
        assert all(self.action_spaces[name].contains(action) for name, action in actions.items()), actions
        self.time, self.steps, acted = self.time + 1, self.steps + 1, self.agents
        self.agents = {2: ["steady", "late"], 4: []}.get(self.time, acted)
        obs, infos = self._shown({*acted, *self.agents})
        rewards = {name: 1 + self.possible_agents.index(name) for name in acted}
        terminations = {name: name == "early" and self.time == 2 for name in obs}
        return obs, rewards, terminations, dict.fromkeys(obs, self.time == 4), infos

    def _shown(self, names):
        self.mask, time = np.roll(np.int8([1, 0, 0]), self.time), np.full(2, float(self.time))
        steady = time if self.mask_in_info else {"observation": time, "action_mask": self.mask}
        obs = {"steady": steady, "early": time[:1], "late": self.time}
        infos = {name: {"action_mask": self.mask} if self.mask_in_info and name == "steady" else {} for name in names}
        return {name: obs[name] for name in names}, infos
