"""Finds the GGUF file behind a hub name or a folder, downloading and converting as need be."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from .._errors import LoadError
from .._files import StrPath, cache_folder, missing, user_path
from .._options import text
from .._safe.gguf_file import shard_names
from .._safe.quantize import check_quant
from . import convert, fitting
from .convert.checkpoint import Checkpoint
from .progress import ProgressOption, reporting

_T = TypeVar("_T")

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.gguf)")
_CHECKPOINT_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|modules)\.json|\d+_\w+/config\.json"
    r"|(additional_chat_templates/[^/]+|chat_template)\.jinja|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)


class _Silent(tqdm):  # type: ignore[type-arg]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        keywords["disable"] = True
        super().__init__(*arguments, **keywords)


class Source:
    """A folder or a hub repository: its files' names, and a way to get each. Raises `LoadError`."""

    def __init__(self, source: StrPath, revision: str | None, progress: ProgressOption) -> None:
        path = user_path(source)
        self._get: Callable[[str], Path]
        self._is_offline = False
        if path.is_dir():
            if revision is not None:
                raise ValueError(f"revision applies to a hub repository, but {path} is a folder")
            self.label, self.name = str(path), path.resolve().name
            self._from_folder(path)
        elif isinstance(source, str) and _HUB_NAME.fullmatch(source) and not path.exists():
            self.label, self.name = source, source.rpartition("/")[2]
            self._from_hub(None if revision is None else text("revision", revision), progress is True)
        elif path.exists():
            raise LoadError(f"{path} is a file, not a folder or a hub name")
        else:
            raise missing(path, "file or folder")

    def _from_folder(self, folder: Path) -> None:
        found = (file for pattern in ("*", "*/*") for file in folder.glob(pattern) if file.is_file())
        self.files = sorted(file.relative_to(folder).as_posix() for file in found)
        self._get = folder.joinpath

    def _from_hub(self, revision: str | None, bar: bool) -> None:
        with self._asking():
            try:
                self.files = sorted(huggingface_hub.list_repo_files(self.label, revision=revision))
            except errors.RepositoryNotFoundError:
                raise
            except Exception:  # offline, perhaps: what was downloaded before will do
                if not (cached := _cached_snapshot(self.label, revision)):
                    raise
                self._from_folder(cached)
                self._is_offline = True
                return
        download = partial(huggingface_hub.hf_hub_download, self.label, revision=revision)

        def get(name: str) -> Path:
            shown = bar and name.endswith((".gguf", ".safetensors"))
            with self._asking():
                return Path(download(name, tqdm_class=None if shown else _Silent))

        self._get = get

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise LoadError(
                f"{self.label} is gated: accept its terms on the hub, and set HF_TOKEN"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise LoadError(
                f"{self.label} is neither a path nor a hub repository that you can read"
            ) from error
        except Exception as error:  # its HTTP client's errors share no base
            raise LoadError(f"cannot download {self.label}: {' '.join(str(error).split())}") from error

    def fetch(self, names: Iterable[str]) -> list[Path]:
        return [self._get(name) for name in names]

    def checkpoint(self) -> Path:
        """The folder of the safetensors."""
        if "config.json" not in self.files:
            raise self.lacks("a GGUF file, or a config.json to convert from")
        folder = self._get("config.json").parent
        convert.architecture_of(Checkpoint(folder))
        # The weights come last, so that a download which has them all is known to be whole.
        needed = filter(_CHECKPOINT_FILE.fullmatch, self.files)
        self.fetch(sorted(needed, key=lambda name: name.endswith(".safetensors")))
        if self._is_offline:
            self._check_whole(Checkpoint(folder))
        return folder

    def _check_whole(self, checkpoint: Checkpoint) -> None:
        """Other programs fetch in other orders, so the tokenizer's files are looked for too."""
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


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    try:
        # No file is asked for: the hub's client would refuse a snapshot that lacks any of the repository's.
        found = huggingface_hub.snapshot_download(
            repository, revision=revision, local_files_only=True, allow_patterns=[]
        )
    except errors.LocalEntryNotFoundError:
        return None
    return Path(found)


def load(
    source: StrPath,
    quant: str | None,
    revision: str | None,
    progress: ProgressOption,
    open_file: Callable[[Path], _T],
) -> _T:
    """What `open_file` makes of the GGUF file. Raises `LoadError` and `FileNotFoundError`."""
    found = Source(source, revision, progress)
    if gguf := _choose_gguf(found, quant):
        return open_file(found.fetch(shard_names(gguf))[0])
    quant = check_quant("f16" if quant is None else quant)
    folder = found.checkpoint()
    target = _cached_name(folder, found.name, quant)
    if target.exists():
        try:
            return open_file(target)
        except LoadError:
            if fitting.is_loadable(target):  # so the fault is in the options, or the user has cancelled
                raise
    target.parent.mkdir(parents=True, exist_ok=True)
    with reporting(progress, f"Converting {found.name}") as report:
        convert.convert(folder, target, quant, found.name, report)
    return open_file(target)


def _choose_gguf(found: Source, quant: str | None) -> str | None:
    """The first shard of the file that is meant, or None if there are only safetensors to convert."""
    ggufs = [name for name in found.files if name.lower().endswith(".gguf") and "mmproj" not in name.lower()]
    models = sorted({shard_names(name)[0] for name in ggufs})
    chosen = models if quant is None else _matching(models, text("quant", quant))
    if len(chosen) == 1:
        if absent := sorted(set(shard_names(chosen[0])) - set(ggufs)):
            raise found.lacks(f"the shard {absent[0]}")
        return chosen[0]
    if chosen or (models and not any(name.endswith(".safetensors") for name in found.files)):
        problem = "has several GGUF files" if chosen else f"has no GGUF file for quant={quant!r}"
        raise LoadError(
            f"{found.label} {problem}; set quant to a part of one name: {', '.join(chosen or models)}"
        )
    return None


def _matching(names: list[str], quant: str) -> list[str]:
    """Names with `quant` as a whole word: "f16" is not in "bf16", nor "q4_k" in "q4_k_m"."""
    word = re.escape(quant.lower()).replace("f16", "fp?16")
    exact = [name for name in names if name == quant]
    return exact or [name for name in names if re.search(rf"(?<![a-z0-9]){word}(?!_?[a-z0-9])", name.lower())]


def _cached_name(folder: Path, name: str, quant: str) -> Path:
    stamps = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in Checkpoint(folder).files()]
    key = hashlib.sha256(repr([convert.VERSION, stamps]).encode()).hexdigest()[:16]
    return cache_folder() / "models" / f"{name}-{key}-{quant}.gguf"
