"""The part of llama.cpp's C API that needs no pointer: its constants, its plain types and a few functions."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, NoReturn

import llamapy

from .. import native
from ._logger import llama_log_set

NEEDS_A_POINTER = "it needs a raw pointer, which a Llama does not lend; the C API is llamapy.native"

_PLAIN_FUNCTIONS = """
    llama_version llama_time_us llama_print_system_info llama_numa_init
    llama_max_devices llama_max_parallel_sequences llama_max_tensor_buft_overrides
    llama_supports_mmap llama_supports_mlock llama_supports_rpc
    llama_model_default_params llama_context_default_params llama_sampler_chain_default_params
    llama_model_quantize_default_params
    llama_flash_attn_type_name llama_load_mode_name llama_load_mode_from_str llama_ftype_name
    llama_model_meta_key_str llama_split_path llama_split_prefix
"""
# In the order of their values. They have left llama.h.
_PRE_TOKENIZERS = """
    DEFAULT LLAMA3 DEEPSEEK_LLM DEEPSEEK_CODER FALCON MPT STARCODER GPT2 REFACT COMMAND_R STABLELM2 QWEN2 OLMO
    DBRX SMAUG PORO CHATGLM3 CHATGLM4 VIKING JAIS TEKKEN SMOLLM CODESHELL BLOOM GPT3_FINNISH EXAONE CHAMELEON
    MINERVA DEEPSEEK3_LLM GPT4O SUPERBPE TRILLION BAILINGMOE LLAMA4 PIXTRAL SEED_CODER
"""

LLAMA_MAX_DEVICES = 16
llama_log_callback = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)


def llama_backend_init() -> None:
    llamapy.engine()


def llama_backend_free() -> None:
    """Leave the backends to the end of the process, since other models may be using them."""


def llama_supports_gpu_offload() -> bool:
    return any(device.kind in ("gpu", "igpu") for device in llamapy.devices())


def _after_start(name: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        llamapy.engine()
        return getattr(native, name)(*arguments)

    return call


_FROM_THE_ENGINE = {
    **{name: value for name, value in vars(native).items() if name.startswith(("LLAMA_", "GGML_"))},
    **{f"LLAMA_VOCAB_PRE_TYPE_{name}": value for value, name in enumerate(_PRE_TOKENIZERS.split())},
    **{name: _after_start(name) for name in _PLAIN_FUNCTIONS.split() if hasattr(native, name)},
}
globals().update(_FROM_THE_ENGINE)

__all__ = [
    "LLAMA_MAX_DEVICES",
    "llama_backend_free",
    "llama_backend_init",
    "llama_log_callback",
    "llama_log_set",
    "llama_supports_gpu_offload",
]
__all__ += _FROM_THE_ENGINE


def __getattr__(name: str) -> Any:
    """Give a type of the engine's. A function can be imported, as libraries do unasked, but not called."""
    if not name.startswith(("llama_", "ggml_", "gguf_", "ctypes_function")):
        raise AttributeError(f"llamapy.llama_cpp has no {name}")
    found, refusal = getattr(native, name, None), f"{name} is not supported: {NEEDS_A_POINTER}"
    if isinstance(found, type):
        return found
    if found is None:
        raise AttributeError(refusal)

    def refuse(*_arguments: object, **_named: object) -> NoReturn:
        raise NotImplementedError(refusal)

    return refuse


class RawPointer:
    """An attribute that would lend a pointer. Reading it says why it does not."""

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, _owner: type | None = None) -> Any:
        if instance is None:
            return self
        raise AttributeError(f"{type(instance).__name__}.{self._name} is not supported: {NEEDS_A_POINTER}")
