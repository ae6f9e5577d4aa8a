"""Finds the GGUF file behind a hub name or a folder, downloading and converting as need be."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm.auto import tqdm

from .. import _convert
from .._convert.checkpoint import Checkpoint
from .._errors import LoadError
from .._files import StrPath, cache_folder, missing, user_path
from .._options import text
from .._safe.gguf_file import shard_names
from .._safe.quantize import check_quant
from .progress import ProgressOption, reporting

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
            raise LoadError(f"{self.label} has no GGUF file, and no config.json to convert from")
        folder = self._get("config.json").parent
        _convert.architecture_of(Checkpoint(folder))
        self.fetch(filter(_CHECKPOINT_FILE.fullmatch, self.files))
        return folder


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    try:
        return Path(huggingface_hub.snapshot_download(repository, revision=revision, local_files_only=True))
    except errors.LocalEntryNotFoundError:
        return None


def locate(source: StrPath, quant: str | None, revision: str | None, progress: ProgressOption) -> Path:
    """Raises `LoadError` and `FileNotFoundError`."""
    found = Source(source, revision, progress)
    ggufs = [name for name in found.files if name.lower().endswith(".gguf") and "mmproj" not in name.lower()]
    models = sorted({shard_names(name)[0] for name in ggufs})
    chosen = models if quant is None else _matching(models, text("quant", quant))
    if len(chosen) == 1:
        shards = shard_names(chosen[0])
        if absent := sorted(set(shards) - set(ggufs)):
            raise LoadError(f"{found.label} lacks the shard {absent[0]}")
        return found.fetch(shards)[0]
    if chosen or (models and not any(name.endswith(".safetensors") for name in found.files)):
        problem = "has several GGUF files" if chosen else f"has no GGUF file for quant={quant!r}"
        raise LoadError(
            f"{found.label} {problem}; set quant to a part of one name: {', '.join(chosen or models)}"
        )
    quant = check_quant("f16" if quant is None else quant)
    return _converted(found.checkpoint(), found.name, quant, progress)


def _matching(names: list[str], quant: str) -> list[str]:
    """Names with `quant` as a whole word: "f16" is not in "bf16", nor "q4_k" in "q4_k_m"."""
    word = re.escape(quant.lower()).replace("f16", "fp?16")
    exact = [name for name in names if name == quant]
    return exact or [name for name in names if re.search(rf"(?<![a-z0-9]){word}(?!_?[a-z0-9])", name.lower())]


def _converted(folder: Path, name: str, quant: str, progress: ProgressOption) -> Path:
    stamps = [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in Checkpoint(folder).files()]
    key = hashlib.sha256(repr([_convert.VERSION, stamps]).encode()).hexdigest()[:16]
    target = cache_folder() / "models" / f"{name}-{key}-{quant}.gguf"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with reporting(progress, f"Converting {name}") as report:
            _convert.convert(folder, target, quant, name, report)
    return target
