"""Fetches only the header of a GGUF file on the hub, into a sparse file of the whole one's size.

The engine can describe such a file, and lay it out. Its weights are all zero, so it must never be loaded.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from .._util.errors import LoadError

_LEAST = 2**16  # bytes of one request
_USUAL = 2**23  # bytes. A header with 128,000 tokens has about that many.
_LONGEST = 2**28
_MAKE_SPARSE = 0x900C4  # FSCTL_SET_SPARSE

# GGUF's types of value, by their numbers. The others have a fixed size.
_STRING, _ARRAY = 8, 9
_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


class _Damaged(Exception):
    """The header cannot be followed any further. The engine will say what is wrong with it."""


def fetch_header(repository: str, name: str, revision: str | None, target: Path) -> None:
    """Write the file's stand-in at `target`. Raises `LoadError`, and the errors of the hub's client."""
    remote = _RemoteFile(huggingface_hub.hf_hub_url(repository, name, revision=revision))
    with suppress(_Damaged):
        _pass_header(remote)
    with target.open("wb") as file:
        file.write(remote.start)
        if len(remote.start) < remote.size:
            _extend(file, remote.size)


class _RemoteFile:
    """Reads a file from its start, and fetches more of it as that is needed."""

    def __init__(self, url: str) -> None:
        self._url, self._at = url, 0
        self.start, self.size = bytearray(), 0
        self._fetch(_LEAST)

    def number(self, form: str) -> int:
        at = self._at
        self.skip(struct.calcsize(form))
        value: int = struct.unpack_from(form, self.start, at)[0]
        return value

    def skip(self, count: int) -> None:
        self._at += count
        if self._at > len(self.start):
            if self._at > min(self.size, _LONGEST):
                raise _Damaged
            # Nothing says how long a header is. A larger model tends to have a larger vocabulary.
            self._fetch(max(self._at, len(self.start) * 5 // 4 + _LEAST, min(self.size // 200, _USUAL)))

    def _fetch(self, end: int) -> None:
        span = {"Range": f"bytes={len(self.start)}-{end - 1}", "Accept-Encoding": "identity"}
        with get_session().stream(
            "GET",
            self._url,
            headers=build_hf_headers() | span,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            follow_redirects=True,
        ) as response:
            hf_raise_for_status(response)
            if response.status_code == 206:
                self.size = int(response.headers["Content-Range"].rpartition("/")[2])
            else:  # a mirror may know no ranges
                self.start, self.size = bytearray(), int(response.headers["Content-Length"])
            for chunk in response.iter_bytes():
                self.start += chunk
                if len(self.start) > end:
                    break
        if len(self.start) < min(end, self.size):
            raise LoadError("the hub sent less than was asked for")


def _pass_header(file: _RemoteFile) -> None:
    if file.number("<I").to_bytes(4, "little") != b"GGUF":
        raise _Damaged
    file.skip(4)  # the version
    n_tensors, n_values = file.number("<Q"), file.number("<Q")
    for _ in range(n_values):
        _pass_values(file, _STRING, 1)  # the key
        kind = file.number("<I")
        kind, count = (file.number("<I"), file.number("<Q")) if kind == _ARRAY else (kind, 1)
        _pass_values(file, kind, count)
    for _ in range(n_tensors):
        _pass_values(file, _STRING, 1)
        file.skip(8 * file.number("<I") + 12)  # the shape, the type and the offset


def _pass_values(file: _RemoteFile, kind: int, count: int) -> None:
    if kind == _STRING:
        for _ in range(count):
            file.skip(file.number("<Q"))
    elif kind in _SIZES:
        file.skip(count * _SIZES[kind])
    else:
        raise _Damaged


def _extend(file: BinaryIO, size: int) -> None:
    """Lengthen a file without taking room on the disk."""
    if sys.platform == "win32":
        import msvcrt

        handle, written = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
        control = ctypes.windll.kernel32.DeviceIoControl
        control(handle, _MAKE_SPARSE, None, 0, None, 0, ctypes.byref(written), None)
    file.seek(size - 1)
    file.write(b"\0")
