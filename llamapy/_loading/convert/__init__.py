"""Converts Hugging Face checkpoints to GGUF: exactly, or not at all."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from ..._safe.gguf_file import GgufFile
from ..._safe.quantize import check_quant, quantize
from ..._safe.threads import background
from ..._safe.threads.background import ProgressCallback
from ..._util.atomic import atomic, scratch_beside
from ..._util.wording import worded
from . import bert, idefics3, llama, lora
from .checkpoint import Checkpoint, Weight

_Kind = tuple[str, Callable[[Checkpoint, gguf.GGUFWriter], dict[str, Weight]]]

_PROJECTORS: dict[str, _Kind] = {"Idefics3ForConditionalGeneration": ("clip", idefics3.describe_projector)}
_ARCHITECTURES: dict[str, _Kind] = {
    "LlamaForCausalLM": ("llama", llama.describe),
    "Idefics3ForConditionalGeneration": ("llama", idefics3.describe_text),
    **dict.fromkeys(bert.ARCHITECTURES, ("bert", bert.describe)),
}
# The part of each conversion that needs no weights.
_METADATA: dict[object, Callable[[Checkpoint, gguf.GGUFWriter], object]] = {
    llama.describe: llama.write_metadata,
    idefics3.describe_text: idefics3.write_text_metadata,
    bert.describe: bert.write_metadata,
}
_FLOAT_TYPES = {
    "f32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
}
# The engine adds these to float32 values, or multiplies by them, and has no other type for that.
_ALWAYS_F32 = ("position_embd.", "token_types.", "cls.", "v.position_embd.", "v.patch_embd.")


def convert(folder: Path, target: Path, quant: str, name: str, progress: ProgressCallback | None) -> None:
    """Write `target` atomically. Raises `LoadError`, naming whatever cannot be converted exactly."""
    quant = check_quant(quant)
    checkpoint = Checkpoint(folder)
    _check_target(checkpoint, target)
    kind = _ARCHITECTURES[architecture_of(checkpoint)]
    if quant in _FLOAT_TYPES:
        with atomic(target) as scratch:
            _write(checkpoint, kind, scratch, quant, name, progress)
        return

    def half(start: float) -> ProgressCallback | None:
        return progress and (lambda fraction: progress(start + fraction / 2))

    with scratch_beside(target) as unquantized:
        _write(checkpoint, kind, unquantized, "f16", name, half(0))
        quantize(unquantized, target, quant, False, half(0.5))


def version(checkpoint: Checkpoint) -> int:
    """Return the version in a cached conversion's name. Raise it for the checkpoints whose output changes."""
    if bert.skips_prompt(checkpoint):
        return 4
    if bert.prompts_of(checkpoint):
        return 3
    return 2 if (checkpoint.folder / bert.SENTENCE_CONFIG).exists() else 1


def check_metadata(folder: Path) -> None:
    """Raise `LoadError` for what can be refused without the weights, such as the tokenizer."""
    checkpoint = Checkpoint(folder)
    architecture, describe = _ARCHITECTURES[architecture_of(checkpoint)]
    with checkpoint.reading():
        _METADATA[describe](checkpoint, gguf.GGUFWriter(None, architecture))


def has_projector(folder: Path) -> bool:
    return architecture_of(Checkpoint(folder)) in _PROJECTORS


def convert_projector(folder: Path, target: Path, name: str, progress: ProgressCallback | None) -> None:
    """Convert a checkpoint's projector, always to float16."""
    checkpoint = Checkpoint(folder)
    _check_target(checkpoint, target)
    with atomic(target) as scratch:
        _write(checkpoint, _PROJECTORS[architecture_of(checkpoint)], scratch, "f16", name, progress)


def convert_adapter(folder: Path, base: GgufFile, target: Path, quant: str, name: str) -> None:
    """Convert a PEFT adapter of `base`."""
    if quant not in _FLOAT_TYPES:
        raise ValueError(f"an adapter converts to {', '.join(_FLOAT_TYPES)}, and not to {quant}")
    adapter = lora.PeftFolder(folder)
    _check_target(adapter, target)
    if target.exists() and any(map(target.samefile, base.paths)):
        raise ValueError(f"the output {target} is the base model; name another file")
    kind = str(base.metadata.get("general.architecture")), lora.describer(base)
    with atomic(target) as scratch:
        _write(adapter, kind, scratch, quant, name, None)


def _check_target(checkpoint: Checkpoint, target: Path) -> None:
    if target.exists() and any(target.samefile(file) for file in checkpoint.files()):
        raise ValueError(f"the output {target} is part of the input; name another file")


def architecture_of(checkpoint: Checkpoint) -> str:
    """Name the architecture from config.json alone, so that a download can stop there. Raises `LoadError`."""
    with checkpoint.reading():
        stated: str = (checkpoint.config.get("architectures") or ["unnamed"])[0]
        if stated not in _ARCHITECTURES:
            checkpoint.refuse(f"the architecture {stated}")
    return stated


def _write(
    checkpoint: Checkpoint, what: _Kind, path: Path, quant: str, name: str, progress: ProgressCallback | None
) -> None:
    architecture, describe = what
    with checkpoint.reading():
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_name(name)
        writer.add_file_type(_FLOAT_TYPES[quant][1])
        tensors = describe(checkpoint, writer)

    kinds = {}
    for key, tensor in tensors.items():
        exact = len(tensor.shape) == 1 or key.startswith(_ALWAYS_F32)
        kinds[key] = kind = _FLOAT_TYPES["f32" if exact else quant][0]
        size = math.prod(tensor.shape) * gguf.GGML_QUANT_SIZES[kind][1]
        writer.add_tensor_info(key, tensor.shape, np.dtype(np.float32), size, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout
        file = writer.fout[0]
        writer.write_padding(file, file.tell())
        # One tensor is in memory at a time.
        for done, (key, tensor) in enumerate(tensors.items(), 1):
            values = tensor.read()
            if (
                kinds[key] == gguf.GGMLQuantizationType.F16
                and np.abs(values).max() > np.finfo(np.float16).max
            ):
                checkpoint.refuse(
                    worded('{} as f16, which its values overflow (`quant="bf16"` holds them)', key)
                )
            # Not `write_tensor_data`: it calls numpy's `tofile`, which loses a buffered write's error.
            data = np.ascontiguousarray(gguf.quantize(values, kinds[key]))
            file.write(data.data)
            writer.write_padding(file, data.nbytes)
            background.report(progress, done / len(tensors))
    finally:
        writer.close()
