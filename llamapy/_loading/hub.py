"""Finds the GGUF file behind a hub name or a folder, downloading and converting as need be."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants, errors

from .._safe.gguf_file import shard_names
from .._safe.quantize import check_quant
from .._util.atomic import atomic
from .._util.errors import LoadError
from .._util.files import StrPath, missing, user_path
from .._util.options import text
from .._util.wording import worded
from . import convert, hub_names
from .convert import lora
from .convert.checkpoint import CHECKPOINT_FILE, Checkpoint
from .hub_names import HubName
from .located import Conversion, Located, conversions_folder
from .progress import ProgressOption, bar_class

_T = TypeVar("_T")


class UnreachableError(LoadError):
    """The hub did not list the repository, so what was downloaded before will have to do."""


@contextmanager
def asking(label: str, failure: type[LoadError] = LoadError) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise failure(f"{label} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise failure(f"{label} is neither a path nor a hub repository that you can read") from error
    except LoadError as error:
        raise failure(f"cannot read {label}: {error}") from None
    except Exception as error:  # its HTTP client's errors share no base
        raise failure(f"cannot download {label}: {' '.join(str(error).split())}") from error


@dataclass(frozen=True)
class Repository:
    """A folder or a hub repository: its files' names, and a way to get each. Raises `LoadError`."""

    label: str
    name: str
    files: list[str]
    _get: Callable[[str], Path]
    _is_offline: bool = False

    @staticmethod
    def of_folder(folder: Path, label: str, name: str = "", is_offline: bool = False) -> Repository:
        patterns = ("**/*",) if is_offline else ("*", "*/*")  # a user's folder could be a whole disk
        found = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
        files = sorted(file.relative_to(folder).as_posix() for file in found)
        return Repository(label, name or label.rpartition("/")[2], files, folder.joinpath, is_offline)

    @staticmethod
    def of_hub(name: HubName, bar: bool) -> Repository:
        label = name.repository
        with asking(label, UnreachableError):
            # Not `list_repo_files`, which waits for ever.
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            info = huggingface_hub.model_info(label, revision=name.revision, timeout=timeout)
        files = sorted(sibling.rfilename for sibling in info.siblings or ())

        def get(file: str) -> Path:
            shown = bar and file.endswith((".gguf", ".safetensors"))
            download = partial(huggingface_hub.hf_hub_download, tqdm_class=bar_class(shown))
            with asking(label):
                return Path(download(label, file, revision=name.revision))

        return Repository(label, label.rpartition("/")[2], files, get)

    def fetch(self, names: Iterable[str]) -> list[Path]:
        return [self._get(name) for name in names]

    def checkpoint(self) -> Path:
        """Return the folder of the safetensors."""
        if lora.CONFIG in self.files and "config.json" not in self.files:
            raise LoadError(f"{self.label} is a PEFT adapter; load its base, and then use model.adapter()")
        if "config.json" not in self.files:
            raise self.lacks("a GGUF file, or a config.json to convert from")
        folder = self._get("config.json").parent
        convert.architecture_of(Checkpoint(folder))
        # The weights come last, so that a download which has them all is known to be whole.
        needed = list(filter(CHECKPOINT_FILE.fullmatch, self.files))
        weights = [name for name in needed if name.endswith(".safetensors")]
        if not weights and not self._is_offline:
            Checkpoint(folder).refuse_other_weights(self.files)
        self.fetch(name for name in needed if name not in weights)
        if not all((folder / name).exists() for name in weights):
            convert.check_metadata(folder)
        self.fetch(weights)
        if self._is_offline:
            self._check_whole(Checkpoint(folder))
        return folder

    def _check_whole(self, checkpoint: Checkpoint) -> None:
        """Refuse a download that is not whole.

        Other programs fetch in other orders, so the tokenizer's files are looked for too.
        """
        with checkpoint.reading():
            shards = checkpoint.json("model.safetensors.index.json").get("weight_map", {}).values()
        for name in [*(set(shards) or ["model.safetensors"]), "tokenizer.json", "tokenizer_config.json"]:
            if name not in self.files:
                raise self.lacks(name)

    def lacks(self, what: str) -> LoadError:
        if self._is_offline:
            return LoadError(
                f"the download of {self.label} is incomplete: it lacks {what}, and the hub cannot be reached"
            )
        return LoadError(f"{self.label} lacks {what}")


def _snapshots(name: HubName) -> list[Path]:
    """List the earlier downloads: the revision asked for, and if none was, all others, newest first."""
    try:
        # No file is asked for: the hub's client would refuse a snapshot that lacks any of the repository's.
        found = [
            Path(
                huggingface_hub.snapshot_download(
                    name.repository, revision=name.revision, local_files_only=True, allow_patterns=[]
                )
            )
        ]
    except errors.LocalEntryNotFoundError:
        found = []
    if name.revision is None:
        folder = Path(constants.HF_HUB_CACHE, f"models--{name.repository.replace('/', '--')}", "snapshots")
        found += sorted(set(folder.glob("*")) - set(found), key=lambda each: -each.stat().st_mtime)
    return found


