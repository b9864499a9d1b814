"""Checks Canter on a GPU and then times it, from a checkout that need not be installed.

Each part runs in a process of its own, with a time limit. With no part named, the first ones run.
"""

import argparse
import re
import signal
import sys
import time
from pathlib import Path

from benchmarks.gpu.parts import FIRST, FURTHER, PARTS
from benchmarks.gpu.report import Report
from benchmarks.gpu.supervisor import Settings, find_machine, run_parts
from benchmarks.harness import ROOT

DEADLINE_SECONDS = 480


def command_line() -> argparse.ArgumentParser:
    listed = [
        f"{title}:\n" + "\n".join(f"  {part.name:<16}{part.title}" for part in parts)
        for title, parts in (("first parts", FIRST), ("further parts", FURTHER))
    ]
    layout = {"epilog": "\n\n".join(listed), "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__, **layout)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--all", action="store_true", help="every part, with a deadline to suit")
    parser.add_argument("--rows", default="", metavar="REGEX", help="only the rows or tests whose names match")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="for the report; by default a new one in runs/gpu")
    parser.add_argument(
        "--deadline", type=float, metavar="SECONDS", help=f"for all of it; {DEADLINE_SECONDS} by default"
    )
    parser.add_argument("--tiny", action="store_true", help="the same code at toy sizes, on the CPU")
    return parser


def main(words: list[str]) -> int:
    started, parser = time.monotonic(), command_line()
    arguments = parser.parse_intermixed_args(words)
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"no part is called {', '.join(unknown)}. The parts are: {', '.join(PARTS)}")
    if arguments.all and arguments.parts:
        parser.error("give either --all or the names of parts")
    if arguments.deadline is not None and not 0 < arguments.deadline < 1e6:
        parser.error("--deadline must be a positive number of seconds, under a million")
    try:
        re.compile(arguments.rows)
    except re.error as error:
        parser.error(f"--rows is no regular expression: {error}")
    parts = [PARTS[name] for name in dict.fromkeys(PARTS if arguments.all else arguments.parts)] or FIRST
    seconds = arguments.deadline or (sum(part.seconds for part in parts) if arguments.all else DEADLINE_SECONDS)
    settings = Settings(started + seconds, arguments.tiny, arguments.rows)

    folder = arguments.out or ROOT / "runs" / "gpu" / time.strftime("%Y%m%d-%H%M%S")
    report = Report.open(folder, find_machine(settings))
    try:
        run_parts(parts, settings, report)
    finally:
        print(f"\n{report.as_markdown()}\nThe report is in {folder}", flush=True)
    return int(any(report.has_failed(part.name) for part in parts))


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the part in progress is ended too, and frees the card.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    sys.exit(main(sys.argv[1:]))
