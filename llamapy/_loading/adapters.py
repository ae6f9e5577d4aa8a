"""Finds the GGUF file of an adapter: as it is, downloaded, or converted from PEFT's form for one base."""

from __future__ import annotations

import hashlib
from pathlib import Path

from .._safe.gguf_file import GgufFile
from .._util.errors import LoadError
from .._util.files import StrPath, cache_folder, missing, user_path
from . import convert, hub
from .convert import lora
from .progress import ProgressOption


def peft_folder(found: hub.Repository) -> Path | None:
    """Download a PEFT adapter, if that is what the repository is."""
    if lora.CONFIG not in found.files:
        return None
    adapter = lora.PeftFolder(found.fetch([lora.CONFIG])[0].parent)
    adapter.check_settings()
    if lora.WEIGHTS not in found.files:
        raise found.lacks(f"{lora.WEIGHTS}; a pickle is not read, so save the adapter as safetensors")
    found.fetch([lora.WEIGHTS])
    return adapter.folder


def locate(source: StrPath, base: GgufFile, revision: str | None, progress: ProgressOption) -> Path:
    """Find, download or convert an adapter for this base. Raises `FileNotFoundError` and `LoadError`."""
    if isinstance(source, str) and "/" not in source and not user_path(source).exists():
        raise missing(user_path(source), "file or folder")

    def file_of(found: hub.Repository, quant: str | None) -> Path:
        if not quant and (folder := peft_folder(found)):
            return _converted(folder, base, found.name)
        if name := hub.choose_gguf(found, quant):
            return found.fetch([name])[0]
        raise found.lacks(f"an adapter: a GGUF file, or an {lora.CONFIG}")

    return hub.use_repository(source, revision, progress, file_of)


def _converted(folder: Path, base: GgufFile, name: str) -> Path:
    """Convert an adapter once, to float32, as PEFT trains.

    All quantizations of a base share the result, unless it had to be checked against that base's weights.
    """
    adapter = lora.PeftFolder(folder)
    stamps = [*adapter.stamps(), *([base.digest] if adapter.base_layers() else [])]
    architecture = str(base.metadata.get("general.architecture"))
    layout = sorted((key, tensor.shape) for key, tensor in base.tensors.items())
    settings = sorted(item for item in base.metadata.items() if item[0].startswith(f"{architecture}."))
    described = repr([lora.VERSION, stamps, architecture, settings, layout])
    key = hashlib.sha256(described.encode()).hexdigest()[:16]
    target = cache_folder() / "adapters" / f"{name}-{key}.gguf"
    try:
        GgufFile(target)
    except (FileNotFoundError, LoadError):
        target.parent.mkdir(parents=True, exist_ok=True)
        convert.convert_adapter(folder, base, target, "f32", name)
    return target
