"""Says what to do about a checkpoint that llamapy cannot convert."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

_UPSTREAM = (
    "Load a GGUF of it from the hub, or make one with convert_hf_to_gguf.py from "
    "https://github.com/ggml-org/llama.cpp, if that knows this model."
)
_OTHER_ENCODERS = ("mpnet", "deberta", "deberta-v2", "albert", "electra")


def advice_for(config: Mapping[str, Any]) -> str:
    kind = config.get("model_type")
    if kind == "whisper":
        return "llama.cpp cannot run Whisper; whisper.cpp can."
    if kind in _OTHER_ENCODERS:
        return (
            f"llama.cpp cannot run {kind}. Use sentence-transformers, or a BERT or XLM-RoBERTa model such as "
            "sentence-transformers/all-MiniLM-L6-v2."
        )
    if config.get("is_encoder_decoder"):
        return "It generates with no encoder-decoder model. Use transformers, or a chat model."
    return _UPSTREAM


def advice_on_weights(files: Iterable[str]) -> str | None:
    suffixes = {PurePath(name).suffix for name in files}
    if suffixes & {".bin", ".pt", ".pth"}:
        return "A pickle is not read. Save the model again with save_pretrained, or load a GGUF of it."
    if ".onnx" in suffixes:
        return "llama.cpp cannot read ONNX. Name the repository that it was exported from."
    return None
