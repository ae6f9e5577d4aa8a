"""From the arguments of `Llama` to llamapy's options, and to weights that `Llama`s over one file share."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llamapy

from .llama_chat_format import FORMATS, ChatFormat, Jinja2ChatFormatter, Llava15ChatHandler
from .llama_cpp import llama_supports_gpu_offload, name_of
from .llama_speculative import LlamaPromptLookupDecoding

Given = Mapping[str, Any]

# Each is refused with any other value than these.
_ONLY = {
    "numa": (False, 0),
    "tokenizer": (None,),
    "spm_infill": (False,),
    "attention_type": (-1,),
    "yarn_attn_factor": (1, -1),
    "op_offload": (None, True),
}
# Each has the same name in a context, and is left to the model with any of these values.
_UNSET = {
    "rope_freq_base": (0,),
    "rope_freq_scale": (0,),
    "yarn_ext_factor": (-1,),
    "yarn_beta_fast": (32, -1),
    "yarn_beta_slow": (1, -1),
    "yarn_orig_ctx": (0,),
    "offload_kqv": (),
    "swa_full": (),
}
_LEAST_BATCH = 64  # tokens. A smaller batch would save next to no memory, and could not hold all the threads.

_loading = threading.Lock()
_weights: weakref.WeakValueDictionary[object, llamapy.Model] = weakref.WeakValueDictionary()


@contextmanager
def as_the_peers_errors() -> Iterator[None]:
    """Raise the kinds of error that llama-cpp-python does.

    Programs catch `ValueError` for what is wrong with a file or a request. The rest are `RuntimeError`.
    """
    try:
        yield
    except (
        llamapy.LoadError,
        llamapy.DeviceError,
        llamapy.ContextFullError,
        llamapy.TemplateError,
        llamapy.GrammarError,
        FileNotFoundError,
    ) as error:
        raise ValueError(str(error)) from error
    except llamapy.Error as error:
        raise RuntimeError(str(error)) from error


def check(given: Given) -> None:
    for name, allowed in _ONLY.items():
        if given[name] not in allowed:
            raise ValueError(f"{name}={given[name]!r} is not supported")
    if not isinstance(given["draft_model"], LlamaPromptLookupDecoding | None):
        raise ValueError("draft_model is supported only as LlamaPromptLookupDecoding")
    if not isinstance(given["chat_handler"], Llava15ChatHandler | Jinja2ChatFormatter | None):
        raise ValueError("chat_handler is supported only as a vision handler or a Jinja2ChatFormatter")


def _model_options(given: Given) -> dict[str, Any]:
    options = {name: given[name] for name in ("vocab_only", "kv_overrides") if given[name]}
    options |= {"mmap": None if given["use_mmap"] else False, "mlock": bool(given["use_mlock"])}
    n_gpu_layers = given["n_gpu_layers"] or 0
    options["n_gpu_layers"] = "auto" if n_gpu_layers < 0 else n_gpu_layers
    if n_gpu_layers:
        mode = name_of("LLAMA_SPLIT_MODE_", given["split_mode"], "split_mode")
        if mode != "layer":
            options |= {"split_mode": mode} | ({"main_gpu": given["main_gpu"]} if mode == "none" else {})
        if given["tensor_split"] and any(given["tensor_split"]):
            options["tensor_split"] = list(given["tensor_split"])
    if isinstance(handler := given["chat_handler"], Llava15ChatHandler):
        options |= {"mmproj": Path(handler.clip_model_path).resolve(), "mmproj_offload": handler.use_gpu}
    return options


def weights_for(given: Given, earlier: Given, held: llamapy.Model | None) -> llamapy.Model:
    """Load the weights, unless those `held` under the `earlier` arguments, or another `Llama`'s, will do.

    The caller keeps the result for as long as others may share it, and never closes it.
    """
    options = _model_options(given)
    if earlier and held is None:
        raise llamapy.ClosedError("the model is closed")
    if held and options == _model_options(earlier):
        return held
    path = Path(given["model_path"])
    status = path.stat()
    key = path.resolve(), status.st_mtime_ns, status.st_size, repr(options)
    if given["n_gpu_layers"] and given["n_gpu_layers"] > 0 and not llama_supports_gpu_offload():
        raise ValueError("n_gpu_layers cannot be honoured, since there is no GPU; -1 uses any that there is")
    with _loading:
        if (model := _weights.get(key)) is None:
            fit = {"fit_ctx": given["n_ctx"]} if options["n_gpu_layers"] == "auto" and given["n_ctx"] else {}
            model = _weights[key] = llamapy.Model(path, **options, **fit)
        return model


def chat_format(model: llamapy.Model, given: Given) -> tuple[str, ChatFormat]:
    name, handler = given["chat_format"], given["chat_handler"]
    if isinstance(handler, Jinja2ChatFormatter):
        stop = (*handler.format.stop, *(model.vocab.text(token) for token in handler.stop_token_ids))
        return name, ChatFormat(handler.format.template, stop)
    if name is None or handler or name == "chat_template.default":
        fallback = "vicuna" if handler else "llama-2"
        return (
            ("chat_template.default", ChatFormat(None))
            if model.chat_template
            else (fallback, FORMATS[fallback])
        )
    if stated := model.metadata.get(f"tokenizer.{name}"):
        return name, ChatFormat(stated)
    if name not in FORMATS:
        raise ValueError(
            f"chat_format={name!r} is not supported; leave it out, or choose from {', '.join(FORMATS)}"
        )
    return name, FORMATS[name]


def _compute_options(given: Given) -> dict[str, Any]:
    n_threads = max(given["n_threads"] or 0, given["n_threads_batch"] or 0, 0) or None
    return {
        "n_threads": n_threads,
        "flash_attn": "auto" if given["flash_attn"] is None else bool(given["flash_attn"]),
    }


def context_options(model: llamapy.Model, given: Given, n_ctx: int) -> dict[str, Any]:
    """Return the options for `Model.context`.

    `n_ctx` limits each request. The context grows, so that threads have room side by side.
    """
    options = _compute_options(given) | {"draft": "lookup" if given["draft_model"] else "auto"}
    options |= {name: given[name] for name, unset in _UNSET.items() if given[name] not in (None, *unset)}
    if n_ctx > model.n_ctx_train:
        options["n_ctx"] = n_ctx
    if (n_ubatch := max(min(given["n_batch"], given["n_ubatch"]), _LEAST_BATCH)) != 512:
        options |= {"n_ubatch": n_ubatch, "n_batch": max(n_ubatch, given["n_batch"])}
    if given["rope_scaling_type"] not in (None, -1):
        options["rope_scaling_type"] = name_of(
            "LLAMA_ROPE_SCALING_TYPE_", given["rope_scaling_type"], "rope_scaling_type"
        )
    options |= {
        name: name_of("GGML_TYPE_", given[name], name)
        for name in ("type_k", "type_v")
        if given[name] is not None
    }
    return options | _adapters(model, given) | (given["cache"].options if given["cache"] else {})


def _adapters(model: llamapy.Model, given: Given) -> dict[str, Any]:
    return (
        {"adapters": {model.adapter(given["lora_path"]): given["lora_scale"]}} if given["lora_path"] else {}
    )


def embedder_options(model: llamapy.Model, given: Given, n_ctx: int) -> dict[str, Any]:
    """Return the options for `Model.embedder`.

    A text is cut at the batch's size. A model that states no pooling gives a vector for each token.
    """
    stated = int(model.metadata.get(f"{model.architecture}.pooling_type", 0))
    pooling = name_of(
        "LLAMA_POOLING_TYPE_",
        stated if given["pooling_type"] == -1 else given["pooling_type"],
        "pooling_type",
    )
    longest = max(4, min(n_ctx, given["n_batch"], model.n_ctx_train or n_ctx))
    return _compute_options(given) | _adapters(model, given) | {"pooling": pooling, "n_ctx": longest}
