"""Reads Hugging Face's cache, and deletes from it.

Other programs and people change that cache too. The hub client's own scan drops a whole repository for one
dangling link, and its deletion follows a link to wherever it leads, so this module walks the folders itself.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy, constants

from .._util.files import in_use_on_windows

_BLOB = re.compile(r"[0-9a-f]{40,64}")


def repositories() -> dict[str, Path]:
    """Return the folder of each model repository, by its name."""
    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    return {folder.name.removeprefix("models--").replace("--", "/"): folder for folder in sorted(folders)}


def snapshots(repository: Path) -> list[Path]:
    """List a repository's snapshots.

    A link to a folder is left out, since the files in it are not the cache's.
    """
    folder = repository / "snapshots"
    return [] if folder.is_symlink() else [each for each in sorted(folder.glob("*")) if not each.is_symlink()]


def entries(snapshot: Path) -> Iterator[Path]:
    """Return the files and the links to files in a snapshot, at any depth."""
    for folder, _, names in os.walk(snapshot):
        yield from (entry for name in names if (entry := Path(folder, name)).is_file())


def partial_downloads(repository: Path) -> list[Path]:
    return sorted((repository / "blobs").glob("*.incomplete"))


def content_of(entry: Path) -> Path | None:
    """Return the file that holds an entry's bytes, or None for a link to a file outside the cache."""
    if not entry.is_symlink():
        return entry
    target = Path(os.path.normpath(entry.parent / entry.readlink()))
    is_blob = target.parent.name == "blobs" and _BLOB.fullmatch(target.name)
    return target if is_blob and entry.is_relative_to(target.parent.parent / "snapshots") else None


def delete(files: Collection[Path]) -> None:
    """Delete those of the files that are in the cache, and the blobs that no other entry uses."""
    chosen, kept = set[Path](), set[Path]()
    for repository in repositories().values():
        found = [entry for snapshot in snapshots(repository) for entry in entries(snapshot)]
        for entry in [*found, *partial_downloads(repository)]:
            (chosen if entry in files else kept).add(entry)
    blobs = {content_of(entry) for entry in chosen} - {content_of(entry) for entry in kept} - chosen
    # The client also frees what a blob shares with other repositories, once none of them uses it.
    DeleteCacheStrategy(
        expected_freed_size=0,
        blobs=frozenset(filter(None, blobs)),
        refs=frozenset(),
        repos=frozenset(),
        snapshots=frozenset(),
        files=frozenset(chosen),
        cache_dir=Path(constants.HF_HUB_CACHE),
    ).execute()
    for file in filter(None, [*chosen, *blobs]):  # it only logs what it could not delete
        with in_use_on_windows(file):
            file.unlink(missing_ok=True)
