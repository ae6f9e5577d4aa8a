"""The engine's log, for programs that silence or collect it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger("llamapy.engine")

_GGML_LEVELS = {logging.DEBUG: 1, logging.INFO: 2, logging.WARNING: 3, logging.ERROR: 4}


class _Callback(logging.Handler):
    def __init__(self, function: Callable[[int, bytes, Any], object], user_data: Any) -> None:
        super().__init__()
        self._function, self._user_data = function, user_data

    def emit(self, record: logging.LogRecord) -> None:
        self._function(_GGML_LEVELS[record.levelno], f"{record.getMessage()}\n".encode(), self._user_data)


def set_verbose(verbose: bool) -> None:
    logger.setLevel(logging.DEBUG if verbose else logging.ERROR)


def llama_log_set(log_callback: Callable[[int, bytes, Any], object] | None, user_data: Any = None) -> None:
    """Send each line of the engine's log to `log_callback`, and nowhere else. None undoes that."""
    for handler in [each for each in logger.handlers if isinstance(each, _Callback)]:
        logger.removeHandler(handler)
    if log_callback:
        logger.addHandler(_Callback(log_callback, user_data))
    logger.setLevel(logging.DEBUG if log_callback else logging.NOTSET)
    logger.propagate = not log_callback
