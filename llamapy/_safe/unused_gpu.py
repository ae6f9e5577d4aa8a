"""Notices a GPU that this machine has and the engine cannot use, and says how to mend that."""

from __future__ import annotations

import os
import platform
import shutil
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class _Maker(NamedTuple):
    gpu: str
    backends: tuple[str, ...]  # that can drive its GPUs, by their names in the engine
    toolkit: str
    option: str


_NVIDIA = _Maker("an NVIDIA GPU", ("CUDA", "Vulkan"), "the CUDA toolkit", "GGML_CUDA")
_AMD = _Maker("an AMD GPU", ("ROCm", "Vulkan"), "the Vulkan SDK (or ROCm, for GGML_HIP)", "GGML_VULKAN")
_INTEL = _Maker("an Intel GPU", ("SYCL", "Vulkan"), "the Vulkan SDK", "GGML_VULKAN")
_APPLE = _Maker("an Apple GPU", ("MTL", "Metal"), "Xcode's command-line tools", "GGML_METAL")
_PCI_VENDORS = {"0x10de": _NVIDIA, "0x1002": _AMD, "0x8086": _INTEL}
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES")

_ROOT = Path("/")


def _makers() -> set[_Maker]:
    """Name the makers of this machine's GPUs.

    It goes by device files, since a container sees the host's PCI bus without having its GPUs.
    """
    if sys.platform == "darwin":
        return {_APPLE} if platform.machine() == "arm64" else set()
    found = set()
    has_windows_driver = sys.platform == "win32" or (_ROOT / "dev/dxg").exists()  # the second is WSL
    if any(_ROOT.glob("dev/nvidia[0-9]*")) or (has_windows_driver and shutil.which("nvidia-smi")):
        found.add(_NVIDIA)
    for device in _ROOT.glob("dev/dri/renderD*"):
        with suppress(OSError, KeyError):
            found.add(
                _PCI_VENDORS[(_ROOT / "sys/class/drm" / device.name / "device/vendor").read_text().strip()]
            )
    return found


def install_command(option: str) -> str:
    """Return the command that builds with one of ggml's options, for this system's shells."""
    install = "pip install --force-reinstall --no-deps"
    if sys.platform == "win32":  # cmd and PowerShell set a variable in different ways
        return f"{install} --config-settings cmake.define.{option}=ON ."
    return f"CMAKE_ARGS=-D{option}=ON {install} ."


def advice(backends: Collection[str], build_problems: Sequence[str] = ()) -> str | None:
    """Say how to use this machine's GPU, for an engine with these backends that sees none.

    None if there is none, or if the user hides them.
    """
    if any(os.environ.get(name) in ("", "-1") for name in _HIDING):
        return None
    found = _makers()
    maker = next((each for each in (_NVIDIA, _AMD, _INTEL, _APPLE) if each in found), None)
    if maker and (backend := next((name for name in maker.backends if name in backends), None)):
        return (
            f"this machine has {maker.gpu}, but llama.cpp's {backend} backend cannot use it, so models run "
            "on the CPU. Install or update the GPU's driver; `llamapy devices --verbose` shows the reason."
        )
    if build_problems:
        return (
            "llamapy found a GPU when it was installed, but could not build for it, so models run on the "
            f"CPU. {' '.join(each.rstrip('.') + '.' for each in build_problems)} Mend that, and then in a "
            "clone of llamapy run: pip install --force-reinstall --no-deps --verbose ."
        )
    if maker is None:
        return None
    return (
        f"this machine has {maker.gpu}, but llamapy's llama.cpp was built without a backend for it, so "
        f"models run on the CPU. Install {maker.toolkit}, and then in a clone of llamapy run: "
        f"{install_command(maker.option)}"
    )
