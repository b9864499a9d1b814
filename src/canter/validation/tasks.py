"""What each algorithm must reach to count as validated."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from canter.envs.builtin.simple_spread import SPREAD_ID
from canter.envs.no_velocity import NO_VELOCITY_ID
from canter.validation.maze import DISCRETE_MAZE_ID, MAZE_ID
from canter.validation.obstacle import OBSTACLE_ID

SHARE_OF_DATA = 0.9
PERFECT, SEARCH = "perfect play", "a search of two moves"


class Ablation(NamedTuple):
    """The algorithm with its defining part off: by `config`, or as another `algorithm`. It must miss the score.

    It trains for the task's steps, unless it has its own.
    """

    label: str
    config: Mapping[str, Any] = {}
    algorithm: str | None = None
    steps: int | None = None


class Task(NamedTuple):
    """A validation task: the algorithm's defaults train for `steps` in `env`, and must reach `score`.

    Attributes:
        score: The mean return to reach. None is `SHARE_OF_DATA` of the dataset's mean return.
        raw: Whether the env is put in awkward units.
        shrunk: Config keys that make the networks smaller, where the defaults would take too long on a CPU.
        online_steps: The env steps for which an offline run then continues online. Its return must rise, and never dip.
        beside: Other algorithms that continue online in the same way, for comparison.
        n_workers: The number of Ray actors.
        sensors: The entries of the observation that a student reads.
        teacher_steps: The steps for which its teacher, `ppo`, trains on the whole observation.
        opponent: The scripted opponent against which a game is scored, in percent.
    """

    env: str
    score: float | None
    steps: int = 0
    episodes: int = 20
    raw: bool = False
    ablation: Ablation | None = None
    shrunk: Mapping[str, Any] = {}
    dataset: str | None = None
    online_steps: int = 0
    beside: tuple[str, ...] = ()
    seeds: int = 5
    n_workers: int = 0
    sensors: tuple[int, ...] = ()
    teacher_steps: int = 0
    opponent: str | None = None

    @property
    def title(self) -> str:
        return "raw " * self.raw + self.env + f" ({self.dataset})" * bool(self.dataset)

    @property
    def roles(self) -> dict[str, Any]:
        """The config keys that say who sees what."""
        return {"actor_obs": ["sensors"], "teacher_obs": "state"} if self.sensors else {}

    def against(self, label: str, algorithm: str | None = None, **config: Any) -> "Task":
        return self._replace(ablation=Ablation(label, config, algorithm))

    def against_cloning(self) -> "Task":
        return self._replace(ablation=Ablation("bc", algorithm="bc", steps=5000))

    def sized(self, steps: int, **shrunk: Any) -> "Task":
        return self._replace(steps=steps, shrunk=shrunk)


# Gymnasium's reward thresholds. Where start states vary widely, 100 episodes are played.
CARTPOLE = Task("CartPole-v1", 475, 100_000, raw=True)
LONG_CARTPOLE = CARTPOLE._replace(steps=500_000)
CARTPOLE_NO_VELOCITY = Task(NO_VELOCITY_ID, 475, 300_000)
ACROBOT = Task("Acrobot-v1", -100, 500_000)
MOUNTAIN_CAR = Task("MountainCar-v0", -110, 1_000_000, episodes=100)
SPARSE_CAR = Task("MountainCarContinuous-v0", 90, 50_000)
LUNAR_LANDER = Task("LunarLander-v3", 200, 1_000_000, episodes=100)
INVERTED_PENDULUM = Task("InvertedPendulum-v5", 950, 500_000)
# A little under RL Zoo's tuned results, or for 100,000 steps and fewer, those of the papers.
PENDULUM = Task("Pendulum-v1", -200, 20_000, episodes=100, raw=True)
HALF_CHEETAH = Task("HalfCheetah-v5", 4500, 100_000)
HOPPER = Task("Hopper-v5", 2400, 1_000_000)
SWINGUP = Task("dm_control/cartpole-swingup-v0", 500, 100_000, seeds=3)
# What sending each agent to the landmark of its own number gets.
SIMPLE_SPREAD = Task(SPREAD_ID, -12.2, episodes=100)
NARROW, EXPERT = (Task("Hopper-v5", None, dataset=name) for name in ("narrow", "expert"))
MAZE, DISCRETE_MAZE = (
    Task(env, 80, episodes=100, raw=True, dataset="pieces").against_cloning() for env in (MAZE_ID, DISCRETE_MAZE_ID)
)
OBSTACLE = Task(OBSTACLE_ID, None, episodes=100, dataset="both ways").against_cloning()
IMITATION = Task("Pendulum-v1", -250, episodes=100, dataset="imitation")
MIXED, JOINED = (IMITATION._replace(dataset=name).against_cloning() for name in ("mixed", "imitation + random"))
TIC_TAC_TOE = Task("pgx/tic_tac_toe", 100, 2_000_000, episodes=1000, opponent=PERFECT)
CONNECT_FOUR = Task("pgx/connect_four", 51, 6_000_000, episodes=1000, opponent=SEARCH)  # Most games.
_SMALL = {"hidden_sizes": (64, 64)}
_SMALL_TRANSFORMER = {"embedding_size": 32, "n_layers": 1, "hidden_sizes": (32,)}

TASKS: dict[str, tuple[Task, ...]] = {
    "vpg": (
        LONG_CARTPOLE,
        ACROBOT.against("no baseline", critic_learning_rate=0),
        INVERTED_PENDULUM,
    ),
    "a2c": (LONG_CARTPOLE, ACROBOT.against("no critic", vf_coef=0), INVERTED_PENDULUM),
    "ppo": (
        CARTPOLE,
        PENDULUM._replace(steps=300_000).against("no clipping", clip_range=1e9),
        MOUNTAIN_CAR,
        SPARSE_CAR._replace(steps=300_000),
        LUNAR_LANDER._replace(score=240),
        HALF_CHEETAH._replace(score=5000, steps=1_000_000),
        HOPPER,
    ),
    "trpo": (
        CARTPOLE,
        PENDULUM._replace(steps=300_000).against("no trust region", target_kl=100),
        LUNAR_LANDER,
        HOPPER,
    ),
    "recurrent_ppo": (CARTPOLE, CARTPOLE_NO_VELOCITY.against("no memory", "ppo")),
    "dqn": (
        CARTPOLE,
        MOUNTAIN_CAR._replace(steps=200_000).against("no replay or target", buffer_size=128, target_update_interval=1),
        LUNAR_LANDER._replace(steps=200_000),
    ),
    "pqn": (CARTPOLE, ACROBOT, LUNAR_LANDER.against("one-step returns", q_lambda=0)),
    "ddpg": (PENDULUM.against("no target networks", tau=1), HALF_CHEETAH._replace(score=3000)),
    "td3": (
        PENDULUM.against("no delay or smoothing", tau=1, policy_delay=1, target_policy_noise=0),
        SPARSE_CAR,
        HALF_CHEETAH,
    ),
    "sac": (PENDULUM, SPARSE_CAR.against("temperature fixed at 1", ent_coef=1), HALF_CHEETAH),
    "crossq": (PENDULUM.against("no batch norm", "sac", tau=1), HALF_CHEETAH),
    "tqc": (PENDULUM, HALF_CHEETAH.against("no truncation", top_quantiles_to_drop_per_net=0)),
    "xqc": (
        PENDULUM,
        SPARSE_CAR,
        HALF_CHEETAH._replace(score=6000, steps=50_000),
        HOPPER._replace(score=1800, steps=50_000).against("plain SAC", "sac"),
    ),
    "mpo": (PENDULUM.against("no weighting", epsilon=1e-9), HALF_CHEETAH._replace(score=3000)),
    "awr": (CARTPOLE.against("no weighting", beta=1e6), ACROBOT, INVERTED_PENDULUM, NARROW.sized(10_000)),
    "impala": tuple(
        task._replace(n_workers=2)
        for task in (LONG_CARTPOLE, ACROBOT.against("no critic", vf_coef=0), INVERTED_PENDULUM)
    ),
    "dreamer": (CARTPOLE.against("one imagined step", horizon=1), SWINGUP),
    "mappo": (SIMPLE_SPREAD.sized(2_048_000).against("no critic", vf_coef=0),),
    "qmix": (SIMPLE_SPREAD.sized(2_000_000, lstm_hidden_size=16).against("no mixing", mixer="none"),),
    "self_play": (
        TIC_TAC_TOE._replace(ablation=Ablation("no credit across moves", {"gamma": 0}, steps=500_000)),
        CONNECT_FOUR,
    ),
    "distill": tuple(
        task._replace(steps=100_000, sensors=sensors, teacher_steps=steps).against("the teacher plays", teacher_share=1)
        for task, sensors, steps in ((CARTPOLE, (0, 2), 100_000), (PENDULUM, (0, 1), 300_000))
    ),
    "bc": (EXPERT.sized(5000).against("no fitting", learning_rate=0), IMITATION.sized(3000)),
    "diffusion": (OBSTACLE.sized(2000, channels=(16, 32, 32), hidden_sizes=(64,)),),
    "td3_bc": (NARROW.sized(10_000, **_SMALL).against("no cloning", alpha=1e9),),
    "iql": (NARROW.sized(20_000, **_SMALL), MAZE.sized(10_000, **_SMALL), DISCRETE_MAZE.sized(10_000, **_SMALL)),
    "cql": (
        NARROW.sized(8000, **_SMALL).against("no penalty", conservative_weight=0),
        MAZE.sized(8000, **_SMALL),
        DISCRETE_MAZE.sized(10_000, **_SMALL),
    ),
    "calql": (
        NARROW.sized(20_000, **_SMALL).against("no penalty", conservative_weight=0),
        MAZE.sized(8000, **_SMALL)._replace(online_steps=2500, beside=("cql",)),
    ),
    "dt": (MIXED.sized(2000, **_SMALL_TRANSFORMER), JOINED.sized(6000, **_SMALL_TRANSFORMER)),
    **dict.fromkeys(["rwdtp", "rcdtp"], (MIXED.sized(1), JOINED.sized(1))),
}
