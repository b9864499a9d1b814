"""Simulates a year of maintenance for a fleet, and writes the log: `python examples/machine_upkeep.py FILE.csv`.

Each week a machine is run, serviced or overhauled. Wear shows as vibration: it lowers the output, and leads to
breakdowns, some of which scrap the machine. `play` runs any policy, so an estimate can be checked against the truth.
"""

import csv
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

Table = dict[str, np.ndarray]
WEEKS = 52
OBSERVED = ("model", "site", "hours", "vibration", "load")
MODELS, SITES = np.array(["compact", "heavy", "standard"]), np.array(["Graz", "Leeds", "Porto", "Turku"])
DECISIONS = np.array(["overhaul", "run", "service"])
# For each model: a week's revenue at full load, and the wear that it causes.
REVENUE, WEAR = np.array([3000, 7000, 4500]), np.array([0.09, 0.04, 0.06])
# For each decision: its cost, the share of the week that is left to work in, and the share of the wear that stays.
COST, UPTIME, KEPT = np.array([6000, 0, 1200]), np.array([0.2, 1, 0.8]), np.array([0, 1, 0.5])
BREAKDOWN = 12_000


def habit(table: Table) -> np.ndarray:
    """The chance of each decision under the crews' own practice, which is to wait until a machine is loud."""
    alarm = 1 / (1 + np.exp(-(table["vibration"] - 8)))
    overhaul, service = 0.03 + 0.3 * alarm, 0.06 + 0.2 * alarm
    return np.stack([overhaul, 1 - overhaul - service, service], axis=1)


def play(n_machines: int, seed: int, policy: Callable[[Table], np.ndarray] | None = None) -> Table:
    """A row for each machine and week. `policy` maps the `OBSERVED` columns to decisions; by default the crews do."""
    rng, weeks, working = np.random.default_rng(seed), [], np.ones(n_machines, bool)
    model, site = rng.integers(len(MODELS), size=n_machines), rng.integers(len(SITES), size=n_machines)
    wear, load = rng.uniform(0, 0.6, n_machines), rng.uniform(0.5, 1, n_machines).round(2)
    hours = rng.uniform(0, 1500, n_machines)
    for week in np.datetime64("2025-01-06") + 7 * np.arange(WEEKS):
        vibration = 2 + 8 * wear + rng.normal(0, 0.1, n_machines)
        seen = dict(zip(OBSERVED, (MODELS[model], SITES[site], hours.round(), vibration.round(2), load), strict=True))
        if policy:
            decision, chance = np.searchsorted(DECISIONS, policy(seen)), np.ones(n_machines)
        else:
            chances = habit(seen)
            decision = (rng.random((n_machines, 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
            chance = chances[np.arange(n_machines), decision]
        wear, work = wear * KEPT[decision], load * UPTIME[decision]
        breaks = rng.random(n_machines) < 0.25 * wear**3
        scrapped = breaks & (rng.random(n_machines) < 0.1)
        revenue = REVENUE[model] * work * (1 - 0.5 * wear) * rng.normal(1, 0.05, n_machines)
        row = {"machine": np.arange(1001, 1001 + n_machines), "week": np.full(n_machines, week), **seen}
        row |= {"decision": DECISIONS[decision], "chance": chance.round(4), "scrapped": scrapped}
        row["profit"] = (revenue - COST[decision] - BREAKDOWN * breaks).round(2)
        weeks.append({name: column[working] for name, column in row.items()})
        working = working & ~scrapped
        wear = np.minimum(wear + WEAR[model] * work * rng.gamma(3, 1 / 3, n_machines), 1.2)
        hours = np.where(DECISIONS[decision] == "run", hours, 0) + 120 * work
        load = np.clip(0.75 + 0.8 * (load - 0.75) + rng.normal(0, 0.08, n_machines), 0.3, 1).round(2)
    return {name: np.concatenate([rows[name] for rows in weeks]) for name in weeks[0]}


def main(file: str, n_machines: int = 1000) -> None:
    log = play(n_machines, seed=0)
    with Path(file).open("w", newline="") as out:
        csv.writer(out).writerows([list(log), *zip(*(column.astype(str) for column in log.values()), strict=True)])
    print(f"Wrote {len(log['week']):,} weeks of {n_machines:,} machines to {file}.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "upkeep.csv")
