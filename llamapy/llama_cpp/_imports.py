"""What the import system says about llama-cpp-python after `install()`."""

from __future__ import annotations

import importlib.metadata
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .llama_cpp import NEEDS_A_POINTER

VERSION = "0.3.38"  # of the API that this follows, which libraries check
REFUSED_MODULES = {
    **dict.fromkeys(("mtmd_cpp", "llava_cpp", "llama_cpp_ext", "internals", "_internals"), NEEDS_A_POINTER),
    "server": "it is a program of its own, whose place `llamapy server` takes",
}


def refusal(module: str) -> str:
    return f"llama_cpp.{module} is not supported: {REFUSED_MODULES[module]}"


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return f"Name: llama_cpp_python\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parents[1] / path


class _Finder(importlib.metadata.DistributionFinder):
    """Says why a module is missing, and answers libraries that ask for the package's version by name."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        package, _, module = fullname.rpartition(".")
        if package == "llama_cpp" and module in REFUSED_MODULES:
            raise ImportError(refusal(module), name=fullname)

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterator[importlib.metadata.Distribution]:
        if context and re.fullmatch(r"llama[-_.]cpp[-_.]python", context.name or "", re.I):
            yield _Distribution()


FINDER = _Finder()
