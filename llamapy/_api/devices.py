"""Lends devices between machines."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .._loading.devices import DeviceLike, describe, find_all, refusal
from .._safe import workers
from .._safe.devices import Device, default_gpus, local


def connect(address: str) -> list[Device]:
    """Return the devices of the worker at "host:port", for `Model(devices=...)`. Raises `DeviceError`."""
    return [describe(backend) for backend in workers.connect(address)]


def serve(
    port: int,
    *,
    host: str = "127.0.0.1",
    devices: Iterable[DeviceLike] | None = None,
    n_threads: int | None = None,
    ready: Callable[[str], object] | None = None,
) -> None:
    """Serve `devices` as a worker until the process ends: by default the GPUs, or else the CPU.

    The protocol has no authentication, so any `host` but loopback gives a warning. Port 0 picks a free one.
    `ready` is called with the address once it listens. Raises `DeviceError`.
    """
    chosen = (default_gpus() or local()[-1:]) if devices is None else find_all(devices)
    if not chosen or any(backend.endpoint for backend in chosen):
        raise refusal("a worker serves one or more of its own machine's devices")
    workers.serve(host, port, chosen, n_threads, ready or (lambda _address: None))
