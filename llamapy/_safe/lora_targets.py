"""Which tensors of each architecture a LoRA adapter from PEFT can change exactly.

That needs two things. llama.cpp's converter must write the tensor as it is, or in an order that we repeat.
And its graph must look for an adapter on that tensor. An architecture that is not listed is not known to.
"""

from __future__ import annotations

import re

# Their files have the rows of queries and keys in another order, for the engine's rotation.
INTERLEAVED = frozenset(
    [
        "arcee",
        "arctic",
        "baichuan",
        "bailingmoe",
        "chameleon",
        "deci",
        "deepseek",
        "granite",
        "granitehybrid",
        "granitemoe",
        "llada",
        "llama",
        "llama-embed",
        "minicpm",
        "mistral3",
        "olmo",
        "smollm3",
        "xverse",
    ]
)
# Their files have the heads of values in another order, in these tensors of their linear attention.
TILED = frozenset(["qwen35", "qwen35moe"])
TILED_ROLES = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out")
_AS_THEY_ARE = frozenset(
    [
        "apertus",
        "bert",
        "chatglm",
        "cohere2",
        "command-r",
        "dots1",
        "ernie4_5",
        "exaone",
        "exaone4",
        "gemma",
        "gemma-embedding",
        "gemma2",
        "gemma3",
        "gemma3n",
        "gemma4",
        "glm4moe",
        "gpt-oss",
        "gpt2",
        "hunyuan-dense",
        "hunyuan-moe",
        "jamba",
        "lfm2",
        "lfm2moe",
        "llama4",
        "mamba",
        "mamba2",
        "minimax-m2",
        "mpt",
        "nemotron",
        "nomic-bert",
        "olmo2",
        "olmoe",
        "orion",
        "phi2",
        "phi3",
        "phimoe",
        "qwen2",
        "qwen2moe",
        "qwen2vl",
        "qwen3",
        "qwen3moe",
        "qwen3vl",
        "qwen3vlmoe",
        "seed_oss",
        "stablelm",
        "starcoder",
        "starcoder2",
    ]
)
# The tensors that their converters rearrange or scale in ways of their own, with the same shapes.
_REWRITTEN = {
    **dict.fromkeys(("bloom", "gptneox", "falcon", "codeshell"), "attn_qkv"),
    **dict.fromkeys(TILED, "ssm_(conv1d|a|dt|norm|in|ba)"),
    **dict.fromkeys(("minicpm3", "plamo", "glm4"), "attn_(q|k|output).*"),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), "attn_(q|k)"),
    **dict.fromkeys(("baichuan", "bailingmoe", "chameleon"), "output"),
    "qwen3next": "ssm_in|attn_qkv",
    "deepseek2": "attn_kv_b",
}
# The tensors that their graphs multiply by directly, so that an adapter there changes nothing.
_IGNORED = {
    "minicpm3": "attn_(q_a|q_b|kv_a_mqa|kv_b)",
    "deepseek2": "attn_(q|q_a|q_b|kv_a_mqa|kv_b|k_b|v_b)|output",
    **dict.fromkeys(("gemma3n", "gemma4"), "per_layer_.*|altup_.*"),
    "bert": "cls.*|position_embd|token_types",
    **dict.fromkeys(("gpt2", "starcoder", "mpt"), "position_embd"),
}


def is_known(architecture: str) -> bool:
    return architecture in INTERLEAVED | _AS_THEY_ARE | _REWRITTEN.keys()


def is_rewritten(architecture: str, role: str) -> bool:
    return architecture in _REWRITTEN and re.fullmatch(_REWRITTEN[architecture], role) is not None


def is_ignored(architecture: str, role: str) -> bool:
    return architecture in _IGNORED and re.fullmatch(_IGNORED[architecture], role) is not None
