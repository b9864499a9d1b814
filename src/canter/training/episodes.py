"""The returns and lengths of finished training episodes."""

import math
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

WINDOW = 100
_JUDGED = 500


class EpisodeLog:
    """The last `WINDOW` episodes, and the count of all.

    To judge a run by, `latest` has more of the last returns, and `first` gathers the earliest, unless it is None.
    """

    def __init__(self, count: int = 0, recent: Iterable[Any] = (), first: Iterable[float] | None = None) -> None:
        self.count, self.first = count, None if first is None else list(first)
        self.recent: deque[tuple[float, int]] = deque(((float(r), int(n)) for r, n in recent), WINDOW)
        self.latest = deque((total for total, _ in self.recent), _JUDGED)

    def extend(self, returns: np.ndarray, lengths: np.ndarray, count: int | None = None) -> None:
        self.recent.extend(zip(returns.tolist(), lengths.tolist(), strict=True))
        self.count += len(returns) if count is None else count
        self._note(returns.tolist())

    def take(self) -> "EpisodeLog":
        """Move everything into a new log."""
        taken, self.count = EpisodeLog(self.count, self.recent), 0
        self.recent.clear()
        return taken

    def join(self, later: "EpisodeLog") -> None:
        self.recent.extend(later.recent)
        self.count += later.count
        self._note([total for total, _ in later.recent])

    def _note(self, returns: list[float]) -> None:
        self.latest.extend(returns)
        if self.first is not None:
            self.first += returns[: _JUDGED - len(self.first)]

    def summary(self) -> dict[str, float]:
        """The means are NaN until an episode has finished."""
        returns, lengths = zip(*self.recent, strict=True) if self.recent else ([math.nan], [math.nan])
        n = len(returns)
        return {"mean_reward": sum(returns) / n, "mean_length": sum(lengths) / n, "episodes": self.count}


class Finished(NamedTuple):
    """The last `WINDOW` episodes that ended within one compiled call, as a ring."""

    returns: jax.Array
    lengths: jax.Array
    n: jax.Array

    @classmethod
    def none(cls) -> "Finished":
        return cls(jnp.zeros(WINDOW, jnp.float32), jnp.zeros(WINDOW, jnp.int32), jnp.zeros((), jnp.int32))

    def add(self, ended: jax.Array, returns: jax.Array, lengths: jax.Array) -> "Finished":
        """All three are `[time, env]`; the totals count where `ended`."""
        counts = jnp.cumsum(ended.ravel(), dtype=jnp.int32)
        # Only as many as the ring holds are looked up, the latest first.
        ranks = counts[-1] - jnp.arange(min(WINDOW, ended.size), dtype=jnp.int32)
        where = jnp.searchsorted(counts, ranks, method="compare_all" if ended.size <= WINDOW else "scan")
        slots = jnp.where(ranks > 0, (self.n + ranks - 1) % WINDOW, WINDOW)
        return Finished(
            self.returns.at[slots].set(returns.ravel()[where], mode="drop"),
            self.lengths.at[slots].set(lengths.ravel()[where], mode="drop"),
            self.n + counts[-1],
        )

    def move_to(self, log: EpisodeLog) -> None:
        returns, lengths, n = np.asarray(self.returns), np.asarray(self.lengths), int(self.n)
        slots = np.arange(max(0, n - WINDOW), n) % WINDOW
        log.extend(returns[slots], lengths[slots], n)
