"""What each algorithm must reach to count as validated."""

from typing import NamedTuple

from canter.envs.builtin.simple_spread import SPREAD_ID
from canter.envs.no_velocity import NO_VELOCITY_ID


class Task(NamedTuple):
    """`beside` names algorithms that are run on the same task, for comparison. `n_workers` are Ray actors."""

    env: str
    score: float
    episodes: int = 20
    dataset: str | None = None
    beside: tuple[str, ...] = ()
    seeds: int = 5
    n_workers: int = 0

    @property
    def title(self) -> str:
        return f"{self.env} ({self.dataset})" if self.dataset else self.env


# Gymnasium's reward thresholds.
CARTPOLE = Task("CartPole-v1", 475)
CARTPOLE_NO_VELOCITY = Task(NO_VELOCITY_ID, 475)
ACROBOT = Task("Acrobot-v1", -100)
INVERTED_PENDULUM = Task("InvertedPendulum-v5", 950)
# A little under RL Zoo's results. Start states vary widely, hence the episodes.
PENDULUM = Task("Pendulum-v1", -200, episodes=100)
# A little under CleanRL's PPO at a million steps.
HALF_CHEETAH = Task("HalfCheetah-v5", 1300)
HOPPER = Task("Hopper-v5", 2000)
# XuanCe's curves reach -11.5 with MAPPO and -12.9 with VDN, and random play gets -27.
SIMPLE_SPREAD = Task(SPREAD_ID, -18, episodes=100)
# The lowest of DreamerV3's published seeds at 100,000 steps.
CARTPOLE_BALANCE = Task("dm_control/cartpole-balance-v0", 750)
EXPERT, IMITATION, RANDOM, JOINED = (
    PENDULUM._replace(score=-250, dataset=name) for name in ("expert", "imitation", "random", "imitation + random")
)
# Cloning must fail on it, or it would show nothing that the others add.
MIXED = EXPERT._replace(dataset="mixed", beside=("bc",))

TASKS: dict[str, tuple[Task, ...]] = {
    "vpg": (CARTPOLE, INVERTED_PENDULUM),
    "a2c": (CARTPOLE, ACROBOT),
    "ppo": (CARTPOLE, ACROBOT, PENDULUM, HALF_CHEETAH, HOPPER),
    "trpo": (CARTPOLE, HOPPER),
    "recurrent_ppo": (CARTPOLE_NO_VELOCITY,),
    "dqn": (CARTPOLE, ACROBOT),
    "pqn": (CARTPOLE, ACROBOT),
    "ddpg": (PENDULUM,),
    "td3": (PENDULUM, INVERTED_PENDULUM),
    "sac": (PENDULUM, INVERTED_PENDULUM),
    "crossq": (PENDULUM, INVERTED_PENDULUM),
    "tqc": (PENDULUM, INVERTED_PENDULUM),
    "mpo": (PENDULUM, INVERTED_PENDULUM),
    "awr": (CARTPOLE, INVERTED_PENDULUM),
    "impala": (CARTPOLE._replace(n_workers=2), ACROBOT._replace(n_workers=2)),
    "dreamer": (CARTPOLE, CARTPOLE_BALANCE),
    **dict.fromkeys(["mappo", "qmix"], (SIMPLE_SPREAD,)),
    **dict.fromkeys(["bc", "diffusion"], (EXPERT, IMITATION)),
    **dict.fromkeys(["td3_bc", "iql", "cql", "calql"], (MIXED, RANDOM)),
    **dict.fromkeys(["dt", "rwdtp", "rcdtp"], (MIXED, JOINED)),
}
