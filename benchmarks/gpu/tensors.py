"""CartPoles in PyTorch tensors, with ManiSkill's interface. No step reads a value on the host."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


class BaseEnv(gymnasium.Env):
    __module__ = "mani_skill.stand_in"  # Canter knows a simulator by the name and package of its class.
    single_observation_space = spaces.Box(-np.inf, np.inf, (4,))
    single_action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self.device = num_envs, torch.device(device)

    def starts(self) -> torch.Tensor:
        return 0.1 * torch.rand(self.num_envs, 4, device=self.device) - 0.05

    def reset(self, *, seed=None, options=None):
        self.state = self.starts()
        return self.state, {}

    def step(self, action):
        _, speed, angle, spin = self.state.unbind(1)
        push = (10 * action[:, 0] + 0.05 * spin**2 * angle.sin()) / 1.1
        turn = (9.8 * angle.sin() - push * angle.cos()) / (2 / 3 - angle.cos() ** 2 / 22)
        self.state = self.state + 0.02 * torch.stack([speed, push - turn * angle.cos() / 22, spin, turn], dim=1)
        fallen = (self.state[:, 0].abs() > 2.4) | (self.state[:, 2].abs() > 0.21)
        return self.state, torch.ones_like(speed), fallen, torch.zeros_like(fallen), {}


class CartPoles(gymnasium.Wrapper):
    """It resets each env in the step that ends its episode, and gives the final observations."""

    def __init__(self, num_envs: int, device: str) -> None:
        super().__init__(BaseEnv(num_envs, device))
        self.auto_reset, self._max_episode_steps = True, 500
        self._ages = torch.zeros(num_envs, dtype=torch.long, device=device)

    def reset(self, *, seed=None, options=None):
        self._ages.zero_()
        return self.env.reset()

    def step(self, action):
        final, rewards, fallen, _, _ = self.env.step(action)
        is_late = self._ages + 1 >= self._max_episode_steps
        self._ages = torch.where(ended := fallen | is_late, 0, self._ages + 1)
        self.env.state = torch.where(ended[:, None], self.env.starts(), final)
        return self.env.state, rewards, fallen, is_late, {"final_observation": final}
