"""The output of llamapy's own processes."""

from __future__ import annotations

import io
import sys


def write_in_utf8() -> None:
    """Have stdout and stderr pass any text on as it is.

    On Windows, a pipe or a file would get the system's code page, and other line endings.
    """
    for stream, errors in ((sys.stdout, "surrogateescape"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors, newline="\n")
