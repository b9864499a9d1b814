"""Evaluating a run of several agents, against its own opponents or others."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from canter.algorithms.multi_agent.sided import lineup_of
from canter.envs.opponents import LinedUp
from canter.envs.vec_env import HostEnvs
from canter.errors import DimensionMismatch, InvalidHyperparameter, unknown_name
from canter.inference.evaluation import Evaluation, evaluate
from canter.inference.matches import Compiler, Limits, Match, own_policy, read_opponent
from canter.inference.policy import Inference, Policy
from canter.sides import FROZEN, Lineup, Side
from canter.steps import Tree
from canter.team import AGENT_RETURN, TEAM_RETURN
from canter.training.opposition import LEAST_EPISODES, advice_on, opposed_agents
from canter.training.run import Run


class Rival:
    """Another run's policy for one team, with its own normalization and memory."""

    def __init__(self, side: Side, inference: Inference, deterministic: bool, seed: tuple[int, ...]) -> None:
        ours, theirs = side.whole, inference.spec.team
        if not theirs or theirs.names != ours.names:
            has = list(theirs.names) if theirs else "one agent"
            raise DimensionMismatch(f"The opponent {side.name} was made for {has}, and the env has {list(ours.names)}.")
        spaces = [{key: x.shape for key, x in team.observation_space.items()} for team in (ours, theirs)]
        if spaces[0] != spaces[1] or (theirs.filled != ours.filled).any() or theirs.action_space != ours.action_space:
            raise DimensionMismatch(f"The opponent {side.name} was made for other spaces than the env has.")
        inference.check_plays(side.team.names)
        self._side, self._policy = side, Policy(inference, deterministic, seed, copy=False)

    def start(self, rng: np.random.Generator) -> None:
        self._policy.reset()

    def play(self, obs: Tree, actions: list[Any]) -> None:
        chosen = self._policy.act_on_whole(obs, 0.0)
        for place in self._side.places:
            actions[place] = chosen[place]


class TeamMatch(Match):
    """A multi-agent run's policies against its opponents.

    `opponent` says who plays some of the run's teams. If only one team learns, it may be one for all the others.
    """

    def __init__(self, run: Run, inference: Inference, opponent: Any, deterministic: bool, seed: int) -> None:
        lineup = lineup_of(run.learner.algorithm, run.learner.spec)
        assert lineup
        self.player = own_policy(inference, deterministic, seed)
        self._run, players = run, dict(lineup.opponents)
        sides = {side.name: side for side in lineup.sides}
        for index, (name, given) in enumerate(sorted(_by_team(opponent, lineup).items())):
            if isinstance(given, str) and given == FROZEN:
                inference.check_plays(sides[name].team.names)
            elif isinstance(given := read_opponent(given), Inference):
                given = Rival(sides[name], given, deterministic, (seed, 8, index))
            players[name] = given
        self.lineup = replace(lineup, opponents=players)

    def seated(self, envs: HostEnvs) -> HostEnvs:
        return LinedUp(envs, self.lineup, always_reports=True)

    def own_return(self, episode: int, total: float) -> float:
        return total if self.lineup.has_one_score and not self._run.record.opposed else math.nan

    def evaluate(self, envs: HostEnvs, limits: Limits, compiler: Compiler) -> Evaluation:
        limits = limits._replace(info_keys=[*limits.info_keys, *self.lineup.keys])
        return self._scored(evaluate(self.player, None, self.seated(envs), *limits))

    def _scored(self, result: Evaluation) -> Evaluation:
        """`result` has the lineup's keys among its infos. A return that would mix opposed sides becomes NaN."""
        lineup, infos, algorithm = self.lineup, dict(result.infos), self._run.learner.algorithm
        if (opposed := self._run.record.opposed) == []:
            columns = zip(*(infos[key] for key in lineup.keys), strict=True)
            episodes = [dict(zip(lineup.keys, x, strict=True)) for x in columns]
            least = 1 if self._run.episodes.count < LEAST_EPISODES else LEAST_EPISODES  # Training cannot vouch for it.
            opposed = opposed_agents(episodes, lineup, algorithm, least=least)
        if opposed:
            warnings.warn(advice_on(opposed, algorithm, lineup), stacklevel=4)
        agents = {name: infos.pop(f"{AGENT_RETURN}{name}") for name in lineup.team.names}
        teams = {side.name: infos.pop(TEAM_RETURN + side.name) for side in lineup.sides}
        result = replace(result, infos=infos, agent_returns=agents, team_returns=teams)
        if lineup.has_one_score and not opposed:
            return result
        unknown: Any = dict.fromkeys(("mean_reward", "std_reward", "min_reward", "max_reward"), math.nan)
        return replace(result, returns=np.full_like(result.returns, math.nan), **unknown)


def _by_team(opponent: Any, lineup: Lineup) -> Mapping[str, Any]:
    names = [side.name for side in lineup.sides]
    if opponent is None:
        return {}
    if len(names) < 2:
        raise InvalidHyperparameter("An opponent plays one of the run's teams, but its agents are all one. Set teams.")
    if not isinstance(opponent, Mapping):
        if not lineup.has_one_score:
            raise InvalidHyperparameter(
                f"Several teams learn, so say which of {names} the opponent plays: opponent={{{names[-1]!r}: ...}} in "
                f"Python, or --opponent {names[-1]}=... on the command line."
            )
        return dict.fromkeys(lineup.opponents, opponent)
    for name in opponent.keys() - names:
        raise unknown_name("team", name, names)
    return opponent
