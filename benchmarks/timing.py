"""Timing short calls. Contenders stay alive and take many brief turns, since a machine's speed drifts."""

import contextlib
import json
import sys
import timeit
from collections.abc import Callable, Mapping

from benchmarks.harness import Contender, Figure, take_turns

BURST_SECONDS = 0.01
TURNS_PER_ROUND = 7


def serve_timings(calls: Mapping[str, Callable[[], object]]) -> None:
    """Answers each line of input with every call's microseconds, from a burst that follows one to warm it up."""
    repeats = {name: max(1, int(BURST_SECONDS / min(timeit.repeat(call, number=1)))) for name, call in calls.items()}
    print("{}", flush=True)
    for _ in sys.stdin:
        bursts = {
            name: timeit.repeat(calls[name], "import gc; gc.enable()", number=n, repeat=2)
            for name, n in repeats.items()
        }
        print(json.dumps({name: 1e6 * bursts[name][1] / n for name, n in repeats.items()}), flush=True)


def time_in_turns(contenders: Mapping[str, Contender], rounds: int) -> dict[str, dict[str, Figure]]:
    with contextlib.ExitStack() as stack:
        answers = {name: stack.enter_context(contender.running())[1] for name, contender in contenders.items()}
        return take_turns(answers, rounds * TURNS_PER_ROUND)
