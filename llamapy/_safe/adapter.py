"""A LoRA adapter's weights."""

from __future__ import annotations

import ctypes
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from .. import native
from .._util.errors import Error, LoadError
from .._util.wording import worded
from . import log, lora_targets, process
from .gguf_file import GgufFile
from .handle import Handle, required
from .model import ModelHandle

if TYPE_CHECKING:
    from .._util.library import Pointer

# Loading and freeing an adapter both edit a list in its model.
_lock = threading.RLock()


def _free(pointer: Pointer[native.llama_adapter_lora]) -> None:
    with _lock:
        native.llama_adapter_lora_free(pointer)


def _refuse_ignored(adapter: GgufFile) -> None:
    """Raise `LoadError` if the adapter has a tensor that the engine would load and never apply."""
    architecture = str(adapter.metadata.get("general.architecture"))
    for name in adapter.tensors:
        if lora_targets.is_ignored(architecture, role=name.partition(".weight")[0].rpartition(".")[2]):
            raise LoadError(
                f"cannot use the adapter {adapter.paths[0]}: llama.cpp would ignore its {name} on a "
                f"{architecture} model. Merge it into its base, and convert that."
            )


class AdapterHandle(Handle[native.llama_adapter_lora]):
    """Owns a native adapter. Raises `FileNotFoundError` and `LoadError`."""

    what = "adapter"

    def __init__(self, model: ModelHandle, path: Path) -> None:
        if model.options["vocab_only"]:
            raise Error(worded("this model was loaded with `vocab_only=True`, so it has no weights to adapt"))
        if model.layout.gpus:
            process.claim_compute()
        file = GgufFile(path)
        _refuse_ignored(file)
        weights = file.fingerprint() + file.digest
        with log.explained(LoadError, f"cannot load the adapter {path}"), process.loading(model.turn), _lock:
            keep = [model.pointer]  # freeing a model frees its adapters
            try:
                pointer = required(native.llama_adapter_lora_init(keep[0], os.fsencode(path)))
                super().__init__(pointer, _free, keep, model.turn)
                del pointer
            finally:
                keep.clear()
        if native.llama_adapter_get_alora_n_invocation_tokens(self.pointer):
            self.close()
            raise LoadError(f"cannot load the adapter {path}: activated LoRA (aLoRA) is not supported")
        alpha = ctypes.create_string_buffer(64)
        native.llama_adapter_meta_val_str(self.pointer, b"adapter.lora.alpha", alpha, len(alpha))
        self.fingerprint = f"{weights}@{alpha.value.decode(errors='replace')}"
