"""Writing one learner's checkpoints, and bringing back the replay that one held."""

import warnings
from pathlib import Path

import msgspec

from canter.envs.jax_env import seed_words
from canter.runs import signals
from canter.runs.folder import CHECKPOINT
from canter.runs.tensor_file import Tensors
from canter.runs.writing import writing_to
from canter.training.checkpoint.file import CHECKPOINT_FILE, Header
from canter.training.checkpoint.replay import (
    Ring,
    SavedReplay,
    SavedRing,
    is_large,
    remove_unlisted,
    whole,
    write_pieces,
)
from canter.training.learner import Learner


class Saver:
    """Writes a learner's checkpoints, with its replay buffer.

    `saved` is the replay of the checkpoint that was loaded. It stays on disk until training or a save needs it.
    """

    def __init__(self, learner: Learner, seed: int, saved: SavedReplay | None = None) -> None:
        self._learner, self._seed, self._saved, self._is_open = learner, seed, saved, False
        self._expects_replay = True
        self._pieces: dict[Path, dict[str, SavedRing]] = {saved.folder.resolve(): dict(saved.rings)} if saved else {}

    def open_replay(self) -> None:
        learner = self._learner
        if self._is_open or not learner.store.keeps_steps:
            return
        if self._saved is None and learner.iterations and self._expects_replay:
            warnings.warn("The checkpoint holds no replay, so training goes on with an empty one.", stacklevel=2)
        seed = int(seed_words(self._seed, 5, learner.iterations)[0])
        with signals.held():
            if held := learner.store.open(self._saved and learner.state.learning.replay, self._saved, seed):
                learner.state = learner.state.with_learning(replay=held)
            self._is_open, self._saved = True, None

    def forget_replay(self) -> bool:
        """Go on with an empty one in place of the saved one, and return whether there was one."""
        had_one = self._saved is not None
        self._saved, self._pieces, self._expects_replay = None, {}, False
        return had_one

    def write_file(self, path: Path, header: Header, tensors: Tensors, replay: bool) -> None:
        """One file that stands alone."""
        small, rings = self._replay() if replay else ({}, {})
        CHECKPOINT_FILE.write(path, header, tensors | small | whole(rings))

    def write_in(self, folder: Path, header: Header, tensors: Tensors) -> None:
        """A run folder's checkpoint. A large replay goes beside it, and only as far as it has changed."""
        (small, rings), folder = self._replay(), folder.resolve()
        listed = write_pieces(folder, rings, self._pieces.get(folder, {})) if is_large(rings) else {}
        header = msgspec.structs.replace(header, replay_rings=listed)
        CHECKPOINT_FILE.write(folder / CHECKPOINT, header, tensors | small | ({} if listed else whole(rings)))
        self._pieces = {folder: listed}
        with writing_to(folder):
            remove_unlisted(folder, listed)

    def _replay(self) -> tuple[Tensors, dict[str, Ring]]:
        if self._saved:
            self.open_replay()
        learner = self._learner
        n_added = learner.iterations * learner.rule.steps_per_iteration
        return learner.store.tensors(learner.state.learning.replay, n_added) if self._is_open else ({}, {})
