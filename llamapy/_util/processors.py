"""Counts the CPU's performance cores.

The engine's threads wait for each other after every operation, so one on an efficiency core slows them all.
Hyperthreads share the vector units, and so count once.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

_WEAK = 0.8  # of the best core's capacity. Alike cores that differ only in their top clock are above this.


def on_linux(allowed: Collection[int], devices: Path = Path("/sys/devices")) -> int:
    """Count the performance cores among the `allowed` CPUs, or all of those if none is one."""

    def read(name: str) -> str:
        with suppress(OSError):
            return (devices / name).read_text().strip()
        return ""

    efficient = _cpu_list(read("cpu_atom/cpus"))  # Intel's
    capacities = {cpu: int(read(f"system/cpu/cpu{cpu}/cpu_capacity") or 0) for cpu in allowed}  # Arm's
    least = min(capacities.values())
    if not efficient and least < _WEAK * max(capacities.values()):
        efficient = {cpu for cpu, capacity in capacities.items() if capacity == least}
    chosen = set(allowed) - efficient or allowed
    return len({read(f"system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in chosen})


def _cpu_list(text: str) -> set[int]:
    """Parse the kernel's list of CPUs, as in "0-7,16"."""
    ranges = (part.split("-") for part in text.split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def on_macos(sysctl: Callable[[str], bytes]) -> int:
    """Count the performance cores, or return 0 for a processor that does not describe its kinds."""
    levels = itertools.takewhile(
        lambda level: sysctl(f"{level}.physicalcpu"), (f"hw.perflevel{n}" for n in itertools.count())
    )
    strong = [level for level in levels if not sysctl(f"{level}.name").startswith(b"Efficiency")]
    return sum(int.from_bytes(sysctl(f"{level}.physicalcpu"), sys.byteorder) for level in strong)


def on_windows(records: bytes) -> int:
    """Count the cores of the highest class in their `SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX`."""
    classes, offset = [], 0
    while offset < len(records):
        size, efficiency_class = struct.unpack_from("<4xIxB", records, offset)
        classes.append(efficiency_class)
        offset += size
    return sum(each > min(classes) for each in classes) or len(classes)


def performance_cores(allowed: Collection[int]) -> int:
    """Count the performance cores, or return 0 where the system does not tell."""
    if sys.platform == "darwin":
        return on_macos(sysctl)
    if sys.platform == "win32":
        buffer, size = ctypes.create_string_buffer(2**17), ctypes.c_ulong(2**17)
        is_read = ctypes.windll.kernel32.GetLogicalProcessorInformationEx(0, buffer, ctypes.byref(size))
        return on_windows(buffer.raw[: size.value]) if is_read else 0
    return on_linux(allowed) if sys.platform == "linux" else 0


def sysctl(name: str) -> bytes:
    buffer, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), buffer, ctypes.byref(size), None, ctypes.c_size_t()
    )
    return b"" if failed else buffer.raw[: size.value]
