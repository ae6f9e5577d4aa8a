"""What is on disk: downloads in Hugging Face's cache, and our conversions of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import huggingface_hub
from huggingface_hub import CachedRepoInfo, errors

from .._errors import LoadError
from .._safe.gguf_file import shard_names
from . import convert, hub, hub_names
from .convert.checkpoint import Checkpoint
from .hub_names import HubName
from .located import CONVERTED, conversion_key, conversions_folder

Kind = Literal["gguf", "projector", "safetensors", "converted", "converted projector"]


class Item(NamedTuple):
    """`repository` is only the model's name for a conversion whose source is not known."""

    repository: str
    quant: str | None
    kind: Kind


def _repositories() -> list[CachedRepoInfo]:
    try:
        return [each for each in huggingface_hub.scan_cache_dir().repos if each.repo_type == "model"]
    except errors.CacheNotFound:
        return []


def _is_convertible(snapshot: Path) -> bool:
    with suppress(LoadError):
        convert.architecture_of(Checkpoint(snapshot))
        return any(snapshot.glob("*.safetensors"))
    return False


def _downloads(repository: CachedRepoInfo) -> Iterator[tuple[Item, Path]]:
    """Files that llamapy cannot use are other programs', and are left out."""
    for revision in repository.revisions:
        is_convertible = _is_convertible(revision.snapshot_path)
        for file in revision.files:
            name = file.file_path.relative_to(revision.snapshot_path).as_posix()
            if name.lower().endswith(".gguf") and "mmproj" in name.lower():
                yield Item(repository.repo_id, None, "projector"), file.file_path
            elif name.lower().endswith(".gguf"):
                first = shard_names(name)[0]
                yield Item(repository.repo_id, hub_names.quant_of(first) or first, "gguf"), file.file_path
            elif is_convertible and hub.CHECKPOINT_FILE.fullmatch(name):
                yield Item(repository.repo_id, None, "safetensors"), file.file_path


def _conversions(repositories: list[CachedRepoInfo], asked: str | None) -> Iterator[tuple[Item, Path]]:
    """A conversion's key tells its source, for as long as that is there. After that, only its record does."""
    found = [(m, file) for file in conversions_folder().glob("*") if (m := CONVERTED.fullmatch(file.name))]
    sources = {
        conversion_key(revision.snapshot_path): repository.repo_id
        for repository in repositories
        for revision in repository.revisions
        if (revision.snapshot_path / "config.json").exists()
    }
    for repository in filter(None, [asked, *(each.repo_id for each in repositories)]):
        for match, file in found:
            record = hub.record_of(HubName(repository, match["quant"], None))
            if record.is_file() and record.read_text("utf-8") == file.name:
                sources[match["key"]] = repository
    for match, file in found:
        repository = sources.get(match["key"], match["name"])
        if match["projector"]:
            yield Item(repository, None, "converted projector"), file
        else:
            yield Item(repository, match["quant"], "converted"), file


def items(name: str | None) -> dict[Item, list[Path]]:
    """All of them, or those of "repository" or "repository:QUANT"."""
    named = hub_names.parse(name, None, None) if name else None
    repositories, found = _repositories(), defaultdict(list)
    downloads = [each for repository in repositories for each in _downloads(repository)]
    for item, file in [*downloads, *_conversions(repositories, named and named.repository)]:
        found[item].append(file)
    if name is None:
        return found
    repository, _, quant = name.partition(":")
    if named:
        repository, quant = named.repository, named.quant or ""
    return {
        item: files
        for item, files in found.items()
        if item.repository == repository and quant.lower() in ("", (item.quant or "").lower())
    }


def remove(files: tuple[Path, ...]) -> None:
    """The hub's client keeps any content that another of its files shares."""
    for file in files:
        if file.parent == conversions_folder():
            file.unlink(missing_ok=True)
    with suppress(errors.CacheNotFound):
        cache = huggingface_hub.scan_cache_dir()
        cached = (file for each in cache.repos for revision in each.revisions for file in revision.files)
        cache.delete_files(*(file for file in cached if file.file_path in files)).execute()
