"""BERT or XLM-RoBERTa, as a sentence embedder or as a cross-encoder."""

from __future__ import annotations

import re
from typing import Any

import gguf

from ..._safe.context_params import DEFAULT_PROMPT_KEY, INCLUDE_PROMPT_KEY, PROMPTS_KEY, TRUNCATION_KEY
from . import tokenizer
from .checkpoint import Checkpoint, Weight

SENTENCE_CONFIG = "sentence_bert_config.json"
_PROMPTS_CONFIG = "config_sentence_transformers.json"

_POOLING = {
    "mean_tokens": gguf.PoolingType.MEAN,
    "mean": gguf.PoolingType.MEAN,
    "cls_token": gguf.PoolingType.CLS,
    "cls": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}
_HEAD |= {"classifier.dense": "cls", "classifier.out_proj": "cls.output"}  # RoBERTa's
_FOR_TRAINING = ("cls.", "lm_head.", "embeddings.position_ids")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}

ARCHITECTURES = [
    f"{family}{use}"
    for family in ("Bert", "XLMRoberta")
    for use in ("Model", "ForMaskedLM", "ForSequenceClassification")
]


def _first_position(checkpoint: Checkpoint) -> int:
    """RoBERTa counts positions from after its padding token's id."""
    is_roberta = checkpoint.config["architectures"][0].startswith("XLMRoberta")
    return int(checkpoint.config.get("pad_token_id", 1)) + 1 if is_roberta else 0


def _n_token_types(checkpoint: Checkpoint) -> int:
    """XLM-RoBERTa's tokenizer gives a document the query's type, even under a BERT that has two."""
    return 1 if tokenizer.is_unigram(checkpoint) else int(checkpoint.config.get("type_vocab_size", 2))


def write_metadata(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> None:
    """Write the settings and the tokenizer."""
    config = checkpoint.config
    checkpoint.require(
        config,
        "config.json",
        hidden_act=("gelu",),
        position_embedding_type=("absolute",),
        is_decoder=(False,),
    )
    writer.add_block_count(config["num_hidden_layers"])
    n_positions = config["max_position_embeddings"] - _first_position(checkpoint)
    writer.add_context_length(n_positions)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(_n_token_types(checkpoint))
    if length := checkpoint.json(SENTENCE_CONFIG).get("max_seq_length"):
        writer.add_uint32(TRUNCATION_KEY, min(length, n_positions))
    for name, prompt in prompts_of(checkpoint).items():
        writer.add_string(PROMPTS_KEY + name, prompt)
    if default := _default_prompt_name(checkpoint):
        writer.add_string(DEFAULT_PROMPT_KEY, default)
    (tokenizer.write_unigram if tokenizer.is_unigram(checkpoint) else tokenizer.write_wordpiece)(
        checkpoint, writer
    )


def prompts_of(checkpoint: Checkpoint) -> dict[str, str]:
    """Read sentence-transformers' prompts, without the empty ones that it writes by default."""
    with checkpoint.reading():
        stated = checkpoint.json(_PROMPTS_CONFIG).get("prompts") or {}
        return {name: str(prompt) for name, prompt in stated.items() if prompt}


def _default_prompt_name(checkpoint: Checkpoint) -> str | None:
    name: str | None = checkpoint.json(_PROMPTS_CONFIG).get("default_prompt_name")
    return name if name in prompts_of(checkpoint) else None


def describe(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> dict[str, Weight]:
    """Write the metadata, and return the tensors under their GGUF names."""
    write_metadata(checkpoint, writer)
    config = checkpoint.config
    weights = {_plain_name(key): weight for key, weight in checkpoint.weights().items()}
    weights = {key: weight for key, weight in weights.items() if not key.startswith(_FOR_TRAINING)}
    for table, kept in [
        ("position", slice(_first_position(checkpoint), None)),
        ("token_type", slice(_n_token_types(checkpoint))),
    ]:
        key = f"embeddings.{table}_embeddings.weight"
        weights[key] = _rows(weights[key], kept)
    if "classifier.dense.weight" in weights or "classifier.weight" not in weights:
        weights = {key: weight for key, weight in weights.items() if not key.startswith("pooler.")}
    if output := weights.get("classifier.weight") or weights.get("classifier.out_proj.weight"):
        writer.add_pooling_type(gguf.PoolingType.RANK)
        labels, count = config.get("id2label") or {}, output.shape[0]
        writer.add_classifier_output_labels([labels.get(str(n), f"LABEL_{n}") for n in range(count)])
    else:
        _write_pooling(checkpoint, writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    return checkpoint.rename(weights, lambda stem: _HEAD.get(stem) or names.get_name(stem))


def _plain_name(key: str) -> str:
    stem, _, suffix = re.sub(r"^(bert|roberta)\.", "", key).rpartition(".")
    return f"{stem}.{_OLD_NAMES.get(suffix, suffix)}"


def _rows(weight: Weight, kept: slice) -> Weight:
    return Weight((len(range(weight.shape[0])[kept]), *weight.shape[1:]), lambda: weight.read()[kept])


def _pooling_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Read those of sentence-transformers' files. A bare BERT has none, so its user chooses."""
    modules = (each for each in checkpoint.json("modules.json") if each["type"].endswith(".Pooling"))
    return next((checkpoint.json(f"{each['path']}/config.json") for each in modules), {})


def skips_prompt(checkpoint: Checkpoint) -> bool:
    with checkpoint.reading():
        return _pooling_settings(checkpoint).get("include_prompt") is False


def _write_pooling(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> None:
    for module in checkpoint.json("modules.json"):
        if (kind := module["type"].rpartition(".")[2]) not in ("Transformer", "Pooling", "Normalize"):
            checkpoint.refuse(f"the sentence-transformers module {kind}")
    if not (settings := _pooling_settings(checkpoint)):
        return
    flags = [key.removeprefix("pooling_mode_") for key, value in settings.items() if value is True]
    mode = settings.get("pooling_mode") or "+".join(flag for flag in flags if flag != "include_prompt")
    if mode not in _POOLING:
        checkpoint.refuse(f"the pooling {mode!r}")
    writer.add_pooling_type(_POOLING[mode])
    if skips_prompt(checkpoint):
        if _POOLING[mode] == gguf.PoolingType.CLS and prompts_of(checkpoint):
            checkpoint.refuse("a prompt that is left out of the first token's pooling (include_prompt)")
        writer.add_bool(INCLUDE_PROMPT_KEY, False)
