"""What a run records of the one whose weights it started from."""

import msgspec


class Origin(msgspec.Struct, kw_only=True, frozen=True):
    """The source of a run's `init_from` or `teacher`.

    `path` is None for a Trainer, and `checksum` is of the weights. `took` and `left` are for people to read.

    `tanh_mean` is that of the actor, if it is of a kind that has one. `envs` are the old and the new, if they differ.
    """

    path: str | None
    algorithm: str
    step: int
    checksum: str
    tanh_mean: bool | None = None
    took: list[str] = []
    left: list[str] = []
    envs: tuple[str, str] | None = None

    def __str__(self) -> str:
        left = f" Did not take {'; nor '.join(self.left)}." if self.left else ""
        took = " and ".join(filter(None, [", ".join(self.took[:-1]), *self.took[-1:]]))
        envs = " The env differs: it was {}, and is now {}.".format(*self.envs) if self.envs else ""
        return f"From {self.path or 'a Trainer'} ({self.algorithm} at step {self.step:,}), took {took}.{left}{envs}"
