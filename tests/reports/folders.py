"""Run folders with chosen metrics, made without training."""

import json

from canter.runs.folder import Description, RunFolder


def write_run(path, rows, config=None, **facts):
    """`rows` are dicts, or else returns, logged every 100 steps and 2 seconds."""
    rows = [
        row if isinstance(row, dict) else {"step": 100 * n, "mean_reward": row, "seconds": 2.0 * n}
        for n, row in enumerate(rows, start=1)
    ]
    facts = {"algorithm": "ppo", "env": "Maze", "env_variant": "", "seed": 0} | facts
    RunFolder(path).describe(Description(facts, config or {"gamma": 0.9}))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
