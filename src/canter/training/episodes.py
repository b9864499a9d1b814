"""The returns and lengths of finished training episodes."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.envs.infos import column_of, means_of

WINDOW = 100
_JUDGED = 500


class EpisodeLog:
    """The last `WINDOW` episodes, and the count of all.

    To judge a run by, `latest` has more of the last returns, and `first` gathers the earliest, unless it is None.
    `infos` has the numbers that each recent episode reported as it ended: those of `info_keys`, and its success.
    """

    def __init__(
        self,
        count: int = 0,
        recent: Iterable[Any] = (),
        first: Iterable[float] | None = None,
        infos: Iterable[dict[str, float]] = (),
    ) -> None:
        self.info_keys: Sequence[str] = ()
        self.infos, self._reported = deque(infos, WINDOW), dict[str, bool]()
        self.count, self.first = count, None if first is None else list(first)
        self.recent: deque[tuple[float, int]] = deque(((float(r), int(n)) for r, n in recent), WINDOW)
        self.latest = deque((total for total, _ in self.recent), _JUDGED)

    def extend(
        self,
        returns: np.ndarray,
        lengths: np.ndarray,
        infos: Sequence[dict[str, float]] | None = None,
        count: int | None = None,
    ) -> None:
        self.infos.extend(infos or [{}] * len(returns))
        self.recent.extend(zip(returns.tolist(), lengths.tolist(), strict=True))
        self.count += len(returns) if count is None else count
        self._note(returns.tolist())

    def take(self) -> "EpisodeLog":
        """Move everything into a new log."""
        taken, self.count = EpisodeLog(self.count, self.recent, infos=self.infos), 0
        self.recent.clear()
        self.infos.clear()
        return taken

    def join(self, later: "EpisodeLog") -> None:
        self.recent.extend(later.recent)
        self.infos.extend(later.infos)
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
        means = {"mean_reward": sum(returns) / n, "mean_length": sum(lengths) / n, "episodes": self.count}
        if not (self._reported or any(self.infos)):
            return means
        columns = {key: column_of(self.infos, key) for key in sorted({*self._reported}.union(*self.infos))}
        for key, values in columns.items():
            if not np.isnan(values).all():
                self._reported[key] = self._reported.get(key, True) and bool(np.isin(values, (0, 1)).all())
            elif self._reported.get(key):  # A flag that no recent episode has set.
                values[:] = 0
        return means | means_of(columns)


def add_rewards(returns: jax.Array, lost: jax.Array, rewards: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A step of Kahan's summation: the new returns, and what rounding has now `lost` of them."""
    added = rewards + lost
    total = returns + added
    return total, added - (total - returns)


class Finished(NamedTuple):
    """The last `WINDOW` episodes that ended within one compiled call, as a ring."""

    returns: jax.Array
    lengths: jax.Array
    n: jax.Array
    infos: dict[str, jax.Array]

    @classmethod
    def none(cls, info_keys: Iterable[str] = ()) -> "Finished":
        reals = jnp.zeros(WINDOW, jnp.float32)
        return cls(reals, jnp.zeros(WINDOW, jnp.int32), jnp.zeros((), jnp.int32), dict.fromkeys(info_keys, reals))

    def add(self, ended: jax.Array, returns: jax.Array, lengths: jax.Array, infos: dict[str, jax.Array]) -> "Finished":
        """All are `[time, env]`; the totals count where `ended`, but not those of a staggered first episode."""
        counts = jnp.cumsum((ended & (lengths > 0)).ravel(), dtype=jnp.int32)
        # Only as many as the ring holds are looked up, the latest first.
        ranks = counts[-1] - jnp.arange(min(WINDOW, ended.size), dtype=jnp.int32)
        where = jnp.searchsorted(counts, ranks, method="compare_all" if ended.size <= WINDOW else "scan")
        slots = jnp.where(ranks > 0, (self.n + ranks - 1) % WINDOW, WINDOW)
        returns, lengths, infos = jax.tree.map(
            lambda ring, totals: ring.at[slots].set(totals.ravel()[where], mode="drop"),
            (self.returns, self.lengths, self.infos),
            (returns, lengths, infos),
        )
        return Finished(returns, lengths, self.n + counts[-1], infos)

    def move_to(self, log: EpisodeLog) -> None:
        returns, lengths, n = np.asarray(self.returns), np.asarray(self.lengths), int(self.n)
        slots = np.arange(max(0, n - WINDOW), n) % WINDOW
        columns = {key: np.asarray(ring)[slots].tolist() for key, ring in self.infos.items()}
        infos = [
            {k: x for k, x in zip(columns, row, strict=True) if math.isfinite(x)}
            for row in zip(*columns.values(), strict=True)
        ]
        log.extend(returns[slots], lengths[slots], infos, n)
