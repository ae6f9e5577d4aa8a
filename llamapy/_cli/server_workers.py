"""Leaves a model's process only the workers that its `devices` name, so that others can have the rest.

A worker serves one process at a time, and the engine numbers devices in the order in which they are
connected. So a process that skips a worker has other names for the devices after it.
"""

from __future__ import annotations

import functools
import json
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from . import inputs
from .settings import ModelSettings

_LISTING = "import sys; sys.path[:] = sys.argv[2:]; from llamapy._cli import main; "
_LISTING += "sys.exit(main(['info', '--json', '--rpc', sys.argv[1]]))"


@functools.cache
def _devices(rpc: str) -> list[dict[str, Any]]:
    """List the devices with these workers, or none if one is not there.

    Another process does it, since asking a GPU for its figures takes some of its memory for good.
    """
    done = subprocess.run([sys.executable, "-c", _LISTING, rpc, *sys.path], capture_output=True)
    return [] if done.returncode else list(json.loads(done.stdout)["devices"])


def with_own_workers(settings: ModelSettings) -> tuple[ModelSettings, dict[str, str]]:
    """Return the settings for the model's process, and the operator's name for each device there."""
    addresses, options = list(dict.fromkeys(inputs.workers(settings.rpc))), dict(settings.options)
    if not settings.rpc or options.get("devices", "auto") == "auto":
        return settings, {}
    devices = _devices(settings.rpc)
    remote = {each["name"]: each["description"] for each in devices if each["name"].startswith("RPC")}
    address_of = dict(zip(dict.fromkeys(remote.values()), addresses, strict=False))
    if len(address_of) < len(addresses):
        return settings, {}
    known: dict[object, str] = {each["name"].lower(): each["name"] for each in devices}
    known |= {index: each["name"] for index, each in enumerate(devices)}

    def full_name(device: Any) -> Any:
        return known.get(device.lower() if isinstance(device, str) else device)

    options["devices"] = [options["devices"]] if isinstance(options["devices"], str) else options["devices"]
    named = [*options["devices"], *(options.get("tensor_overrides") or {}).values()]
    if not all(isinstance(each, str | int) and full_name(each) for each in named):  # the load will refuse it
        return settings, {}
    used = {remote.get(full_name(each)) for each in named}
    kept = [name for name, endpoint in remote.items() if endpoint in used]
    own = {name: f"RPC{number}" for number, name in enumerate(kept)}

    def renamed(device: Any) -> Any:
        name = full_name(device) or device
        return own.get(name, f"{name}, which is not in devices" if name in remote else name)

    options["devices"] = list(map(renamed, options["devices"]))
    if options.get("tensor_overrides"):
        options["tensor_overrides"] = {
            key: renamed(each) for key, each in options["tensor_overrides"].items()
        }
    if isinstance(options.get("tensor_split"), Mapping):
        options["tensor_split"] = {renamed(each): share for each, share in options["tensor_split"].items()}
    if isinstance(options.get("main_gpu"), str):
        options["main_gpu"] = renamed(options["main_gpu"])
    rpc = ",".join(address for endpoint, address in address_of.items() if endpoint in used)
    return replace(settings, rpc=rpc, options=options), {new: old for old, new in own.items()}
