"""What is on disk: downloads in Hugging Face's cache, and our conversions of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from .._safe.gguf_file import shard_names
from .._util.errors import LoadError
from .._util.files import in_use_on_windows
from . import convert, hub, hub_cache, hub_names
from .convert.checkpoint import CHECKPOINT_FILE, Checkpoint
from .hub_names import HubName
from .located import CONVERTED, conversion_key, conversions_folder

Kind = Literal["gguf", "projector", "safetensors", "converted", "converted projector", "incomplete"]


class Item(NamedTuple):
    """A model on disk. `repository` is only the model's name for a conversion whose source is not known."""

    repository: str
    quant: str | None
    kind: Kind


def _is_convertible(snapshot: Path) -> bool:
    with suppress(LoadError):
        convert.architecture_of(Checkpoint(snapshot))
        return any(snapshot.glob("*.safetensors"))
    return False


def _downloads(repository: str, folder: Path, quant: str | None) -> Iterator[tuple[Item, Path]]:
    """List a repository's downloads, or with `quant`, only that GGUF model.

    Files that llamapy cannot use are other programs', and are left out.
    """
    ggufs: dict[str, list[Path]] = defaultdict(list)
    others: list[tuple[Kind, Path]] = [("incomplete", file) for file in hub_cache.partial_downloads(folder)]
    for snapshot in hub_cache.snapshots(folder):
        is_convertible = _is_convertible(snapshot)
        for file in hub_cache.entries(snapshot):
            name = file.relative_to(snapshot).as_posix()
            if name.lower().endswith(".gguf") and "mmproj" in name.lower():
                others.append(("projector", file))
            elif name.lower().endswith(".gguf"):
                ggufs[shard_names(name)[0]].append(file)
            elif is_convertible and CHECKPOINT_FILE.fullmatch(name):
                others.append(("safetensors", file))
    for name in ggufs if quant is None else _named(repository, list(ggufs), quant):
        yield from (
            (Item(repository, hub_names.short_name(name, ggufs), "gguf"), file) for file in ggufs[name]
        )
    if quant is None:
        yield from ((Item(repository, None, kind), file) for kind, file in others)


def _named(repository: str, ggufs: list[str], quant: str) -> list[str]:
    """Return the one model that `quant` names, or none. Raises `ValueError` if it could mean several."""
    chosen = hub_names.choose(ggufs, quant)
    if hub_names.has_quant(
        quant, quant
    ):  # loading may settle for a relative of Q4_K_M, but deleting must not
        chosen = [name for name in chosen if hub_names.has_quant(name, quant)]
    if len(chosen) > 1:
        names = ", ".join(f"{repository}:{hub_names.short_name(name, ggufs)}" for name in chosen)
        raise ValueError(f"{repository}:{quant} could mean several models; name one of {names}")
    return chosen


def _conversions(repositories: dict[str, Path], asked: str | None) -> Iterator[tuple[Item, Path]]:
    """List the conversions, each with its source.

    A conversion's key tells its source, for as long as that is there. After that, only its record does.
    """
    found = [(m, file) for file in conversions_folder().glob("*") if (m := CONVERTED.fullmatch(file.name))]
    sources = {}
    for repository, folder in repositories.items() if found else ():
        for snapshot in hub_cache.snapshots(folder):
            with suppress(LoadError):
                sources[conversion_key(snapshot)] = repository
    for repository in filter(None, [asked, *repositories]):
        for match, file in found:
            if file in hub.conversions_of(HubName(repository, match["quant"], None)):
                sources[match["key"]] = repository
    for match, file in found:
        repository = sources.get(match["key"], match["name"])
        if match["projector"]:
            yield Item(repository, None, "converted projector"), file
        else:
            yield Item(repository, match["quant"], "converted"), file


def items(name: str | None) -> dict[Item, list[Path]]:
    """List the stored models, or those of "repository" or "repository:QUANT". Raises `ValueError`."""
    asked, quant = None, None
    if name is not None:
        bare, _, after = name.partition(":")  # a converted folder can have any name
        asked, quant, _ = hub_names.parse(name, None, None) or HubName(bare, after or None, None)
    repositories, found = hub_cache.repositories(), defaultdict(list)
    for repository, folder in repositories.items():
        for item, file in _downloads(repository, folder, quant) if asked in (None, repository) else ():
            found[item].append(file)
    for item, file in _conversions(repositories, asked):
        if asked in (None, item.repository) and (quant is None or quant.lower() == item.quant):
            found[item].append(file)
    return found


def size_of(files: list[Path]) -> int:
    """Return the bytes that they take in the caches. A link to a user's own file takes none."""
    return sum(content.stat().st_size for content in set(map(hub_cache.content_of, files)) if content)


def remove(files: tuple[Path, ...]) -> None:
    """Delete the files. Raises `OSError`."""
    for file in files:
        if file.parent == conversions_folder():
            with in_use_on_windows(file):
                file.unlink(missing_ok=True)
    hub_cache.delete(files)
