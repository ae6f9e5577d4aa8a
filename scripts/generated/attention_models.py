"""Writes small models with each shape of attention: grouped heads, sinks and latent keys."""

from __future__ import annotations

from pathlib import Path

import gguf
from gguf import TokenType

from .tiny_models import EPSILON, MARKERS, add_byte_pairs, random_tensors, save

Shapes = dict[str, tuple[int, ...]]

_WIDTH, _LAYERS, _LATENT, _ROTATED = 64, 2, 64, 32


def write(path: Path, architecture: str = "llama", heads: int = 2, kv_heads: int = 2, size: int = 32) -> Path:
    """Write a model whose heads have this size.

    `architecture` is llama, gpt-oss (sinks, and a window of 100) or deepseek2 (one latent head).
    """
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(_LAYERS)
    writer.add_context_length(4096)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_head_count(heads)
    n_vocab = len(add_byte_pairs(writer, "gpt-2", (), dict.fromkeys(MARKERS, TokenType.CONTROL)))
    attention = (
        _latent(writer, heads, size)
        if architecture == "deepseek2"
        else _grouped(writer, heads, kv_heads, size)
    )
    block = attention | {"attn_norm.weight": (_WIDTH,), "attn_output.weight": (_WIDTH, heads * size)}
    if architecture == "gpt-oss":
        block |= _with_sinks(writer, block, heads)
    else:
        block |= {f"ffn_{name}.weight": (_WIDTH, _WIDTH) for name in ("up", "gate", "down")}
        block["ffn_norm.weight"] = (_WIDTH,)
    shapes: Shapes = {"token_embd.weight": (n_vocab, _WIDTH), "output.weight": (n_vocab, _WIDTH)}
    shapes |= {f"blk.{n}.{name}": shape for n in range(_LAYERS) for name, shape in block.items()}
    tensors = random_tensors(shapes | {"output_norm.weight": (_WIDTH,)}, 0)
    for name, values in tensors.items():
        if name.endswith("attn_q.weight"):  # so that a few cells matter much, as in a trained model
            values *= 3
        elif name.endswith("sinks.weight"):
            values += 7
    save(writer, tensors)
    return path


def _grouped(writer: gguf.GGUFWriter, heads: int, kv_heads: int, size: int) -> Shapes:
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    return {f"attn_{name}.weight": (count * size, _WIDTH) for name, count in counts.items()}


def _latent(writer: gguf.GGUFWriter, heads: int, size: int) -> Shapes:
    writer.add_head_count_kv(1)
    writer.add_key_length(_LATENT + _ROTATED)
    writer.add_value_length(_LATENT)
    writer.add_key_length_mla(size + _ROTATED)
    writer.add_value_length_mla(size)
    writer.add_rope_dimension_count(_ROTATED)
    writer.add_q_lora_rank(0)
    writer.add_kv_lora_rank(_LATENT)
    writer.add_leading_dense_block_count(_LAYERS)
    writer.add_expert_feed_forward_length(_WIDTH)
    writer.add_expert_shared_count(0)
    return {
        "attn_q.weight": (heads * (size + _ROTATED), _WIDTH),
        "attn_kv_a_mqa.weight": (_LATENT + _ROTATED, _WIDTH),
        "attn_kv_a_norm.weight": (_LATENT,),
        "attn_k_b.weight": (heads, _LATENT, size),
        "attn_v_b.weight": (heads, size, _LATENT),
    }


def _with_sinks(writer: gguf.GGUFWriter, attention: Shapes, heads: int) -> Shapes:
    writer.add_sliding_window(100)
    writer.add_expert_count(2)
    writer.add_expert_used_count(2)
    writer.add_expert_feed_forward_length(_WIDTH)
    weights: Shapes = {f"ffn_{name}_exps.weight": (2, _WIDTH, _WIDTH) for name in ("up", "gate", "down")}
    weights["ffn_gate_inp.weight"] = (2, _WIDTH)
    matrices = {name: shape for name, shape in (attention | weights).items() if len(shape) > 1}
    biases = {name.replace("weight", "bias"): shape[:-1] for name, shape in matrices.items()}
    return weights | biases | {"attn_sinks.weight": (heads,), "post_attention_norm.weight": (_WIDTH,)}
