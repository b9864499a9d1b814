"""The Pendulum datasets behind the offline records: two that anyone can collect, and two from public files."""

from pathlib import Path

from filelock import FileLock

from canter.config.paths import user_path
from canter.data.dataset import Dataset
from canter.data.loading import load_dataset
from canter.errors import DatasetError
from canter.inference.collecting import collect
from canter.trainer import Trainer

_ENV = "Pendulum-v1"
ORIGINS = {
    "expert": "100 episodes of SAC's preset, by `canter collect --stochastic`",
    "mixed": "200 episodes of that SAC with a fifth of its actions random, and 300 of random play",
    "imitation": "expert_models/pendulum_0/rollouts/final.npz from github.com/HumanCompatibleAI/imitation",
    "random": "pendulum_random_v1.1.0.h5 from Takuma Seno's d3rlpy",
    "imitation + random": "the imitation library's expert rollouts, joined with d3rlpy's pendulum_random_v1.1.0.h5",
}
# The share of random actions, the episodes, and the first one's seed.
_COLLECTED = {"expert": [(0.0, 100, 0)], "mixed": [(0.2, 200, 3000), (1.0, 300, 1000)]}
_FILES = {"imitation": "pendulum_final.npz", "random": "pendulum_random_v1.1.0.h5"}


class Datasets:
    """Collected ones are kept in `work`. The public files are looked for by name anywhere under `folder`."""

    def __init__(self, work: Path, folder: Path | None) -> None:
        self._work, self._folder = work, folder
        self._loaded: dict[str, Dataset] = {}

    def can_get(self, name: str) -> bool:
        return name in _COLLECTED or self._folder is not None

    def get(self, name: str) -> Dataset:
        if name not in self._loaded:
            if name in _COLLECTED:
                first, *rest = (self._collected(*recipe) for recipe in _COLLECTED[name])
            else:
                first, *rest = map(self._public, name.split(" + "))
            self._loaded[name] = first.join(*rest)
        return self._loaded[name]

    def _collected(self, epsilon: float, n_episodes: int, seed: int) -> Dataset:
        expert, path = self._work / "expert.safetensors", self._work / f"pendulum_{seed}-v0"
        with FileLock(self._work / "collecting.lock"):
            if not expert.exists():
                with Trainer("sac", _ENV, seed=1000) as trainer:
                    trainer.train(20_000)
                    trainer.save(expert, replay=False)
            if not path.exists():
                collect(expert, None, path, n_episodes, seed, deterministic=False, epsilon=epsilon)
        return load_dataset(path)

    def _public(self, name: str) -> Dataset:
        assert self._folder
        if (path := next(user_path(self._folder).rglob(_FILES[name]), None)) is None:
            raise DatasetError(f"There is no {_FILES[name]} under {self._folder}. It is {ORIGINS[name]}.")
        return load_dataset(path, time_limit=200)
