"""Lists devices, and finds those that a user names."""

from __future__ import annotations

import numbers
from collections.abc import Iterable

from .._safe import workers
from .._safe.devices import Device, DeviceHandle, local
from .._safe.unused_gpu import install_command
from .._util.errors import DeviceError

DeviceLike = Device | str | int

_GIB = 2**30


def backends() -> list[DeviceHandle]:
    """List the engine's devices, in the order of `devices()`."""
    found = local()
    return [*(b for b in found if b.is_gpu), *workers.connected(), *(b for b in found if not b.is_gpu)]


def describe(backend: DeviceHandle) -> Device:
    """Ask a device for its figures. Raises `DeviceError` for a worker that does not answer."""
    if not backend.endpoint:
        return backend.describe()
    with backend.turn:
        workers.check_reachable(backend.endpoint)
        return backend.describe()


def devices() -> list[Device]:
    """List this machine's GPUs, then connected workers' devices, then the CPU.

    A worker that no longer answers keeps its place, and has no memory.
    """
    found = []
    for backend in backends():
        try:
            found.append(describe(backend))
        except DeviceError:
            found.append(Device(backend.name, backend.endpoint or "", backend.kind, 0, 0))
    return found


def refusal(reason: str, kind: type[DeviceError] = DeviceError) -> DeviceError:
    """Make an error that lists the devices."""
    found = devices()
    listed = ", ".join(f"{i}: {d.name} ({d.memory_free / _GIB:.1f} GiB free)" for i, d in enumerate(found))
    message = f"{reason}. The devices are {listed}."
    if not any(device.kind in ("gpu", "igpu") for device in found):
        message += (
            " This engine sees no GPU. Connect to a worker, or build with GGML_CUDA, GGML_METAL, GGML_VULKAN"
            f" or GGML_HIP, as in: {install_command('GGML_CUDA')}"
        )
    return kind(message)


def find(wanted: object) -> DeviceHandle:
    """Find a device by its name or index. Raises `DeviceError` and `TypeError`."""
    known = backends()
    if isinstance(wanted, Device | str):
        name = wanted.name if isinstance(wanted, Device) else wanted
        found = [backend for backend in known if backend.name.lower() == name.lower()]
    elif isinstance(wanted, numbers.Integral) and not isinstance(wanted, bool):
        found = [backend for index, backend in enumerate(known) if index == wanted]
    else:
        raise TypeError(f"a device is a Device, a name or an index, not {type(wanted).__name__}")
    if not found:
        raise refusal(f"there is no device {wanted!r}")
    return found[0]


def find_all(wanted: Iterable[object]) -> list[DeviceHandle]:
    found = [find(each) for each in ([wanted] if isinstance(wanted, str) else wanted)]
    if len({backend.name for backend in found}) < len(found):
        raise refusal(f"a device is named twice in {[backend.name for backend in found]}")
    return found
