"""The constants that `Llama` takes, with the values of llama.h and ggml.h."""

import llamapy

LLAMA_DEFAULT_SEED = 0xFFFFFFFF

LLAMA_SPLIT_MODE_NONE, LLAMA_SPLIT_MODE_LAYER, LLAMA_SPLIT_MODE_ROW, LLAMA_SPLIT_MODE_TENSOR = range(4)

LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED, LLAMA_ROPE_SCALING_TYPE_NONE = -1, 0
LLAMA_ROPE_SCALING_TYPE_LINEAR, LLAMA_ROPE_SCALING_TYPE_YARN, LLAMA_ROPE_SCALING_TYPE_LONGROPE = 1, 2, 3

LLAMA_POOLING_TYPE_UNSPECIFIED, LLAMA_POOLING_TYPE_NONE, LLAMA_POOLING_TYPE_MEAN = -1, 0, 1
LLAMA_POOLING_TYPE_CLS, LLAMA_POOLING_TYPE_LAST, LLAMA_POOLING_TYPE_RANK = 2, 3, 4

LLAMA_ATTENTION_TYPE_UNSPECIFIED = -1

GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_Q4_0, GGML_TYPE_Q4_1 = range(4)
GGML_TYPE_Q5_0, GGML_TYPE_Q5_1, GGML_TYPE_Q8_0, GGML_TYPE_IQ4_NL, GGML_TYPE_BF16 = 6, 7, 8, 20, 30


def llama_supports_gpu_offload() -> bool:
    return any(device.kind in ("gpu", "igpu") for device in llamapy.devices())


def name_of(prefix: str, value: int, parameter: str) -> str:
    """Return llamapy's word for a constant, such as "row" for LLAMA_SPLIT_MODE_ROW."""
    for name, each in globals().items():
        if name.startswith(prefix) and each == value:
            return name.removeprefix(prefix).lower()
    raise ValueError(f"{parameter}={value!r} is not supported")


__all__ = ["llama_supports_gpu_offload"]
__all__ += [name for name in list(globals()) if name.startswith(("LLAMA_", "GGML_"))]
