"""Reads from the engine's log why a call failed."""

from __future__ import annotations

import logging
import re

from .._util.errors import DeviceMemoryError, Error
from .._util.library import Line, captures

# The last is how a backend refuses a tensor that is larger than the device can address.
_OUT_OF_MEMORY = re.compile(
    r"(failed|unable) to allocate|(out of|insufficient) memory|bad.alloc|Cannot allocate"
    r"|cannot run the operation \(NONE\)",
    re.I,
)


def _failure(kind: type[Error], what: str, lines: list[Line], cause: str) -> Error:
    """Make an error that carries the engine's reason; a `DeviceError` if that was lack of memory."""
    reasons = [line.text for line in lines if line.level >= logging.ERROR]
    reasons = reasons or [line.text for line in lines if line.level >= logging.WARNING][-1:]
    reasons.append(cause)
    # Each line starts with the name of the function that wrote it, and an assertion with its source path.
    plain = (re.sub(r"^(\w+: )|\S*[/\\](?=[\w-]+\.\w+:\d+: )", "", reason).strip() for reason in reasons)
    reason = "; ".join(dict.fromkeys(filter(None, plain))) or "llama.cpp gave no reason"
    reason = reason.replace("std::bad_alloc", "failed to allocate memory")
    return (DeviceMemoryError if _OUT_OF_MEMORY.search(reason) else kind)(f"{what}: {reason}")


class explained:
    """Capture the log, and give any plain `Error` raised inside its kind and the engine's reason."""

    # Not a generator, whose cost would show in each token's step.
    def __init__(self, kind: type[Error], what: str) -> None:
        self._kind, self._what = kind, what

    def __enter__(self) -> list[Line]:
        lines: list[Line] = []
        captures.stack.append(lines)
        return lines

    def __exit__(self, kind: type[BaseException] | None, error: object, _traceback: object) -> None:
        lines = captures.stack.pop()
        if kind is Error:
            raise _failure(self._kind, self._what, lines, str(error)) from None
