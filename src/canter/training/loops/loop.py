"""What every loop does: take a learner through iterations of collecting and updating."""

from abc import ABC, abstractmethod

from canter.envs.vec_env import HostEnvs
from canter.runs.tensor_file import Tensors


class Loop(ABC):
    """The interface of a training loop.

    `envs` are the Python envs that it steps in this process, if any.
    """

    envs: HostEnvs | None = None
    leaves_python_idle = False

    @abstractmethod
    def run(self, n_iterations: int) -> None:
        """Signals are held. It may stop after fewer iterations if one comes."""

    def metrics(self, for_row: bool) -> dict[str, float]:
        """Its own, beside the algorithm's."""
        return {}

    def tensors(self) -> Tensors:
        """What a checkpoint needs for it to go on exactly. A Python env's own state cannot be saved."""
        return {}

    def restart_episodes(self) -> None:  # noqa: B027
        """Its `envs` have been used for something else."""

    def close(self) -> None:  # noqa: B027
        """End its envs and processes."""
