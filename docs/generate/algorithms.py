"""Rewrites the overview in reference/algorithms.md. The rest of that page is written by hand."""

from typing import NamedTuple

from canter.algorithms import Distill
from canter.algorithms.registry import ALGORITHMS
from canter.runs.status import read_record, status_of
from docs.generate.markdown import table
from docs.generate.parts import with_parts

PAGE = "reference/algorithms.md"
GRADIENT, VALUE, CRITIC, WEIGHTED = "policy gradient", "Q-learning", "Q actor-critic", "weighted regression"
MODEL, CLONING, CONDITIONED = "world model", "cloning", "return-conditioned"


class Traits(NamedTuple):
    """The last three are judgements, not measurements."""

    family: str
    builds_on: str | None
    policy: str
    data_efficiency: str
    stability: str
    complexity: str


TRAITS = {
    "vpg": Traits(GRADIENT, None, "stochastic", "low", "low", "low"),
    "a2c": Traits(GRADIENT, "vpg", "stochastic", "low", "medium", "low"),
    "ppo": Traits(GRADIENT, "trpo", "stochastic", "medium", "high", "medium"),
    "trpo": Traits(GRADIENT, "vpg", "stochastic", "medium", "medium", "high"),
    "recurrent_ppo": Traits(GRADIENT, "ppo", "stochastic, recurrent", "medium", "medium", "high"),
    "dqn": Traits(VALUE, None, "epsilon-greedy", "high", "medium", "low"),
    "pqn": Traits(VALUE, "dqn", "epsilon-greedy", "medium", "medium", "low"),
    "ddpg": Traits(CRITIC, None, "deterministic", "high", "low", "low"),
    "td3": Traits(CRITIC, "ddpg", "deterministic", "high", "medium", "medium"),
    "sac": Traits(CRITIC, "ddpg", "stochastic", "high", "high", "medium"),
    "crossq": Traits(CRITIC, "sac", "stochastic", "very high", "medium", "high"),
    "tqc": Traits(CRITIC, "sac", "stochastic", "very high", "high", "high"),
    "xqc": Traits(CRITIC, "crossq", "stochastic", "very high", "high", "high"),
    "mpo": Traits(WEIGHTED, None, "stochastic", "high", "medium", "high"),
    "awr": Traits(WEIGHTED, None, "stochastic", "medium", "medium", "low"),
    "impala": Traits(GRADIENT, "a2c", "stochastic", "low", "medium", "high"),
    "dreamer": Traits(MODEL, None, "stochastic, recurrent", "very high", "high", "very high"),
    "mappo": Traits(GRADIENT, "ppo", "stochastic, for a team", "medium", "high", "medium"),
    "qmix": Traits(VALUE, "dqn", "epsilon-greedy, for a team, recurrent", "high", "medium", "high"),
    "self_play": Traits(VALUE, "pqn", "greedy, for both seats of a game", "medium", "high", "medium"),
    "distill": Traits(CLONING, "bc", "stochastic, recurrent or not", "high", "high", "low"),
    "bc": Traits(CLONING, None, "stochastic", "-", "high", "low"),
    "td3_bc": Traits(CRITIC, "td3", "deterministic", "-", "medium", "medium"),
    "iql": Traits(WEIGHTED, "awr", "stochastic", "-", "medium", "medium"),
    "cql": Traits(CRITIC, "sac", "stochastic", "-", "medium", "high"),
    "calql": Traits(CRITIC, "cql", "stochastic", "-", "medium", "high"),
    "dt": Traits(CONDITIONED, None, "stochastic, recurrent", "-", "medium", "high"),
    "rwdtp": Traits(WEIGHTED, None, "trees", "-", "medium", "low"),
    "rcdtp": Traits(CONDITIONED, None, "trees", "-", "low", "low"),
    "diffusion": Traits(CLONING, "bc", "multimodal, recurrent", "-", "medium", "high"),
}


def overview() -> str:
    rows = []
    for name, cls in ALGORITHMS.items():
        box = "bounded Box" if cls.needs_bounded_actions else "Box"
        kinds = ", ".join({"discrete": "Discrete"}.get(kind, box) for kind in cls.action_kinds)
        kinds = "any" + ", if bounded" * cls.needs_bounded_actions if "composite" in cls.action_kinds else kinds
        data = "a dataset" if cls.needs_dataset else type(cls().data()).__name__.lower()
        data += " and a teacher" * issubclass(cls, Distill)
        link = f"[`{name}`](config-keys.md#{name})"
        rows.append([link, data, kinds, TRAITS[name].policy, status_of(read_record(name))])
    return table(["Name", "Learns from", "Actions", "Policy", "Status"], rows)


def families() -> str:
    rows = [
        [family, f"`{name}`", f"`{x.builds_on}`" if x.builds_on else "-", x.data_efficiency, x.stability, x.complexity]
        for family in dict.fromkeys(traits.family for traits in TRAITS.values())
        for name, x in TRAITS.items()
        if x.family == family
    ]
    return table(["Family", "Name", "Builds on", "Sample efficiency", "Stability", "Complexity"], rows)


def pages() -> dict[str, str]:
    return {PAGE: with_parts(PAGE, overview, families)}
