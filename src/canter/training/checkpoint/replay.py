"""Replay on disk. A large one lies beside the checkpoint in pieces, so that a save writes only what is new."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from canter.errors import CheckpointError
from canter.runs.folder import PIECE, REPLAY, matching
from canter.runs.tensor_file import TensorFile, Tensors

INLINE_BYTES = 128 * 2**20
PIECE_BYTES = 64 * 2**20


class Ring(NamedTuple):
    """The filled rows of a ring buffer, which `read(start, stop)` gives. The row of position p is `p % shape[0]`.

    All that has been written lies before position `high`, and nothing before `low` will be written again.
    """

    read: Callable[[int, int], np.ndarray]
    shape: tuple[int, ...]
    dtype: np.dtype
    low: int
    high: int

    @classmethod
    def of(cls, rows: np.ndarray, low: int, high: int) -> "Ring":
        return cls(lambda start, stop: rows[start:stop], rows.shape, rows.dtype, low, high)

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape[1:])) * self.dtype.itemsize


class Piece(msgspec.Struct, frozen=True):
    """The rows of the positions from `start` up to `stop`."""

    file: Annotated[str, msgspec.Meta(pattern=rf"\A{PIECE}\Z")]
    start: int
    stop: int


class SavedRing(msgspec.Struct):
    """A `Ring` as a header lists it. Later pieces overwrite earlier ones."""

    shape: tuple[int, ...]
    dtype: str
    low: int
    high: int
    pieces: list[Piece]


PIECE_FILE = TensorFile("canter_replay_format", Piece)


class SavedReplay(NamedTuple):
    """What a checkpoint in `folder` holds of replay. `check` verifies `tensors`, which may still lie in the file."""

    tensors: Tensors
    check: Callable[[], None]
    rings: Mapping[str, SavedRing]
    folder: Path

    def read(self) -> Tensors:
        """Rings that lie in pieces are zeros, which take no memory, until `fill`."""
        self.check()
        return self.tensors | {name: np.zeros(ring.shape, ring.dtype) for name, ring in self.rings.items()}

    def fill(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, ring in self.rings.items():
            for piece in ring.pieces:
                if not (path := self.folder / REPLAY / piece.file).is_file():
                    raise CheckpointError(
                        f"This checkpoint's replay lies in the folder {REPLAY} beside it, but {path} is missing. Copy "
                        "the whole run folder; or to go on with no replay, save with replay=False and load that."
                    )
                (found, tensors), first = PIECE_FILE.read(path), piece.start % ring.shape[0]
                if found != piece:
                    raise CheckpointError(f"{path} is not the piece of replay that the checkpoint lists.")
                arrays[name][first : first + piece.stop - piece.start] = tensors["rows"]


def whole(rings: Mapping[str, Ring]) -> Tensors:
    return {name: ring.read(0, ring.shape[0]) for name, ring in rings.items()}


def is_large(rings: Mapping[str, Ring]) -> bool:
    return sum(ring.shape[0] * ring.row_bytes for ring in rings.values()) > INLINE_BYTES


def write_pieces(folder: Path, rings: Mapping[str, Ring], before: Mapping[str, SavedRing]) -> dict[str, SavedRing]:
    """Write what has changed since `before`. No file is altered, so the checkpoint that lists those stays whole."""
    return {name: _write_ring(folder / REPLAY, ring, before.get(name)) for name, ring in rings.items()}


def remove_unlisted(folder: Path, rings: Mapping[str, SavedRing]) -> None:
    listed = {piece.file for ring in rings.values() for piece in ring.pieces}
    for file in matching(folder / REPLAY, PIECE):
        if file.name not in listed:
            file.unlink(missing_ok=True)


def _write_ring(folder: Path, ring: Ring, before: SavedRing | None) -> SavedRing:
    length, most = ring.shape[0], max(1, PIECE_BYTES // max(1, ring.row_bytes))
    start, pieces = ring.high - length, list[Piece]()
    # A ring that grew after it had wrapped has moved its rows.
    in_place = before and (before.shape[0] == length or before.high <= before.shape[0])
    if before and in_place and all((folder / piece.file).is_file() for piece in before.pieces):
        pieces, changed = [piece for piece in before.pieces if piece.stop > start], before.low
        if pieces and pieces[-1].stop - pieces[-1].start < most // 4:  # Short pieces would pile up.
            changed = min(changed, pieces[-1].start)
        start = max(start, changed)
        pieces = [piece for piece in pieces if piece.start < start and start > ring.high - length]
    for first, stop in _spans(start, ring.high, length, most):
        pieces.append(piece := Piece(f"{uuid.uuid4().hex}.piece", first, stop))
        rows: Any = ring.read(first % length, first % length + stop - first)
        PIECE_FILE.write(folder / piece.file, piece, {"rows": rows})
    return SavedRing(ring.shape, ring.dtype.name, ring.low, ring.high, pieces)


def _spans(start: int, stop: int, length: int, most: int) -> Iterator[tuple[int, int]]:
    """Runs of at most `most` positions, none of which passes the ring's end."""
    while start < stop:
        end = min(stop, start + most, start - start % length + length)
        yield start, end
        start = end
