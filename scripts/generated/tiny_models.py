"""Writes small GGUF models with random weights, for the tests and for scripts/gpu-check."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # ids 0, 1 and 2; then one token for each byte
EPSILON = 1e-5

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_SPELLING = {b: chr(b) for b in _PRINTABLE} | {b: chr(256 + index) for index, b in enumerate(_OTHERS)}


def _spell(piece: bytes) -> str:
    return "".join(_SPELLING[byte] for byte in piece)


def add_byte_pairs(
    writer: gguf.GGUFWriter, pre: str, pieces: Sequence[bytes], special: dict[str, TokenType]
) -> list[str]:
    plain = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b"  ", *pieces]
    tokens = list(dict.fromkeys([*MARKERS, *map(_spell, plain), *special]))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([special.get(token, TokenType.NORMAL) for token in tokens])
    writer.add_token_merges(["t h", "th e", f"{_spell(b' ')} {_spell(b' ')}"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    return tokens


def _sentencepiece(writer: gguf.GGUFWriter) -> list[str]:
    special = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    kinds = special | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(["▁", *string.ascii_lowercase, "▁a", "▁t", "he", "▁the"], TokenType.NORMAL)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_scores([-float(index) for index in range(len(kinds))])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    return list(kinds)


def _wordpiece(writer: gguf.GGUFWriter) -> list[str]:
    letters = string.ascii_lowercase
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"▁{letter}" for letter in letters)]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if t[0] == "[" else TokenType.NORMAL for t in tokens])
    for name, token in {"pad": 0, "unk": 1, "bos": 2, "sep": 3, "mask": 4}.items():
        getattr(writer, f"add_{name}_token_id")(token)
    return tokens


def _heads(width: int) -> int:
    return max(2, width // 64)


def _shapes(
    architecture: str, n_vocab: int, width: int, layers: int, n_ctx: int
) -> dict[str, tuple[int, ...]]:
    vector, square, wide = (width,), (width, width), (2 * width, width)
    outer = {"token_embd.weight": (n_vocab, width), "output_norm.weight": vector}
    block: dict[str, tuple[int, ...]] = {f"attn_{name}.weight": square for name in ("q", "k", "v", "output")}
    block |= {"ffn_up.weight": wide, "ffn_down.weight": wide[::-1]}
    if architecture == "bert":
        del outer["output_norm.weight"]
        outer |= {"token_types.weight": (2, width), "position_embd.weight": (n_ctx, width)}
        outer |= {"token_embd_norm.weight": vector, "token_embd_norm.bias": vector}
        block |= {f"{n}_output_norm.{kind}": vector for n in ("attn", "layer") for kind in ("weight", "bias")}
        block |= {
            f"{name}.bias": block[f"{name}.weight"][:1] for name in ("attn_output", "ffn_up", "ffn_down")
        }
        block |= {f"attn_{name}.bias": vector for name in "qkv"}
    elif architecture == "gpt2":
        outer |= {"position_embd.weight": (n_ctx, width), "output_norm.bias": vector}
        block = {name: shape for name, shape in block.items() if "ffn" in name or "output" in name}
        block |= {
            "attn_qkv.weight": (3 * width, width),
            "attn_norm.weight": vector,
            "ffn_norm.weight": vector,
        }
        block |= {name.replace("weight", "bias"): shape[:1] for name, shape in block.items()}
    elif architecture == "mamba":
        inner = 2 * width
        block = {
            "attn_norm.weight": vector,
            "ssm_in.weight": (2 * inner, width),
            "ssm_out.weight": (width, inner),
        }
        block |= {
            "ssm_conv1d.weight": (inner, 4),
            "ssm_conv1d.bias": (inner,),
            "ssm_x.weight": (4 + 32, inner),
        }
        block |= {
            "ssm_dt.weight": (inner, 4),
            "ssm_dt.bias": (inner,),
            "ssm_a": (inner, 16),
            "ssm_d": (inner,),
        }
    else:
        block |= {"attn_norm.weight": vector, "ffn_norm.weight": vector, "ffn_gate.weight": wide}
    if architecture == "qwen2vl":
        block |= {f"attn_{name}.bias": vector for name in "qkv"}
    if architecture == "qwen3":
        outer["cls.output.weight"] = (2, width)
    if architecture in ("gemma-embedding", "qwen3"):
        block |= {f"attn_{name}_norm.weight": (width // _heads(width),) for name in "qk"}
    if architecture in ("gemma2", "gemma-embedding", "glm4"):
        block |= {"post_attention_norm.weight": vector, "post_ffw_norm.weight": vector}
    elif architecture != "bert":
        outer["output.weight"] = (n_vocab, width)
    blocks = [block] * layers
    if architecture == "glm4":  # its last layer is for multi-token prediction
        del block["ffn_gate.weight"]
        block["ffn_up.weight"] = (4 * width, width)
        blocks[-1] = block | {f"nextn.{name}.weight": vector for name in ("enorm", "hnorm")}
        blocks[-1]["nextn.eh_proj.weight"] = wide[::-1]
    if architecture == "lfm2":
        outer["token_embd_norm.weight"] = outer.pop("output_norm.weight")
        convolving = {name: shape for name, shape in block.items() if "ffn" in name or "norm" in name}
        convolving |= {"shortconv.conv.weight": (width, 3), "shortconv.in_proj.weight": (3 * width, width)}
        convolving["shortconv.out_proj.weight"] = square
        block |= {f"attn_{name}_norm.weight": (width // _heads(width),) for name in "qk"}
        blocks = [block if n % 2 else convolving for n in range(layers)]
    return outer | {f"blk.{n}.{name}": shape for n, each in enumerate(blocks) for name, shape in each.items()}


def random_tensors(shapes: dict[str, tuple[int, ...]], seed: int) -> Tensors:
    random, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        values: NDArray[Any] = random.standard_normal(shape, np.float32)
        if name.endswith("norm.weight"):
            values = 1 + values / 10
        elif name.endswith("ssm_a"):
            values = -np.abs(values) / 10
        elif "embd" not in name:
            values /= np.sqrt(shape[-1])
        tensors[name] = values
    return tensors


def _recite(tensors: Tensors, script: list[int]) -> None:
    """Make each token of the script follow the one before, and the first follow any other token."""
    for name, values in tensors.items():
        values[:] = name.endswith("norm.weight")
    tensors["token_embd.weight"][:, 0] = 1
    for step, token in enumerate(script):
        tensors["output.weight"][token, step] = 10
        if step < len(script) - 1:
            tensors["token_embd.weight"][token] = np.eye(tensors["output.weight"].shape[1])[step + 1]


def _say(tensors: Tensors, replies: Sequence[tuple[int, Sequence[int]]]) -> None:
    """Make each position choose its token of a reply, or else the end, whatever came before."""
    for name, values in tensors.items():
        values[:] = name.endswith("norm.weight")
    chosen = np.full(len(tensors["position_embd.weight"]), 2)
    for n_prompt, tokens in replies:
        chosen[n_prompt - 1 : n_prompt - 1 + len(tokens)] = tokens
    distinct, directions = np.unique(chosen, return_inverse=True)
    tensors["position_embd.weight"][np.arange(len(chosen)), directions] = 1
    tensors["output.weight"][distinct, np.arange(len(distinct))] = 10


def save(writer: gguf.GGUFWriter, tensors: Tensors) -> None:
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(
    path: Path,
    architecture: str = "llama",
    *,
    tokenizer: str = "gpt-2",
    template: str | None = CHATML,
    add_bos: bool = False,
    markers: Sequence[str] = (),
    added: Sequence[str] = (),
    script: Sequence[bytes | str] = (),
    replies: Sequence[tuple[int, Sequence[int]]] = (),
    filler: int = 0,
    width: int = 64,
    layers: int = 2,
    n_ctx: int = 512,
    seed: int = 0,
    shard_tensors: int = 0,
    experts: int = 0,
    long_rope: int = 0,
    poisoned: bool = False,
    nan_token: int | None = None,
    metadata: Sequence[tuple[str, Any]] = (),
) -> Path:
    """Write a model, and return the path of its first shard.

    `architecture` is llama, gemma2 (a window of 8), mamba (recurrent), lfm2 (hybrid), gpt2, glm4 (with a
    layer for multi-token prediction), qwen2vl (M-RoPE), qwen3 (a reranker), gemma-embedding or bert.

    `tokenizer` is "spm", or a byte-pair pre-tokenizer's name. `markers` are further control tokens, and
    `added` are user-defined ones. A model with a `script` recites those distinct pieces and markers, and
    stops. A gpt2 with `replies`, each the length of a prompt and tokens, says those after such a prompt.
    A `poisoned` one has NaNs in all its logits, and `nan_token` has them only in that token's embedding.
    `filler` tokens make the vocabulary larger. A llama with `experts` uses two of them for each token. One
    with `long_rope` has LongRoPE's two sets of factors, and that original length.
    """
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=shard_tensors)
    writer.add_block_count(layers)
    writer.add_context_length(n_ctx)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(0 if architecture == "mamba" else 2 * width)
    writer.add_head_count(0 if architecture == "mamba" else _heads(width))
    writer.add_layer_norm_rms_eps(EPSILON)
    if architecture == "gpt2":
        writer.add_layer_norm_eps(EPSILON)
    elif architecture == "qwen2vl":
        writer.add_rope_dimension_sections([4, 6, 6, 0])
    elif architecture == "qwen3":
        writer.add_pooling_type(gguf.PoolingType.RANK)
        writer.add_classifier_output_labels(["yes", "no"])
    elif architecture == "glm4":
        writer.add_nextn_predict_layers(1)
    elif architecture in ("gemma2", "gemma-embedding"):
        writer.add_sliding_window(8)
    elif architecture == "lfm2":
        writer.add_head_count_kv([n % 2 * _heads(width) for n in range(layers)])
        writer.add_shortconv_l_cache(3)
    elif architecture == "mamba":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * width)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(4)

    if architecture == "bert":
        writer.add_layer_norm_eps(EPSILON)
        writer.add_causal_attention(False)
        writer.add_token_type_count(2)
        tokens = _wordpiece(writer)
    else:
        pieces = [piece for piece in script if isinstance(piece, bytes)]
        pieces += [b"#%d" % number for number in range(filler)]
        special = dict.fromkeys([*MARKERS, *markers], TokenType.CONTROL)
        special |= dict.fromkeys(added, TokenType.USER_DEFINED)
        tokens = (
            _sentencepiece(writer)
            if tokenizer == "spm"
            else add_byte_pairs(writer, tokenizer, pieces, special)
        )
        writer.add_add_bos_token(add_bos)
        if template:
            writer.add_chat_template(template)

    for key, value in metadata:
        writer.kv_data[0].pop(key, None)
        is_size = type(value) is int and key.startswith(architecture)
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if is_size else gguf.GGUFValueType.get_type(value)
        )

    shapes = _shapes(architecture, len(tokens), width, layers, n_ctx)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
        for name in [name for name in shapes if re.search("ffn_(up|down|gate)", name)]:
            shapes[name.replace(".weight", "_exps.weight")] = (experts, *shapes.pop(name))
        shapes |= {f"blk.{n}.ffn_gate_inp.weight": (experts, width) for n in range(layers)}
    tensors = random_tensors(shapes, seed)
    if long_rope:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(long_rope)
        for name, factor in (("short", 1), ("long", 8)):
            tensors[f"rope_factors_{name}.weight"] = np.full(width // _heads(width) // 2, factor, np.float32)
    if script:
        _recite(tensors, [*(tokens.index(_spell(p) if isinstance(p, bytes) else p) for p in script), 2])
    if replies:
        _say(tensors, replies)
    if poisoned:
        tensors["output_norm.weight"][0] = np.nan
    if nan_token is not None:
        tensors["token_embd.weight"][nan_token] = np.nan
    save(writer, tensors)
    return Path(writer.format_shard_names(path)[0])


def write_adapter(
    path: Path, seed: int, width: int = 64, layers: int = 2, architecture: str = "llama", alpha: float = 4
) -> Path:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    halves: dict[str, tuple[int, ...]] = {"lora_a": (4, width), "lora_b": (width, 4)}
    shapes = {f"blk.{n}.attn_v.weight.{half}": shape for n in range(layers) for half, shape in halves.items()}
    save(writer, random_tensors(shapes, seed))
    return path
