"""What becomes of each field of a request that its format does not declare.

A field that a protocol defines is honoured, known to be harmless, or refused by name. One that none defines
is ignored, so that a client's next piece of telemetry does not break it, unless it looks like a misspelling.
"""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from .refusal import Json, Refusal, unsupported

# They are about billing, storage, routing or tracing, or are hints that no local model was trained on.
HARMLESS = {
    *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "prediction"),
    *(
        "verbosity",
        "personality",
        "max_tool_calls",
        "access_programs",
        "storage_routing",
        "background_options",
    ),
    *("inference_geo", "speed", "user_profile_id", "workspace_id", "diagnostics", "billing_policy", "betas"),
    *("fallback_credit_token", "fallbacks", "server_timeout_minutes", "request_id", "timings_per_token"),
}
# The same, inside objects. Most come back with a reply that a client repeats.
_HARMLESS_INSIDE = {
    *("id", "type", "index", "status", "phase", "annotations", "citations", "logprobs", "parsed", "caller"),
    *("signature", "data", "encrypted_content", "summary", "generate_summary", "display", "media_type"),
    *("detail", "format", "context", "include_obfuscation", "prompt_cache_breakpoint", "parsed_arguments"),
}
# Fields that are refused, except with one of these values, with which they ask for nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "modalities": (["text"],),
    "background": (False,),
    "truncation": ("disabled",),
    "context_management": ({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    "function_call": ("none",),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "length_penalty": (1,),
    "id_slot": (-1,),
    "reasoning_format": ("auto", "deepseek"),
}
# They would change a reply or what comes with it. A value that is false or empty asks for nothing.
REFUSED = {
    *NEUTRAL,
    # OpenAI's and Anthropic's
    *("audio", "functions", "moderation", "web_search_options", "conversation", "image", "prompt"),
    *("container", "compaction", "mcp_servers", "resumption", "thread"),
    # vLLM's
    *("min_tokens", "stop_token_ids", "include_stop_str_in_output", "use_beam_search", "allowed_token_ids"),
    *("bad_words", "prompt_logprobs", "truncate_prompt_tokens", "logits_processors", "chat_template"),
    *("cache_salt", "priority", "mm_processor_kwargs", "return_tokens_as_token_ids", "return_token_ids"),
    *("structural_tag", "guided_whitespace_pattern", "prompt_embeds", "return_token_strs"),
    # llama.cpp's
    *("samplers", "lora", "n_probs", "min_keep", "n_keep", "n_discard", "n_indent", "t_max_predict_ms"),
    *("grammar_lazy", "grammar_triggers", "preserved_tokens", "post_sampling_probs", "response_fields"),
    *("return_tokens", "with_pieces", "embd_normalize"),
    # the library's own, which cannot be sent
    *("logits_processor", "hooks"),
}
_ASKS_EVEN_IF_EMPTY = {
    "web_search_options",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "id_slot",
}

_OTHER_NAMES = {
    "json_schema": "schema",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "repetition_penalty": "repeat_penalty",
    "mirostat_mode": "mirostat",
    "typ_p": "typical_p",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "thinking_token_budget": "reasoning_budget",
    "thinking_budget_tokens": "reasoning_budget",
    "continue_final_message": "prefill",
    "template_vars": "chat_template_kwargs",
}
_OBJECTS = {
    "structured_outputs": {
        "json": "guided_json",
        "regex": "regex",
        "choice": "guided_choice",
        "grammar": "grammar",
    },
    "reasoning": {
        "effort": "reasoning_effort",
        "enabled": "enable_thinking",
        "max_tokens": "reasoning_budget",
    },
    "thinking": {"type": "think", "budget_tokens": "reasoning_budget"},
}
OTHER_SPELLINGS = {*_OTHER_NAMES, *_OBJECTS, "guided_json", "guided_choice", "think"}
_SWITCH = {"enabled": True, "adaptive": True, "between_tools": True, "disabled": False}
_LIKENESS = 0.84  # "max_token" and "temprature" are over it, and "trace_id" is near no field


def respelled(name: str, value: Any) -> Json:
    """Return the fields that mean the same as another server's field. Raises `Refusal`."""
    if name in _OBJECTS:
        return _members(name, value)
    if name == "think":
        value = _SWITCH.get(value, value) if isinstance(value, str) else value
        return {"enable_thinking" if isinstance(value, bool) else "reasoning_effort": value}
    if name == "guided_choice":
        if not (value and isinstance(value, list) and all(isinstance(each, str) for each in value)):
            raise Refusal(400, "the choices must be a list of strings", "invalid_value", name)
        return {"regex": "|".join(map(re.escape, value))}
    if name == "guided_json":
        try:
            return {"schema": json.loads(value) if isinstance(value, str) else value}
        except (ValueError, RecursionError):
            raise Refusal(400, "the schema is not valid JSON", "invalid_value", name) from None
    return {_OTHER_NAMES.get(name, name): value}


def _members(name: str, value: Any) -> Json:
    if not isinstance(value, dict):
        raise Refusal(400, f"{name} must be an object", "invalid_value", name)
    fields: Json = {}
    for key, member in value.items():
        if key in _OBJECTS[name] and member is not None:
            fields |= respelled(_OBJECTS[name][key], member)
        elif name == "structured_outputs" and member:
            if key != "json_object":
                raise unsupported(f"{name}.{key}")
            fields["schema"] = {"type": "object"}
    return fields


def asks_for_nothing(name: str, value: Any) -> bool:
    if name in HARMLESS or value in NEUTRAL.get(name, ()):
        return True
    return name in REFUSED and name not in _ASKS_EVEN_IF_EMPTY and not value


def refuse_misspelling(name: str, known: Collection[str], path: str = "") -> None:
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name[:64]).lower()
    for meant in difflib.get_close_matches(plain, known, n=1, cutoff=_LIKENESS):
        raise unsupported(f"{path:.100}.{name:.64}".removeprefix("."), f"did you mean {meant}?")


def is_unknown_member(path: str, key: str, value: Any, known: Collection[str]) -> bool:
    """Tell whether a key of an object is to be reported as ignored. Raises `Refusal` for a misspelling."""
    if value is None or key in known or key in HARMLESS or key in _HARMLESS_INSIDE:
        return False
    refuse_misspelling(key, known, path)
    return True


def unknown_members(given: Json) -> Iterator[str]:
    """Name such keys in the objects that stand for other fields."""
    for name in ("reasoning", "thinking"):
        members = given[name] if isinstance(given.get(name), dict) else {}
        known = _OBJECTS[name]
        yield from (f"{name}.{key}" for key in members if is_unknown_member(name, key, members[key], known))
