"""The Llama architecture."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import gguf
import numpy as np

from . import tokenizer
from .checkpoint import Array, Checkpoint, Weight


def write_metadata(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> dict[str, Weight]:
    """Write the settings and the tokenizer. Returns the tensors that are computed from the settings."""
    config = checkpoint.config
    checkpoint.require(
        config, "config.json", hidden_act=("silu",), partial_rotary_factor=(1,), rope_interleaved=(False,)
    )
    layers, (heads, kv_heads) = config["num_hidden_layers"], _heads(config)
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    tensors = _rope(checkpoint, writer, head_size)
    tokenizer.write_bpe(checkpoint, writer)
    return tensors


def _heads(config: dict[str, Any]) -> tuple[int, int]:
    """Return the numbers of heads for queries, and for keys and values."""
    return config["num_attention_heads"], config.get("num_key_value_heads") or config["num_attention_heads"]


def describe(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> dict[str, Weight]:
    """Write the metadata, and return the tensors under their GGUF names."""
    config, tensors = checkpoint.config, write_metadata(checkpoint, writer)
    layers, (heads, kv_heads) = config["num_hidden_layers"], _heads(config)
    weights = {key: weight for key, weight in checkpoint.weights().items() if not key.endswith(".inv_freq")}
    if config.get("tie_word_embeddings"):
        weights.pop("lm_head.weight", None)
    elif "lm_head.weight" not in weights:  # the engine would silently use the embeddings in its place
        checkpoint.refuse("a model with neither lm_head.weight nor tied embeddings")
    tensors |= checkpoint.rename(weights, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers).get_name)
    for name, weight in tensors.items():
        if count := {"attn_q": heads, "attn_k": kv_heads}.get(name.split(".")[-2]):
            tensors[name] = weight.then(partial(interleave, heads=count))
    return tensors


def interleave(weight: Array, heads: int) -> Array:
    """Reorder the rows of queries or keys.

    transformers rotates a head's two halves against each other; the engine rotates neighbours.
    """
    halves = weight.reshape(heads, 2, -1, *weight.shape[1:])
    return np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(weight.shape)


def _rope(checkpoint: Checkpoint, writer: gguf.GGUFWriter, head_size: int) -> dict[str, Weight]:
    config = checkpoint.config
    rope: dict[str, Any] = config.get("rope_parameters") or config.get("rope_scaling") or {}
    checkpoint.require(rope, "the RoPE settings", partial_rotary_factor=(1,))
    base = rope.get("rope_theta", config.get("rope_theta", 10000.0))
    writer.add_rope_freq_base(base)

    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif kind == "llama3":
        # Slow rotations are divided by `factor`, fast ones are kept, and those between are blended.
        frequencies = base ** (-np.arange(0, head_size, 2) / head_size)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= high
        divisors = (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)
        return {"rope_freqs.weight": Weight(divisors.shape, lambda: divisors)}
    elif kind != "default":
        checkpoint.refuse(f"the RoPE scaling {kind!r}")
    return {}
