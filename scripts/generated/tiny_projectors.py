"""Writes small projectors with random weights, and tiny models that they fit."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gguf
import numpy as np

from . import tiny_models

WIDTH = 64  # of the encoder, and of the model

_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# For each of the engine's kinds of projector: a model's architecture, and the tokens put around a medium.
KINDS = {
    "idefics3": ("llama", ["<fake_token_around_image>", "<global-img>", "\n\n", *_TILES]),  # up to 5 spans
    "gemma3": ("gemma2", ["<start_of_image>", "<end_of_image>"]),  # 16 tokens that see each other
    "qwen2vl_merger": ("qwen2vl", ["<|vision_start|>", "<|vision_end|>"]),  # M-RoPE, at any resolution
    "qwen2a": ("llama", ["<|audio_bos|>", "<|audio_eos|>"]),  # 750 tokens for each 30 seconds
}
_SIZES = {"idefics3": (32, 8), "gemma3": (64, 4), "qwen2vl_merger": (56, 14)}  # of an image, and of a patch
_MEL_BINS = 128


def _shapes(kind: str) -> dict[str, tuple[int, ...]]:
    part = "a" if kind == "qwen2a" else "v"
    layers = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_out"), (WIDTH, WIDTH))
    layers |= {"ffn_up": (2 * WIDTH, WIDTH), "ffn_down": (WIDTH, 2 * WIDTH)}
    biased: dict[str, tuple[int, ...]] = {f"{part}.blk.0.{name}": shape for name, shape in layers.items()}
    biased |= {f"{part}.{name}": (WIDTH,) for name in ("blk.0.ln1", "blk.0.ln2", "post_ln")}
    shapes: dict[str, tuple[int, ...]] = {}
    if kind == "qwen2a":
        biased["mm.a.fc"] = WIDTH, WIDTH
        shapes |= {"a.conv1d.1.weight": (WIDTH, _MEL_BINS, 3), "a.conv1d.2.weight": (WIDTH, WIDTH, 3)}
        shapes |= {f"a.conv1d.{number}.bias": (WIDTH, 1) for number in (1, 2)}
        shapes["a.position_embd.weight"] = 1500, WIDTH
    else:
        side, patch = _SIZES[kind]
        shapes["v.patch_embd.weight"] = WIDTH, 3, patch, patch
        if kind == "qwen2vl_merger":
            shapes["v.patch_embd.weight.1"] = shapes["v.patch_embd.weight"]
            biased |= {"mm.0": (WIDTH, 4 * WIDTH), "mm.2": (WIDTH, WIDTH)}
        else:
            shapes["v.position_embd.weight"] = (side // patch) ** 2, WIDTH
    if kind == "idefics3":
        shapes["mm.model.fc.weight"] = WIDTH, 4 * WIDTH
    elif kind == "gemma3":
        shapes |= {"mm.input_projection.weight": (WIDTH, WIDTH), "mm.soft_emb_norm.weight": (WIDTH,)}
    for name, shape in biased.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes.pop("a.blk.0.attn_k.bias", None)
    return shapes


def write(path: Path, kind: str, seed: int = 0) -> Path:
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_clip_projector_type(kind)
    writer.add_vision_use_gelu(True)
    part = "audio" if kind == "qwen2a" else "vision"
    settings: dict[str, Any] = {"projection_dim": WIDTH, "embedding_length": WIDTH, "block_count": 1}
    settings |= {"feed_forward_length": 2 * WIDTH, "head_count": 2, "attention_layernorm_eps": 1e-6}
    if kind == "qwen2a":
        settings["num_mel_bins"] = _MEL_BINS
    else:
        settings |= dict(zip(("image_size", "patch_size"), _SIZES[kind], strict=True))
        settings |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if kind == "idefics3":
        settings |= {"projector_scale_factor": 2, "preproc_image_size": 64}
    getattr(writer, f"add_clip_has_{part}_encoder")(True)
    for name, value in settings.items():
        getattr(writer, f"add_{part}_{name}")(value)

    tensors = tiny_models.random_tensors(_shapes(kind), seed)
    for name, values in tensors.items():
        if name.endswith(("ln.weight", "ln1.weight", "ln2.weight")):
            values += 1
        elif "conv1d" in name and name.endswith("weight"):
            tensors[name] = (values / 10).astype(np.float16)
    tiny_models.save(writer, tensors)
    return path


def write_pair(folder: Path, kind: str, architecture: str | None = None, **options: Any) -> tuple[Path, Path]:
    """Write a model and its projector. The options are those of `tiny_models.write`."""
    usual, markers = KINDS[kind]
    options = {"n_ctx": 2048 if kind == "qwen2a" else 512} | options
    options["markers"] = [*markers, *options.get("markers", ())]
    model = tiny_models.write(folder / "model.gguf", architecture or usual, **options)
    return model, write(folder / "mmproj.gguf", kind)
