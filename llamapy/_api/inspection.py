"""What a GGUF file holds, read from its header without loading it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from .._loading import hub_names
from .._loading.hub_names import Preview
from .._safe.gguf_file import GgufFile
from .._util.errors import LoadError
from .._util.files import StrPath

_ENCODERS = {"image": "clip.has_vision_encoder", "audio": "clip.has_audio_encoder"}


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

    `metadata` leaves out arrays, such as the tokens. The `path` of a file that is only on the hub is its
    repository and its name there. `modalities` include those of the projector that would be loaded.
    """

    path: Path
    kind: str
    architecture: str
    metadata: Mapping[str, str | bool | int | float] = field(repr=False)
    tensors: Mapping[str, TensorInfo] = field(repr=False)
    modalities: tuple[str, ...] = ("text",)


def inspect(path: StrPath, quant: str | None = None, *, revision: str | None = None) -> FileInfo:
    """Describe a GGUF file, with its fellow shards. Of a name on the hub, only the headers are fetched.

    Raises `FileNotFoundError` and `LoadError`.
    """
    with previews_of(path, quant, revision, finds_projector=True) as previews:
        preview = next(previews)
        info = info_of(GgufFile(preview.path), preview.label)
        stated = info.metadata
        with suppress(LoadError):  # the model would take only text
            stated = GgufFile(preview.projector).metadata if preview.projector else stated
    media = (kind for kind, key in _ENCODERS.items() if stated.get(key))
    return replace(info, modalities=("text", *media))


def previews_of(
    source: StrPath,
    quant: str | None,
    revision: str | None,
    every: bool = False,
    finds_projector: bool = False,
) -> AbstractContextManager[Iterator[Preview]]:
    if file := hub_names.local_file(source, quant, revision):
        return nullcontext(iter([Preview(file, None, file, hub_names.quant_of(file.name))]))
    from .._loading.previews import previewing  # slow to import

    return previewing(source, quant, revision, every, finds_projector)


def info_of(file: GgufFile, label: Path) -> FileInfo:
    metadata = file.metadata
    tensors = {name: TensorInfo(each.type_name, each.shape, each.size) for name, each in file.tensors.items()}
    kind, architecture = metadata.get("general.type", "model"), metadata.get("general.architecture", "")
    return FileInfo(label.with_name(file.paths[0].name), str(kind), str(architecture), metadata, tensors)
