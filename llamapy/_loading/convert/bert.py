"""BERT, as a sentence embedder or as a cross-encoder."""

from __future__ import annotations

import gguf

from ..._safe.context_params import DEFAULT_PROMPT_KEY, PROMPTS_KEY, TRUNCATION_KEY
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
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_token_type_count(config.get("type_vocab_size", 2))
    if length := checkpoint.json(SENTENCE_CONFIG).get("max_seq_length"):
        writer.add_uint32(TRUNCATION_KEY, min(length, config["max_position_embeddings"]))
    for name, prompt in prompts_of(checkpoint).items():
        writer.add_string(PROMPTS_KEY + name, prompt)
    if default := _default_prompt_name(checkpoint):
        writer.add_string(DEFAULT_PROMPT_KEY, default)
    tokenizer.write_wordpiece(checkpoint, writer)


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
    weights = {key.removeprefix("bert."): weight for key, weight in checkpoint.weights().items()}
    weights.pop("embeddings.position_ids", None)
    if "classifier.weight" in weights:
        writer.add_pooling_type(gguf.PoolingType.RANK)
        labels = config.get("id2label") or {}
        count = weights["classifier.weight"].shape[0]
        writer.add_classifier_output_labels([labels.get(str(n), f"LABEL_{n}") for n in range(count)])
    else:
        weights = {key: weight for key, weight in weights.items() if not key.startswith("pooler.")}
        _write_pooling(checkpoint, writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    return checkpoint.rename(weights, lambda stem: _HEAD.get(stem) or names.get_name(stem))


def _write_pooling(checkpoint: Checkpoint, writer: gguf.GGUFWriter) -> None:
    """Write the pooling of sentence-transformers' files. A bare BERT has none, so its user chooses."""
    for module in checkpoint.json("modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            settings = checkpoint.json(f"{module['path']}/config.json")
            flags = [key.removeprefix("pooling_mode_") for key, value in settings.items() if value is True]
            mode = settings.get("pooling_mode") or "+".join(
                flag for flag in flags if flag != "include_prompt"
            )
            if mode not in _POOLING:
                checkpoint.refuse(f"the pooling {mode!r}")
            if settings.get("include_prompt") is False and _default_prompt_name(checkpoint):
                checkpoint.refuse("a default prompt that is left out of the pooling (include_prompt)")
            writer.add_pooling_type(_POOLING[mode])
        elif kind not in ("Transformer", "Normalize"):
            checkpoint.refuse(f"the sentence-transformers module {kind}")
