"""What a study is to tune, for how long each run trains, and what it is scored by."""

import contextlib
from collections.abc import Mapping
from typing import Any

import msgspec

from canter.algorithms.multi_agent.sided import lineup_of
from canter.config.kinds import Count, Seed, as_plain, own_keys, parse
from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource
from canter.errors import InvalidHyperparameter
from canter.reports.reading import ESTIMATE
from canter.sweeps.plan import subject_of
from canter.sweeps.planner import Planned, Planner
from canter.tuning.estimating import check_estimable, hold_out_twice
from canter.tuning.space import Choice, changes_for, default_space, given_space, number_of
from canter.tuning.study import Trial

RETURN, SUCCESS_RATE = "mean_reward", "success_rate"
_PRUNED_AT = (0.25, 0.5)
_SEEDS_OF_A_STUDY = 10_000


def info_keys_for(metric: Any) -> list[str]:
    """The info keys that the env must report for the metric."""
    if isinstance(metric, str) and metric.startswith("info/") and metric not in ("info/", "info/is_success"):
        return [metric.removeprefix("info/")]
    if metric not in (RETURN, SUCCESS_RATE, "mean_length", ESTIMATE):
        raise InvalidHyperparameter(
            f"metric must be {RETURN}, mean_length, {SUCCESS_RATE} or info/KEY; got {metric!r}."
        )
    return []


class Problem:
    """What a study tunes, and how it scores a run.

    `base` is the run with the defaults. Trials are scored at each of `rungs`, the last of which is their end.
    """

    def __init__(
        self, planner: Planner, space: Any, metric: str, minimize: bool, episodes: int, prune: bool, seed: int
    ) -> None:
        self.estimates = planner.env is None and planner.setup.eval_env is None and planner.dataset is not None
        """Whether trials are scored on held-out episodes, for want of an env."""
        if self.estimates:
            if (metric, minimize) not in ((RETURN, False), (ESTIMATE, False)):
                raise InvalidHyperparameter("With no env, tuning seeks the highest estimate: no metric or minimize.")
            metric = ESTIMATE
            hold_out_twice(planner)
        elif metric == ESTIMATE:
            raise InvalidHyperparameter(f"With an env, trials are scored in it. For {ESTIMATE}, leave the env out.")
        self.planner, self.metric, self.sign = planner, metric, -1 if parse("minimize", minimize, bool) else 1
        self.episodes, self.seed = parse("episodes", episodes, Count), parse("seed", seed, Seed)
        self.first_seed = self.seed * _SEEDS_OF_A_STUDY + 1000  # Clear of those that users train and evaluate with.
        base = planner.member({}, {})
        source = planner.source_of(base)
        if (
            metric == RETURN
            and source
            and (lineup := lineup_of(base.algorithm, source.spec))
            and not lineup.has_one_score
        ):
            raise InvalidHyperparameter(
                "Several teams learn, and one's return would rise as much from another's failing. Tune one team: "
                'fix the others with the key opponents, as "random", a function or a run.'
            )
        self.steps = planner.timesteps_of(base)
        self.base = base._replace(budget=self.steps)
        self.space = (
            default_space(planner, base.algorithm) if space is None else given_space(planner, base.algorithm, space)
        )
        if self.estimates:
            check_estimable(planner, base, self.space)
        # Before learning starts, a score is that of the first weights.
        idle = min(self.steps, getattr(base.algorithm, "learning_starts", 0)) if planner.dataset is None else 0
        shares = _PRUNED_AT if parse("prune", prune, bool) and not base.algorithm.most_steps else ()
        self.rungs = sorted({*(idle + round(x * (self.steps - idle)) for x in shares), self.steps} - {0})

    def changes(self, trial: Trial) -> dict[str, Any]:
        return changes_for(self.space, self.base.algorithm, trial.values) if trial.number else {}

    def member(self, trial: Trial, name: str, seed: int) -> Planned:
        return self.planner.member(self.changes(trial), {})._replace(name=name, seed=seed, budget=self.steps)

    def config(self, trial: Trial) -> dict[str, Any]:
        """With every key, so that no preset or later default changes what it trains. The user's code is as given."""
        plain = as_plain(algorithm := self.member(trial, "", 0).algorithm)
        return {"total_timesteps": self.steps, **plain, **{key: getattr(algorithm, key) for key in own_keys(plain)}}

    def shown(self, trial: Trial) -> dict[str, Any]:
        """The value of each key of the space, as people would write it."""
        if not trial.number:
            return {key: number_of(as_plain(self.base.algorithm)[key]) for key in self.space}
        pairs = ((key, self.space[key], value) for key, value in trial.values.items())
        return {key: x.plain[int(value)] if isinstance(x, Choice) else value for key, x, value in pairs}

    def evaluation_seed(self, seed: int) -> int:
        """Each training seed has episodes that no other has."""
        return seed * self.episodes % 2**31

    def subject(self) -> Mapping[str, Any]:
        """All that a score depends on."""
        facts, source = msgspec.to_builtins(subject_of(self.planner, self.base)), self.planner.source({}, {})
        subject = {key: facts[key] for key in ("algorithm", "env", "env_variant", "env_setup", "data_fingerprint")}
        subject |= {"env_code": source and source.code, "init_from": (facts["init_from"] or {}).get("checksum")}
        subject |= {"teacher": facts["teacher"]["checksum"]} if facts["teacher"] else {}
        if (setup := self.planner.setup).eval_env is not None:
            own = EnvSetup(env_kwargs=setup.eval_env_kwargs, wrappers=setup.wrappers)
            with contextlib.closing(EnvSource(setup.eval_env, setup=own, inherited=setup.env_kwargs)) as other:
                subject["eval_env"] = [other.name, other.variant, other.code]
        subject |= {"total_timesteps": self.steps, "config": as_plain(self.base.algorithm)}
        subject |= {"space": {key: str(x) for key, x in self.space.items()}, "order of keys": [*self.space]}
        subject |= {"metric": self.metric, "minimize": self.sign < 0, "episodes": self.episodes}
        return subject | {"rungs": self.rungs, "seed": self.seed}
