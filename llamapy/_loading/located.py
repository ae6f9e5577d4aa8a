"""A model's file and its projector's, once they are found. Either may be still to download or convert."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from .._safe.gguf_file import GgufFile
from .._util.errors import LoadError
from .._util.files import cache_folder
from . import convert, measuring
from .convert.checkpoint import Checkpoint
from .progress import ProgressOption, reporting

_T = TypeVar("_T")

CONVERTED = re.compile(r"(?P<projector>mmproj-)?(?P<name>.+)-(?P<key>[0-9a-f]{16})-(?P<quant>\w+)\.gguf")


def conversions_folder() -> Path:
    return cache_folder() / "models"


def conversion_key(folder: Path) -> str:
    checkpoint = Checkpoint(folder)
    return hashlib.sha256(repr([convert.version(checkpoint), checkpoint.stamps()]).encode()).hexdigest()[:16]


class Located:
    def __init__(self, file: Path, fetch_projector: Callable[[], Path] | None = None) -> None:
        self.file, self._fetch_projector = file, fetch_projector

    @staticmethod
    def converted_before(file: Path) -> Located:
        projector = converted_projector(file)
        return Located(file, (lambda: projector) if projector.is_file() else None)

    def projector(self, progress: ProgressOption) -> Path | None:
        return self._fetch_projector() if self._fetch_projector else None

    def opened(self, progress: ProgressOption, open_file: Callable[[Path], _T]) -> _T:
        return open_file(self.file)


class Conversion(Located):
    """Safetensors, whose conversions are cached, and made again if they do not load."""

    def __init__(self, folder: Path, name: str, quant: str) -> None:
        super().__init__(conversions_folder() / f"{name}-{conversion_key(folder)}-{quant}.gguf")
        self._folder, self._name, self._quant = folder, name, quant

    def projector(self, progress: ProgressOption) -> Path | None:
        if not convert.has_projector(self._folder):
            return None
        target = converted_projector(self.file)
        try:
            GgufFile(target)
        except (FileNotFoundError, LoadError):
            target.parent.mkdir(parents=True, exist_ok=True)
            with reporting(progress, f"Converting the projector of {self._name}") as report:
                convert.convert_projector(self._folder, target, self._name, report)
        return target

    def opened(self, progress: ProgressOption, open_file: Callable[[Path], _T]) -> _T:
        if self.file.exists():
            try:
                return open_file(self.file)
            except LoadError:
                if measuring.is_loadable(self.file):
                    raise  # the fault is in the options, or the user has cancelled
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with reporting(progress, f"Converting {self._name}") as report:
            convert.convert(self._folder, self.file, self._quant, self._name, report)
        return open_file(self.file)


def converted_projector(converted: Path) -> Path:
    """Name a conversion's projector. All quantizations of a checkpoint share one."""
    return converted.with_name(f"mmproj-{converted.name.rpartition('-')[0]}-f16.gguf")
