"""The engine's devices, local and remote, and what the engine says about itself."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from .. import native
from .._util import host
from . import process, unused_gpu
from .threads.turns import Turn

if TYPE_CHECKING:
    from .._util.library import Pointer

    DevicePointer = Pointer[native.ggml_backend_device]

Kind = Literal["gpu", "igpu", "accel", "cpu"]

_KINDS: dict[int, Kind] = {
    native.GGML_BACKEND_DEVICE_TYPE_GPU: "gpu",
    native.GGML_BACKEND_DEVICE_TYPE_IGPU: "igpu",
    native.GGML_BACKEND_DEVICE_TYPE_ACCEL: "accel",
    native.GGML_BACKEND_DEVICE_TYPE_CPU: "cpu",
}

# ggml's CUDA code, which these backends are built from, keeps nothing unguarded across devices.
_INDEPENDENT_DEVICES = ("CUDA", "ROCm", "MUSA")


@dataclass(frozen=True)
class Device:
    """Something that the engine computes on. The memory figures, in bytes, date from when it was listed.

    With `shares_memory`, its memory is the machine's main memory, as for the CPU, Metal and integrated GPUs.
    """

    name: str
    description: str
    kind: Kind
    memory_free: int = field(compare=False)
    memory_total: int = field(compare=False)
    shares_memory: bool = field(default=False, compare=False, repr=False)


@dataclass(frozen=True)
class Engine:
    """The llama.cpp in use. `route` is how the build got it: "prefix", "source" or "conda-forge".

    If this machine has a GPU that the engine cannot use, `unused_gpu` says so, and how to mend that.
    """

    version: str
    prefix: Path
    route: str
    backends: tuple[str, ...]
    cpu_features: tuple[str, ...]
    unused_gpu: str | None = None


class DeviceHandle:
    """A device as the engine knows it. The engine never frees one."""

    def __init__(self, pointer: DevicePointer, endpoint: str | None = None) -> None:
        self.pointer = pointer
        self.endpoint = endpoint
        self.name = _text(native.ggml_backend_dev_name(pointer))
        self.kind = _KINDS[native.ggml_backend_dev_type(pointer)]

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("gpu", "igpu")

    @property
    def hides_nan(self) -> bool:
        """Whether its products can turn a NaN into a number, as native/nan_watch.h explains."""
        return self._backend == "Vulkan"

    @property
    def _backend(self) -> str:
        return _text(native.ggml_backend_reg_name(native.ggml_backend_dev_backend_reg(self.pointer)))

    @property
    def is_metal(self) -> bool:
        return self._backend in ("MTL", "Metal")

    @property
    def shares_memory(self) -> bool:
        return self.is_metal or (not self.endpoint and self.kind in ("cpu", "igpu"))

    @property
    def takes_available_memory(self) -> bool:
        """Whether it can have only the main memory that is available now.

        Metal has a working set of its own, for which macOS frees memory that does not count as available.
        """
        return self.shares_memory and not self.is_metal

    @property
    def splits_rows(self) -> bool:
        registry = native.ggml_backend_dev_backend_reg(self.pointer)
        return bool(native.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_split_buffer_type"))

    @property
    def turn(self) -> Turn:
        """What a context on this device must have to itself. docs/contributing.md gives the reasons."""
        if self.endpoint:
            return worker_turn(self.endpoint)
        backend = self._backend
        if self.kind == "cpu" or backend == "BLAS":
            return Turn()
        if backend == "Vulkan":
            every = frozenset(device.name for device in local() if device._backend == backend)
            return Turn(frozenset({self.name}), every)
        return Turn(frozenset({self.hardware_id() if backend in _INDEPENDENT_DEVICES else backend}))

    def hardware_id(self) -> str:
        """An id that is the same for one GPU that two backends can drive."""
        properties = native.ggml_backend_dev_props()
        native.ggml_backend_dev_get_props(self.pointer, properties)
        return _text(properties.device_id) or self.name

    def buffer_name(self) -> str:
        return _text(native.ggml_backend_buft_name(native.ggml_backend_dev_buffer_type(self.pointer)))

    @property
    def description(self) -> str:
        return _text(native.ggml_backend_dev_description(self.pointer)).strip()

    def describe(self) -> Device:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        native.ggml_backend_dev_memory(self.pointer, free, total)
        # The engine calls all of main memory free, or all that this process has not taken.
        available = min(free.value, host.available_memory()) if self.takes_available_memory else free.value
        return Device(self.name, self.description, self.kind, available, total.value, self.shares_memory)


def worker_turn(endpoint: str) -> Turn:
    """Return a worker's turn. All its devices share one connection, which not every engine guards."""
    return Turn(frozenset({endpoint}))


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def local() -> list[DeviceHandle]:
    """List this machine's devices: GPUs first, the CPU last."""
    process.start()
    found = [DeviceHandle(native.ggml_backend_dev_get(i)) for i in range(native.ggml_backend_dev_count())]
    return sorted(found, key=lambda backend: list(_KINDS.values()).index(backend.kind))


def max_gpus() -> int:
    return native.llama_max_devices()


def default_gpus() -> list[DeviceHandle]:
    """Choose the GPUs as llama.cpp does: each discrete one once, or else the integrated ones."""
    found, chosen = local(), dict[str, DeviceHandle]()
    for backend in [b for b in found if b.kind == "gpu"] or [b for b in found if b.kind == "igpu"]:
        chosen.setdefault(backend.hardware_id(), backend)
    return list(chosen.values())


def engine_version() -> str:
    return _text(native.llamapy_engine_version())


def engine() -> Engine:
    """Describe the llama.cpp that llamapy was built on. Raises `LoadError` if it cannot be loaded."""
    library = process.start()
    with process.setup_lock:  # the engine builds this string in a static variable
        system = _text(native.llama_print_system_info())
    cpu = re.search(r"\bCPU : (.*?)(?=\w+ : |$)", system)
    registries = map(native.ggml_backend_reg_get, range(native.ggml_backend_reg_count()))
    backends = tuple(_text(native.ggml_backend_reg_name(registry)) for registry in registries)
    return Engine(
        version=engine_version(),
        prefix=library.prefix,
        route=library.route,
        backends=backends,
        cpu_features=tuple(re.findall(r"(\w+) = [^0]", cpu[1] if cpu else "")),
        unused_gpu=None if default_gpus() else unused_gpu.advice(backends, library.gpu_problems),
    )
