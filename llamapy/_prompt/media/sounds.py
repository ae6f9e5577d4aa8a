"""Sound files, as one channel at a projector's rate.

FFmpeg decodes them to their end. The length in a header is often an estimate, or that of the first of several
joined files.
"""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator

import av
import numpy as np
from numpy.typing import NDArray

MAX_SECONDS = 1800

_SHORTEST = 0.1  # seconds. Silence is added up to this, since the engine's filters need a window to fill.
_FORMATS = "wav,w64,mp3,flac,ogg,aiff,au,caf"  # some others are playlists, which open files and URLs
_UNKNOWN_SIZE = 0x7F000000  # bytes, or more, in the header of a WAV file that was written to a pipe
_SLACK = 4096  # bytes by which a sound WAV file may differ from the size in its header


def samples(data: bytes, rate: int, name: str) -> NDArray[np.float32]:
    """Decode a whole file. Raises `ValueError` if any part of it would be lost."""
    _check_wav_size(data, name)
    sums, differences, count = [], [], 0
    try:
        for channels in _resampled(_frames(data), rate):
            count += channels.shape[1]
            if count > MAX_SECONDS * rate:
                raise ValueError(f"{name} lasts over {MAX_SECONDS:,} seconds, which is the limit")
            sums.append(channels.mean(axis=0))
            differences.append((channels[0] - channels[min(1, len(channels) - 1)]) / 2)
    except av.FFmpegError as error:
        raise ValueError(f"{name} is damaged, or is not WAV, MP3, FLAC or Ogg: {error.strerror}") from None
    if not count:
        raise ValueError(f"{name} is empty")
    mono, difference = np.concatenate(sums), np.concatenate(differences)
    if not np.isfinite(mono).all():
        raise ValueError(f"{name} is damaged: it has samples that are not numbers")
    if difference.std() > 4 * mono.std():  # the channels are in opposite phase, and cancel in their mean
        mono = difference
    return np.pad(mono, (0, max(0, int(_SHORTEST * rate) - len(mono))))


def _check_wav_size(data: bytes, name: str) -> None:
    """Refuse a WAV file that is cut short.

    FFmpeg stops at the end of the file or where the header says, whichever is first, without a word.
    """
    stated = 8 + int.from_bytes(data[4:8], "little")
    if not data.startswith(b"RIFF") or not 44 < stated < _UNKNOWN_SIZE:
        return
    has_tags = data[stated : stated + 3] == b"ID3"
    if len(data) < stated - _SLACK or (len(data) > stated + _SLACK and not has_tags):
        raise ValueError(
            f"{name} is cut short or damaged: its header gives {stated:,} bytes, but it has {len(data):,}"
        )


def _frames(data: bytes) -> Iterator[av.AudioFrame]:
    options = {"format_whitelist": _FORMATS}
    with av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="replace") as file:
        for stream in file.streams.audio[:1]:
            for packet in file.demux(stream):
                try:
                    yield from packet.decode()
                except av.InvalidDataError:
                    if file.format.name != "mp3":  # there, tags between the frames are usual
                        raise


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[NDArray[np.float32]]:
    """Yield resampled blocks, with a row for each channel.

    Joined files may each have their own rate and channels.
    """
    for _, run in itertools.groupby(frames, lambda each: (each.format.name, each.layout.name, each.rate)):
        resampler = av.AudioResampler("fltp", rate=rate)
        for frame in itertools.chain(run, [None]):
            for block in resampler.resample(frame):
                yield block.to_ndarray().astype(np.float32, copy=False)
