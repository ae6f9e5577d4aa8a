"""The engine's quantizer."""

from __future__ import annotations

import ctypes
import errno
import os
import re
import warnings
from collections import Counter
from pathlib import Path

from .. import native
from .._util import host
from .._util.atomic import atomic
from .._util.errors import Error, LoadError
from .._util.files import for_cpp_streams
from .._util.options import text
from .._util.wording import worded
from . import imatrix, log, log_facts
from .gguf_file import GgufFile
from .threads import background
from .threads.background import ProgressCallback, Task

FILE_TYPES: dict[str, int] = {
    name.split("_", 3)[3].lower(): value
    for name, value in vars(native).items()
    if name.startswith(("LLAMA_FTYPE_ALL_", "LLAMA_FTYPE_MOSTLY_"))
}

_NEED_A_MATRIX = {"iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "q2_k_s"}
_FLOATS = ctypes.POINTER(ctypes.c_float)
# What a write can fail with, and reading the input cannot. The engine maps that.
_WRITE_ERRORS = {errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EIO, errno.EROFS, errno.ESTALE}


def check_quant(quant: str, has_matrix: bool = False) -> str:
    name = text("quant", quant).lower()
    if name not in FILE_TYPES:
        raise ValueError(f"unknown quant {quant!r}; choose from {', '.join(FILE_TYPES)}")
    if name in _NEED_A_MATRIX and not has_matrix:
        raise ValueError(worded("{} needs an importance matrix: quantize a GGUF file with `imatrix=`", name))
    return name


def quantize(
    source: Path,
    target: Path,
    quant: str,
    requantize: bool,
    progress: ProgressCallback | None,
    matrix: Path | None = None,
) -> None:
    """Write `target` atomically. Raises `LoadError` and `OSError`."""
    quant = check_quant(quant, has_matrix=matrix is not None)
    file_type, model = FILE_TYPES[quant], GgufFile(source)
    shards, importance = model.paths, imatrix.read(matrix, model) if matrix else {}
    if target.exists() and any(target.samefile(each) for each in [*shards, *filter(None, [matrix])]):
        raise ValueError(f"the output {target} is the input; name another file")
    log_facts.QUANTIZER_PROGRESS.check()
    params = native.llama_model_quantize_default_params()
    params.ftype, params.nthread, params.allow_requantize = file_type, host.cores(), requantize

    if importance:
        entries = [
            native.llama_model_imatrix_data(name.encode(), values.ctypes.data_as(_FLOATS), values.size)
            for name, values in importance.items()
        ]
        # An entry with no name ends the list. `work` holds `importance`, since it may outlive a Ctrl-C.
        listed = (native.llama_model_imatrix_data * (len(entries) + 1))(*entries)
        params.imatrix = ctypes.cast(listed, ctypes.POINTER(native.llama_model_imatrix_data))

    def work(task: Task) -> None:
        callback = native.llama_progress_callback(task.report)
        paths, cause = (os.fsencode(shards[0]), for_cpp_streams(scratch)), ctypes.c_int32()
        with log.explained(LoadError, f"cannot quantize {source}"):
            failed = native.llamapy_quantize(*paths, params, callback, cause)
            if failed and cause.value in _WRITE_ERRORS:
                raise OSError(cause.value, os.strerror(cause.value))
            if failed:
                raise Error
        importance.clear()
        task.report(1.0)

    with atomic(target) as scratch:
        background.run(work, progress)
    _warn_of_fallbacks(GgufFile(target), quant)


def _warn_of_fallbacks(written: GgufFile, quant: str) -> None:
    """Warn of tensors that got another type.

    The engine changes the type of a tensor whose rows are not whole blocks, and only logs that.
    """
    if quant in ("f32", "f16", "bf16"):
        return
    block = 256 if re.match(r"q\d_k|iq(?!4_nl)|tq", quant) else 32
    fallen = Counter(
        tensor.type_name
        for name, tensor in written.tensors.items()
        if name.startswith("blk.") and tensor.shape[-1] % block and tensor.type_name != "f32"
    )
    if fallen:
        kinds = ", ".join(f"{count} are {kind}" for kind, count in fallen.most_common())
        warnings.warn(
            f"{fallen.total()} of {len(written.tensors)} tensors cannot be {quant}, since their rows "
            f"are not a multiple of {block} long. In their place, {kinds}.",
            stacklevel=4,
        )
