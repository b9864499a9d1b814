"""Watches the rows of metrics that the tests' runs write, for any name that has no description."""

import functools
import re
import sys
from collections.abc import Collection, Iterable

from canter.llm.config import CONFIGS
from canter.runs.member import Member, Steerable
from canter.runs.metric_descriptions import LANGUAGE_METRICS, RUN_METRICS, described_metrics


def _pattern(name: str, metrics: Iterable[str] = ()) -> str:
    """METRIC stands for one of `metrics`, and any other word in capitals for any text."""
    known = "|".join(map(_pattern, metrics))
    return re.sub("[A-Z]+", lambda word: f"(?:{known})" if word[0] == "METRIC" else ".+", re.escape(name))


@functools.cache
def _documented(cls: type) -> re.Pattern[str]:
    own = list(described_metrics(cls))
    if cls in CONFIGS.values():
        return re.compile("|".join(_pattern(name, own) for name in (*own, *LANGUAGE_METRICS.meanings)))
    general = [name for group in RUN_METRICS for name in group.meanings]
    evaluated = [name.removeprefix("eval_") for name in general if name.startswith("eval_") and "METRIC" not in name]
    return re.compile("|".join(_pattern(x, own if x.startswith("TEAM") else evaluated) for x in (*own, *general)))


def undocumented(cls: type, names: Collection[str]) -> set[str]:
    """Those of the metrics of an algorithm's run, or a language config's, that the reference lacks."""
    return {name for name in names if not _documented(cls).fullmatch(name)}


def _built_in_class(member: Member) -> type | None:
    if type(member).__module__ == "canter.llm.member":
        return CONFIGS[member._run.header.algorithm]
    if type(member).__module__.startswith("canter."):
        cls = type(member.run.learner.algorithm)
        return cls if cls.__module__.startswith("canter.algorithms.") else None
    return None


def watch(monkeypatch) -> set[str]:
    """A set that gathers each undocumented metric from now on. A test's own callbacks and algorithms may log any."""
    found, own = set(), set()
    write, log = Member._write, Steerable.log

    @functools.wraps(log)
    def noting_log(self, **metrics):
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("canter."):
            own.update(metrics)
        log(self, **metrics)

    def checking_write(self, row):
        if cls := _built_in_class(self):
            found.update(f"{name} of {cls.name}" for name in undocumented(cls, {*row, *self.logged} - own))
        write(self, row)

    monkeypatch.setattr(Steerable, "log", noting_log)
    monkeypatch.setattr(Member, "_write", checking_write)
    return found
