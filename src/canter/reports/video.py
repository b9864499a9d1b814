"""Frames to a GIF or an MP4, through FFmpeg as they come, so that a long episode takes no more memory."""

import contextlib
import itertools
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from canter.errors import InvalidHyperparameter, RlError
from canter.runs.writing import check_unused, replacing

# Browsers slow down a GIF of more than 50 frames a second. One palette for all frames would need them all at once.
_GIF_FILTERS = r"fps=min(source_fps\,50),split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
_ENCODINGS = {
    # By default it leaves out a pixel whose place in the palette is unchanged, even if the palette is not.
    ".gif": ["-vf", _GIF_FILTERS, "-gifflags", "0"],
    # Most players take only this pixel format, which needs an even width and height.
    ".mp4": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-movflags", "+faststart"],
}


def check_video_path(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in _ENCODINGS:
        raise InvalidHyperparameter(f"The video {path} must end in {' or '.join(_ENCODINGS)}.")
    check_unused(path, overwrite)
    _ffmpeg()


def write_video(path: Path, frames: Iterator[np.ndarray], fps: float) -> None:
    """Encode frames as a GIF or an MP4.

    `frames` are at least one, each `[height, width, 3]` bytes of one size.
    """
    first = next(frames)
    height, width, _ = first.shape
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", str(fps), "-i", "-"]
    with replacing(path) as scratch, tempfile.TemporaryFile() as errors:
        command = [_ffmpeg(), "-y", "-v", "error", *source, *_ENCODINGS[path.suffix.lower()], f"file:{scratch}"]
        with (
            contextlib.suppress(BrokenPipeError),  # FFmpeg has stopped, and says why itself.
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=errors) as process,
        ):
            assert process.stdin
            for frame in itertools.chain([first], frames):
                process.stdin.write(frame.tobytes())
        if process.wait():
            errors.seek(0)
            raise OSError(f"FFmpeg ended with status {process.returncode}: {errors.read().decode(errors='replace')}")


def _ffmpeg() -> str:
    try:
        import imageio_ffmpeg

        return imageio_ffmpeg.get_ffmpeg_exe()
    except (ImportError, RuntimeError) as error:
        raise RlError('Videos need imageio-ffmpeg: pip install ".[video]"') from error