def load(
    source: StrPath,
    quant: str | None,
    revision: str | None,
    progress: ProgressOption,
    finds_projector: bool,
    open_files: Callable[[Path, Path | None], _T],
) -> _T:
    """Return what `open_files` makes of the model and any projector.

    Raises `LoadError` and `FileNotFoundError`.
    """

    def open_located(located: Located) -> _T:
        projector = located.projector(progress) if finds_projector else None
        return located.opened(progress, lambda path: open_files(path, projector))

    named = named_by(source, quant, revision)
    if isinstance(named, Repository):
        return open_located(_locate(named, quant))
    try:
        found = Repository.of_hub(named, bar=progress is True)
    except UnreachableError as error:
        return open_located(locate_offline(named, error))
    located = _locate(found, named.quant)
    opened = open_located(located)
    if isinstance(located, Conversion):
        _record(named, located.file)
    return opened


def use_repository(
    source: StrPath,
    revision: str | None,
    progress: ProgressOption,
    use: Callable[[Repository, str | None], _T],
) -> _T:
    """Return what `use` makes of a folder or a repository, and of any quant in its name.

    Raises as `load` does.
    """
    named = named_by(source, None, revision)
    if isinstance(named, Repository):
        return use(named, None)
    try:
        found = Repository.of_hub(named, bar=progress is True)
    except UnreachableError as error:
        return _offline(named, error, lambda each: use(each, named.quant))
    return use(found, named.quant)


def named_by(source: StrPath, quant: str | None, revision: str | None) -> Repository | HubName:
    """Tell a folder from a hub name, without asking the hub."""
    for key, value in (("quant", quant), ("revision", revision)):
        text(key, "" if value is None else value)
    path = user_path(source)
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision applies to a hub repository, but {path} is a folder")
        return Repository.of_folder(path, str(path), path.resolve().name)
    if path.exists():
        raise LoadError(f"{path} is a file, not a folder or a hub name")
    name = hub_names.parse(source, quant, revision) if isinstance(source, str) else None
    if not name:
        raise missing(path, "file or folder")
    return name


def _offline(name: HubName, unreachable: LoadError, use: Callable[[Repository], _T]) -> _T:
    """Return what `use` makes of the first download that has what it needs."""
    problems = []
    for snapshot in _snapshots(name):
        try:
            return use(Repository.of_folder(snapshot, name.repository, is_offline=True))
        except LoadError as error:
            problems.append(error)
    raise problems[0] if problems else LoadError(*unreachable.args)


def _locate(found: Repository, quant: str | None) -> Located:
    if gguf := choose_gguf(found, quant):
        projector = hub_names.projector_for(gguf, found.files)
        fetch = partial(found._get, projector) if projector else None
        return Located(found.fetch(shard_names(gguf))[0], fetch)
    quant = conversion_quant(quant)  # before a long download
    return Conversion(found.checkpoint(), found.name, quant)


def conversion_quant(quant: str | None) -> str:
    return check_quant("f16" if quant is None else quant)


def locate_offline(name: HubName, unreachable: LoadError) -> Located:
    try:
        return _offline(name, unreachable, partial(_locate, quant=name.quant))
    except LoadError:
        for converted in reversed(conversions_of(name)):
            if converted.is_file():
                return Located.converted_before(converted)
        raise


def _record_of(name: HubName) -> Path:
    """Return the file that lists a repository's conversions, one on each line. It outlives the download."""
    key = hashlib.sha256(repr([name.repository, name.revision, (name.quant or "f16").lower()]).encode())
    return conversions_folder() / f".{key.hexdigest()[:16]}.latest"


def conversions_of(name: HubName) -> list[Path]:
    """Return the files that this name has been converted to, the latest last. Some may have been deleted."""
    record = _record_of(name)
    return (
        [record.with_name(line) for line in record.read_text("utf-8").splitlines()]
        if record.is_file()
        else []
    )


def _record(name: HubName, converted: Path) -> None:
    earlier = [file for file in conversions_of(name) if file != converted and file.exists()]
    with suppress(OSError), atomic(_record_of(name)) as scratch:  # a cache can be read-only
        scratch.write_text("\n".join(file.name for file in [*earlier, converted]), "utf-8")


def choose_gguf(found: Repository, quant: str | None) -> str | None:
    """Return the first shard of the file that is meant, or None if there are only safetensors to convert."""
    models, chosen = hub_names.models_among(found.files), hub_names.choose(found.files, quant)
    if len(chosen) == 1:
        if absent := sorted(set(shard_names(chosen[0])) - set(found.files)):
            raise found.lacks(f"the shard {absent[0]}")
        return chosen[0]
    if chosen or (models and not any(name.endswith(".safetensors") for name in found.files)):
        problem = "has several GGUF files" if chosen else worded("has no GGUF file for `quant={!r}`", quant)
        raise LoadError(
            worded(
                "{} {}; set `quant` to a part of one name: {}",
                found.label,
                problem,
                ", ".join(chosen or models),
            )
        )
    return None
