"""Looks at a GGUF file before the engine loads it: its shards, its tensors, and what is wrong with it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import native
from .._util.errors import LoadError
from .._util.files import missing
from . import log, process
from .handle import Handle, required
from .weights_digest import Stamp, are_unchanged, digest_of

Value = str | bool | int | float

SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf", re.S)

_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(?:up|down|gate|gate_up)_(?:ch)?exps\.weight")
_IMPOSTORS = {
    rb"\Z": "it is empty",
    rb"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull` to get the model",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": "it is an HTML page; the download went wrong",
    rb"lmgg|fmgg|tjgg|algg": "it is in the old GGML format, which llama.cpp no longer reads",
    rb'(?s).{8}\{"': "it is a safetensors file; give its folder to Model.from_pretrained",
}
_VALUE_KINDS = {
    native.GGUF_TYPE_STRING: "str",
    native.GGUF_TYPE_BOOL: "bool",
    **{getattr(native, f"GGUF_TYPE_UINT{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(native, f"GGUF_TYPE_INT{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(native, f"GGUF_TYPE_FLOAT{bits}"): f"f{bits}" for bits in (32, 64)},
}
_SAMPLE = 1024  # bytes. Part of the saved-sequence format, like the rest of `fingerprint`.


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    size: int
    type: int
    shape: tuple[int, ...]  # outermost first, as in numpy

    @property
    def type_name(self) -> str:
        return (native.ggml_type_name(self.type) or b"").decode().lower()

    def rows(self) -> NDArray[np.uint8]:
        """Return the raw bytes of each row, mapped from the file."""
        count = math.prod(self.shape[:-1])
        return np.memmap(self.path, np.uint8, "r", self.offset, (count, self.size // count))


class _Header(Handle[native.gguf_context]):
    what = "GGUF header"


class _Shapes(Handle[native.ggml_context]):
    what = "GGUF header"


def _metadata(header: _Header) -> dict[str, Value]:
    found = {}
    for index in range(native.gguf_get_n_kv(header.pointer)):
        if kind := _VALUE_KINDS.get(native.gguf_get_kv_type(header.pointer, index)):
            value = getattr(native, f"gguf_get_val_{kind}")(header.pointer, index)
            key = (native.gguf_get_key(header.pointer, index) or b"").decode(errors="replace")
            found[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return found


def shard_names(name: str) -> list[str]:
    """Return the names of all the shards that `name` is one of, or `name` alone."""
    match = SHARD.fullmatch(name)
    if not match or not int(match["count"]):
        return [name]
    return [f"{match['stem']}-{n + 1:05}-of-{match['count']}.gguf" for n in range(int(match["count"]))]


class GgufFile:
    """A file, with its fellow shards. Raises `FileNotFoundError` and `LoadError`."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise missing(path, "file")
        if not path.is_file():
            hint = "a folder; Model.from_pretrained opens those" if path.is_dir() else "not a regular file"
            raise LoadError(f"cannot load {path}: it is {hint}")
        self.paths = [path.with_name(name) for name in shard_names(path.name)]
        self.tensors: dict[str, Tensor] = {}
        self.metadata: dict[str, Value] = {}  # without its arrays
        self._stamps: dict[Path, Stamp] = {}
        for shard in self.paths:
            if not shard.is_file():
                raise missing(shard, "shard")
            self._stamps[shard] = Stamp.of(shard)
            self._read(shard)

    def _read(self, path: Path) -> None:
        with path.open("rb") as file:
            start = file.read(64)
        if not start.startswith(b"GGUF"):
            causes = (cause for pattern, cause in _IMPOSTORS.items() if re.match(pattern, start))
            raise LoadError(f"cannot load {path}: {next(causes, 'it is not a GGUF file')}")

        process.start()
        shapes_out = ctypes.POINTER(native.ggml_context)()
        params = native.gguf_init_params(no_alloc=True, ctx=ctypes.pointer(shapes_out))
        with log.explained(LoadError, f"cannot load {path}: its header is truncated or damaged"):
            header = _Header(
                required(native.gguf_init_from_file(os.fsencode(path), params)), native.gguf_free
            )
        shapes = _Shapes(shapes_out, native.ggml_free)
        self.metadata = _metadata(header) | self.metadata

        data, size = native.gguf_get_data_offset(header.pointer), path.stat().st_size
        tensor = native.ggml_get_first_tensor(shapes.pointer)
        for index in range(native.gguf_get_n_tensors(header.pointer)):
            found = Tensor(
                path,
                data + native.gguf_get_tensor_offset(header.pointer, index),
                native.ggml_nbytes(tensor),
                tensor[0].type,
                tuple(tensor[0].ne[: native.ggml_n_dims(tensor)][::-1]),
            )
            name = tensor[0].name.decode(errors="replace")
            if found.offset + found.size > size:
                raise LoadError(f"cannot load {path}: it is truncated, at {size:,} bytes, inside {name}")
            self.tensors[name] = found
            tensor = native.ggml_get_next_tensor(shapes.pointer, tensor)

    @property
    def is_wordpiece(self) -> bool:
        return self.metadata.get("tokenizer.ggml.model") == "bert"

    @functools.cached_property
    def experts(self) -> dict[int, list[str]]:
        """The tensors of each layer's routed experts.

        Shared experts serve every token, and count as dense.
        """
        found: dict[int, list[str]] = {}
        for match in filter(None, map(_EXPERTS.fullmatch, self.tensors)):
            found.setdefault(int(match[1]), []).append(match[0])
        return dict(sorted(found.items()))

    @functools.cached_property
    def has_mtp(self) -> bool:
        """Whether it has layers for multi-token prediction."""
        return any(".nextn." in name for name in self.tensors)

    @functools.cached_property
    def is_mtp_only(self) -> bool:
        """Some makers publish those layers in a file of their own."""
        return self.has_mtp and not any(name.startswith("blk.0.") for name in self.tensors)

    @property
    def is_unchanged(self) -> bool:
        """Whether its paths still lead to the files that were read."""
        return are_unchanged(self._stamps)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all the weights, whatever their sharding and metadata."""
        return digest_of([tensor for _, tensor in sorted(self.tensors.items())], self._stamps)

    def fingerprint(self) -> str:
        """Hash the tensors' names and sizes, and a sample of each. A few changed rows escape it."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            digest.update(f"{name} {tensor.type} {tensor.size}\n".encode())
            length = min(_SAMPLE, tensor.size)
            with tensor.path.open("rb", buffering=0) as file:
                for half in range(3):
                    file.seek(tensor.offset + (tensor.size - length) * half // 2)
                    digest.update(file.read(length))
        return digest.hexdigest()
