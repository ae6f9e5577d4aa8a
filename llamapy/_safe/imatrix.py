"""Reads an importance matrix: for each tensor, the mean square of each input that it is multiplied with."""

from __future__ import annotations

import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .. import native
from .._util.errors import LoadError
from .._util.files import missing
from .gguf_file import GgufFile

Importance = dict[str, NDArray[np.float32]]

_INTEGER = struct.Struct("<i")


def read(path: Path, model: GgufFile) -> Importance:
    """Read either form that llama-imatrix writes. Raises `FileNotFoundError` and `LoadError`."""
    if not path.is_file():
        raise missing(path, "file")
    with path.open("rb") as file:
        is_gguf = file.read(4) == b"GGUF"
    try:
        found = _from_gguf(GgufFile(path)) if is_gguf else _from_legacy(path.read_bytes())
    except (struct.error, ValueError, KeyError):
        found = {}
    if not found:
        raise LoadError(f"{path} is not an importance matrix, or is truncated")
    for name, values in found.items():
        tensor = model.tensors.get(name)
        if not tensor or values.size != tensor.shape[-1] * (tensor.shape[0] if len(tensor.shape) == 3 else 1):
            raise LoadError(f"the importance matrix {path} is of another model: {name} does not match")
        if not (np.isfinite(values) & (values >= 0)).all():
            raise LoadError(f"the importance matrix {path} is damaged: {name} has values that are no squares")
    return found


def _from_gguf(file: GgufFile) -> Importance:
    """Read the GGUF form.

    Each expert has sums of its own, and a count. One that the calibration never used counts evenly.
    """

    def floats(name: str) -> NDArray[np.float32]:
        if file.tensors[name].type != native.GGML_TYPE_F32:
            raise ValueError(name)
        return np.array(file.tensors[name].rows()).view(np.float32)

    found = {}
    for name in (key.removesuffix(".in_sum2") for key in file.tensors if key.endswith(".in_sum2")):
        counts = floats(f"{name}.counts").reshape(-1, 1)
        sums = floats(f"{name}.in_sum2").reshape(len(counts), -1)
        found[name] = np.where(counts > 0, sums / np.maximum(counts, 1), 1).astype(np.float32).ravel()
    return found


def _from_legacy(data: bytes) -> Importance:
    """Read the older form: a count of entries, each with its name, its number of calls, and the sums."""
    found, offset = {}, 0

    def count() -> int:
        nonlocal offset
        value: int = _INTEGER.unpack_from(data, offset)[0]
        offset += _INTEGER.size
        if value < 0:
            raise ValueError(value)
        return value

    for _ in range(count()):
        length = count()
        name, offset = data[offset : offset + length].decode(), offset + length
        n_calls, n_values = count(), count()
        found[name] = np.frombuffer(data, "<f4", n_values, offset) / np.float32(max(n_calls, 1))
        offset += 4 * n_values
    return found
