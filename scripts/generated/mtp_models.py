"""Writes hybrid models in the shape of Qwen3.5, with a layer for multi-token prediction (MTP)."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import gguf
import numpy as np

from . import tiny_models

_HEAD = 32  # the width of a head, of either kind
_CONVOLUTION = 4
_INTO_THE_STREAM = ("attn_output.weight", "ssm_out.weight", "ffn_down.weight")

Shapes = dict[str, tuple[int, ...]]


def _blocks(width: int, layers: int) -> list[Shapes]:
    """List the layers: linear attention and full attention in turn, and last the MTP layer."""
    vector, square, wide, heads = (width,), (width, width), (2 * width, width), width // _HEAD
    common: Shapes = {"attn_norm.weight": vector, "post_attention_norm.weight": vector}
    common |= {"ffn_gate.weight": wide, "ffn_up.weight": wide, "ffn_down.weight": wide[::-1]}
    full = common | {f"attn_{name}.weight": square for name in ("k", "v", "output")}
    full |= {"attn_q.weight": wide, "attn_q_norm.weight": (_HEAD,), "attn_k_norm.weight": (_HEAD,)}
    linear = common | {
        "attn_qkv.weight": (3 * width, width),
        "attn_gate.weight": square,
        "ssm_out.weight": square,
    }
    linear |= {"ssm_conv1d.weight": (3 * width, _CONVOLUTION), "ssm_norm.weight": (_HEAD,)}
    linear |= {"ssm_dt.bias": (heads,), "ssm_a": (heads,)}
    linear |= {"ssm_beta.weight": (heads, width), "ssm_alpha.weight": (heads, width)}
    mtp = full | {
        "nextn.eh_proj.weight": wide[::-1],
        "nextn.enorm.weight": vector,
        "nextn.hnorm.weight": vector,
    }
    return [*(full if n % 2 else linear for n in range(layers)), mtp]


def write(
    path: Path,
    mtp: Literal["inside", "alone", "none"] = "inside",
    *,
    width: int = 64,
    layers: int = 2,
    filler: int = 0,
    n_ctx: int = 8192,
    influence: float = 0.1,
    quant: gguf.GGMLQuantizationType | None = None,
) -> Path:
    """Write a hybrid model. The files for each `mtp` hold the same weights.

    A token's own embedding mostly decides the next token, for the model and for its MTP layer alike. What
    came before has some `influence` on both, and the less it has, the more often they agree.
    """
    writer, heads = gguf.GGUFWriter(path, "qwen35"), width // _HEAD
    writer.add_block_count(layers + (mtp != "none"))
    writer.add_nextn_predict_layers(int(mtp != "none"))
    writer.add_context_length(n_ctx)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_head_count(heads)
    writer.add_layer_norm_rms_eps(tiny_models.EPSILON)
    writer.add_rope_dimension_sections([4, 6, 6, 0])
    writer.add_full_attention_interval(2)
    writer.add_ssm_conv_kernel(_CONVOLUTION)
    writer.add_ssm_inner_size(width)
    writer.add_ssm_state_size(_HEAD)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(heads)
    writer.add_chat_template(tiny_models.CHATML)
    special = dict.fromkeys(tiny_models.MARKERS, gguf.TokenType.CONTROL)
    n_vocab = len(tiny_models.add_byte_pairs(writer, "gpt-2", [b"#%d" % n for n in range(filler)], special))

    shapes: Shapes = dict.fromkeys(["token_embd.weight", "output.weight"], (n_vocab, width))
    shapes["output_norm.weight"] = (width,)
    shapes |= {
        f"blk.{n}.{key}": block[key] for n, block in enumerate(_blocks(width, layers)) for key in block
    }
    tensors = tiny_models.random_tensors(shapes, 0)
    for name, values in tensors.items():
        if name.endswith((*_INTO_THE_STREAM, "eh_proj.weight")):
            values *= influence
        elif name.endswith("enorm.weight"):
            values[:] = 1
    tensors[f"blk.{layers}.nextn.eh_proj.weight"][:, :width] = np.eye(width)

    for name, values in tensors.items():
        is_mtp = name.startswith(f"blk.{layers}.")
        if name.startswith("blk.") and mtp != "inside" and is_mtp != (mtp == "alone"):
            continue
        if quant and values.ndim == 2 and values.shape[1] >= width:
            writer.add_tensor(name, gguf.quantize(values, quant), raw_dtype=quant)
        else:
            writer.add_tensor(name, values)
    tiny_models.save(writer, {})
    return path
