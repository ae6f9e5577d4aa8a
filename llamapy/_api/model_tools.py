"""Makes GGUF files. Each appears whole or not at all, and never in place of its input."""

from __future__ import annotations

from pathlib import Path

from .._loading.progress import ProgressOption, reporting
from .._safe import quantize as quantizer
from .._safe.gguf_file import GgufFile
from .._util.files import StrPath, user_path
from .._util.wording import worded
from .store import pull


def quantize(
    source: StrPath,
    target: StrPath,
    quant: str,
    *,
    imatrix: StrPath | None = None,
    requantize: bool = False,
    progress: ProgressOption = None,
) -> Path:
    """Write the GGUF file `source` to `target` as `quant`, such as "q4_k_m".

    `imatrix` is an importance matrix from llama-imatrix, which the smallest types need. Weights that are
    already quantized lose more quality, and so need `requantize`. Warns of tensors that cannot have the type.
    Raises `LoadError` and `OSError`.
    """
    path, matrix = user_path(target), None if imatrix is None else user_path(imatrix)
    with reporting(progress, "Quantizing") as report:
        quantizer.quantize(user_path(source), path, quant, bool(requantize), report, matrix)
    return path


def convert(
    source: StrPath,
    target: StrPath,
    quant: str = "f16",
    *,
    base: StrPath | None = None,
    revision: str | None = None,
    progress: ProgressOption = None,
) -> Path:
    """Convert Llama, SmolVLM or BERT safetensors, in a folder or on the hub, to the GGUF file `target`.

    A projector is written beside it, with "mmproj-" before its name. A PEFT adapter is converted for the
    model `base`, by default the one that it names. Raises `LoadError`, which names whatever cannot be
    converted exactly, and `OSError`.
    """
    from .._loading import adapters, hub  # these are slow to import
    from .._loading import convert as converter

    path, quant = user_path(target), quantizer.check_quant(quant)
    folder, name = hub.use_repository(
        source,
        revision,
        progress,
        lambda found, _quant: (adapters.peft_folder(found) or found.checkpoint(), found.name),
    )
    if (folder / converter.lora.CONFIG).exists():
        stated = converter.lora.PeftFolder(folder).config.get("base_model_name_or_path")
        if not (base := base or stated):
            raise ValueError(worded("the adapter {} does not name its base; give one with `base=`", source))
        converter.convert_adapter(
            folder, GgufFile(pull(base, mmproj=False, progress=progress)), path, quant, name
        )
        return path
    if base is not None:
        raise ValueError(worded("`base=` is for a PEFT adapter, and {} is a whole model", source))
    if converter.has_projector(folder):
        with reporting(progress, "Converting the projector") as report:
            converter.convert_projector(folder, path.with_name(f"mmproj-{path.name}"), name, report)
    with reporting(progress, "Converting") as report:
        converter.convert(folder, path, quant, name, report)
    return path
