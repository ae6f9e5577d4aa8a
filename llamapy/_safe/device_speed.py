"""Times the GPUs, to find those that would hold the others back."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .. import native
from .._util.errors import DeviceError
from . import log, process
from .devices import DeviceHandle

_MUCH_SLOWER = 2.5  # times
_WINDOW = 0.1  # seconds
_ROUNDS = 2  # the better counts, since other work may have had the device for a moment

_seconds: dict[str, float] = {}  # of one product, by the device's name


def much_slower(gpus: Sequence[DeviceHandle]) -> list[DeviceHandle]:
    """List the GPUs that are much slower than the fastest, the slowest first. Raises `DeviceError`.

    Each is timed once in a process. Cards of one make are not timed at all.
    """
    if len({gpu.description for gpu in gpus}) < 2:
        return []
    untimed, times = [gpu for gpu in gpus if gpu.name not in _seconds], dict[str, float]()
    for gpu in untimed * _ROUNDS:
        times[gpu.name] = min(times.get(gpu.name, math.inf), time_product(gpu))
    _seconds.update(times)
    limit = _MUCH_SLOWER * min(_seconds[gpu.name] for gpu in gpus)
    return sorted((gpu for gpu in gpus if _seconds[gpu.name] > limit), key=lambda gpu: -_seconds[gpu.name])


def time_product(gpu: DeviceHandle) -> float:
    """Measure the seconds that a GPU takes to multiply a large matrix by a vector."""
    process.claim_compute()
    with log.explained(DeviceError, f"cannot time {gpu.name}"), process.loading(gpu.turn):
        return native.llamapy_time_product(gpu.pointer, _WINDOW)
