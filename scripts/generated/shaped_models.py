"""Writes a GGUF file with a real model's shape and vocabulary size, and random weights, for timing."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from . import tiny_models

N_VOCAB = 128_256


class Shape(NamedTuple):
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    quant: GGMLQuantizationType


SHAPES = {
    "toy": Shape(2, 64, 128, 1, 1, GGMLQuantizationType.Q8_0),  # on a CPU, its step is as short as a GPU's
    "1b": Shape(16, 2048, 8192, 32, 8, GGMLQuantizationType.Q8_0),
    "8b": Shape(32, 4096, 14336, 32, 8, GGMLQuantizationType.Q4_0),
}


def _begin(path: Path, shape: Shape, random: np.random.Generator) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(2**17)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_chat_template(tiny_models.CHATML)
    writer.add_layer_norm_rms_eps(tiny_models.EPSILON)

    words: dict[bytes, None] = {}
    while len(words) < N_VOCAB - 262:  # the tiny vocabulary's own tokens
        word = b" " * int(random.integers(2)) + bytes(
            random.integers(97, 123, random.integers(2, 8)).tolist()
        )
        words |= {} if word in (b"th", b"the") else {word: None}
    special = dict.fromkeys(tiny_models.MARKERS, gguf.TokenType.CONTROL)
    tiny_models.add_byte_pairs(writer, "gpt-2", list(words), special)
    return writer


def _layer_sizes(shape: Shape) -> dict[str, tuple[int, int]]:
    width, kv_width = shape.width, shape.width // shape.heads * shape.kv_heads
    sizes = {"attn_q": (width, width), "attn_k": (kv_width, width), "attn_v": (kv_width, width)}
    sizes |= {"attn_output": (width, width), "ffn_down": (width, shape.feed_forward)}
    return sizes | dict.fromkeys(["ffn_gate", "ffn_up"], (shape.feed_forward, width))


def _norms(shape: Shape) -> list[str]:
    owners = ["output", *(f"blk.{n}.{key}" for n in range(shape.layers) for key in ("attn", "ffn"))]
    return [f"{owner}_norm.weight" for owner in owners]


def write(path: Path, name: str) -> Path:
    shape, random = SHAPES[name], np.random.default_rng(0)
    writer, width, sizes = _begin(path, shape, random), shape.width, _layer_sizes(shape)

    def matrix(size: tuple[int, int], deviation: float) -> np.ndarray:
        values = random.standard_normal(size, np.float32) * np.float32(deviation / size[1] ** 0.5)
        return gguf.quantize(values, shape.quant)

    block = {key: matrix(size, 1) for key, size in sizes.items()}  # every layer has the same
    vocabulary = matrix((N_VOCAB, width), 3)
    matrices = {"token_embd": vocabulary[::-1].copy(), "output": vocabulary}
    matrices |= {f"blk.{n}.{key}": values for n in range(shape.layers) for key, values in block.items()}
    for key, values in matrices.items():
        writer.add_tensor(f"{key}.weight", values, raw_dtype=shape.quant)
    tiny_models.save(writer, {key: np.ones(width, np.float32) for key in _norms(shape)})
    return path


def write_hollow(path: Path, name: str) -> Path:
    """Write only the header, at once. The weights are a hole in the file, and so all zero."""
    shape = SHAPES[name]
    writer = _begin(path, shape, np.random.default_rng(0))
    sizes = dict.fromkeys(["token_embd", "output"], (N_VOCAB, shape.width))
    sizes |= {
        f"blk.{n}.{key}": size for n in range(shape.layers) for key, size in _layer_sizes(shape).items()
    }
    for key, size in sizes.items():
        rows, length = gguf.quant_shape_to_byte_shape(size, shape.quant)
        writer.add_tensor_info(
            f"{key}.weight", (rows, length), np.dtype(np.uint8), rows * length, shape.quant
        )
    for key in _norms(shape):
        writer.add_tensor_info(key, [shape.width], np.dtype(np.float32), 4 * shape.width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    os.truncate(path, header + sum(each.nbytes for each in writer.tensors[0].values()))
    return path
