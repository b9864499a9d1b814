"""Rewrites the tables and the diagram in algorithms.md from the code and the records: `make docs`."""

import re
from typing import NamedTuple

from canter.algorithms import Distill
from canter.algorithms.registry import ALGORITHMS
from canter.runs.status import TaskRecord, read_record, status_of
from docs.generate import DOCS
from docs.generate.markdown import table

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


def short_name(task: TaskRecord) -> str:
    env = re.sub(r"^.*/|[-_]v[0-9]+$", "", task.env)
    return f"{env} ({task.dataset.partition(':')[0]})" if task.dataset else env


def overview() -> str:
    rows = []
    for name, cls in ALGORITHMS.items():
        family, _, policy, *judgements = TRAITS[name]
        box = "bounded Box" if cls.needs_bounded_actions else "Box"
        kinds = ", ".join({"discrete": "Discrete"}.get(kind, box) for kind in cls.action_kinds)
        kinds = "any" + ", if bounded" * cls.needs_bounded_actions if "composite" in cls.action_kinds else kinds
        record = read_record(name)
        scores = "; ".join(f"{short_name(task)} {task.mean:,.0f}" for task in record)
        data = "a dataset" if cls.needs_dataset else type(cls().data()).__name__.lower()
        data += " and a teacher" * issubclass(cls, Distill)
        rows.append([f"`{name}`", family, data, kinds, policy, *judgements, status_of(record), scores])
    header = ["Name", "Family", "Learns from", "Actions", "Policy", "Data efficiency", "Stability", "Complexity"]
    return table([*header, "Status", "Scores"], rows)


def families() -> str:
    lines = ["```mermaid", "flowchart LR"]
    for index, family in enumerate(dict.fromkeys(traits.family for traits in TRAITS.values())):
        members = {name: traits.builds_on for name, traits in TRAITS.items() if traits.family == family}
        lines.append(f"  family{index}([{family}])")
        lines += [f"  {parent or f'family{index}'} --> {name}" for name, parent in members.items()]
    return "\n".join([*lines, "```"])


def shown(task: TaskRecord, score: float) -> str:
    """With a decimal where whole numbers could hide a miss."""
    return f"{score:.1f}" if abs(task.score_to_reach) < 20 else str(round(score))


def scores_of(task: TaskRecord) -> list[str]:
    seeds = ", ".join(shown(task, score) for score in task.scores)
    return [
        f"{task.steps:,}",
        shown(task, task.score_to_reach),
        shown(task, task.mean) + " (missed)" * (not task.passes),
        seeds,
    ]


def ablations_of(task: TaskRecord) -> str:
    return "; ".join(f"{label} {shown(task, score)}" for label, score in task.ablations.items())


def evidence() -> str:
    rows = [
        [
            name,
            "raw " * task.raw
            + task.env
            + (f", {task.dataset.partition(':')[0]} data" if task.dataset else "")
            + ", speeds hidden" * bool(task.config.get("teacher_obs"))
            + "".join(f", `{key}={task.config[key]}`" for key in task.shrunk),
            *scores_of(task),
            *(shown(task, score) for score in task.controls.values()),
            ablations_of(task),
        ]
        for name in ALGORITHMS
        for task in read_record(name)
    ]
    return table(["Algorithm", "Env", "Steps", "To reach", "Mean", "Seeds", "Random", "Idle", "Ablation"], rows)


def going_online() -> str:
    (task,) = (task for task in read_record("calql") if task.online)
    stages = [f"{task.online_steps * stage // (len(task.online) - 1):,}" for stage in range(len(task.online))]
    curves = {"calql": task.online} | task.online_beside
    return table(["Steps online", *stages], [[name, *(f"{x:.1f}" for x in curve)] for name, curve in curves.items()])


def generated(page: str) -> str:
    for part in (overview, families, evidence, going_online):
        start, end = f"<!-- {part.__name__} -->\n", f"\n<!-- /{part.__name__} -->"
        page = page[: page.index(start)] + start + part() + page[page.index(end) :]
    return page


def pages() -> dict[str, str]:
    return {PAGE: generated((DOCS / PAGE).read_text(encoding="utf-8"))}
