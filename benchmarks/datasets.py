"""Whether loading a dataset takes linear time, and at most twice the data's memory."""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Contender, number, print_table, take_turns

SIZES, EPISODE_STEPS = (1_000_000, 10_000_000), 1000
FILES = {
    "arrays": "data.npz",
    ".npz": "data.npz",
    "HDF5": "data.h5",
    "Minari": "data-v0",
    "Parquet": "data.parquet",
    "CSV": "data.csv",
}
# Six numbers a row and two flags. Text has no precision of its own, and is read as float64.
ROW_BYTES = dict.fromkeys(FILES, 6 * 4 + 2) | {"CSV": 6 * 8 + 2}


def write(folder: Path, n: int) -> None:
    import h5py
    import pyarrow.csv
    import pyarrow.parquet
    from gymnasium.spaces import Box

    from canter.data.by_episode import Episode
    from canter.data.minari_folder import write_minari
    from canter.steps import Spec

    folder.mkdir()
    rng = np.random.default_rng(0)
    observations, actions, rewards = (rng.random(shape, np.float32) for shape in ((n + 1, 4), (n, 1), n))
    flags = {"terminals": np.zeros(n, bool), "timeouts": np.arange(1, n + 1) % EPISODE_STEPS == 0}
    arrays = {"observations": observations[:n], "actions": actions, "rewards": rewards, **flags}
    np.savez(folder / FILES[".npz"], **arrays)
    with h5py.File(folder / FILES["HDF5"], "w") as file:
        file.update(arrays)
    spans = ((start, start + EPISODE_STEPS) for start in range(0, n, EPISODE_STEPS))
    episodes = (Episode(observations[a : b + 1], actions[a:b], rewards[a:b], False) for a, b in spans)
    write_minari(folder / FILES["Minari"], episodes, Spec(Box(0, 1, (4,)), Box(0, 1, (1,))), None, "random", False)
    columns = {f"obs_{index}": observations[:n, index] for index in range(4)}
    table = pyarrow.table(columns | {"action": actions[:, 0], "reward": rewards, **flags})
    pyarrow.parquet.write_table(table, folder / FILES["Parquet"])
    pyarrow.csv.write_csv(table, folder / FILES["CSV"])


def resident_bytes(line: str) -> int:
    """From Linux's own count, since `ru_maxrss` starts at the parent's."""
    return 1024 * int(re.search(rf"{line}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def serve(kind: str, small: str, large: str) -> None:
    from canter import Dataset, load_dataset

    load_dataset(small)  # This imports the format's library.
    arrays = dict(np.load(large)) if kind == "arrays" else None
    before, start = resident_bytes("VmRSS"), time.process_time()
    dataset = Dataset.from_arrays(**arrays) if arrays else load_dataset(large)
    seconds, peak = time.process_time() - start, resident_bytes("VmHWM") - before
    print(json.dumps({"seconds": seconds, "memory": peak / (len(dataset) * ROW_BYTES[kind])}), flush=True)


def main(rounds: int = 3) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for n in (EPISODE_STEPS, *SIZES):
            write(Path(scratch, str(n)), n)
        for kind, file in FILES.items():

            def measure(n: int, kind: str = kind, file: str = file) -> dict[str, float]:
                paths = [str(Path(scratch, str(size), file)) for size in (EPISODE_STEPS, n)]
                with Contender("benchmarks.datasets", [kind, *paths]).running() as (figures, _):
                    return figures

            small, large = take_turns({n: lambda n=n: measure(n) for n in SIZES}, max(1, rounds // 2)).values()
            seconds = [figures["seconds"].median for figures in (small, large)]
            memory = [f"{figures['memory'].median:.2f}x" for figures in (small, large)]
            rows.append([kind, *map(number, seconds), f"{seconds[1] / seconds[0]:.1f}x", *memory])
    header = ["Format", "CPU seconds, 1M", "10M", "Ratio", "Peak memory over the data's, 1M", "10M"]
    print_table("Loading a dataset", header, rows)


if __name__ == "__main__":
    serve(*sys.argv[1:])
