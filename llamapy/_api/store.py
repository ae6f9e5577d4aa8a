"""Models on disk: getting them ahead of time, listing them and deleting them."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from .._loading import hub_names
from .._loading.progress import ProgressOption
from .._safe.gguf_file import GgufFile
from .._safe.projector import has_mtmd
from .._util.files import StrPath, user_path
from .._util.options import text


@dataclass(frozen=True)
class StoredModel:
    """The files, of `size` bytes in all, that make up one download or one conversion."""

    name: str
    kind: Literal["gguf", "projector", "safetensors", "converted", "converted projector", "incomplete"]
    size: int
    files: tuple[Path, ...] = field(repr=False)

    def remove(self) -> None:
        """Delete `files`, and nothing else. Raises `OSError`."""
        from .._loading import stored

        stored.remove(self.files)


def stored_models(name: str | None = None) -> list[StoredModel]:
    """List what has been downloaded or converted: all of it, or that of "user/repo" or "user/repo:QUANT".

    Raises `ValueError` if QUANT could mean several files.
    """
    from .._loading import stored  # slow to import

    found = []
    for item, files in stored.items(None if name is None else text("name", name)).items():
        label = f"{item.repository}:{item.quant}" if item.quant else item.repository
        found.append(StoredModel(label, item.kind, stored.size_of(files), tuple(sorted(files))))
    return sorted(found, key=lambda each: (each.name.lower(), each.kind))


def pull(
    repo_or_folder: StrPath,
    quant: str | None = None,
    *,
    revision: str | None = None,
    mmproj: bool = True,
    progress: ProgressOption = True,
) -> Path:
    """Download and convert what `Model.from_pretrained` would, without loading it. Returns the model's file.

    Raises `FileNotFoundError` and `LoadError`.
    """
    from .._loading import hub

    def checked(path: Path, _projector: Path | None = None) -> Path:
        return GgufFile(path).paths[0]

    if file := hub_names.local_file(repo_or_folder, quant, revision):
        return checked(file)
    return hub.load(repo_or_folder, quant, revision, progress, mmproj and has_mtmd(), checked)


def pull_adapter(
    source: StrPath, base: StrPath, *, revision: str | None = None, progress: ProgressOption = True
) -> Path:
    """Download and convert what `Model.adapter` would for the model file `base`. Returns its GGUF file.

    Raises `FileNotFoundError` and `LoadError`.
    """
    if file := hub_names.local_file(source, None, revision):
        return file
    from .._loading import adapters

    return adapters.locate(source, GgufFile(user_path(base)), revision, progress)
