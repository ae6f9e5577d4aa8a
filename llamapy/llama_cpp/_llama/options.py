"""From the arguments of `Llama` to llamapy's options."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Mapping
from typing import Any

import llamapy

from ... import native
from ..llama_cpp import llama_supports_gpu_offload

Given = Mapping[str, Any]

# Each has the same name in a context, and is left to the model with any of these values.
_UNSET = {
    "rope_freq_base": (0,),
    "rope_freq_scale": (0,),
    "yarn_ext_factor": (-1,),
    "yarn_beta_fast": (32, -1),
    "yarn_beta_slow": (1, -1),
    "yarn_orig_ctx": (0,),
}
_LEAST_BATCH = 64  # tokens. A smaller batch would save next to no memory, and could not hold all the threads.
_PADDING = 256  # llama.cpp rounds a context's size up to this


def padded(n_ctx: int) -> int:
    return n_ctx + -n_ctx % _PADDING


def _name_of(prefix: str, given: Given, parameter: str) -> str:
    """Return llamapy's word for a constant, such as "row" for LLAMA_SPLIT_MODE_ROW."""
    for name, value in vars(native).items():
        if name.startswith(prefix) and value == given[parameter]:
            return name.removeprefix(prefix).lower()
    raise ValueError(f"{parameter}={given[parameter]!r} is not one of the {prefix} constants")


def model_options(given: Given) -> dict[str, Any]:
    options = {"mmap": None if given["use_mmap"] else False, "mlock": bool(given["use_mlock"])}
    overrides = _overrides(given) or None
    return options | {"vocab_only": bool(given["vocab_only"]), "kv_overrides": overrides} | _placement(given)


def _placement(given: Given) -> dict[str, Any]:
    n_layers = int(given["n_gpu_layers"] or 0)
    shares = [] if given["tensor_split"] is None else list(given["tensor_split"])
    if n_layers and not llama_supports_gpu_offload() and (n_layers > 0 or any(shares)):
        reason = llamapy.engine().unused_gpu or "there is no GPU"
        warnings.warn(f"n_gpu_layers={n_layers} has no effect, and the CPU is used: {reason}", stacklevel=4)
        n_layers = 0
    if not n_layers:
        return {"n_gpu_layers": 0}
    options: dict[str, Any] = {"n_gpu_layers": n_layers}
    if n_layers < 0:
        options = {"n_gpu_layers": "auto", "fit_ctx": int(given["n_ctx"] or 0) or None}
    mode = _name_of("LLAMA_SPLIT_MODE_", given, "split_mode")
    if mode != "layer" and llama_supports_gpu_offload():
        options |= {"split_mode": mode} | ({"main_gpu": given["main_gpu"]} if mode == "none" else {})
    return options | ({"tensor_split": shares} if any(shares) and mode != "none" else {})


def _overrides(given: Given) -> dict[str, Any]:
    """Say in metadata what two arguments would say to a context, which has no options for them."""
    overrides, factor = dict(given["kv_overrides"] or {}), given["yarn_attn_factor"]
    has_type, has_factor = given["attention_type"] not in (None, -1), factor not in (None, 0, 1, -1)
    if has_type or has_factor:
        file = llamapy.inspect(given["model_path"])
        stated, key = {**file.metadata, **overrides}, f"{file.architecture}.rope.scaling.attn_factor"
        if has_type:
            is_causal = _name_of("LLAMA_ATTENTION_TYPE_", given, "attention_type") == "causal"
            overrides[f"{file.architecture}.attention.causal"] = is_causal
        # YaRN has a factor of its own.
        if has_factor and _scaling(given, stated, file.architecture) != "yarn":
            overrides[key] = float(factor) * float(stated.get(key, 1))
    return overrides


def _scaling(given: Given, metadata: Mapping[str, Any], architecture: str) -> str | None:
    if given["rope_scaling_type"] in (None, -1):
        return metadata.get(f"{architecture}.rope.scaling.type")
    return _name_of("LLAMA_ROPE_SCALING_TYPE_", given, "rope_scaling_type")


def _rope_options(model: llamapy.Model, given: Given) -> dict[str, Any]:
    """Leave out what has no effect in llama.cpp, since libraries pass these whatever the model."""
    if model.rope_type == "none":
        return {}
    scaling = _scaling(given, model.metadata, model.architecture)
    options = {
        name: given[name]
        for name, unset in _UNSET.items()
        if given[name] not in (None, *unset) and (scaling == "yarn" or not name.startswith("yarn_"))
    }
    if given["rope_scaling_type"] not in (None, -1) and scaling != "longrope":  # only a file can bring that
        options["rope_scaling_type"] = scaling
        if scaling == "none":
            options.pop("rope_freq_scale", None)
    return options


def _compute_options(model: llamapy.Model, given: Given) -> dict[str, Any]:
    n_threads = int(max(given["n_threads"] or 0, given["n_threads_batch"] or 0, 0)) or None
    flash_attn = "auto" if given["flash_attn"] is None else bool(given["flash_attn"])
    adapters = {model.adapter(given["lora_path"]): given["lora_scale"]} if given["lora_path"] else None
    return {"n_threads": n_threads, "flash_attn": flash_attn, "adapters": adapters}


def context_options(model: llamapy.Model, given: Given, n_ctx: int) -> dict[str, Any]:
    """Return the options for `Model.context`.

    `n_ctx` limits each request. The context grows, so that threads have room side by side.
    """
    options = _compute_options(model, given) | _rope_options(model, given)
    for name in ("offload_kqv", "op_offload", "swa_full"):
        if given[name] is not None:
            options[name] = bool(given[name])
    for name in ("type_k", "type_v"):
        if given[name] is not None:
            options[name] = _name_of("GGML_TYPE_", given, name)
    if n_ctx > model.n_ctx_train:
        options["n_ctx"] = n_ctx
    if (n_ubatch := int(max(min(given["n_batch"], given["n_ubatch"], n_ctx), _LEAST_BATCH))) != min(
        512, n_ctx
    ):
        options |= {"n_ubatch": n_ubatch, "n_batch": max(n_ubatch, min(int(given["n_batch"]), n_ctx))}
    return options


def pooling_type(model: llamapy.Model, given: Given) -> int:
    """Return the pooling in effect. A model that states none gives a vector for each token."""
    stated = int(model.metadata.get(f"{model.architecture}.pooling_type", native.LLAMA_POOLING_TYPE_NONE))
    return stated if given["pooling_type"] in (None, -1) else int(given["pooling_type"])


def embedder_options(model: llamapy.Model, given: Given, of_context: Given, longest: int) -> dict[str, Any]:
    pooling = _name_of("LLAMA_POOLING_TYPE_", {"pooling_type": pooling_type(model, given)}, "pooling_type")
    n_ctx = max(4, min(longest, model.n_ctx_train or longest))
    shared = {name: of_context.get(name) for name in ("n_threads", "adapters")}
    return shared | {"flash_attn": of_context.get("flash_attn", "auto"), "pooling": pooling, "n_ctx": n_ctx}


def described(params: ctypes.Structure, values: Given) -> Any:
    """Fill one of llama.cpp's structs with the numbers that have its fields' names, for programs to read."""
    for name, *_ in params._fields_:
        default, value = getattr(params, name), values.get(name)
        if isinstance(default, int | float) and isinstance(value, int | float):
            setattr(params, name, type(default)(value))
    return params
