"""Finds the headers behind a path or a hub name, without downloading or converting any weights."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub

from .._safe.gguf_file import shard_names
from .._util.errors import LoadError, NeedsConversionError
from .._util.files import StrPath
from . import headers, hub, hub_names
from .hub import Repository
from .hub_names import HubName, Preview
from .located import Conversion, Located, conversions_folder


@contextmanager
def previewing(
    source: StrPath, quant: str | None, revision: str | None, every: bool, finds_projector: bool
) -> Iterator[Iterator[Preview]]:
    """Give the model that a folder or a hub name means. With `every`, and no quant, give all that it has.

    The files last as long as the block. Raises `FileNotFoundError` and `LoadError`.
    """
    named = hub.named_by(source, quant, revision)
    with tempfile.TemporaryDirectory(prefix="llamapy-") as folder:
        try:
            yield _Finder(named, quant, finds_projector, Path(folder)).previews(every)
        except LoadError as error:
            if isinstance(named, HubName) and folder in str(error):
                raise LoadError(str(error).replace(folder + os.sep, f"{named.repository}/")) from None
            raise


class _Finder:
    def __init__(
        self, named: Repository | HubName, quant: str | None, finds_projector: bool, folder: Path
    ) -> None:
        self._named, self._finds_projector, self._folder = named, finds_projector, folder
        self._quant = named.quant if isinstance(named, HubName) else quant
        self._fetched: dict[Path, str] = {}  # the name in the repository of each stand-in

    def previews(self, every: bool) -> Iterator[Preview]:
        named = self._named
        try:
            found = named if isinstance(named, Repository) else Repository.of_hub(named, bar=False)
        except hub.UnreachableError as error:
            assert isinstance(named, HubName)
            yield self._on_disk(hub.locate_offline(named, error))
            return
        names = hub_names.models_among(found.files) if every and self._quant is None else []
        default = hub_names.choose(found.files, None)
        names.sort(key=lambda name: name not in default)
        if not names and (chosen := hub.choose_gguf(found, self._quant)):
            names = [chosen]
        for name in names:
            yield self._of_gguf(found, name)
        if not names:
            yield self._on_disk(self._conversion(found))

    def _of_gguf(self, found: Repository, name: str) -> Preview:
        path = self._header(found, name)
        projector = hub_names.projector_for(name, found.files) if self._finds_projector else None
        return Preview(
            path,
            self._header(found, projector) if projector else None,
            Path(found.label, name) if path in self._fetched else path,
            hub_names.short_name(name, found.files),
        )

    def _header(self, found: Repository, name: str) -> Path:
        """Return a file's first shard: the real one if all are on disk, and otherwise a stand-in."""
        named, shards = self._named, shard_names(name)
        if absent := sorted(set(shards) - set(found.files)):
            raise found.lacks(f"the shard {absent[0]}")
        if isinstance(named, Repository):
            return found.fetch(shards)[0]
        cached = [
            huggingface_hub.try_to_load_from_cache(found.label, s, revision=named.revision) for s in shards
        ]
        if all(isinstance(each, str) for each in cached):
            return Path(str(cached[0]))
        targets = [self._folder / Path(shard).name for shard in shards]
        for shard, target in zip(shards, targets, strict=True):
            if self._fetched.get(target) != shard:
                with hub.asking(f"{found.label}/{shard}"):
                    headers.fetch_header(found.label, shard, named.revision, target)
                self._fetched[target] = shard
        return targets[0]

    def _conversion(self, found: Repository) -> Located | None:
        if isinstance(self._named, Repository):
            return Conversion(found.checkpoint(), found.name, hub.conversion_quant(self._quant))
        if "config.json" not in found.files:
            raise found.lacks("a GGUF file, or a config.json to convert from")
        made = [file for file in hub.conversions_of(self._named) if file.is_file()]
        return Located(made[-1]) if made else None

    def _on_disk(self, located: Located | None) -> Preview:
        if not located or not located.file.is_file():
            label = self._named.label if isinstance(self._named, Repository) else self._named.repository
            raise NeedsConversionError(
                f"{label} has no GGUF header to read until it is converted: pull it first, or name a "
                "repository of GGUF files"
            )
        file, projector = located.file, None
        if self._finds_projector:
            is_converted = file.parent == conversions_folder()
            projector = (Located.converted_before(file) if is_converted else located).projector(None)
        return Preview(file, projector, file, hub_names.quant_of(file.name))
