"""The report, as JSON and as Markdown. Both are rewritten after every row, so they are whole whenever the run ends."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.gpu.parts import Part
from benchmarks.harness import Figure, number


@dataclass
class Report:
    """A part's status is "not run", "unfinished", "done", "skipped", "failed", "crashed" or "timed out".

    A row's is "not run", "unfinished", "passed", "skipped" or "failed".
    """

    folder: Path
    machine: dict[str, str]
    parts: dict[str, dict[str, Any]]
    _began: float = 0.0

    @classmethod
    def open(cls, folder: Path, machine: dict[str, str]) -> "Report":
        """It adds to a report that is there, and a row that is run again replaces its old figures."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SystemExit(f"The report's folder cannot be made: {error}") from None
        file = folder / "report.json"
        before = json.loads(file.read_text()) if file.exists() else {"machine": machine, "parts": {}}
        if before.get("machine") != machine:
            raise SystemExit(f"{file} is of another machine, commit or versions. Give another --out.")
        print(_listed(machine), flush=True)
        return cls(folder, machine, before["parts"])

    @property
    def log(self) -> Path:
        """All that the parts printed, with each traceback."""
        return self.folder / "log.txt"

    def expect(self, parts: Sequence[Part]) -> None:
        for part in parts:
            rows = self.parts.get(part.name, {}).get("rows", {})
            self.parts[part.name] = {"title": part.title, "status": "not run", "rows": rows}
        self._write()

    def begin(self, part: Part, limit: float) -> None:
        self._began = time.monotonic()
        self.parts[part.name]["status"] = "unfinished"
        self._say(f"\n{part.name}, for at most {limit:.0f} s: {part.title}")
        self._write()

    def take(self, name: str, event: dict[str, Any]) -> None:
        part = self.parts[name]
        rows = part["rows"]
        match event:
            case {"planned": labels}:
                rows |= {label: {"status": "not run", "values": {}} for label in labels if label not in rows}
            case {"started": label}:
                rows[label] = {"status": "unfinished", "values": {}}
            case {"dropped": label}:
                del rows[label]
            case {"row": {"label": label, **row}}:
                rows[label] = row
                cells = "; ".join(f"{column} {_cell(value)}" for column, value in row["values"].items())
                self._say(f"  {row['status']:<8}{label}: {row.get('note') or cells}")
            case {"ended": outcome}:
                part |= outcome | {"seconds": round(time.monotonic() - self._began, 1)}
                self._say(f"{name}: {_outcome(part)}")
        self._write()

    def has_failed(self, name: str) -> bool:
        part = self.parts[name]
        return part["status"] not in ("done", "skipped") or any(x["status"] == "failed" for x in part["rows"].values())

    def as_markdown(self) -> str:
        blocks = ["# Canter on a GPU", _listed(self.machine)]
        for name, part in self.parts.items():
            blocks += [f"## {name}: {_outcome(part)}", f"{part['title']}."]
            measured = {label: row["values"] for label, row in part["rows"].items() if row["values"]}
            if columns := list(dict.fromkeys(column for values in measured.values() for column in values)):
                lines = [["Work", *columns], ["---"] * (1 + len(columns))]
                lines += [[label, *(_cell(x.get(column, "-")) for column in columns)] for label, x in measured.items()]
                blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
            others = {
                label: row for label, row in part["rows"].items() if row["status"] != "passed" or not row["values"]
            }
            blocks.append(_listed({label: _outcome(row) for label, row in others.items()}))
        return "\n\n".join(filter(None, blocks)) + "\n"

    def _say(self, line: str) -> None:
        print(line, flush=True)
        with self.log.open("a", encoding="utf-8") as log:
            print(line, file=log)

    def _write(self) -> None:
        as_json = json.dumps({"machine": self.machine, "parts": self.parts}, indent=1)
        for name, text in (("report.json", as_json), ("report.md", self.as_markdown())):
            draft = self.folder / f"{name}.part"
            draft.write_text(text, encoding="utf-8")
            draft.replace(self.folder / name)


def _listed(facts: dict[str, str]) -> str:
    return "\n".join(f"- {name}: {text}" for name, text in facts.items())


def _outcome(entry: dict[str, Any]) -> str:
    """Of a part or a row."""
    seconds = f" after {entry['seconds']:.0f} s" if "seconds" in entry else ""
    return entry["status"] + seconds + (f": {entry['note']}" if "note" in entry else "")


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return str(Figure(value))
    return value if isinstance(value, str) else number(value)
