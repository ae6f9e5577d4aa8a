"""How many cores, how much memory and how many files this process may really use."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from . import processors

_CGROUPS = Path("/sys/fs/cgroup")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def _groups(root: Path) -> Iterator[Path]:
    """Yield each control group from the root, which is a container's own, down to this process's."""
    yield root
    with suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        for part in Path(own).parts:
            root /= part
            yield root


def _numbers(*files: Path) -> list[float]:
    """Return the numbers in these files, or none if a file is absent or says that there is no limit."""
    try:
        values = [float(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return values if all(value > 0 for value in values) else []


def cpu_quota(root: Path = _CGROUPS) -> float:
    limits = [_numbers(group / "cpu.max") for group in _groups(root)]
    limits.append(_numbers(root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"))
    return min((quota / period for quota, period in filter(None, limits)), default=math.inf)


def allowed_cpus() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))


@functools.cache
def _machine_cores(allowed: frozenset[int]) -> int:
    physical = processors.performance_cores(allowed) or psutil.cpu_count(logical=False) or len(allowed)
    return max(1, int(min(physical, cpu_quota())))  # a thread past the quota stalls the others


def cores() -> int:
    """Say how many threads can compute in step with each other."""
    return _machine_cores(allowed_cpus())


def busy_seconds(cpus: frozenset[int]) -> float:
    """Say how long these CPUs have run anything but work of a lower priority, which gives way to ours."""
    fields = ["user", "system"]
    if sys.platform != "win32" and os.nice(0) > 0:
        fields.append("nice")
    times = (each for cpu, each in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus)
    return float(sum(getattr(each, name) for each in times for name in fields))


def _available_in_machine() -> int:
    memory = psutil.virtual_memory()
    if sys.platform == "darwin":  # psutil leaves out what macOS would reclaim, such as files in use
        percent = int.from_bytes(processors.sysctl("kern.memorystatus_level"), sys.byteorder)
        return int(max(memory.available, memory.total * percent // 100))
    return int(memory.available)


def available_memory(root: Path = _CGROUPS) -> int:
    """Return the bytes that this process can still take, within its machine, its group and its limits."""
    limits = [limit for group in _groups(root) for limit in _numbers(group / "memory.max")]
    limits += _numbers(root / "memory/memory.limit_in_bytes")
    process = psutil.Process()
    own = process.memory_info()
    unreclaimable = own.rss - getattr(own, "shared", 0)
    free = [_available_in_machine(), *(limit - unreclaimable for limit in limits)]
    if sys.platform == "linux":
        for kind, used in ((psutil.RLIMIT_AS, own.vms), (psutil.RLIMIT_DATA, own.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(max(0, limit - used))
    return int(min(free))


def return_large_blocks() -> None:
    """Have this process give large blocks back to the system as soon as they are freed.

    Once glibc has seen one freed, it keeps blocks of that size, up to 32 MiB, in a pool for each thread.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**21)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**22)


def widen_pipe(descriptor: int) -> None:
    """Let a pipe hold a mebibyte, where the system allows. Its reader needs the GIL for each piece."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 2**20)


def allow_open_files(count: int) -> int:
    """Raise the limit on open files and sockets towards `count`, and return how many of those it allows."""
    if sys.platform == "win32":
        return count
    import resource

    soft, hard = (count if each < 0 else each for each in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < min(count, hard):
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(count, hard), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            )
            return min(count, hard)
    return min(count, soft)
