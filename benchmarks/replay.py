"""Replay buffers on the CPU, beside rlox, Stable-Baselines3 and cpprb: `python -m benchmarks.replay`.

Each contender holds a million steps of 17 observed and 6 acted floats. Peers run in their own environment, so this
module imports a library only inside its contender.
"""

import itertools
import sys
from collections.abc import Callable

import numpy as np

from benchmarks.harness import Contender, print_table, times
from benchmarks.timing import serve_timings, time_in_turns

CAPACITY, OBS, ACTION, CHUNK = 1_000_000, 17, 6, 1_000
ROW_BYTES = 4 * (2 * OBS + ACTION + 2) + 2
PUSHED = 256
Calls = dict[str, Callable[[], object]]
ROWS = {
    "sample_256": "Sample 256 of 1M",
    "sample_4096": "Sample 4,096 of 1M",
    "prioritized": "Prioritized sample and update, 256 of 1M",
    "push": "Push one transition",
    "push_batch": f"Push {PUSHED} transitions at once",
}


def steps(n: int) -> tuple[np.ndarray, ...]:
    """obs, action, reward, next_obs, terminated and truncated."""
    rng = np.random.default_rng(0)
    reals = (rng.random(shape, np.float32) for shape in ((n, OBS), (n, ACTION), n, (n, OBS)))
    return (*reals, rng.random(n) < 0.01, rng.random(n) < 0.01)


def one_step() -> tuple:
    obs, action, _, next_obs, _, _ = steps(1)
    return obs[0], action[0], 1.0, next_obs[0], False, False


def td_errors() -> np.ndarray:
    return np.random.default_rng(1).random(256) + 0.01


