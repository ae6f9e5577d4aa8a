"""Sound files, as one channel at a projector's rate."""

from __future__ import annotations

import io

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

MAX_SECONDS = 1800

_SHORTEST = 0.1  # seconds. Silence is added up to this, since the engine's filters need a window to fill.
_UNKNOWN_LENGTH = 2**62  # frames, or more, in the header of a file that was written to a pipe


def samples(data: bytes, rate: int, name: str) -> NDArray[np.float32]:
    """Raises `ValueError`."""
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            mono = _resampled(file, rate, name)
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"{name} is damaged, or is not WAV, MP3, FLAC or Ogg: {error.error_string}"
        ) from None
    if not len(mono):
        raise ValueError(f"{name} is empty")
    if not np.isfinite(mono).all():
        raise ValueError(f"{name} is damaged: it has samples that are not numbers")
    return np.pad(mono, (0, max(0, int(_SHORTEST * rate) - len(mono))))


def _resampled(file: soundfile.SoundFile, rate: int, name: str) -> NDArray[np.float32]:
    """A second at a time, since the file may hold many channels at a high rate."""
    too_long = ValueError(f"{name} lasts over {MAX_SECONDS:,} seconds, which is the limit")
    if MAX_SECONDS * file.samplerate < file.frames < _UNKNOWN_LENGTH:
        raise too_long
    resampler = soxr.ResampleStream(file.samplerate, rate, 1, "float32")
    blocks, n_frames = [], 0
    while True:
        block = file.read(min(file.samplerate, 2**16), "float32", always_2d=True)
        n_frames += len(block)
        if n_frames > MAX_SECONDS * file.samplerate:
            raise too_long
        blocks.append(resampler.resample_chunk(block.mean(axis=1), last=not len(block)))
        if not len(block):
            return np.concatenate(blocks)
