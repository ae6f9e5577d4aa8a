"""What a hub name means, and which of a repository's files are the model and its projector."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from .._files import StrPath, user_path
from .._safe.gguf_file import shard_names

DEFAULT_QUANT = "Q4_K_M"  # as in llama.cpp

_PART = r"\w[\w.-]*"
_NAME = re.compile(rf"(?P<repository>{_PART}(/{_PART})?)(?<!\.gguf)(:(?P<quant>[\w.-]+))?")
_URL = re.compile(
    rf"(hf://|(https?://)?(www\.)?(hf|huggingface)\.co/)(?P<repository>{_PART}/{_PART})(:(?P<quant>[\w.-]+))?"
    r"(/(tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/?#]+))?(/(?P<file>[^?#]*))?([?#].*)?"
)
_HELPER = "mtp|eagle3?|dflash|dspark|draft"
_PRECISIONS = ("f16", "bf16", "q8_0", "f32")  # of projectors, in the order of preference
_QUANT = r"i?q\d|b?fp?(16|32)|mxfp4"


class HubName(NamedTuple):
    repository: str
    quant: str | None
    revision: str | None


def parse(source: str, quant: str | None, revision: str | None) -> HubName | None:
    """`user/repo`, `user/repo:QUANT` or a hub URL, with the arguments. Raises `ValueError` if they differ."""
    match = _URL.fullmatch(source) or _NAME.fullmatch(source)
    if not match:
        return None
    parts = {key: unquote(value) for key, value in match.groupdict().items() if value}
    if "file" in parts and parts["file"].lower().endswith(".gguf"):
        parts["quant"] = shard_names(parts["file"])[0]
    elif "file" in parts:  # a folder, which is usually named after its quantization
        parts["quant"] = parts["file"].rstrip("/").rpartition("/")[2]
    for key, given in (("quant", quant), ("revision", revision)):
        if given is not None and parts.setdefault(key, given).lower() != given.lower():
            raise ValueError(f"{key} is {given!r}, but {source} names {parts[key]!r}; give only one")
    return HubName(parts["repository"], parts.get("quant"), parts.get("revision"))


def local_file(source: StrPath, quant: str | None, revision: str | None) -> Path | None:
    """The file that `source` is, if it is one. Raises `ValueError`."""
    path = user_path(source)
    if not os.path.isfile(path):  # noqa: PTH113 - Path's raises on a long name
        return None
    if quant or revision:
        raise ValueError(f"quant and revision choose among a repository's files, but {source} is one file")
    return path


def _has_word(name: str, word: str) -> bool:
    return re.search(rf"(?<![a-z0-9])({word})(?![a-z])", name.lower()) is not None


def models_among(files: Iterable[str]) -> list[str]:
    """The first shard of each GGUF file that is not a projector, an importance matrix or a drafter."""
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
    """The word of a file's name that says how it is quantized."""
    words = re.findall(rf"(?i)(?<![a-z0-9])((?:{_QUANT})\w*)", name)
    return words[-1][0] if words else None


def matching(names: list[str], quant: str) -> list[str]:
    """Names with `quant` as a whole word: "f16" is not in "bf16", nor "q4_k" in "q4_k_m"."""
    word = re.escape(quant.lower()).replace("f16", "fp?16")
    exact = [name for name in names if name == quant]
    return exact or [name for name in names if re.search(rf"(?<![a-z0-9]){word}(?!_?[a-z0-9])", name.lower())]


def projector_for(model: str, files: Iterable[str]) -> str | None:
    """The one whose name is most like the model's, in the best precision."""

    def stem(name: str) -> str:
        return re.sub(rf"mmproj|\.gguf|(?<![a-z0-9])({_QUANT})\w*|\W", "", name.lower())

    def rank(name: str) -> tuple[float, int]:
        precision = next(
            (n for n, each in enumerate(_PRECISIONS) if matching([name], each)), len(_PRECISIONS)
        )
        return -difflib.SequenceMatcher(None, stem(model), stem(name)).ratio(), precision

    projectors = [name for name in files if name.lower().endswith(".gguf") and "mmproj" in name.lower()]
    return min(projectors, key=rank, default=None)
