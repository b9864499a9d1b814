import shutil

import numpy as np
import pytest

from canter import Callback, CheckpointError, Trainer
from canter.training.checkpoint import replay
from canter.training.checkpoint.replay import Ring, SavedReplay, remove_unlisted, write_pieces
from tests.support import TINY_REPLAY, assert_same_tensors, saved
from tests.training.test_host_replay import Keeper, stacked


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(replay, "INLINE_BYTES", 500)
    monkeypatch.setattr(replay, "PIECE_BYTES", 400)
    monkeypatch.setattr("canter.runs.member.draw_curve", lambda *_: None)


def restored(folder, rings):
    stored = SavedReplay({}, lambda: None, rings, folder)
    stored.fill(arrays := stored.read())
    return arrays["x"]


@pytest.mark.parametrize("seed", range(6))
def test_pieces_give_back_a_ring_that_envs_fill_at_their_own_pace(seed, tmp_path):
    rng = np.random.default_rng(seed)
    length, heads, listed = int(rng.integers(5, 120)), np.zeros(1 + seed % 3, int), {}
    rows = np.zeros((length, len(heads), 2), np.int64)
    for _ in range(25):
        for env, count in enumerate(rng.integers(1, rng.choice([3, 12, 150]), len(heads))):
            for _ in range(count):
                rows[heads[env] % length, env], heads[env] = rng.integers(2**40, size=2), heads[env] + 1
        filled, earlier = rows[: heads.max()], listed and (listed, restored(tmp_path, listed))
        listed = write_pieces(tmp_path, {"x": Ring.of(filled, int(heads.min()), int(heads.max()))}, listed)
        if earlier:  # As a kill before the checkpoint is replaced would leave it.
            np.testing.assert_array_equal(restored(tmp_path, earlier[0]), earlier[1])
        remove_unlisted(tmp_path, listed)
        np.testing.assert_array_equal(restored(tmp_path, listed), filled)
        assert sum(piece.stop - piece.start for piece in listed["x"].pieces) <= 3 * length + 25


def test_a_save_writes_what_is_new_and_not_what_is_held(tmp_path):
    rows, read = np.arange(5_000.0)[:, None], []

    def ring(head):
        return {"x": Ring(lambda a, b: read.append(b - a) or rows[a:b], rows.shape, rows.dtype, head, head)}

    listed = write_pieces(tmp_path, ring(5_000), {})
    for head in range(5_005, 5_500, 5):
        read.clear()
        listed = write_pieces(tmp_path, ring(head), listed)
        assert sum(read) <= 5 + 400 // 8 // 4
    assert len(listed["x"].pieces) <= 100 + 500 // 12


KINDS = {
    "device": lambda **options: Trainer("dqn", "CartPole-v1", TINY_REPLAY | {"prioritized": True}, **options),
    "host": lambda **options: Trainer("dqn", "CartPole-v1", TINY_REPLAY | {"replay_storage": "host"}, **options),
    "frames": lambda **options: Trainer(Keeper(batch_size=4, n_envs=2), stacked(length=3, side=4), **options),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.extended
def test_each_periodic_checkpoint_has_the_whole_replay(kind, tmp_path):
    own = {"algorithm": Keeper, "env": stacked(length=3, side=4)} if kind == "frames" else {}

    class Compare(Callback):
        every, before, compared = 1, None, 0

        def on_step(self, trainer, metrics):
            if self.before and trainer.num_timesteps % 80 == 0:
                killed = shutil.copytree(tmp_path / "run", tmp_path / str(trainer.num_timesteps))
                assert_same_tensors(saved(Trainer.from_checkpoint(killed, **own), tmp_path)[1], self.before)
                Compare.compared += 1
            self.before = saved(trainer, tmp_path)[1]

    KINDS[kind](log_dir=tmp_path / "run", checkpoint_seconds=0, callbacks=[Compare()]).train(168)
    assert list((tmp_path / "run" / "replay").glob("*.piece"))
    Trainer.from_checkpoint(tmp_path / "run", **own, checkpoint_seconds=0, callbacks=[Compare()]).train(160)
    assert Compare.compared == 4


def test_a_replay_that_began_again_after_a_resume_is_saved_whole(tmp_path):
    first = KINDS["device"]()
    first.train(56)
    first.save(tmp_path / "bare", replay=False)
    trainer = Trainer.from_checkpoint(tmp_path / "bare", log_dir=tmp_path / "run", checkpoint_seconds=0)
    with pytest.warns(UserWarning, match="no replay"):
        trainer.train(304)
    assert_same_tensors(saved(Trainer.from_checkpoint(tmp_path / "run"), tmp_path)[1], saved(trainer, tmp_path)[1])


def test_a_checkpoint_without_its_pieces_acts_but_is_not_trained_or_replaced(tmp_path):
    trainer = KINDS["device"](log_dir=tmp_path)
    trainer.train(96)
    next((tmp_path / "replay").iterdir()).unlink()
    before, loaded = (tmp_path / "checkpoint.safetensors").read_bytes(), Trainer.from_checkpoint(tmp_path)
    assert loaded.predict(np.ones(4)) == trainer.predict(np.ones(4))
    with pytest.raises(CheckpointError, match="Copy the whole run folder"):
        loaded.train(8)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before
    trainer.train(8)
    assert_same_tensors(saved(Trainer.from_checkpoint(tmp_path), tmp_path)[1], saved(trainer, tmp_path)[1])
