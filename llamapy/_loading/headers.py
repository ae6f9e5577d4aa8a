"""Fetches only the header of a GGUF file on the hub, into a sparse file of the whole one's size.

The engine can describe such a file, and lay it out. Its weights are all zero, so it must never be loaded.
"""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path
from typing import BinaryIO

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from .._safe.gguf_file import has_whole_header
from .._util.errors import LoadError

_LEAST = 2**16  # bytes of one request
_USUAL = 2**23  # bytes. A header with 128,000 tokens has about that many.
_LONGEST = 2**28
_MAKE_SPARSE = 0x900C4  # FSCTL_SET_SPARSE


def fetch_header(repository: str, name: str, revision: str | None, target: Path, has_tokens: bool) -> None:
    """Write the file's stand-in at `target`. Raises `LoadError`, and the errors of the hub's client.

    Nothing says how long a header is, so a quarter more is fetched until the engine can read it.
    """
    url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
    with target.open("wb+", buffering=0) as file:
        size = _append(url, file, _LEAST)
        first_guess = min(size // 200, _USUAL) if has_tokens else 0
        while file.tell() < size and not has_whole_header(target):
            if file.tell() > _LONGEST:
                raise LoadError(f"{name} has a damaged header, or one of over {_LONGEST >> 20} MiB")
            _append(url, file, max(_LEAST, file.tell() // 4, first_guess - file.tell()))
        if file.tell() < size:
            _extend(file, size)


def _append(url: str, file: BinaryIO, count: int) -> int:
    """Add up to `count` of the next bytes to the file, and return the size of the whole."""
    start, end = file.tell(), file.tell() + count
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream(
        "GET", url, headers=headers, timeout=timeout, follow_redirects=True
    ) as response:
        hf_raise_for_status(response)
        if response.status_code != 206:  # a mirror may know no ranges
            file.seek(0)
        size = int(
            response.headers.get("Content-Range", "").rpartition("/")[2] or response.headers["Content-Length"]
        )
        for chunk in response.iter_bytes():
            file.write(chunk)
            if file.tell() >= end:
                break
    if file.tell() < min(end, size):
        raise LoadError("the hub sent less than was asked for")
    return size


def _extend(file: BinaryIO, size: int) -> None:
    """Lengthen a file without taking room on the disk."""
    if sys.platform == "win32":
        import msvcrt

        handle, written = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.c_ulong()
        ctypes.windll.kernel32.DeviceIoControl(
            handle, _MAKE_SPARSE, None, 0, None, 0, ctypes.byref(written), None
        )
    file.seek(size - 1, os.SEEK_SET)
    file.write(b"\0")
