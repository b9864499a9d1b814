"""`estimate_value` against true values, over several logs of each simulator; and what it costs."""

import sys
import time
import warnings

import numpy as np

from benchmarks.harness import print_table

GAMMA, UPDATES, CONFIG = 0.99, 4000, {"hidden_sizes": [64, 64], "batch_size": 128, "learning_rate": 1e-3}
# The estimator was developed on the logs of other seeds, and was not tuned on reacher.
LOG_SEEDS, TRAINING_SEED, TRUTH_SEED = range(2000, 2010), 100, 200


def judged(name: str) -> list[object]:
    from scipy.stats import spearmanr

    from benchmarks.logged_tasks import TASKS
    from canter import Trainer
    from canter.estimation.estimator import Estimator

    task = TASKS[name]
    policies, training = dict(task.rules), task.play(2 * task.n_episodes, TRAINING_SEED, None)
    for algorithm in task.algorithms:
        with warnings.catch_warnings(action="ignore"):
            trainer = Trainer(algorithm, config=CONFIG | {"validation_percent": 0}, dataset=training, progress=False)
            trainer.train(UPDATES)
        policies[algorithm] = trainer.predict
    plays = [task.play(task.n_true, TRUTH_SEED, act) for act in (*policies.values(), None)]
    firsts = [np.cumsum(x.episode_lengths) - x.episode_lengths for x in plays]
    *truths, own = [x.returns_to_go(gamma=GAMMA)[rows].mean() for x, rows in zip(plays, firsts, strict=True)]
    truth, spread, found = np.array(truths), np.ptp(truths), []
    for seed in LOG_SEEDS:
        estimator = Estimator(task.play(task.n_episodes, seed, None), GAMMA)
        found.append([estimator.estimate(act) for act in policies.values()])

    def each(field: str) -> np.ndarray:
        return np.array([[getattr(x, field) for x in row] for row in found])

    def held(field: str, true: np.ndarray) -> str:
        if getattr(found[0][0], field) is None:
            return ""
        low, high = np.moveaxis(each(field), -1, 0)
        return f"{((low <= true) & (true <= high))[trusted].mean():.0%}"

    values, verdicts, chosen = each("value"), each("verdict"), each("score").argmax(axis=1)
    trusted, ranks = verdicts != "unknown", [spearmanr(row, truth).statistic for row in values]
    unflagged = [spearmanr(row[kept], truth[kept]).statistic for row, kept in zip(values, trusted, strict=True)]
    wrong = np.where(truth > own, verdicts == "worse", verdicts == "better")
    print(f"\n{name}: the log's policy is worth {own:.5g}", file=sys.stderr)
    for index, policy in enumerate(policies):
        seen = (
            f"{values[:, index].mean():.5g} ± {values[:, index].std():.2g}, flagged {(~trusted)[:, index].sum()} times"
        )
        print(f"  {policy:<24} {truth[index]:<11.5g} estimated at {seen}", file=sys.stderr)
    return [
        f"{name}, {len(policies)}",
        f"{np.mean(ranks):.2f} ({min(ranks):.2f})",
        f"{np.mean(unflagged):.2f}",
        f"{(truth.max() - truth[chosen].min()) / spread:.0%}",
        f"{(values[range(len(found)), chosen] - truth[chosen]).mean() / spread:+z.0%}",
        f"{(~trusted).mean():.0%}",
        f"±{np.median(np.ptp(each('interval'), axis=-1)[trusted]) / 2 / spread:.0%}",
        held("interval", truth),
        held("gain_interval", truth - own),
        held("doubly_robust_interval", truth),
        f"{wrong.sum()} of {np.isin(verdicts, ['better', 'worse']).sum()}",
    ]


def fitted_to_noise() -> list[object]:
    """Rewards are noise, so no policy gains. This one takes whichever action was the luckier in each of 50 cells."""
    from canter import Dataset, estimate_value

    praised = []
    for seed in LOG_SEEDS:
        rng = np.random.default_rng(seed)
        cells, actions, rewards = (
            rng.integers(50, size=(2, 2000)),
            rng.integers(2, size=(2, 2000)),
            rng.normal(size=(2, 2000)),
        )
        luckier = np.bincount(cells[0], rewards[0] * (2 * actions[0] - 1)) > 0
        logs = (Dataset.from_arrays(*rows, np.ones(2000)) for rows in zip(cells, actions, rewards, strict=True))
        praised.append([estimate_value(luckier.take, log).verdict == "better" for log in logs])
    return [f"{n} of {len(praised)}" for n in np.sum(praised, axis=0)]


def cost(n_rows: int) -> list[object]:
    from canter import Dataset
    from canter.estimation.estimator import Estimator

    rng, last = np.random.default_rng(0), np.arange(n_rows) % 50 == 49
    rows = rng.random((n_rows, 8), np.float32), rng.integers(3, size=n_rows), rng.random(n_rows, np.float32)
    data, start = Dataset.from_arrays(*rows, 0 * last, last), time.process_time()
    estimator, prepared = Estimator(data, GAMMA), time.process_time()
    estimator.estimate(lambda obs: (obs[:, 0] > 0.5).astype(int))
    return [f"{n_rows:,}", f"{prepared - start:.2f}", f"{time.process_time() - prepared:.2f}"]


def main(rounds: int = 1) -> None:
    from benchmarks.logged_tasks import TASKS

    header = [
        "Simulator, policies",
        "Rank correlation of `value` with the truth: mean (least)",
        "The same, without flagged estimates",
        "The choice by `score` falls short of the best by, at worst",
        "The chosen policy's `value` is too high by, on average",
        "Estimates flagged as `unknown`",
        "Median `interval`",
        "`interval` holds the truth",
        "`gain_interval` holds the truth",
        "`doubly_robust_interval` holds the truth",
        "Wrong, of the verdicts `better` and `worse`",
    ]
    first, *rows = zip(header, *(judged(name) for name in TASKS), strict=True)
    print_table(f"Estimates from {len(LOG_SEEDS)} logs", first, rows)
    print_table("A policy fitted to noise is called better", ["On its training log", "On another"], [fitted_to_noise()])
    print_table("CPU seconds", ["Rows", "To prepare", "For each policy"], map(cost, (500, 10_000, 100_000, 10_000_000)))