def canter_calls(capacity: int) -> Calls:
    from canter import PrioritizedReplayBuffer, UniformReplayBuffer

    uniform, per = UniformReplayBuffer(capacity, OBS, ACTION), PrioritizedReplayBuffer(capacity, OBS, ACTION)
    chunk, batch, errors = steps(CHUNK), steps(PUSHED), td_errors()
    obs, action, reward, next_obs, terminated, truncated = one_step()
    for _ in range(capacity // CHUNK):
        uniform.push_batch(*chunk)
        per.push_batch(*chunk)
    return {
        "sample_256": lambda: uniform.sample(256),
        "sample_4096": lambda: uniform.sample(4096),
        "prioritized": lambda: per.update_priorities(per.sample(256).indices, errors),
        "push": lambda: uniform.push(obs, action, reward, next_obs, terminated, truncated),
        "push_batch": lambda: uniform.push_batch(*batch),
    }


def floor_calls(capacity: int) -> Calls:
    """The same bytes moved by one bare NumPy call: no checks, no random draws, no fields and no tree."""
    rows, cursor = np.ones((capacity, ROW_BYTES), np.uint8), itertools.count()
    draws = {n: itertools.cycle(np.random.default_rng(0).integers(capacity, size=(2**21 // n, n))) for n in (256, 4096)}
    row, block, blocks = rows[0].copy(), rows[:PUSHED].copy(), rows[: capacity // PUSHED * PUSHED]
    blocks = blocks.reshape(-1, PUSHED, ROW_BYTES)

    def copy(into: np.ndarray, source: np.ndarray) -> None:
        into[next(cursor) % len(into)] = source

    return {
        "sample_256": lambda: rows.take(next(draws[256]), axis=0),
        "sample_4096": lambda: rows.take(next(draws[4096]), axis=0),
        "prioritized": lambda: rows.take(next(draws[256]), axis=0),
        "push": lambda: copy(rows, row),
        "push_batch": lambda: copy(blocks, block),
    }


def rlox_calls(capacity: int) -> Calls:
    import rlox

    def flat(n: int) -> list[np.ndarray]:
        obs, action, reward, next_obs, *flags = steps(n)
        return [obs.ravel(), next_obs.ravel(), action.ravel(), reward, *(flag.astype(np.uint8) for flag in flags)]

    uniform, per = rlox.ReplayBuffer(capacity, OBS, ACTION), rlox.PrioritizedReplayBuffer(capacity, OBS, ACTION)
    chunk, batch, errors, seeds = flat(CHUNK), flat(PUSHED), td_errors(), itertools.count()
    obs, action, reward, next_obs, terminated, truncated = one_step()
    for _ in range(capacity // CHUNK):
        uniform.push_batch(*chunk)
    for _ in range(capacity):
        per.push(obs, action, reward, terminated, truncated, next_obs)
    return {
        "sample_256": lambda: uniform.sample(256, next(seeds)),
        "sample_4096": lambda: uniform.sample(4096, next(seeds)),
        "prioritized": lambda: per.update_priorities(per.sample(256, next(seeds))["indices"], errors),
        "push": lambda: uniform.push(obs, action, reward, terminated, truncated, next_obs),
        "push_batch": lambda: uniform.push_batch(*batch),
    }


def sb3_calls(capacity: int) -> Calls:
    import torch
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    torch.set_num_threads(1)
    buffer = ReplayBuffer(capacity, Box(-1, 1, (OBS,)), Box(-1, 1, (ACTION,)), device="cpu")
    # It adds one step a call, which would take most of the run, so its arrays are filled directly.
    for array in (buffer.observations, buffer.next_observations, buffer.actions, buffer.rewards):
        array[:] = 0.5
    buffer.dones[:], buffer.timeouts[:], buffer.full = 0, 0, True
    obs, action, reward, next_obs, terminated, _ = steps(1)
    return {
        "sample_256": lambda: buffer.sample(256),
        "sample_4096": lambda: buffer.sample(4096),
        "push": lambda: buffer.add(obs, next_obs, action, reward, terminated, [{}]),
    }


def cpprb_calls(capacity: int) -> Calls:
    import cpprb

    names = ("obs", "act", "rew", "next_obs", "terminated", "truncated")
    fields = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in zip(names, steps(1), strict=True)}
    uniform, per = cpprb.ReplayBuffer(capacity, fields), cpprb.PrioritizedReplayBuffer(capacity, fields)
    chunk, batch, one = (dict(zip(names, x, strict=True)) for x in (steps(CHUNK), steps(PUSHED), one_step()))
    errors = td_errors()
    for _ in range(capacity // CHUNK):
        uniform.add(**chunk)
        per.add(**chunk)
    return {
        "sample_256": lambda: uniform.sample(256),
        "sample_4096": lambda: uniform.sample(4096),
        "prioritized": lambda: per.update_priorities(per.sample(256)["indexes"], errors),
        "push": lambda: uniform.add(**one),
        "push_batch": lambda: uniform.add(**batch),
    }


OURS = {"Canter": canter_calls, "floor": floor_calls}
PEERS = {"rlox": rlox_calls, "SB3": sb3_calls, "cpprb": cpprb_calls}


def main(rounds: int = 3) -> None:
    contenders = {name: Contender("benchmarks.replay", [name], is_peer=name in PEERS) for name in OURS | PEERS}
    found, table = time_in_turns(contenders, rounds), []
    for row, title in ROWS.items():
        ours = found["Canter"][row].median
        ratio = min(found[peer][row].median for peer in PEERS if row in found[peer]) / ours
        against_peers = times(ratio)
        if row == "push_batch":
            single = min(found[peer]["push"].median for peer in PEERS)
            against_peers += f"; per row, against its single push, {times(single * PUSHED / ours)}"
        figures = [found[name].get(row, "-") for name in ("Canter", *PEERS, "floor")]
        table.append([title, *figures, against_peers, f"{found['floor'][row].median / ours:.0%}"])
    header = ["Work", "Canter", *PEERS, "Bare NumPy copy", "Against the best peer", "Share of the copy's speed"]
    print_table("Replay on the CPU, in microseconds per call", header, table)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve_timings((OURS | PEERS)[sys.argv[1]](CAPACITY))
    else:
        main()
