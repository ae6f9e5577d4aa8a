"""What a hub name means, and which of a repository's files are the model and its projector."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from .._safe.gguf_file import SHARD, shard_names
from .._util.files import StrPath, user_path
from .._util.wording import worded

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")  # in the order of preference, as in llama.cpp

_PART = r"\w[\w.-]*"
_NAME = re.compile(rf"(?P<repository>{_PART}(/{_PART})?)(?<!\.gguf)(:(?P<quant>\w.*))?")
_URL = re.compile(r"(?P<url>(hf://|(https?://)?(www\.)?(hf|huggingface)\.co/).+?)(:(?P<quant>[\w.-]+))?")
_HELPER = "mtp|eagle3?|dflash|dspark|draft"
_PRECISIONS = ("f16", "bf16", "q8_0", "f32")  # of projectors, in the order of preference
_QUANT = r"[it]?q\d|b?fp?(?:16|32)|(?:mx|nv)fp4"


class HubName(NamedTuple):
    repository: str
    quant: str | None
    revision: str | None


class Preview(NamedTuple):
    """A model's file and its projector's, of which only the headers may be real. Users know it as `label`."""

    path: Path
    projector: Path | None
    label: Path
    quant: str | None


def parse(source: str, quant: str | None, revision: str | None) -> HubName | None:
    """Parse `user/repo`, `user/repo:QUANT` or a hub URL, with the arguments.

    Raises `ValueError` if they differ.
    """
    if match := _URL.fullmatch(source):
        parts = _parts_of_url(match["url"])
    elif match := _NAME.fullmatch(source):
        parts = {"repository": match["repository"]}
    else:
        return None
    if match["quant"]:
        parts["quant"] = match["quant"]
    for key, given in (("quant", quant), ("revision", revision)):
        if given is not None and parts.setdefault(key, given).lower() != given.lower():
            raise ValueError(f"{key} is {given!r}, but {source} names {parts[key]!r}; give only one")
    return HubName(parts["repository"], parts.get("quant"), parts.get("revision"))


def _parts_of_url(url: str) -> dict[str, str]:
    from huggingface_hub import errors, parse_hf_uri  # slow to import

    try:
        uri = parse_hf_uri(re.sub(r"^(https?://)?www\.", "https://", url))
    except errors.HfUriError as error:
        raise ValueError(f"{url} does not name a model on the hub: {error}") from None
    if uri.type != "model":
        raise ValueError(f"{url} names a {uri.type}, not a model")
    path = unquote(uri.path_in_repo) if url.startswith("hf://") else uri.path_in_repo
    # A folder is usually named after its quantization.
    quant = shard_names(path)[0] if path.lower().endswith(".gguf") else path.rstrip("/").rpartition("/")[2]
    parts = {"repository": uri.id, "revision": uri.revision, "quant": quant}
    return {key: value for key, value in parts.items() if value}


def local_file(source: StrPath, quant: str | None, revision: str | None) -> Path | None:
    """Return the file that `source` is, if it is one. Raises `ValueError`."""
    path = user_path(source)
    if not os.path.isfile(path):  # noqa: PTH113 - Path's raises on a long name
        return None
    if quant or revision:
        raise ValueError(
            worded("`quant` and `revision` choose among a repository's files, but {} is one file", source)
        )
    return path


def _has_word(name: str, word: str) -> bool:
    return re.search(rf"(?<![a-z0-9])({word})(?![a-z])", name.lower()) is not None


def models_among(files: Iterable[str]) -> list[str]:
    """Return the first shard of each GGUF file that is not a projector, an importance matrix or a drafter."""
    ggufs = sorted({shard_names(name)[0] for name in files if name.lower().endswith(".gguf")})
    models = [
        name
        for name in ggufs
        if "mmproj" not in name.lower()
        and not re.search(rf"(^|/)({_HELPER})[-_./]", name.lower())
        # Some models are named after how they were made.
        and (not _has_word(name, "imatrix") or _has_word(name, _QUANT))
    ]
    # A whole model can have such a word in its name too, but then so do all its quantizations.
    return [name for name in models if not _has_word(name, _HELPER)] or models


def quant_of(name: str) -> str | None:
    """Return the word of a file's name that says how it is quantized, with any mark of a dynamic one."""
    words: list[str] = re.findall(rf"(?i)(?<![a-z0-9])(?:ud-)?(?:{_QUANT})\w*", name)
    return words[-1] if words else None


def has_quant(name: str, quant: str) -> bool:
    """Tell whether `quant` is exactly the file's, so that Q4_K_M is not UD-Q4_K_M."""
    return (quant_of(name) or "").lower().replace("fp16", "f16") == quant.lower().replace("fp16", "f16")


def choose(files: Collection[str], quant: str | None) -> list[str]:
    """Return the models that `quant` can mean, each as its first shard.

    Loading, listing and deleting all ask this.

    A whole file name wins, and picks any file, such as a drafter. Then comes an exact quantization, and then
    any word of a name. A file that is there both whole and in shards counts once, as the whole one.
    """
    if quant is not None and quant in files:
        return shard_names(quant)[:1]
    models = models_among(files)
    for wanted in DEFAULT_QUANTS if quant is None else [quant]:
        if found := [name for name in models if has_quant(name, wanted)] or matching(models, wanted):
            break
    if quant is None:
        found = found or models
    whole = {Path(name).name for name in found}
    return [
        name
        for name in found
        if not (shard := SHARD.fullmatch(Path(name).name)) or f"{shard['stem']}.gguf" not in whole
    ]


def short_name(model: str, files: Collection[str]) -> str:
    """Return what to give as `quant` to choose this one among the files."""
    quant = quant_of(model)
    return quant if quant and choose(files, quant) == [model] else model


def matching(names: list[str], quant: str) -> list[str]:
    """Find the names with `quant` as a whole word: "f16" is not in "bf16", nor "q4_k" in "q4_k_m"."""
    word = re.escape(quant.lower()).replace("f16", "fp?16")
    return [name for name in names if re.search(rf"(?<![a-z0-9]){word}(?!_?[a-z0-9])", name.lower())]


def projector_for(model: str, files: Iterable[str]) -> str | None:
    """Choose the projector whose name is most like the model's, in the best precision."""

    def stem(name: str) -> str:
        return re.sub(rf"mmproj|\.gguf|(?<![a-z0-9])({_QUANT})\w*|\W", "", name.lower())

    def rank(name: str) -> tuple[float, int]:
        precision = next(
            (n for n, each in enumerate(_PRECISIONS) if matching([name], each)), len(_PRECISIONS)
        )
        return -difflib.SequenceMatcher(None, stem(model), stem(name)).ratio(), precision

    projectors = [name for name in files if name.lower().endswith(".gguf") and "mmproj" in name.lower()]
    return min(projectors, key=rank, default=None)
