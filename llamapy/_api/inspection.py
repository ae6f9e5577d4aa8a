"""What a GGUF file holds, read from its header without loading it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .._safe.gguf_file import GgufFile
from .._util.files import StrPath, user_path


@dataclass(frozen=True)
class TensorInfo:
    """Describes one tensor of a file.

    `type` is such as "q4_k", `shape` has the outermost length first, and `size` is in bytes.
    """

    type: str
    shape: tuple[int, ...]
    size: int


@dataclass(frozen=True)
class FileInfo:
    """Describes a GGUF file. `kind` is "model", "adapter", "mmproj" or "imatrix".

    `metadata` leaves out arrays, such as the tokens.
    """

    path: Path
    kind: str
    architecture: str
    metadata: Mapping[str, str | bool | int | float] = field(repr=False)
    tensors: Mapping[str, TensorInfo] = field(repr=False)


def inspect(path: StrPath) -> FileInfo:
    """Describe a GGUF file, with its fellow shards. Raises `FileNotFoundError` and `LoadError`."""
    file = GgufFile(user_path(path))
    metadata = file.metadata
    tensors = {name: TensorInfo(each.type_name, each.shape, each.size) for name, each in file.tensors.items()}
    kind, architecture = metadata.get("general.type", "model"), metadata.get("general.architecture", "")
    return FileInfo(file.paths[0], str(kind), str(architecture), metadata, tensors)
